"""The methods, the flow, the report and the paper, against a sheet whose every flaw is counted here."""

import json
import re
from collections import Counter
from statistics import median

import pytest
from defusedxml import ElementTree
from lifelines import KaplanMeierFitter
from sklearn.metrics import auc

from wsi_assets_tests.support.outcomes import (
    REGRESSION,
    SURVIVAL,
    experiment,
    make_outcome_study,
    write_outcome_cohort,
    write_rows,
)
from wsi_assets_tests.support.papers import export_paper, read

HOSTILE = "=<b>$x$|"
MERGED = f"""target = "grade"
where = "age >= 45"
classes = {{ "{HOSTILE}" = ["G8", "G9"], high = ["G10"] }}
external = ["other"]
subgroups = ["sex", "age"]
operating_point = {{ sensitivity = 0.9 }}
"""
STUDY = "".join(
    [
        '[cohorts.other]\nlabels = "other.csv"\nfeatures = "bags"\n',
        experiment(
            "merged",
            MERGED,
            "splits = { folds = 3, val = 0.2, test = 0.4 }",
            training='recipe = "tuned", max_epochs = 3, hidden_width = 8',
        ),
        experiment("os", SURVIVAL, 'horizons = 365\nsplits = { folder = "splits" }', model="mean_pool", training=""),
        experiment("level", REGRESSION, 'select = "best"', training="max_epochs = [1, 3], hidden_width = 8"),
    ]
)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    study = make_outcome_study(tmp_path_factory.mktemp("paper"), STUDY)
    write_outcome_cohort(study, patients=30, first=500, sheet="other.csv")
    study.by_id = {row["slide_id"]: row for row in study.rows}
    for slide_id, grade in {"s1a": "", "s2a": "GX", "s3a": "GX"}.items():
        study.by_id[slide_id] |= {"grade": grade, "age": 60}
    for slide_id in ("s4a", "s5a", "s5b"):
        study.by_id[slide_id]["age"] = 60
    study.by_id["s6a"]["died"] = ""
    write_rows(study / "labels.csv", study.rows)
    (study / "bags/s4a.pt").unlink()
    (study / "bags/s5b.pt").write_bytes(b"cut")  # Its patient has another.
    (study / "splits").mkdir()
    parts = {row["slide_id"]: "test" if int(row["case_id"][1:]) >= 70 else "train" for row in study.rows[:-3]}
    write_rows(study / "splits/splits_0.csv", [{"train": "", "test": ""} | {part: id_} for id_, part in parts.items()])
    study("run")
    return study


@pytest.fixture(scope="module")
def papers(study, tmp_path_factory):
    folder = tmp_path_factory.mktemp("papers")
    each_kind_once = {"merged": "flow.*|.*_test", "os": "(kaplan|forest|.*_at_).*", "level__best": "predicted.*"}
    for name, drawing in each_kind_once.items():
        export_paper(study, folder / name, name, drawing=drawing)
    return folder


def flow(study, name, cohort="main"):
    query = "SELECT kind, slides, patients, reason FROM flow_counts WHERE experiment = ? AND cohort = ? ORDER BY step"
    return study.sql(query, name, cohort)


def methods(study, name):
    return study.value("SELECT text FROM methods WHERE experiment = ?", name)


def analysed(study):
    lost = {"s1a", "s2a", "s3a", "s4a", "s5b"}
    return [row for row in study.rows if row["age"] >= 45 and row["slide_id"] not in lost]


def charts_of(study, name):
    html = next(study.folder.glob(f"reports/pages/{name}-*.html")).read_text()
    found = re.findall(r'<figcaption>([^<]*)</figcaption>\s*<div class="chart"><script[^>]*>(.*?)</script>', html)
    return {title: json.loads(text) for title, text in found}


