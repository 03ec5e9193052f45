-- Begins a read of the log, in a REPEATABLE READ transaction. It gives the id at position
-- "anchor", the log's last position, the highest position pruned and the snapshot. The
-- caller then selects the rows itself, so that they stream: a function would first copy them all.
CREATE FUNCTION postrider.begin_read(anchor bigint, OUT anchor_id text, OUT last bigint, OUT pruned bigint, OUT snapshot text)
LANGUAGE plpgsql AS $$
DECLARE
    done text;
BEGIN
    IF pg_is_in_recovery() THEN
        RAISE EXCEPTION 'the log must be read on the primary, and this server is a standby' USING ERRCODE = 'read_only_sql_transaction';
    END IF;
    -- These outlast the function. Each statement is planned once, and a plan made
    -- on an empty log stays good as it grows.
    done := set_config('plan_cache_mode', 'force_generic_plan', true) || set_config('jit', 'off', true)
        || set_config('enable_seqscan', 'off', true) || set_config('enable_bitmapscan', 'off', true)
        || set_config('max_parallel_workers_per_gather', '0', true);
    SELECT coalesce((SELECT id FROM postrider.messages WHERE position = anchor), ''),
        coalesce((SELECT max(position) FROM postrider.messages), 0), p.position, pg_current_snapshot()::text
    INTO anchor_id, last, pruned, snapshot FROM postrider.pruned p;
END $$;
