
-- Migration 2: the functions of expiry, and the table that records migrations.

-- The most frequent statements are functions because a function has its own settings. A plan made while the table was
-- empty then still uses the indexes when it is full, on any pool and behind any pooler.
--
-- With row_security off, a policy that would hide rows raises an error instead. A ctid is unique only within one
-- partition, so it is always matched together with tableoid.

-- Inserts the timers whose keys do not exist and returns the other keys. A negative time t is -1 - t ms from now.
CREATE OR REPLACE FUNCTION expiry_insert(q integer, keys bytea[], times bigint[], payloads bytea[], horizon bigint)
RETURNS SETOF bytea LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET lock_timeout = '25ms' SET row_security = off
AS $$
DECLARE
    now_ms bigint := ceil(date_part('epoch', clock_timestamp()) * 1000);
    dues bigint[];
    soonest bigint;
BEGIN
    SELECT array_agg(due), min(due) INTO dues, soonest
    FROM (SELECT CASE WHEN t < 0 THEN least(now_ms - 1 - t, 253402300799999) ELSE t END FROM unnest(times) t) d (due);
    IF soonest <= now_ms + horizon THEN
        PERFORM pg_notify('expiry', q || ' ' || soonest);
    END IF;
    -- A plain insert costs a third less than one that expects conflicts.
    BEGIN
        INSERT INTO expiry_timers (queue, timer_key, due, payload) SELECT q, unnest(keys), unnest(dues), unnest(payloads);
    EXCEPTION WHEN unique_violation THEN
        RETURN QUERY
        WITH inserted AS (
            INSERT INTO expiry_timers (queue, timer_key, due, payload)
            SELECT q, unnest(keys), unnest(dues), unnest(payloads)
            ON CONFLICT DO NOTHING RETURNING timer_key
        )
        SELECT unnest(keys) EXCEPT ALL SELECT timer_key FROM inserted;
    END;
END $$;

-- Deletes each timer that runs under its token or, where that is NULL, was never claimed. Returns the deleted keys.
CREATE OR REPLACE FUNCTION expiry_remove(q integer, keys bytea[], tokens bigint[])
RETURNS bytea[] LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET enable_indexscan = on SET enable_tidscan = on SET lock_timeout = '25ms' SET row_security = off
AS $$
DECLARE
    relation oid;
    row_ids tid[];
    removed bytea[] := '{}';
BEGIN
    FOR relation, row_ids IN
        SELECT matched.relation_id, array_agg(matched.row_id)
        FROM unnest(keys, tokens) u (timer_key, token), LATERAL (
            SELECT t.tableoid, t.ctid FROM expiry_timers t
            WHERE t.queue = q AND t.timer_key = u.timer_key AND t.token IS NOT DISTINCT FROM u.token OFFSET 0
        ) matched (relation_id, row_id)
        GROUP BY matched.relation_id
    LOOP
        WITH deleted AS (
            DELETE FROM expiry_timers
            WHERE ctid = ANY (row_ids) AND tableoid = relation
            -- Tested here, so that it is tested again if the row changes concurrently.
            AND CASE WHEN token IS NULL THEN state IS NULL AND attempts IS NULL ELSE state = 1 AND token = ANY (tokens) END
            RETURNING timer_key
        )
        SELECT removed || array_agg(timer_key) INTO removed FROM deleted;
    END LOOP;
    RETURN removed;
END $$;

-- Leases pending timers that are due, no earlier than `since`, until their payloads reach 16 MiB. A last row without
-- a key is a summary:
--   due       the next due time
--   deadline  the clock, in microseconds
--   state     1 if due rows were locked, 2 if nothing was leased because a lease has expired
--   token     the due time up to which every row is leased
--   attempts  the search time in microseconds
CREATE OR REPLACE FUNCTION expiry_claim(
    q integer, most integer, lease bigint, claim_token bigint, since bigint, horizon bigint
)
RETURNS TABLE (timer_key bytea, due bigint, deadline bigint, state smallint, token bigint, attempts bigint,
               lapses smallint, last_error bytea, payload bytea)
LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off
SET jit = off SET enable_indexscan = on SET enable_tidscan = on SET lock_timeout = '1s' SET row_security = off
AS $$
#variable_conflict use_column
DECLARE
    clock bigint := date_part('epoch', clock_timestamp()) * 1000000;
    now_ms bigint := clock / 1000;
    next_lapse bigint;
    next_waiting bigint;
    locked record;
    locked_count bigint := 0;
    is_truncated boolean := false;
    reached bigint;
    spent bigint;
    remark smallint;
