-- One row per subject and kind: whatever was skipped, removed or is in doubt, as the study is now.
CREATE TABLE warnings (
    subject VARCHAR NOT NULL,  -- a slide, scan, cohort, inbox or experiment; cohort/id where two slides share an id
    kind VARCHAR NOT NULL,
    cohort VARCHAR,            -- or the inbox
    message VARCHAR NOT NULL,
    effect VARCHAR             -- exclude, mark or inform; a refusal that the study overrides is a mark
);

-- One row per event that changed a record or removed files.
CREATE TABLE audit_log (
    "at" TIMESTAMP NOT NULL,  -- UTC
    who VARCHAR NOT NULL,     -- the login name, or the name that a reviewer gave
    action VARCHAR NOT NULL,  -- deploy, rollback, clean, export, migrate, rename, redo, salvage, review or undo_review
    subject VARCHAR NOT NULL,
    detail VARCHAR NOT NULL,
    reason VARCHAR
);
