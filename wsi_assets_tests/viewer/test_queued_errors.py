"""Which of an experiment's errors the review queue lists."""

import torch

from wsi_assets.engine.queries import ask
from wsi_assets_tests.support.outcomes import REGRESSION, experiment, make_outcome_study, write_rows


def test_neither_a_baseline_nor_an_unusable_slide_is_queued_as_an_error(tmp_path):
    text = experiment("level", REGRESSION, 'unit = "patient"\ncovariates = "age"', model="mean_pool", training="")
    study = make_outcome_study(tmp_path, text, patients=30)
    write_rows(study / "labels.csv", [row | {"level": 900} if row["case_id"] == "p0" else row for row in study.rows])
    torch.save(torch.empty(0, 6), study / "bags/s0b.pt")
    study("run")
    assert study.value("SELECT count(DISTINCT experiment) FROM outcome_predictions") == 3

    columns, rows = ask(study.folder, "review_queue")
    errors = [row for row in (dict(zip(columns, cells, strict=True)) for cells in rows) if row["reason"] == "error"]
    assert {row["experiment"] for row in errors} == {"level"}
    assert {row["slide_id"] for row in errors} & {"s0a", "s0b"} == {"s0a"}
