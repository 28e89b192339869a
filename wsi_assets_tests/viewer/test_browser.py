"""The page in Chromium, against a real `wsi-assets view`. The scan is an .mrxs with bounds."""

import io
import json
from urllib.parse import parse_qsl, urlsplit

import h5py
import numpy as np
import openslide
import pytest
from PIL import Image

from wsi_assets.slides.synthetic import draw_slide
from wsi_assets_tests.support.annotations import feature, qupath
from wsi_assets_tests.support.mirax import write_mrxs
from wsi_assets_tests.support.processes import free_port, viewing, wait_for

SCAN_MPP, DRAWN = 0.328, (300, 250, 520, 430)
MARKUP = "<img src=x onerror=document.title=1>"
DRAWN_COHORT = (
    '\n[cohorts.drawn]\nlabels = "drawn.csv"\nslides = "inbox/incoming"\nannotations = "drawn"\npreset = "bwh_biopsy"\n'
)


@pytest.fixture(scope="module")
def scanned(finished_slide_study, tmp_path_factory):
    study = finished_slide_study.copy_to(tmp_path_factory.mktemp("browser") / "study")
    inbox = study.add_inbox(more='rescan_of = "main"\nrescore = true')
    pixels = draw_slide("sheets", seed=3, mpp=SCAN_MPP, tissue_um=(400, 300), margin_um=60)
    study.corner = write_mrxs(inbox / "003.mrxs", pixels, mpp=SCAN_MPP)
    study.append(DRAWN_COHORT)
    (study / "drawn.csv").write_text(f"case_id,slide_id\n{MARKUP},003\n")
    (study / "drawn").mkdir()
    (study / "drawn/003.geojson").write_bytes(qupath(feature(DRAWN, MARKUP)))
    study("run")
    return study


@pytest.fixture(scope="module")
def address(scanned):
    with viewing(scanned) as (address, _):
        yield address


@pytest.fixture
def page(page):
    """It must raise no error, and ask nothing of another host."""
    faults = []
    page.on("pageerror", faults.append)
    page.on("request", lambda request: urlsplit(request.url).hostname == "127.0.0.1" or faults.append(request.url))
    yield page
    assert not faults


def settled(page, *layers):
    for layer in ("slide", *layers):
        page.locator(f"#pane .map .{layer} .leaflet-tile-loaded").first.wait_for(state="attached")
    wait_for(lambda: not page.locator(".map .leaflet-tile:not(.leaflet-tile-loaded), .leaflet-zoom-anim").count())


def held(page):
    return dict(parse_qsl(urlsplit(page.url).fragment))


def screen_at(page, address, place, corner, layer=""):
    """Return the slide's pane, with that level-0 point in its top left corner and a pixel to a pixel."""
    page.goto(f"{address}#{place}&layers=")
    settled(page)
    box = page.locator("#pane").bounding_box()
    x, y = corner[0] + round(box["width"]) / 2, corner[1] + round(box["height"]) / 2
    page.goto(f"{address}#{place}&x={x}&y={y}&zoom=0&opacity=1&layers={layer}")
    settled(page, *{layer} & {"heat", "mask"})
    if layer == "annotations":
        page.locator("#drawn span").wait_for()
    covers = page.locator(".pane > :not(.map), #tools")
    covers.evaluate_all("all => all.forEach(one => one.style.visibility = 'hidden')")
    return np.asarray(Image.open(io.BytesIO(page.screenshot(clip=box))).convert("RGB")).astype(int)


def edges(inside):
    rows, columns = np.nonzero(inside)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def test_the_screen_shows_the_slides_pixels_and_each_overlay_in_its_place(page, scanned, address):
    scan, corner = "inbox=incoming&slide=003", scanned.corner
    plain = screen_at(page, address, scan, corner)
    with openslide.OpenSlide(scanned / "inbox/incoming/003.mrxs") as slide:
        assert np.array_equal(plain, np.asarray(slide.read_region(corner, 0, plain.shape[1::-1]))[..., :3])

    drawn = screen_at(page, address, "cohort=drawn&slide=003", corner, "annotations")
    assert edges(np.abs(drawn - plain).sum(axis=2) > 0) == pytest.approx(np.add(DRAWN, (-1.5, -1.5, 1.5, 1.5)), abs=0.5)
    assert MARKUP in page.inner_text("#drawn")
    assert MARKUP in page.inner_text("#patient")

    stored = dict(scanned.sql("SELECT asset, path FROM artifacts WHERE cohort = 'drawn'"))
    mask = Image.open(scanned / stored["tissue_mask"]).resize((1792, 1280), Image.Resampling.NEAREST)
    tissue = np.asarray(mask)[: len(plain), : plain.shape[1]] == 255
    outline = (screen_at(page, address, scan, corner, "mask") == (0, 158, 115)).all(axis=2)
    assert edges(outline)[:2] == pytest.approx(edges(tissue)[:2], abs=1)

    heat = screen_at(page, address, scan, corner, "heat")
    with h5py.File(scanned / stored["patch_bag"]) as file:
        patches, side = file["coords"][:] - corner, file["coords"].attrs["side_px"]
    row = int(patches[:, 1].min() + side * 0.9)
    coloured = (heat[row] != plain[row]).any(axis=1)
    changes = np.flatnonzero((heat[row, 1:] != heat[row, :-1]).any(axis=1) & coloured[1:] & coloured[:-1]) + 1
    borders = sorted(x for x, y in patches if y == patches[:, 1].min() and x < heat.shape[1])[1:]
    assert borders
    assert list(changes) == pytest.approx(borders, abs=1)


