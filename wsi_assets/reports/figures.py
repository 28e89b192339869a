"""Charts of predictions and of training, for an experiment's page, its paper and the picture of its `metrics`."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from wsi_assets.drafts import Json
from wsi_assets.grouping import grouped
from wsi_assets.reports.charts import Exhibit, annotation, axis, dotted, figure, matrix, series, ticks_to
from wsi_assets.reports.wording import KAPLAN_MEIER, Row

_MOST_BINS, _FEWEST_IN_A_BIN = 10, 15
_DIAGONAL = dotted((0, 1), (0, 1))
_RISK_GROUPS = ("low risk", "high risk")


def roc(
    pooled: Sequence[Row], classes: Sequence[str], whose: str, colour_order: Sequence[str], legend: Mapping[str, str]
) -> Exhibit:
    sought = classes[1:] if len(classes) == 2 else classes
    rows = [{"series": name} | point for name in sought for point in _roc_points(pooled, name, classes.index(name))]
    caption = f"Finding {classes[1]}" if len(classes) == 2 else "Each class against the rest,"
    lines = series(rows, "lines", classes=colour_order, legend=legend)
    x, y = axis("1 - specificity", range=(-0.01, 1)), axis("Sensitivity", range=(0, 1.01))
    return Exhibit("roc", "ROC", f"{caption} among {whose}.", rows, figure([_DIAGONAL, *lines], x, y))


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


def confusion(pooled: Sequence[Row], classes: Sequence[str], caption: str) -> Exhibit:
    counts = Counter((row["label"], row["predicted"]) for row in pooled)
    rows = [{"y": y, "x": x, "count": counts[y, x]} for y in classes for x in classes if counts[y, x]]
    cells = matrix([[counts[y, x] for x in classes] for y in classes], classes, "Predicted", "Label")
    return Exhibit("confusion", "Confusion", caption, rows, cells)


def calibration(pooled: Sequence[Row], classes: Sequence[str], whose: str) -> Iterator[Exhibit]:
    if (count := min(_MOST_BINS, len(pooled) // _FEWEST_IN_A_BIN)) < 2:
        return
    labels = np.array([classes.index(row["label"]) for row in pooled])
    is_calibrated = all(row["calibrated"] for row in pooled)
    probabilities = np.array([row["calibrated" if is_calibrated else "probabilities"] for row in pooled])
    if len(classes) == 2:
        claimed, happened = probabilities[:, 1], labels == 1
        x, y = f"Predicted probability of {classes[1]}", f"Observed share of {classes[1]}"
    else:
        claimed, happened = probabilities.max(axis=1), labels == probabilities.argmax(axis=1)
        x, y = "Probability of the likeliest class", "Share right"
    bins = np.array_split(np.argsort(claimed, kind="stable"), count)
    rows = [{"x": float(claimed[own].mean()), "y": float(happened[own].mean()), "count": len(own)} for own in bins]
    curve = figure([_DIAGONAL, *series(rows, "lines+markers")], axis(x, range=(0, 1)), axis(y, range=(0, 1)))
    which = "Probabilities, calibrated on other patients," if is_calibrated else "Uncalibrated probabilities"
    yield Exhibit("calibration", "Calibration", f"{which} for {whose}, in groups of equal size.", rows, curve)


def against_observed(pooled: Sequence[Row], target: str, caption: str) -> Exhibit:
    points = [{"x": row["observed"], "y": row["value"], "text": row["slide_id"] or row["case_id"]} for row in pooled]
    values = [point[name] for point in points for name in "xy"] or [0]
    margin = 0.03 * (max(values) - min(values)) or 1
    span = min(values) - margin, max(values) + margin
    x, y = axis(f"Observed {target}", range=span), axis(f"Predicted {target}", range=span)
    scatter = figure([dotted(span, span), *series(points, "markers")], x, y)
    return Exhibit("predicted_against_observed", "Predicted against observed", caption, points, scatter)


def kaplan_meier(steps: Sequence[Row], time_title: str, caption: str) -> Exhibit:
    """`steps` are rows of `survival_curves`, in the order of time."""
    last = max((step["time"] for step in steps), default=0) or 1
    ticks, rows = ticks_to(last), []
    for group, own in sorted(grouped((step["risk_group"], step) for step in steps).items()):
        start = {"time": 0.0, "survival": 1.0, "at_risk": own[0]["at_risk"], "events": 0, "censored": 0}
        rows += [
            {"series": f"{group} risk", "x": step["time"], "y": step["survival"]}
            | {name: step[name] for name in ("at_risk", "events", "censored")}
            for step in (start, *own)
        ]
    lines = series(rows, "lines", classes=_RISK_GROUPS)
    censored = series([row for row in rows if row["censored"]], "markers", classes=_RISK_GROUPS)
    for trace in lines:
        trace["line"]["shape"] = "hv"
    for trace in censored:
        trace |= {"showlegend": False, "marker": trace["marker"] | {"symbol": "line-ns-open", "size": 6}}
    x, y = axis(time_title, range=(0, 1.02 * last), tickvals=ticks), axis("Share without the event", range=(0, 1.02))
    numbers = list(_numbers_at_risk(lines, ticks, rows))
    curves = figure(lines + censored, x, y, annotations=numbers, margin={"r": 20, "b": 100, "l": 80})
    return Exhibit("kaplan_meier", KAPLAN_MEIER, f"{caption} Ticks mark censoring.", rows, curves)


def _numbers_at_risk(lines: Sequence[Json], ticks: Sequence[float], rows: Sequence[Row]) -> Iterator[Json]:
    below, aside = {"yref": "paper", "yanchor": "top"}, {"xref": "paper", "xanchor": "right", "xshift": -18}
    yield annotation("At risk", 0, 0, yshift=-38, **below, **aside)
    for number, line in enumerate(lines):
        own = below | {"yshift": -54 - 16 * number, "font": {"color": line["line"]["color"]}}
        yield annotation(line["name"], 0, 0, **own, **aside)
        for tick in ticks:
            count = next((row["at_risk"] for row in rows if row["series"] == line["name"] and row["x"] >= tick), 0)
            yield annotation(str(count), tick, 0, **own)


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
