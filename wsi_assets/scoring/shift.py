"""Tell whether a run of scans differs from a reference, allowing for its mix of classes and, in part, of sites.

One scan says little, because patients differ more than hospitals do. But the scans of a new hospital or scanner all
stray in the same direction. So the test asks how alike their directions are, as in the spatial-sign test of a mean.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from wsi_assets.evaluation.weighted import Floats
from wsi_assets.grouping import grouped

WINDOW, FEWEST_TO_TEST = 20, 10
FEWEST_OF_A_KIND, _FEWEST_OF_A_SITE = 5, 10
"""A model is handed on, so it holds no mean of fewer patients."""
_STARTS_BELOW, LASTS_BELOW = 0.002, 0.1
"""The p-values at which a shift starts, and goes on. With only one, a faint shift would come and go."""
_SKEW = 0.25
"""The share of scans that may come from any known sites, while the rest come as in training. With more, some mix of
known sites would often explain a new one."""
SKETCH_TYPE = "<f4"
_PREFIX = "shift."
_FOLDS, _PATIENTS_PER_AXIS, _ENOUGH_FOR_MOMENTS = 10, 10, 500
_MOST_ALIKE = 2.5
"""In standard deviations. No pair counts for more, since it may be two slides of one patient."""
_TINY = 1e-12


class Verdict(NamedTuple):
    p_value: float | None = None
    """None where there are too few scans yet, or there is nothing to test them against."""
    shifted: bool = False


@dataclass(frozen=True, eq=False)
class Reference:
    """What ordinary scans are like. A group is the patients of one kind, such as a class, from one large site."""

    centre: Floats
    whitening: Floats
    groups: Floats
    """The mean direction of each."""
    sizes: Floats
    kinds: Floats
    """Each group's, as a number."""
    pairs: Floats
    """Of two patients of one kind: the variance of how alike they are, and its degrees of freedom."""

    @classmethod
    def fit(cls, sketches: Floats, kinds: Sequence[Hashable], sites: Sequence[Hashable] = ()) -> Self | None:
        """Each row is of another patient. Return None if they are too few."""
        by_kind = [rows for rows in _rows_by(kinds) if len(rows) >= FEWEST_OF_A_KIND]
        if not by_kind or len(sketches) < FEWEST_TO_TEST:
            return None
        # Whitening shrinks the rows that it was fitted on, so each is seen as a new scan would be.
        directions, folds = np.empty(sketches.shape), np.arange(len(sketches)) % _FOLDS
        for fold in range(_FOLDS):
            centre, whitening = _standardising(sketches[folds != fold])
            directions[folds == fold] = _unit((sketches[folds == fold] - centre) @ whitening)
        groups = [(kind, own) for kind, rows in enumerate(by_kind) for own in _by_site(rows, sites)]
        return cls(
            *_standardising(sketches),
            groups=np.array([directions[rows].mean(axis=0) for _, rows in groups]),
            sizes=np.array([len(rows) for _, rows in groups], float),
            kinds=np.array([kind for kind, _ in groups], float),
            pairs=np.array(max(_pair_moments(directions[rows[:_ENOUGH_FOR_MOMENTS]]) for rows in by_kind)),
        )

    @property
    def arrays(self) -> dict[str, Floats]:
        """Named so that they can share a file with others."""
        return {_PREFIX + name: array for name, array in vars(self).items()}

    @classmethod
    def among(cls, arrays: Mapping[str, Floats]) -> Self | None:
        own = {name.removeprefix(_PREFIX): array for name, array in arrays.items() if name.startswith(_PREFIX)}
        return cls(**own) if own else None

    def judge(self, sketches: Floats, *, was_shifted: bool, knows_cases: bool = False) -> Verdict:
        """Test the latest scans, in the order of their arrival. If it `knows_cases`, each is of another patient."""
        if len(sketches) < FEWEST_TO_TEST:
            return Verdict()
        directions = _unit((sketches - self.centre) @ self.whitening)
        p_value = self._p_value(directions)
        if was_shifted or p_value >= _STARTS_BELOW:
            return Verdict(p_value, was_shifted and p_value < LASTS_BELOW)
        return Verdict(p_value, knows_cases or self._p_value(self._one_of_each_run(directions)) < _STARTS_BELOW)

    def without_kinds(self, sketches: Floats) -> Floats:
        """Whiten them, and take out what tells the kinds apart. A baseline is too small to learn either by itself."""
        means = self._usual_shares(np.unique(self.kinds)) @ self.groups
        axes, _ = np.linalg.qr((means[1:] - means[0]).T)
        whitened = (sketches - self.centre) @ self.whitening
        return np.asarray(whitened - whitened @ axes @ axes.T)

    def _one_of_each_run(self, directions: Floats) -> Floats:
        """A patient's slides tend to come together. A shift makes all pairs alike, and not just neighbours."""
        alike = directions @ directions.T
        usual = np.median(alike[np.triu_indices(len(alike), 1)])
        is_another = np.diag(alike, 1) < usual + _MOST_ALIKE * np.sqrt(self.pairs[0])
        return np.asarray(directions[np.append(True, is_another)])

    def _usual_shares(self, kinds: Floats) -> Floats:
        """Return, for each of these kinds, the share of its patients that each group has."""
        sizes = (self.kinds == kinds[:, None]) * self.sizes
        return np.asarray(sizes / sizes.sum(axis=1, keepdims=True))

    def _p_value(self, directions: Floats) -> float:
        from scipy.optimize import nnls  # Slow to import, and planning does not need it.
        from scipy.special import chdtrc

        # Find the mix of groups that is nearest to the scans. The heavy last equation makes its shares add up to 1.
        heavy, count = 100, len(directions)
        if count < 2:
            return 1
        extremes = _SKEW * np.eye(len(self.groups)) + (1 - _SKEW) * self._usual_shares(self.kinds)
        equations = np.vstack([(extremes @ self.groups).T, np.full(len(extremes), heavy)])
        shares = nnls(equations, np.append(directions.mean(axis=0), heavy))[0] @ extremes
        strays = directions - shares @ self.groups
        # That mix is itself estimated, and its error makes all scans stray alike.
        error, (variance, freedom) = shares**2 @ (1 / self.sizes), self.pairs
        alike = (strays @ strays.T)[np.triu_indices(count, 1)] - error
        excess = np.minimum(alike, _MOST_ALIKE * np.sqrt(variance)).mean() / (1 / (count - 1) + error)
        return float(chdtrc(freedom, max(0, freedom + excess * np.sqrt(freedom / variance))))


