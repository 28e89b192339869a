-- One row per experiment with horizons, fold, patient and horizon. A fold gives none beyond its training follow-up.
CREATE TABLE survival_probabilities (
    experiment VARCHAR NOT NULL,
    fold INTEGER NOT NULL,
    cohort VARCHAR NOT NULL,
    case_id VARCHAR NOT NULL,
    horizon DOUBLE NOT NULL,      -- in the unit of the sheet
    part VARCHAR NOT NULL,
    probability DOUBLE NOT NULL,  -- of being free of the event
    seen_patients BOOLEAN NOT NULL,
    key VARCHAR NOT NULL
);

-- One row per experiment, tested cohort, horizon and point of a curve.
CREATE TABLE horizon_curves (
    experiment VARCHAR NOT NULL,
    cohort VARCHAR NOT NULL,
    part VARCHAR NOT NULL,
    horizon DOUBLE NOT NULL,
    curve VARCHAR NOT NULL,     -- calibration or decision
    x DOUBLE NOT NULL,          -- a group's predicted probability of the event, or a threshold on that
    y DOUBLE NOT NULL,          -- Kaplan-Meier's estimate of it, or the net benefit
    low DOUBLE,                 -- 95%
    high DOUBLE,
    patients INTEGER NOT NULL,  -- in the group, or from the threshold upwards
    seen_patients BOOLEAN NOT NULL,
    key VARCHAR NOT NULL
);

-- One row per experiment, tested cohort, outcome, analysis and term: a hazard or an odds ratio among held-out patients.
CREATE TABLE effect_ratios (
    experiment VARCHAR NOT NULL,
    cohort VARCHAR NOT NULL,
    part VARCHAR NOT NULL,
    outcome VARCHAR,            -- the class whose odds it is of; NULL for survival
    analysis VARCHAR NOT NULL,  -- alone, adjusted, stratified or subgroup
    position INTEGER NOT NULL,  -- the order in which to read the rows
    covariate VARCHAR,          -- NULL for the image; if stratified or in a subgroup, the column within which the image is judged
    category VARCHAR,           -- NULL for a number; high for the image's risk group
    reference VARCHAR,          -- the category that it is against
    per DOUBLE,                 -- how many of a number's units it is for; the image's is the s.d. of training patients
    ratio DOUBLE,
    low DOUBLE,                 -- 95%
    high DOUBLE,
    p_value DOUBLE,
    note VARCHAR,               -- why there is no ratio
    patients INTEGER NOT NULL,  -- in the model: those who lack none of its values
    events INTEGER NOT NULL,    -- or patients of the class
    category_patients INTEGER,
    category_events INTEGER,
    p_proportional DOUBLE,      -- of the test that its hazard ratio stays the same over time
    p_all_proportional DOUBLE,  -- the same for all the model's terms together
    p_interaction DOUBLE,       -- of the test that the image's ratio is the same in all the column's subgroups
    seen_patients BOOLEAN NOT NULL,
    key VARCHAR NOT NULL
);
