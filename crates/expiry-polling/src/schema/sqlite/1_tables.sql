-- Migration 1: the tables of expiry. Times are milliseconds since 1970.
-- No table is STRICT, because one such table makes the whole file unreadable to SQLite before 3.37.

CREATE TABLE IF NOT EXISTS expiry_queues (
    id   INTEGER PRIMARY KEY,
    name BLOB NOT NULL UNIQUE
);

CREATE TABLE IF NOT EXISTS expiry_timers (
    queue      INTEGER NOT NULL, -- expiry_queues.id
    timer_key  BLOB NOT NULL,    -- UTF-8
    due        INTEGER NOT NULL, -- the deadline, the next retry or the end of the lease
    deadline   INTEGER,          -- NULL: the same as due
    state      INTEGER,          -- NULL pending, 1 running, 2 replaced or 3 cancelled while running, 4 dead
    token      INTEGER,          -- the lease token
    attempts   INTEGER,          -- NULL: never claimed
    lapses     INTEGER,
    last_error BLOB,
    payload    BLOB NOT NULL,
    -- No statement would match a key or a time of another type.
    CHECK (typeof(timer_key) = 'blob' AND typeof(due) = 'integer')
);

CREATE UNIQUE INDEX IF NOT EXISTS expiry_timers_key ON expiry_timers (queue, timer_key);
CREATE INDEX IF NOT EXISTS expiry_timers_due ON expiry_timers (queue, state, due);

CREATE TABLE IF NOT EXISTS expiry_schema (version INTEGER PRIMARY KEY);
INSERT OR IGNORE INTO expiry_schema VALUES (1);
