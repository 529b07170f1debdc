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
