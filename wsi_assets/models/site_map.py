"""The directions in which sites and scanners move features, and the linear map that shrinks them.

With S the scatter of those directions, standardised features are multiplied by (I + S)^-1/2. Centring each site would
not do: where a site holds one class it removes the class, and a new site has no centre before its first scans.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from wsi_assets.evaluation.weighted import Floats
from wsi_assets.grouping import grouped
from wsi_assets.recipes import FEWEST_SITES

UNKNOWN_SITE = ""
STRENGTHS = (0.0, 1.0, 3.0, 10.0, 30.0, 100.0)
_USUAL_STRENGTH = 30.0
_SCANNER_STRENGTH = 100.0
_FOLDS, _RIDGE = 5, 1.0
_LEAST_SHRINKING = 0.01


class SiteMap(nn.Module):
    """It measures a patch along a few axes, and takes part of that away. A new one changes nothing."""

    axes: torch.Tensor
    origin: torch.Tensor
    removed: torch.Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        for name, shape in (("axes", (width, 0)), ("origin", (0,)), ("removed", (0, width))):
            self.register_buffer(name, torch.zeros(shape), persistent=False)

    def __len__(self) -> int:
        return len(self.origin)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return features - (features @ self.axes - self.origin) @ self.removed if len(self) else features

    def then(self, axes: torch.Tensor, origin: torch.Tensor, removed: torch.Tensor) -> None:
        """Apply a further map to what this one gives."""
        if len(origin):
            taken = self.removed @ axes
            self.register_buffer("axes", torch.cat([self.axes, axes - self.axes @ taken], dim=1))
            self.register_buffer("origin", torch.cat([self.origin, origin - self.origin @ taken]))
            self.register_buffer("removed", torch.cat([self.removed, removed]))

    def take_from(self, checkpoint: Mapping[str, torch.Tensor]) -> None:
        if "site_map.axes" in checkpoint:
            self.then(*(checkpoint[f"site_map.{name}"] for name in ("axes", "origin", "removed")))


class Shifts(NamedTuple):
    """How far each of some sites, or each of some rescans, has moved the features, and how much each counts."""

    rows: Floats
    weights: Floats

    def scatter(self) -> Floats:
        return np.asarray(self.rows.T * (self.weights / (self.weights.sum() or 1)) @ self.rows)

    def __or__(self, other: "Shifts") -> "Shifts":
        return Shifts(np.vstack([self.rows, other.rows]), np.append(self.weights, other.weights))


def site_weights(sites: Sequence[str]) -> Floats:
    """A site counts as the root of its size, since its slides repeat one another in part."""
    _, site_of, sizes = np.unique(sites, return_inverse=True, return_counts=True)
    return np.asarray(sizes[site_of] ** -0.5)


def site_shifts(means: Floats, classes: Sequence[str], sites: Sequence[str], patients: Sequence[str]) -> Shifts:
    """Take each slide about the mean of its own class, so that biology is not counted as site.

    A site of one patient is left out: its shift would be their features, and a model is handed on.
    """
    weights, residuals = site_weights(sites), means.copy()
    for own in _positions(classes).values():
        residuals[own] -= np.average(means[own], axis=0, weights=weights[own])
    known = (own for site, own in _positions(sites).items() if site != UNKNOWN_SITE)
    of_sites = [own for own in known if len({patients[at] for at in own}) > 1]
    rows = np.reshape([residuals[own].mean(axis=0) for own in of_sites], (-1, means.shape[1]))
    return Shifts(rows, np.array([weights[own].sum() for own in of_sites]))


@dataclass(frozen=True)
class TrainingSlides:
    """One row for each training bag."""

    means: Floats
    classes: Sequence[str]
    """Or what stands for them, such as a number's quantiles."""
    sites: Sequence[str]
    patients: Sequence[str]
    targets: Floats
    """What a linear model should give."""
    weights: Floats

    def shifts(self, rows: Sequence[int] | range) -> Shifts:
        classes, sites, patients = ([own[at] for at in rows] for own in (self.classes, self.sites, self.patients))
        return site_shifts(self.means[rows], classes, sites, patients)


