CREATE TABLE postrider.routes (
    name        TEXT PRIMARY KEY,
    selection   TEXT NOT NULL,
    cursor      BLOB NOT NULL,
    position    INTEGER NOT NULL,
    settled     INTEGER NOT NULL,
    epoch       INTEGER NOT NULL DEFAULT 0,
    leader      TEXT NOT NULL DEFAULT '',
    lease_until INTEGER NOT NULL DEFAULT 0,
    paused      BOOLEAN NOT NULL DEFAULT false,
    sent        INTEGER NOT NULL DEFAULT 0,
    rate        REAL NOT NULL DEFAULT 0,
    saved_at    INTEGER,
    skipped_from INTEGER NOT NULL DEFAULT 0,
    skipped_to  INTEGER NOT NULL DEFAULT 0,
    rewound_at  INTEGER,
    error       TEXT NOT NULL DEFAULT ''
);

CREATE TABLE postrider.held (
    seq      INTEGER PRIMARY KEY AUTOINCREMENT,
    owner    TEXT NOT NULL,
    lane     TEXT NOT NULL,
    version  INTEGER NOT NULL,
    id       TEXT NOT NULL,
    type     TEXT NOT NULL,
    reason   TEXT NOT NULL,
    error    TEXT NOT NULL,
    cause    TEXT NOT NULL DEFAULT '',
    attempts INTEGER NOT NULL,
    held_at  INTEGER NOT NULL,
    next_try INTEGER,
    discard  TEXT NOT NULL DEFAULT '',
    envelope TEXT NOT NULL,
    payload  BLOB NOT NULL,
    UNIQUE (owner, lane, version, id)
);
CREATE INDEX postrider.held_due ON postrider.held (owner, next_try) WHERE next_try IS NOT NULL;
CREATE INDEX postrider.held_unhandled ON postrider.held (owner, type) WHERE reason = 'unhandled';

CREATE TABLE postrider.discards (
    owner        TEXT NOT NULL,
    lane         TEXT NOT NULL,
    version      INTEGER NOT NULL,
    last_version INTEGER NOT NULL,
    id           TEXT NOT NULL,
    type         TEXT NOT NULL,
    reason       TEXT NOT NULL,
    discarded_at INTEGER NOT NULL,
    PRIMARY KEY (owner, lane, version, id)
);

CREATE TABLE postrider.consumers (
    name        TEXT PRIMARY KEY,
    gated       BOOLEAN NOT NULL,
    types       TEXT NOT NULL DEFAULT '[]',
    rate        REAL NOT NULL DEFAULT 0,
    started_at  INTEGER NOT NULL,
    paused      BOOLEAN NOT NULL DEFAULT false,
    seen_at     INTEGER,
    compared_at INTEGER NOT NULL DEFAULT 0,
    expired_at  INTEGER NOT NULL DEFAULT 0
);

CREATE TABLE postrider.applied (
    ref      INTEGER PRIMARY KEY,
    version  INTEGER NOT NULL,
    previous INTEGER NOT NULL DEFAULT 0,
    erased   INTEGER NOT NULL DEFAULT 0,
    passed   INTEGER NOT NULL DEFAULT 0,
    consumer TEXT NOT NULL,
    lane     TEXT NOT NULL,
    UNIQUE (consumer, lane)
);

CREATE TABLE postrider.inbox (
    ref        INTEGER,
    version    INTEGER NOT NULL,
    applied_at INTEGER NOT NULL,
    consumer   TEXT NOT NULL,
    id         TEXT NOT NULL,
    PRIMARY KEY (id, consumer)
) WITHOUT ROWID;
CREATE INDEX postrider.inbox_version ON postrider.inbox (ref, version) WHERE ref IS NOT NULL;

CREATE TABLE postrider.gaps (
    consumer     TEXT NOT NULL,
    lane         TEXT NOT NULL,
    last_version INTEGER NOT NULL,
    noticed_at   INTEGER NOT NULL,
    attempts     INTEGER NOT NULL DEFAULT 0,
    next_try     INTEGER NOT NULL,
    error        TEXT NOT NULL DEFAULT '',
    skip         TEXT NOT NULL DEFAULT '',
    PRIMARY KEY (consumer, lane)
);
CREATE INDEX postrider.gaps_due ON postrider.gaps (consumer, next_try);

CREATE TABLE postrider.skipped_types (
    consumer TEXT NOT NULL,
    type     TEXT NOT NULL,
    PRIMARY KEY (consumer, type)
);
