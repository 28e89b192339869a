"""How well an experiment predicts one set of held-out patients, in sentences, a table and charts."""

import re
from collections.abc import Iterator, Sequence
from statistics import fmean

from wsi_assets.errors import counted
from wsi_assets.evaluation.judging import RATES
from wsi_assets.reports import figures
from wsi_assets.reports.charts import MOST_IN_LEGEND, Exhibit, Findings, estimates
from wsi_assets.reports.experiment import TestSet, against_covariates
from wsi_assets.reports.wording import Row, capitalised, estimate_cells, interval_of, listed, metric_name, number

_OF_SURVIVAL = re.compile(r"log_rank|hazard_ratio|median_follow_up|\w+_at_\d")
"""The metrics that have sentences and tables of their own."""
_REVIEWED = "AND level = $unit AND metric = $metric AND value NOT NULL AND corrected + unfit > 0"
_POOLED = """AND level = $unit AND kind = 'pooled' AND (label NOT NULL OR observed NOT NULL)
    ORDER BY observed, value, probabilities, label"""
"""Their order says nothing of their ids."""


def performance(test_set: TestSet) -> Findings:
    experiment, headline = test_set.experiment, test_set.headline
    yield test_set.labelled(_table(test_set))
    yield from map(test_set.labelled, _charts(test_set))
    measure = f"Among {counted(headline['patients'], 'patient')} in {test_set.in_words}, {_the(experiment.metric)}"
    if headline["value"] is None:
        yield f"{measure} could not be measured. {headline['note']}"
        return
    yield f"{measure} by {experiment.unit} was {interval_of(headline)}."
    yield from _about_the_headline(test_set)
    yield from _other_metrics(test_set)
    yield from map(against_covariates, test_set.gains)


def _about_the_headline(test_set: TestSet) -> Iterator[str]:
    experiment, headline, unit = test_set.experiment, test_set.headline, test_set.experiment.unit
    if headline["low"] is None:
        yield headline["note"]
    for row in test_set.rows_of("reviewed_metrics", _REVIEWED):
        yield (
            f"That is by the sheet. With {counted(row['corrected'], 'label')} corrected and "
            f"{counted(row['unfit'], unit)} ruled out in a review, which flatters, it was {interval_of(row)}."
        )
    if headline["fold_sd"] is not None:
        mean, sd = number(headline["fold_mean"]), number(headline["fold_sd"])
        yield f"Over {headline['folds']} folds its mean was {mean}, with a standard deviation of {sd}."
    by_patient = test_set.pooled("patient")
    if unit == "slide" and by_patient[experiment.metric]["value"] is not None:
        yield f"By patient it was {interval_of(by_patient[experiment.metric])}."
    if alone := listed(
        f"the {suffix.removesuffix('_only')} alone gave {interval_of(own.headline)}"
        for suffix, own in test_set.baselines.items()
        if own.headline["value"] is not None
    ):
        yield f"That is for the image with {listed(experiment.row['covariates'])}. By {unit}, {alone}."
    yield test_set.held_out
    if marks := test_set.marks:
        yield f"These results carry {counted(len(marks), 'mark')}. {' '.join(mark.message for mark in marks)}"


def _other_metrics(test_set: TestSet) -> Iterator[str]:
    experiment, unit = test_set.experiment, test_set.experiment.unit
    others = {
        name: row
        for name, row in test_set.pooled().items()
        if name != experiment.metric and row["value"] is not None
        if not (name.startswith("auc:") or _OF_SURVIVAL.match(name))
    }
    rule = "At the operating point" if experiment.has_operating_point else "With the likelier class as the prediction"
    if rates := {name: others.pop(name) for name in RATES if name in others}:
        yield f"{rule}, and by {unit}, {_all(rates, experiment.classes)}."
    calibrated = {name: others.pop(name) for name in list(others) if name.startswith(("brier", "calibration_"))}
    if others:
        yield f"By {unit}, {_all(others)}."
    if calibrated:
        baseline = calibrated.pop("brier_of_prevalence")["value"]
        yield f"For the calibrated probabilities, {_all(calibrated)}."
        yield f"The prevalence alone had a Brier score of {number(baseline)}."
    if experiment.quantity == "value":
        bounded = test_set.rows_of("outcome_predictions", "AND observed NOT NULL AND low NOT NULL")
        if held := [row["low"] <= row["observed"] <= row["high"] for row in bounded]:
            yield f"The folds' conformal intervals held the observed value in {fmean(held):.0%} of their predictions."


def _all(metrics: dict[str, Row], classes: Sequence[str] = ()) -> str:
    return listed((f"{_the(name, classes)} was {interval_of(row)}" for name, row in metrics.items()), most=20)


def _the(metric: str, classes: Sequence[str] = ()) -> str:
    name = metric_name(metric, classes)
    return name if name.partition(" ")[0].endswith("'s") or metric == "r2" else f"the {name}"


def _table(test_set: TestSet) -> Exhibit:
    rows = [
        {"measure": capitalised(metric_name(metric, test_set.experiment.classes)), "by": level}
        | estimate_cells(row)
        | {"mean of folds": row["fold_mean"], "SD of folds": row["fold_sd"], "note": row["note"]}
        for level in dict.fromkeys((test_set.experiment.unit, "patient"))
        for metric, row in test_set.pooled(level).items()
        if not _OF_SURVIVAL.match(metric)
    ]
    caption = f"All folds' predictions for {test_set.in_words}, pooled, with 95% intervals."
    if excluded := test_set.headline["excluded"]:
        caption += f" Unusable slides, which are left out: {excluded:,}."
    return Exhibit("performance", "Performance", caption, rows)


def _charts(test_set: TestSet) -> Iterator[Exhibit]:
    experiment, classes, metrics = test_set.experiment, test_set.experiment.classes, test_set.pooled()
    if experiment.quantity == "risk" or not (pooled := test_set.rows_of("all_predictions", _POOLED)):
        return
    whose = f"{counted(len(pooled), experiment.unit)} in {test_set.in_words}, each counted once"
    if not classes:
        yield figures.against_observed(pooled, experiment.row["target"], f"{whose}.")
        return
    names = {classes[1]: "auc"} if len(classes) == 2 else {name: f"auc:{name}" for name in classes}
    aucs = {name: metrics[auc] for name, auc in names.items() if metrics.get(auc, {}).get("value") is not None}
    if len(classes) > MOST_IN_LEGEND:  # Their curves could not be told apart.
        caption = f"Each class against the rest, with 95% intervals, among {whose}."
        yield estimates("auc_by_class", "AUC by class", caption, aucs.items(), "auc")
    else:
        legend = {name: f"{name}: AUC {interval_of(auc)}" for name, auc in aucs.items()}
        yield figures.roc(pooled, classes, whose, experiment.colour_order, legend)
    rule = "class at the operating point" if experiment.has_operating_point else "likeliest class"
    yield figures.confusion(pooled, classes, f"The {rule} against the label, for {whose}.")
    yield from figures.calibration(pooled, classes, whose)
