"""Hazard and odds ratios, by statsmodels, with the log-rank test and those of proportional hazards and interaction."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from wsi_assets.evaluation.judging import (
    FEWEST_CASES,
    FEWEST_GROUPS,
    FEWEST_TO_COMPARE,
    Z_95,
    Estimate,
    for_groups,
    for_shared_training,
    two_sided_p,
)
from wsi_assets.evaluation.weighted import Floats, kaplan_meier

_SOLVER = {"method": "minimize", "min_method": "trust-exact", "gtol": 1e-8, "disp": False}
"""Newton's plain steps overshoot where an effect is strong."""
_RUNAWAY_ERROR = 20
"""The standard error, for one s.d. of its input, of a coefficient that is on its way to infinity."""
_RUNAWAY = "It has no finite estimate, as when a category has no event, or nothing else."
_REDUNDANT = "It does not vary within a fold, or only as the terms before it do."


class Ratio(NamedTuple):
    """A coefficient and its standard error, or a note on why there is none."""

    log: float = np.nan
    error: float = np.nan
    p_proportional: float | None = None
    note: str | None = None
    widening: float = 1
    """The factor by which the error allows for held-out sites and shared training."""

    @property
    def logged(self) -> Estimate:
        reach = Z_95 * self.error
        return Estimate(note=self.note) if self.note else Estimate(self.log, self.log - reach, self.log + reach)

    @property
    def estimate(self) -> Estimate:
        return self.logged if self.note else Estimate(*np.exp(np.array(self.logged[:3])).tolist())

    @property
    def p_value(self) -> float | None:
        return None if self.note else two_sided_p(self.log / self.error)


class Fit(NamedTuple):
    ratios: list[Ratio]
    patients: int
    events: int
    p_proportional: float | None = None
    """Of all terms together."""


