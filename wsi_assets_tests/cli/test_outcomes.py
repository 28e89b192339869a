"""Survival, numbers and grades through the commands, on a synthetic cohort whose truth is known."""

import numpy as np
import pandas as pd
import pytest
import torch
from lifelines import CoxPHFitter, KaplanMeierFitter
from lifelines.datasets import load_rossi
from scipy.stats import chi2_contingency, pearsonr
from sklearn.metrics import cohen_kappa_score

import wsi_assets
from wsi_assets_tests.support.outcomes import (
    COHORT,
    ORDINAL,
    REGRESSION,
    SURVIVAL,
    bag_of,
    c_index_within_folds,
    experiment,
    make_outcome_study,
    write_outcome_cohort,
    write_rows,
)
from wsi_assets_tests.support.studies import StudyFolder, cli

OTHER = '[cohorts.other]\nlabels = "other.csv"\nfeatures = "bags"\n'
OS = experiment("os", SURVIVAL, 'covariates = ["age", "sex"]\nexternal = ["other"]\nhorizons = [200, 730.5]')
LEVEL = experiment("level", REGRESSION, 'external = ["other"]', model="clam_mb")
EXPERIMENTS = (
    OS
    + LEVEL
    + experiment("grade", ORDINAL, 'unit = "patient"')
    + experiment("unordered", 'target = "grade"\n', 'unit = "patient"', model="mean_pool")
    + experiment("os_linear", SURVIVAL, 'unit = "slide"', model="mean_pool")
    + experiment("os_words", SURVIVAL, "splits = { folds = 1, test = 0.4 }", model="nagcn")
)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    study = make_outcome_study(tmp_path_factory.mktemp("outcomes"), OTHER + EXPERIMENTS)
    write_outcome_cohort(study, patients=60, first=500, sheet="other.csv")
    study.first_run = study("run")
    return study


def test_every_task_is_learnt_and_its_metrics_are_the_libraries(finished, page):
    board = {
        row["experiment"]: row
        for row in wsi_assets.open_study(finished.folder).sql("leaderboard").filter(part="test").to_dicts()
    }
    assert all(row["low"] < row["pooled"] < row["high"] for row in board.values())
    assert min(board[name]["mean"] for name in ("os", "os_linear", "os_words", "level", "grade")) > 0.68

    pooled = "SELECT fold, observed, predicted, event FROM outcome_predictions WHERE experiment = ? AND part = 'test'"
    risks = finished.sql(pooled, "os")
    assert (len(risks), board["os"]["pooled"]) == (120, pytest.approx(c_index_within_folds(risks)))
    _, observed, predicted, _ = np.array(finished.sql(pooled, "level"), float).T
    assert (len(observed), board["level"]["pooled"]) == (144, pytest.approx(pearsonr(observed, predicted).statistic))
    grades = finished.sql(
        "SELECT label[2:]::INT, predicted[2:]::INT FROM patient_predictions "
        "WHERE experiment = 'grade' AND part = 'test'"
    )
    assert board["grade"]["pooled"] == pytest.approx(cohen_kappa_score(*zip(*grades, strict=True), weights="quadratic"))
    assert finished.value("SELECT classes FROM experiments WHERE experiment = 'grade'") == ["G8", "G9", "G10"]
    covered = (
        "SELECT avg((observed BETWEEN low AND high)::INT) FROM outcome_predictions WHERE part IN ('test', 'external')"
    )
    assert finished.value(covered) == pytest.approx(0.9, abs=0.1)  # It rests on 48 patients a fold.
    assert finished.sql("SELECT DISTINCT experiment FROM predictions ORDER BY 1") == [("grade",), ("unordered",)]

    against = (
        "SELECT difference, low, p_value FROM model_comparisons WHERE experiment = ? AND baseline = ? AND part = 'test'"
    )
    ((difference, low, p_value),) = finished.sql(against, "os", "os__covariates_only")
    assert difference == pytest.approx(board["os"]["pooled"] - board["os__covariates_only"]["pooled"])
    assert low > 0
    assert p_value < 0.01
    assert "the image adds to the covariates" in finished.first_run.err
    assert finished.sql(against, "grade", "unordered")
    assert not finished.sql(against, "os", "level")
    assert (
        finished.value("SELECT count(DISTINCT key) FROM artifacts WHERE subject IN ('os/0', 'os__image_only/0')") == 2
    )

    page.goto(next((finished / "reports/pages").glob("experiment-os-*.html")).as_uri())
    chart = page.locator("figure", has_text="Meier: main (test)")
    chart.scroll_into_view_if_needed()
    chart.locator(".annotation").first.wait_for()
    notes = chart.locator(".annotation").all_text_contents()
    assert sum(int(notes[notes.index(group) + 1]) for group in ("low risk", "high risk")) == 120


