import numpy as np
import pytest

from wsi_assets.cohorts.sheet import read_sheet
from wsi_assets.cohorts.shortcuts import find_shortcut


def test_a_column_that_gives_the_label_away_is_found():
    patients = [("x", "a")] * 40 + [("x", "b")] * 2 + [("y", "b")] * 18
    assert find_shortcut("site", patients) == ("site", pytest.approx(0.95), 0.5)


@pytest.mark.parametrize("values", [2, 10, 10_000])
def test_unrelated_columns_raise_few_false_alarms(values):
    rng = np.random.default_rng(0)
    cohorts = [list(zip(rng.integers(values, size=60), rng.choice(list("aab"), 60), strict=True)) for _ in range(100)]
    assert sum(find_shortcut("age", patients) is not None for patients in cohorts) <= 2


@pytest.mark.real_data
def test_the_site_gives_away_the_lung_subtype(data):
    rows = read_sheet(data / "tcga-lung/labels.csv").rows
    assert find_shortcut("site", [(row.get("site"), row.get("label")) for row in rows]).balanced_accuracy > 0.98
