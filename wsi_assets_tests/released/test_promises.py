"""What a release stored must keep opening."""

import tarfile
from pathlib import Path

import pytest

import wsi_assets
from wsi_assets.engine.layout import STORE_FORMAT
from wsi_assets.scoring.model_folder import MODEL_FORMAT
from wsi_assets_tests.support.studies import StudyFolder

HERE = Path(__file__).parent
RESULTS = (
    # Another processor gives other last digits.
    "SELECT experiment, fold, slide_id, class, round(probability, 4) FROM probabilities ORDER BY ALL",
    "SELECT scan_id, model_version, predicted, confidence, prediction_set, scored_at, key, model_key FROM score_log",
    "SELECT experiment, model_version, current, deployed_at, key FROM model_versions ORDER BY ALL",
    # A release may find the tissue, judge and draw again, which is quick. Format 1 had no statistics or map.
    """SELECT asset, subject, created_at, seconds FROM artifacts
    WHERE asset NOT IN (
        'tissue_mask', 'patch_bag', 'cohort_manifest', 'experiment_inputs', 'metrics', 'deployed_model', 'report',
        'statistics', 'knn_metrics', 'slide_map'
    )
    ORDER BY ALL""",
)
SINCE_FORMAT_2 = (
    "SELECT * FROM reviews ORDER BY ALL",
    "SELECT * FROM audit_log WHERE action <> 'migrate' ORDER BY ALL",
    # Format 2 hardly penalised the covariates' weights, so what rests on those is corrected.
    """SELECT experiment, fold, case_id, observed, event,
    round(predicted, 4) * (experiment = 'survival__image_only')::INTEGER FROM outcome_predictions ORDER BY ALL""",
)
ARCHIVES = sorted(int(path.name.removesuffix(".tar.xz").removeprefix("format_")) for path in HERE.glob("*.tar.xz"))


def unpacked(number, folder):
    with tarfile.open(HERE / f"format_{number}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return StudyFolder(folder / "study")


def test_every_format_has_its_archive():
    assert list(range(1, max(STORE_FORMAT, MODEL_FORMAT) + 1)) == ARCHIVES


def encode_only(study):
    """Make the features of `tiny`, and train nothing."""
    study.replace("[cohorts.synthetic]", '[cohorts.synthetic]\nencoders = ["tiny"]')
    study("run", "synthetic")


# The newest archive's Dagster history is like that of any test in defs/.
@pytest.mark.parametrize(
    "number", [*(pytest.param(one, marks=pytest.mark.history) for one in ARCHIVES[:-1]), ARCHIVES[-1]]
)
def test_a_study_and_a_model_of_each_format_open_whole(number, tmp_path):
    study = unpacked(number, tmp_path)
    queries = RESULTS + (SINCE_FORMAT_2 if number > 1 else ())
    results = [study.sql(query) for query in queries]
    assert all(results)
    (study / "results.duckdb").unlink()
    for command in ("status", "run") if number == 1 else ("run",):  # Only converting format 1 makes status publish.
        study(command)
        assert [study.sql(query) for query in queries] == results

    scan = study / "inbox/incoming/core.tiff"
    scores = wsi_assets.score(scan, model=tmp_path / "model", preset="bwh_biopsy")
    assert scores["p_sheets"].item() == pytest.approx(
        study.value("SELECT arg_max(probability, model_version) FROM score_probabilities WHERE class = 'sheets'"),
        abs=1e-4,
    )
    assert " ok " in study("score", scan, "--experiment", "words", "--preset", "bwh_biopsy").out
    if number > 1:
        (tmp_path / "ages.csv").write_text("slide_id,age\ns1a,60\n")
        scored = wsi_assets.score(
            study / "bags/s1a.pt", model=tmp_path / "survival_model", covariates=tmp_path / "ages.csv"
        )
        assert scored["risk_group"].item() in {"low", "high"}
