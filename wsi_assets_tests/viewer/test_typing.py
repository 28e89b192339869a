"""Nothing that a reviewer types as text in Chromium is taken as a verdict."""

import pytest

from wsi_assets_tests.support.outcomes import ORDINAL, REGRESSION, experiment, make_outcome_study
from wsi_assets_tests.support.processes import viewing

VERDICT_KEYS = "a fuzzy 12"


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    experiments = experiment("level", REGRESSION) + experiment("grade", ORDINAL)
    with viewing(make_outcome_study(tmp_path_factory.mktemp("typing"), experiments, patients=40)) as (address, _):
        yield address


@pytest.fixture
def posts(page):
    """Whatever the page posts is held here, until the test lets it go on."""
    held = []
    page.route(lambda url: url.endswith(("/api/reviews", "/api/undo")), lambda route: held.append(route))
    return held


def show(page, address, slide, name):
    page.goto(f"{address}#cohort=main&slide={slide}&experiment={name}")
    page.locator("#label", has_text="Label").wait_for()


def sent(page, posts):
    page.evaluate("fetch('api/queue').then(() => null)")  # Whatever it has posted went out before this.
    return [(one.request.post_data_json.get("verdict"), one.request.post_data_json.get("comment")) for one in posts]


@pytest.mark.parametrize(("slide", "key", "field"), [("s1a", "t", "#comment"), ("s2a", "c", None)])
def test_a_text_that_is_begun_while_a_verdict_is_saved_stays_text(page, address, posts, slide, key, field):
    show(page, address, slide, "level")
    page.keyboard.type(f"tFirst.\na{key}7")
    assert sent(page, posts) == [("agree", "First.")]
    posts[0].continue_()
    page.locator("#toast", has_text="Agreed with").wait_for()
    page.keyboard.type(VERDICT_KEYS)
    assert sent(page, posts) == [("agree", "First.")]
    if field:
        assert page.input_value(field) == f"7{VERDICT_KEYS}"
    else:
        assert "Press Esc" in page.inner_text("#toast")
    page.keyboard.press("Escape")
    page.keyboard.press("u")
    assert [verdict for verdict, _ in sent(page, posts)] == ["agree", "unfit"]


def test_a_number_for_a_slide_that_takes_a_class_chooses_none(page, address, posts):
    show(page, address, "s3a", "grade")
    page.keyboard.type("c12\n")
    assert sent(page, posts) == []


def test_a_name_typed_to_choose_an_experiment_is_no_verdict(page, address, posts):
    show(page, address, "s4a", "level")
    page.focus("#experiment")
    page.keyboard.type("gr")
    page.locator("#correction button", has_text="Correct to").first.wait_for()
    page.keyboard.type("ade")
    assert sent(page, posts) == []
