-- One row per cohort, set of features and usable slide: the first two principal components of the slides' means.
CREATE TABLE slide_map (
    cohort VARCHAR NOT NULL,
    features VARCHAR NOT NULL,  -- the encoder or the folder; empty for a folder with no name
    slide_id VARCHAR NOT NULL,
    x DOUBLE NOT NULL,
    y DOUBLE NOT NULL,
    outlier BOOLEAN NOT NULL,   -- it lies unusually far from its nearest neighbours
    key VARCHAR NOT NULL
);

-- One row per search and pair of slides that look like one, whoever their patients are.
CREATE TABLE look_alike_pairs (
    first_cohort VARCHAR NOT NULL,
    slide_id VARCHAR NOT NULL,
    other_cohort VARCHAR NOT NULL,
    other_slide_id VARCHAR NOT NULL,
    similarity DOUBLE NOT NULL,
    key VARCHAR NOT NULL
);

-- One row per pair of slides of different patients that look like one slide. A declared rescan is left out.
CREATE VIEW look_alikes AS
WITH scanned AS (
    SELECT cohort, slide_id, case_id, (coalesce(rescan_of, cohort), slide_id[length(id_prefix) + 1:]) AS first_scan
    FROM slides JOIN cohorts USING (cohort)
)
SELECT one.cohort, one.slide_id, one.case_id, other.cohort AS other_cohort, other.slide_id AS other_slide_id,
    other.case_id AS other_case_id, max(similarity) AS similarity
FROM look_alike_pairs pair
JOIN scanned one ON one.cohort = first_cohort AND one.slide_id = pair.slide_id
JOIN scanned other ON other.cohort = other_cohort AND other.slide_id = other_slide_id
WHERE one.case_id <> other.case_id AND one.first_scan <> other.first_scan
GROUP BY ALL;
