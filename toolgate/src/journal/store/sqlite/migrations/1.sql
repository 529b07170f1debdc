CREATE TABLE toolgate_format (version BIGINT NOT NULL);
INSERT INTO toolgate_format VALUES (0);

CREATE TABLE toolgate_runs (
    no INTEGER PRIMARY KEY,
    org TEXT NOT NULL,
    id TEXT NOT NULL,
    agent TEXT NOT NULL,
    actor TEXT,
    session TEXT,
    position BIGINT NOT NULL,
    started_at BIGINT NOT NULL,
    updated_at BIGINT NOT NULL,
    status TEXT NOT NULL,
    events BIGINT NOT NULL,
    head TEXT NOT NULL,
    seal_key TEXT NOT NULL,
    seal TEXT NOT NULL,
    epoch BIGINT NOT NULL,
    lease_until BIGINT NOT NULL,
    cancelled_by TEXT,
    tombstone TEXT,
    moved_to TEXT,
    UNIQUE (org, id)
);
CREATE UNIQUE INDEX toolgate_runs_by_session ON toolgate_runs (org, session, position) WHERE session IS NOT NULL;
CREATE INDEX toolgate_runs_running ON toolgate_runs (no) WHERE status = 'running';

CREATE TABLE toolgate_events (
    run BIGINT NOT NULL,
    seq BIGINT NOT NULL,
    hash BLOB NOT NULL,
    body TEXT NOT NULL,
    PRIMARY KEY (run, seq)
);

CREATE TABLE toolgate_approvals (
    org TEXT NOT NULL,
    id TEXT NOT NULL,
    run BIGINT NOT NULL,
    seq BIGINT NOT NULL,
    created_at BIGINT NOT NULL,
    expires_at BIGINT,
    answer TEXT,
    open BIGINT NOT NULL,
    PRIMARY KEY (org, id)
);
CREATE INDEX toolgate_approvals_open ON toolgate_approvals (org, created_at) WHERE open = 1;
CREATE INDEX toolgate_approvals_by_run ON toolgate_approvals (run);

CREATE TABLE toolgate_endpoints (
    org TEXT NOT NULL,
    entry TEXT NOT NULL,
    added_at BIGINT NOT NULL,
    revoked_at BIGINT,
    revision BIGINT NOT NULL,
    PRIMARY KEY (org, entry)
);
CREATE INDEX toolgate_endpoints_by_revision ON toolgate_endpoints (org, revision);

CREATE TABLE toolgate_tools (
    org TEXT NOT NULL,
    name TEXT NOT NULL,
    digest TEXT NOT NULL,
    spec TEXT NOT NULL,
    seen_at BIGINT NOT NULL,
    PRIMARY KEY (org, name, digest)
);

CREATE TABLE toolgate_pins (
    org TEXT NOT NULL,
    server TEXT NOT NULL,
    tool TEXT NOT NULL,
    pinned TEXT NOT NULL,
    pinned_at BIGINT NOT NULL,
    accepted_by TEXT,
    changed TEXT,
    changed_at BIGINT,
    PRIMARY KEY (org, server, tool)
);

CREATE TABLE toolgate_tokens (
    org TEXT NOT NULL,
    name TEXT NOT NULL,
    role TEXT NOT NULL,
    digest TEXT NOT NULL UNIQUE,
    created_at BIGINT NOT NULL,
    revoked_at BIGINT,
    PRIMARY KEY (org, name)
);

CREATE TABLE toolgate_index_cursor (revision BIGINT NOT NULL, run BIGINT NOT NULL);
INSERT INTO toolgate_index_cursor VALUES (0, 0);
CREATE TABLE toolgate_index_watch (run BIGINT PRIMARY KEY, events BIGINT NOT NULL, since BIGINT NOT NULL);
CREATE TABLE toolgate_run_tags (org TEXT NOT NULL, tag TEXT NOT NULL, run BIGINT NOT NULL, PRIMARY KEY (org, tag, run));
CREATE INDEX toolgate_run_tags_by_run ON toolgate_run_tags (run);
CREATE TABLE toolgate_tallies (
    org TEXT NOT NULL,
    kind TEXT NOT NULL,
    hour BIGINT NOT NULL,
    name TEXT NOT NULL,
    total BIGINT NOT NULL,
    run_id TEXT NOT NULL,
    PRIMARY KEY (org, kind, hour, name)
);

CREATE TABLE toolgate_charges (
    org TEXT NOT NULL,
    rule TEXT NOT NULL,
    actor TEXT NOT NULL,
    call TEXT NOT NULL,
    at BIGINT NOT NULL,
    amount DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (org, rule, call)
);
CREATE INDEX toolgate_charges_by_time ON toolgate_charges (org, rule, actor, at);
