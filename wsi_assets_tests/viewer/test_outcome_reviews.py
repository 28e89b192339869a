"""Reviews where the label is a grade, a number or a follow-up."""

import numpy as np
import pytest

from wsi_assets.engine.queries import ready_queries
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets_tests.support.outcomes import (
    SURVIVAL,
    c_index_within_folds,
    experiment,
    make_outcome_study,
    write_rows,
)
from wsi_assets_tests.support.viewer import reviewing

TESTED = "FROM outcome_predictions WHERE experiment = ? AND part = 'test'"
QUEUE = ready_queries()["review_queue"].read_text()


@pytest.fixture
def study(finished_outcomes, tmp_path):
    study = finished_outcomes.copy_to(tmp_path / "study")
    study.rows = finished_outcomes.rows
    return study


@pytest.fixture
def viewer(study):
    with reviewing(study, publishes=False) as viewer:
        yield viewer


def test_each_task_has_its_own_errors_and_its_own_form(study, viewer):
    errors = study.sql("SELECT experiment, slide_id, detail FROM query(?) WHERE reason = 'error'", QUEUE)
    assert next(row[1:] for row in errors if row[0] == "level")[0] == "s1a"
    assert {name for name, _, _ in errors} == {"grade", "level", "life", "sex"}
    assert len(viewer.queue()["error"]) == len(errors)  # Each predicts another column.
    shown = {name: viewer.slide("main/s0b", experiment=name) for name in ("grade", "level", "life")}
    assert {name: [tuple(field.values()) for field in own["label"]["fields"]] for name, own in shown.items()} == {
        "grade": [("grade", ["G8", "G9", "G10"])],
        "level": [("level", None)],
        "life": [("days", None), ("died", ["0", "1"])],
    }
    tested = f"{TESTED} AND coalesce(slide_id, case_id) IN ('s0b', 'p0')"
    assert shown["level"]["prediction"]["predicted"].startswith(
        f"{study.value(f'SELECT predicted {tested}', 'level'):.3g}"
    )
    assert shown["life"]["prediction"]["predicted"].endswith(
        f"percentile {study.value(f'SELECT risk_percentile {tested}', 'life'):.0f}"
    )


def test_a_slide_is_shown_with_the_class_that_its_operating_point_gave_it(study, viewer):
    tested = "SELECT slide_id, predicted, confidence FROM {} WHERE experiment = 'sex' AND part = 'test' ORDER BY 3, 1"
    called = study.sql(tested.format("predictions"))
    assert study.sql(tested.format("slide_predictions")) == called
    slide_id, predicted, confidence = called[0]
    reading = viewer.slide(f"main/{slide_id}", experiment="sex")["prediction"]
    assert (reading["predicted"], reading["probabilities"][predicted]) == (predicted, confidence)
    assert confidence < 0.5


def test_a_number_that_the_sheet_could_not_take_is_refused(study, viewer):
    def refusal(name, values):
        return viewer.review("main/s0a", "correct", values, experiment=name, status=409)

    assert "takes a number" in refusal("level", {"level": "high"})
    assert "could not run with it" in refusal("level", {"level": "99.5"})
    assert "decimals or thousands" in refusal("level", {"level": "1.200"})
    assert "negative days" in refusal("life", {"days": "-3", "died": "1"})
    assert "only negative level" in refusal("level", {"level": "-4"})
    assert "far from every other level" in refusal("level", {"level": "9995,5"})
    assert "far from every other days" in refusal("life", {"days": "90000", "died": "1"})
    assert Plan.of(study.folder).reviews.standing == []


def test_an_agreement_settles_nothing_that_it_did_not_change(viewer):
    def verdict_in_queue():
        items = viewer.queue()["error"]
        return next(one["verdict"] for one in items if (one["ref"]["slide"], one["experiment"]) == ("s1a", "level"))

    correction = viewer.review("main/s1a", "correct", {"level": "50,5"}, experiment="level", who="Zoë")
    viewer.review("main/s1a", "agree", {"level": "50,5"}, experiment="level", who="Yan")
    viewer.undo(correction)
    assert verdict_in_queue() is None  # Nobody has agreed with the sheet's label.
    viewer.review("main/s1a", "correct", {"level": "50,5"}, experiment="level", who="Yan")

    unfit = viewer.review("main/s1a", "unfit", who="Zoë")
    viewer.review("main/s1a", "agree", {"level": "50,5"}, experiment="level", who="Zoë")
    assert (verdict_in_queue(), "disputed" in viewer.queue()) == ("unfit", True)
    viewer.undo(unfit)
    assert (verdict_in_queue(), "disputed" in viewer.queue()) == ("correct", False)


