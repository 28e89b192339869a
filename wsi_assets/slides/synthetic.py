"""Synthetic H&E-like slides for the demo, the tests and calibrating int8. They resemble no real disease."""

from pathlib import Path
from typing import Literal, get_args

import cv2
import numpy as np
import tifffile

from wsi_assets.slides.slide import Pixels

Pattern = Literal["glands", "sheets"]
_GLASS, _STROMA, _CYTOPLASM, _NUCLEUS = (243, 243, 244), (232, 165, 200), (196, 125, 185), (78, 48, 132)


def write_pyramid(path: Path, pixels: Pixels, *, mpp: float | None, compression: str = "jpeg") -> None:
    """Save a tiled TIFF that OpenSlide opens, each level four times smaller than the last."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tifffile.TiffWriter(path, bigtiff=pixels.nbytes > 2**31) as tiff:
        for level in range(8):
            per_cm = 1e4 / mpp / 4**level if mpp else 1
            tiff.write(
                pixels,
                tile=(256, 256),
                photometric="rgb",
                compression=compression,
                subfiletype=int(level > 0),
                resolution=(per_cm, per_cm),
                resolutionunit="CENTIMETER" if mpp else "NONE",
                metadata=None,
            )
            if min(pixels.shape[:2]) < 512:
                break
            pixels = np.asarray(cv2.resize(pixels, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA))


def draw_slide(
    pattern: Pattern,
    *,
    seed: int,
    mpp: float = 0.5,
    tissue_um: tuple[float, float] = (720, 600),
    margin_um: float = 100,
) -> Pixels:
    """Draw one piece of tissue on glass. A seed gives the same specimen at every `mpp`."""
    rng = np.random.default_rng(seed)
    extent_um = np.add(tissue_um, 2 * margin_um)
    width, height = np.round(extent_um / mpp).astype(int).tolist()
    area_mm2 = float(extent_um.prod()) / 1e6

    fibres = rng.normal(0, 9, (int(extent_um[1] / 5), int(extent_um[0] / 14))).astype(np.float32)
    shade = cv2.resize(fibres, (width, height), interpolation=cv2.INTER_CUBIC)
    stain = np.add(_STROMA, rng.normal(0, 5, 3)).astype(np.float32)
    tissue = cv2.merge([np.clip(own + shade, 0, 255).astype(np.uint8) for own in stain])

    def blob(centre_um: np.ndarray, radius_um: float, colour: tuple[int, int, int]) -> None:
        size = (2 * radius_um / mpp, 2 * radius_um * rng.uniform(0.7, 1) / mpp)
        shape = (tuple((centre_um / mpp).tolist()), size, rng.uniform(0, 180))
        cv2.ellipse(tissue, shape, np.add(colour, rng.normal(0, 8)).tolist(), cv2.FILLED, cv2.LINE_AA)

    for centre in rng.uniform(0, extent_um, (int(500 * area_mm2), 2)):
        blob(centre, 2.5, _NUCLEUS)
    for centre in rng.uniform(0, extent_um, (int(rng.uniform(25, 50) * area_mm2), 2)):
        radius_um = rng.uniform(30, 55)
        blob(centre, radius_um * 1.15, _CYTOPLASM)
        if pattern == "glands":
            blob(centre, radius_um * 0.5, _GLASS)
            nuclei = _ring(np.linspace(0, 2 * np.pi, int(radius_um * 0.6), endpoint=False)) * radius_um * 0.8
        else:
            nuclei = rng.normal(0, radius_um * 0.45, (int(radius_um * 0.9), 2))
        for offset in nuclei:
            blob(centre + offset, 3.2 if pattern == "glands" else 4.2, _NUCLEUS)

    angles, rng = np.linspace(0, 2 * np.pi, 180), np.random.default_rng(seed)  # One outline for both patterns.
    wobble = 1 + sum(0.03 * np.sin(lobes * angles + rng.uniform(0, 6.3)) for lobes in (3, 4, 7))
    outline = (extent_um + _ring(angles) * np.reshape(wobble, (-1, 1)) * tissue_um) / 2 / mpp
    inside = cv2.fillPoly(np.zeros((height, width), np.uint8), [outline.astype(np.int32)], 1)
    return np.asarray(cv2.copyTo(tissue, inside, np.tile(np.array(_GLASS, np.uint8), (height, width, 1))), np.uint8)


def draw_patches(count: int, side_px: int) -> Pixels:
    """Draw patches that vary in scale, stain and grain at least as much as real ones do."""
    rng, patches = np.random.default_rng(0), []
    for seed in range(count):
        mpp = rng.uniform(0.4, 1) * 256 / side_px
        drawn = draw_slide(
            get_args(Pattern)[seed % 2], seed=seed, mpp=mpp, tissue_um=(1.3 * side_px * mpp,) * 2, margin_um=0
        )
        density = -np.log((drawn[side_px // 7 :, side_px // 7 :][:side_px, :side_px] + 1.0) / 256)
        grain = sum(cv2.GaussianBlur(rng.normal(size=density.shape[:2]), (0, 0), px) * px for px in (1, 2.5, 6))
        density *= rng.uniform(0.4, 1.6) * rng.uniform(0.8, 1.2, 3) * np.exp(np.atleast_3d(grain) * rng.random())
        patches.append(255 * np.exp(-cv2.GaussianBlur(density, (0, 0), 0.7)) + rng.normal(0, 2, density.shape))
    return np.asarray(np.clip(patches, 0, 255), np.uint8)


def _ring(angles: np.ndarray) -> np.ndarray:
    return np.stack([np.cos(angles), np.sin(angles)], axis=1)
