-- Reads the given ascending ranges of positions, up to a number of rows and until
-- a number of bytes is reached. Being STABLE, it sees one snapshot throughout.
-- A first row with position 0 describes that snapshot: its id is the event at
-- position "anchor", its version is the highest position pruned, and its type is
-- the text of pg_current_snapshot().
CREATE FUNCTION postrider.read(anchor bigint, lows bigint[], highs bigint[], max_rows integer, max_bytes bigint)
RETURNS TABLE (
    "position" bigint, version bigint, occurred_at bigint, flags smallint, id text, tenant text, stream_type text,
    stream_id text, type text, topic text, key text, content_type text, headers text, payload bytea
) LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET max_parallel_workers_per_gather = 0
SET plan_cache_mode = force_generic_plan SET work_mem = '32MB' AS $$
#variable_conflict use_column
BEGIN
    IF pg_is_in_recovery() THEN
        RAISE EXCEPTION 'the log must be read on the primary, and this server is a standby' USING ERRCODE = 'read_only_sql_transaction';
    END IF;
    RETURN QUERY SELECT 0::bigint, (SELECT max(p.position) FROM postrider.pruned p), 0::bigint, 0::smallint,
        coalesce((SELECT m.id FROM postrider.messages m WHERE m.position = anchor), ''),
        '', '', '', pg_current_snapshot()::text, '', '', '', '', ''::bytea;
    -- The nested loop yields rows in order, so nothing is sorted or read past the limit.
    RETURN QUERY
    SELECT position, version, occurred_at, flags, id, tenant, stream_type, stream_id, type, topic, key, content_type, headers, payload
    FROM (
        SELECT m.*, sum(m.size) OVER (ROWS UNBOUNDED PRECEDING) - m.size AS bytes_before
        FROM unnest(lows, highs) AS r(low, high) CROSS JOIN LATERAL (
            SELECT *, octet_length(payload) + octet_length(headers) AS size FROM postrider.messages
            WHERE position BETWEEN r.low AND r.high ORDER BY position LIMIT max_rows
        ) m
        LIMIT max_rows
    ) m WHERE bytes_before < max_bytes;
END $$;
