ALTER TABLE toolgate_charges ADD COLUMN exact TEXT;

CREATE TABLE toolgate_policies (
    digest TEXT PRIMARY KEY,
    version TEXT NOT NULL,
    text TEXT NOT NULL,
    seen_at BIGINT NOT NULL,
    replaces TEXT,
    accepted_by TEXT,
    accepted_at BIGINT
);
CREATE TABLE toolgate_policy_files (
    path TEXT PRIMARY KEY,
    accepted TEXT NOT NULL,
    since BIGINT NOT NULL,
    waiting TEXT
);
