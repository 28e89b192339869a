"""Change a slide's colours: to sRGB by its ICC profile, or to a reference stain by Macenko's method or Reinhard's."""

import json
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import asdict, dataclass
from functools import cached_property, lru_cache
from io import BytesIO
from pathlib import Path
from typing import Self

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

from wsi_assets.doubts import Doubt
from wsi_assets.slides.patches import PatchBag, open_hdf5
from wsi_assets.slides.slide import Pixels, Slide

Floats = NDArray[np.float64]
_DENSITY = -np.log(np.arange(1, 257, dtype=np.float32) / 256)
"""The optical density of each pixel value. White has none."""
_LEAST_DENSITY, _LEAST_SHARE_OF_DARKEST = 0.1, 0.15
_FEWEST_PIXELS, _LEAST_STAINED_SHARE = 500, 0.02
_LEAST_COLOUR = 0.02
# The usual reference, as in torchstain: each stain's density in red, green and blue, and its 99th percentile.
_REFERENCE_STAINS = np.array([[0.5626, 0.7201, 0.4062], [0.2159, 0.8012, 0.5581]])
_REFERENCE_STRENGTHS = np.array([1.9705, 1.0308])
_LEAST_DEGREES = 5
_MOST_GAIN = 10
_MOST_BLUE_PER_GREEN = 1.2
"""Blood absorbs blue about as much as green. Brown stains absorb more."""
_TO_CONES = np.array([[0.3811, 0.5783, 0.0402], [0.1967, 0.7244, 0.0782], [0.0241, 0.1288, 0.8444]])
_TO_AXES = np.array([[1, 1, 1], [1, 1, -2], [1, -1, 0]]) / np.sqrt([[3], [6], [2]])
"""From the cones' logarithms to lightness, yellow against blue, and red against green."""
# The slide TCGA-A2-A3XS, which is the usual reference with HistomicsTK.
_REFERENCE_MEAN = np.array([8.74108109, -0.12440419, 0.0444982])
_REFERENCE_STD = np.array([0.6135447, 0.10989545, 0.0286032])
# One is added to each value, since black has no logarithm, and taken away again.
_FORTH = np.column_stack([_TO_CONES, _TO_CONES.sum(axis=1)]).astype(np.float32)
_BACK = np.linalg.inv(_TO_CONES).astype(np.float32)
_FIT_ATTRIBUTE = "stain_fit"
"""Of a file of features, whose heatmap must see the same colours."""
_MOST_PATCHES, _PIXELS_ALONG = 64, 32


def to_srgb(pixels: Pixels, profile: bytes | None) -> Pixels:
    """Leave the pixels as they are if there is no profile that can be applied."""
    if not profile or not (transform := _transform(profile)):
        return pixels
    converted = np.array(transform.apply(Image.fromarray(pixels).convert(transform.input_mode)))
    # What was not imaged is pure white, which a scanner's profile would tint.
    converted[(pixels[..., 0] & pixels[..., 1] & pixels[..., 2]) == 255] = 255
    return converted


def profile_doubts(profile: bytes | None) -> dict[str, str]:
    used = "so its colours are used as stored."
    if not profile:
        return {Doubt.NO_COLOUR_PROFILE: f"An image of it has no ICC profile, {used}"}
    if not _transform(profile):
        return {Doubt.BAD_COLOUR_PROFILE: f"Its ICC profile is damaged or not for RGB, {used}"}
    return {}


@lru_cache(8)  # A scanner's profile can take a second to prepare, and all its slides share it.
def _transform(profile: bytes) -> ImageCms.ImageCmsTransform | None:
    try:
        source = ImageCms.ImageCmsProfile(BytesIO(profile))
        mode = "L" if source.profile.xcolor_space.strip() == "GRAY" else "RGB"
        intent = ImageCms.Intent(ImageCms.getDefaultIntent(source))
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB", intent)
    except (OSError, ValueError, ImageCms.PyCMSError):
        return None


class NoFitError(Exception):
    """Takes the reason, as a clause."""

    def __str__(self) -> str:
        return f"Its stain could not be fitted, because {self.args[0]}. Its colours were used as they are."


def _stained(pixels: Pixels) -> tuple[Pixels, float]:
    """Return those of [n, 3] pixels that are not glass, and the mean density that divides the two.

    That limit follows the stain, so a paler copy keeps the same pixels.
    """
    pixels = pixels[pixels @ np.ones(3, np.float32) > 0]  # Pure black is a scanner's fill.
    density = _DENSITY[pixels] @ np.full(3, 1 / 3, np.float32)
    darkest = float(np.percentile(density, 99)) if len(density) else 0
    limit = max(_LEAST_DENSITY, _LEAST_SHARE_OF_DARKEST * darkest)
    kept = pixels[density > limit]
    if len(kept) < max(_FEWEST_PIXELS, _LEAST_STAINED_SHARE * len(pixels)):
        raise NoFitError("too few of its pixels are stained")
    red, green, blue = _DENSITY[kept].T
    if np.mean(np.abs(green - red) + np.abs(green - blue)) < _LEAST_COLOUR:
        raise NoFitError("it is grey")
    return kept, limit


