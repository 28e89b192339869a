"""Fit a slide's stain on its patches, and read them through that fit."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

import numpy as np

from wsi_assets.slides.patch_bag import PatchBag, open_hdf5
from wsi_assets.slides.slide import Pixels, Slide, SlideView
from wsi_assets.slides.stains.macenko import Macenko
from wsi_assets.slides.stains.reinhard import Reinhard

StainFit = Macenko | Reinhard

FIT_ATTRIBUTE = "stain_fit"
"""Of a file of features, whose heatmap must see the same colours."""
_METHODS: dict[str, type[StainFit]] = {"macenko": Macenko, "reinhard": Reinhard}
_MOST_PATCHES, _PIXELS_ALONG = 64, 32


class _Normalised(SlideView):
    def __init__(self, slide: Slide, fit: StainFit) -> None:
        super().__init__(slide)
        self._fit = fit

    def recolour(self, patch: Pixels) -> Pixels:
        return self._fit(patch)


def normalised(slide: Slide, fit: StainFit | None) -> Slide:
    return _Normalised(slide, fit) if fit else slide


def fit_stain(method: str, slide: Slide, bag: PatchBag, *, patch_px: int, threads: int = 1) -> StainFit:
    """Fit on patches from all over the tissue, or raise `NoFitError`. An overview would blend nuclei with stroma."""

    def some_pixels(index: int) -> Pixels:
        step = max(1, patch_px // _PIXELS_ALONG)
        return bag.read(slide, index, size_px=patch_px)[::step, ::step].reshape(-1, 3)

    indices = np.linspace(0, len(bag) - 1, min(len(bag), _MOST_PATCHES)).round().astype(int)
    with ThreadPoolExecutor(threads) as pool:
        return _METHODS[method].fitted(np.concatenate(list(pool.map(some_pixels, indices))))


def fit_as_json(fit: StainFit) -> str:
    return json.dumps({type(fit).__name__.lower(): asdict(fit)})


def stored_fit(features: Path) -> StainFit | None:
    with open_hdf5(features) as file:
        stated = json.loads(file.attrs.get(FIT_ATTRIBUTE, "{}"))
    return next((_METHODS[method](**numbers) for method, numbers in stated.items()), None)
