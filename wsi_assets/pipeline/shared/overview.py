"""An experiment at a glance: the picture that Dagster shows of its `metrics`."""

from collections.abc import Sequence
from pathlib import Path

import polars as pl

from wsi_assets.evaluation.kaplan_meier import survival_curve
from wsi_assets.objectives.objective import Objective
from wsi_assets.pipeline.shared.predictions import IS_LABELLED, labelled, pooled_over_folds, read_predictions
from wsi_assets.reports import figures
from wsi_assets.reports.charts import Exhibit
from wsi_assets.reports.printing import print_figures
from wsi_assets.reports.survival import kaplan_meier


def draw_overview(folder: Path, objective: Objective, unit: str, curves: Sequence[Path]) -> None:
    """Write `plot.png` beside the folder's predictions. `curves` are the folds' files of losses."""
    level = "patient" if objective.quantity == "risk" else unit
    by_fold = read_predictions(folder, objective).filter(IS_LABELLED, part="test", level=level)
    whose = f"the test {level}s of all folds, each counted once"
    charts = _of_the_task(by_fold, objective, whose) if len(by_fold) else []
    epochs = [
        row | {"fold": fold} for fold, path in enumerate(curves) for row in pl.read_parquet(path, glob=False).to_dicts()
    ]
    charts.append(figures.losses(epochs))
    if drawn := [chart.figure for chart in charts if chart and chart.figure]:
        print_figures(drawn, folder / "plot.png", footnote=charts[0].caption, dpi=110)


def _of_the_task(by_fold: pl.DataFrame, objective: Objective, whose: str) -> list[Exhibit]:
    pooled = pooled_over_folds(by_fold, objective)
    if classes := objective.classes:
        rows = pooled.to_dicts()
        return [figures.roc(rows, classes, whose, sorted(classes)), figures.confusion(rows, classes, "")]
    if objective.quantity == "value":
        return [figures.against_observed(pooled.to_dicts(), "value", f"Of {whose}.")]
    steps = [
        {"risk_group": group} | step
        for (group,), own in pooled.group_by("risk_group")
        for step in survival_curve(labelled(own, objective).targets)
    ]
    return [kaplan_meier(steps, "Time", f"Of {whose}.")]
