"""The charts of an experiment, for its page and its paper."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from wsi_assets.errors import counted
from wsi_assets.evaluation.colours import MOST_IN_LEGEND
from wsi_assets.evaluation.weighted import Floats, calls_by_margin, margins
from wsi_assets.reports.charts import Axis, Chart, intervals, metric_axis
from wsi_assets.reports.experiment import Experiment, Place
from wsi_assets.reports.wording import Row, capitalised, metric_name, p_is, round_ticks, with_interval

_MOST_BINS, _FEWEST_IN_A_BIN = 10, 15
_SHARE = (0, 1)
_THERE = "experiment = $1 AND cohort = $2 AND part = $3"
_MOST_CURVE_POINTS = 100


class _Predicted(NamedTuple):
    labels: np.ndarray
    probabilities: Floats

    @classmethod
    def of(cls, rows: list[Row], classes: list[str]) -> Self:
        probabilities = np.reshape([row["probabilities"] for row in rows], (len(rows), len(classes)))
        return cls(np.array([classes.index(row["label"]) for row in rows]), probabilities)


def class_charts(experiment: Experiment, place: Place) -> Iterator[Chart]:
    prefix, bag = ("patient_", "case_id") if experiment.unit == "patient" else ("", "slide_id")
    rows = experiment.rows(
        f"""SELECT fold, {bag} AS bag, label, list(probability ORDER BY list_position($4, class)) AS probabilities
        FROM {prefix}probabilities JOIN {prefix}predictions USING (experiment, fold, cohort, part, {bag})
        WHERE experiment = $1 AND cohort = $2 AND part = $3 AND label NOT NULL GROUP BY ALL ORDER BY bag, fold""",
        *(*place, experiment.classes),
    )
    if not rows:
        return
    each = _Predicted.of(rows, experiment.classes)
    starts = np.sort(np.unique([row["bag"] for row in rows], return_index=True)[1])
    times, folds = np.diff(starts, append=len(rows)), np.array([row["fold"] for row in rows])
    pooled = _Predicted(each.labels[starts], np.add.reduceat(each.probabilities, starts) / times[:, None])
    calls = pooled.probabilities.argmax(axis=1)
    if thresholds := [point["log_odds"] for point in experiment.operating_points]:
        by_row = margins(each.probabilities, np.take(thresholds, folds))
        calls = calls_by_margin(np.add.reduceat(by_row, starts) / times)
    whose = f"{counted(len(starts), experiment.unit)} in {place.in_words}, each counted once"
    if len(experiment.classes) > MOST_IN_LEGEND:
        yield _auc_by_class(experiment, place, whose)
    else:
        yield _roc(experiment, place, whose, pooled, each, folds)
    yield _confusion(experiment, place, whose, pooled.labels, calls)
    yield _calibration(experiment, place, whose, pooled)


def _roc(
    experiment: Experiment, place: Place, whose: str, pooled: _Predicted, each: _Predicted, folds: np.ndarray
) -> Chart:
    classes, metrics = experiment.classes, experiment.pooled(place)
    if len(classes) == 2:
        rows = [{"series": classes[1], "fold": None} | point for point in _roc_points(pooled, 1)]
        for fold in np.unique(folds).tolist() if np.ptp(folds) else ():
            own = _Predicted(each.labels[folds == fold], each.probabilities[folds == fold])
            rows += [{"series": classes[1], "fold": fold} | point for point in _roc_points(own, 1)]
        aucs = {classes[1]: metrics.get("auc")}
        caption = f"Finding {classes[1]} among {whose}.{' Faint lines are single folds.' if np.ptp(folds) else ''}"
    else:
        rows = [{"series": name} | point for at, name in enumerate(classes) for point in _roc_points(pooled, at)]
        aucs = {name: metrics.get(f"auc:{name}") for name in classes}
        caption = f"Each class against the rest, among {whose}."
    return Chart(
        name=f"roc_{place.suffix}",
        title=f"ROC: {place}",
        caption=caption,
        mark="lines",
        x=Axis("1 - specificity", (-0.01, 1)),
        y=Axis("Sensitivity", (0, 1.01)),
        rows=rows,
        classes=experiment.colour_order,
        legend={
            name: f"{name}: AUC {with_interval(auc['value'], auc['low'], auc['high'])}"
            for name, auc in aucs.items()
            if auc and auc["value"] is not None
        },
        has_diagonal=True,
    )


def _roc_points(predicted: _Predicted, positive: int) -> list[Row]:
    """Return the curve's corners. scikit-learn would do the same, but is too slow to import for every report."""
    order = np.argsort(-predicted.probabilities[:, positive], kind="stable")
    truths, scores = predicted.labels[order] == positive, predicted.probabilities[order, positive]
    if truths.all() or not truths.any():
        return []
    last_of_tie = np.append(np.diff(scores) != 0, True)
    counts = np.array([np.append(0, side.cumsum()[last_of_tie]) for side in (~truths, truths)])
    is_corner = np.concatenate([[True], np.diff(counts, 2).any(axis=0), [True]])
    return [{"x": x, "y": y} for x, y in (counts / counts[:, -1:]).T[is_corner].round(6).tolist()]