def test_hazard_ratios_are_of_the_image_alone_and_within_folds(finished):
    tested = pd.DataFrame(
        finished.sql(
            """SELECT case_id, fold, predicted, risk_group = 'high' FROM outcome_predictions
            WHERE experiment = 'os__image_only' AND part = 'test'"""
        ),
        columns=["case_id", "fold", "image", "high"],
    ).merge(pd.DataFrame(finished.rows).drop_duplicates("case_id"))

    def cox(formula):
        return CoxPHFitter().fit(tested, "days", "died", strata="fold", formula=formula).summary

    ratios = """SELECT ratio, low, high FROM effect_ratios WHERE experiment = 'os' AND part = 'test' AND analysis = ?
        AND per NOT NULL ORDER BY position"""
    columns = ["exp(coef)", "exp(coef) lower 95%", "exp(coef) upper 95%"]
    adjusted = cox("image + I(age / 10) + sex")[columns].to_numpy()[:2]
    assert np.array(finished.sql(ratios, "adjusted")) == pytest.approx(adjusted, rel=1e-3)
    assert finished.sql(ratios, "alone")[0] == pytest.approx(cox("image")[columns].to_numpy()[0], rel=1e-3)
    of_groups = """SELECT value FROM pooled_metrics
        WHERE experiment = 'os__image_only' AND part = 'test' AND metric = 'hazard_ratio'"""
    assert finished.value(of_groups) == pytest.approx(cox("high")["exp(coef)"].item(), rel=1e-3)


def test_probabilities_of_survival_hold_for_held_out_and_external_patients(finished):
    for part, patients in (("test", 120), ("external", 60)):
        times, events, free = np.array(
            finished.sql(
                """SELECT any_value(observed), any_value(event), avg(probability)
                FROM survival_probabilities JOIN outcome_predictions USING (experiment, fold, part, case_id)
                WHERE experiment = 'os' AND part = ? AND horizon = 200 GROUP BY case_id""",
                part,
            ),
            float,
        ).T
        observed = KaplanMeierFitter().fit(times, events).predict(200)
        assert (len(free), free.mean()) == (patients, pytest.approx(observed, abs=0.08))
        found = dict(
            finished.sql("SELECT metric, value FROM pooled_metrics WHERE experiment = 'os' AND part = ?", part)
        )
        assert found["observed_to_expected_at_200"] == pytest.approx((1 - observed) / (1 - free.mean()))
        assert found["auc_at_200"] > 0.8
        assert found["brier_at_200"] < 0.8 * observed * (1 - observed)


def test_a_prognostic_paper_describes_the_images_own_risk_groups(finished, tmp_path):
    finished.export_paper_without_drawing(tmp_path / "paper", "os")
    groups = dict(
        finished.sql(
            "SELECT case_id, risk_group FROM outcome_predictions WHERE experiment = 'os__image_only' AND part = 'test'"
        )
    )
    patients = pd.DataFrame(finished.rows).drop_duplicates("case_id")
    is_high = patients["case_id"].map(groups) == "high"
    table = pd.read_csv(tmp_path / "paper/tables/patients.csv").drop_duplicates("characteristic")
    table = table.set_index("characteristic")
    assert "days" not in table.index
    assert table.at["Patients", "main: high risk"] == str(is_high.sum())
    assert float(table.at["age", "main: high risk"].split()[0]) == patients["age"][is_high].median()
    expected = chi2_contingency(pd.crosstab(is_high, patients["sex"]), correction=False).pvalue
    assert table.at["sex", "p"] == pytest.approx(expected, abs=0.005)

    results = (tmp_path / "paper/results.md").read_text()
    follow_up = KaplanMeierFitter().fit(patients["days"], 1 - patients["died"]).median_survival_time_
    assert f"The median follow-up was {follow_up / 365.25:.1f} years" in results
    assert "At 2 years, the time-dependent AUC was" in results
    assert f"Adjusted for age and sex, among 120 patients with no missing value, {patients['died'].sum()} " in results
    assert "| 16 | Multivariable analyses | covered |" in (tmp_path / "paper/remark.md").read_text()


