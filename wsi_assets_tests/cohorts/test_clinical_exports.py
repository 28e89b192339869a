"""Tables as registries, trials and the GDC export them. Of the 24 made-up patients, every third is alive."""

from collections import Counter

import pytest

from wsi_assets.cohorts.follow_up import read_follow_up
from wsi_assets.cohorts.sheet import Correction, corrected
from wsi_assets.errors import StudyError, UnusableSlideError
from wsi_assets.objectives.covariate_head import Coding, CovariateHead
from wsi_assets.scoring.model_folder import scan_covariates
from wsi_assets_tests.support.designs import planned
from wsi_assets_tests.support.outcomes import write_rows

NONE, PATIENTS = "'--", range(24)
OUTCOMES = [(100 + 60 * at, at % 3 != 2) for at in PATIENTS]
DEATH, VISIT, STATUS = "demographic.days_to_death", "diagnoses.days_to_last_follow_up", "demographic.vital_status"
PRIMARY, DIAGNOSIS = "diagnoses.diagnosis_is_primary_disease", "diagnoses.primary_diagnosis"


def survival(time, event):
    return f'task = "survival"\ntime = {time!r}\nevent = "{event}"\n'


OF_GDC = survival([DEATH, VISIT], STATUS)


def gdc_row(at):
    days, is_dead = OUTCOMES[at]
    ids = {"cases.case_id": f"uuid-{at}", "cases.submitter_id": f"TCGA-ZZ-{at:04}"}
    outcome = (
        {STATUS: "Dead", DEATH: days, VISIT: days // 2} if is_dead else {STATUS: "Alive", DEATH: NONE, VISIT: days}
    )
    return ids | outcome | {PRIMARY: "true", DIAGNOSIS: "AB"[at % 2]}


def joined(folder, rows, experiment, cohort=""):
    write_rows(folder / "clinical.tsv", rows, delimiter="\t")
    cohort = f'patients = "clinical.tsv"\n{cohort}'
    return planned(folder, {"case_id": "TCGA-ZZ-{:04}".format}, experiment, cohort=cohort, patients=24)


def labels(plan):
    design = plan.design("exp")
    return [design.target.label(design.cohort.sheet.by_slide[f"s{at}"]) for at in PATIENTS]


def trial(reasons=1):
    return {"AVAL": lambda at: OUTCOMES[at][0], "CNSR": lambda at: 0 if OUTCOMES[at][1] else 1 + at % reasons}


@pytest.mark.parametrize(("reasons", "more"), [(1, ""), (4, ""), (4, "positive = 0")])
def test_in_cnsr_zero_is_the_event_and_any_other_number_is_censored(tmp_path, reasons, more):
    assert labels(planned(tmp_path, trial(reasons), survival("AVAL", "CNSR") + more, patients=24)) == OUTCOMES


def test_a_cnsr_that_the_sheet_contradicts_is_refused(tmp_path):
    reverse = {"EVNTDESC": lambda at: "Alive" if OUTCOMES[at][1] else "Death"}
    with pytest.raises(StudyError, match="'cnsr' may be read either way round"):
        planned(tmp_path, trial() | reverse, survival("AVAL", "CNSR"), patients=24)


def test_a_trials_table_with_a_row_for_each_endpoint_needs_one_to_be_chosen(tmp_path):
    rows = [
        {"USUBJID": f"TCGA-ZZ-{at:04}", "PARAMCD": code, "AVAL": days // share, "CNSR": int(not is_dead)}
        for at, (days, is_dead) in enumerate(OUTCOMES)
        for code, share in (("PFS", 2), ("OS", 1))
    ]
    with pytest.raises(StudyError, match=r"more than one 'aval'.*patient_rows"):
        joined(tmp_path, rows, survival("AVAL", "CNSR"))
    assert labels(joined(tmp_path, rows, survival("AVAL", "CNSR"), 'patient_rows = { PARAMCD = "OS" }')) == OUTCOMES
    with pytest.raises(StudyError, match="Choose from: OS, PFS"):
        joined(tmp_path, rows, survival("AVAL", "CNSR"), 'patient_rows = { PARAMCD = "DFS" }')


@pytest.mark.parametrize(
    "time", [[DEATH, VISIT], [VISIT, DEATH], ["tage_bis_tod", "tage_bis_nachsorge"], ["os_time", "last_contact"]]
)
def test_a_death_is_never_dated_by_a_visit(tmp_path, time):
    names = dict(zip([DEATH, VISIT], time, strict=True)) if DEATH not in time else {}
    rows = [gdc_row(at) | ({DEATH: NONE} if at in {18, 19, 21} else {}) for at in PATIENTS]
    plan = joined(tmp_path, [{names.get(key, key): row[key] for key in row} for row in rows], survival(time, STATUS))
    assert labels(plan) == [None if at in {18, 19, 21} else OUTCOMES[at] for at in PATIENTS]
    assert "TCGA-ZZ-0018, TCGA-ZZ-0019, TCGA-ZZ-0021" in dict(plan.experiment("exp").doubts)["uneven_follow_up"]
    assert "uneven_follow_up" in plan.experiment("exp").marks


def test_a_zero_that_fills_a_gap_is_no_time(tmp_path):
    rows = [gdc_row(at) | {"died": int(OUTCOMES[at][1])} for at in PATIENTS]
    rows = [row | ({DEATH: 0} if row[DEATH] in {NONE, 100} else {}) for row in rows]
    assert labels(joined(tmp_path, rows, survival([DEATH, VISIT], "died"))) == [None, *OUTCOMES[1:]]


def test_a_recurrence_is_not_dated_by_a_death_but_censored_by_one(tmp_path):
    more = [{"recurred": int(at < 12), "days_to_recurrence": 50 if 0 < at < 12 else NONE} for at in PATIENTS]
    question = survival(["days_to_recurrence", DEATH, VISIT], "recurred")
    found = labels(joined(tmp_path, [gdc_row(at) | more[at] for at in PATIENTS], question))
    assert found == [None, *[(50, True)] * 11, *((days, False) for days, _ in OUTCOMES[12:])]


def test_a_living_patient_with_a_day_of_death_is_left_out_until_a_review_settles_it(tmp_path):
    plan = joined(tmp_path, [gdc_row(at) | ({DEATH: 7} if at == 2 else {}) for at in PATIENTS], OF_GDC)
    assert (labels(plan)[2], "TCGA-ZZ-0002" in dict(plan.experiment("exp").doubts)["left_out"]) == (None, True)
    reviews = [
        Correction(slide_id=f"s{at}", case_id=f"TCGA-ZZ-{at:04}", of_patient=True, values=values, replaces={})
        for at, values in ((2, {DEATH: "9", STATUS: "Alive"}), (5, {VISIT: "500", STATUS: "Dead"}))
    ]
    sheet = corrected(plan.cohort("main").sheet, reviews)
    label = read_follow_up([sheet.rows], [DEATH, VISIT], STATUS, None).label
    assert [label(sheet.by_slide[slide]) for slide in ("s2", "s5")] == [(9, False), (500, True)]


@pytest.mark.parametrize(
    ("change", "question", "words"),
    [
        (lambda row: {VISIT: NONE}, OF_GDC, r"8 living.*every one was lost.*follow_up\.tsv"),
        (lambda row: {VISIT: NONE} if row[VISIT] > 1000 else {}, OF_GDC, "8 living.*3 were lost"),
        (lambda row: {}, survival(DEATH, STATUS), "8 living.*every one was lost"),
        (lambda row: {DEATH: NONE}, OF_GDC, "No row has a value|16 patients who had the event, every one"),
        (lambda row: {STATUS: row[STATUS].replace("Alive", "")}, OF_GDC, "8 others have no.*every one was lost"),
        (lambda row: {}, survival(VISIT, STATUS), "is the last visit"),
        (lambda row: {"months_seen": 3}, survival([DEATH, "months_seen"], STATUS), "different units"),
        (
            lambda row: {"t": 3, "t_unit": ("days", "months")[row[DEATH] == 100]},
            survival("t", STATUS),
            "different units",
        ),
    ],
)
def test_a_table_that_loses_or_misdates_one_outcome_is_refused(tmp_path, change, question, words):
    with pytest.raises(StudyError, match=words):
        joined(tmp_path, [row | change(row) for row in map(gdc_row, PATIENTS)], question)


def test_the_dead_alone_can_be_asked_for(tmp_path):
    rows = [gdc_row(at) | {VISIT: NONE} for at in PATIENTS]
    assert len(joined(tmp_path, rows, f"{OF_GDC}where = '''\"{STATUS}\" = 'Dead' '''").design("exp").patients) == 16


@pytest.mark.parametrize("column", [VISIT, "follow_ups.days_to_follow_up"])
def test_the_living_take_their_latest_visit_from_the_gdcs_other_file(tmp_path, column):
    def run(later_by):
        days = ((at, day) for at in PATIENTS for day in (90, OUTCOMES[at][0] + later_by, NONE))
        visits = [{"cases.submitter_id": f"TCGA-ZZ-{at:04}", "follow_ups.days_to_follow_up": day} for at, day in days]
        write_rows(tmp_path / "follow_up.tsv", visits, delimiter="\t")
        rows = [gdc_row(at) | {VISIT: NONE if at > 2 else 30} for at in PATIENTS]
        return joined(tmp_path, rows, survival([DEATH, column], STATUS))

    first, later = run(0), run(5)
    assert labels(first) == OUTCOMES
    assert labels(later) == [(days + 5 * (not is_dead), is_dead) for days, is_dead in OUTCOMES]
    keys = [{task.stage.name: task.artifact.key for task in plan.tasks} for plan in (first, later)]
    assert keys[0]["experiment_inputs"] != keys[1]["experiment_inputs"]


@pytest.mark.parametrize("second", [NONE, "[Not Available]", "", "NA", "940.0", "200"])
def test_a_second_row_with_no_day_or_an_earlier_one_changes_nothing(tmp_path, second):
    rows = [gdc_row(14) | {VISIT: second, STATUS: "ALIVE"}, *map(gdc_row, PATIENTS)]
    assert labels(joined(tmp_path, rows, OF_GDC)) == OUTCOMES


@pytest.mark.parametrize(
    ("column", "primary", "other"),
    [
        (PRIMARY, "true", "false"),
        (PRIMARY, "TRUE", NONE),
        ("diagnosis_is_primary_disease", NONE, "False"),
        ("diagnoses.classification_of_tumor", "primary", "Prior primary"),
    ],
)
def test_only_the_primary_disease_gives_a_diagnosis(tmp_path, column, primary, other):
    rows = [gdc_row(at) | {PRIMARY: NONE, column: primary, "diagnoses.stage": NONE} for at in PATIENTS]
    seconds = [rows[at] | {column: other, DIAGNOSIS: "C", "diagnoses.stage": "IV"} for at in (3, 14)]
    plan = joined(tmp_path, [seconds[0], *rows, seconds[1]], f'target = "{DIAGNOSIS}"')
    assert Counter(labels(plan)) == {"A": 12, "B": 12}
    assert {row.get("diagnoses.stage") for row in plan.cohort("main").sheet.rows} == {NONE}


def test_a_patient_with_only_another_disease_has_no_diagnosis_and_two_primaries_are_refused(tmp_path):
    rows = [gdc_row(0) | {PRIMARY: "false"}, *map(gdc_row, PATIENTS[1:])]
    assert labels(joined(tmp_path, rows, f'target = "{DIAGNOSIS}"'))[:3] == [None, "B", "A"]
    with pytest.raises(StudyError, match="more than one"):
        joined(tmp_path, [*rows, gdc_row(1) | {DIAGNOSIS: "C"}], f'target = "{DIAGNOSIS}"')


def covariate(folder, text_of, more=""):
    design = planned(folder, {"x": lambda at: text_of(at // 2 % 20 + 41)}, f'covariates = "x"\n{more}').design("exp")
    return {design.covariates.of(row)[0] for row in design.rows}


@pytest.mark.parametrize("form", ["{}%", "{} y", "{} years", "{},0 mm", "0{}Y", "{}歳"])
def test_a_covariate_with_a_unit_is_a_number(tmp_path, form):
    assert covariate(tmp_path, form.format) == set(range(41, 61))


@pytest.mark.parametrize(
    "values", [("1a", "1b", "2a"), ("1+", "2+", "3+"), ("1 low", "2 mid", "3 high"), ("<1%", "1-49%", ">=50%")]
)
def test_codes_that_begin_with_a_number_stay_categories(tmp_path, values):
    assert covariate(tmp_path, lambda number: values[number % 3]) == set(values)


@pytest.mark.parametrize(
    "text_of",
    [
        "${}".format,
        "{} y 3 m".format,
        "19{}-01-31".format,
        "1 0{}".format,
        lambda at: f"{at} {'mm' if at % 3 else 'cm'}",
    ],
)
def test_numbers_that_cannot_be_read_never_become_categories_unasked(tmp_path, text_of):
    with pytest.raises(StudyError, match="categorical = "):
        covariate(tmp_path, text_of)
    assert len(covariate(tmp_path, text_of, 'categorical = "x"')) == 20


def test_a_scans_covariate_must_have_its_models_unit(tmp_path):
    plan = planned(tmp_path, {"x": lambda at: f"{at // 2} Years"}, 'covariates = "x"')
    (deployed,) = (task.stage for task in plan.tasks if (task.stage.name, task.subject) == ("deployed_model", "exp"))
    heads, units = [CovariateHead([Coding.fit("x", [40.0, 70.0])])], dict(deployed.units)
    assert scan_covariates(heads, {"x": "61 y"}, units) == ((61,), {})
    for text, own in (("61 months", units), ("61", units), ("61 y", {})):
        with pytest.raises(UnusableSlideError, match="the model learnt it"):
            scan_covariates(heads, {"x": text}, own)


def test_an_external_cohort_must_have_the_same_unit(tmp_path):
    write_rows(tmp_path / "other.csv", [{"case_id": "q", "slide_id": "t", "label": "A", "x": "5 cm"}])
    external = 'external = ["other"]\n[cohorts.other]\nlabels = "other.csv"\nfeatures = "bags"\n'
    with pytest.raises(StudyError, match="differ in their units"):
        covariate(tmp_path, "{} mm".format, external)


@pytest.mark.parametrize(
    "values",
    [
        ("0:LIVING", "1:DECEASED"),
        ("0:DiseaseFree", "1:Recurred/Progressed"),
        ("0:CENSORED", "1:PROGRESSION"),
        ("0:ALIVE OR DEAD TUMOR FREE", "1:DEAD WITH TUMOR"),
    ],
)
def test_cbioportals_table_needs_no_editing(tmp_path, values):
    rows = [
        {"PATIENT_ID": f"TCGA-ZZ-{at:04}", "X_MONTHS": time, "X_STATUS": values[event]}
        for at, (time, event) in enumerate(OUTCOMES)
    ]
    assert labels(joined(tmp_path, rows, survival("X_MONTHS", "X_STATUS"))) == OUTCOMES


def test_a_code_that_its_words_contradict_is_not_followed(tmp_path):
    columns = trial() | {"state": lambda at: "0:Relapsed" if OUTCOMES[at][1] else "1:Disease free"}
    with pytest.raises(StudyError, match="Name the one that is the event"):
        planned(tmp_path, columns, survival("AVAL", "state"), patients=24)


@pytest.mark.parametrize("code", ["9999", "8888", "-99"])
def test_a_registrys_code_for_unknown_is_no_number(tmp_path, code):
    columns = trial() | {"AVAL": lambda at: {0: code, 1: 999}.get(at, OUTCOMES[at][0])}
    with pytest.raises(StudyError, match=rf"the row s0 \('{code}'\) may stand for unknown"):
        planned(tmp_path, columns, survival("AVAL", "CNSR"), patients=24)
    plan = planned(tmp_path, columns, survival("AVAL", "CNSR"), cohort=f'missing = ["{code}"]', patients=24)
    assert labels(plan) == [None, (999, True), *OUTCOMES[2:]]
