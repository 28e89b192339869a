"""Join covariates to what the image says, by a linear model under the experiment's own objective."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from wsi_assets.cohorts.covariates import Value, Values
from wsi_assets.evaluation.weighted import Floats
from wsi_assets.objectives.linear_fit import fit_linear
from wsi_assets.objectives.objective import Objective

_PENALTY, _PENALTY_FOR_CLASSES = 0.01, 1.0
"""The first only keeps weights finite. A few patients' classes are easily separated, which must not make it certain."""


@dataclass(frozen=True)
class Coding:
    """How one covariate becomes inputs. What is missing or unknown counts as the training patients' average."""

    column: str
    mean: float | None = None
    categories: Sequence[str] = ()
    """The commonest comes first. It is the reference, and has no input."""
    shares: Sequence[float] = ()
    span: Sequence[float] = ()
    """The numbers that are no surprise: the training range, widened by half of itself to either side."""

    @classmethod
    def fit(cls, column: str, values: Sequence[Value]) -> Self:
        if numbers := [value for value in values if isinstance(value, float)]:
            margin = (max(numbers) - min(numbers)) / 2
            return cls(column, mean=float(np.mean(numbers)), span=(min(numbers) - margin, max(numbers) + margin))
        counts = Counter(sorted(value for value in values if isinstance(value, str)))
        ranked = counts.most_common()
        return cls(column, None, [name for name, _ in ranked], [count / counts.total() for _, count in ranked])

    @property
    def terms(self) -> list[str]:
        return [self.column] if self.mean is not None else [f"{self.column} = {name}" for name in self.categories[1:]]

    def has_seen(self, value: Value) -> bool:
        return (
            bool(self.span) and self.span[0] <= value <= self.span[1]
            if isinstance(value, float)
            else value in self.categories
        )

    def inputs(self, value: Value) -> list[float]:
        if self.mean is not None:
            return [value if isinstance(value, float) else self.mean]
        return (
            [float(value == name) for name in self.categories[1:]] if value in self.categories else [*self.shares[1:]]
        )


@dataclass(frozen=True)
class CovariateHead:
    """A linear model of the covariates and the image model's outputs, fitted on training patients alone."""

    codings: Sequence[Coding]
    weights: Sequence[Sequence[float]] = ()
    """For each of the covariates' terms, and then for each of the image's outputs, in their own units."""
    bias: Sequence[float] = ()
    scale: Sequence[float] = (1.0, 0.0)

    @classmethod
    def fit(
        cls, objective: Objective, columns: Sequence[str], values: Sequence[Values], image: Floats, targets: Floats
    ) -> Self:
        """`image` must be cross-fitted, since a network's outputs on its own training patients are too good."""
        head = cls([Coding.fit(column, [own[at] for own in values]) for at, column in enumerate(columns)])
        image = image * (np.arange(objective.outputs) < objective.effect_outputs)
        inputs, learnt = head._inputs(values, image), objective.for_loss(targets, targets)
        weights, bias = _solve(objective, inputs, learnt)
        if objective.effect_outputs == 1 and weights[-1, 0] < 0:  # An image that points the wrong way is noise.
            weights, bias = _solve(objective, head._inputs(values, np.zeros_like(image)), learnt)
        scale = objective.output_scale(targets, lambda: inputs @ weights + bias)
        return replace(head, weights=weights.tolist(), bias=bias.tolist(), scale=scale)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**{**stored, "codings": [Coding(**coding) for coding in stored["codings"]]})

    def __call__(self, values: Sequence[Values], image: Floats) -> Floats:
        return np.asarray((self._inputs(values, image) @ self.weights + self.bias) * self.scale[0] + self.scale[1])

    def effects(self, objective: Objective, *, with_image: bool = True) -> Iterator[tuple[str, str, float]]:
        """Yield each term and output with its weight: a log hazard ratio, a log odds ratio or the target's unit."""
        outputs = objective.output_names[: objective.effect_outputs]
        image = ["image"] if len(outputs) == 1 else [f"image: {name}" for name in outputs]
        factor = self.scale[0] if objective.quantity == "value" else 1  # A risk is scaled only to pool folds.
        for term, weights in zip(
            [*(term for own in self.codings for term in own.terms), *image * with_image], self.weights, strict=False
        ):
            yield from ((term, name, weight * factor) for name, weight in zip(outputs, weights, strict=False))

    def _inputs(self, values: Sequence[Values], image: Floats) -> Floats:
        coded = [
            [one for coding, value in zip(self.codings, own, strict=True) for one in coding.inputs(value)]
            for own in values
        ]
        return np.hstack([np.array(coded, float), image])


def _solve(objective: Objective, inputs: Floats, targets: Floats) -> tuple[Floats, Floats]:
    """Fit on standardised inputs, so that their units do not matter. One that never varies gets no weight."""
    centre, spread = inputs.mean(axis=0), np.where(np.ptp(inputs, axis=0) > 0, inputs.std(axis=0), np.inf)
    penalty, standardised = _PENALTY_FOR_CLASSES if objective.classes else _PENALTY, (inputs - centre) / spread
    weights, bias = fit_linear(objective, standardised, targets, penalty=penalty, acting_on=objective.effect_outputs)
    weights = weights / spread[:, None]
    return weights, bias - centre @ weights
