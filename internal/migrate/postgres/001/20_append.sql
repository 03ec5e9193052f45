CREATE TYPE postrider.event AS (
    id text, type text, topic text, key text, content_type text, headers text, occurred_at bigint, flags smallint, payload bytea
);

-- Appends an event that is already validated, and any more after it. The first has
-- plain arguments, which cost the usual call less than arrays do. It returns
-- the stream's new version or, on a conflict, -1 minus the actual version, having written
-- nothing: an exception would abort the caller's transaction. An empty stream id means no stream.
-- The setting keeps a plan made on empty tables from outliving their growth. PL/pgSQL sets up
-- each expression and implicit cast anew in every transaction, so the usual path has few.
CREATE FUNCTION postrider.append_unchecked(
    in_tenant text, in_stream_type text, in_stream_id text, expected bigint,
    in_id text, in_type text, in_topic text, in_key text, in_content_type text,
    in_headers text, in_occurred_at bigint, in_flags smallint, in_payload bytea, more postrider.event[]
) RETURNS bigint LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    later   integer := coalesce(cardinality(more), 0); -- events after the one at hand
    now_us  bigint := (date_part('epoch', clock_timestamp()) * 1000000)::bigint;
    head    bigint;
    visible bigint;
    drawn   bigint;
    e       postrider.event;
BEGIN
    -- The stream's row comes first. Its lock makes positions follow versions, and
    -- writing it takes the transaction id that readers rely on to rule out a hole.
    IF expected > 0 THEN
        UPDATE postrider.streams SET version = version + later + 1, updated_at = now_us
        WHERE tenant = in_tenant AND stream_type = in_stream_type AND stream_id = in_stream_id AND version = expected
        RETURNING version INTO head;
    ELSIF in_stream_id = '' THEN
        PERFORM pg_current_xact_id();
        head := 0;
    ELSIF expected = 0 THEN
        INSERT INTO postrider.streams VALUES (in_tenant, in_stream_type, in_stream_id, later + 1, now_us)
        ON CONFLICT DO NOTHING RETURNING version INTO head;
    ELSE
        INSERT INTO postrider.streams AS s VALUES (in_tenant, in_stream_type, in_stream_id, later + 1, now_us)
        ON CONFLICT (tenant, stream_type, stream_id) DO UPDATE SET version = s.version + later + 1, updated_at = now_us
        RETURNING s.version INTO head;
    END IF;
    IF head IS NULL THEN
        RETURN -1 - coalesce((SELECT version FROM postrider.streams
            WHERE tenant = in_tenant AND stream_type = in_stream_type AND stream_id = in_stream_id), 0);
    END IF;

    -- Otherwise a crash could take back a message that was already delivered.
    IF current_setting('synchronous_commit') = 'off' THEN
        PERFORM set_config('synchronous_commit', 'local', true);
    END IF;

    -- Serializable transactions that read the log's end would all fail each other,
    -- so they look only until one of them has committed on this connection.
    IF current_setting('transaction_isolation') <> 'serializable' THEN
        SELECT position INTO visible FROM postrider.messages ORDER BY position DESC LIMIT 1;
    ELSIF current_setting('outbox.checked_{schema}', true) IS DISTINCT FROM 'on' THEN
        SELECT position INTO visible FROM postrider.messages ORDER BY position DESC LIMIT 1;
        PERFORM set_config('outbox.checked_{schema}', 'on', false);
    END IF;
    LOOP
        drawn := nextval('postrider.positions');
        IF drawn <= visible THEN
            RAISE EXCEPTION 'the position sequence is behind the log, as after a copy without sequences; run: SELECT setval(''postrider.positions'', max(position)) FROM postrider.messages'
                USING ERRCODE = 'PR002';
        END IF;
        INSERT INTO postrider.messages (position, version, occurred_at, stored_at, flags, id, tenant, stream_type,
            stream_id, type, topic, key, content_type, headers, payload)
        VALUES (drawn, greatest(head - later, 0), in_occurred_at, now_us, in_flags, in_id, in_tenant,
            in_stream_type, in_stream_id, in_type, in_topic, in_key, in_content_type, in_headers, in_payload);
        EXIT WHEN later = 0;
        later := later - 1;
        e := more[cardinality(more) - later];
        in_id := e.id; in_type := e.type; in_topic := e.topic; in_key := e.key; in_content_type := e.content_type;
        in_headers := e.headers; in_occurred_at := e.occurred_at; in_flags := e.flags; in_payload := e.payload;
    END LOOP;

    -- NOTIFY serializes commits, so it is sent only while a reader sleeps. It also
    -- fails PREPARE TRANSACTION, so a server that allows that has to opt in.
    IF pg_sequence_last_value('postrider.wake_until') > now_us THEN
        IF coalesce(nullif(current_setting('outbox.notify', true), '')::boolean, current_setting('max_prepared_transactions') = '0') THEN
            NOTIFY "{schema}_appended";
        END IF;
    END IF;
    RETURN head;
