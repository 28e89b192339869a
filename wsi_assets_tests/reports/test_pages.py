import csv
import io
import re
import shutil

import duckdb
import numpy as np
import pytest
from PIL import Image

from wsi_assets_tests.support.papers import export_paper
from wsi_assets_tests.support.studies import write_slide

MARKUP = "<b>x</b>"
DESKTOP = {"width": 1400, "height": 1000}


@pytest.fixture(scope="module")
def report(finished_slide_study, tmp_path_factory):
    """A report that was sent elsewhere, of a study whose names hold markup and which is gone."""
    folder = tmp_path_factory.mktemp("report")
    study = finished_slide_study.copy_to(folder / "study")
    study.append(f"p0,{MARKUP},glands\n", "labels.csv")
    study.replace("sheets", "</script><i>y</i>", "labels.csv")
    study.append('[experiments.s]\ncohort = "main"\nencoder = "tiny"\nmodel = ["nagcn"]\n')
    study.append('splits = { scheme = "kfold", folds = 2 }\ntraining.max_epochs = 2\n')
    inbox = study.add_inbox(more="case_pattern = '^<b>x'")
    write_slide(inbox / f"{MARKUP}.tiff", seed=90)
    shutil.copy(inbox / f"{MARKUP}.tiff", inbox / f"{'a_long_name_' * 6}.tiff")
    (inbox / "broken.svs").write_bytes(b"cut")
    study("run")
    assert (study / study.value("SELECT min(heatmap) FROM scores WHERE status = 'ok'")).is_file()
    with duckdb.connect(study / "results.duckdb") as database:  # Each has a page, and those of `s` are enough.
        database.execute("DELETE FROM heatmaps WHERE experiment = 'exp' AND path NOT LIKE '%/heatmap_0/%'")
    assert study("report").out == f"{study / 'reports/index.html'}\n"
    for name in ("exp", "s__nagcn"):
        export_paper(study, folder / name, name, drawing="heatmap_01")
    shutil.move(study / "reports", folder / "sent")
    shutil.rmtree(study.folder)
    return folder / "sent"


@pytest.fixture(scope="module")
def page(browser):
    """One for all, since a new one takes seconds to start and to compile Plotly."""
    with browser.new_page(viewport=DESKTOP) as page:
        page.set_default_timeout(90_000)
        yield page


@pytest.fixture
def touch(page):
    session = page.context.new_cdp_session(page)
    session.send("Emulation.setTouchEmulationEnabled", {"enabled": True})
    yield session
    session.detach()
    page.set_viewport_size(DESKTOP)


def painted(page):
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")


def test_every_page_opens_offline_and_shows_markup_as_text(report, page):
    faults = []
    page.on("console", lambda message: faults.append(message.text))
    page.on("pageerror", faults.append)
    page.on("requestfailed", lambda request: "ABORTED" in request.failure or faults.append(request.url))
    page.on("request", lambda request: request.url.startswith((report.as_uri(), "data:")) or faults.append(request.url))
    waiting, texts = {(report / "index.html").as_uri()}, {}
    while waiting:
        page.goto(address := waiting.pop())
        texts[address] = page.inner_text("main")
        assert "Not a diagnosis" in page.inner_text("header")
        assert page.locator(".chart").count() == page.locator(".chart.js-plotly-plot").count()
        assert page.locator("b:text-is('x'), i:text-is('y'), tspan:text-is('y')").count() == 0
        assert (
            page.evaluate("Promise.all([...document.images].map(i => (i.loading = 'eager', i.decode())))") is not None
        )
        waiting |= set(page.evaluate("[...document.links].map(link => link.href)")) - texts.keys()
    assert faults == []
    assert len(texts) == 1 + len(list(report.glob("pages/*.html")))
    for kind, expected in [
        ("cohort", MARKUP),
        ("inbox", MARKUP),
        ("inbox", "⚠"),
        ("inbox", "By case"),
        ("experiment", "Visual words"),
        ("sweep", "Validation and test"),
    ]:
        assert any(expected in text for address, text in texts.items() if f"/pages/{kind}-" in address)


def test_the_viewer_fades_its_heatmap_and_zooms_with_its_scale_bar(report, page):
    page.goto(next(report.glob("pages/slide-incoming*")).as_uri())

    def yellowness(opacity):
        page.fill("#opacity", opacity)
        page.wait_for_selector(f"#viewer .layer-above image[opacity='{opacity}']", state="attached")
        pixels = np.asarray(Image.open(io.BytesIO(page.locator("#viewer").screenshot()))).astype(int)
        return (pixels[..., 1] - pixels[..., 2]).max()

    assert yellowness("0") < 60 < 150 < yellowness("1")
    assert "not a tumour probability" in page.inner_text("main")

    def microns_per_screen_pixel():
        return float(page.inner_text("#scale").removesuffix(" µm")) / page.locator("#scale").bounding_box()["width"]

    whole = microns_per_screen_pixel()
    assert whole == pytest.approx(420 / page.locator("#viewer").bounding_box()["height"], rel=0.02)
    left = page.evaluate("viewer.layout.xaxis.range[0]")
    page.locator("#viewer").hover()
    page.mouse.wheel(0, -600)
    page.wait_for_function("before => viewer.layout.xaxis.range[0] > before", arg=left)
    painted(page)
    assert microns_per_screen_pixel() < 0.95 * whole


