-- Baselines and erased messages: where a stream can be read from without what came before.
CREATE INDEX messages_restart ON postrider.messages (tenant, stream_type, stream_id, version) WHERE flags & 3 <> 0;

-- A snapshot has a position from the log's sequence, but takes no version and is not relayed.
CREATE TABLE postrider.snapshots (
    position    bigint PRIMARY KEY,
    version     bigint NOT NULL,
    stored_at   bigint NOT NULL,
    complete    boolean NOT NULL, -- its version is a revision, and its fold skipped nothing
    tenant      text COLLATE "C" NOT NULL,
    stream_type text COLLATE "C" NOT NULL,
    stream_id   text COLLATE "C" NOT NULL,
    type        text NOT NULL,
    metadata    text NOT NULL, -- a JSON object
    payload     bytea NOT NULL
);
CREATE INDEX snapshots_stream ON postrider.snapshots (tenant, stream_type, stream_id, version);

-- Nothing of these tenants from before erased_at may be imported or backfilled.
CREATE TABLE postrider.erased_tenants (
    tenant    text COLLATE "C" PRIMARY KEY,
    erased_at bigint NOT NULL
);

CREATE TABLE postrider.backfills (
    name      text COLLATE "C" PRIMARY KEY,
    last_key  text NOT NULL DEFAULT '',
    rows_read bigint NOT NULL DEFAULT 0,
    appended  bigint NOT NULL DEFAULT 0
);
