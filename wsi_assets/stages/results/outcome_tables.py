"""Lay predicted numbers and risks out as the rows of `outcome_predictions`."""

from collections.abc import Iterator, Mapping

from wsi_assets.evaluation.weighted import Floats
from wsi_assets.objectives.objective import Calibration, FollowUp
from wsi_assets.stages.experiment.scope import Example
from wsi_assets.store.tables import Row

_SET_BY_CALIBRATION = {
    "low": "interval_low",
    "high": "interval_high",
    "risk_percentile": "risk_percentile",
    "risk_group": "risk_group",
}


def outcome_rows(fold: int, bags: Mapping[Example, Floats], calibration: Calibration, *, unit: str) -> Iterator[Row]:
    """Yield one fold's rows. `calibration` must come from that fold's own training patients."""
    for example, prediction in bags.items():
        described, _ = calibration.describe(prediction[None], ())
        observed, event = example.label if isinstance(example.label, FollowUp) else (example.label, None)
        yield {
            "fold": fold,
            "cohort": example.cohort,
            "case_id": example.case_id,
            "slide_id": example.slide_id if unit == "slide" else None,
            "part": example.part,
            "predicted": prediction.item(),
            "observed": observed,
            "event": event,
            **{column: described.get(name) for column, name in _SET_BY_CALIBRATION.items()},
        }
