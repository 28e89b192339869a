"""An experiment's results in sentences, for its page and its paper."""

from collections.abc import Iterator, Sequence

from wsi_assets.errors import counted
from wsi_assets.evaluation.judging import RATES
from wsi_assets.reports.confounders import confounder_sentences
from wsi_assets.reports.experiment import (
    AGAINST_COVARIATES,
    OF_SURVIVAL,
    OF_TEST_SET,
    Experiment,
    TestSet,
    against_covariates,
)
from wsi_assets.reports.ratios import ratio_sentences
from wsi_assets.reports.sites import site_sentences
from wsi_assets.reports.survival import survival_sentences
from wsi_assets.reports.wording import Row, interval_of, listed, metric_name, number

_AS_REVIEWED = f"""FROM reviewed_metrics
    WHERE {OF_TEST_SET} AND level = $unit AND metric = $metric AND value NOT NULL AND corrected + unfit > 0"""
_COVERED = f"""SELECT avg((observed BETWEEN low AND high)::INTEGER) AS share FROM outcome_predictions
    WHERE {OF_TEST_SET} HAVING share NOT NULL"""


def result_paragraphs(experiment: Experiment) -> list[str]:
    writers = (_results, survival_sentences, ratio_sentences, confounder_sentences, site_sentences)
    return list(filter(None, (" ".join(write(test_set)) for test_set in experiment.test_sets for write in writers)))


def _results(test_set: TestSet) -> Iterator[str]:
    experiment, headline, unit = test_set.experiment, test_set.headline, test_set.experiment.unit
    where = f"Among {counted(headline['patients'], 'patient')} in {test_set.in_words}"
    if headline["value"] is None:
        yield f"{where}, {_the(experiment.metric)} could not be measured. {headline['note']}"
        return
    yield f"{where}, {_the(experiment.metric)} by {unit} was {interval_of(headline)}."
    if headline["low"] is None and headline["note"]:
        yield headline["note"]
    for row in test_set.rows(_AS_REVIEWED):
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
    alone = {"image": test_set.of_baseline("image_only"), "covariates": test_set.of_baseline("covariates_only")}
    if parts := {name: own.headline for name, own in alone.items() if own and own.headline["value"] is not None}:
        each = listed(f"the {name} alone gave {interval_of(row)}" for name, row in parts.items())
        yield f"That is for the image with {listed(experiment.row['covariates'])}. By {unit}, {each}."
    yield test_set.held_out
    if marks := test_set.marks:
        yield f"These results carry {counted(len(marks), 'mark')}. {' '.join(mark.message for mark in marks)}"
    others = {
        name: row
        for name, row in test_set.pooled().items()
        if row is not headline and row["value"] is not None and not (name.startswith("auc:") or OF_SURVIVAL.match(name))
    }
    if rates := {name: others.pop(name) for name in RATES if name in others}:
        rule = (
            "At the operating point" if experiment.has_operating_point else "With the likelier class as the prediction"
        )
        yield f"{rule}, and by {unit}, {_all(rates, experiment.classes)}."
    calibrated = {name: others.pop(name) for name in list(others) if name.startswith(("brier", "calibration_"))}
    if others:
        yield f"By {unit}, {_all(others)}."
    if calibrated:
        baseline = calibrated.pop("brier_of_prevalence")["value"]
        yield f"For the calibrated probabilities, {_all(calibrated)}."
        yield f"The prevalence alone had a Brier score of {number(baseline)}."
    for row in test_set.rows(_COVERED):
        yield f"The folds' conformal intervals held the observed value in {row['share']:.0%} of their predictions."
    yield from map(against_covariates, test_set.rows(f"FROM ({AGAINST_COVARIATES}) WHERE {OF_TEST_SET}"))


def _all(metrics: dict[str, Row], classes: Sequence[str] = ()) -> str:
    return listed((f"{_the(name, classes)} was {interval_of(row)}" for name, row in metrics.items()), most=20)


def _the(metric: str, classes: Sequence[str] = ()) -> str:
    name = metric_name(metric, classes)
    return name if name.partition(" ")[0].endswith("'s") or metric == "r2" else f"the {name}"
