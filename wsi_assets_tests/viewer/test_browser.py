"""The page in Chromium, on a study of slides whose scan is an .mrxs with bounds, and on one of features alone.

The tests share one browser and each study's server. Whatever a test leaves standing is undone after it.
"""

import io
import json
from urllib.parse import parse_qsl, urlsplit

import h5py
import numpy as np
import openslide
import pytest
from PIL import Image
from playwright.sync_api import expect

from wsi_assets.slides.synthetic import draw_slide
from wsi_assets_tests.support.annotations import feature, qupath
from wsi_assets_tests.support.mirax import write_mrxs
from wsi_assets_tests.support.processes import free_port, viewing, wait_for
from wsi_assets_tests.support.studies import write_slide
from wsi_assets_tests.support.viewer import served

SCAN_MPP, DRAWN = 0.328, (300, 250, 520, 430)
MARKUP = "<img src=x onerror=document.title=1>"
DRAWN_COHORT = (
    '\n[cohorts.drawn]\nlabels = "drawn.csv"\nslides = "inbox/incoming"\nannotations = "drawn"\npreset = "bwh_biopsy"\n'
)
RESCAN, ITS_SCORE = "inbox=incoming&slide=005", "FROM scores WHERE scan_id = '005'"
LONG_ID = "TCGA-2K-A9WE-01Z-00-DX1.ED8ADE3B-D49B-403B-B4EB-BD11D91DD676"
VERDICT_KEYS = "a fuzzy 12"
DRAWN_IN_FULL = """layers => layers.every(layer => document.querySelector(`#pane .map .${layer} .leaflet-tile-loaded`))
    && !document.querySelector(".map .leaflet-tile:not(.leaflet-tile-loaded), .leaflet-zoom-anim, [aria-busy=true]")"""
ASKS_BEFORE_CLOSING = "!dispatchEvent(new Event('beforeunload', { cancelable: true }))"
PATIENCE_MS = 60_000


@pytest.fixture(scope="module")
def scanned(finished_slide_study, tmp_path_factory):
    study = finished_slide_study.copy_to(tmp_path_factory.mktemp("browser") / "study")
    inbox = study.add_inbox(more='rescan_of = "main"\nrescore = true\nlabels = "scans.csv"')
    pixels = draw_slide("sheets", seed=3, mpp=SCAN_MPP, tissue_um=(400, 300), margin_um=60)
    study.corner = write_mrxs(inbox / "005.mrxs", pixels, mpp=SCAN_MPP)
    write_slide(inbox / f"{LONG_ID}.tiff", seed=70)
    (study / "scans.csv").write_text(f"slide_id,case_id,label\n{LONG_ID},Müller-1957-03-14,glands\n")
    study.append(DRAWN_COHORT)
    (study / "drawn.csv").write_text(f"case_id,slide_id\n{MARKUP},005\n")
    (study / "drawn").mkdir()
    (study / "drawn/005.geojson").write_bytes(qupath(feature(DRAWN, MARKUP)))
    study("run")
    return study


