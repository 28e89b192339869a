"""ROC curves, the confusion matrix and calibration, with each held-out slide or patient counted once."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from wsi_assets.evaluation.colours import MOST_IN_LEGEND
from wsi_assets.evaluation.logits import calls_by_margin, margins
from wsi_assets.evaluation.weighted import Floats
from wsi_assets.plurals import counted
from wsi_assets.reports.chart import Axis, Chart, intervals, metric_axis
from wsi_assets.reports.experiment import Experiment, Place
from wsi_assets.reports.rows import Row
from wsi_assets.reports.wording import with_interval

_MOST_BINS, _FEWEST_IN_A_BIN = 10, 15
_SHARE = (0, 1)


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
