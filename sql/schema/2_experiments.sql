-- One row per experiment.
CREATE TABLE experiments (
    experiment VARCHAR NOT NULL,
    sweep VARCHAR,
    cohort VARCHAR NOT NULL,
    target VARCHAR NOT NULL,
    model VARCHAR NOT NULL,
    encoder VARCHAR,            -- or a named folder of features; NULL for one with no name
    label_fraction DOUBLE NOT NULL,
    classes VARCHAR[] NOT NULL, -- of two, the second is the positive one; empty for regression and survival
    task VARCHAR NOT NULL,
    split_scheme VARCHAR NOT NULL,
    group_by VARCHAR,
    left_out INTEGER NOT NULL,  -- slides with no label, or one that no class takes
    recipe VARCHAR NOT NULL,    -- paper, tuned or batched
    clustering BOOLEAN,         -- NULL unless the model is CLAM
    seen_patients BOOLEAN NOT NULL,  -- its encoder trained on patients that it tests, so its results flatter it
    settings JSON NOT NULL,     -- every setting of the model
    unit VARCHAR NOT NULL,      -- what one bag is: a slide or a patient
    metric VARCHAR NOT NULL,    -- its task's headline metric
    event VARCHAR,              -- survival's event column; target is then its time
    covariates VARCHAR[] NOT NULL,
    init_from VARCHAR,
    site_robust BOOLEAN,
    selection VARCHAR,          -- best or ensemble, for what select adds to a sweep; model then says the same
    horizons DOUBLE[],
    time_unit VARCHAR           -- days, weeks, months or years; NULL if it is not known
);

-- One row per experiment and cohort that it tests: what its figures there must say of themselves.
CREATE TABLE experiment_cohorts (
    experiment VARCHAR NOT NULL,
    cohort VARCHAR NOT NULL,
    held_out VARCHAR NOT NULL,  -- site if the tested sites are known to be new to the model, else patient
    marks VARCHAR[],            -- the kinds of warning that make its figures doubtful; NULL if there is none
    features VARCHAR            -- their name in slide_map and site_signal, if it reads one set of them
);

-- One row per experiment, fold and slide, usable or not.
CREATE TABLE splits (
    experiment VARCHAR NOT NULL,
    fold INTEGER NOT NULL,
    cohort VARCHAR NOT NULL,
    slide_id VARCHAR NOT NULL,
    case_id VARCHAR NOT NULL,
    part VARCHAR NOT NULL
);

-- One row per site-robust experiment and fold: what its site map was learnt from.
CREATE TABLE site_maps (
    experiment VARCHAR NOT NULL,
    fold INTEGER NOT NULL,
    sites INTEGER NOT NULL,       -- the training sites that have two patients or more
    reference_sites INTEGER NOT NULL,
    rescans INTEGER NOT NULL,
    strength DOUBLE NOT NULL,     -- of the sites' directions; at 0, sites are only weighed
    directions INTEGER NOT NULL,  -- how many the map shrinks
    key VARCHAR NOT NULL
);

-- One row per experiment, fold and epoch.
CREATE TABLE training_curves (
    experiment VARCHAR NOT NULL,
    fold INTEGER NOT NULL,
    epoch INTEGER NOT NULL,
    train_loss DOUBLE NOT NULL,
    val_loss DOUBLE,
    val_accuracy DOUBLE,
    kept BOOLEAN NOT NULL,  -- the epoch whose weights the checkpoint holds
    key VARCHAR NOT NULL
);