def test_the_flow_gives_each_slide_one_reason_and_adds_up(study):
    young, kept = [row for row in study.rows if row["age"] < 45], analysed(study)
    high = [row for row in kept if row["grade"] == "G10"]

    def counts(rows):
        return len(rows), len({row["case_id"] for row in rows})

    assert flow(study, "merged") == [
        ("sheet", 144, 120, "in the sheet"),
        ("excluded", *counts(young), "not meeting the condition age >= 45"),
        ("excluded", 1, 1, "with no value in grade"),
        ("excluded", 2, 2, "with a value of grade that no class takes"),
        ("excluded", 1, 1, "with no file"),
        ("excluded", 1, 0, "with an unreadable file"),
        ("analysed", *counts(kept), "analysed"),
        ("outcome", *counts([row for row in kept if row not in high]), HOSTILE),
        ("outcome", *counts(high), "high"),
    ]
    assert flow(study, "merged", "other")[:2] == [("sheet", 36, 30, "in the sheet"), ("analysed", 36, 30, "analysed")]
    assert flow(study, "os")[1:3] == [
        ("excluded", 1, 1, "with no value in days or died"),
        ("excluded", 3, 3, "in no split file"),
    ]
    balances = study.sql(
        """SELECT sum(slides * sign), sum(patients * sign)
        FROM (SELECT *, CASE kind WHEN 'sheet' THEN -1 WHEN 'outcome' THEN 0 ELSE 1 END AS sign FROM flow_counts)
        GROUP BY experiment, cohort"""
    )
    assert balances == [(0, 0)] * 6
    assert (
        study.value("SELECT excluded FROM flow_slides WHERE experiment = 'os' AND slide_id = 's4a'") == "with no file"
    )


def test_the_methods_say_what_ran_and_nothing_else(study):
    text = methods(study, "merged")
    for said in ("age >= 45", f"{HOSTILE} joined the values G8 and G9", "AdamW", "3 epochs.", "no early stopping"):
        assert said in text
    tested = study.value(
        "SELECT count(DISTINCT case_id) FROM predictions WHERE experiment = 'merged' AND part = 'test'"
    )
    assert f"Testing covered {tested} of the" in text
    assert "aiming at a sensitivity of 90%" in text
    text = methods(study, "os")
    assert "The penalty was fixed beforehand in every fold" in text
    assert not re.search("Adam|epoch|stratified|standard deviation(?!s of its fold's training patients)", text)
    text = methods(study, "level__best")
    assert "Training of level__max_epochs_1. " in text
    assert "3 epochs, which made 6 passes" in text  # Some 60 bags fill two steps of 32, and an epoch takes four.
    assert (chosen := study.sql("SELECT member, count(*) FROM selections WHERE chosen GROUP BY ALL"))
    for member, folds in chosen:
        assert f"{member} in {folds} fold" in text


def test_the_figures_hold_what_sql_does_with_each_slide_once(study, papers):
    pooled = """SELECT value FROM pooled_metrics
        WHERE experiment = 'merged' AND part = ? AND level = 'slide' AND subgroup IS NULL AND metric = ?"""
    for part, suffix in (("test", "test"), ("external", "external_other")):
        curve = read(papers / f"merged/figures/roc_{suffix}.csv")
        area = auc(*([float(row[axis]) for row in curve] for axis in ("1 - specificity", "Sensitivity")))
        assert area == pytest.approx(study.value(pooled, part, "auc"), abs=1e-5)
        cells = read(papers / f"merged/figures/confusion_{suffix}.csv")
        slides = "SELECT count(DISTINCT slide_id) FROM predictions WHERE experiment = 'merged' AND part = ?"
        assert sum(int(cell["count"]) for cell in cells) == study.value(slides, part)
        calls = {cell["Predicted"]: int(cell["count"]) for cell in cells if cell["Label"] == "high"}
        assert calls.get("high", 0) / sum(calls.values()) == pytest.approx(study.value(pooled, part, "sensitivity"))
    follow_up = "SELECT observed, event FROM outcome_predictions WHERE part = 'test' AND risk_group = 'high'"
    expected = KaplanMeierFitter().fit(*zip(*study.sql(follow_up), strict=True))
    steps = [row for row in read(papers / "os/figures/kaplan_meier_test.csv") if row["series"] == "high risk"]
    assert len(steps) > 5
    for step in steps[1:]:
        days = round(365.25 * float(step["Time (years)"]))
        assert float(step["Share without the event"]) == pytest.approx(expected.predict(days))


def test_every_figure_is_a_column_wide_and_keeps_names_as_text(papers):
    drawn = list(papers.glob("*/figures/*.svg"))
    assert {"flow", "flow_external_other", "by_subgroup_test", "predicted_against_observed_test"} <= {
        path.stem for path in drawn
    }
    assert {"forest_test", "calibration_at_365_test", "decision_at_365_test"} <= {path.stem for path in drawn}
    assert not [path for path in papers.glob("*/figures/*.csv") if path.stem.startswith(("loss", "pca"))]
    for path in drawn:
        assert float(ElementTree.parse(path).getroot().get("width")[:-2]) == pytest.approx(89 / 25.4 * 72)
        assert b"/Type3" not in path.with_suffix(".pdf").read_bytes()
        assert read(path.with_suffix(".csv"))
    assert HOSTILE in "".join(ElementTree.parse(papers / "merged/figures/confusion_test.svg").getroot().itertext())
    assert read(papers / "merged/figures/confusion_test.csv")[0]["Label"] == f"'{HOSTILE}"
    assert r"=\<b>\$x\$\|" in (papers / "merged/methods.md").read_text()