def test_a_horizon_in_another_unit_is_refused(finished, tmp_path):
    (study := finished.copy_to(tmp_path / "study")).replace("730.5", "73050")
    assert "in that column's unit" in " ".join(study("run", "os", code=2).err.split())


@pytest.mark.history
def test_scans_wait_for_covariates_and_get_a_number_or_a_risk(finished, tmp_path):
    study = finished.copy_to(tmp_path / "study")
    study.replace(EXPERIMENTS, OS + LEVEL)
    for name in ("os", "level"):
        study.append(
            f'[inboxes.{name}_in]\nfolder = "in"\nexperiment = "{name}"\nlabels = "in.csv"\nsettle_seconds = 0\n'
        )
    (study / "in").mkdir()
    for name, severity in (("mild", -1.5), ("grave", 1.5), ("late", 0), ("odd", 0)):
        torch.save(bag_of(severity, 8), study / f"in/{name}.pt")
    (study / "in.csv").write_text("scan_id;age;sex\nmild;45,5;f\ngrave;75;M\nodd;;x\n")
    study("run")
    risks = "SELECT scan_id, status, risk_group, risk_percentile FROM scores WHERE inbox = 'os_in' ORDER BY scan_id"
    grave, late, mild, _ = study.sql(risks)
    assert (grave[2], mild[2], late) == ("high", "low", ("late", "missing", None, None))
    assert mild[3] < 10 < 90 < grave[3]
    doubt = study.value("SELECT warning FROM scores WHERE inbox = 'os_in' AND scan_id = 'odd' AND doubtful")
    assert "age is missing" in doubt
    assert "sex is 'x'" in doubt
    assert study.value(
        "SELECT 103 < predicted_value AND interval_low < predicted_value AND predicted_value < interval_high "
        "FROM scores WHERE inbox = 'level_in' AND scan_id = 'grave'"
    )

    study.append("late;60;f\n", "in.csv")
    study.replace("mild;45,5", "mild;80", "in.csv")
    study("run")
    _, late, older, _ = study.sql(risks)
    assert late[1] == "ok"
    assert older[3] > mild[3]
    assert study.value("SELECT count(*) FROM score_log") == 10

    study("export", "--experiment", "os", tmp_path / "model")
    assert "needs age, sex" in cli("score", study / "in/grave.pt", "--model", tmp_path / "model").err
    scores = wsi_assets.score(study / "in/grave.pt", model=tmp_path / "model", covariates=study / "in.csv")
    assert scores["risk_percentile"].item() == grave[3]
    free = dict(study.sql("SELECT scan_id, (survival ->> '200')::DOUBLE FROM scores WHERE inbox = 'os_in'"))
    assert scores["survival_at_730.5"].item() < scores["survival_at_200"].item() == free["grave"] < 0.2 < free["mild"]
    page = next(study.folder.glob("reports/pages/inbox-os_in-*.html")).read_text()
    assert f"; {free['mild']:.0%} free of the event at time 200; " in page


