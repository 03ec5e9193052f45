CREATE TABLE postrider.revisions (
    consumer       TEXT PRIMARY KEY,
    revision       INTEGER NOT NULL,
    rebuilt_types  TEXT NOT NULL DEFAULT '[]',
    unordered      BOOLEAN NOT NULL DEFAULT false,
    build_revision INTEGER NOT NULL,
    build_types    TEXT NOT NULL,
    build_seen_at  INTEGER NOT NULL DEFAULT 0
);

CREATE TABLE postrider.rebuilds (
    consumer     TEXT PRIMARY KEY,
    id           TEXT NOT NULL,
    state        TEXT NOT NULL,
    options      TEXT NOT NULL,
    revision     INTEGER NOT NULL,
    types        TEXT NOT NULL,
    fill         BOOLEAN NOT NULL,
    accepted     BOOLEAN NOT NULL,
    worker       TEXT NOT NULL DEFAULT '',
    lease_until  INTEGER NOT NULL DEFAULT 0,
    frozen_until INTEGER NOT NULL DEFAULT 0,
    after_lane   TEXT NOT NULL DEFAULT '',
    shadows      INTEGER NOT NULL DEFAULT 0,
    done         INTEGER NOT NULL DEFAULT 0,
    total        INTEGER NOT NULL DEFAULT 0,
    rate         REAL NOT NULL DEFAULT 0,
    paused_for   INTEGER NOT NULL DEFAULT 0,
    started_at   INTEGER NOT NULL,
    updated_at   INTEGER NOT NULL,
    error        TEXT NOT NULL DEFAULT '',
    comparison   TEXT NOT NULL DEFAULT '',
    quoted_comparison TEXT NOT NULL DEFAULT ''
);

CREATE TABLE postrider.shadow_versions (
    consumer TEXT NOT NULL,
    lane     TEXT NOT NULL,
    version  INTEGER NOT NULL,
    PRIMARY KEY (consumer, lane)
) WITHOUT ROWID;

CREATE TABLE postrider.shadow_backlog (
    seq      INTEGER PRIMARY KEY AUTOINCREMENT,
    consumer TEXT NOT NULL,
    lane     TEXT NOT NULL
);
CREATE INDEX postrider.shadow_backlog_consumer ON postrider.shadow_backlog (consumer, seq);
