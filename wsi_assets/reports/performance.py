"""How well an experiment predicts one set of held-out patients: in all, and by fold, subgroup, site or confounder."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean

from wsi_assets.errors import counted
from wsi_assets.evaluation.judging import FEWEST_PATIENTS, RATES, TOO_RARE
from wsi_assets.evaluation.site_signal import FOLDS
from wsi_assets.grouping import grouped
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
_MOST_SITES_IN_A_CHART = 30
_BY_SITE = "AND kind = 'site' AND class IS NULL AND patients > 0 ORDER BY patients DESC, subgroup_value"
_SIGNAL = "FROM site_signal JOIN experiment_cohorts USING (cohort, features) WHERE experiment = ? AND cohort = ?"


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


def folds_and_subgroups(test_set: TestSet) -> Findings:
    where = f"in {test_set.in_words}"
    if len(test_set.folds) > 1:
        named = [(f"Fold {row['fold']}", row) for row in test_set.folds]
        yield _chart(test_set, "fold", [*named, ("Pooled", test_set.headline)], where)
    if groups := [row for row in test_set.subgroups if row["value"] is not None]:
        named = [(f"{row['subgroup']}: {row['subgroup_value']}{' *' if row['note'] else ''}", row) for row in groups]
        star = " A star marks a group whose note in the table urges caution." * any(row["note"] for row in groups)
        lack = " Groups without a result are left out." * (len(groups) < len(test_set.subgroups))
        yield _chart(test_set, "subgroup", [("Everyone", test_set.headline), *named], where, more=star + lack)


def confounders(test_set: TestSet) -> Findings:
    experiment, metric = test_set.experiment, metric_name(test_set.experiment.metric)
    order = 'ORDER BY alone DESC NULLS LAST, "column", within NULLS FIRST'
    found = experiment.rows_of("confounder_metrics", order) if test_set.part == "test" else []
    # A paper names no value of a column that the study does not name, since it could be a doctor or a date.
    named = ((row, row["within"] and experiment.printable(row["column"], row["within"])) for row in found)
    rows: list[Row] = [row | {"within": name} for row, name in named if name or row["within"] is None]
    for row in (row for row in rows if row["within"] is None and row["value"] is not None):
        alone = "" if row["alone"] is None else f": its {metric} alone was {number(row['alone'])}"
        yield f"The column {row['column']} predicted the outcome too{alone}."
        yield f"Between patients with the same {row['column']}, the model's {metric} was {interval_of(row)}."
        values = (own for own in rows if own["column"] == row["column"] and own["within"] and own["low"] is not None)
        if each := listed(f"{interval_of(own)} for {own['within']}" for own in values):
            yield f"It was {each}."
    table = [
        {"column": row["column"], "within": row["within"] or "each value, pooled", **estimate_cells(row)}
        | {"the column alone": None if row["within"] else row["alone"], "note": row["note"]}
        for row in rows
    ]
    caption = (
        f"By {experiment.unit}, with 95% intervals, for each column that predicts the outcome. Recognising "
        "the column cannot raise a result within its values. The column's own figure was fitted on these patients. "
        "A paper gives single values only of a column that is among the experiment's subgroups."
    )
    yield test_set.labelled(Exhibit("confounders", f"{capitalised(metric)} within confounders", caption, table))


def sites(test_set: TestSet) -> Findings:
    experiment = test_set.experiment
    found = test_set.rows_of("all_metrics", _BY_SITE)
    by_site = grouped(((row["subgroup"], row["subgroup_value"]), row) for row in found)
    named = ((experiment.printable(*site), rows) for site, rows in by_site.items())
    metrics = {name: {row["metric"]: row for row in rows} for name, rows in named if name}
    yield _site_table(test_set, metrics)
    metric, large = _comparable(test_set, metrics)
    if len(large) > 1:
        values, largest = [row["value"] for row in large.values()], list(large.items())[:_MOST_SITES_IN_A_CHART]
        yield (
            f"Among {counted(len(large), 'site')} of {test_set.cohort} with enough cases to judge, "
            f"{metric_name(metric)} ranged from {number(min(values))} to {number(max(values))}. "
            "Chance alone spreads the results of small sites."
        )
        where = f"at the {len(largest)} largest sites that have enough cases to judge"
        yield _chart(test_set, "site", [("Everyone", test_set.pooled()[metric]), *largest], where, metric)
    for row in experiment.results.rows(_SIGNAL, experiment.name, test_set.cohort):
        yield (
            f"From the features, as they were before any training, a linear model told {row['sites']} sites of "
            f"{test_set.cohort} apart with a mean AUC of {number(row['auc'])}. Its balanced accuracy was "
            f"{interval_of(row, 'balanced_accuracy')}, where chance is {number(row['chance'])}. It was a ridge "
            f"classifier of one slide's mean feature for each of {counted(row['patients'], 'patient')}, in "
            f"{FOLDS}-fold cross-validation. They came from the whole sheet, whatever this experiment left out."
        )


def _site_table(test_set: TestSet, by_site: Mapping[str, Mapping[str, Row]]) -> Exhibit:
    experiment, rows = test_set.experiment, []
    for site, found in by_site.items():
        rows.append({"site": site, "patients": found[experiment.metric]["patients"]})
        for metric in [experiment.metric, "accuracy", "brier"] if experiment.classes else [experiment.metric]:
            own, name = found.get(metric, {}), metric_name(metric)
            rows[-1] |= {name: own.get("value"), f"{name}, low": own.get("low"), f"{name}, high": own.get("high")}
    caption = (
        f"By {experiment.unit}, the largest site first, with 95% intervals. A cell is empty where a site's patients "
        "are too few, or too alike in their outcomes or results."
    )
    return test_set.labelled(Exhibit("sites", "Performance by site", caption, rows))


def _comparable(test_set: TestSet, by_site: Mapping[str, Mapping[str, Row]]) -> tuple[str, dict[str, Row]]:
    """Return a metric, and its row at each large site. Where most sites hold one class, only the accuracy is left."""
    metric = test_set.experiment.metric
    large = {site: own for site, own in by_site.items() if own[metric]["patients"] >= FEWEST_PATIENTS}
    large.pop("(missing)", None)
    if test_set.experiment.classes and 2 * sum(own[metric]["value"] is None for own in large.values()) > len(large):
        metric = "accuracy"
    rows = {site: own[metric] for site, own in large.items() if own[metric]["value"] is not None}
    # With no bar, a result that rests on one or two patients would look the surest of all.
    return metric, {site: row for site, row in rows.items() if TOO_RARE not in (row["note"] or "")}


def _chart(
    test_set: TestSet, kind: str, named: Iterable[tuple[str, Row]], where: str, metric: str = "", more: str = ""
) -> Exhibit:
    """The metric is by default the headline."""
    metric, bars = metric or test_set.experiment.metric, "Bars are 95% intervals where one can be given"
    caption = f"By {test_set.experiment.unit}, {where}. {bars}, and brackets count patients.{more}"
    rows = ((f"{name} ({row['patients']:,})", row) for name, row in named)
    title = f"{capitalised(metric_name(metric))} by {kind}"
    return test_set.labelled(estimates(f"by_{kind}", title, caption, rows, metric))
