"""The charts of an experiment, for its page, its paper and the picture of its `metrics`."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from wsi_assets.drafts import Json
from wsi_assets.errors import counted
from wsi_assets.reports.charts import (
    MOST_IN_LEGEND,
    Exhibit,
    axis,
    figure,
    guide,
    intervals,
    matrix,
    series,
)
from wsi_assets.reports.experiment import OF_TEST_SET, Experiment, TestSet
from wsi_assets.reports.ratios import ratio_charts
from wsi_assets.reports.sites import site_chart
from wsi_assets.reports.survival import survival_charts
from wsi_assets.reports.times import ticks_to
from wsi_assets.reports.wording import Row, capitalised, interval_of, metric_name

_MOST_BINS, _FEWEST_IN_A_BIN = 10, 15
_PREDICTIONS = f"""FROM all_predictions WHERE {OF_TEST_SET} AND level = $unit AND kind = 'pooled'
    AND (label NOT NULL OR observed NOT NULL) ORDER BY observed, value, probabilities, label"""
"""Their order says nothing of their ids."""


def performance_charts(experiment: Experiment) -> Iterator[Exhibit]:
    for test_set in experiment.test_sets:
        charts = map(test_set.labelled, (*_of_the_task(test_set), *_by_group(test_set), site_chart(test_set)))
        yield from filter(None, (*survival_charts(test_set), *charts, *ratio_charts(test_set)))


def learning_charts(experiment: Experiment) -> list[Exhibit]:
    curves = losses(experiment.rows("FROM training_curves WHERE experiment = $experiment ORDER BY fold, epoch"))
    return [chart for chart in (curves, *_principal_components(experiment), _hidisc_losses(experiment)) if chart]


def roc(
    pooled: Sequence[Row],
    classes: Sequence[str],
    whose: str,
    colour_order: Sequence[str],
    legend: Mapping[str, str] | None = None,
) -> Exhibit:
    sought = classes[1:] if len(classes) == 2 else classes
    rows = [{"series": name} | point for name in sought for point in _roc_points(pooled, name, classes.index(name))]
    caption = f"Finding {classes[1]}" if len(classes) == 2 else "Each class against the rest,"
    lines = series(rows, "lines", classes=colour_order, legend=legend)
    x, y = axis("1 - specificity", range=(-0.01, 1)), axis("Sensitivity", range=(0, 1.01))
    return Exhibit("roc", "ROC", f"{caption} among {whose}.", rows, figure([_diagonal(0, 1), *lines], x, y))


def confusion(pooled: Sequence[Row], classes: Sequence[str], caption: str) -> Exhibit:
    counts = Counter((row["label"], row["predicted"]) for row in pooled)
    rows = [{"y": y, "x": x, "count": counts[y, x]} for y in classes for x in classes if counts[y, x]]
    cells = matrix([[counts[y, x] for x in classes] for y in classes], classes, "Predicted", "Label")
    return Exhibit("confusion", "Confusion", caption, rows, cells)


def against_observed(pooled: Sequence[Row], target: str, caption: str) -> Exhibit:
    points = [{"x": row["observed"], "y": row["value"], "text": row["slide_id"] or row["case_id"]} for row in pooled]
    values = [point[name] for point in points for name in "xy"] or [0]
    margin = 0.03 * (max(values) - min(values)) or 1
    span = min(values) - margin, max(values) + margin
    x, y = axis(f"Observed {target}", range=span), axis(f"Predicted {target}", range=span)
    scatter = figure([_diagonal(*span), *series(points, "markers")], x, y)
    return Exhibit("predicted_against_observed", "Predicted against observed", caption, points, scatter)


def losses(epochs: Sequence[Row]) -> Exhibit:
    """`epochs` are rows of `training_curves`. A single epoch makes no curve."""
    last = max((row["epoch"] + 1 for row in epochs), default=1)
    rows = [
        {"fold": row["fold"], "x": row["epoch"] + 1, "series": name, "y": row[column]}
        for row in (epochs if last > 1 else ())
        for name, column in (("training", "train_loss"), ("validation", "val_loss"))
        if row[column] is not None
    ]
    x = axis("Epoch", tickvals=[tick for tick in ticks_to(last) if tick and tick.is_integer()])
    lines = figure(series(rows, "lines"), x, axis("Loss"))
    return Exhibit("loss", "Loss by epoch", "One line for each fold.", rows, lines)


def _of_the_task(test_set: TestSet) -> Iterator[Exhibit]:
    experiment, pooled = test_set.experiment, test_set.rows(_PREDICTIONS)
    whose = f"{counted(len(pooled), experiment.unit)} in {test_set.in_words}, each counted once"
    if experiment.quantity == "value":
        yield against_observed(pooled, experiment.row["target"], f"{whose}.")
    elif pooled and experiment.classes:
        yield from _of_classes(test_set, pooled, whose)


def _of_classes(test_set: TestSet, pooled: Sequence[Row], whose: str) -> Iterator[Exhibit]:
    experiment, classes, metrics = test_set.experiment, test_set.experiment.classes, test_set.pooled()
    names = {classes[1]: "auc"} if len(classes) == 2 else {name: f"auc:{name}" for name in classes}
    aucs = {name: metrics[auc] for name, auc in names.items() if metrics.get(auc, {}).get("value") is not None}
    if len(classes) > MOST_IN_LEGEND:  # Their curves could not be told apart.
        rows = [_estimate(name, auc) for name, auc in aucs.items()]
        caption = f"Each class against the rest, with 95% intervals, among {whose}."
        yield Exhibit("auc_by_class", "AUC by class", caption, rows, intervals(rows, "auc"))
    else:
        legend = {name: f"{name}: AUC {interval_of(auc)}" for name, auc in aucs.items()}
        yield roc(pooled, classes, whose, experiment.colour_order, legend)
    rule = "class at the operating point" if experiment.has_operating_point else "likeliest class"
    yield confusion(pooled, classes, f"The {rule} against the label, for {whose}.")
    if len(pooled) >= 2 * _FEWEST_IN_A_BIN:
        yield _calibration(pooled, classes, whose)


def _roc_points(predictions: Sequence[Row], positive: str, index: int) -> list[Row]:
    """Return the curve's corners. scikit-learn would do the same, but is too slow to import for every report."""
    ranked = sorted(predictions, key=lambda row: -row["probabilities"][index])
    truths = np.array([row["label"] == positive for row in ranked])
    if truths.all() or not truths.any():
        return []
    last_of_tie = np.append(np.diff([row["probabilities"][index] for row in ranked]) != 0, True)
    counts = np.array([np.append(0, side.cumsum()[last_of_tie]) for side in (~truths, truths)])
    is_corner = np.concatenate([[True], np.diff(counts, 2).any(axis=0), [True]])
    return [{"x": x, "y": y} for x, y in (counts / counts[:, -1:]).T[is_corner].round(6).tolist()]


