"""What is refused, warned of or understood before any training."""

import pytest

from wsi_assets.pipeline.plan.study import Plan
from wsi_assets_tests.support.outcomes import (
    COHORT,
    ORDINAL,
    REGRESSION,
    SURVIVAL,
    experiment,
    make_outcome_study,
    write_rows,
)


@pytest.fixture
def study(tmp_path):
    return make_outcome_study(tmp_path, experiment("exp", SURVIVAL), patients=40)


def labels(study):
    design = Plan.of(study.folder).design("exp")
    return [design.target.label(row) for row in design.rows]


@pytest.mark.parametrize(
    ("task", "slide", "cell", "words"),
    [
        (SURVIVAL, "s3a", {"days": -4}, "negative"),
        (SURVIVAL, "s3a", {"days": "about 9"}, "as a number"),
        (SURVIVAL, "s3a", {"died": 2}, "a third"),
        (SURVIVAL + "positive = 1\n", "s3a", {"died": "lost"}, "a third"),
        (SURVIVAL, "s5b", {"days": 90000}, "disagree"),
        (SURVIVAL + 'unit = "slide"\n', "s5b", {"days": 90000}, "disagree"),
        (SURVIVAL + 'covariates = "age"\n', "s3a", {"age": ">89"}, "categorical"),
        (SURVIVAL + 'covariates = "age"\n', "s5b", {"age": 3}, "disagree"),
        (REGRESSION, "s3a", {"level": "high"}, "as a number"),
        (REGRESSION + 'unit = "patient"\n', "s5b", {"level": 0}, "disagree"),
        ('target = "sex"\nunit = "patient"\n', "s5b", {"sex": "f"}, "disagree"),
    ],
)
def test_a_bad_cell_names_its_row(study, task, slide, cell, words):
    (study / "study.toml").write_text(COHORT + experiment("exp", task))
    write_rows(study / "labels.csv", [row | cell if row["slide_id"] == slide else row for row in study.rows])
    message = study("run", code=2).err
    assert words in message
    assert slide in message
    assert not study.stored()


@pytest.mark.parametrize(
    ("table", "words"),
    [
        (experiment("exp", SURVIVAL, model="mmil"), "cannot do survival"),
        (experiment("exp", SURVIVAL, training='recipe = "paper"'), "compares patients"),
        (experiment("exp", SURVIVAL, "knn = true"), "knn has no effect"),
        (experiment("exp", SURVIVAL, 'covariates = ["days"]'), "what is predicted"),
        (experiment("exp", SURVIVAL, model="covariates_only"), "needs covariates"),
        (experiment("exp", 'task = "survival"\ntime = "days"\n'), "needs two columns"),
        (experiment("exp", 'time = "days"\n'), "time has no effect"),
        (experiment("exp", REGRESSION, training="mean_mixing = 0.5"), "needs classes"),
        (experiment("exp", 'target = "sex"\n', training="batch_bags = 8"), "no effect without"),
        (experiment("exp", ORDINAL.replace("grade", "sex")), "order of f, m"),
        (
            experiment("exp", REGRESSION, '[inboxes.in]\nfolder = "in"\nexperiment = "exp"\nearly_stop = true'),
            "a number",
        ),
    ],
)
def test_a_pair_that_makes_no_sense_is_refused(study, table, words):
    (study / "study.toml").write_text(COHORT + table)
    assert words in study("run", code=2).err
    assert not study.stored()


@pytest.mark.parametrize(
    ("values", "positive"),
    [
        (("FALSE", "True"), ""),
        (("Alive", "Dead"), ""),
        (("0.0", "1.0"), ""),
        (("none", "relapse"), '"Relapse"'),
        (("1", "0"), "0"),
    ],
)
def test_events_however_they_are_written(study, values, positive):
    expected = labels(study)
    rows = [row | {"died": values[row["died"]], "days": f"{row['days']},0"} for row in study.rows]
    write_rows(study / "labels.csv", rows, delimiter=";")
    study.append(positive and f"positive = {positive}")
    assert labels(study) == expected


def test_a_value_of_zero_is_a_value(study):
    (study / "study.toml").write_text(COHORT + experiment("exp", REGRESSION.replace("level", "died")))
    assert len(Plan.of(study.folder).design("exp").parts[0]) == len(study.rows)


def test_slides_that_no_split_file_names_are_warned_of(study):
    (study / "splits").mkdir()
    (study / "splits/splits_0.csv").write_text("train\n" + "".join(f"{row['slide_id']}\n" for row in study.rows[:-2]))
    study.replace('scheme = "kfold", folds = 2', 'folder = "splits"')
    assert "2 labelled slides are in no split file" in study("status").err


def test_a_covariate_that_gives_the_target_away_is_refused_unless_allowed(study):
    extra = [row | {"death_day": row["days"] if row["died"] else "NA"} for row in study.rows]
    write_rows(study / "labels.csv", extra)
    study.append('covariates = ["age", "death_day"]\n')
    assert "'death_day' alone all but gives" in study("run", code=2).err
    study.append('not_shortcuts = ["death_day"]')
    warned = study("status").err
    assert ("'death_day' alone" in warned, "'age' alone" in warned) == (True, False)
    assert "giveaway_covariate" in Plan.of(study.folder).experiment("exp").marks


@pytest.mark.real_data
def test_a_gdc_export_needs_no_editing(study, data):
    lung = data / "tcga-lung"
    (study / "study.toml").write_text(
        f"""[cohorts.main]\nlabels = '{lung}/outcomes.csv'\nfeatures = '{lung}/pt_files'
        patients = '{data}/tables/TCGA-LUSC.clinical.tsv'
        [experiments.exp]\ncohort = "main"\ntask = "survival"\nevent = "vital_status"
        time = ["days_to_death", "days_to_last_follow_up"]"""
    )
    design = Plan.of(study.folder).design("exp")
    both = [(own, row) for row in design.rows if (own := design.target.label(row)) and row.get("os_days")]
    agreeing = [own == (float(row.get("os_days")), row.get("os_event") == "1") for own, row in both]
    assert len(agreeing) > 400
    assert sum(agreeing) > 0.95 * len(agreeing)  # The sheet's own outcomes were curated apart.