@dataclass(frozen=True)
class Patients:
    """Held-out patients, each once."""

    outcomes: Floats
    """A time and an event flag for each, or else 0 or 1."""
    folds: np.ndarray
    """Each fold has its own baseline, since the predictions of different folds are not on one scale."""
    groups: np.ndarray | None = None
    """Their sites, where whole sites were held out."""

    @classmethod
    def of(cls, outcomes: Floats, folds: Iterable[int], ids: Iterable[str], groups: Mapping[str, str]) -> Self:
        return cls(outcomes, np.array(list(folds)), np.array([groups.get(one, one) for one in ids]) if groups else None)

    @property
    def events(self) -> Floats:
        return self.outcomes[:, 1] if self.outcomes.ndim == 2 else self.outcomes

    def where(self, chosen: np.ndarray) -> "Patients":
        return Patients(self.outcomes[chosen], self.folds[chosen], None if self.groups is None else self.groups[chosen])

    def fit(self, inputs: Floats, *, predicted: int = 0, within: np.ndarray | None = None) -> Fit:
        """Fit Cox's or a logistic model to those whose inputs [patients, terms] hold no NaN.

        The first `predicted` inputs are the folds' own predictions, whose intervals allow for their shared training.
        `within` names each patient's stratum, which divides their fold further. In a logistic model it only adds an
        intercept, since one for each small part of a fold would inflate the ratios.
        """
        if within is not None and self.outcomes.ndim == 1:
            fit = self.fit(np.c_[inputs, within[:, None] == np.unique(within)[1:]], predicted=predicted)
            return fit._replace(ratios=fit.ratios[: inputs.shape[1]])
        shared = predicted if len(set(self.folds)) > 1 else 0
        strata = self.folds if within is None else np.unique(np.c_[self.folds, within], axis=0, return_inverse=True)[1]
        is_complete = np.asarray(np.isfinite(inputs).all(axis=1))
        complete, inputs = replace(self, folds=strata).where(is_complete), inputs[is_complete]
        counts = len(inputs), int(complete.events.sum())
        tells = complete._in_a_fold_that_tells()
        judged, inputs = complete.where(tells), inputs[tells]
        cases = judged.events.sum() if self.outcomes.ndim == 2 else min(judged.events.sum(), (1 - judged.events).sum())
        if cases < max(FEWEST_TO_COMPARE, 2 * inputs.shape[1]):
            note = f"Too few {'events' if self.outcomes.ndim == 2 else 'patients of a class'} for it: {cases:.0f}."
            return Fit([Ratio(note=note)] * inputs.shape[1], *counts)
        with warnings.catch_warnings(action="ignore"):  # A coefficient that runs away is told by its error.
            found, overall = judged._ratios(inputs, shared)
        return Fit([found.get(term, Ratio(note=_REDUNDANT)) for term in range(inputs.shape[1])], *counts, overall)

    def high_against_low(self, is_high: np.ndarray) -> dict[str, Estimate]:
        """Return the risk groups' hazard ratio and log-rank test. Both are within folds, and are widened alike."""
        from statsmodels.duration.survfunc import survdiff  # Slow to import.

        (ratio,) = self.fit(np.asarray(is_high, float)[:, None], predicted=1).ratios
        found = {"hazard_ratio": ratio.estimate}
        if ratio.note in {None, _RUNAWAY} and min(is_high.sum(), (~is_high).sum()) >= FEWEST_CASES:
            with suppress(np.linalg.LinAlgError):  # The groups were never at risk together.
                z = float(survdiff(*self.outcomes.T, is_high, strata=self.folds)[0]) ** 0.5
                # A group with no event leaves no ratio, and so nothing shows how the sites differ.
                widening = for_shared_training(z) if ratio.note and len(set(self.folds)) > 1 else ratio.widening
                found |= {"log_rank": Estimate(z**2), "log_rank_p": Estimate(two_sided_p(z / widening))}
        return found

    def _in_a_fold_that_tells(self) -> np.ndarray:
        """A fold with no event, or with one class, says nothing of any ratio."""
        has_event = np.isin(self.folds, self.folds[self.events == 1])
        return has_event if self.outcomes.ndim == 2 else has_event & np.isin(self.folds, self.folds[self.events == 0])

    def _ratios(self, inputs: Floats, predicted: int) -> tuple[dict[int, Ratio], float | None]:
        """Return those of the terms that add something, and the overall test of proportional hazards."""
        of_folds = np.asarray(self.folds[:, None] == np.unique(self.folds), float)
        if not (terms := _independent(inputs, of_folds)):
            return {}, None
        spreads = inputs[:, terms].std(axis=0)
        fitted, scores = self._fitted((inputs[:, terms] - inputs[:, terms].mean(axis=0)) / spreads, of_folds)
        sizes, directions = np.linalg.eigh(-fitted.model.hessian(fitted.params))
        covariance = (directions / np.maximum(sizes, 1e-12) @ directions.T)[: len(terms)]
        errors, without_each = np.sqrt(covariance.diagonal()), self._sums_by_group(scores @ covariance.T)
        finite = np.flatnonzero(errors < _RUNAWAY_ERROR)
        each, overall = self._proportionality(fitted, covariance, finite)
        found = dict.fromkeys(terms, Ratio(note=_RUNAWAY))
        for at, p_proportional in zip(finite, each, strict=True):
            log, error = fitted.params[at], errors[at]
            widening = for_groups(without_each[:, at], error)
            # A fluke of the sites is learnt and found again too, so the two factors multiply.
            widening *= for_shared_training(log / error / widening) if terms[at] < predicted else 1
            found[terms[at]] = Ratio(
                float(log / spreads[at]), float(widening * error / spreads[at]), p_proportional, widening=widening
            )
        return found, overall

    def _fitted(self, inputs: Floats, of_folds: Floats) -> tuple[Any, Floats]:
        """Return the model, and each patient's part of its gradient."""
        from statsmodels.discrete.discrete_model import Logit  # Slow to import.
        from statsmodels.duration.hazard_regression import PHReg

        if self.outcomes.ndim == 1:
            fitted = Logit(self.outcomes, np.hstack([inputs, of_folds]), check_rank=False).fit(**_SOLVER)
            return fitted, fitted.model.score_obs(fitted.params)
        fitted = PHReg(self.outcomes[:, 0], inputs, self.events, strata=self.folds, ties="efron").fit(**_SOLVER)
        return fitted, np.nan_to_num(fitted.score_residuals)

    def _sums_by_group(self, pulls: Floats) -> Floats:
        """Return how far each group pulls each coefficient, which stands in for a fit without that group."""
        names = () if self.groups is None else np.unique(self.groups)
        sums = [pulls[self.groups == name].sum(axis=0) for name in names if len(names) >= FEWEST_GROUPS]
        return np.reshape(sums, (-1, pulls.shape[1]))

    def _proportionality(
        self, fitted: Any, covariance: Floats, terms: np.ndarray
    ) -> tuple[Sequence[float | None], float | None]:
        """Grambsch and Therneau's test of Schoenfeld's residuals against Kaplan-Meier's scale of time."""
        with_event = self.events == 1
        if self.outcomes.ndim == 1 or not len(terms) or not np.ptp(self.outcomes[with_event, 0]):
            return [None] * len(terms), None
        moments = kaplan_meier(*self.outcomes.T).evaluate(self.outcomes[with_event, 0])
        moments, covariance = moments - moments.mean(), covariance[np.ix_(terms, terms)]
        trends = moments @ fitted.schoenfeld_residuals[np.ix_(with_event, terms)]
        scale = len(moments) / (moments @ moments)
        each = [_chi_squared_p(one, 1) for one in scale * (covariance @ trends) ** 2 / covariance.diagonal()]
        return each, _chi_squared_p(scale * trends @ covariance @ trends, len(terms))


def interaction(ratios: Sequence[Ratio]) -> float | None:
    """Return the p-value of Wald's test that one ratio holds in all these subgroups, of those that have one."""
    known = [ratio for ratio in ratios if not ratio.note]
    if len(known) < 2:
        return None
    logs, weights = np.array([(ratio.log, ratio.error**-2) for ratio in known]).T
    return _chi_squared_p(weights @ (logs - np.average(logs, weights=weights)) ** 2, len(known) - 1)


def _chi_squared_p(statistic: float, freedom: int) -> float:
    from scipy.special import chdtrc  # Slow to import, and planning does not need it.

    return float(chdtrc(freedom, max(statistic, 0)))


def _independent(inputs: Floats, of_folds: Floats) -> list[int]:
    """Return the terms that the folds and the earlier terms do not give away."""
    kept: list[int] = []
    scaled = (inputs - inputs[0]) / np.where(np.ptp(inputs, axis=0), np.ptp(inputs, axis=0), 1)
    for term in range(inputs.shape[1]):
        design = np.hstack([of_folds, scaled[:, [*kept, term]]])
        if np.linalg.matrix_rank(design, tol=1e-6) == design.shape[1]:
            kept.append(term)
    return kept