def _calibration(pooled: Sequence[Row], classes: Sequence[str], whose: str) -> Exhibit:
    labels = np.array([classes.index(row["label"]) for row in pooled])
    is_calibrated = all(row["calibrated"] for row in pooled)
    probabilities = np.array([row["calibrated" if is_calibrated else "probabilities"] for row in pooled])
    if len(classes) == 2:
        claimed, happened = probabilities[:, 1], labels == 1
        x, y = f"Predicted probability of {classes[1]}", f"Observed share of {classes[1]}"
    else:
        claimed, happened = probabilities.max(axis=1), labels == probabilities.argmax(axis=1)
        x, y = "Probability of the likeliest class", "Share right"
    bins = np.array_split(np.argsort(claimed, kind="stable"), min(_MOST_BINS, len(pooled) // _FEWEST_IN_A_BIN))
    rows = [{"x": float(claimed[own].mean()), "y": float(happened[own].mean()), "count": len(own)} for own in bins]
    curve = figure([_diagonal(0, 1), *series(rows, "lines+markers")], axis(x, range=(0, 1)), axis(y, range=(0, 1)))
    which = "Probabilities, calibrated on other patients," if is_calibrated else "Uncalibrated probabilities"
    caption = f"{which} for {whose}, in groups of equal size."
    return Exhibit("calibration", "Calibration", caption, rows, curve)


def _diagonal(low: float, high: float) -> Json:
    return guide((low, high), (low, high), "#999", dash="dot")


def _by_group(test_set: TestSet) -> Iterator[Exhibit]:
    if len(test_set.folds) > 1:
        named = [(f"Fold {row['fold']}", row) for row in test_set.folds]
        yield _estimates(test_set, [*named, ("Pooled", test_set.headline)], "fold", "")
    if groups := [row for row in test_set.subgroups if row["value"] is not None]:
        named = [(f"{row['subgroup']}: {row['subgroup_value']}{' *' if row['note'] else ''}", row) for row in groups]
        star = " A star marks a group whose note in the table urges caution." * any(row["note"] for row in groups)
        lack = " Groups without a result are left out." * (len(groups) < len(test_set.subgroups))
        yield _estimates(test_set, [("Everyone", test_set.headline), *named], "subgroup", star + lack)


def _estimates(test_set: TestSet, named: Sequence[tuple[str, Row]], kind: str, more: str) -> Exhibit:
    metric, unit = test_set.experiment.metric, test_set.experiment.unit
    rows = [_estimate(f"{name} ({row['patients']:,})", row) for name, row in named if row["value"] is not None]
    title = f"{capitalised(metric_name(metric))} by {kind}"
    caption = (
        f"By {unit}, in {test_set.in_words}. Bars are 95% intervals where one can be given, and brackets count "
        f"patients.{more}"
    )
    return Exhibit(f"by_{kind}", title, caption, rows, intervals(rows, metric))


def _estimate(name: str, row: Row) -> Row:
    return {"y": name, "x": row["value"], "low": row["low"], "high": row["high"]}


def _principal_components(experiment: Experiment) -> Iterator[Exhibit]:
    is_called = experiment.rows("FROM pca_patches WHERE experiment = $experiment AND called NOT NULL LIMIT 1")
    of_patches = "as the model calls them" if is_called else "by their slide's label"
    many = " The classes are too many for a legend." * (len(experiment.classes) > MOST_IN_LEGEND)
    x, y = axis("First principal component"), axis("Second principal component")
    for name, column, which, colours in (
        ("slides", "coalesce(label, 'no label')", "The slides", "by their label"),
        ("patches", "coalesce(called, label, 'no label')", "A sample of the patches", of_patches),
    ):
        rows = experiment.rows(
            f"""SELECT {column} AS series, CASE part WHEN 'external' THEN cohort END AS cohort, x, y, slide_id AS text
            FROM pca_{name} WHERE experiment = $experiment ORDER BY x, y"""  # The stored order is that of the ids.
        )
        caption = f"{which} that fold 0 did not train on, in its model's own space, coloured {colours}.{many}"
        points = series(rows, "markers", classes=experiment.colour_order)
        yield Exhibit(f"pca_{name}", f"Held-out {name}", caption, rows, figure(points, x, y))


def _hidisc_losses(experiment: Experiment) -> Exhibit:
    rows = experiment.rows(
        """UNPIVOT (
            SELECT run AS fold, avg(step) AS x, avg(patch_loss) AS patch, avg(slide_loss) AS slide,
                avg(patient_loss) AS patient
            FROM (SELECT *, ntile(100) OVER (PARTITION BY run ORDER BY step) AS bin FROM hidisc_curves
                WHERE run = $encoder OR starts_with(run, $encoder || '.' || coalesce($sweep, $experiment) || '.'))
            GROUP BY run, bin
        ) ON patch, slide, patient INTO NAME series VALUE y ORDER BY ALL"""
    )
    lines = figure(series(rows, "lines"), axis("Step"), axis("Loss"))
    return Exhibit("hidisc_loss", "HiDisc loss by level", "One line for each training of the encoder.", rows, lines)