def _auc_by_class(experiment: Experiment, place: Place, whose: str) -> Chart:
    """Chart each class's AUC, where the classes are too many to tell their ROC curves apart."""
    metrics = experiment.pooled(place)
    aucs = ((name, metrics.get(f"auc:{name}")) for name in experiment.classes)
    rows = [{"y": name, "x": auc["value"], "low": auc["low"], "high": auc["high"]} for name, auc in aucs if auc]
    caption = f"Each class against the rest, with 95% intervals, among {whose}."
    about = {"name": f"auc_by_class_{place.suffix}", "title": f"AUC by class: {place}", "caption": caption}
    return intervals(rows, metric_axis("auc", rows), **about)


def _confusion(experiment: Experiment, place: Place, whose: str, labels: np.ndarray, calls: np.ndarray) -> Chart:
    classes = experiment.classes
    counts = Counter(zip(labels.tolist(), calls.tolist(), strict=True))
    rule = "class at the operating point" if experiment.operating_points else "likeliest class"
    return Chart(
        name=f"confusion_{place.suffix}",
        title=f"Confusion: {place}",
        caption=f"The {rule} against the label, for {whose}.",
        mark="matrix",
        x=Axis("Predicted", categories=classes),
        y=Axis("Label", categories=classes),
        rows=[{"y": classes[y], "x": classes[x], "count": count} for (y, x), count in sorted(counts.items())],
    )


def _calibration(experiment: Experiment, place: Place, whose: str, pooled: _Predicted) -> Chart:
    classes, rows = experiment.classes, list(_bins("uncalibrated", pooled))
    caption = f"The model's own probabilities for {whose}, in groups of equal size."
    if place.part == "external" and experiment.unit == "slide":
        calibrated = experiment.rows(
            """SELECT label, list(probability ORDER BY list_position($3, class)) AS probabilities
            FROM external_probabilities JOIN external_scores USING (experiment, cohort, slide_id)
            WHERE experiment = $1 AND cohort = $2 AND label NOT NULL GROUP BY slide_id, label ORDER BY slide_id""",
            *(place.cohort, classes),
        )
        rows += _bins("calibrated ensemble", _Predicted.of(calibrated, classes))
        caption += f" The calibrated ensemble, which scores new scans, is {experiment.scoring_model}." * bool(
            calibrated
        )
    titles = (
        (f"Predicted probability of {classes[1]}", f"Observed share of {classes[1]}")
        if len(classes) == 2
        else ("Probability of the likeliest class", "Share right")
    )
    return Chart(
        name=f"calibration_{place.suffix}",
        title=f"Calibration: {place}",
        caption=caption,
        mark="lines+points",
        x=Axis(titles[0], _SHARE),
        y=Axis(titles[1], _SHARE),
        rows=rows,
        has_diagonal=True,
    )


