import pytest
from hypothesis import given
from hypothesis import strategies as st

from wsi_assets.cohorts.clinical import numbers_among
from wsi_assets.errors import StudyError


def read(*texts):
    numbers = numbers_among({f"row{at}": text for at, text in enumerate(texts)}, "days")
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
    [["214", "1,234"], ["214", "1.234"], ["1.5", "2,5"], ["5", "12%"], ["5", "inf"], ["5", "1e999"], ["5", "1.2.3"]],
)
def test_what_is_ambiguous_or_no_number_names_its_row(texts):
    with pytest.raises(StudyError, match=r"'days', the row row1 \("):
        read(*texts)
