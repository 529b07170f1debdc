ALTER TABLE toolgate_charges ADD COLUMN exact TEXT COLLATE "C";

CREATE TABLE toolgate_policies (
    digest TEXT COLLATE "C" PRIMARY KEY,
    version TEXT COLLATE "C" NOT NULL,
    text TEXT COLLATE "C" NOT NULL,
    seen_at BIGINT NOT NULL,
    replaces TEXT COLLATE "C",
    accepted_by TEXT COLLATE "C",
    accepted_at BIGINT
);
CREATE TABLE toolgate_policy_files (
    path TEXT COLLATE "C" PRIMARY KEY,
    accepted TEXT COLLATE "C" NOT NULL,
    since BIGINT NOT NULL,
    waiting TEXT COLLATE "C"
);

ALTER TABLE toolgate_runs ADD COLUMN tenant TEXT COLLATE "C" NOT NULL DEFAULT '';
DROP INDEX toolgate_runs_by_session;
CREATE UNIQUE INDEX toolgate_runs_by_session ON toolgate_runs (org, session, tenant, position) WHERE session IS NOT NULL;
CREATE INDEX toolgate_runs_by_tenant ON toolgate_runs (org, tenant, no) WHERE tenant <> '';

ALTER TABLE toolgate_charges ADD COLUMN tenant TEXT COLLATE "C" NOT NULL DEFAULT '';
DROP INDEX toolgate_charges_by_time;
CREATE INDEX toolgate_charges_by_time ON toolgate_charges (org, tenant, rule, actor, at);

CREATE TABLE toolgate_counts (
    org TEXT COLLATE "C" NOT NULL,
    kind TEXT COLLATE "C" NOT NULL,
    hour BIGINT NOT NULL,
    tenant TEXT COLLATE "C" NOT NULL,
    name TEXT COLLATE "C" NOT NULL,
    total BIGINT NOT NULL,
    run_id TEXT COLLATE "C" NOT NULL,
    PRIMARY KEY (org, kind, hour, tenant, name)
);
CREATE INDEX toolgate_counts_by_tenant ON toolgate_counts (org, tenant, kind, hour);
INSERT INTO toolgate_counts SELECT org, kind, hour, '', name, total, run_id FROM toolgate_tallies;
DROP TABLE toolgate_tallies;

-- Tags now have times, and there are more of them. So every run that was counted is read again, for its tags alone.
DROP TABLE toolgate_run_tags;
CREATE TABLE toolgate_run_tags (
    org TEXT COLLATE "C" NOT NULL,
    tag TEXT COLLATE "C" NOT NULL,
    run BIGINT NOT NULL,
    minute BIGINT NOT NULL,
    PRIMARY KEY (org, tag, run, minute)
);
CREATE INDEX toolgate_run_tags_by_run ON toolgate_run_tags (run);
ALTER TABLE toolgate_index_watch ADD COLUMN counted BIGINT NOT NULL DEFAULT 0;
UPDATE toolgate_index_watch SET counted = events, events = 0;
INSERT INTO toolgate_index_watch (run, events, since, counted)
SELECT r.no, 0, r.updated_at, r.events FROM toolgate_runs r CROSS JOIN toolgate_index_cursor c
WHERE r.no <= c.run AND r.tombstone IS NULL AND NOT EXISTS (SELECT 1 FROM toolgate_index_watch w WHERE w.run = r.no);

-- Nobody signed an answer that no worker has taken up yet, so it is asked for again.
UPDATE toolgate_approvals SET answer = NULL;
ALTER TABLE toolgate_approvals ADD COLUMN not_run_at BIGINT;
CREATE INDEX toolgate_approvals_answered ON toolgate_approvals (org) WHERE open = 1 AND answer IS NOT NULL;
CREATE INDEX toolgate_approvals_by_expiry ON toolgate_approvals (org, expires_at) WHERE open = 1;
CREATE INDEX toolgate_approvals_not_run ON toolgate_approvals (org, not_run_at) WHERE not_run_at IS NOT NULL;
CREATE TABLE toolgate_answers (
    org TEXT COLLATE "C" NOT NULL,
    approval TEXT COLLATE "C" NOT NULL,
    seq BIGINT NOT NULL,
    body TEXT COLLATE "C" NOT NULL,
    PRIMARY KEY (org, approval, seq)
);

CREATE TABLE toolgate_changes (
    org TEXT COLLATE "C" NOT NULL,
    seq BIGINT NOT NULL,
    body TEXT COLLATE "C" NOT NULL,
    author TEXT COLLATE "C",
    seal_key TEXT COLLATE "C" NOT NULL,
    seal TEXT COLLATE "C" NOT NULL,
    PRIMARY KEY (org, seq)
);

-- The organisations whose settings the first process with a key is to move into their logs.
CREATE TABLE toolgate_upgraded (org TEXT COLLATE "C" PRIMARY KEY);
INSERT INTO toolgate_upgraded
SELECT org FROM toolgate_endpoints UNION SELECT org FROM toolgate_tokens UNION SELECT org FROM toolgate_pins
UNION SELECT org FROM toolgate_tools UNION SELECT org FROM toolgate_runs WHERE cancelled_by IS NOT NULL;

CREATE TABLE toolgate_subscribers (
    org TEXT COLLATE "C" NOT NULL,
    subscriber TEXT COLLATE "C" NOT NULL,
    seen_at BIGINT NOT NULL,
    PRIMARY KEY (org, subscriber)
);
CREATE TABLE toolgate_notices (
    org TEXT COLLATE "C" NOT NULL,
    subscriber TEXT COLLATE "C" NOT NULL,
    approval TEXT COLLATE "C" NOT NULL,
    topic TEXT COLLATE "C" NOT NULL,
    due_at BIGINT NOT NULL,
    attempts BIGINT NOT NULL,
    PRIMARY KEY (org, subscriber, approval, topic)
);
CREATE INDEX toolgate_notices_due ON toolgate_notices (org, subscriber, due_at);

CREATE TABLE toolgate_sign_ins (
    org TEXT COLLATE "C" NOT NULL,
    id TEXT COLLATE "C" NOT NULL,
    holder TEXT COLLATE "C" NOT NULL,
    expires_at BIGINT NOT NULL,
    body TEXT COLLATE "C" NOT NULL,
    seal_key TEXT COLLATE "C" NOT NULL,
    seal TEXT COLLATE "C" NOT NULL,
    PRIMARY KEY (org, id)
);
CREATE INDEX toolgate_sign_ins_by_holder ON toolgate_sign_ins (org, holder);
