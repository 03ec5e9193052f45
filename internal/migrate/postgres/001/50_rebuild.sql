-- Which code a consumer's rows were built by, and the newest that is running.
-- The types are JSON: the event types that the projections handle.
CREATE TABLE postrider.revisions (
    consumer       text COLLATE "C" PRIMARY KEY,
    revision       integer NOT NULL,
    rebuilt_types  text NOT NULL DEFAULT '[]',
    unordered      boolean NOT NULL DEFAULT false, -- rows were folded from messages with no stream
    build_revision integer NOT NULL,
    build_types    text NOT NULL,
    build_seen_at  bigint NOT NULL DEFAULT 0
);

-- A consumer's latest rebuild. Its rows are in tables named shadow_HASH_N, which the consumer creates.
CREATE TABLE postrider.rebuilds (
    consumer     text COLLATE "C" PRIMARY KEY,
    id           text NOT NULL,
    state        text NOT NULL,
    options      text NOT NULL, -- JSON
    revision     integer NOT NULL,
    types        text NOT NULL,
    fill         boolean NOT NULL,
    accepted     boolean NOT NULL,
    worker       text NOT NULL DEFAULT '',
    lease_until  bigint NOT NULL DEFAULT 0,
    frozen_until bigint NOT NULL DEFAULT 0, -- live rounds wait until then
    after_lane   text NOT NULL DEFAULT '',  -- how far the first pass has come
    shadows      integer NOT NULL DEFAULT 0,
    done         bigint NOT NULL DEFAULT 0,
    total        bigint NOT NULL DEFAULT 0,
    rate         double precision NOT NULL DEFAULT 0,
    paused_for   bigint NOT NULL DEFAULT 0,
    started_at   bigint NOT NULL,
    updated_at   bigint NOT NULL,
    error        text NOT NULL DEFAULT '',
    comparison   text NOT NULL DEFAULT '',  -- JSON
    quoted_comparison text NOT NULL DEFAULT '' -- the same with values from the rows, so an erasure clears it
);

CREATE TABLE postrider.shadow_versions (
    consumer text COLLATE "C" NOT NULL,
    lane     text COLLATE "C" NOT NULL,
    version  bigint NOT NULL,
    PRIMARY KEY (consumer, lane)
);

-- The streams that have moved in the live tables since the shadow last looked.
CREATE TABLE postrider.shadow_backlog (
    seq      bigint GENERATED ALWAYS AS IDENTITY,
    consumer text COLLATE "C" NOT NULL,
    lane     text COLLATE "C" NOT NULL,
    PRIMARY KEY (consumer, seq)
);
