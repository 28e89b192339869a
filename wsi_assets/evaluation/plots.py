"""An experiment at a glance, as one picture drawn with Matplotlib."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from sklearn.metrics import roc_curve

from wsi_assets.errors import counted
from wsi_assets.evaluation.colours import MOST_CLASSES_WITH_COUNTS, MOST_IN_LEGEND, OKABE_ITO
from wsi_assets.evaluation.kaplan_meier import survival_curve
from wsi_assets.evaluation.metrics import Predictions

Curve = Mapping[str, list[Any]]
_LONGEST_NAME = 16


def save_overview(tested: Sequence[Predictions], curves: Sequence[Curve], path: Path) -> None:
    """Draw each fold's test ROC curve, their summed confusion matrix, and the losses."""
    with rc_context({"text.parse_math": False, "font.size": 9}):  # A class may be called "$5".
        figure = Figure(figsize=(10.5, 3.4), layout="constrained")
        roc, confusion, losses = figure.subplots(1, 3)
        if tested:
            _draw_roc(roc, tested)
            _draw_confusion(confusion, tested)
        _draw_losses(losses, curves)
        figure.savefig(path, dpi=90)


def save_outcome_overview(tested: Sequence[Mapping[str, Any]], curves: Sequence[Curve], path: Path) -> None:
    """Draw the test rows of `outcome_predictions`, and the losses."""
    with rc_context({"font.size": 9}):
        figure = Figure(figsize=(8, 3.4), layout="constrained")
        results, losses = figure.subplots(1, 2)
        if tested and tested[0]["risk_group"]:
            _draw_survival(results, list({row["case_id"]: row for row in tested}.values()))
        elif tested:
            results.scatter(*([row[name] for row in tested] for name in ("observed", "predicted")), s=8, alpha=0.6)
            results.axline((tested[0]["observed"],) * 2, slope=1, linestyle=":", color="grey")
            results.set(title="Test bags of all folds", xlabel="Observed", ylabel="Predicted")
        _draw_losses(losses, curves)
        figure.savefig(path, dpi=90)


def _draw_survival(axes: Axes, patients: Sequence[Mapping[str, Any]]) -> None:
    for group in sorted({row["risk_group"] for row in patients}):
        follow_up = np.array([(row["observed"], row["event"]) for row in patients if row["risk_group"] == group], float)
        steps = survival_curve(follow_up)
        times, shares = [0, *(step.time for step in steps)], [1, *(step.survival for step in steps)]
        axes.step(times, shares, where="post", label=f"{group} risk, {counted(len(follow_up), 'patient')}")
    axes.set(title="Test patients, each once", xlabel="Time", ylabel="Share without the event", ylim=(0, 1.02))
    axes.legend()


def _draw_roc(axes: Axes, tested: Sequence[Predictions]) -> None:
    classes = tested[0].classes
    for index in range(1 if len(classes) == 2 else 0, len(classes)):
        colour = OKABE_ITO[sorted(classes).index(classes[index]) % len(OKABE_ITO)]
        for predictions in tested:
            labels, probabilities, _ = predictions.labelled()
            if 0 < np.sum(labels == index) < len(labels):
                false_positives, true_positives, _ = roc_curve(labels == index, probabilities[:, index])
                axes.plot(false_positives, true_positives, color=colour, alpha=0.5, linewidth=1)
        axes.plot([], [], color=colour, label=f"{_short(classes[index])} against the rest")
    axes.plot([0, 1], [0, 1], ":", color="grey")
    axes.set(title="Test ROC, one line per fold", xlabel="1 - specificity", ylabel="Sensitivity")
    if len(classes) <= MOST_IN_LEGEND:
        axes.legend(loc="lower right")


def _draw_confusion(axes: Axes, tested: Sequence[Predictions]) -> None:
    classes = tested[0].classes
    counts = np.zeros((len(classes), len(classes)), int)
    for predictions in tested:
        np.add.at(counts, (predictions.labelled()[0], predictions.labelled_calls), 1)
    axes.imshow(counts, cmap="Blues", vmin=0)
    if len(classes) <= MOST_CLASSES_WITH_COUNTS:
        for (row, column), count in np.ndenumerate(counts):
            axes.text(column, row, str(count), ha="center", va="center", c="w" if count > counts.max() / 2 else "k")
        axes.set_xticks(range(len(classes)), map(_short, classes), rotation=0 if len(classes) < 5 else 90)
        axes.set_yticks(range(len(classes)), map(_short, classes))
    axes.set(title="Test slides, once per fold that tests them", xlabel="Predicted", ylabel="Label")


def _short(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…"


def _draw_losses(axes: Axes, curves: Sequence[Curve]) -> None:
    for column, colour, name in (("train_loss", "grey", "training"), ("val_loss", "indigo", "validation")):
        for curve in curves:
            axes.plot(curve["epoch"], np.array(curve[column], float), colour, alpha=0.5, linewidth=1)
        axes.plot([], [], colour, label=name)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(title="Loss, one line per fold", xlabel="Epoch")
    axes.legend()
