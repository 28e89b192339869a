import pytest

from wsi_assets.errors import counted


@pytest.mark.parametrize(
    ("words", "one", "many"),
    [
        (["slide"], "1 slide", "1,200 slides"),
        (["patch"], "1 patch", "1,200 patches"),
        (["inbox"], "1 inbox", "1,200 inboxes"),
        (["epoch"], "1 epoch", "1,200 epochs"),
        (["patient is", "patients are"], "1 patient is", "1,200 patients are"),
    ],
)
def test_words_agree_with_their_count(words, one, many):
    assert (counted(1, *words), counted(1200, *words)) == (one, many)
