-- Migration 1: the tables of expiry. Times are milliseconds since 1970.

CREATE TABLE IF NOT EXISTS expiry_queues (
    id   INT NOT NULL PRIMARY KEY,
    name VARBINARY(64) NOT NULL UNIQUE
) ENGINE = InnoDB;

CREATE TABLE IF NOT EXISTS expiry_timers (
    queue      INT NOT NULL,            -- expiry_queues.id
    timer_key  VARBINARY(512) NOT NULL, -- UTF-8
    due        BIGINT NOT NULL,         -- the deadline, the next retry or the end of the lease
    deadline   BIGINT,                  -- NULL: the same as due
    state      SMALLINT,                -- NULL pending, 1 running, 2 replaced or 3 cancelled while running, 4 dead
    token      BIGINT,                  -- the lease token
    attempts   BIGINT,                  -- NULL: never claimed
    lapses     SMALLINT,
    last_error BLOB,
    payload    MEDIUMBLOB NOT NULL,
    PRIMARY KEY (queue, timer_key),
    INDEX expiry_timers_due (queue, state, due)
) ENGINE = InnoDB;

CREATE TABLE IF NOT EXISTS expiry_schema (version INT NOT NULL PRIMARY KEY) ENGINE = InnoDB;
INSERT IGNORE INTO expiry_schema VALUES (1);
