from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wsi_assets.cohorts.split_files import read_split_folder
from wsi_assets.cohorts.splits import keep_fraction, split_patients
from wsi_assets.errors import StudyError
from wsi_assets.recipes import Splits

sizes = st.lists(st.integers(12, 90), min_size=2, max_size=4)


def cohort(sizes):
    return {f"p{label}_{number}": str(label) for label, size in enumerate(sizes) for number in range(size)}


@given(sizes, st.integers(0, 99))
def test_monte_carlo_draws_a_tenth_of_each_class_for_val_and_test(sizes, seed):
    classes = cohort(sizes)
    first, second = split_patients(classes, Splits(folds=2, seed=seed))
    for parts in (first, second):
        counts = Counter((classes[patient], part) for patient, part in parts.items())
        for label, size in enumerate(sizes):
            assert counts[str(label), "val"] == counts[str(label), "test"] == round(size / 10)


@given(sizes, st.integers(2, 6), st.booleans())
def test_kfold_tests_everyone_once_and_keeps_groups_whole(sizes, folds, grouped):
    classes = cohort(sizes)
    groups = {patient: f"site{int(patient.split('_')[1]) % 9}" for patient in classes} if grouped else None
    splits = split_patients(classes, Splits(scheme="kfold", folds=folds), groups=groups)
    assert Counter(p for parts in splits for p in parts if parts[p] == "test") == Counter(classes.keys())
    for parts in splits:
        assert len({(classes[patient], part) for patient, part in parts.items()}) == 3 * len(sizes)
        if grouped:
            assert len({(groups[patient], part) for patient, part in parts.items()}) == 9


@given(sizes)
def test_label_fractions_nest_and_round_up(sizes):
    tenth, quarter, whole = (keep_fraction(cohort(sizes), share, salt=1) for share in (0.1, 0.25, 1.0))
    assert tenth <= quarter <= whole == set(cohort(sizes))
    assert len(quarter) == sum(-(-size // 4) for size in sizes)


def test_a_label_fraction_is_not_the_first_ids():
    kept = keep_fraction({f"{number:03}": "a" for number in range(200)}, 0.5, salt=1)
    assert 35 < sum(int(patient) >= 100 for patient in kept) < 65


def test_a_growing_cohort_moves_few_patients():
    before, after = (split_patients(cohort([size, size]), Splits(folds=1))[0] for size in (200, 210))
    assert sum(before[patient] != after[patient] for patient in before) < 15


def test_a_fixed_test_set_is_the_same_in_every_fold():
    tested = {"p0_0", "p0_1", "p1_0"}
    splits = split_patients(cohort([20, 20]), Splits(folds=3), fixed_test=tested)
    assert [{patient for patient in parts if parts[patient] == "test"} for parts in splits] == [tested] * 3


def test_a_class_too_small_is_explained():
    with pytest.raises(StudyError, match="at least 5 patients of each class, but '1' has 3"):
        split_patients(cohort([20, 3]), Splits(scheme="kfold", folds=5))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("splits_0.csv", ",train,val,test\n0,001,003,004\n1,002,,\n"),
        (
            "splits_0_bool.csv",
            ",train,val,test\n001,True,False,False\n002,TRUE,FALSE,FALSE\n003,False,True,False\n004,False,False,True\n",
        ),
    ],
)
def test_both_forms_of_a_split_file(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    patient_of = {"001": "a", "002": "b", "003": "c", "004": "d"}
    assert read_split_folder(tmp_path, patient_of) == [{"001": "train", "002": "train", "003": "val", "004": "test"}]
    with pytest.raises(StudyError, match="more than one part: a"):
        read_split_folder(tmp_path, patient_of | {"004": "a"})