def test_a_top_patch_opens_where_it_lies_and_a_mask_opens_large(report, page):
    page.goto(next(report.glob("pages/slide-incoming*")).as_uri())
    page.fill("#opacity", "1")
    (patch := page.locator(".patches button").first).click()
    page.wait_for_function("document.querySelectorAll('#viewer image[opacity]').length === 3")
    own = Image.open(report / patch.locator("img").get_attribute("src").removeprefix("../"))
    screen = Image.open(io.BytesIO(page.locator("#viewer").screenshot())).convert("RGB")
    side, left, top = 0.8 * screen.height, (screen.width - 0.8 * screen.height) / 2, 0.1 * screen.height
    shown = screen.resize(own.size, box=(left, top, left + side, top + side))
    assert side > own.width
    assert np.abs(np.asarray(shown, int) - np.asarray(own))[8:-8, 8:-8].mean() < 8
    (x0, x1), (y1, y0) = page.evaluate("[viewer.layout.xaxis.range, viewer.layout.yaxis.range]")
    corner = [int(patch.get_attribute(f"data-{axis}")) for axis in "xy"]
    assert [(x0 + x1) / 2 - 128, (y0 + y1) / 2 - 128] == pytest.approx(corner, abs=1)

    page.goto(next(report.glob("pages/cohort-*")).as_uri())
    page.get_by_label("Enlarge 003").click()
    large = page.locator("#large img")
    assert large.evaluate("image => image.decode().then(() => image.naturalWidth)") == 1024
    assert large.bounding_box()["height"] > 700
    page.keyboard.press("ArrowRight")
    assert page.inner_text("#large b") == "004"
    page.keyboard.press("Escape")
    assert not large.is_visible()


def test_each_error_is_linked_and_each_map_has_the_words_of_its_own_fold(report, page):
    page.goto(next(report.glob("pages/experiment-s__nagcn*")).as_uri())
    errors = page.locator("table", has_text="confidence").locator("tr:has(td)")
    assert errors.count() == errors.locator("a").count() > 0
    fold_of = {
        slide: fold
        for fold, slides in re.findall(r"Fold (\d), which drew (.*)", page.inner_text("main"))
        for slide in slides.split(", ")
    }
    assert set(fold_of.values()) == {"0", "1"}
    assert len(drawn := list(report.glob("pages/slide-s__nagcn*"))) == len(fold_of)
    for path in drawn:
        text = path.read_text()
        assert f"from fold {fold_of[re.search('<title>(.*)</title>', text)[1]]}," in text


def test_a_tablet_shows_the_doubts_and_scrolls_past_charts(report, page, touch):
    page.set_viewport_size({"width": 768, "height": 1024})
    page.goto(next(report.glob("pages/inbox-*")).as_uri())
    doubt = page.locator("td", has_text="⚠").first.bounding_box()
    assert doubt["x"] + doubt["width"] <= 768
    page.goto(next(report.glob("pages/experiment-exp-*")).as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") <= 768
    chart = page.locator(".js-plotly-plot").first.bounding_box()
    x, y = chart["x"] + chart["width"] / 2, chart["y"] + chart["height"] / 2
    for kind, rise in [("touchStart", 0), *(("touchMove", 30 * step) for step in range(1, 8))]:
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y - rise}]})
    page.wait_for_function("scrollY > 100", timeout=10_000)
    touch.send("Input.dispatchTouchEvent", {"type": "touchCancel", "touchPoints": []})


def test_a_heatmap_figure_has_its_bars_and_its_values(report):
    figure = report.parent / "exp/figures/heatmap_01.svg"
    assert re.search(r">\d+ µm<", figure.read_text())
    assert re.search("as a percentile|own probability", figure.read_text())
    with figure.with_suffix(".csv").open(encoding="utf-8-sig") as file:
        values = [float(row[-1]) for row in list(csv.reader(file))[1:]]
    assert 0 <= min(values) < max(values) <= 100
    assert "visual word, in fold" in (report.parent / "s__nagcn/figures/heatmap_01.svg").read_text()


def test_a_pinch_zooms_a_heatmap_about_the_fingers(report, page, touch):
    page.goto(next(report.glob("pages/slide-incoming*")).as_uri())
    box, before = page.locator("#viewer").bounding_box(), page.evaluate("viewer.layout.xaxis.range")
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    for kind, reach in (("touchStart", 50), ("touchMove", 100), ("touchMove", 150)):
        fingers = [{"id": 0, "x": x - reach, "y": y}, {"id": 1, "x": x + reach, "y": y}]
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": fingers})
    touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    painted(page)
    after = page.evaluate("viewer.layout.xaxis.range")
    assert np.ptp(after) == pytest.approx(np.ptp(before) / 3, rel=0.02)
    assert np.mean(after) == pytest.approx(np.mean(before), abs=2)
