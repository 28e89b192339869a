"""Results that format 2 stored as one file for each of today's views."""

import re

import pytest

from wsi_assets_tests.released.test_promises import unpacked

QUERIES = (
    "SELECT experiment, fold, cohort, part, slides, excluded, round(auc, 9), round(auprc, 9), note FROM fold_metrics",
    "SELECT experiment, fold, cohort, part, slides, patients, excluded, round(accuracy, 9) FROM patient_metrics",
    "SELECT experiment, cohort, part, slides, round(balanced_accuracy, 9) FROM ensemble_metrics",
    "SELECT experiment, fold, cohort, part, level, class, support, round(specificity, 9) FROM class_metrics",
    "SELECT experiment, fold, cohort, part, level, metric, round(value, 9) FROM metric_values",
    "SELECT experiment, fold, case_id, label, predicted, round(confidence, 4) FROM patient_predictions",
    "SELECT experiment, slide_id, class, round(probability, 4) FROM ensemble_probabilities",
    "SELECT experiment, part, slide_id, folds, predicted, round(confidence, 4) FROM slide_predictions",
    "SELECT experiment, fold, case_id, part, observed, event, round(predicted, 4) FROM outcome_predictions",
)
CORRECTED = (
    "SELECT experiment, fold, cohort, part, level, metric, round(value, 9), round(low, 9), note FROM metric_values",
    "SELECT experiment, cohort, part, level, metric, round(value, 9), round(high, 9) FROM pooled_metrics "
    "WHERE NOT regexp_matches(metric, 'auprc|brier|calibration|hazard|follow_up')",  # Those came later.
    "SELECT * EXCLUDE (key) REPLACE (round(predicted, 4) AS predicted) FROM outcome_predictions",
)
"""A run widens format 2's intervals, and ranks its risks by the corrected weights of the covariates."""


@pytest.mark.slow
def test_the_views_hold_what_the_tables_held_and_nothing_is_trained_again(tmp_path):
    study = unpacked(2, tmp_path)

    def results(queries):
        return [study.sql(f"{query} ORDER BY ALL") for query in queries]

    before, uncorrected = results(QUERIES), results(CORRECTED)
    assert all(before + uncorrected)
    study("sql", "leaderboard")  # It carries the old rows over.
    assert results(QUERIES + CORRECTED) == before + uncorrected
    told = study("run").err
    assert results(QUERIES) == before
    assert study.value("SELECT count(DISTINCT kind) FROM all_metrics") >= 3
    judging = {"metrics", "knn_metrics", "statistics", "report", "deployed_model"}
    (line,) = re.findall(r"^Made (.*)", told, re.MULTILINE)  # All else is reused, since the masks come out the same.
    made = set(re.findall(r"\d+ (\w+)", line))
    assert (
        {"statistics"}
        <= made
        <= {*judging, "tissue_mask", "patch_bag", "cohort_manifest", "slide_map", "experiment_inputs"}
    )
