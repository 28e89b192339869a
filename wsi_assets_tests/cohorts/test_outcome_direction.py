"""Outcomes are read the right way round."""

from contextlib import nullcontext

import pytest

from wsi_assets.cohorts.targets import positive_of
from wsi_assets.errors import StudyError
from wsi_assets_tests.support.designs import planned

THRESHOLD = "operating_point = { sensitivity = 0.9 }\n"


def labelled(*labels):
    return {"label": lambda at: labels[at % len(labels)]}


@pytest.mark.parametrize(
    "pair",
    [
        *("mutant/wildtype", "MUT/WT", "TP53 mutated/wild-type", "IDHmut/IDHwt", "IDH-mutant/IDH-wildtype"),
        *("tumor/normal", "Cancer/Normal", "carcinoma/normal", "metastasis/no metastasis", "malignant/benign"),
        *("MSI/MSS", "MSI-H/MSS", "dMMR/pMMR", "ER+/ER-", "+/-", "yes/no", "1/0", "high/low", "present/absent"),
        *("methylated/unmethylated", "responder/non-responder", "triple negative/non-triple negative", "mutant/other"),
    ],
)
def test_the_finding_is_positive(pair):
    positive, negative = pair.split("/")
    assert positive_of(positive, negative) == positive_of(negative, positive) == positive


@pytest.mark.parametrize(
    "pair", ["LUAD/LUSC", "1/2", "M/N", "triple negative/luminal", "lung cancer/lymphoma", "G1/G2"]
)
def test_of_two_subtypes_neither_is(pair):
    assert positive_of(*pair.split("/")) is None


def test_the_positive_class_comes_second_unless_the_study_says_otherwise(tmp_path):
    def classes(more):
        return planned(tmp_path, labelled("mutant", "wildtype"), more).design("exp").target.classes

    assert classes(THRESHOLD) == classes('classes = ["mutant", "wildtype"]') == ("wildtype", "mutant")
    assert classes('positive = "wildtype"') == ("mutant", "wildtype")
    assert classes('task = "ordinal"\nclasses = ["mutant", "wildtype"]') == ("mutant", "wildtype")


def test_only_a_threshold_needs_to_be_told(tmp_path):
    subtypes = labelled("LUAD", "LUSC")
    assert planned(tmp_path, subtypes).experiment("exp").doubts == ()
    with pytest.raises(StudyError, match="positive = "):
        planned(tmp_path, subtypes, THRESHOLD)
    assert planned(tmp_path, subtypes, f'{THRESHOLD}positive = "LUAD"').design("exp").target.classes[1] == "LUAD"


@pytest.mark.parametrize("mark", ["NA", "n/a", "NaN", "#N/A", "'--", "[Not Available]", "unknown", "not tested"])
def test_a_mark_for_nothing_is_no_class(tmp_path, mark):
    plan = planned(tmp_path, labelled("A", "B", mark))
    assert plan.design("exp").target.classes == ("A", "B")
    assert dict(plan.experiment("exp").doubts)["left_out"].startswith("40 slides")


@pytest.mark.parametrize("labels", [("focal", "wide", "none"), ("A", "B", "-"), ("1", "01", "2")])
def test_a_label_that_may_be_a_class_must_be_listed(tmp_path, labels):
    with pytest.raises(StudyError, match="`classes`"):
        planned(tmp_path, labelled(*labels))
    assert planned(tmp_path, labelled(*labels), f"classes = {list(labels)}").design("exp").target.classes == labels


def events(folder, column, more="", *, values=(0, 1), **others):
    """Every third row holds the second value."""
    columns = {"days": lambda at: at + 1, column: lambda at: values[at % 3 == 0], **others}
    design = planned(folder, columns, f'task = "survival"\ntime = "days"\nevent = "{column}"\n{more}').design("exp")
    return sum(design.target.label(row).event for row in design.rows)


