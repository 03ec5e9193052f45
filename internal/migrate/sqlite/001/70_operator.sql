CREATE TABLE postrider.actions (
    seq     INTEGER PRIMARY KEY AUTOINCREMENT,
    done_at INTEGER NOT NULL,
    actor   TEXT NOT NULL,
    verb    TEXT NOT NULL,
    target  TEXT NOT NULL,
    reason  TEXT NOT NULL,
    count   INTEGER NOT NULL
);

-- Operators count and group held messages from this alone. PostgreSQL scans the table fast enough.
CREATE INDEX postrider.held_causes ON postrider.held (owner, cause, reason, discard, held_at);
