import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from wsi_assets.evaluation.judging import Labelled, Sample, class_estimates, delong
from wsi_assets.objectives.classification import Detection, Subtyping
from wsi_assets.pipeline.shared.metric_rows import estimates
from wsi_assets.pipeline.shared.predictions import predictions_from, with_patients

tied_scores = st.lists(st.integers(0, 6), min_size=30, max_size=40)


@given(tied_scores, tied_scores)
def test_delong_equals_its_definition_over_all_pairs(positives, negatives):
    psi, rows = (np.sign(np.subtract.outer(positives, negatives)) + 1) / 2, np.arange(len(positives + negatives))
    reach = 1.959964 * np.sqrt(sum(psi.mean(axis).var(ddof=1) / psi.shape[1 - axis] for axis in (0, 1)))
    found = delong(rows < len(positives), np.array(positives + negatives, float), rows.astype(str))
    expected = np.clip(psi.mean() + np.array([0, -reach, reach]), 0, 1) if reach > 1e-9 else (psi.mean(), None, None)
    assert found[:3] == pytest.approx(expected, abs=1e-6)


@pytest.mark.real_data
def test_delong_equals_proc_on_asah(data):
    table = pl.read_csv(data / "tables/aSAH.csv")
    found = delong(
        (table["outcome"] == "Poor").to_numpy(), table["s100b"].to_numpy(), np.arange(len(table)).astype(str)
    )
    assert found[:3] == pytest.approx((0.7314, 0.6301, 0.8326), abs=5e-5)


def judged(classes, labels, probabilities):
    rows, objective = (
        Labelled(list(map(str, range(len(labels)))), labels.astype(float), probabilities),
        Subtyping(classes),
    )
    return estimates(Sample(rows), objective, objective.metrics) | class_estimates(rows, classes)


def test_three_classes_equal_scikit_learn():
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 3, 90)
    probabilities = np.array([rng.dirichlet(1 + np.eye(3)[label]) for label in labels])
    found = judged("abc", labels, probabilities)
    auc, calls = found["auc"], probabilities.argmax(axis=1)
    assert auc.value == pytest.approx(metrics.roc_auc_score(labels, probabilities, multi_class="ovr"))
    assert found["auprc"].value == pytest.approx(metrics.average_precision_score(labels, probabilities))
    assert found["balanced_accuracy"].value == pytest.approx(metrics.balanced_accuracy_score(labels, calls))
    assert auc.value - 0.12 < auc.low < auc.value < auc.high < auc.value + 0.12


def test_one_class_has_no_auc_and_says_why():
    found = judged("ab", np.array([0, 0]), np.array([[0.9, 0.1], [0.2, 0.8]]))
    assert [found[name].value for name in ("auc", "auprc:a", "auprc:b", "accuracy")] == [None, None, None, 0.5]
    assert "undefined" in found["auc"].note


@pytest.mark.parametrize(("task", "label", "probability"), [(Subtyping, "a", 0.4), (Detection, "b", 0.9)])
def test_a_patients_slides_are_pooled(task, label, probability):
    slides = [("a", [0.9, 0.1]), ("a", [0.8, 0.2]), ("b", [0.1, 0.9])]
    rows = predictions_from({"case_id": "p", "label": own, "probabilities": shares} for own, shares in slides)
    (patient,) = with_patients(rows, task(("a", "b"))).filter(level="patient").to_dicts()
    assert (patient["label"], patient["probabilities"][1]) == (label, pytest.approx(probability))
