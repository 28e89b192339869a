"""NAGCN's visual words: k-means over a bounded sample of training patches."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from wsi_assets.errors import StudyError
from wsi_assets.recipes import NagcnSettings

_BATCH = 10_000
_FEWEST_WORDS, _MOST_WORDS = 4, 100


class Sample(NamedTuple):
    features: torch.Tensor
    origins: NDArray[np.int64]
    """Each row's bag, and its row in that bag."""


def words_for(bag_sizes: Sequence[int]) -> int:
    """Return the root of the median bag size, which is the paper's 100 words for its bags of 10,000."""
    return min(max(round(math.sqrt(np.median(bag_sizes))), _FEWEST_WORDS), _MOST_WORDS)


def degrees_vary(settings: NagcnSettings, words: int, bag_sizes: Sequence[int]) -> bool:
    """Sums over neighbours suit full sub-bags. Where most are part empty, they measure little but a bag's size."""
    return settings.sampling == "random" or bool(np.median(bag_sizes) < words * settings.slots)


def sample_patches(
    read: Callable[[int], torch.Tensor],
    bag_sizes: Sequence[int],
    rng: np.random.Generator,
    *,
    max_bytes: int = 512 << 20,
) -> Sample:
    """Take the same share of every bag, holding one bag at a time."""
    rows, origins = [], []
    for index in range(len(bag_sizes)):
        bag = read(index)
        share = min(1.0, max_bytes / (sum(bag_sizes) * bag[0].nbytes))
        chosen = rng.permutation(len(bag))[: math.ceil(share * len(bag))]
        rows.append(bag[torch.from_numpy(chosen)])
        origins.append(np.stack([np.full(len(chosen), index), chosen], axis=1))
    return Sample(torch.cat(rows), np.concatenate(origins))


def fit_codebook(patches: torch.Tensor, words: int, *, seed: int) -> torch.Tensor:
    from sklearn.cluster import MiniBatchKMeans  # Slow to import, and scoring does not need it.

    if len(patches) < words:
        raise StudyError(
            f"{words} words need as many training patches, and the fold has {len(patches)}. Lower nagcn.words."
        )
    clusters = MiniBatchKMeans(words, batch_size=_BATCH, n_init=3, random_state=seed).fit(patches.numpy())
    return torch.from_numpy(clusters.cluster_centers_).float()


def nearest_words(bag: torch.Tensor, codebook: torch.Tensor) -> torch.Tensor:
    centre = codebook.mean(dim=0)  # Distances by matrix product lose digits far from the origin.
    return torch.cdist(bag - centre, codebook - centre).argmin(dim=1)