def test_the_table_of_patients_counts_each_once(study, papers):
    patients = {row["case_id"]: row for row in analysed(study)}.values()
    table = {
        (row["characteristic"], row["value"]): row["main: all"] for row in read(papers / "merged/tables/patients.csv")
    }
    assert {column for column, _ in table} == {"Patients", "Slides", "grade", "sex", "age"}
    assert table["Patients", ""] == str(len(patients))
    assert table["sex", "f"].startswith(f"{Counter(row['sex'] for row in patients)['f']} (")
    assert float(table["age", "median (quartiles)"].split()[0]) == median(row["age"] for row in patients)


def test_the_paper_and_the_page_give_the_same_interval_and_cite_what_they_use(study, papers):
    ((value, low, high),) = study.sql(
        "SELECT pooled, low, high FROM headline_metrics WHERE experiment = 'os' AND part = 'test'"
    )
    said = f"{value:.3f} (95% CI {low:.3f} to {high:.3f})"
    assert said in (papers / "os/results.md").read_text()
    assert said in next(study.folder.glob("reports/pages/experiment-os-*.html")).read_text()
    cited = set(re.findall(r"^@\w+\{(\w+),", (papers / "os/references.bib").read_text(), re.MULTILINE))
    assert {"cox1972", "harrell1982", "collins2024"} <= cited
    assert not cited & {"delong1988", "loshchilov2019"}
    for name, status in (("merged", "partly covered"), ("os", "left to the author")):
        assert f"| 14 | Fairness | {status} |" in (papers / name / "tripod_ai.md").read_text()


def test_the_methods_speak_of_comparisons_only_where_there_are_some(papers):
    assert not re.search("compared with others|Holm", (papers / "os/methods.md").read_text())
    assert "by a paired bootstrap within each fold" in (papers / "level__best/methods.md").read_text()
    assert "| 16 | Multivariable analyses | left to the author |" in (papers / "os/remark.md").read_text()


def test_each_rate_names_its_positive_class(papers):
    measures = {row["measure"] for row in read(papers / "merged/tables/performance_test.csv")}
    for rate in ("sensitivity", "specificity", "positive predictive value", "negative predictive value"):
        assert f"{rate.capitalize()} for high" in measures
        assert set(re.findall(rf"the {rate} (\w+ \w+)", (papers / "merged/results.md").read_text())) == {"for high"}


def test_the_page_lists_a_patient_once_and_a_sweep_by_validation(study):
    errors = study.sql("SELECT case_id FROM confident_errors WHERE experiment = 'merged'")
    assert 0 < len(errors) == len(set(errors))
    (chart,) = charts_of(study, "sweep-level").values()  # No labels were held back, so there is no data efficiency.
    ranked = "SELECT experiment[8:] FROM headline_metrics WHERE part = 'val' AND experiment LIKE 'level__max%'"
    assert chart["layout"]["yaxis"]["categoryarray"] == [
        "best",
        *(name for (name,) in study.sql(f"{ranked} ORDER BY mean DESC")),
    ]
    assert chart["layout"]["xaxis"]["range"][1] <= 1
    charts = charts_of(study, "experiment-merged")
    colours = {
        trace["marker"]["color"]
        for title in ("ROC: main (test)", "Held-out slides", "Held-out patches")
        for trace in charts[title]["data"]
        if trace["name"].startswith("high")
    }
    assert len(colours) == 1


@pytest.mark.parametrize(
    ("old", "new", "name"), [("age >= 45", "age >= 46", "study.toml"), (",f\n", ",m\n", "labels.csv")]
)
def test_no_paper_is_written_of_stale_results(study, tmp_path, old, new, name):
    (changed := study.copy_to(tmp_path / "study")).replace(old, new, name)
    asked = "merged" if name == "study.toml" else "os"
    assert "not up to date" in changed("export", "--paper", tmp_path / "paper", "--experiment", asked, code=2).err
    assert not (tmp_path / "paper").exists()


def test_a_paper_needs_an_experiment_or_a_sweep(study, tmp_path):
    assert "--paper needs --experiment" in study("export", "--paper", tmp_path / "paper", code=2).err
    assert "level" in study("export", "--paper", tmp_path / "paper", "--experiment", "levle", code=2).err
    study.export_paper_without_drawing(tmp_path / "paper", "level")
    assert [path.name for path in tmp_path.glob("paper/experiments/*")] == ["level__best"]
