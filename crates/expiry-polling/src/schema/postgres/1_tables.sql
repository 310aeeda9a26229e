-- Migration 1: the tables of expiry. Times are milliseconds since 1970.

CREATE TABLE IF NOT EXISTS expiry_queues (
    id   integer PRIMARY KEY,
    name bytea NOT NULL UNIQUE
);

CREATE TABLE IF NOT EXISTS expiry_timers (
    due        bigint NOT NULL,  -- the deadline, the next retry or the end of the lease
    deadline   bigint,           -- NULL: the same as due
    token      bigint,           -- the lease token
    attempts   bigint,           -- NULL: never claimed
    queue      integer NOT NULL, -- expiry_queues.id
    state      smallint,         -- NULL pending, 1 running, 2 replaced or 3 cancelled while running, 4 dead
    lapses     smallint,
    timer_key  bytea NOT NULL,   -- UTF-8
    last_error bytea,
    payload    bytea NOT NULL,
    PRIMARY KEY (queue, timer_key)
) WITH (
    autovacuum_vacuum_scale_factor = 0.02,
    autovacuum_vacuum_insert_scale_factor = 0.02,
    -- Truncating takes a lock that blocks every call, and frees space that the next burst needs again.
    vacuum_truncate = false
);

-- CREATE INDEX IF NOT EXISTS would wait for open transactions, and block writes meanwhile, even if the index exists.
DO $$
DECLARE
    index_names name[] := ARRAY(
        SELECT relname FROM pg_index JOIN pg_class ON oid = indexrelid WHERE indrelid = 'expiry_timers'::regclass);
BEGIN
    IF 'expiry_timers_waiting' <> ALL (index_names) THEN
        CREATE INDEX IF NOT EXISTS expiry_timers_waiting ON expiry_timers (queue, due) WHERE state IS NULL;
    END IF;
    IF 'expiry_timers_held' <> ALL (index_names) THEN
        CREATE INDEX IF NOT EXISTS expiry_timers_held ON expiry_timers (queue, state, due) WHERE state IS NOT NULL;
    END IF;
END $$;

CREATE TABLE IF NOT EXISTS expiry_schema (version integer PRIMARY KEY);
INSERT INTO expiry_schema VALUES (1) ON CONFLICT DO NOTHING;
