CREATE TABLE postrider.routes (
    name        text COLLATE "C" PRIMARY KEY,
    selection   text NOT NULL,             -- JSON: the streams that it forwards
    cursor      bytea NOT NULL,
    position    bigint NOT NULL,           -- the cursor's highest position
    settled     bigint NOT NULL,           -- nothing at or below this is still to be read
    epoch       bigint NOT NULL DEFAULT 0, -- the fence: it rises with each new leader
    leader      text NOT NULL DEFAULT '',
    lease_until bigint NOT NULL DEFAULT 0,
    paused      boolean NOT NULL DEFAULT false,
    sent        bigint NOT NULL DEFAULT 0,
    rate        double precision NOT NULL DEFAULT 0, -- messages a second, as of saved_at
    saved_at    bigint,
    skipped_from bigint NOT NULL DEFAULT 0, -- with skipped_to, the last range (from, to] that it was told to pass over
    skipped_to  bigint NOT NULL DEFAULT 0,
    rewound_at  bigint,                    -- when the log was last found to have lost commits
    error       text NOT NULL DEFAULT ''   -- why it is not moving, if it is not
);

-- A lane is a stream's key, or "#" and the id of a message with no stream. Only
-- the first message of a lane is ever tried; the rest wait behind it.
CREATE TABLE postrider.held (
    seq      bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    owner    text COLLATE "C" NOT NULL, -- route:NAME or consumer:NAME
    lane     text COLLATE "C" NOT NULL,
    version  bigint NOT NULL,
    id       text COLLATE "C" NOT NULL,
    type     text NOT NULL,
    reason   text NOT NULL,
    error    text NOT NULL,
    cause    text COLLATE "C" NOT NULL DEFAULT '', -- alike for messages that failed alike
    attempts integer NOT NULL,
    held_at  bigint NOT NULL,
    next_try bigint,
    discard  text NOT NULL DEFAULT '', -- an operator's reason to drop it when its turn comes
    envelope text NOT NULL,            -- JSON
    payload  bytea NOT NULL,
    UNIQUE (owner, lane, version, id)
);
CREATE INDEX held_due ON postrider.held (owner, next_try) WHERE next_try IS NOT NULL;
CREATE INDEX held_unhandled ON postrider.held (owner, type) WHERE reason = 'unhandled';

-- The versions that an owner passed over on an operator's word.
CREATE TABLE postrider.discards (
    owner        text COLLATE "C" NOT NULL,
    lane         text COLLATE "C" NOT NULL,
    version      bigint NOT NULL,
    last_version bigint NOT NULL,
    id           text COLLATE "C" NOT NULL, -- empty for a skipped gap
    type         text NOT NULL,
    reason       text NOT NULL,
    discarded_at bigint NOT NULL,
    PRIMARY KEY (owner, lane, version, id)
);

CREATE TABLE postrider.consumers (
    name        text COLLATE "C" PRIMARY KEY,
    gated       boolean NOT NULL,
    types       text NOT NULL DEFAULT '[]', -- JSON: the event types that the last build to start knows
    rate        double precision NOT NULL DEFAULT 0, -- messages applied a second, as of seen_at
    started_at  bigint NOT NULL,
    paused      boolean NOT NULL DEFAULT false,
    seen_at     bigint,                    -- when a process last ran it
    compared_at bigint NOT NULL DEFAULT 0, -- when stream heads were last compared
    expired_at  bigint NOT NULL DEFAULT 0  -- when the inbox was last trimmed
);

-- The version gate. "previous" lets one statement lock a row, advance it and return what it was.
CREATE TABLE postrider.applied (
    ref      bigint GENERATED ALWAYS AS IDENTITY (CACHE 1000),
    version  bigint NOT NULL,
    previous bigint NOT NULL DEFAULT 0,
    erased   bigint NOT NULL DEFAULT 0, -- the version of the last tombstone that has arrived
    passed   bigint NOT NULL DEFAULT 0, -- how many of the first versions were skipped or discarded
    consumer text COLLATE "C" NOT NULL,
    lane     text COLLATE "C" NOT NULL,
    PRIMARY KEY (consumer, lane)
) WITH (fillfactor = 70);

-- "ref" is that of the stream's row in "applied". It is NULL where no gate stands
-- behind the entry, which then never expires.
CREATE TABLE postrider.inbox (
    ref        bigint,
    version    bigint NOT NULL,
    applied_at bigint NOT NULL,
    consumer   text COLLATE "C" NOT NULL,
    id         text COLLATE "C" NOT NULL,
    PRIMARY KEY (id, consumer)
);
CREATE INDEX inbox_version ON postrider.inbox (ref, version) WHERE ref IS NOT NULL;

-- The missing versions run from the applied version + 1 to last_version.
CREATE TABLE postrider.gaps (
    consumer     text COLLATE "C" NOT NULL,
    lane         text COLLATE "C" NOT NULL,
    last_version bigint NOT NULL,
    noticed_at   bigint NOT NULL,
    attempts     integer NOT NULL DEFAULT 0,
    next_try     bigint NOT NULL,
    error        text NOT NULL DEFAULT '',
    skip         text NOT NULL DEFAULT '', -- an operator's reason to go on without them
    PRIMARY KEY (consumer, lane)
);
CREATE INDEX gaps_due ON postrider.gaps (consumer, next_try);

-- The event types that a consumer has ignored at least once.
CREATE TABLE postrider.skipped_types (
    consumer text COLLATE "C" NOT NULL,
    type     text NOT NULL,
    PRIMARY KEY (consumer, type)
);