def _bins(series: str, predicted: _Predicted) -> Iterator[Row]:
    """Yield the points of a calibration curve, or none if the rows are too few for two bins."""
    labels, probabilities = predicted
    if (count := min(_MOST_BINS, len(labels) // _FEWEST_IN_A_BIN)) < 2:
        return
    if probabilities.shape[1] == 2:
        claimed, happened = probabilities[:, 1], labels == 1
    else:
        claimed, happened = probabilities.max(axis=1), labels == probabilities.argmax(axis=1)
    for own in np.array_split(np.argsort(claimed, kind="stable"), count):
        yield {"series": series, "x": float(claimed[own].mean()), "y": float(happened[own].mean()), "count": len(own)}


def kaplan_meier(experiment: Experiment, place: Place) -> Chart:
    steps = experiment.rows(
        f"""SELECT risk_group || ' risk' AS series, time AS x, survival AS y, at_risk, events, censored
        FROM survival_curves WHERE {_THERE} ORDER BY series, x""",
        *place,
    )
    last = max((step["x"] for step in steps), default=0) or 1
    ticks = round_ticks(last)
    at_risk = {
        group: [
            max((step["at_risk"] for step in steps if step["series"] == group and step["x"] >= time), default=0)
            for time in ticks
        ]
        for group in dict.fromkeys(step["series"] for step in steps)
    }
    starts = [
        {"series": group, "x": 0.0, "y": 1.0, "at_risk": counts[0], "events": 0, "censored": 0}
        for group, counts in at_risk.items()
    ]
    test = experiment.pooled(place, "patient").get("log_rank_p")
    log_rank = f" Log-rank {p_is(test['value'])}." if test else ""
    patients = counted(sum(start["at_risk"] for start in starts), "patient")
    return Chart(
        name=f"kaplan_meier_{place.suffix}",
        title=f"Kaplan\N{EN DASH}Meier: {place}",
        caption=f"{patients} in {place.in_words}, each counted once, cut at the training median.{log_rank}",
        mark="steps",
        x=Axis(f"Time ({experiment.row['target']})", (0, 1.02 * last), ticks=ticks),
        y=Axis("Share without the event", (0, 1.02)),
        rows=sorted(starts + steps, key=lambda step: step["series"]),
        classes=("low risk", "high risk"),
        at_risk=at_risk,
    )


def against_observed(experiment: Experiment, place: Place) -> Chart:
    points = experiment.rows(
        f"""SELECT any_value(observed) AS x, avg(predicted) AS y, coalesce(slide_id, case_id) AS text
        FROM outcome_predictions WHERE {_THERE} AND observed NOT NULL GROUP BY case_id, slide_id ORDER BY x, y""",
        *place,
    )
    values = [point[axis] for point in points for axis in "xy"] or [0]
    margin = 0.03 * (max(values) - min(values)) or 1
    span, target = (min(values) - margin, max(values) + margin), experiment.row["target"]
    return Chart(
        name=f"predicted_against_observed_{place.suffix}",
        title=f"Predicted against observed: {place}",
        caption=f"{counted(len(points), experiment.unit)} in {place.in_words}, each counted once.",
        mark="points",
        x=Axis(f"Observed {target}", span),
        y=Axis(f"Predicted {target}", span),
        rows=points,
        has_diagonal=True,
    )


def performance_charts(experiment: Experiment) -> list[Chart]:
    return [
        replace(chart, caption=f"{chart.caption} {experiment.held_out(place)}", marks=experiment.marks(place))
        for place in experiment.places
        for chart in (*_of_the_task(experiment, place), _by_fold(experiment, place), _by_subgroup(experiment, place))
        if chart
    ]


def learning_charts(experiment: Experiment) -> list[Chart]:
    return list(filter(None, [_losses(experiment), *_principal_components(experiment), _hidisc_losses(experiment)]))


def _of_the_task(experiment: Experiment, place: Place) -> Iterable[Chart]:
    if experiment.classes:
        return class_charts(experiment, place)
    return [(kaplan_meier if experiment.quantity == "risk" else against_observed)(experiment, place)]


def _by_fold(experiment: Experiment, place: Place) -> Chart:
    folds = [row for row in experiment.by_fold if (row["cohort"], row["part"]) == place]
    rows = [_estimate(row, f"Fold {row['fold']}") for row in folds]
    rows = [*rows, _estimate(experiment.pooled(place)[experiment.metric], "Pooled")] if folds[1:] else []
    return _estimates(experiment, place, rows, "fold", "")


def _by_subgroup(experiment: Experiment, place: Place) -> Chart:
    groups = [row for row in experiment.subgroups(place) if row["value"] is not None]
    rows = [
        _estimate(row, f"{row['subgroup']}: {row['subgroup_value']}{' *' if row['note'] else ''}") for row in groups
    ]
    rows = [_estimate(experiment.pooled(place)[experiment.metric], "Everyone"), *rows] if groups else []
    mark = " A star marks a group whose note in the table urges caution." if any(row["note"] for row in groups) else ""
    lack = " Groups without a result are left out." * (len(groups) < len(experiment.subgroups(place)))
    return _estimates(experiment, place, rows, "subgroup", mark + lack)


def _estimate(row: Row, name: str) -> Row:
    return {"y": f"{name} ({row['patients']:,})", "x": row["value"], "low": row["low"], "high": row["high"]}


def _estimates(experiment: Experiment, place: Place, rows: list[Row], kind: str, more: str) -> Chart:
    measure = capitalised(metric_name(experiment.metric))
    return intervals(
        rows,
        metric_axis(experiment.metric, rows),
        name=f"by_{kind}_{place.suffix}",
        title=f"{measure} by {kind}: {place}",
        caption=f"By {experiment.unit}, in {place.in_words}. Bars are 95% intervals where one can be given, and "
        f"brackets count patients.{more}",
    )


def _losses(experiment: Experiment) -> Chart:
    rows = experiment.rows(
        """UNPIVOT (SELECT fold, epoch + 1 AS x, train_loss AS training, val_loss AS validation
        FROM training_curves WHERE experiment = $1) ON training, validation INTO NAME series VALUE y ORDER BY ALL"""
    )
    last = max((row["x"] for row in rows), default=1)
    return Chart(
        name="loss",
        title="Loss by epoch",
        caption="One line for each fold.",
        mark="lines",
        x=Axis("Epoch", ticks=[tick for tick in round_ticks(last, whole=True) if tick]),
        y=Axis("Loss"),
        rows=rows if last > 1 else [],
    )


def _principal_components(experiment: Experiment) -> Iterator[Chart]:
    is_called = experiment.rows("FROM pca_patches WHERE experiment = $1 AND called NOT NULL LIMIT 1")
    of_patches = "as the model calls them" if is_called else "by their slide's label"
    many = " The classes are too many for a legend." * (len(experiment.classes) > MOST_IN_LEGEND)
    for name, series, which, colours in (
        ("slides", "coalesce(label, 'no label')", "The slides", "by their label"),
        ("patches", "coalesce(called, label, 'no label')", "A sample of the patches", of_patches),
    ):
        rows = experiment.rows(
            f"""SELECT {series} AS series, CASE part WHEN 'external' THEN cohort END AS cohort, x, y, slide_id AS text
            FROM pca_{name} WHERE experiment = $1 ORDER BY x, y"""  # The stored order is that of the ids.
        )
        yield Chart(
            name=f"pca_{name}",
            title=f"Held-out {name}",
            caption=f"{which} that fold 0 did not train on, in its model's own space, coloured {colours}.{many}",
            mark="points",
            x=Axis("First principal component"),
            y=Axis("Second principal component"),
            rows=rows,
            classes=experiment.colour_order,
        )


def _hidisc_losses(experiment: Experiment) -> Chart:
    rows = experiment.results.rows(
        """UNPIVOT (
            SELECT run AS fold, avg(step) AS x, avg(patch_loss) AS patch, avg(slide_loss) AS slide,
                avg(patient_loss) AS patient
            FROM (SELECT *, step // (max(step) OVER (PARTITION BY run) // $3 + 1) AS bin FROM hidisc_curves
                WHERE run = $1 OR starts_with(run, $1 || '.' || $2 || '.'))
            GROUP BY run, bin
        ) ON patch, slide, patient INTO NAME series VALUE y ORDER BY ALL""",
        *(experiment.row["encoder"] or "", experiment.row["sweep"] or experiment.name, _MOST_CURVE_POINTS),
    )
    return Chart(
        name="hidisc_loss",
        title="HiDisc loss by level",
        caption="One line for each training of the encoder.",
        mark="lines",
        x=Axis("Step"),
        y=Axis("Loss"),
        rows=rows,
    )