def test_each_input_redoes_only_its_own_work_and_no_test_patient_shapes_a_prediction(finished, tmp_path):
    study = finished.copy_to(tmp_path / "study")
    study.replace(EXPERIMENTS, OS.replace('"age", "sex"', '"age"'))
    before = study.stored()
    study("run", "os")
    assert not {"fold_checkpoint", "cross_fit"} & set(study.stages_made_since(before))
    assert study.sql("SELECT DISTINCT term FROM covariate_effects WHERE experiment = 'os' ORDER BY 1") == [
        ("age",),
        ("image",),
    ]

    first_fold = """SELECT case_id, predicted, risk_percentile, probability
        FROM outcome_predictions JOIN survival_probabilities USING (experiment, fold, part, case_id)
        WHERE experiment = 'os' AND fold = 0 AND part = 'test' ORDER BY ALL"""
    predicted = study.sql(first_fold)
    tested = {row[0] for row in predicted}
    write_rows(
        study / "labels.csv",
        [row | {"days": 5000 - row["days"] % 977} if row["case_id"] in tested else row for row in finished.rows],
    )
    before = study.stored("cross_fit")
    study("run", "os")
    assert study.sql(first_fold) == predicted
    assert len(study.stored("cross_fit")) == len(before) + 2  # The other fold's, with the image and without.


def test_rossis_table_gives_lifelines_penalised_cox_model(tmp_path):
    study, rossi = StudyFolder(tmp_path), load_rossi()
    (study / "bags").mkdir()
    (study / "splits").mkdir()
    write_rows(
        study / "labels.csv",
        [{"case_id": at, "slide_id": at, **row} for at, row in enumerate(rossi.to_dict("records"))],
    )
    for at in range(len(rossi)):
        torch.save(torch.full((1, 2), 1000.0 + at), study / f"bags/{at}.pt")
    (study / "splits/splits_0.csv").write_text("train,val,test\n" + "".join(f"{at},,\n" for at in range(len(rossi))))
    more = f'covariates = {list(rossi.columns[2:])}\nsplits = {{ folder = "splits" }}'
    (study / "study.toml").write_text(
        COHORT
        + experiment("cox", 'task = "survival"\ntime = "week"\nevent = "arrest"\n', more, model="covariates_only")
    )
    study("run")
    effects = dict(study.sql("SELECT term, coefficient FROM covariate_effects"))
    spreads = rossi.iloc[:, 2:].std()  # lifelines penalises per patient and standard deviation. Ours is 0.5 for a flag.
    penalties = np.square(spreads.clip(lower=0.5) / spreads).to_numpy() / len(rossi)
    fitted = CoxPHFitter(penalizer=penalties).fit(rossi, "week", "arrest")
    assert effects == pytest.approx(fitted.params_.to_dict(), abs=1e-4)
    assert effects["fin"] == pytest.approx(-0.3794, abs=0.005)  # As published, with no penalty.
    c_index = study.value("SELECT value FROM metric_values WHERE metric = 'c_index'")
    assert c_index == pytest.approx(fitted.concordance_index_, abs=1e-4)


def test_a_fold_with_too_few_events_has_a_note(tmp_path):
    study = make_outcome_study(
        tmp_path, experiment("os", SURVIVAL, 'splits = { scheme = "kfold", folds = 3 }', model="mean_pool"), patients=24
    )
    write_rows(study / "labels.csv", [row | {"died": int(row["case_id"] in {"p1", "p2"})} for row in study.rows])
    study("run")
    rows = study.sql("SELECT value, note FROM metric_values WHERE metric = 'c_index' AND part = 'test'")
    assert [(value, note[:14]) for value, note in rows] == [(None, "Too few events")] * 3


def test_heatmaps_of_a_patients_risk_fall_on_each_slide(slide_study):
    rows = [
        {"case_id": f"p{max(1, at)}", "slide_id": f"{at:03}", "days": 10 * max(1, at), "died": 1} for at in range(12)
    ]
    write_rows(slide_study / "labels.csv", rows)
    slide_study.replace("training = { max_epochs = 2 }", SURVIVAL + "training = { max_epochs = 1, hidden_width = 16 }")
    slide_study("run")
    assert slide_study.sql("SELECT count(*), count(slide_id) FROM outcome_predictions WHERE fold = 0") == [(11, 0)]
    assert slide_study.value("SELECT count(*) FROM heatmaps") == 6
    for show, kind in (("auto", "attention"), ("probability", "prediction")):
        assert (
            f"shows {kind} for risk"
            in slide_study("heatmap", "001", "--experiment", "exp", "--show", show, "--overlap", 0).err
        )
