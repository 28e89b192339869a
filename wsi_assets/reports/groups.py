"""A result within groups of its patients: by fold, by subgroup, by site, and by each column that predicts the label."""

from collections.abc import Iterable, Mapping

from wsi_assets.errors import counted
from wsi_assets.evaluation.judging import FEWEST_PATIENTS, TOO_RARE
from wsi_assets.evaluation.site_signal import FOLDS
from wsi_assets.grouping import grouped
from wsi_assets.reports.charts import Exhibit, Findings, estimates
from wsi_assets.reports.experiment import TestSet
from wsi_assets.reports.wording import Row, capitalised, estimate_cells, interval_of, listed, metric_name, number

_MOST_SITES_IN_A_CHART = 30
_BY_SITE = "AND kind = 'site' AND class IS NULL AND patients > 0 ORDER BY patients DESC, subgroup_value"
_SIGNAL = "FROM site_signal JOIN experiment_cohorts USING (cohort, features) WHERE experiment = ? AND cohort = ?"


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
