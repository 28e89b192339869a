import re
import warnings

import pytest

from wsi_assets.reports.charts import Exhibit
from wsi_assets.reports.figures import confusion, kaplan_meier, roc
from wsi_assets.reports.pages import ReportFolder
from wsi_assets.reports.printing import print_figures
from wsi_assets.reports.ratios import _forest

DIAGNOSES = [
    "Lung adenocarcinoma, mixed subtype, not otherwise specified & treated",
    "Lung squamous cell carcinoma, keratinising, not otherwise specified",
    "肺腺癌",
]
POOLED = [
    {"label": name, "predicted": name, "probabilities": [float(name == other) for other in DIAGNOSES]}
    for name in DIAGNOSES
]
LEGEND = {name: f"{name}: AUC 0.912 (95% CI 0.881 to 0.943)" for name in DIAGNOSES}
STEPS = [
    {"risk_group": "low", "time": at, "survival": 0.8, "at_risk": 6 - at, "events": at == 1, "censored": at > 1}
    for at in (1, 2, 3)
]
TERMS = [{"term": name, "ratio": 2, "low": 0.38, "high": 9.3, "p_interaction": None} for name in DIAGNOSES]
FOREST = _forest({"Alone": TERMS}, "Hazard ratio")


@pytest.fixture(scope="module")
def charts(browser, tmp_path_factory):
    """Each by its name, all on one page."""
    folder = tmp_path_factory.mktemp("charts")
    figures = [roc(POOLED, DIAGNOSES, "all", DIAGNOSES, LEGEND), confusion(POOLED, DIAGNOSES, "")]
    figures += [Exhibit("forest", "", "", TERMS, FOREST), kaplan_meier(STEPS, "Years", "")]
    cohort = {"slides": 3, "patients": 3}
    ReportFolder(folder, folder).write_page("cohort", "x", "x.html", cohort=cohort, figures=figures)
    with browser.new_page(viewport={"width": 1400, "height": 1000}) as page:
        page.goto((folder / "x.html").as_uri(), timeout=90_000)
        yield dict(zip((one.name for one in figures), page.locator(".chart").all(), strict=True))


def test_full_diagnoses_leave_the_legend_whole_and_the_matrix_large(charts):
    curves, cells = charts["roc"], charts["confusion"]
    box = curves.bounding_box()
    for entry, name in zip(curves.locator(".legendtext").all(), LEGEND.values(), strict=True):
        own = entry.bounding_box()
        assert entry.text_content() == name
        assert box["x"] <= own["x"] <= own["x"] + own["width"] <= box["x"] + box["width"]
    assert curves.locator(".scrollbar[height='0']").count() == 1
    for chart in (curves, cells):
        plot = chart.locator(".nsewdrag").bounding_box()
        assert min(plot["width"], plot["height"]) > 230


def test_each_censoring_is_a_tick_that_can_be_seen(charts):
    ticks = charts["kaplan_meier"].locator(".scatterlayer .point").all()
    assert [tick.evaluate("one => parseFloat(one.style.strokeWidth) * one.getBBox().height > 5") for tick in ticks] == [
        True
    ] * 2


def test_a_forest_keeps_long_terms_whole_and_its_ticks_apart(charts):
    assert charts["forest"].locator(".nsewdrag").bounding_box()["width"] > 230
    layout = FOREST["layout"]
    lines = [one["text"] for one in layout["annotations"] if one["xanchor"] == "right"]
    assert " ".join(lines) == " ".join(["Alone", *DIAGNOSES])
    assert max(map(len, lines)) < 30
    assert layout["xaxis"]["ticktext"] == ["1", "4"]


def test_no_character_is_printed_as_a_box(tmp_path):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph")
        print_figures([confusion(POOLED, DIAGNOSES, "").figure], tmp_path / "a.pdf", tmp_path / "a.svg")
    assert re.search(r"肺腺癌|\[U\+80BA\]", (tmp_path / "a.svg").read_text())
