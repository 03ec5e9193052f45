CREATE INDEX postrider.messages_restart ON postrider.messages (tenant, stream_type, stream_id, version) WHERE flags & 3 <> 0;

CREATE TABLE postrider.snapshots (
    position    INTEGER PRIMARY KEY,
    version     INTEGER NOT NULL,
    stored_at   INTEGER NOT NULL,
    complete    BOOLEAN NOT NULL,
    tenant      TEXT NOT NULL,
    stream_type TEXT NOT NULL,
    stream_id   TEXT NOT NULL,
    type        TEXT NOT NULL,
    metadata    TEXT NOT NULL,
    payload     BLOB NOT NULL
);
CREATE INDEX postrider.snapshots_stream ON postrider.snapshots (tenant, stream_type, stream_id, version);

CREATE TABLE postrider.erased_tenants (
    tenant    TEXT PRIMARY KEY,
    erased_at INTEGER NOT NULL
);

CREATE TABLE postrider.backfills (
    name      TEXT PRIMARY KEY,
    last_key  TEXT NOT NULL DEFAULT '',
    rows_read INTEGER NOT NULL DEFAULT 0,
    appended  INTEGER NOT NULL DEFAULT 0
);
