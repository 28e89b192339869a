"""The time to an event, by Cox's partial likelihood. A higher risk is worse."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from wsi_assets.cohorts.follow_up import read_follow_up
from wsi_assets.cohorts.sheet import Sheet, SheetRow
from wsi_assets.cohorts.targets import FollowUp, Target
from wsi_assets.evaluation.weighted import Floats, harrell_c, uno_c
from wsi_assets.objectives.covariate_head import fit_linear
from wsi_assets.objectives.objective import HeldOut, Objective, Question

if TYPE_CHECKING:
    import torch

_FEWEST_EVENTS_TO_JUDGE, _FEWEST_EVENTS_TO_CHOOSE = 3, 10


@dataclass(frozen=True)
class RiskGroups:
    quantiles: Sequence[float]
    """Of the training patients' risks, at even steps."""
    patients: int
    slope: float = 0
    """The log hazard ratio of one unit of risk, among the same patients."""
    hazards: Mapping[str, float] = field(default_factory=dict)
    """By horizon, the cumulative hazard at a risk of 0. The whole curve would tell single patients' times."""

    def __str__(self) -> str:
        survival = f"Survival to {', '.join(self.hazards)} rests on Breslow's baseline hazard. " * bool(self.hazards)
        return f"{survival}High risk is above {np.median(self.quantiles):.3f}, the median"

    def survival(self, risk: float) -> dict[str, float]:
        """Return the probability of being free of the event at each horizon."""
        relative = np.exp(min(self.slope * risk, 100))
        return {horizon: float(np.exp(-hazard * relative)) for horizon, hazard in self.hazards.items()}

    def describe(self, by_fold: Floats, classes: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
        risk = float(by_fold.mean())
        percentile = 100 * float(np.mean(1 + np.sign(risk - np.asarray(self.quantiles)))) / 2
        columns = {"risk": risk, "risk_percentile": percentile, "risk_group": risk_group(percentile)}
        survival = {"survival": self.survival(risk)} if self.hazards else {}
        return columns | survival | {"disagreement": float(by_fold.std())}, []


def horizon_name(horizon: float) -> str:
    return f"{horizon:.10g}"


def risk_group(percentile: float) -> str:
    return "high" if percentile > 50 else "low"


class Survival(Objective):
    """A log hazard is known only up to a constant, so each model's is centred and scaled on its training patients."""

    metrics: ClassVar = {"c_index": harrell_c, "uno_c_index": uno_c}
    calibration = RiskGroups
    quantity = "risk"
    compares_patients = True

    @classmethod
    def read_target(cls, question: Question, sheet: Sheet, cohorts: Sequence[Sequence[SheetRow]]) -> Target:
        *of_time, of_event = map(sheet.column, (*question.time, str(question.event)))
        return read_follow_up(cohorts, of_time, of_event, question.positive)

    def targets(self, labels: Sequence[FollowUp]) -> Floats:
        return np.array(labels, float).reshape(-1, 2)

    def patient_label(self, labels: Sequence[FollowUp]) -> FollowUp:
        return labels[0]

    def strata(self, labels: Mapping[str, FollowUp]) -> dict[str, str]:
        return {patient: "event" if label.event else "censored" for patient, label in labels.items()}

    def cannot_train(self, labels: Sequence[FollowUp]) -> str | None:
        has_event = any(label.event for label in labels)
        return None if has_event else "no event among its training patients. Change the splits, or check `event`"

    def cannot_judge(self, targets: Floats) -> str | None:
        events = int(targets[:, 1].sum())
        return None if events >= _FEWEST_EVENTS_TO_JUDGE else f"Too few events to judge by: {events}."

    def can_choose_by(self, targets: Floats) -> bool:
        return bool(targets[:, 1].sum() >= _FEWEST_EVENTS_TO_CHOOSE)

    def batches(self, order: Sequence[int], targets: Floats, count: int) -> list[np.ndarray]:
        """Deal the events out evenly, since a batch without one teaches nothing."""
        events_first = np.asarray(order)[np.argsort(-targets[list(order), 1], kind="stable")]
        return [events_first[start::count] for start in range(count)]

    def linear_targets(self, targets: Floats) -> Floats:
        """Return the martingale residuals: each event, less the cohort's cumulative hazard until then."""
        times, events = targets.T
        has_passed = times[:, None] >= times
        return np.asarray(events - has_passed @ (events / has_passed.sum(axis=0)))[:, None]

    def loss(self, outputs: "torch.Tensor", targets: Floats) -> "torch.Tensor":
        """The rows are one risk set. Tied times follow Efron."""
        times, moment_of = np.unique(targets[:, 0], return_inverse=True)
        with_event = np.flatnonzero(targets[:, 1])
        with_event = with_event[np.argsort(moment_of[with_event], kind="stable")]
        moments = moment_of[with_event]
        tied_before = (np.arange(len(moments)) - np.searchsorted(moments, moments)) / np.bincount(moments)[moments]

        def by_moment(values: "torch.Tensor", own: np.ndarray) -> "torch.Tensor":
            return values.new_zeros(len(times)).index_add(0, values.new_tensor(own).long(), values)

        risks = outputs[:, 0].double()
        risks = risks - risks.detach().max()
        hazards = risks.exp()
        at_risk = by_moment(hazards, moment_of).flip(0).cumsum(0).flip(0)[moments]
        left = at_risk - hazards.new_tensor(tied_before) * by_moment(hazards[with_event], moments)[moments]
        return ((left + 1e-300).log() - risks[with_event]).sum().to(outputs.dtype) / len(targets)

    def output_scale(self, training: Floats, outputs: Callable[[], Floats]) -> tuple[float, float]:
        risks = outputs()
        spread = float(risks.std()) if np.ptp(risks) else 1.0
        return 1 / spread, -float(risks.mean()) / spread

    def calibrate(self, held_out: HeldOut, *, coverage: float) -> RiskGroups:
        risks = np.array([own.mean() for own in held_out.tested])
        quantiles = np.quantile(risks, (np.arange(200) + 0.5) / 200).tolist()
        times, events = held_out.targets.T
        if not (horizons := [one for one in held_out.horizons if one <= times.max()]):  # Nothing is known beyond.
            return RiskGroups(quantiles, len(risks))
        # A risk that points the wrong way is noise, and everyone then gets the same probability.
        slope = max(0.0, fit_linear(self, risks[:, None], held_out.targets, penalty=1)[0].item())
        moments = times[events == 1]
        steps = np.array([1 / np.exp(slope * risks[times >= moment]).sum() for moment in moments])  # Breslow's.
        hazards = {horizon_name(horizon): float(steps[moments <= horizon].sum()) for horizon in horizons}
        return RiskGroups(quantiles, len(risks), slope, hazards)