class Fitted(NamedTuple):
    """A row of `site_maps`."""

    sites: int
    reference_sites: int
    rescans: int
    strength: float
    directions: int


def fit_site_map(
    site_map: SiteMap, slides: TrainingSlides, reference: Shifts, rescans: Shifts, *, spread: Floats
) -> Fitted:
    """Extend `site_map`, which may already be that of a model to start from."""

    def mapped(rows: Floats) -> Floats:
        return np.asarray(site_map(torch.from_numpy(rows).float()).double().numpy())

    def standardised(shifts: Floats) -> Floats:
        return np.asarray((mapped(shifts) - mapped(np.zeros((1, len(spread))))) / spread)

    centre = slides.means.mean(axis=0, keepdims=True)
    means = standardised(slides.means - centre)
    reference, rescans = (one._replace(rows=standardised(one.rows)) for one in (reference, rescans))
    # The map acts only within the span of these rows, which for wide features is far smaller than the whole.
    span = np.linalg.qr(np.vstack([means, reference.rows, rescans.rows]).T).Q
    slides = replace(slides, means=means @ span)
    reference, rescans = (one._replace(rows=one.rows @ span) for one in (reference, rescans))

    of_scanners = _SCANNER_STRENGTH * rescans.scatter()
    strength, own = choose_strength(slides, reference, of_scanners), slides.shifts(range(len(means)))
    sizes, directions = np.linalg.eigh(strength * (own | reference).scatter() + of_scanners)
    shrinking = 1 - (1 + sizes.clip(0)) ** -0.5
    matter = shrinking > _LEAST_SHRINKING
    directions = span @ directions[:, matter]
    axes, removed = directions / spread[:, None], (directions * shrinking[matter]).T * spread
    site_map.then(*(torch.from_numpy(one).float() for one in (axes, mapped(centre)[0] @ axes, removed)))
    return Fitted(len(own.rows), len(reference.rows), len(rescans.rows), strength, int(matter.sum()))


def choose_strength(slides: TrainingSlides, reference: Shifts, of_scanners: Floats) -> float:
    """Return the strength under which a ridge regression best predicts the training sites that it did not see.

    Shrinking features by (I + S)^-1/2 is the same as adding w'Sw to the penalty on their weights w. Scanners get no
    say: every training site may have used the same one, and its harm would not show.
    """
    by_site = sorted(_positions(slides.sites).values(), key=lambda own: (slides.classes[own[0]], -len(own)))
    if len(by_site) < FEWEST_SITES:
        return _USUAL_STRENGTH if len(reference.rows) else 0.0
    predicted = np.zeros((len(STRENGTHS), *slides.targets.shape))
    targets = slides.targets - np.average(slides.targets, axis=0, weights=slides.weights)
    for fold in range(min(_FOLDS, len(by_site))):
        tested = np.concatenate(by_site[fold::_FOLDS])
        rest = np.setdiff1d(range(len(targets)), tested).tolist()
        weights = slides.weights[rest] / slides.weights[rest].sum()
        # The centre is that of all slides. Each fold's own would shift its predictions against its class mix.
        weighted = slides.means[rest].T * weights - np.outer(weights @ slides.means[rest], weights)
        penalised = weighted @ slides.means[rest] + _RIDGE * (np.eye(len(of_scanners)) + of_scanners)
        of_sites = _RIDGE * (slides.shifts(rest) | reference).scatter()
        away = slides.means[tested] - np.average(slides.means, axis=0, weights=slides.weights)
        for own, strength in zip(predicted, STRENGTHS, strict=True):
            own[tested] = away @ np.linalg.solve(penalised + strength * of_sites, weighted @ targets[rest])
    # A network finds its own scale, so only the correlation counts.
    root = np.sqrt(slides.weights)[:, None]
    agreement = [np.sum(own * targets * root**2) / (np.linalg.norm(own * root) or 1) for own in predicted]
    return STRENGTHS[int(np.argmax(agreement))]


def _positions(names: Sequence[str]) -> dict[str, list[int]]:
    return grouped((name, at) for at, name in enumerate(names))
