"""Join covariates to what the image says, by a linear model under the experiment's own objective."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from wsi_assets.cohorts.clinical import Value, Values
from wsi_assets.evaluation.weighted import Floats
from wsi_assets.grouping import grouped
from wsi_assets.objectives.objective import Objective

_PENALTY = 1.0
"""As if each effect, for a standard deviation of its covariate, were known beforehand to be 0, give or take 1."""
FEWEST_IN_CATEGORY, RARE = 5, "(rare)"
"""A model is handed on, so it names no category that fewer patients have. Such a text may tell who they are."""


def common_categories(values: Iterable[tuple[str, Value]]) -> set[str]:
    """Return those that a model may name, given pairs of a patient and a value."""
    counts = Counter(value for _, value in set(values) if isinstance(value, str))
    return {name for name, count in counts.items() if count >= FEWEST_IN_CATEGORY}


def with_rare_pooled(values: Sequence[Values], patients: Sequence[str]) -> list[Values]:
    common = [common_categories(zip(patients, column, strict=True)) for column in zip(*values, strict=True)]
    return [
        tuple(
            RARE if isinstance(one, str) and one not in named else one for one, named in zip(own, common, strict=True)
        )
        for own in values
    ]


def fit_linear(
    objective: Objective, inputs: Floats, targets: Floats, *, penalty: float, acting_on: int | None = None
) -> tuple[Floats, Floats]:
    """Return the weights [inputs, outputs] and the bias.

    They minimise the summed loss plus `penalty` times half the squared weights. The targets are from `for_loss`. With
    `acting_on`, only so many of the first outputs get weights.
    """
    import torch

    rows = torch.from_numpy(np.ascontiguousarray(inputs, float))
    weights, bias = rows.new_zeros(rows.shape[1], objective.outputs), rows.new_zeros(objective.outputs)
    acts = torch.arange(objective.outputs) < (acting_on or objective.outputs)
    optimiser = torch.optim.LBFGS(
        [weights.requires_grad_(), bias.requires_grad_()],
        max_iter=300,
        history_size=20,
        tolerance_change=1e-12,
        line_search_fn="strong_wolfe",
    )

    def penalised_loss() -> torch.Tensor:
        optimiser.zero_grad()
        ridge = penalty * weights.square().sum() / (2 * len(rows))
        loss = objective.loss(rows @ (weights * acts) + bias, targets) + ridge
        loss.backward()
        return loss

    optimiser.step(penalised_loss)
    return weights.detach().numpy(), bias.detach().numpy()


@dataclass(frozen=True)
class Coding:
    """How one covariate becomes inputs.

    What is missing counts as the training patients' average. So does an unknown category, unless there were rare ones.
    """

    column: str
    mean: float | None = None
    categories: Sequence[str] = ()
    """The commonest comes first, and has no input."""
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

    def effects(self, weights: Iterator[Floats], reference: str | None) -> Iterator[tuple[str, Floats]]:
        """Take its own weights, and yield its terms. Without a patient of the reference, no category has an effect."""
        if self.mean is not None:
            yield self.column, next(weights)
        of: dict[str, Floats] = {name: next(weights) if at else np.zeros(1) for at, name in enumerate(self.categories)}
        if reference is not None and (base := of.pop(reference, None)) is not None:
            yield from ((f"{self.column} = {name}", own - base) for name, own in of.items())

    def has_seen(self, value: Value) -> bool:
        if isinstance(value, float):
            return bool(self.span) and self.span[0] <= value <= self.span[1]
        return value in self.categories

    def inputs(self, value: Value) -> list[float]:
        if self.mean is not None:
            return [value if isinstance(value, float) else self.mean]
        category = RARE if value is not None and value not in self.categories else value
        if category not in self.categories:
            return [*self.shares[1:]]
        return [float(category == name) for name in self.categories[1:]]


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
        from scipy.linalg import block_diag

        by_column = list(zip(*values, strict=True))
        head = cls(list(map(Coding.fit, columns, by_column)))
        inputs, learnt = head._inputs(values, image), objective.for_loss(targets, targets)
        of_covariates = list(map(_basis, head.codings, by_column))
        of_image = np.diag([1 / own.std() if np.ptp(own) else 0 for own in image.T])[:, : objective.effect_outputs]
        weights, bias = _solve(objective, inputs, block_diag(*of_covariates, of_image), learnt)
        if np.trace(weights[-objective.outputs :]) < 0:  # An image that points the wrong way is noise.
            weights, bias = _solve(objective, inputs, block_diag(*of_covariates, 0 * of_image), learnt)
        scale = objective.output_scale(targets, lambda: inputs @ weights + bias)
        return replace(head, weights=weights.tolist(), bias=bias.tolist(), scale=scale)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**{**stored, "codings": [Coding(**coding) for coding in stored["codings"]]})

    def __call__(self, values: Sequence[Values], image: Floats) -> Floats:
        return np.asarray((self._inputs(values, image) @ self.weights + self.bias) * self.scale[0] + self.scale[1])

    def effects(
        self, objective: Objective, *, with_image: bool = True, among: Sequence["CovariateHead"] = ()
    ) -> Iterator[tuple[str, str, float]]:
        """Yield each term and output with its weight: a log hazard ratio, a log odds ratio or the target's unit.

        A category's is against the commonest one `among` all the folds' heads, so that their weights can be averaged.
        """
        outputs, weights = objective.output_names[: objective.effect_outputs], iter(np.array(self.weights))
        references = map(_commonest, zip(*(head.codings for head in among or [self]), strict=True))
        terms = [term for own in zip(self.codings, references, strict=True) for term in own[0].effects(weights, own[1])]
        image = ["image"] if len(outputs) == 1 else [f"image: {name}" for name in outputs]
        factor = self.scale[0] if objective.quantity == "value" else 1  # A risk is scaled only to average folds.
        for term, own in (*terms, *zip(image * with_image, weights, strict=False)):
            yield from ((term, name, float(weight * factor)) for name, weight in zip(outputs, own, strict=False))

    def _inputs(self, values: Sequence[Values], image: Floats) -> Floats:
        coded = [
            [one for coding, value in zip(self.codings, own, strict=True) for one in coding.inputs(value)]
            for own in values
        ]
        return np.hstack([np.array(coded, float), image])


def _commonest(codings: Sequence[Coding]) -> str | None:
    """Return the commonest of the categories that the most folds trained on."""
    shares = grouped(pair for coding in codings for pair in zip(coding.categories, coding.shares, strict=True))
    return max(sorted(shares), key=lambda name: (len(shares[name]), sum(shares[name])), default=None)


def _basis(coding: Coding, values: Sequence[Value]) -> Floats:
    """Map a covariate's inputs to the quantities whose weights are penalised, so that its units do not matter.

    What is rare is penalised as if half the patients had it. Its own tiny spread would let its weight run away.
    """
    if coding.mean is None:  # Each category gets a quantity, so that the fit favours no reference.
        others = max(0, len(coding.categories) - 1)
        return np.asarray(2**0.5 * np.hstack([-np.ones((others, 1)), np.eye(others)]))
    numbers = np.array([value for value in values if isinstance(value, float)])
    steps = numbers - np.quantile(numbers, 0.5, method="lower")
    spread = max(numbers.std(), np.sqrt(np.square(steps[steps != 0]).mean()) / 2) if steps.any() else np.inf
    return np.array([[1 / spread]])


def _solve(objective: Objective, inputs: Floats, basis: Floats, targets: Floats) -> tuple[Floats, Floats]:
    centre = inputs.mean(axis=0)
    quantities = (inputs - centre) @ basis
    fit = partial(fit_linear, objective, quantities, targets, acting_on=objective.effect_outputs)
    weights, bias = fit(penalty=_PENALTY)
    if objective.quantity == "value":  # Its loss takes all of the target's variance for noise. Only what is left is.
        weights, bias = fit(penalty=_PENALTY * float(np.var(targets - (quantities @ weights)[:, 0])))
    return basis @ weights, bias - centre @ basis @ weights
