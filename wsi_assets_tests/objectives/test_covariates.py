import numpy as np
import pytest

import wsi_assets
from wsi_assets.objectives.classification import Ordinal, Subtyping
from wsi_assets.objectives.covariate_head import CovariateHead, with_rare_pooled
from wsi_assets.objectives.regression import Regression
from wsi_assets.pipeline.plan.design_doubts import covariate_doubts
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets_tests.support.outcomes import REGRESSION, SURVIVAL, experiment, make_outcome_study, write_rows
from wsi_assets_tests.support.simulated_folds import TASKS, cohort


def test_a_few_separated_patients_do_not_make_the_model_certain():
    objective, values, image = Subtyping(("a", "b")), [("f",), ("m",)] * 8, np.zeros((16, 2))
    head = CovariateHead.fit(objective, ["sex"], values, image, np.arange(16) % 2.0)
    assert 0.8 < objective.decode(head(values, image)).max() < 0.97


@pytest.mark.parametrize("task", ["survival", "classes", "grades"])
@pytest.mark.parametrize("coded", [lambda grade: grade, lambda grade: float(grade == "g0")], ids=["category", "flag"])
def test_a_rare_category_with_no_event_gets_a_modest_effect(task, coded):
    objective, (values, _, targets, _) = TASKS[task], cohort(np.random.default_rng(0), task, 0, by_site=False)
    values, image = [(age, coded(grade), None) for age, grade in values], np.zeros((len(values), objective.outputs))
    head = CovariateHead.fit(objective, ["age", "grade", "unknown"], values, image, targets)
    rare = [weight for term, _, weight in head.effects(objective) if term in {"grade", "grade = g0"}][-1]
    assert -3 < rare < -0.3


def test_every_fold_gives_its_effects_against_one_reference():
    levels, heads = {"a": 0.0, "b": 1.0, "c": 5.0}, []
    for kinds in ("a" * 30 + "b" * 20 + "c" * 10, "a" * 20 + "b" * 25 + "c" * 10):
        targets = np.array([levels[kind] for kind in kinds])
        heads.append(CovariateHead.fit(Regression(), ["kind"], list(zip(kinds)), 0 * targets[:, None], targets))
    for head in heads:
        effects = {term: weight for term, _, weight in head.effects(Regression(), with_image=False, among=heads)}
        assert effects == pytest.approx({"kind = b": 1, "kind = c": 5}, abs=0.01)


@pytest.mark.parametrize("objective", [Subtyping(("a", "b")), Ordinal(("1", "2", "3"))], ids=["classes", "grades"])
def test_an_image_that_points_the_wrong_way_gets_no_weight(objective):
    labels = np.arange(60) % float(len(objective.classes))
    image = np.column_stack([labels, -labels]) * (1 if len(objective.classes) == 2 else -1)
    head = CovariateHead.fit(objective, ["age"], [(float(age),) for age in range(60)], image, labels)
    assert {weight for term, _, weight in head.effects(objective) if term != "age"} == {0}


def test_grades_get_proportional_odds():
    rng, objective = np.random.default_rng(0), Ordinal(("1", "2", "3", "4"))
    age, image = rng.normal(size=3000), rng.normal(size=(3000, 3))
    grades = np.digitize(0.8 * age + 1.5 * image[:, 0] + rng.logistic(size=3000), [-2, 0, 1]).astype(float)
    head = CovariateHead.fit(objective, ["age"], [(float(own),) for own in age], image, grades)
    effects = {(term, output): weight for term, output, weight in head.effects(objective)}
    assert effects == pytest.approx({("age", "scale"): 0.8, ("image", "scale"): 1.5}, abs=0.1)
    assert np.ptp(head([(0.0,), (3.0,)], image[:2])[:, 1:], axis=0) == pytest.approx(0)


def test_a_category_that_only_test_patients_have_and_too_few_events_draw_warnings(tmp_path):
    study = make_outcome_study(tmp_path, experiment("os", SURVIVAL, 'covariates = ["age", "stage"]'), patients=30)
    write_rows(study / "labels.csv", [row | {"stage": "IV" if row["case_id"] == "p3" else "I"} for row in study.rows])
    doubts = dict(covariate_doubts(Plan.of(study.folder).design("os")))
    assert "missing: iv." in doubts["unknown_covariate"]
    assert "3 terms" in doubts["few_for_covariates"]


def test_categories_of_few_patients_become_one_however_many_slides_they_have():
    kinds, patients = ["a"] * 20 + ["b"] * 6 + ["c", None], [*map(str, range(20)), *"bbbbbb", "c", "d"]
    values, targets = with_rare_pooled(list(zip(kinds)), patients), np.array([0.0] * 20 + [5.0] * 7 + [1.0])
    head = CovariateHead.fit(Regression(), ["kind"], values, 0 * targets[:, None], targets)
    assert head.codings[0].categories == ["a", "(rare)"]
    common, rare, new, missing = head([("a",), ("b",), ("z",), (None,)], np.zeros((4, 1)))[:, 0]
    assert common < missing < rare == new


@pytest.mark.slow
def test_nothing_handed_on_names_a_rare_category(tmp_path):
    table = experiment("e", REGRESSION, 'covariates = ["note"]', model="covariates_only", training="")
    study = make_outcome_study(tmp_path / "study", table, patients=40)

    def write_notes(odd):
        notes = (f"Mrs Clarke {row['case_id']}" if row["case_id"] in odd else row["sex"] * 2 for row in study.rows)
        write_rows(study / "labels.csv", [row | {"note": note} for row, note in zip(study.rows, notes, strict=True)])

    write_notes({"p5", "p6", "p7"})
    study("run")
    study("export", "--experiment", "e", model := tmp_path / "model")
    assert not any(b"clarke" in file.read_bytes().lower() for file in model.iterdir())
    assert study.sql("SELECT DISTINCT term FROM covariate_effects WHERE term NOT IN ('note = ff', 'note = mm')") == [
        ("note = (rare)",)
    ]
    (tmp_path / "notes.csv").write_text("slide_id,note\ns1a,Mr Other\n")
    assert wsi_assets.score(study / "bags/s1a.pt", model=model, covariates=tmp_path / "notes.csv")["doubtful"].item()

    write_notes({f"p{number}" for number in range(3, 40, 2)})  # The deployed model's mm is now one patient's.
    assert "could name them: mm" in study("export", "--experiment", "e", "--version", 1, tmp_path / "old", code=2).err
