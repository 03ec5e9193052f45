-- Every time is a bigint: microseconds since 1970, in UTC.

-- CREATE SCHEMA IF NOT EXISTS would need a privilege even where the schema exists.
DO $$ BEGIN
    IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = '{schema}') THEN
        CREATE SCHEMA "{schema}";
    END IF;
END $$;

CREATE TABLE postrider.migrations (version integer PRIMARY KEY);

-- A stream's row is never deleted, so its versions never restart.
CREATE TABLE postrider.streams (
    tenant      text COLLATE "C" NOT NULL,
    stream_type text COLLATE "C" NOT NULL,
    stream_id   text COLLATE "C" NOT NULL,
    version     bigint NOT NULL,
    updated_at  bigint NOT NULL,
    erased      bigint NOT NULL DEFAULT 0, -- every version up to this one is erased
    PRIMARY KEY (tenant, stream_type, stream_id)
) WITH (fillfactor = 80);

-- With a larger cache, one session could draw a position below another's earlier one.
CREATE SEQUENCE postrider.positions CACHE 1;

-- Its value is a time until which an idle reader wants to be notified.
CREATE SEQUENCE postrider.wake_until;

-- A message with no stream has version 0. An empty topic or content type means the default.
CREATE TABLE postrider.messages (
    position     bigint PRIMARY KEY,
    version      bigint NOT NULL,
    occurred_at  bigint NOT NULL,
    stored_at    bigint NOT NULL,
    flags        smallint NOT NULL, -- 1 baseline, 2 erased, 4 imported
    id           text COLLATE "C" NOT NULL UNIQUE,
    tenant       text COLLATE "C" NOT NULL,
    stream_type  text COLLATE "C" NOT NULL,
    stream_id    text COLLATE "C" NOT NULL,
    type         text NOT NULL,
    topic        text NOT NULL,
    key          text NOT NULL,
    content_type text NOT NULL,
    headers      text NOT NULL, -- a JSON object of strings, or empty
    payload      bytea NOT NULL
);
CREATE UNIQUE INDEX messages_stream ON postrider.messages (tenant, stream_type, stream_id, version) WHERE version > 0;

-- One row: the highest position that retention has deleted.
CREATE TABLE postrider.pruned (position bigint PRIMARY KEY);
INSERT INTO postrider.pruned VALUES (0);