@pytest.fixture(scope="module")
def servers(scanned, finished_outcomes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    with (
        served(scanned.copy_to(folder / "slides")) as slides,
        served(finished_outcomes.copy_to(folder / "bags")) as bags,
    ):
        yield slides, bags


def as_it_was_after(viewer):
    yield viewer
    for review in viewer.standing():
        viewer.undo(review["id"])


@pytest.fixture
def slides(servers):
    yield from as_it_was_after(servers[0])


@pytest.fixture
def bags(servers):
    yield from as_it_was_after(servers[1])


@pytest.fixture(scope="module")
def tabs(browser):
    """Two reviewers' browsers. Neither may raise an error, or ask anything of another host."""
    faults = []
    expect.set_options(timeout=PATIENCE_MS)
    with browser.new_page() as one, browser.new_page() as other:
        for tab in (one, other):
            tab.set_default_timeout(PATIENCE_MS)
            tab.on("pageerror", faults.append)
            tab.on(
                "request", lambda request: urlsplit(request.url).hostname == "127.0.0.1" or faults.append(request.url)
            )
        yield one, other, faults


@pytest.fixture
def page(tabs):
    *pages, faults = tabs
    for tab in pages:
        tab.set_viewport_size({"width": 1400, "height": 1000})
    yield pages[0]
    for tab in (tab for tab in pages if tab.url != "about:blank"):
        tab.unroute_all(behavior="ignoreErrors")
        tab.evaluate("localStorage.clear()")
        tab.goto("about:blank")
    assert not [faults.pop() for _ in faults[:]]


@pytest.fixture
def other_page(page, tabs):
    return tabs[1]


@pytest.fixture
def posts(page):
    """Whatever the page posts is held here, until the test lets it go on."""
    held = []
    page.route(lambda url: url.endswith(("/api/reviews", "/api/undo")), lambda route: held.append(route))
    return held


def show(page, viewer, place=""):
    """Load the page afresh, and wait for its slide."""
    page.goto(f"{viewer.address}#{place}")
    page.locator("body[aria-busy=false]").wait_for()


def show_bag(page, bags, slide, experiment):
    show(page, bags, f"cohort=main&slide={slide}&experiment={experiment}")


def settled(page, *layers):
    page.wait_for_function(DRAWN_IN_FULL, arg=["slide", *layers])


def arrived(page, title):
    page.wait_for_function("title => document.title === title && document.body.ariaBusy === 'false'", arg=title)


def held(page):
    return dict(parse_qsl(urlsplit(page.evaluate("location.href")).fragment))


def sent(page, posts):
    page.evaluate("fetch('page.js').then(() => null)")  # Whatever it has posted went out before this.
    return [(one.request.post_data_json.get("verdict"), one.request.post_data_json.get("comment")) for one in posts]


def told(page, text):
    expect(page.locator("#toast")).to_contain_text(text)


def said(viewer):
    return [(one["slide"], one["said"], one["comment"]) for one in viewer.standing()]


def listed(page):
    return page.locator("#list .item b")


def corner_of(page, pane):
    """Return the size and place on the screen of a pane's first tile."""
    page.wait_for_function(DRAWN_IN_FULL.replace("#pane", pane), arg=["slide"])
    return page.locator(f"{pane} .map .slide img").evaluate_all(
        "all => all.sort((a, b) => a.src < b.src ? -1 : 1).slice(0, 1).flatMap(tile => "
        "['x', 'y', 'width'].map(name => tile.getBoundingClientRect()[name]))"
    )


def screen_at(page, place, corner, layer=""):
    """Return the slide's pane, with that level-0 point in its top left corner and a pixel to a pixel."""
    box = page.locator("#pane").bounding_box()
    x, y = corner[0] + round(box["width"]) / 2, corner[1] + round(box["height"]) / 2
    going = "to => new Promise(done => (onhashchange = () => done(), location.hash = to))"
    page.evaluate(going, f"{place}&x={x}&y={y}&zoom=0&opacity=1&layers={layer}")
    settled(page, *{layer} & {"heat", "mask"})
    if layer == "annotations":
        page.locator("#drawn span").wait_for()
    covers = page.locator(".pane > :not(.map), #tools")
    covers.evaluate_all("all => all.forEach(one => one.style.visibility = 'hidden')")
    return np.asarray(Image.open(io.BytesIO(page.screenshot(clip=box))).convert("RGB")).astype(int)


def edges(inside):
    rows, columns = np.nonzero(inside)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def test_the_screen_shows_the_slides_pixels_and_each_overlay_in_its_place(page, scanned, slides):
    scan, corner = RESCAN, scanned.corner
    show(page, slides, f"{scan}&layers=")
    plain = screen_at(page, scan, corner)
    with openslide.OpenSlide(scanned / "inbox/incoming/005.mrxs") as slide:
        assert np.array_equal(plain, np.asarray(slide.read_region(corner, 0, plain.shape[1::-1]))[..., :3])

    drawn = screen_at(page, "cohort=drawn&slide=005", corner, "annotations")
    assert edges(np.abs(drawn - plain).sum(axis=2) > 0) == pytest.approx(np.add(DRAWN, (-1.5, -1.5, 1.5, 1.5)), abs=0.5)
    assert MARKUP in page.inner_text("#drawn")
    assert MARKUP in page.inner_text("#patient")

    stored = dict(scanned.sql("SELECT asset, path FROM artifacts WHERE cohort = 'drawn'"))
    mask = Image.open(scanned / stored["tissue_mask"]).resize((1792, 1280), Image.Resampling.NEAREST)
    tissue = np.asarray(mask)[: len(plain), : plain.shape[1]] == 255
    outline = (screen_at(page, scan, corner, "mask") == (0, 158, 115)).all(axis=2)
    assert edges(outline)[:2] == pytest.approx(edges(tissue)[:2], abs=1)

    heat = screen_at(page, scan, corner, "heat")
    with h5py.File(scanned / stored["patch_bag"]) as file:
        patches, side = file["coords"][:] - corner, file["coords"].attrs["side_px"]
    row = int(patches[:, 1].min() + side * 0.9)
    coloured = (heat[row] != plain[row]).any(axis=1)
    changes = np.flatnonzero((heat[row, 1:] != heat[row, :-1]).any(axis=1) & coloured[1:] & coloured[:-1]) + 1
    borders = sorted(x for x, y in patches if y == patches[:, 1].min() and x < heat.shape[1])[1:]
    assert borders
    assert list(changes) == pytest.approx(borders, abs=1)


def test_keys_mouse_and_touch_move_the_view_and_the_address_holds_it(page, scanned, slides):
    show(page, slides, RESCAN)
    settled(page, "heat")
    page.keyboard.press("h")
    page.get_by_text("Hottest 1 of").wait_for()
    about = json.loads((scanned / scanned.value(f"SELECT heatmap {ITS_SCORE}")).with_suffix(".json").read_text())
    middle = [about["top"][0][axis] + about["patch_side_px"] / 2 for axis in "xy"]
    assert [float(held(page)[axis]) for axis in "xy"] == pytest.approx(middle, abs=1)
    assert page.locator("#pane .scale").inner_text().split() == ["50", "µm", "20×"]  # noqa: RUF001
    assert page.locator("#pane .scale i").bounding_box()["width"] == pytest.approx(100, abs=0.1)
    assert page.locator(".region").bounding_box()["width"] == pytest.approx(256, abs=15)

    page.mouse.move(700, 500)
    page.mouse.down()
    page.mouse.move(600, 500, steps=3)
    page.wait_for_timeout(150)  # Or it would glide on.
    page.mouse.move(599, 500)
    page.mouse.up()
    wait_for(lambda: float(held(page)["x"]) > middle[0] + 100)
    zoom, fingers = float(held(page)["zoom"]), page.context.new_cdp_session(page)
    for kind, spread in (("touchStart", 100), ("touchMove", 75), ("touchMove", 50), ("touchEnd", None)):
        points = [{"x": 670 + side * spread, "y": 500} for side in (-1, 1)] if spread else []
        fingers.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    wait_for(lambda: float(held(page)["zoom"]) == pytest.approx(zoom - 1, abs=0.01))

    for key in "vmr":
        page.keyboard.press(key)
    page.get_by_text("First scan: main/005").wait_for()
    assert page.locator("#first-pane .scale").inner_text() == page.locator("#pane .scale").inner_text()
    before = held(page)
    assert (before["layers"], before["class"] == about["class"]) == ("heat mask annotations first", False)
    page.reload()
    settled(page, "heat", "mask")
    page.get_by_text("First scan: main/005").wait_for()
    after = held(page)
    assert [float(after.pop(axis)) for axis in "xy"] == pytest.approx([float(before.pop(axis)) for axis in "xy"], abs=4)
    assert after == before


def test_from_a_doubtful_scan_to_the_next_model_through_a_restart(page, scanned, tmp_path):
    study, port = scanned.copy_to(tmp_path / "study"), free_port()
    with viewing(study, port) as (address, _):
        page.goto(f"{address}#{RESCAN}")
        settled(page)
        expect(page.locator("#list h2").first).to_contain_text("Doubtful scans")
        expect(page.locator("#list [aria-current=true] b")).to_have_text("005")
        assert (page.title(), page.inner_text("#label")) == ("incoming/005", "Label: sheets")
        assert page.locator(".warning").first.inner_text() == study.value(f"SELECT warning {ITS_SCORE}")
        page.fill("#who", "Zoë")
        page.keyboard.press("Enter")
        page.keyboard.press("u")
        expect(page).not_to_have_title("incoming/005")
        page.keyboard.press("z")
        arrived(page, "incoming/005")
        page.keyboard.type(f"t{MARKUP}\n1")
        page.locator("#toast", has_text="Corrected the label to glands, where the sheet had sheets.").wait_for()

    with viewing(study, port):  # The first was killed. The page is still let in.
        page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
        page.locator("#list button", has_text="corrected").first.click()
        page.locator("#reviews", has_text=MARKUP).wait_for()
        reviews = 'SELECT who, verdict, corrects, comment, undone_by FROM reviews ORDER BY "at"'
        expected = [("Zoë", "unfit", None, None, "Zoë"), ("Zoë", "correct", "main/005", MARKUP, None)]
        wait_for(lambda: study.sql(reviews) == expected)

        page.goto(f"{address}#cohort=main&slide=005")  # Until the next run, the old model's heatmaps stay.
        settled(page, "heat")
        assert page.inner_text("#label") == "Label: glands The sheet has sheets."

        before = study.stored()
        study("run")
        assert "fold_checkpoint" in (made := study.stages_made_since(before))
        assert "features" not in made
        assert study.sql("SELECT label FROM slides WHERE cohort = 'main' AND slide_id = '005'") == [("glands",)]
        assert study.sql("SELECT label FROM predictions WHERE slide_id = '005' AND part = 'test'") == [("sheets",)]
        page.goto(f"{address}#{RESCAN}")
        page.get_by_text("Scored by version 1").wait_for()
        study("deploy", "exp", "--reason", "A label was corrected.")
        study("run")
        page.get_by_text("Scored by version 2").wait_for()  # The open page follows.
        assert page.inner_text("#predicted") == study.value(f"SELECT predicted {ITS_SCORE} AND model_version = 2")
    actions = [action for (action,) in study.sql('SELECT action FROM audit_log ORDER BY "at"')]
    assert actions == ["deploy", "review", "undo_review", "review", "deploy"]


def test_the_slides_most_like_a_scan_are_listed_and_open(page, slides):
    show(page, slides, RESCAN)
    first = page.locator("#similar button span", has_not_text="incoming").first
    name = first.inner_text()
    assert page.locator("#similar button").count() == 5
    first.click()
    arrived(page, name)
    assert name.startswith("main/")


def test_search_finds_a_scan_or_a_slide_by_its_patient_or_label_however_it_is_typed(page, slides, bags):
    show(page, slides, RESCAN)
    page.keyboard.press("/")
    found = {
        "muller-1957 ": [LONG_ID],  # From the inbox's sheet.
        "  P5\t": ["005", "005"],  # A rescan has its first scan's patient.
        "incoming glands": [LONG_ID],
        "sheets p5 incoming": ["005"],
        "\N{ZERO WIDTH SPACE}main/004": ["004"],
        "p1": ["001", "010", "011"],
        "p1 nobody": [],
    }
    for text, ids in found.items():
        page.fill("#search", text)
        expect(listed(page)).to_have_text(ids)
    slides.review(f"inbox:incoming/{LONG_ID}", "correct", {"label": "sheets"})
    page.fill("#search", "sheets TCGA")
    expect(listed(page)).to_have_text([LONG_ID])

    show_bag(page, bags, "s0a", "grade")
    page.keyboard.type("/999,5")
    expect(listed(page)).to_have_text(["s1a"])
    page.fill("#search", "p3")  # A whole word comes before a part of one.
    expect(listed(page).first).to_have_text("s3a")


def test_a_shared_address_holds_the_hottest_region_and_the_alignment_of_a_rescan(page, other_page, slides):
    def is_seen_alike():
        show(other_page, slides, urlsplit(page.evaluate("location.href")).fragment)
        for pane in ("#pane", "#first-pane"):
            assert corner_of(other_page, pane) == pytest.approx(corner_of(page, pane), abs=2)

    show(page, slides, f"{RESCAN}&layers=heat+first")
    by_centres = corner_of(page, "#first-pane")
    page.keyboard.press("l")
    page.mouse.move(900, 400)
    page.mouse.down()
    page.mouse.move(860, 430, steps=2)
    page.wait_for_timeout(100)  # Or it would glide on.
    page.mouse.up()
    aligned = corner_of(page, "#first-pane")
    assert np.subtract(aligned, by_centres) == pytest.approx([-40, 30, 0], abs=1)
    page.keyboard.type("lrr")
    assert corner_of(page, "#first-pane") == pytest.approx(aligned, abs=2)

    page.keyboard.press("h")
    expect(page.locator("#hottest")).to_contain_text("Hottest 1 of")
    is_seen_alike()
    expect(other_page.locator("#hottest")).to_have_text(page.inner_text("#hottest"))
    assert other_page.locator(".region").bounding_box() == pytest.approx(page.locator(".region").bounding_box(), abs=2)
    settled(other_page, "heat")
    expect(other_page.locator("#pane .map .heat")).to_have_css("visibility", "hidden")

    page.keyboard.type("lf")  # Each now has a view of its own.
    is_seen_alike()
    assert not other_page.is_checked("#linked")


def test_a_fitted_slide_is_fitted_again_to_a_pane_of_another_size_and_a_close_view_stays(page, slides):
    def width_px():
        return slides.slide("inbox:incoming/005")["image"]["bounds"]["width"] * 2 ** float(held(page)["zoom"])

    show(page, slides, f"{RESCAN}&layers=")
    whole = width_px()
    for key in "rr":
        page.keyboard.press(key)
        assert width_px() == pytest.approx(0.94 * page.locator("#pane").bounding_box()["width"], abs=2)
    assert width_px() == whole
    page.set_viewport_size({"width": 1250, "height": 1000})
    wait_for(lambda: width_px() == pytest.approx(whole - 0.94 * 150, abs=2))
    page.keyboard.press("h")
    expect(page.locator("#hottest")).to_contain_text("Hottest 1 of")
    close = held(page)["zoom"]
    page.keyboard.press("r")
    assert held(page)["zoom"] == close


def test_a_tablet_shows_the_whole_header(page, slides):
    show(page, slides, f"inbox=incoming&slide={LONG_ID}&layers=")
    expect(page.locator("header")).to_contain_text(
        f"{LONG_ID} Case Müller-1957-03-14 For research only. Not a diagnosis."
    )
    cut = """all => all.filter(one => one.scrollWidth > one.clientWidth && one.clientWidth
        || one.getBoundingClientRect().right > innerWidth).map(one => one.outerHTML)"""
    for width, height in ((768, 1024), (1024, 768), (600, 960)):
        page.set_viewport_size({"width": width, "height": height})
        assert page.locator("header, header *").evaluate_all(cut) == []
        assert page.locator("header").bounding_box()["height"] < 100


def test_two_unnamed_reviewers_who_differ_across_a_rescan_and_its_first_scan_are_listed(page, other_page, slides):
    show(page, slides, f"{RESCAN}&layers=")
    page.keyboard.press("a")
    told(page, "Agreed with sheets")
    show(other_page, slides, "cohort=main&slide=005&layers=")
    other_page.keyboard.press("1")
    told(other_page, "Corrected the label to glands")
    one, other = (review["who"] for review in slides.standing())
    expect(other_page.locator("#list h2").first).to_have_text("Reviewers disagree2")
    expect(other_page.locator("#list .item").first).to_have_text(f"005incoming{one}: sheets; {other}: glands")

    show(page, slides, "cohort=main&slide=005&layers=")
    expect(page.locator("#warnings")).to_contain_text("Its reviewers disagree")
    expect(page.locator("#reviews li").first).to_contain_text("on incoming/005")
    page.keyboard.press("a")  # The first reviewer comes round, and has the same name as before.
    told(page, "Agreed with glands")
    assert (slides.standing()[-1]["who"], "disputed" in slides.queue()) == (one, False)


def test_a_dispute_opens_under_its_experiment_and_outlasts_a_review_of_another_label(page, bags):
    follow_up = bags.slide("main/s0a", experiment="life")["label"]["now"]
    bags.review("main/s0a", "agree", follow_up, experiment="life", who="Zoë")
    bags.review("main/s0b", "correct", follow_up | {"days": "9000"}, experiment="life", who="Yan")  # The same patient.
    for who, level in (("Zoë", "48,2"), ("Yan", "48,20"), ("Xi", "50")):
        bags.review("main/s2a", "correct", {"level": level}, experiment="level", who=who)
    bags.review("main/s2a", "agree", {"sex": "f"}, experiment="sex", who="Xi")
    show_bag(page, bags, "s4a", "grade")
    expect(page.locator("#list h2").first).to_have_text("Reviewers disagree3")
    for at, (slide, experiment) in enumerate([("s0a", "life"), ("s0b", "life"), ("s2a", "level")]):
        listed(page).nth(at).click()
        arrived(page, f"main/{slide}")
        assert page.input_value("#experiment") == experiment
        expect(page.locator("#list [aria-current=true] small")).to_contain_text(f"{experiment}: Zoë")
    expect(page.locator("#layers")).to_be_hidden()  # Features have no pixels.
    page.locator("#reviews li", has_text="label to 50").get_by_text("Undo").click()
    expect(page.locator("#list h2").first).to_have_text("Reviewers disagree2")


def test_a_saved_verdict_is_never_shown_as_a_failure_nor_a_lost_one_as_saved(page, bags):
    def lose_the_answer(route):
        route.fetch()
        route.abort()

    show_bag(page, bags, "s1a", "level")
    page.route("**/api/reviews", lose_the_answer, times=1)
    page.route("**/api/{queue,slide}?*", lambda route: route.fulfill(status=409, body="The disk is away."))
    page.keyboard.press("u")
    expect(page.locator("#trouble")).to_have_text("The disk is away.")
    expect(page.locator("#toast:not(.fault)")).to_contain_text("main/s1a: Marked it unfit.")

    page.route("**/api/reviews", lambda route: route.abort())
    page.keyboard.type("tFolded.\naz")  # That undo was not meant for the earlier verdict.
    expect(page.locator("#toast.fault")).to_contain_text("It is not known whether that was saved")
    expect(page.locator("#comment")).to_have_value("Folded.")
    assert said(bags) == [("s1a", "Marked it unfit.", None)]


def test_earlier_reviews_are_listed_found_opened_and_undone(page, bags):
    bags.review("main/s2a", "correct", {"level": "50"}, experiment="level", who="Zoë", comment=MARKUP)
    bags.review("main/s3a", "unfit", who="Yan")
    bags.review("main/s4a", "unfit", who="Yan")
    sheet = (bags.study / "labels.csv").read_text()
    try:
        bags.study.replace("p4,s4a", "p4,gone", "labels.csv")
        show_bag(page, bags, "s0a", "grade")
        page.keyboard.press("e")
        expect(listed(page)).to_have_text(["s4a", "s3a", "s2a"])
        page.locator("#list div", has_text="no longer in the study").get_by_text("Undo").click()
        expect(listed(page)).to_have_text(["s3a", "s2a"])
    finally:
        (bags.study / "labels.csv").write_text(sheet)
    for text, slide in (("p3", "s3a"), ("zoe onerror", "s2a")):
        page.fill("#search", text)
        expect(listed(page)).to_have_text([slide])
    page.locator("#list .item", has_text=MARKUP).click()
    arrived(page, "main/s2a")
    assert (page.input_value("#experiment"), page.input_value("#correction input")) == ("level", "50")
    page.locator("#list").get_by_text("Undo").click()
    expect(page.locator("#correction input")).not_to_have_value("50")
    assert said(bags) == [("s3a", "Marked it unfit.", None)]


def test_quick_verdicts_and_undos_do_what_slow_ones_would(page, bags):
    first, second = [item["ref"]["slide"] for item in bags.queue()["error"] if item["experiment"] == "grade"][:2]
    grade = bags.slide(f"main/{first}", experiment="grade")["label"]["in_words"]
    slip, meant = (key for one, key in {"G8": 8, "G9": 9, "G10": 1}.items() if one != grade)
    show_bag(page, bags, first, "grade")
    page.keyboard.type(f"tCrushed.\n{slip}")
    expect(page).not_to_have_title(f"main/{first}")
    page.locator("body[aria-busy=false]").wait_for()
    page.keyboard.type("za")  # It agrees with the label as the undo leaves it, on the slide that the undo brings back.
    told(page, f"main/{first}: Agreed with {grade}.")
    assert said(bags) == [(first, f"Agreed with {grade}.", "Crushed.")]

    show_bag(page, bags, second, "grade")
    page.route("**/api/reviews", lambda route: (page.keyboard.type(f"u{meant}z"), route.continue_()), times=1)
    page.keyboard.press("u")  # Neither a second press nor a verdict on a slide not yet shown counts, and Z is for this.
    told(page, "undone")
    arrived(page, f"main/{second}")
    expect(page.locator("#trouble")).to_contain_text("was not recorded")
    assert [slide for slide, _, _ in said(bags)] == [first]


def test_a_digit_never_gives_a_grade_of_another_number(page, bags):
    show_bag(page, bags, "s1a", "grade")
    page.keyboard.type("/\n2")
    expect(page.locator("#trouble")).to_contain_text("No class has the key 2")
    page.keyboard.press("9")
    told(page, "G9")
    assert [review["said"].count("G9") for review in bags.standing()] == [1]
    keys = {
        "G2, G3, G4": "234",
        "0, 1+, 2+, 3+": "0123",
        "2.0, 3.0": "23",
        "Stage II, Stage IIIA, Stage IV": "234",
        "benign, ISUP 1, ISUP 2": "312",
        "3+3, 3+4, 4+3": "125",
        "T1a, T1b, T2": "342",
        "LUAD, LUSC": "12",
    }
    keys_of = """async names => (await import("./panel.js"))
        .choicesOf({ fields: [{ choices: names.split(", ") }] }).map(one => one.key).join("")"""
    assert {names: page.evaluate(keys_of, names) for names in keys} == keys


def test_a_double_press_or_click_counts_once_however_quick_the_viewer_is(page, bags):
    def click_again(button):
        button.hover()
        page.mouse.down(click_count=2)
        page.mouse.up(click_count=2)

    def moved_on_by(press):
        before = page.title()
        press()
        expect(page).not_to_have_title(before)
        page.locator("body[aria-busy=false]").wait_for()

    show(page, bags)
    page.evaluate("performance.now = () => window.time ?? 0")
    moved_on_by(lambda: page.keyboard.press("a"))
    page.keyboard.press("a")
    expect(page.locator("#trouble")).to_contain_text("was not recorded")
    page.evaluate("window.time = 1000")
    moved_on_by(lambda: page.click("#unfit"))
    page.evaluate("window.time = 2000")
    click_again(page.locator("#unfit"))
    page.keyboard.press("e")
    expect(page.locator("#list div .item")).to_have_count(2)
    page.locator("#list").get_by_text("Undo").first.click()
    expect(listed(page)).to_have_count(1)
    click_again(page.locator("#list").get_by_text("Undo"))
    page.keyboard.press("u")  # It takes its turn after whatever those clicks did.
    told(page, "Marked it unfit")
    assert [review["verdict"] for review in bags.standing()] == ["agree", "unfit"]


def test_a_verdict_after_a_search_never_falls_on_the_slide_that_was_left(page, bags):
    show_bag(page, bags, "s1a", "level")
    page.keyboard.type("/nobody\nu")
    expect(page.locator("#pane")).to_contain_text("Nothing matches")
    page.keyboard.type("/p3\n")
    arrived(page, "main/s3a")
    page.keyboard.type("c12")
    page.click("#agree")  # Nor does it drop a number that was typed.
    expect(page.locator("#trouble")).to_contain_text("Press Correct")
    page.click("#correction button")
    told(page, "main/s3a: Corrected the label to 12")
    assert [slide for slide, _, _ in said(bags)] == ["s3a"]


def test_the_panel_follows_other_reviewers_and_keeps_what_is_being_typed(page, slides, bags):
    show(page, slides, f"inbox=incoming&slide={LONG_ID}&layers=")
    page.keyboard.type("/\nu")  # Outside the queue, a verdict opens no other slide.
    expect(page.locator("#marks")).to_contain_text("unfit")
    page.keyboard.press("z")
    expect(page.locator("#marks")).not_to_contain_text("unfit")

    show_bag(page, bags, "s2a", "level")
    page.keyboard.type("c12")
    bags.review("main/s2a", "unfit", who="Yan")
    expect(page.locator("#reviews")).to_contain_text("Yan")  # By the clock.
    page.keyboard.type("3")
    assert page.input_value("#correction input") == "123"
    bags.review("main/s2a", "correct", {"level": "77"}, experiment="level")
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    expect(page.locator("#label b")).to_have_text("77")


def test_a_comment_stays_with_its_slide_until_it_has_a_verdict(page, bags):
    show(page, bags)
    first = page.title()
    page.keyboard.type("tAsk Yan.\nj")
    told(page, f"Your comment on {first} is kept")
    expect(page).not_to_have_title(first)
    expect(page.locator("#comment")).to_have_value("")
    expect(page.locator("#list .commented b").first).to_have_text(first.removeprefix("main/"))
    assert page.evaluate(ASKS_BEFORE_CLOSING)
    page.keyboard.press("k")
    arrived(page, first)
    page.select_option("#experiment", "sex")
    expect(page.locator("#correction")).to_contain_text("Correct to")
    arrived(page, first)
    page.keyboard.press("u")
    told(page, "Marked it unfit")
    assert said(bags) == [(first.removeprefix("main/"), "Marked it unfit.", "Ask Yan.")]


def test_the_same_number_typed_otherwise_is_no_correction(page, bags):
    show_bag(page, bags, "s1a", "level")
    page.keyboard.type("/\nc999,50\n")
    told(page, "Agreed with 999,5.")
    page.keyboard.type("c999,51\n")
    told(page, "Corrected the label to 999,51")
    page.select_option("#experiment", "life")
    days = page.get_by_label("days").input_value()
    page.keyboard.type(f"c{days}.0\n")
    told(page, f"Agreed with days {days}, died")
    assert [review["verdict"] for review in bags.standing()] == ["agree", "correct", "agree"]


def test_nothing_that_is_typed_in_a_drop_down_is_a_verdict(page, bags, posts):
    show_bag(page, bags, "s4a", "life")
    for select in ("#correction select", "#experiment"):
        page.focus(select)
        page.keyboard.type("\nu\n")
        expect(page.locator(select)).to_be_focused()
        assert sent(page, posts) == []
    show_bag(page, bags, "s4a", "level")
    page.focus("#experiment")
    page.keyboard.type("gr")
    page.locator("#correction button", has_text="Correct to").first.wait_for()
    page.keyboard.type("ade")
    page.keyboard.press("Escape")
    page.keyboard.type("c12\n")  # Nor is a number, for a slide that takes a class.
    assert sent(page, posts) == []


@pytest.mark.parametrize(("key", "field"), [("t", "#comment"), ("c", None)])
def test_a_text_that_is_begun_while_a_verdict_is_saved_stays_text(page, bags, posts, key, field):
    show_bag(page, bags, "s1a", "level")
    page.keyboard.type(f"tFirst.\na{key}7")
    assert sent(page, posts) == [("agree", "First.")]
    assert page.evaluate(ASKS_BEFORE_CLOSING)  # The verdict would be lost.
    page.evaluate("performance.now = () => Infinity")  # The next is no double press.
    posts[0].continue_()
    expect(page).not_to_have_title("main/s1a")
    page.locator("body[aria-busy=false]").wait_for()
    page.keyboard.type(VERDICT_KEYS)
    assert sent(page, posts) == [("agree", "First.")]
    if field:
        assert page.input_value(field) == f"7{VERDICT_KEYS}"
    else:
        assert "Press Esc" in page.inner_text("#trouble")
    page.keyboard.press("Escape")
    page.keyboard.press("u")
    assert [verdict for verdict, _ in sent(page, posts)] == ["agree", "unfit"]
