"""The rows that only survival has: its probabilities, how well they hold, and its curves."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import polars as pl

from wsi_assets.engine.database import Row
from wsi_assets.evaluation import survival
from wsi_assets.evaluation.judging import Estimate, Sample
from wsi_assets.evaluation.ratios import Patients
from wsi_assets.objectives.objective import Calibration
from wsi_assets.objectives.survival import RiskGroups, Survival, horizon_name
from wsi_assets.pipeline.shared.metric_rows import estimate_rows
from wsi_assets.pipeline.shared.predictions import IS_LABELLED, IS_TESTED, each_once, sample_of

_PATIENT_IN_FOLD = ("fold", "cohort", "part", "case_id")


def survival_probabilities(predictions: pl.DataFrame, calibrations: Sequence[Calibration]) -> list[Row]:
    """Each fold's risks go through its own baseline hazard."""
    return [
        {name: row[name] for name in _PATIENT_IN_FOLD} | {"horizon": float(horizon), "probability": probability}
        for fold, calibration in enumerate(calibrations)
        if isinstance(calibration, RiskGroups)
        for row in predictions.filter(fold=fold, level="patient").to_dicts()
        for horizon, probability in calibration.survival(row["value"]).items()
    ]


def survival_rows(predictions: pl.DataFrame, folder: Path, groups: Mapping[str, str]) -> Iterator[tuple[str, Row]]:
    """Yield each row with its table. `folder` is the artefact that holds these predictions."""
    path = folder / "survival_probabilities.parquet"
    held_out = predictions.filter(IS_LABELLED, level="patient").remove(part="train")
    for (cohort, part), rows in held_out.group_by("cohort", "part", maintain_order=True):
        found = list(_of_risk_groups(rows, groups))
        if path.exists():
            tested = rows.filter(IS_TESTED).join(pl.read_parquet(path, glob=False), _PATIENT_IN_FOLD)
            for (horizon,), own in tested.sort(*_PATIENT_IN_FOLD, "horizon").group_by("horizon", maintain_order=True):
                found += _of_horizon(sample_of(own.with_columns(value="probability"), Survival(), groups), horizon)
        yield from ((table, {"cohort": cohort, "part": part} | row) for table, row in found)


def _of_risk_groups(rows: pl.DataFrame, groups: Mapping[str, str]) -> Iterator[tuple[str, Row]]:
    sample, once = sample_of(rows, Survival(), groups), each_once(rows, Survival())
    follow_up, names = sample.rows.targets, once["risk_group"].to_numpy()
    for name in np.unique(names):
        for step in survival.survival_curve(follow_up[names == name]):
            yield "survival_curves", {"risk_group": name} | step
    found = Patients.of(follow_up, once["fold"], once["case_id"], sample.groups).high_against_low(names == "high")
    yield from _metric_rows(sample, {"median_follow_up": survival.median_follow_up(follow_up)} | found)


def _of_horizon(sample: Sample, horizon: float) -> Iterator[tuple[str, Row]]:
    found = survival.horizon_estimates(sample, horizon)
    yield from _metric_rows(sample, {f"{name}_at_{horizon_name(horizon)}": own for name, own in found.items()})
    if survival.cannot_judge_at(sample.rows.targets, horizon):
        return
    for name, curve in (("calibration", survival.calibration_curve), ("decision", survival.decision_curve)):
        for point in curve(sample.rows.targets, sample.rows.predicted[:, 0], horizon):
            yield "horizon_curves", {"horizon": horizon, "curve": name} | point


def _metric_rows(sample: Sample, found: Mapping[str, Estimate]) -> Iterator[tuple[str, Row]]:
    return (("all_metrics", {"kind": "pooled", "level": "patient"} | row) for row in estimate_rows(sample, found))
