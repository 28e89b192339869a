"""The rows that only survival has: its probabilities, how well they hold, and its curves.

Planning imports this, so what needs SciPy is imported where it is used.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import polars as pl

from wsi_assets.engine.database import Row
from wsi_assets.evaluation.judging import Estimate, Sample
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


def survival_tables(predictions: pl.DataFrame, folder: Path, groups: Mapping[str, str]) -> dict[str, list[Row]]:
    """`folder` is the artefact that holds these predictions."""
    tables: dict[str, list[Row]] = {"all_metrics": [], "survival_curves": [], "horizon_curves": []}
    held_out = predictions.filter(IS_LABELLED, level="patient").remove(part="train")
    for (cohort, part), rows in held_out.group_by("cohort", "part", maintain_order=True):
        _add_risk_groups(tables, {"cohort": cohort, "part": part}, rows, groups)
    if (path := folder / "survival_probabilities.parquet").exists():
        tested = held_out.filter(IS_TESTED).join(pl.read_parquet(path, glob=False), _PATIENT_IN_FOLD)
        for (cohort, part, horizon), rows in tested.sort(*_PATIENT_IN_FOLD, "horizon").group_by(
            "cohort", "part", "horizon", maintain_order=True
        ):
            sample = sample_of(rows.with_columns(value="probability"), Survival(), groups)
            _add_horizon(tables, {"cohort": cohort, "part": part}, sample, horizon)
    return tables


def _add_risk_groups(tables: dict[str, list[Row]], where: Row, rows: pl.DataFrame, groups: Mapping[str, str]) -> None:
    from wsi_assets.evaluation.kaplan_meier import median_follow_up, survival_curve
    from wsi_assets.evaluation.ratios import Patients

    sample, once = sample_of(rows, Survival(), groups), each_once(rows, Survival())
    names = once["risk_group"].to_numpy()
    for name in np.unique(names):
        steps = survival_curve(sample.rows.targets[names == name])
        tables["survival_curves"] += [where | {"risk_group": name} | step for step in steps]
    found = {"median_follow_up": median_follow_up(sample.rows.targets)}
    patients = Patients.of(sample.rows.targets, once["fold"], once["case_id"], sample.groups)
    tables["all_metrics"] += _metric_rows(where, sample, found | patients.high_against_low(names == "high"))


def _add_horizon(tables: dict[str, list[Row]], where: Row, sample: Sample, horizon: float) -> None:
    from wsi_assets.evaluation.horizons import calibration_curve, cannot_judge_at, decision_curve, horizon_estimates

    found = {f"{name}_at_{horizon_name(horizon)}": own for name, own in horizon_estimates(sample, horizon).items()}
    tables["all_metrics"] += _metric_rows(where, sample, found)
    if cannot_judge_at(sample.rows.targets, horizon):
        return
    for name, curve in (("calibration", calibration_curve), ("decision", decision_curve)):
        points = curve(sample.rows.targets, sample.rows.predicted[:, 0], horizon)
        tables["horizon_curves"] += [where | {"horizon": horizon, "curve": name} | point for point in points]


def _metric_rows(where: Row, sample: Sample, found: Mapping[str, Estimate]) -> list[Row]:
    return [where | {"kind": "pooled", "level": "patient"} | row for row in estimate_rows(sample, found)]