def test_keys_mouse_and_touch_move_the_view_and_the_address_holds_it(page, scanned, address):
    page.goto(f"{address}#inbox=incoming&slide=003")
    settled(page, "heat")
    page.keyboard.press("h")
    page.get_by_text("Hottest 1 of").wait_for()
    about = json.loads((scanned / scanned.value("SELECT heatmap FROM scores")).with_suffix(".json").read_text())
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
    wait_for(lambda: page.title() and float(held(page)["x"]) > middle[0] + 100)
    zoom, fingers = float(held(page)["zoom"]), page.context.new_cdp_session(page)
    for kind, spread in (("touchStart", 100), ("touchMove", 75), ("touchMove", 50), ("touchEnd", None)):
        points = [{"x": 670 + side * spread, "y": 500} for side in (-1, 1)] if spread else []
        fingers.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    wait_for(lambda: page.title() and float(held(page)["zoom"]) == pytest.approx(zoom - 1, abs=0.01))

    for key in "vmr":
        page.keyboard.press(key)
    page.get_by_text("First scan: main/003").wait_for()
    assert page.locator("#first-pane .scale").inner_text() == page.locator("#pane .scale").inner_text()
    before = held(page)
    assert (before["layers"], before["class"] == about["class"]) == ("heat mask annotations first", False)
    page.reload()
    settled(page, "heat", "mask")
    page.get_by_text("First scan: main/003").wait_for()
    after = held(page)
    assert [float(after.pop(axis)) for axis in "xy"] == pytest.approx([float(before.pop(axis)) for axis in "xy"], abs=4)
    assert after == before


def test_from_a_doubtful_scan_to_the_next_model_through_a_restart(page, scanned, tmp_path):
    study, port = scanned.copy_to(tmp_path / "study"), free_port()
    with viewing(study, port) as (address, _):
        page.goto(address)
        settled(page)
        assert "DOUBTFUL SCANS" in page.inner_text("#list")
        assert (page.title(), page.inner_text("#label")) == ("incoming/003", "Label: sheets")
        assert page.locator(".warning").first.inner_text() == study.value("SELECT warning FROM scores")
        page.fill("#who", "Zoë")
        page.keyboard.press("Enter")
        page.keyboard.press("u")
        wait_for(lambda: page.title() != "incoming/003")
        settled(page)
        page.keyboard.press("z")
        wait_for(lambda: page.title() == "incoming/003")
        page.keyboard.type(f"t{MARKUP}\n1")
        page.locator("#toast", has_text="Corrected the label to glands, where the sheet had sheets.").wait_for()

    with viewing(study, port):  # The first was killed. The page is still let in.
        page.locator("#list button", has_text="corrected").first.click()
        page.locator("#reviews", has_text=MARKUP).wait_for()
        reviews = 'SELECT who, verdict, corrects, comment, undone_by FROM reviews ORDER BY "at"'
        expected = [("Zoë", "unfit", None, None, "Zoë"), ("Zoë", "correct", "main/003", MARKUP, None)]
        wait_for(lambda: study.sql(reviews) == expected)

        page.goto(f"{address}#cohort=main&slide=003")  # Until the next run, the old model's heatmaps stay.
        settled(page, "heat")
        assert page.inner_text("#label") == "Label: glands The sheet has sheets."

        before = study.stored()
        study("run")
        assert "fold_checkpoint" in (made := study.stages_made_since(before))
        assert "features" not in made
        assert study.sql("SELECT label FROM slides WHERE cohort = 'main' AND slide_id = '003'") == [("glands",)]
        assert study.sql("SELECT label FROM predictions WHERE slide_id = '003' AND part = 'test'") == [("sheets",)]
        study("deploy", "exp", "--reason", "A label was corrected.")
        study("run")
        page.goto(f"{address}#inbox=incoming&slide=003")
        page.get_by_text("Scored by version 2").wait_for()
        assert page.inner_text("#predicted") == study.value("SELECT predicted FROM scores WHERE model_version = 2")
    actions = [action for (action,) in study.sql('SELECT action FROM audit_log ORDER BY "at"')]
    assert actions == ["deploy", "review", "undo_review", "review", "deploy"]


def test_the_slides_most_like_a_scan_are_listed_and_open(page, address):
    page.goto(f"{address}#inbox=incoming&slide=003")
    first = page.locator("#similar button span").first
    name = first.inner_text()
    assert page.locator("#similar button").count() == 5
    first.click()
    page.wait_for_function("name => document.title === name", arg=name)
    assert name.startswith("main/")
