import re
import warnings

from wsi_assets.reports.charts import Exhibit
from wsi_assets.reports.figures import confusion, roc
from wsi_assets.reports.pages import ReportFolder
from wsi_assets.reports.printing import print_figures
from wsi_assets.reports.ratios import _forest
from wsi_assets.reports.survival import kaplan_meier

DIAGNOSES = [
    "Lung adenocarcinoma, mixed subtype, not otherwise specified & treated",
    "Lung squamous cell carcinoma, keratinising, not otherwise specified",
    "肺腺癌",
]
POOLED = [
    {"label": name, "predicted": name, "probabilities": [float(name == other) for other in DIAGNOSES]}
    for name in DIAGNOSES
]


def show(page, folder, figures):
    ReportFolder(folder, folder).write_page(
        "cohort", "x", "x.html", cohort={"slides": 3, "patients": 3}, figures=figures
    )
    page.goto((folder / "x.html").as_uri())


def test_full_diagnoses_leave_the_legend_whole_and_the_matrix_large(page, tmp_path):
    legend = {name: f"{name}: AUC 0.912 (95% CI 0.881 to 0.943)" for name in DIAGNOSES}
    figures = [roc(POOLED, DIAGNOSES, "all", DIAGNOSES, legend), confusion(POOLED, DIAGNOSES, "")]
    show(page, tmp_path, figures)
    curves, cells = page.locator(".chart").all()
    box = curves.bounding_box()
    for entry, name in zip(curves.locator(".legendtext").all(), legend.values(), strict=True):
        own = entry.bounding_box()
        assert entry.text_content() == name
        assert box["x"] <= own["x"] <= own["x"] + own["width"] <= box["x"] + box["width"]
    assert curves.locator(".scrollbar[height='0']").count() == 1
    for chart in (curves, cells):
        plot = chart.locator(".nsewdrag").bounding_box()
        assert min(plot["width"], plot["height"]) > 230


def test_each_censoring_is_a_tick_that_can_be_seen(page, tmp_path):
    steps = [
        {
            "risk_group": "low",
            "time": time,
            "survival": 0.8,
            "at_risk": 6 - time,
            "events": time == 1,
            "censored": time > 1,
        }
        for time in (1, 2, 3)
    ]
    show(page, tmp_path, [kaplan_meier(steps, "Years", "")])
    ticks = page.locator(".scatterlayer .point").all()
    assert [tick.evaluate("one => parseFloat(one.style.strokeWidth) * one.getBBox().height > 5") for tick in ticks] == [
        True
    ] * 2


def test_a_forest_keeps_long_terms_whole_and_its_ticks_apart(page, tmp_path):
    rows = [{"term": name, "ratio": 2, "low": 0.38, "high": 9.3, "p_interaction": None} for name in DIAGNOSES]
    forest = _forest({"Alone": rows}, "Hazard ratio")
    show(page, tmp_path, [Exhibit("forest", "", "", rows, forest)])
    assert page.locator(".nsewdrag").bounding_box()["width"] > 230
    layout = forest["layout"]
    lines = [one["text"] for one in layout["annotations"] if one["xanchor"] == "right"]
    assert " ".join(lines) == " ".join(["Alone", *DIAGNOSES])
    assert max(map(len, lines)) < 30
    assert layout["xaxis"]["ticktext"] == ["1", "4"]


def test_no_character_is_printed_as_a_box(tmp_path):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph")
        print_figures([confusion(POOLED, DIAGNOSES, "").figure], tmp_path / "a.pdf", tmp_path / "a.svg")
    assert re.search(r"肺腺癌|\[U\+80BA\]", (tmp_path / "a.svg").read_text())