def _rows_by(values: Sequence[Hashable]) -> list[list[int]]:
    return list(grouped((value, row) for row, value in enumerate(values)).values())


def _by_site(rows: list[int], sites: Sequence[Hashable]) -> list[list[int]]:
    """Small sites are pooled. No two groups overlap, or their difference could be one patient."""
    by_site = grouped((sites[row] if len(sites) else None, row) for row in rows).values()
    large = [own for own in by_site if len(own) >= _FEWEST_OF_A_SITE]
    rest = [row for own in by_site if len(own) < _FEWEST_OF_A_SITE for row in own]
    return [*large, rest] if len(rest) >= FEWEST_OF_A_KIND else large


def _standardising(sketches: Floats) -> tuple[Floats, Floats]:
    """Return the centre, and a whitening. It keeps few axes, since all of them would span the rows themselves."""
    centre = sketches.mean(axis=0)
    variances, axes = np.linalg.eigh((sketches - centre).T @ (sketches - centre) / len(sketches))
    lesser = max(1, len(variances) - len(sketches) // _PATIENTS_PER_AXIS)
    variances[:lesser] = variances[:lesser].mean()
    return centre, axes / np.sqrt(np.abs(variances) + 1e-6 * variances.mean() + _TINY) @ axes.T


def _unit(rows: Floats) -> Floats:
    return np.asarray(rows / (np.linalg.norm(rows, axis=1, keepdims=True) + _TINY))


def _pair_moments(directions: Floats) -> tuple[float, float]:
    """The degrees of freedom are those of the chi-square that has the statistic's skew."""
    strays, count = directions - directions.mean(axis=0), len(directions)
    alike = strays @ strays.T
    spread = np.trace(alike) / (count - 1)
    np.fill_diagonal(alike, 0)
    second = (alike**2).sum() / (count * (count - 1)) + _TINY
    third = (alike @ alike * alike).sum() / (count * (count - 1) * (count - 2))
    return second, max(1, min(second**3 / max(third, _TINY) ** 2, spread**2 / second))
