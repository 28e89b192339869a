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
SELECT one.cohort, one.slide_id, one.case_id, other.cohort AS other_cohort, other.slide_id AS other_slide_id,
    other.case_id AS other_case_id, max(similarity) AS similarity
FROM look_alike_pairs pair
JOIN (FROM slides JOIN cohorts USING (cohort)) one ON one.cohort = first_cohort AND one.slide_id = pair.slide_id
JOIN (FROM slides JOIN cohorts USING (cohort)) other ON other.cohort = other_cohort AND other.slide_id = other_slide_id
WHERE one.case_id <> other.case_id
    AND NOT (one.rescan_of IS NOT DISTINCT FROM other.cohort AND ends_with(one.case_id, other.case_id))
    AND NOT (other.rescan_of IS NOT DISTINCT FROM one.cohort AND ends_with(other.case_id, one.case_id))
GROUP BY ALL;
