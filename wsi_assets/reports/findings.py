"""An experiment's results in sentences, and what should be read before them."""

from collections.abc import Iterator, Sequence

from wsi_assets.evaluation.proportions import RATES
from wsi_assets.plurals import agreeing, counted
from wsi_assets.reports.covariate_verdict import verdict
from wsi_assets.reports.experiment import Experiment, Place
from wsi_assets.reports.rows import Row
from wsi_assets.reports.wording import listed, metric_name, number, p_is, with_interval

_MOST_IN_A_SENTENCE = 8
_SEVERAL_CHOSEN = "SELECT 1 FROM selections WHERE experiment = $1 AND chosen HAVING count(DISTINCT member) > 1"
_AS_REVIEWED = """FROM reviewed_metrics WHERE value NOT NULL AND corrected + unfit > 0
    AND experiment = $1 AND cohort = $2 AND part = $3 AND level = $4 AND metric = $5"""
_COVERED = """SELECT avg((observed BETWEEN low AND high)::INTEGER) AS share FROM outcome_predictions
    WHERE experiment = $1 AND cohort = $2 AND part = $3 HAVING share NOT NULL"""


def findings(experiment: Experiment) -> list[str]:
    """Return a paragraph for the test sets, and one for each external cohort."""
    return [" ".join(_at(experiment, place)) for place in experiment.places]


def cautions(experiment: Experiment) -> Iterator[str]:
    if not experiment.by_fold:
        yield "It has no test results: it has not run since the study changed, or has no test set."
    if notes := [row["note"] for row in experiment.by_fold if row["value"] is None]:
        share = f"{len(notes)} of {counted(len(experiment.by_fold), 'test set')}"
        yield f"{share} {agreeing(len(notes), 'has', 'have')} no result. {' '.join(dict.fromkeys(notes))}"
    if experiment.row["selection"] == "best" and experiment.rows(_SEVERAL_CHOSEN):
        yield (
            "The folds chose different members, whose predictions may be on different scales. That can lower a pooled "
            "figure, so read the mean over folds beside it."
        )


def _at(experiment: Experiment, place: Place) -> Iterator[str]:
    metrics, unit = experiment.pooled(place), experiment.unit
    headline = metrics[experiment.metric]
    where = f"Among {counted(headline['patients'], 'patient')} in {place.in_words}"
    if headline["value"] is None:
        yield f"{where}, {_the(experiment.metric)} could not be measured. {headline['note']}"
        return
    yield f"{where}, {_the(experiment.metric)} by {unit} was {_estimate(headline)}."
    if headline["low"] is None and headline["note"]:
        yield headline["note"]
    for row in experiment.rows(_AS_REVIEWED, *place, unit, experiment.metric):
        yield (
            f"That is by the sheet. With {counted(row['corrected'], 'label')} corrected and "
            f"{counted(row['unfit'], unit)} ruled out in a review, which flatters, it was {_estimate(row)}."
        )
    if headline["fold_sd"] is not None:
        mean, sd = number(headline["fold_mean"]), number(headline["fold_sd"])
        yield f"Over {headline['folds']} folds its mean was {mean}, with a standard deviation of {sd}."
    if unit == "slide" and (by_patient := experiment.pooled(place, "patient")[experiment.metric])["value"] is not None:
        yield f"By patient it was {_estimate(by_patient)}."
    yield experiment.held_out(place)
    if marks := experiment.marks(place):
        yield f"These results carry {counted(len(marks), 'mark')}. {' '.join(mark.message for mark in marks)}"
    others = {name: row for name, row in metrics.items() if row is not headline and row["value"] is not None}
    if rates := {name: others.pop(name) for name in RATES if name in others}:
        rule = "At the operating point" if experiment.operating_points else "With the likelier class as the prediction"
        yield f"{rule}, and by {unit}, {_all(rates, experiment.classes)}."
    yield from _other_metrics(others, unit)
    for row in experiment.rows(_COVERED, *place):
        yield f"The folds' conformal intervals held the observed value in {row['share']:.0%} of their predictions."
    if test := experiment.pooled(place, "patient").get("log_rank_p"):
        yield f"The log-rank test of high against low risk gave {p_is(test['value'])}."
    yield from _comparisons(experiment, place)


def _other_metrics(metrics: dict[str, Row], unit: str) -> Iterator[str]:
    known = {name: row for name, row in metrics.items() if "log_rank" not in name}
    of_classes = {name.removeprefix("auc:"): known.pop(name) for name in list(known) if name.startswith("auc:")}
    if known:
        yield f"By {unit}, {_all(known)}."
    if len(of_classes) > _MOST_IN_A_SENTENCE:
        values = [row["value"] for row in of_classes.values()]
        yield f"Against the rest, the classes' AUCs ran from {number(min(values))} to {number(max(values))}."
    elif of_classes:
        aucs = listed(f"{_estimate(row)} for {name}" for name, row in of_classes.items())
        yield f"Against the rest, the AUC was {aucs}."


def _comparisons(experiment: Experiment, place: Place) -> Iterator[str]:
    rows = [row for row in experiment.comparisons if (row["cohort"], row["part"]) == place]
    yield from (verdict(row) for row in rows if row["baseline"] == f"{experiment.name}__covariates_only")
    if (made := max((row["comparisons"] or 0 for row in rows), default=0)) > 1:
        yield f"The study tested {made:,} pairs of experiments here, so the table of them adjusts its p-values."


def _all(metrics: dict[str, Row], classes: Sequence[str] = ()) -> str:
    return listed(f"{_the(name, classes)} was {_estimate(row)}" for name, row in metrics.items())


def _the(metric: str, classes: Sequence[str] = ()) -> str:
    name = metric_name(metric, classes)
    return name if name.partition(" ")[0].endswith("'s") or metric == "r2" else f"the {name}"


def _estimate(row: Row) -> str:
    return with_interval(row["value"], row["low"], row["high"])