@dataclass(frozen=True)
class Macenko:
    stains: list[list[float]]
    """The slide's haematoxylin and eosin, as unit vectors of density."""
    strengths: list[float]
    """The 99th percentile of each."""

    @classmethod
    def fitted(cls, pixels: Pixels) -> Self:
        density = _DENSITY[_stained(pixels)[0]].astype(float)
        stains = _extreme_colours(density)
        if np.degrees(np.arccos(min(1, stains[0] @ stains[1]))) < _LEAST_DEGREES:
            raise NoFitError("it shows only one stain")
        if (stains[:, 2] > _MOST_BLUE_PER_GREEN * stains[:, 1]).any():
            raise NoFitError("its colours are not those of haematoxylin and eosin")
        strengths = np.percentile(np.linalg.pinv(stains.T) @ density.T, 99, axis=1)
        if (strengths * _MOST_GAIN < _REFERENCE_STRENGTHS).any():
            raise NoFitError("one of its stains is too faint")
        return cls(stains.tolist(), strengths.tolist())

    def __call__(self, pixels: Pixels) -> Pixels:
        light = cv2.exp(cv2.transform(cv2.LUT(pixels, _DENSITY), self._to_log_light))
        return np.asarray(cv2.addWeighted(light, 256, light, 0, -1, dtype=cv2.CV_8U), np.uint8)

    @cached_property
    def _to_log_light(self) -> NDArray[np.float32]:
        """Unmixing, scaling and mixing are together one matrix."""
        gains = np.diag(_REFERENCE_STRENGTHS / self.strengths)
        return np.asarray(-_REFERENCE_STAINS.T @ gains @ np.linalg.pinv(np.transpose(self.stains)), np.float32)


def _extreme_colours(density: Floats) -> Floats:
    """Two stains span a plane through white. Take the directions in it beyond which 1% of the pixels lie."""
    main, across = np.linalg.eigh(density.T @ density).eigenvectors.T[:0:-1]
    main = main * np.sign(main.sum())
    angles = np.percentile(np.arctan2(density @ across, density @ main), (1, 99))
    stains = np.outer(np.cos(angles), main) + np.outer(np.sin(angles), across)
    return np.asarray(stains[np.argsort(-stains[:, 0])])  # Haematoxylin absorbs more red.


@dataclass(frozen=True)
class Reinhard:
    mean: list[float]
    std: list[float]
    glass_density: float
    """Paler pixels fade to white. Where tissue varies little, the method alone would turn its glass cyan."""

    @classmethod
    def fitted(cls, pixels: Pixels) -> Self:
        tissue, glass_density = _stained(pixels)
        axes = _TO_AXES @ np.log(_TO_CONES @ (tissue.T + 1.0))
        if (axes.std(axis=1) * _MOST_GAIN < _REFERENCE_STD).any():
            raise NoFitError("its colour hardly varies")
        return cls(axes.mean(axis=1).tolist(), axes.std(axis=1).tolist(), glass_density)

    def __call__(self, pixels: Pixels) -> Pixels:
        cones = cv2.log(cv2.transform(pixels.astype(np.float32), _FORTH))
        light = cv2.transform(cv2.exp(cv2.transform(cones, self._recolouring)), _BACK)
        darkness = cv2.addWeighted(light, -1, light, 0, 256, dtype=cv2.CV_8U)
        shares = cv2.cvtColor(cv2.LUT(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), self._tissue_share), cv2.COLOR_GRAY2RGB)
        return np.asarray(cv2.bitwise_not(cv2.multiply(darkness, shares, scale=1 / 255)), np.uint8)

    @cached_property
    def _tissue_share(self) -> Pixels:
        """From 0 to 255, for each grey value."""
        return np.asarray(np.interp(_DENSITY / self.glass_density, (0.75, 1.25), (0, 255)).round(), np.uint8)

    @cached_property
    def _recolouring(self) -> NDArray[np.float32]:
        """Going to the axes, matching them and going back are together one affine map."""
        gains = _REFERENCE_STD / self.std
        matrix, offset = _TO_AXES.T @ np.diag(gains) @ _TO_AXES, _TO_AXES.T @ (_REFERENCE_MEAN - gains * self.mean)
        return np.column_stack([matrix, offset]).astype(np.float32)


StainFit = Macenko | Reinhard
_METHODS: dict[str, type[StainFit]] = {"macenko": Macenko, "reinhard": Reinhard}


def normalised(slide: Slide, fit: StainFit | None) -> Slide:
    view = copy(slide)
    view.recolour = fit
    return view


def fit_stain(method: str, slide: Slide, bag: PatchBag, *, patch_px: int, threads: int = 1) -> StainFit | None:
    """Fit on patches from all over the tissue, or raise `NoFitError`. An overview would blend nuclei with stroma."""
    if method == "none":
        return None

    def some_pixels(index: int) -> Pixels:
        step = max(1, patch_px // _PIXELS_ALONG)
        return bag.read(slide, index, size_px=patch_px)[::step, ::step].reshape(-1, 3)

    indices = np.linspace(0, len(bag) - 1, min(len(bag), _MOST_PATCHES)).round().astype(int)
    with ThreadPoolExecutor(threads) as pool:
        return _METHODS[method].fitted(np.concatenate(list(pool.map(some_pixels, indices))))


def fit_attribute(fit: StainFit | None) -> dict[str, str]:
    return {_FIT_ATTRIBUTE: json.dumps({type(fit).__name__.lower(): asdict(fit)})} if fit else {}


def stored_fit(features: Path) -> StainFit | None:
    with open_hdf5(features) as file:
        stated = json.loads(file.attrs.get(_FIT_ATTRIBUTE, "{}"))
    return next((_METHODS[method](**numbers) for method, numbers in stated.items()), None)
