"""TIFFs that OpenSlide refuses or reads only in part, through tifffile: OME-TIFF, and plain ones of several scenes."""

import logging
import re
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile
from defusedxml import ElementTree

from wsi_assets.doubts import Doubt
from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.slides.arrays import ArrayPyramid, Channel, not_brightfield
from wsi_assets.slides.openslide_file import page_doubts, page_scale
from wsi_assets.slides.resolution import believable_mpp, positive, two_resolutions
from wsi_assets.slides.scenes import SubImage, checked, choose_scenes, open_scenes
from wsi_assets.slides.slide import Scale, Slide, SlideView, decoding

_MICRONS = {"µm": 1, "μm": 1, "um": 1, "nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6}
_DYES = re.compile(r"dapi|hoechst|fitc|tritc|\bcy ?\d|alexa|\baf ?\d{3}|opal|texas ?red|gfp", re.IGNORECASE)
_MAX_PIECE_PIXELS = 180e6
_LEAST_LEVEL_RATIO = 1.2


class OmeImage(NamedTuple):
    name: str = ""
    scale: Scale = Scale()
    significant_bits: int | None = None
    is_fluorescence: bool = False
    channels: tuple[Channel, ...] = ()

    def bits(self, stored_bytes: int) -> int:
        return 8 if stored_bytes == 1 else min(16, max(8, self.significant_bits or 16))


def ome_images(xml: str | bytes) -> list[OmeImage]:
    root = ElementTree.fromstring(xml)
    lenses = root.iterfind("{*}Instrument/{*}Objective")
    powers = {lens.get("ID"): positive(lens.get("NominalMagnification")) for lens in lenses}
    return [
        _described(image, pixels, powers)
        for image in root.iterfind("{*}Image")
        for pixels in image.iterfind("{*}Pixels")
    ]


def names_a_dye(channel_name: str) -> bool:
    return bool(_DYES.search(channel_name))


def _described(image: Any, pixels: Any, powers: dict[str | None, float | None]) -> OmeImage:
    lens = image.find("{*}ObjectiveSettings")
    only_power = next(iter(powers.values())) if len(powers) == 1 else None
    power = only_power if lens is None else powers.get(lens.get("ID"))
    return OmeImage(
        image.get("Name", ""),
        Scale(_physical_size_um(pixels, "X"), _physical_size_um(pixels, "Y"), power),
        int(positive(pixels.get("SignificantBits")) or 0) or None,
        any(map(_glows, pixels.iterfind("{*}Channel"))),
        tuple(Channel(one.get("Name", ""), _colour(one.get("Color", ""))) for one in pixels.iterfind("{*}Channel")),
    )


def _colour(signed_rgba: str) -> str:
    return f"{int(signed_rgba) >> 8 & 0xFFFFFF:06X}" if re.fullmatch(r"-?\d{1,10}", signed_rgba) else ""


def _physical_size_um(pixels: Any, axis: str) -> float | None:
    size, unit = positive(pixels.get(f"PhysicalSize{axis}")), pixels.get(f"PhysicalSize{axis}Unit", "µm")
    return size * _MICRONS[unit] if size and unit in _MICRONS else None


def _glows(channel: Any) -> bool:
    light, contrast, fluor = (channel.get(key, "") for key in ("IlluminationType", "ContrastMethod", "Fluor"))
    if contrast == "Fluorescence" or light in {"Epifluorescence", "NonLinear"}:
        return True
    # A brightfield channel may carry its lamp's wavelength, or its own name as the fluorophore.
    if light == "Transmitted" or "brightfield" in (contrast + fluor).lower():
        return False
    if channel.get("SamplesPerPixel", "1") != "1":  # A colour camera.
        return bool(fluor)
    has_wavelength = any(positive(channel.get(f"{kind}Wavelength")) for kind in ("Emission", "Excitation"))
    return bool(fluor) or has_wavelength or names_a_dye(channel.get("Name", ""))


logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # A file's faults become its status.


def is_ome(path: Path) -> bool:
    try:
        with decoding(), tifffile.TiffFile(path) as tiff:
            return bool(tiff.pages.first.is_ome)
    except UnusableSlideError:
        return False  # The next reader says what is wrong.


def open_ome_tiff(path: Path, *, colour_profile: bool) -> Slide:
    with decoding(), ExitStack() as unless_opened:
        tiff = unless_opened.enter_context(tifffile.TiffFile(path))
        described = zip(ome_images(tiff.ome_metadata or ""), tiff.series, strict=False)
        # Every file of a set describes the images of all of them, and each file is a slide of its own.
        own = [(stated, series) for stated, series in described if any(page and page.parent is tiff for page in series)]
        images = [
            SubImage(
                stated.name or f"image {at + 1}", _area_px(series.keyframe), partial(_TiffImage, series.levels, stated)
            )
            for at, (stated, series) in enumerate(own)
        ]
        if not images:
            reason = "Its OME metadata is in another file. Convert the whole set to one OME-TIFF with bfconvert."
            raise UnusableSlideError(Status.UNSUPPORTED, reason)
        slide = _InFile(open_scenes(images, colour_profile=colour_profile), tiff)
        unless_opened.pop_all()
    return slide


def open_pages(path: Path, *, colour_profile: bool) -> tuple[Slide | None, dict[str, str]]:
    """Open a plain TIFF of several scenes, or of unused bits. Otherwise return the doubts about reading its first."""
    with ExitStack() as closing:
        pyramids: list[list[tifffile.TiffPage]] = []
        with suppress(UnusableSlideError), decoding():  # The next reader says what is wrong.
            tiff = closing.enter_context(tifffile.TiffFile(path))
            pyramids = _pyramids(tiff)
        if len(pyramids) == 1 and _is_shallow(pyramids[0]):
            slide = _InFile(checked(_from_pages(pyramids[0]), colour_profile=colour_profile), tiff)
            closing.pop_all()
            return slide, {}
        if len(pyramids) < 2:
            return None, {}
        first = pyramids[0][0]
        if any(pages[0].samplesperpixel < 3 for pages in pyramids):
            if first.is_qpi:
                raise not_brightfield()
            return None, {Doubt.IMAGES_LEFT_OUT: f"Of its {len(pyramids)} images, only the first is read."}
        images = [
            SubImage(_page_name(pages[0]), _area_px(pages[0]), partial(_from_pages, pages), may_be_plane=True)
            for pages in pyramids
        ]
        scenes, doubts = choose_scenes(images, closing)
        if [scene.level_sizes[0] for scene in scenes] == [(first.imagewidth, first.imagelength)] and not _is_shallow(
            pyramids[0]
        ):
            return None, doubts
        slide = _InFile(open_scenes(images, colour_profile=colour_profile), tiff)
        closing.pop_all()
    return slide, {}


def _pyramids(tiff: tifffile.TiffFile) -> list[list[tifffile.TiffPage]]:
    """Group each full page with the reduced ones after it."""
    pyramids: list[list[tifffile.TiffPage]] = []
    for page in (stored.aspage() for stored in tiff.pages):
        if page.is_mask:
            continue
        own = next((pages for pages in reversed(pyramids) if pages[0].is_tiled == page.is_tiled), None)
        if own and page.is_reduced and page.imagewidth < own[-1].imagewidth:
            if page.axes == own[0].axes:
                own.append(page)
        elif (
            not pyramids
            or (page.is_tiled == tiff.pages.first.is_tiled and not page.is_reduced)
            or _may_be_scene(page, tiff.pages.first)
        ):
            pyramids.append([page])
    return pyramids


def _may_be_scene(page: tifffile.TiffPage, first: tifffile.TiffPage) -> bool:
    """Judge a page that is stored as labels and levels are: unlike the first, or marked as reduced."""
    if first.is_qpi or page.samplesperpixel < 3:
        return False
    mpp, first_mpp = (believable_mpp(page_scale(one)) for one in (page, first))
    if mpp and first_mpp:
        return mpp < first_mpp * _LEAST_LEVEL_RATIO or not page.is_reduced
    return _area_px(page) * _LEAST_LEVEL_RATIO > _area_px(first) * (1 if page.is_reduced else 0.25)


def _is_shallow(pages: list[tifffile.TiffPage]) -> bool:
    """Tell whether it uses only some of its 16 bits. OpenSlide and Pillow would keep the upper eight."""
    if pages[0].bitspersample == 16 and pages[0].samplesperpixel in (1, 3):
        with suppress(UnusableSlideError):
            return Doubt.BIT_DEPTH_INFERRED in _from_pages(pages).doubts
    return False


def _page_name(page: tifffile.TiffPage) -> str:
    kind = next(
        (kind for kind in ("label", "macro", "thumbnail") if f"\n{kind} " in f"\n{page.description} ".lower()), ""
    )
    return f"page {page.index + 1} {kind}".strip()


def _from_pages(pages: list[tifffile.TiffPage]) -> ArrayPyramid:
    with decoding():
        return _TiffImage(pages, OmeImage())


def _area_px(page: tifffile.TiffPage) -> int:
    return page.imagewidth * page.imagelength


class _TiffImage(ArrayPyramid):
    def __init__(self, levels: Sequence[Any], stated: OmeImage) -> None:
        """`levels` are series or pages."""
        import zarr  # Slow to import.

        self._page = levels[0].keyframe
        if stated.is_fluorescence or levels[0].dtype not in (np.uint8, np.uint16):
            raise not_brightfield()
        if np.prod(self._page.chunks[:2]) > _MAX_PIECE_PIXELS:
            raise UnusableSlideError(Status.UNSUPPORTED, "It is too large to be one piece. Save it with tiles.")
        bits = stated.bits(levels[0].dtype.itemsize)
        # Unscanned tiles are white.
        arrays = [zarr.open(level.aszarr(level=0, fillvalue=2**bits - 1), mode="r") for level in levels]
        scale, own = stated.scale, page_scale(self._page)
        if not self._page.parent.is_ome:
            scale = own
        elif believable_mpp(own) and not believable_mpp(Scale(scale.x_mpp)):
            scale = scale._replace(x_mpp=own.x_mpp, y_mpp=own.y_mpp)
        super().__init__(arrays, levels[0].axes, bits=bits, scale=scale, channels=stated.channels)
        self.doubts.update(page_doubts(self._page))
        self.doubts.update(two_resolutions(("OME metadata", stated.scale.x_mpp), ("tags", own.x_mpp)))

    def icc_profile(self) -> bytes | None:
        return bytes(self._page.iccprofile or b"") or None


class _InFile(SlideView):
    def __init__(self, slide: Slide, tiff: tifffile.TiffFile) -> None:
        super().__init__(slide)
        self._tiff = tiff

    def close(self) -> None:
        self._tiff.close()
