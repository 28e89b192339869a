"""An experiment at a glance: the picture that Dagster shows of its `metrics`."""

from collections.abc import Sequence
from pathlib import Path

import polars as pl

from wsi_assets.engine.database import Row
from wsi_assets.evaluation.kaplan_meier import survival_curve
from wsi_assets.objectives.objective import Objective
from wsi_assets.objectives.survival import risk_group
from wsi_assets.pipeline.shared.stored_predictions import pooled_over_folds, read_predictions, with_calls
from wsi_assets.reports import figures
from wsi_assets.reports.charts import Exhibit
from wsi_assets.reports.printing import print_figures


def draw_overview(folder: Path, objective: Objective, unit: str, curves: Sequence[Path]) -> None:
    """Write `plot.png` beside the folder's predictions. `curves` are the folds' files of losses."""
    level = "patient" if objective.quantity == "risk" else unit
    by_fold = read_predictions(folder, objective).filter(part="test", level=level)
    whose = f"the test {level}s of all folds, each counted once"
    charts = _of_the_task(by_fold, objective, whose) if len(by_fold) else []
    epochs = [
        row | {"fold": fold} for fold, path in enumerate(curves) for row in pl.read_parquet(path, glob=False).to_dicts()
    ]
    charts.append(figures.losses(epochs))
    if drawn := [chart.figure for chart in charts if chart and chart.figure]:
        print_figures(drawn, folder / "plot.png", footnote=charts[0].caption, dpi=110)


def _of_the_task(by_fold: pl.DataFrame, objective: Objective, whose: str) -> list[Exhibit]:
    pooled = pooled_over_folds(by_fold)
    if classes := objective.classes:
        rows = [*_with_classes(pooled.with_columns(fold=None), classes), *_with_classes(by_fold, classes)]
        return [figures.roc(rows, classes, whose, sorted(classes)), figures.confusion(rows[: len(pooled)], classes, "")]
    if objective.quantity == "value":
        points = pooled.select(x="target_0", y="predicted_0").to_dicts()
        return [figures.against_observed(points, "value", f"Of {whose}.")]
    groups = pooled.group_by(pl.Series("risk_group", map(risk_group, pooled["risk_percentile"])))
    steps = [
        {"risk_group": group} | step._asdict()
        for (group,), own in groups
        for step in survival_curve(own["target_0", "target_1"].to_numpy())
    ]
    return [figures.kaplan_meier(steps, "Time", f"Of {whose}.")]


def _with_classes(rows: pl.DataFrame, classes: Sequence[str]) -> list[Row]:
    calls = with_calls(rows).predicted.argmax(axis=1)
    rows = rows.select("fold", "target_0", probabilities=pl.concat_list("^predicted_.*$"), call=pl.Series(calls))
    return [
        row | {"label": classes[int(row["target_0"])], "predicted": classes[row["call"]]} for row in rows.to_dicts()
    ]
