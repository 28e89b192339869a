import pytest
from hypothesis import given
from hypothesis import strategies as st

from wsi_assets.cohorts.clinical import numbers_among, read_numbers
from wsi_assets.cohorts.sheet import SheetRow
from wsi_assets.errors import StudyError


def read(*texts, column="level"):
    numbers = numbers_among({f"row{at}": text for at, text in enumerate(texts)}, column)
    return [numbers[text] for text in texts]


@given(
    st.lists(st.integers(-(10**9), 10**9), min_size=1), st.sampled_from([("", "."), ("", ","), (",", "."), (".", ",")])
)
def test_any_way_of_writing_a_column_gives_its_numbers(cents, marks):
    texts = [f"{own / 100:_.2f}".replace(".", marks[1]).replace("_", marks[0]) for own in cents]
    assert read(*texts) == [own / 100 for own in cents]


@pytest.mark.parametrize(
    ("texts", "numbers"),
    [
        (["1,234", "0,5", "7"], [1.234, 0.5, 7]),
        (["1,234", "12.5"], [1234, 12.5]),
        (["1.234", "2.345", "3"], [1.234, 2.345, 3]),
        (["1,234,567", "2,000"], [1234567, 2000]),
        (["1e-3", "\N{MINUS SIGN}2", ".5", "+4"], [0.001, -2, 0.5, 4]),
    ],
)
def test_the_column_decides_what_a_mark_means(texts, numbers):
    assert read(*texts) == numbers


@pytest.mark.parametrize(
    "texts",
    [
        ["214", "1,234"],
        ["214", "1.234"],
        ["1.5", "2,5"],
        ["5", "12%"],
        ["2 cm", "25 mm"],
        ["5", "2b"],
        ["5", "inf"],
        ["5", "1e999"],
        ["5", "1.2.3"],
    ],
)
def test_what_is_ambiguous_or_no_number_names_its_row(texts):
    with pytest.raises(StudyError, match=r"'level', the row row1 \("):
        read(*texts)


@pytest.mark.parametrize(
    ("column", "texts"),
    [
        ("os_days", ["2.345", "1.234"]),
        ("os", ["45", "1.234", "88"]),
        ("os", ["0", "1.234 d"]),
        ("Tage", ["7", "1.234"]),
    ],
)
def test_three_decimals_among_whole_days_may_be_thousands(column, texts):
    with pytest.raises(StudyError, match=r"row1 \('1.234.*decimals or thousands"):
        read(*texts, column=column.lower())


@pytest.mark.parametrize(
    ("texts", "numbers"),
    [
        (["50%", "2,5 %", "0"], [50, 2.5, 0]),
        (["61 y", "62yrs", "63 Years", "064Y", "65\N{NO-BREAK SPACE}yr."], [61, 62, 63, 64, 65]),
        (["1.5 ng/mL", "12 ng/ml"], [1.5, 12]),
        (["24.5 kg/m2", "31 kg/m2"], [24.5, 31]),
    ],
)
def test_a_unit_that_the_whole_column_has_is_dropped(texts, numbers):
    assert read(*texts) == numbers


def test_each_cohort_has_its_own_mark_but_one_text_never_stands_for_two_numbers():
    def cohort(*texts):
        return [SheetRow(text, text, {"level": text}) for text in texts]

    ours = cohort("0.5", "1.234")
    assert read_numbers([ours, cohort("0,5", "1.235")], "level") == {
        "0.5": 0.5,
        "1.234": 1.234,
        "0,5": 0.5,
        "1.235": 1235,
    }
    with pytest.raises(StudyError, match=r"'1\.234' is 1\.234 in one place and 1234 in another"):
        read_numbers([ours, cohort("0,5", "1.234")], "level")
