-- The tables mean what they mean on PostgreSQL, whose migration describes them.
-- Every time is an integer: microseconds since 1970, in UTC.

CREATE TABLE postrider.migrations (version INTEGER PRIMARY KEY);

CREATE TABLE postrider.streams (
    tenant      TEXT NOT NULL,
    stream_type TEXT NOT NULL,
    stream_id   TEXT NOT NULL,
    version     INTEGER NOT NULL,
    updated_at  INTEGER NOT NULL,
    erased      INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (tenant, stream_type, stream_id)
) WITHOUT ROWID;

CREATE TABLE postrider.messages (
    position     INTEGER PRIMARY KEY AUTOINCREMENT,
    version      INTEGER NOT NULL,
    occurred_at  INTEGER NOT NULL,
    stored_at    INTEGER NOT NULL,
    flags        INTEGER NOT NULL,
    id           TEXT NOT NULL UNIQUE,
    tenant       TEXT NOT NULL,
    stream_type  TEXT NOT NULL,
    stream_id    TEXT NOT NULL,
    type         TEXT NOT NULL,
    topic        TEXT NOT NULL,
    key          TEXT NOT NULL,
    content_type TEXT NOT NULL,
    headers      TEXT NOT NULL,
    payload      BLOB NOT NULL
);
CREATE UNIQUE INDEX postrider.messages_stream ON postrider.messages (tenant, stream_type, stream_id, version) WHERE version > 0;

-- Snapshots and imports draw positions from this row, which SQLite would make only at the first insert.
INSERT INTO sqlite_sequence VALUES ('postrider.messages', 0);

CREATE TABLE postrider.pruned (position INTEGER PRIMARY KEY);
INSERT INTO postrider.pruned VALUES (0);
