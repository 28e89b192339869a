"""An experiment's result at each site, and how well its features tell the site."""

from collections.abc import Iterator

from wsi_assets.errors import counted
from wsi_assets.evaluation.judging import FEWEST_PATIENTS, TOO_RARE
from wsi_assets.evaluation.site_signal import FOLDS
from wsi_assets.grouping import grouped
from wsi_assets.reports.charts import Exhibit, intervals
from wsi_assets.reports.experiment import OF_TEST_SET, Results, TestSet
from wsi_assets.reports.wording import Row, capitalised, interval_of, metric_name, number

_MOST_IN_A_CHART = 30
_BY_SITE = f"""FROM all_metrics WHERE {OF_TEST_SET} AND kind = 'site' AND class IS NULL
    ORDER BY patients DESC, subgroup_value"""
_SIGNAL = """FROM site_signal JOIN experiment_cohorts USING (cohort, features)
    WHERE experiment = $experiment AND cohort = $cohort"""


def site_sentences(test_set: TestSet) -> Iterator[str]:
    metric, large = _comparable(test_set)
    if len(large) > 1:
        values = [row["value"] for row in large.values()]
        yield (
            f"Among {counted(len(large), 'site')} of {test_set.cohort} with enough cases to judge, "
            f"{metric_name(metric)} ranged from {number(min(values))} to {number(max(values))}. "
            "Chance alone spreads the results of small sites."
        )
    for row in test_set.rows(_SIGNAL):
        yield (
            f"From the features, as they were before any training, a linear model told {row['sites']} sites of "
            f"{test_set.cohort} apart with a mean AUC of {number(row['auc'])}. Its balanced accuracy was "
            f"{interval_of(row, 'balanced_accuracy')}, where chance is {number(row['chance'])}. It was a ridge "
            f"classifier of one slide's mean feature for each of {counted(row['patients'], 'patient')}, in "
            f"{FOLDS}-fold cross-validation. They came from the whole sheet, whatever this experiment left out."
        )


def encoders_by_site_signal(results: Results, cohort: str) -> Exhibit:
    rows = results.rows(
        """SELECT nullif(features, '') AS features, sites, patients, balanced_accuracy, low AS "CI low",
            high AS "CI high", chance, auc FROM site_signal WHERE cohort = ? ORDER BY balanced_accuracy, features""",
        cohort,
    )
    caption = (
        "By a cross-validated linear model, with no label. The most robust features come first. Sites that differ in "
        "their diseases raise the figure for all of them."
    )
    return Exhibit("site_signal", "How well the features predict the site", caption, rows)


def site_table(test_set: TestSet) -> Exhibit:
    experiment = test_set.experiment
    shown = dict.fromkeys([experiment.metric, *(["accuracy", "brier"] if experiment.classes else [])])
    rows = []
    for site, found in _sites(test_set).items():
        rows.append({"site": site, "patients": found[experiment.metric]["patients"]})
        for metric in shown:
            own, name = found.get(metric, {}), metric_name(metric)
            rows[-1] |= {name: own.get("value"), f"{name}, low": own.get("low"), f"{name}, high": own.get("high")}
    caption = (
        f"By {experiment.unit}, the largest site first, with 95% intervals. A cell is empty where a site's patients "
        "are too few, or too alike in their outcomes or results."
    )
    return test_set.labelled(Exhibit("sites", "Performance by site", caption, rows))


def site_chart(test_set: TestSet) -> Exhibit:
    metric, large = _comparable(test_set)
    largest = list(large.items())[:_MOST_IN_A_CHART] if len(large) > 1 else []
    named = [("Everyone", test_set.pooled()[metric]), *largest] if largest else []
    rows = [
        {"y": f"{name} ({row['patients']:,})", "x": row["value"], "low": row["low"], "high": row["high"]}
        for name, row in named
        if row["value"] is not None
    ]
    caption = (
        f"By {test_set.experiment.unit}, at the {len(largest)} largest sites that have enough cases "
        "to judge. Bars are 95% intervals where one can be given, and brackets count patients."
    )
    return Exhibit("by_site", f"{capitalised(metric_name(metric))} by site", caption, rows, intervals(rows, metric))


def _sites(test_set: TestSet) -> dict[str, dict[str, Row]]:
    """Return the metrics of each site that may be named."""
    by_site = grouped(((row["subgroup"], row["subgroup_value"]), row) for row in test_set.rows(_BY_SITE))
    named = ((test_set.experiment.printable(*site), rows) for site, rows in by_site.items())
    return {name: {row["metric"]: row for row in rows} for name, rows in named if name and rows[0]["patients"]}


def _comparable(test_set: TestSet) -> tuple[str, dict[str, Row]]:
    """Return a metric, and its row at each large site. Where most sites hold one class, only the accuracy is left."""
    metric = test_set.experiment.metric
    large = {site: own for site, own in _sites(test_set).items() if own[metric]["patients"] >= FEWEST_PATIENTS}
    large.pop("(missing)", None)
    if test_set.experiment.classes and 2 * sum(own[metric]["value"] is None for own in large.values()) > len(large):
        metric = "accuracy"
    rows = {site: own[metric] for site, own in large.items() if own[metric]["value"] is not None}
    # With no bar, a result that rests on one or two patients would look the surest of all.
    return metric, {site: row for site, row in rows.items() if TOO_RARE not in (row["note"] or "")}