@pytest.mark.parametrize(
    "column",
    ["censorship", "OS_CNSR", "cens", "os_censored", "is_alive", "vital_status", "event_free", "no_event", "outcome"],
)
def test_an_event_column_of_unclear_direction_is_refused(tmp_path, column):
    with pytest.raises(StudyError, match='positive = "0"'):
        events(tmp_path, column)
    assert (events(tmp_path, column, "positive = 0"), events(tmp_path, column, "positive = 1")) == (80, 40)
    assert events(tmp_path, column, values=("Alive", "Dead")) == 40


@pytest.mark.parametrize("column", ["os_event", "OS", "Death", "status", "recurrence", "PFI", "stroke"])
def test_one_that_names_the_event_is_read_unless_the_sheet_contradicts_it(tmp_path, column):
    assert events(tmp_path, column) == 40
    with pytest.raises(StudyError, match="'vital' says the opposite"):
        events(tmp_path, column, vital=lambda at: "Dead" if at % 3 else "Alive")


@pytest.mark.parametrize(
    ("column", "is_read"),
    [("os_event", True), ("stroke", True), ("death_5yr", True), ("PFS", False), ("disease_control", False)],
)
def test_a_yes_is_the_event_only_under_the_events_name(tmp_path, column, is_read):
    with nullcontext() if is_read else pytest.raises(StudyError, match='positive = "no"'):
        assert events(tmp_path, column, values=("no", "yes")) == 40


def test_survival_to_a_horizon_may_be_either_way_round(tmp_path):
    with pytest.raises(StudyError, match="who has survived"):
        events(tmp_path, "os_5yr")


@pytest.mark.parametrize(
    ("other", "of_the_dead", "of_the_living"), [("censorship", 0, 1), ("died", "yes", "no"), ("days_to_death", 368, "")]
)
def test_any_column_that_says_who_died_must_agree(tmp_path, other, of_the_dead, of_the_living):
    assert events(tmp_path, "status", **{other: lambda at: of_the_living if at % 3 else of_the_dead}) == 40
    with pytest.raises(StudyError, match=f"'{other}' says the opposite"):
        events(tmp_path, "status", **{other: lambda at: of_the_dead if at % 3 else of_the_living})


def test_being_alive_is_no_event(tmp_path):
    with pytest.raises(StudyError, match="its absence"):
        events(tmp_path, "status", 'positive = "Alive"', values=("Alive", "Dead"))


@pytest.mark.parametrize("patients", [20, 120])
@pytest.mark.parametrize(
    "covariate", [lambda at: at % 2 + at / 1000, lambda at: "xy"[at % 2], lambda at: at % 2 * at or ""]
)
def test_a_covariate_that_restates_the_label_is_refused(tmp_path, covariate, patients):
    with pytest.raises(StudyError, match=r"gives the target away.*not_shortcuts"):
        planned(tmp_path, {"score": covariate}, 'covariates = "score"', patients=patients)
    unrelated = planned(tmp_path, {"score": lambda at: at}, 'covariates = "score"', patients=patients)
    assert "giveaway_covariate" not in unrelated.experiment("exp").marks


@pytest.mark.parametrize(
    ("second", "question"),
    [
        (lambda at: 40 + at * 37 % 50 + (at + 1) / 20, 'task = "survival"\ntime = "days"\nevent = "died"'),
        (lambda at: round((40 + at * 37 % 50) * (1 + at % 2 / 10), 1), ""),
    ],
    ids=["difference", "ratio"],
)
def test_two_covariates_that_give_the_target_away_together_are_refused(tmp_path, second, question):
    columns = {"first": lambda at: 40 + at * 37 % 50, "days": lambda at: at + 1, "died": lambda at: at // 2 % 2}
    both = f'{question}\ncovariates = ["first", "second"]\n'
    with pytest.raises(StudyError, match="Together, 'first' and 'second'"):
        planned(tmp_path, columns | {"second": second}, both)
    accepted = planned(tmp_path, columns | {"second": second}, both + 'not_shortcuts = "second"')
    unrelated = planned(tmp_path, columns | {"second": lambda at: at * 29 % 41}, both)
    assert ["giveaway_covariate" in plan.experiment("exp").marks for plan in (accepted, unrelated)] == [True, False]
