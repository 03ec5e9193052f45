-- Appends the messages of one Publish call of a Watermill publisher, in order.
-- Watermill lets a UUID be empty or used again, and an id in the log is unique. Such
-- a message gets an id of its own, and a header keeps its UUID for subscribers.
CREATE FUNCTION postrider.append_watermill(
    uuids text[], stream_ids text[], types text[], topics text[], keys text[], content_types text[],
    header_sets jsonb[], payloads bytea[], max_payload_bytes integer
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    m record;
BEGIN
    FOR m IN SELECT *, CASE WHEN stream_id IS NOT NULL THEN topic END AS stream_type
        FROM unnest(uuids, stream_ids, types, topics, keys, content_types, header_sets, payloads)
            AS s(uuid, stream_id, type, topic, key, content_type, headers, payload)
    LOOP
        IF octet_length(m.uuid) BETWEEN 1 AND 255 THEN
            -- Looking first would miss a UUID that this transaction's snapshot cannot see.
            BEGIN
                PERFORM postrider.append('', m.stream_type, m.stream_id, NULL, m.type, m.payload, m.topic, m.content_type,
                    m.headers, m.key, m.uuid, max_payload_bytes => max_payload_bytes);
                CONTINUE;
            EXCEPTION WHEN unique_violation THEN
                NULL;
            END;
        END IF;
        PERFORM postrider.append('', m.stream_type, m.stream_id, NULL, m.type, m.payload, m.topic, m.content_type,
            m.headers || jsonb_build_object('_watermill_message_uuid', m.uuid), m.key, max_payload_bytes => max_payload_bytes);
    END LOOP;
END $$;