def test_a_correction_never_changes_how_other_numbers_are_read(study, viewer):
    write_rows(study / "labels.csv", [row | {"level": f"{1 + at / 1000:.3f}"} for at, row in enumerate(study.rows)])
    assert "other numbers" in viewer.review("main/s0a", "correct", {"level": "1,5"}, experiment="level", status=409)


@pytest.mark.parametrize(
    ("other", "column", "corrected"),
    [
        (SURVIVAL, "label", ["s0b"]),
        (f'{SURVIVAL}covariates = "label"\n', "label", ["s0b"]),
        ('unit = "patient"\nwhere = "case_id <> \'p0\'"\n', "label", ["s0b"]),
        ('unit = "patient"\n', "label", ["s0a", "s0b"]),
        (SURVIVAL, "died", ["s0a", "s0b"]),
    ],
)
def test_a_correction_reaches_a_patients_other_slide_only_if_they_must_agree(tmp_path, other, column, corrected):
    experiments = experiment("own", f'target = "{column}"\n') + experiment("other", other)
    study = make_outcome_study(tmp_path, experiments, patients=40)
    rows = [row | {"label": "01"[int(row["case_id"][1:]) // 2 % 2]} for row in study.rows]
    write_rows(study / "labels.csv", rows)
    with reviewing(study, publishes=False) as viewer:
        viewer.review("main/s0b", "correct", {column: str(1 - int(rows[0][column]))}, experiment="own")
    now = Plan.of(study.folder).cohort("main").reviewed_sheet.by_slide
    assert [row["slide_id"] for row in rows if now[row["slide_id"]].get(column) != str(row[column])] == corrected


def test_a_follow_up_is_the_patients_and_each_task_is_judged_by_the_sheet(study, viewer):
    viewer.review("main/s0b", "correct", {"died": "1", "days": "5000"}, experiment="life")
    viewer.review("main/s1a", "correct", {"level": "99,5"}, experiment="level")
    viewer.publishes = True
    viewer.review("main/s2a", "unfit")
    rows = Plan.of(study.folder).cohort("main").reviewed_sheet.by_slide
    assert rows["s0a"].get("days") == rows["s0b"].get("days") == "5000"
    assert study.value("SELECT label FROM reviews WHERE slide_id = 's0b'") == "days 5000, died 1"
    study("run")

    def judged(table, name, level, metric):
        where = "experiment = ? AND part = 'test' AND level = ? AND metric = ?"
        return [value for (value,) in study.sql(f"SELECT value FROM {table} WHERE {where}", name, level, metric)]

    def predicted(name):
        return dict(study.sql(f"SELECT coalesce(slide_id, case_id), predicted {TESTED}", name))

    levels, risks = predicted("level"), predicted("life")
    folds = dict(study.sql(f"SELECT case_id, fold {TESTED}", "life"))
    changes = {"p0": {"died": 1, "days": 5000}, "p1": {"level": "99,5"}}
    reviewed = [row | changes.get(row["case_id"], {}) for row in study.rows if row["case_id"] != "p2"]
    for table, rows in (("pooled_metrics", study.rows), ("reviewed_metrics", reviewed)):
        mae = np.mean([abs(levels[row["slide_id"]] - float(row["level"].replace(",", "."))) for row in rows])
        patients = {row["case_id"]: row for row in rows}.items()
        c_index = c_index_within_folds([(folds[name], row["days"], risks[name], row["died"]) for name, row in patients])
        assert judged(table, "level", "slide", "mae") == [pytest.approx(mae)]
        assert judged(table, "life", "patient", "c_index") == [pytest.approx(c_index)]
    counts = {"grade": (0, 1), "level": (1, 1), "life": (1, 1), "sex": (0, 1)}
    found = study.sql("SELECT DISTINCT experiment, corrected, unfit FROM reviewed_metrics")
    assert sorted(found) == [(name, *own) for name, own in counts.items()]