BEGIN
    SELECT min((
        SELECT due FROM expiry_timers
        WHERE queue = q AND state = s AND due BETWEEN since AND now_ms + horizon ORDER BY due LIMIT 1
    )) INTO next_lapse FROM unnest('{1,2,3}'::smallint[]) s;

    IF next_lapse <= now_ms THEN
        remark := 2;
    ELSE
        FOR locked IN
            SELECT relation_id, count(*) AS row_count, bool_or(NOT fits) AS has_excess,
                array_agg(row_id) FILTER (WHERE fits) AS row_ids, max(due) FILTER (WHERE fits) AS latest_due
            FROM (
                SELECT *, sum(payload_bytes) OVER (ROWS UNBOUNDED PRECEDING) - payload_bytes < 16777216 AS fits
                FROM (
                    SELECT tableoid, ctid, due, octet_length(payload) FROM expiry_timers
                    WHERE queue = q AND state IS NULL AND due BETWEEN since AND now_ms
                    ORDER BY due LIMIT most FOR UPDATE SKIP LOCKED
                ) oldest (relation_id, row_id, due, payload_bytes)
            ) measured
            GROUP BY relation_id
        LOOP
            spent := coalesce(spent, date_part('epoch', clock_timestamp()) * 1000000 - clock);
            locked_count := locked_count + locked.row_count;
            is_truncated := is_truncated OR locked.has_excess;
            reached := greatest(reached, locked.latest_due);
            RETURN QUERY
            UPDATE expiry_timers
            SET deadline = coalesce(deadline, due), due = now_ms + lease, state = 1, token = claim_token,
                attempts = least(coalesce(attempts, 0), 4294967294) + 1
            WHERE ctid = ANY (locked.row_ids) AND tableoid = locked.relation_id
            RETURNING timer_key, due, deadline, state, token, attempts, lapses, NULL::bytea, payload;
        END LOOP;
        spent := coalesce(spent, date_part('epoch', clock_timestamp()) * 1000000 - clock);

        IF is_truncated THEN
            next_waiting := now_ms;
        ELSIF locked_count < most THEN
            reached := now_ms;
            SELECT due INTO next_waiting FROM expiry_timers
            WHERE queue = q AND state IS NULL AND due BETWEEN since AND now_ms + horizon ORDER BY due LIMIT 1;
            IF next_waiting <= now_ms THEN
                remark := 1;
                SELECT due INTO next_waiting FROM expiry_timers
                WHERE queue = q AND state IS NULL AND due BETWEEN now_ms + 1 AND now_ms + horizon ORDER BY due LIMIT 1;
            END IF;
        END IF;
    END IF;
    due := least(next_lapse, next_waiting);
    deadline := clock;
    state := remark;
    token := reached;
    attempts := spent;
    RETURN NEXT;
END $$;

-- The time of the oldest row that a claim could take, or now if there is none, and the search time in microseconds.
CREATE OR REPLACE FUNCTION expiry_oldest(q integer, OUT oldest bigint, OUT spent bigint)
LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off
SET jit = off SET enable_indexscan = on SET enable_tidscan = on SET lock_timeout = '1s' SET row_security = off
AS $$
DECLARE
    clock bigint := date_part('epoch', clock_timestamp()) * 1000000;
    now_ms bigint := clock / 1000;
BEGIN
    SELECT least(now_ms, min((
        SELECT due FROM expiry_timers
        WHERE queue = q AND state = s AND due <= now_ms ORDER BY due LIMIT 1 FOR UPDATE SKIP LOCKED
    )), (
        SELECT due FROM expiry_timers
        WHERE queue = q AND state IS NULL AND due <= now_ms ORDER BY due LIMIT 1 FOR UPDATE SKIP LOCKED
    )) INTO oldest FROM unnest('{1,2,3}'::smallint[]) s;
    spent := date_part('epoch', clock_timestamp()) * 1000000 - clock;
END $$;

CREATE TABLE IF NOT EXISTS expiry_migrations (version integer PRIMARY KEY);
INSERT INTO expiry_migrations VALUES (2) ON CONFLICT DO NOTHING;
