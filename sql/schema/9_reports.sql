-- One row per experiment, annotated slide and annotator: high attention against the drawn region, over tissue only.
CREATE TABLE annotation_metrics (
    experiment VARCHAR NOT NULL,
    cohort VARCHAR NOT NULL,
    slide_id VARCHAR NOT NULL,
    annotator VARCHAR NOT NULL,
    part VARCHAR NOT NULL,      -- its part in the folds that drew the map; unused where they left it out
    class VARCHAR NOT NULL,
    kind VARCHAR NOT NULL,      -- attention percentiles, or patch probability
    threshold DOUBLE NOT NULL,
    overlap DOUBLE NOT NULL,
    method VARCHAR NOT NULL,
    dice DOUBLE,
    iou DOUBLE,
    kappa DOUBLE,
    attended_share DOUBLE NOT NULL,
    annotated_share DOUBLE NOT NULL,
    seen_patients BOOLEAN NOT NULL,
    key VARCHAR NOT NULL
);

-- One row per experiment and held-out slide of fold 0: the first two principal components of its vector.
CREATE TABLE pca_slides AS
SELECT experiment, cohort, slide_id, part, label, 0::DOUBLE AS x, 0::DOUBLE AS y, key FROM predictions;

-- The same for a sample of their patches. called is the class that the model gives the patch, or agnostic.
CREATE TABLE pca_patches AS SELECT *, 0 AS patch, '' AS called FROM pca_slides;

-- One row per experiment and slide that its report draws. path is relative to the study.
CREATE TABLE heatmaps AS SELECT experiment, cohort, slide_id, '' AS path, key FROM predictions;

-- One row per experiment.
CREATE TABLE methods (experiment VARCHAR NOT NULL, text VARCHAR NOT NULL, key VARCHAR NOT NULL);
