"""A mark reaches every figure that it touches, on every surface, and no other figure."""

import shutil

import pytest

from wsi_assets.doubts import Doubt
from wsi_assets_tests.support.outcomes import write_rows
from wsi_assets_tests.support.studies import StudyFolder, make_bag_study, write_bag_cohort

STANDING = """SELECT experiment, cohort, held_out, marks FROM headline_metrics
    WHERE part IN ('test', 'external') ORDER BY ALL"""
STUDY = """
cohorts.main = { labels = "labels.csv", features = "bags" }
cohorts.new = { labels = "new.csv", features = "bags" }
cohorts.same = { labels = "same.csv", features = "bags" }
experiments.default = { cohort = "main", model = "mean_pool", external = ["new", "same"] }

[experiments.written]
cohort = "main"
model = "mean_pool"
external = ["new"]
splits = { scheme = "kfold", folds = 2 }
"""


def test_marks_reach_sql_run_the_report_the_paper_and_the_card(tmp_path):
    study = make_bag_study(tmp_path / "study", patients=72)

    def write_sheet(name, numbers, site):
        rows = [{"case_id": f"p{at}", "slide_id": f"s{at}", "label": "AB"[at % 2], "site": site(at)} for at in numbers]
        write_rows(study / name, rows)

    write_sheet("labels.csv", range(60), lambda at: at % 10)
    write_sheet("new.csv", range(60, 66), lambda at: "elsewhere")
    write_sheet("same.csv", range(66, 72), lambda at: at % 10)
    shutil.copy(study / "bags/s66.pt", study / "bags/s68.pt")
    (study / "study.toml").write_text(STUDY)
    said = " ".join(study("run").out.split())
    assert study.sql(STANDING) == [
        ("default", "main", "site", None),
        ("default", "new", "site", None),
        ("default", "same", "patient", ["identical_content", "shared_external_sites"]),
        ("written", "main", "patient", ["shortcut"]),
        ("written", "new", "site", None),
    ]
    assert dict(study.sql("SELECT DISTINCT kind, effect FROM warnings")) == {
        "sites_held_out": "inform",
        "shortcut": "mark",
        "identical_content": "mark",
        "shared_external_sites": "mark",
    }
    doubted = "SELECT experiment, count(*) FROM external_scores WHERE doubtful AND warning LIKE ? GROUP BY ALL"
    assert study.sql(doubted, "%identical content%") == [("default", 2)]
    assert study.sql(doubted, "%marked shortcut%") == [("written", 6)]
    assert f"Marked shortcut (written): {Doubt.SHORTCUT.message}" in said
    for name, is_marked in (("written", True), ("default", False)):
        study("export", "--experiment", name, tmp_path / name / "model")
        study.export_paper_without_drawing(tmp_path / name / "paper", name)
        (page,) = (study / "reports").rglob(f"*{name}*.html")
        paper = " ".join(path.read_text() for path in (tmp_path / name / "paper").glob("*.md"))
        texts = (page.read_text(), paper, (tmp_path / name / "model/MODEL_CARD.md").read_text())
        assert [Doubt.SHORTCUT.message in text for text in texts] == [is_marked] * 3


def test_a_refusal_exits_with_2_and_stores_nothing(tmp_path):
    study = StudyFolder(tmp_path)
    write_bag_cohort(study)
    study.replace("p7,", "p08,", "labels.csv")
    (study / "study.toml").write_text('cohorts.main = { labels = "labels.csv", features = "bags" }')
    assert "'p08' and 'p8'" in study("run", code=2).err
    assert not study.stored()


@pytest.mark.real_data
def test_lung_with_only_a_cohort_holds_its_sites_out(data, tmp_path):
    study, lung = StudyFolder(tmp_path), data / "tcga-lung"
    (study / "study.toml").write_text(
        f"cohorts.lung = {{ labels = '{lung}/labels.csv', features = '{lung}/pt_files' }}\n"
        "experiments.linear = { cohort = 'lung', model = 'mean_pool' }"
    )
    assert "sites held out" in study("run").out
    ((held_out, marks, patients, auc),) = study.sql(
        "SELECT held_out, marks, patients, pooled FROM headline_metrics WHERE part = 'test'"
    )
    assert (held_out, marks, patients) == ("site", None, 862)
    assert 0.8 < auc < 0.88  # Without site-robust training it is 0.78, and with its sites shared over 0.9.
    shared = "SELECT fold, case_id[6:7] FROM splits GROUP BY ALL HAVING count(DISTINCT part) > 1"
    assert study.sql(shared) == []
