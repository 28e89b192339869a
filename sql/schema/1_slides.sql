-- One row per cohort.
CREATE TABLE cohorts (cohort VARCHAR NOT NULL, rescan_of VARCHAR, resample BOOLEAN NOT NULL, id_prefix VARCHAR NOT NULL);

-- One row per cohort and slide. status is NULL until the slide has been looked at.
CREATE TABLE slides (
    cohort VARCHAR NOT NULL,
    slide_id VARCHAR NOT NULL,
    case_id VARCHAR NOT NULL,
    label VARCHAR,
    status VARCHAR,
    reason VARCHAR,
    source_mpp DOUBLE,
    tissue_mm2 DOUBLE,
    discarded_mm2 DOUBLE,  -- stained pieces too small for the preset
    pen_mm2 DOUBLE,        -- left out as ink
    edge_mm2 DOUBLE,       -- left out as a coverslip's edge
    blur DOUBLE,           -- the share of sampled spots that are out of focus
    outlined BOOLEAN,      -- a drawn outline replaces the mask
    provenance JSON,       -- what a bag made elsewhere says of itself
    patches INTEGER,       -- at the default geometry, unless only other encoders or folders are used: then the first's
    path VARCHAR,
    reachable BOOLEAN,     -- false: the file is gone for now, and its results are kept
    preview VARCHAR,       -- the mask's picture, relative to the study
    haze_mm2 DOUBLE,       -- left out as an even tint, such as a smear of mountant
    fill_mm2 DOUBLE,       -- left out as black fill, a border or an eyepiece's ring
    removed_mm2 DOUBLE     -- the part of pen, edge and haze that is coloured enough to be tissue
);

-- One row per cohort, slide and further column of the sheet.
CREATE TABLE slide_attributes (
    cohort VARCHAR NOT NULL,
    slide_id VARCHAR NOT NULL,
    name VARCHAR NOT NULL,
    value VARCHAR NOT NULL
);

-- One row per current artefact and user of it. Identical slides share a key.
CREATE TABLE artifacts (
    asset VARCHAR NOT NULL,
    cohort VARCHAR NOT NULL,
    subject VARCHAR NOT NULL,  -- a slide id, a cohort, an experiment, or experiment/fold
    key VARCHAR NOT NULL,
    path VARCHAR NOT NULL,     -- relative to the study
    bytes BIGINT NOT NULL,
    seconds DOUBLE NOT NULL,
    created_at TIMESTAMP NOT NULL  -- UTC
);
