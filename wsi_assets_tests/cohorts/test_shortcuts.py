import re
from fractions import Fraction
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from wsi_assets.cohorts.leaks import find_shortcut
from wsi_assets.cohorts.sheet import read_sheet
from wsi_assets.pipeline.plan.design_doubts import explain
from wsi_assets_tests.support.designs import planned


def test_a_column_that_gives_the_label_away_is_found():
    patients = [("x", "a")] * 40 + [("x", "b")] * 2 + [("y", "b")] * 18
    assert find_shortcut(patients) == (pytest.approx(0.95), 0.5)


@pytest.mark.parametrize("values", [2, 10, 10_000])
def test_unrelated_columns_raise_few_false_alarms(values):
    rng = np.random.default_rng(0)
    cohorts = [list(zip(rng.integers(values, size=60), rng.choice(list("aab"), 60), strict=True)) for _ in range(100)]
    assert sum(find_shortcut(patients) is not None for patients in cohorts) <= 2


@pytest.mark.real_data
def test_the_site_gives_away_the_lung_subtype(data):
    rows = read_sheet(data / "tcga-lung/labels.csv").rows
    assert find_shortcut([(row.get("site"), row.get("label")) for row in rows]).balanced_accuracy > 0.98


def leave_one_out_accuracy(patients):
    labels = {label for _, label in patients}
    credits = {label: [] for label in labels}
    for index, (value, label) in enumerate(patients):
        others = patients[:index] + patients[index + 1 :]
        shares = {
            guess: Fraction(others.count((value, guess)), max(1, sum(known == guess for _, known in others)))
            for guess in labels
        }
        best = [guess for guess in labels if shares[guess] == max(shares.values())]
        credits[label].append(Fraction(label in best, len(best)))
    return sum(sum(own) / len(own) for own in credits.values()) / len(labels)


@settings(max_examples=300)
@given(st.lists(st.tuples(st.sampled_from([None, "x", "y"]), st.sampled_from("abcde")), min_size=1, max_size=30))
def test_the_accuracy_is_that_of_leaving_each_patient_out(patients):
    with patch.multiple("wsi_assets.cohorts.leaks", _LEAST_GAIN=-100, _STANDARD_ERRORS=-100):
        found = find_shortcut(patients)
    assert found.balanced_accuracy == pytest.approx(float(leave_one_out_accuracy(patients)))


def test_a_shortcut_is_found_among_500_classes():
    patients = [(str(number % 500 // 2), str(number % 500)) for number in range(10_000)]  # Two classes share a site.
    assert find_shortcut(patients) == (pytest.approx(0.5), 0.002)


def warnings_of(folder, columns, splits='splits = { scheme = "monte_carlo" }'):
    return {found.column: explain(found) for found in planned(folder, columns, splits).shortcuts("exp")}


def test_a_twin_of_the_outcome_is_no_shortcut(tmp_path):
    twins = {
        "days_to_death": lambda at: "'--" if at % 2 else 100 + at,
        "Sterbetag": lambda at: "" if at % 2 else at % 6,
        "ajcc_pathologic_t": lambda at: f"T{at % 4}",
        "N": lambda at: f"N{at % 4}",
        "primary_site": lambda at: at % 4,
        "code": lambda at: at % 2,
        "project": lambda at: f"TCGA-{'AB'[at % 2]}",
        "size_mm": lambda at: at % 30,
    }
    sites = {"tissue_source_site": lambda at: at % 30, "Scanner": lambda at: at % 2, "klinik": lambda at: at % 8}
    found = warnings_of(tmp_path, twins | sites)
    assert found.keys() == {"tissue_source_site", "scanner", "klinik"}
    assert "If it tells where or how" in found["klinik"]


def test_a_column_that_follows_the_label_and_is_not_named_for_the_disease_is_one(tmp_path):
    columns = {
        "batch_code": lambda at: at % 2,
        "plate": lambda at: at % 30,
        "Herkunft": lambda at: ("Nord", "Süd")[at % 2],
        "Labor": lambda at: ("Nord", "")[at % 2],
    }
    assert warnings_of(tmp_path, columns).keys() == set(map(str.lower, columns))


def test_a_number_that_follows_two_batches_is_marked(tmp_path):
    columns = {"y": lambda at: at % 2 * 100 + at / 2, "batch": lambda at: at % 2, "stain": lambda at: at // 2 % 2}
    assert warnings_of(tmp_path, columns, 'task = "regression"\ntarget = "y"').keys() == {"batch"}


@pytest.mark.parametrize("sites", [6, 8, 30])
def test_the_advised_splits_work_and_end_the_warning(tmp_path, sites):
    columns = {"site": lambda at: at % sites}
    (advised,) = re.findall(r"splits = \{.*\}", warnings_of(tmp_path, columns)["site"])
    assert warnings_of(tmp_path, columns, advised) == {}


@pytest.mark.parametrize("site_of", [lambda at: at % 2, lambda at: at % 30 if at else ""])
def test_no_splits_are_advised_where_none_could_work(tmp_path, site_of):
    warning = warnings_of(tmp_path, {"site": site_of})["site"]
    assert "splits = " not in warning
    assert "only an external cohort" in warning