END $$;

-- Appends one event and returns the stream's new version. A NULL expected version
-- means the next one. With a NULL stream type and id the message has no stream, and
-- the result is 0. A conflict raises SQLSTATE PR001.
CREATE FUNCTION postrider.append(
    tenant text, stream_type text, stream_id text, expected_version bigint, event_type text, payload bytea,
    topic text DEFAULT NULL, content_type text DEFAULT NULL, headers jsonb DEFAULT NULL, key text DEFAULT NULL,
    id text DEFAULT NULL, occurred_at timestamptz DEFAULT NULL, baseline boolean DEFAULT false,
    max_payload_bytes integer DEFAULT 1048576
) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    problem text;
    result  bigint;
BEGIN
    problem := CASE
        WHEN coalesce(event_type, '') = '' THEN 'the event type is empty'
        WHEN payload IS NULL THEN 'the payload is NULL'
        WHEN stream_type IS NULL AND stream_id IS NULL AND expected_version IS NOT NULL THEN 'an expected version needs a stream'
        WHEN stream_type = '' OR stream_type IS NULL AND stream_id IS NOT NULL THEN 'the stream type is empty'
        WHEN stream_type IS NOT NULL AND coalesce(stream_id, '') IN ('', '0', '00000000-0000-0000-0000-000000000000')
            THEN format('stream id %L: the id is a placeholder; raise the event once the real id is known', stream_id)
        WHEN expected_version < 0 THEN 'the expected version is negative'
        WHEN occurred_at NOT BETWEEN '0001-01-01Z' AND '9999-12-31 23:59:59.999999Z' THEN 'the event''s time is outside the years 1 to 9999'
        WHEN octet_length(payload) > max_payload_bytes
            THEN format('payload: %s bytes, over the limit of %s', octet_length(payload), max_payload_bytes)
        WHEN jsonb_typeof(headers) <> 'object' THEN 'the headers must be a JSON object of strings'
    END;
    IF problem IS NULL AND greatest(octet_length(id), octet_length(tenant), octet_length(stream_type), octet_length(stream_id),
            octet_length(event_type), octet_length(topic), octet_length(key), octet_length(content_type)) > 255 THEN
        SELECT format('%s: %s bytes, over the limit of 255', field, octet_length(value)) INTO problem
        FROM unnest(ARRAY['event id', 'tenant', 'stream type', 'stream id', 'event type', 'topic', 'key', 'content type'],
            ARRAY[id, tenant, stream_type, stream_id, event_type, topic, key, content_type]) AS names(field, value)
        WHERE octet_length(value) > 255;
    END IF;
    IF problem IS NULL AND headers IS NOT NULL THEN
        SELECT CASE
            WHEN bool_or(jsonb_typeof(value) <> 'string') THEN 'the headers must be a JSON object of strings'
            WHEN bool_or(name = '') THEN 'a header name is empty'
            WHEN max(octet_length(name)) > 255 THEN format('header name: %s bytes, over the limit of 255', max(octet_length(name)))
            WHEN sum(octet_length(name || (value #>> '{}'))) > 16384
                THEN format('headers: %s bytes, over the limit of 16384', sum(octet_length(name || (value #>> '{}'))))
        END INTO problem FROM jsonb_each(headers) AS h(name, value);
    END IF;
    IF problem IS NOT NULL THEN
        RAISE EXCEPTION '%', problem USING ERRCODE = 'invalid_parameter_value';
    END IF;

    -- A UUIDv7: the milliseconds, a 7, and the rest of a random UUID.
    id := coalesce(nullif(id, ''), (lpad(to_hex(floor(date_part('epoch', clock_timestamp()) * 1000)::bigint), 12, '0')
        || '7' || right(replace(gen_random_uuid()::text, '-', ''), 19))::uuid::text);
    result := postrider.append_unchecked(coalesce(tenant, ''), coalesce(stream_type, ''), coalesce(stream_id, ''), expected_version,
        id, event_type, coalesce(topic, ''), coalesce(key, ''), coalesce(content_type, ''), coalesce(nullif(headers, '{}')::text, ''),
        (extract(epoch FROM coalesce(occurred_at, clock_timestamp())) * 1000000)::bigint, coalesce(baseline, false)::integer::smallint, payload, NULL);
    IF result < 0 THEN
        RAISE EXCEPTION 'stream %/%/% is at version %, not the expected %', coalesce(tenant, ''), stream_type, stream_id, -1 - result, expected_version
            USING ERRCODE = 'PR001';
    END IF;
    RETURN result;
END $$;
