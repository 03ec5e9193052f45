-- Begins a read of the given ascending ranges of positions, in a REPEATABLE READ
-- transaction. It finds the first and last position of a batch that ends at a number
-- of rows, or with the row that reaches a number of bytes. The caller then selects
-- the rows itself, so that they stream: a function would first copy them all.
-- It also gives the id at position "anchor", the highest position pruned and the snapshot.
CREATE FUNCTION postrider.begin_read(anchor bigint, lows bigint[], highs bigint[], max_rows integer, max_bytes bigint,
    OUT first bigint, OUT last bigint, OUT anchor_id text, OUT pruned bigint, OUT snapshot text
) LANGUAGE plpgsql AS $$
DECLARE
    bytes bigint;
    done  text;
BEGIN
    IF pg_is_in_recovery() THEN
        RAISE EXCEPTION 'the log must be read on the primary, and this server is a standby' USING ERRCODE = 'read_only_sql_transaction';
    END IF;
    -- These outlast the function. Each statement is planned once, and a plan made
    -- on an empty log stays good as it grows.
    done := set_config('plan_cache_mode', 'force_generic_plan', true) || set_config('jit', 'off', true)
        || set_config('enable_seqscan', 'off', true) || set_config('enable_bitmapscan', 'off', true)
        || set_config('max_parallel_workers_per_gather', '0', true);

    -- The nested loop yields rows in order, so nothing is sorted or read past the limit.
    SELECT coalesce(min(position), 0), coalesce(max(position), 0), sum(size),
        coalesce((SELECT id FROM postrider.messages WHERE position = anchor), ''),
        (SELECT max(p.position) FROM postrider.pruned p), pg_current_snapshot()::text
    INTO first, last, bytes, anchor_id, pruned, snapshot FROM (
        SELECT m.* FROM unnest(lows, highs) AS r(low, high) CROSS JOIN LATERAL (
            SELECT position, octet_length(payload) + octet_length(headers) AS size FROM postrider.messages
            WHERE position BETWEEN r.low AND r.high ORDER BY position LIMIT max_rows
        ) m LIMIT max_rows
    ) m;
    -- A running total costs more than the rest of the read, so it is kept for when it is needed.
    IF bytes > max_bytes THEN
        SELECT position INTO last FROM (
            SELECT m.position, sum(m.size) OVER (ROWS UNBOUNDED PRECEDING) AS total
            FROM unnest(lows, highs) AS r(low, high) CROSS JOIN LATERAL (
                SELECT position, octet_length(payload) + octet_length(headers) AS size FROM postrider.messages
                WHERE position BETWEEN r.low AND r.high ORDER BY position LIMIT max_rows
            ) m
        ) m WHERE total >= max_bytes LIMIT 1;
    END IF;
END $$;
