"""Wherever a result is shown, so is what was held out, and so are its marks."""

import re

import pytest

from wsi_assets.doubts import Doubt
from wsi_assets_tests.support.outcomes import COHORT
from wsi_assets_tests.support.papers import export_paper, read
from wsi_assets_tests.support.studies import make_bag_study

LINEAR = '[experiments.{}]\ncohort = "main"\nmodel = "mean_pool"\n'
BY_SITE, BY_PATIENT = "Whole sites were held out.", "the model may have seen their sites"


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Six sites hold both classes. `few` takes three of them, which are too few to hold out."""
    study = make_bag_study(tmp_path_factory.mktemp("marks") / "study", patients=60)
    few = "where = \"site IN ('site0', 'site1', 'site2')\"\n"
    (study / "study.toml").write_text(COHORT + LINEAR.format("all") + LINEAR.format("few") + few)
    study("run")
    export_paper(study, study.folder.parent / "few", "few", drawing="roc_test")
    study.export_paper_without_drawing(study.folder.parent / "all", "all")
    return study


def test_a_paper_gives_the_marks_in_its_text_legends_figures_and_data(study):
    paper = study.folder.parent / "few"
    paragraphs = (paper / "results.md").read_text().split("\n\n")
    legends = ("Performance:", "Performance by site", "ROC", "Confusion", "Calibration", "AUC by fold", "AUC by site")
    for start in ("Among 30 patients", *(f"**{legend}" for legend in legends)):
        (paragraph,) = (one for one in paragraphs if one.startswith(start))
        assert (Doubt.SHARED_SITES.message in paragraph, BY_PATIENT in paragraph) == (True, True)
    assert "Marks: shared_sites" in (paper / "figures/roc_test.svg").read_text()
    for name in ("figures/roc_test", "tables/performance_test", "tables/folds"):
        assert {row["marks"] for row in read(paper / f"{name}.csv")} == {"shared_sites"}
    assert "site may also have had a part in training" in (paper / "methods.md").read_text()


def test_a_paper_of_the_default_splits_says_that_sites_were_held_out(study):
    results, methods = ((study.folder.parent / "all" / name).read_text() for name in ("results.md", "methods.md"))
    assert (BY_SITE in results, "Cautions" in results, "Mark " in results) == (True, False, False)
    (against_few,) = read(study.folder.parent / "all/tables/comparisons.csv")
    assert against_few["the other's marks"] == "shared_sites"
    for said in (
        "5-fold",
        "tested only on sites that had no part in its training",
        "Every patient was tested exactly once",
    ):
        assert said in methods


def test_the_report_tags_each_marked_result_and_no_other(study):
    front = (study / "reports/index.html").read_text()
    rows = {name: re.search(rf">{name}</a>.*?</tr>", front, re.DOTALL)[0] for name in ("all", "few")}
    assert ("<td>site</td>" in rows["all"], "shared_sites" in rows["all"]) == (True, False)
    assert ("<td>patient</td>" in rows["few"], "shared_sites" in rows["few"]) == (True, True)
    pages = {name: next(study.folder.glob(f"reports/pages/experiment-{name}-*")).read_text() for name in rows}
    assert (BY_SITE in pages["all"], "<mark" in pages["all"]) == (True, False)
    assert ">shared_sites</mark>" in re.search(r"<figcaption>ROC.*?</figure>", pages["few"], re.DOTALL)[0]
    assert f"<b>shared_sites</b>: {Doubt.SHARED_SITES.message}" in pages["few"]
