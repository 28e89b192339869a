"""TIFFs through tifffile: the resolution that one states, and the pixels of those that OpenSlide cannot read whole.

Those are OME-TIFF, and plain ones of several scenes, with levels in SubIFDs, or of rarer samples or compressions.
"""

import logging
import math
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffPage

from wsi_assets.doubts import Doubt
from wsi_assets.slides.arrays import ArrayPyramid, OmeImage, not_brightfield, ome_images
from wsi_assets.slides.resolution import believable_mpp, described_scale, positive, tagged_or_described, two_resolutions
from wsi_assets.slides.scenes import SubImage, choose_scenes
from wsi_assets.slides.slide import MICRONS_PER_INCH, Scale, StoredPyramid, if_sound, unknown_kind, unsupported

logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # A file's faults become its status.
_MICRONS: dict[int, int] = {tifffile.RESUNIT.INCH: MICRONS_PER_INCH, tifffile.RESUNIT.CENTIMETER: 10_000}
_MAX_FLATBED_DPI = 9600
_MAX_PIECE_PIXELS = 180e6
_LEAST_LEVEL_RATIO = 1.2
_NDPI_FILTER_TAG = 65434
_RARE_COMPRESSIONS = {COMPRESSION[name] for name in ("JPEG2000", "JPEGXL", "JPEGXR", "LZMA", "PNG", "WEBP", "ZSTD")}
_Samples = NDArray[Any]
_JPEG = {COMPRESSION.OJPEG, COMPRESSION.JPEG, COMPRESSION.ALT_JPEG, COMPRESSION.JPEG_LOSSY}
_AS_STORED = {PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB}
_KNOWN = _AS_STORED | {PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.PALETTE, PHOTOMETRIC.YCBCR, PHOTOMETRIC.SEPARATED}
_ALPHAS = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_LUMA = (299, 1000, 587, 1000, 114, 1000)


def is_ome(path: Path) -> bool:
    with if_sound(), tifffile.TiffFile(path) as tiff:
        return bool(tiff.pages.first.is_ome)
    return False  # The next reader says what is wrong.


def is_whole_tiff(path: Path) -> bool:
    """Tell whether the list of its pages comes to a proper end, and all their pixels lie within the file."""
    with if_sound(), tifffile.TiffFile(path) as tiff:
        ends = [max(np.add(page.dataoffsets, page.databytecounts)) for page in tiff.pages]
        tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
        is_ended = tiff.filehandle.read(tiff.tiff.offsetsize) == bytes(tiff.tiff.offsetsize)
        return bool(is_ended and 0 < min(ends) <= max(ends) <= tiff.filehandle.size)
    return False


def has_empty_tiles(path: Path) -> bool:
    with if_sound(), tifffile.TiffFile(path) as tiff:
        return any(0 in page.databytecounts for page in tiff.pages) and is_whole_tiff(path)
    return False


def ome_tiff_scenes(path: Path, open_files: ExitStack) -> list[StoredPyramid]:
    tiff = open_files.enter_context(tifffile.TiffFile(path))
    images: list[SubImage] = []
    for stated, series in zip(ome_images(tiff.ome_metadata or ""), tiff.series, strict=False):
        # Every file of a set describes the images of all of them, and each file is a slide of its own.
        if any(page and page.parent is tiff for page in series):
            name = stated.name or f"image {len(images) + 1}"
            images.append(SubImage(name, _area_px(series.keyframe), partial(_TiffImage, series.levels, stated)))
    if not images:
        reason = "Its OME metadata is in another file. Convert the whole set to one OME-TIFF with bfconvert."
        raise unsupported(reason)
    return choose_scenes(images)


def plain_tiff_scenes(path: Path, open_files: ExitStack) -> tuple[list[StoredPyramid], dict[str, str]]:
    """Where OpenSlide or Pillow reads it rightly, return no scene, but the doubts that the first image is to carry."""
    pyramids: list[list[TiffPage]] = []
    with if_sound():  # The next reader says what is wrong.
        pyramids = _pyramids(open_files.enter_context(tifffile.TiffFile(path)))
    if len(pyramids) < 2:
        return [_TiffImage(pages) for pages in pyramids if _needs_tifffile(pages)], {}
    first = pyramids[0][0]
    if any(pages[0].samplesperpixel < 3 for pages in pyramids):
        if first.is_qpi:
            raise not_brightfield()
        if first.is_imagej and {"C", "Z"} & {*first.parent.series[0].axes}:  # A page for each channel or plane.
            return [_TiffImage(first.parent.series[0].levels)], {}
        return [], {Doubt.IMAGES_LEFT_OUT: f"Of its {len(pyramids)} images, only the first is read."}
    images = [SubImage(_page_name(pages[0]), _area_px(pages[0]), partial(_TiffImage, pages)) for pages in pyramids]
    scenes = choose_scenes(images, may_be_planes=True)
    is_only_first = [scene.page for scene in scenes if isinstance(scene, _TiffImage)] == [first]
    if is_only_first and not _needs_tifffile(pyramids[0]):
        return [], {kind: text for kind, text in scenes[0].doubts.items() if kind == Doubt.IMAGES_LEFT_OUT}
    return scenes, {}


def _pyramids(tiff: tifffile.TiffFile) -> list[list[TiffPage]]:
    """Group each full page with the reduced ones after it, or below it."""
    pyramids: list[list[TiffPage]] = []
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
            below = [one for one in (stored.aspage() for stored in page.pages or ()) if one.axes == page.axes]
            reduced = [one for one in below if one.imagewidth < page.imagewidth and not one.is_mask]
            pyramids.append([page, *sorted(reduced, key=_area_px, reverse=True)])
    return pyramids


def _may_be_scene(page: TiffPage, first: TiffPage) -> bool:
    """Judge a page that is stored as labels and levels are: unlike the first, or marked as reduced."""
    if first.is_qpi or page.samplesperpixel < 3:
        return False
    mpp, first_mpp = (believable_mpp(_page_scale(one)[0]) for one in (page, first))
    if mpp and first_mpp:
        return mpp < first_mpp * _LEAST_LEVEL_RATIO or not page.is_reduced
    return _area_px(page) * _LEAST_LEVEL_RATIO > _area_px(first) * (1 if page.is_reduced else 0.25)


def _needs_tifffile(pages: list[TiffPage]) -> bool:
    """Tell whether OpenSlide or Pillow would refuse it, miss its levels, or give wrong pixels."""
    page = pages[0]
    if page.dtype not in (np.uint8, np.uint16, np.bool_) or page.samplesperpixel > 4 or pages[-1].is_subifd:
        return True
    if page.compression in _RARE_COMPRESSIONS or page.compression not in tifffile.TIFF.DECOMPRESSORS:
        return True
    if page.is_tiled and (_is_turned(page) or page.photometric not in _KNOWN):
        return True
    if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None and page.colormap.max() < 256:
        return True
    is_rgba = page.photometric == PHOTOMETRIC.RGB and not _is_as_stored(page)
    if page.is_tiled and page.extrasamples and not is_rgba:
        return True
    if page.photometric == PHOTOMETRIC.YCBCR:
        return not _is_as_stored(page) and page.subsampling == (1, 1)
    if page.bitspersample > 8 and (page.bitspersample < 16 or not _is_as_stored(page)):
        return True
    if page.bitspersample == 16:  # Where only some bits are used, they would keep the upper eight.
        with if_sound():
            return Doubt.BIT_DEPTH_INFERRED in _TiffImage(pages).doubts
    return False


def _is_turned(page: TiffPage) -> bool:
    """OpenSlide would turn each tile where it lies, which scrambles the picture."""
    return bool(page.tags.valueof("Orientation", 1) != 1)


def _page_name(page: TiffPage) -> str:
    kinds = [kind for kind in ("label", "macro", "thumbnail") if f"\n{kind} " in f"\n{page.description} ".lower()]
    return " ".join([f"page {page.index + 1}", *kinds[:1]])


def _area_px(page: TiffPage) -> int:
    return page.imagewidth * page.imagelength


class _TiffImage(ArrayPyramid):
    def __init__(self, levels: Sequence[Any], stated: OmeImage | None = None) -> None:
        """`levels` are series or pages. `stated` is what OME metadata says of them."""
        import zarr  # Slow to import.

        self.page = page = levels[0].keyframe
        own, doubts = _page_scale(page)
        stated = stated or OmeImage(scale=own)
        blank = _unscanned(page, white=2 ** stated.bits(levels[0].dtype) - 1)
        if page.photometric not in _KNOWN:
            raise unknown_kind(f"Its colours are stored as {getattr(page.photometric, 'name', page.photometric)}")
        self._convert = None if _is_as_stored(page) else partial(_as_meant, page)
        self._may_be_shallow = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)
        if page.compression not in tifffile.TIFF.DECOMPRESSORS:
            raise unknown_kind(f"Its compression is {getattr(page.compression, 'name', page.compression)}")
        if page.samplesperpixel > 4 and page.photometric == PHOTOMETRIC.MINISBLACK:
            raise not_brightfield()
        if np.prod(page.chunks[:2]) > _MAX_PIECE_PIXELS:
            raise unsupported("It is too large to be one piece. Save it with tiles.")
        arrays = [zarr.open(level.aszarr(level=0, fillvalue=blank), mode="r") for level in levels]
        scale = stated.scale
        if believable_mpp(own) and not believable_mpp(Scale(scale.x_mpp)):
            scale = scale._replace(x_mpp=own.x_mpp, y_mpp=own.y_mpp)
        super().__init__(arrays, levels[0].axes, stated._replace(scale=scale))
        self.doubts |= doubts | two_resolutions(("OME metadata", stated.scale.x_mpp), ("tags", own.x_mpp))
        self.icc_profile = page.iccprofile
        if self._convert:
            self.read_otherwise.add("photometric")
        is_rearranged = levels[-1].keyframe.is_subifd or "C" in levels[0].axes or _is_turned(page)
        if is_rearranged and not page.parent.is_ome:
            self.read_otherwise.add("pages")


def file_scale(path: Path) -> tuple[Scale, dict[str, str]]:
    """Return that of the first page with any doubt of it, and none for a file that is no sound TIFF."""
    with if_sound(), tifffile.TiffFile(path) as tiff:
        return _page_scale(tiff.pages.first)
    return Scale(), {}


def ndpi_filter(path: Path) -> str:
    """Return the name of the filter that a Hamamatsu scanner lit it through."""
    with if_sound(), tifffile.TiffFile(path) as tiff:
        return str(tiff.pages.first.tags.valueof(_NDPI_FILTER_TAG, ""))
    return ""


def _page_scale(page: TiffPage) -> tuple[Scale, dict[str, str]]:
    """Take the tags, or else the description. What an untiled page says counts only if a microscope could give it."""
    counts: list[float | None] = [None, None]
    with if_sound():
        counts = [positive(count) for count in page.resolution] if "XResolution" in page.tags else counts
    microns = _MICRONS.get(page.resolutionunit)
    x_mpp, y_mpp = (microns / count if microns and count else None for count in counts)
    tagged = Scale() if x_mpp and not page.is_tiled and _is_round_dpi(x_mpp) else Scale(x_mpp, y_mpp)
    described = described_scale("" if page.is_ome else page.description, counts[0])
    scale = tagged_or_described(tagged, described)
    is_believable = page.is_tiled or all(believable_mpp(Scale(side)) for side in scale[:2])
    doubts = two_resolutions(("tags", tagged.x_mpp), ("description", described.x_mpp))
    return scale if is_believable else Scale(), doubts


def _is_round_dpi(mpp: float) -> bool:
    """Cameras and editors write whatever dpi was set for a print, such as 1000."""
    dpi = MICRONS_PER_INCH / mpp
    return round(dpi) <= _MAX_FLATBED_DPI and math.isclose(dpi, round(dpi, -2), abs_tol=1)


def _is_as_stored(page: TiffPage) -> bool:
    """Tell whether tifffile gives its samples as grey or RGB already. The decoders of JPEG undo YCbCr themselves."""
    is_undone = (page.compression in _JPEG and page.axes == "YXS") or page.compression == COMPRESSION.APERIO_JP2000_YCBC
    is_plain = page.photometric in _AS_STORED or (page.photometric == PHOTOMETRIC.YCBCR and is_undone)
    return is_plain and not any(kind in _ALPHAS for kind in page.extrasamples) and page.bitspersample >= 8


def _as_meant(page: TiffPage, stored: _Samples, white: int) -> _Samples:
    """Turn rows, columns and samples into grey or RGB on white glass, as the tags say that they are meant."""
    own = page.samplesperpixel - len(page.extrasamples)
    alpha = next((kind for kind in page.extrasamples if kind in _ALPHAS), None)
    palette = page.colormap if page.photometric == PHOTOMETRIC.PALETTE else None
    shares = stored / np.float32(min(white, 2**page.bitspersample - 1))
    colours = shares[..., :own] if page.extrasamples else shares
    if palette is not None and colours.shape[2] == 1:  # Each of several channels may have one, only for display.
        colours = palette.T[stored[..., 0]] / (65535 if palette.max() > 255 else 255)
    elif page.photometric == PHOTOMETRIC.MINISWHITE:
        colours = 1 - colours
    elif page.photometric == PHOTOMETRIC.SEPARATED:
        colours = (1 - colours[..., :3]) * (1 - colours[..., 3:4])
    elif page.photometric == PHOTOMETRIC.YCBCR:
        colours = _from_ycbcr(stored[..., :3], white, page)
    if alpha:
        opacity = shares[..., own + page.extrasamples.index(alpha), None].clip(max=1)
        colours = colours * (1 if alpha == EXTRASAMPLE.ASSOCALPHA else opacity) + 1 - opacity
    return np.asarray((colours.clip(0, 1) * white).round(), stored.dtype)


def _unscanned(page: TiffPage, white: int) -> int:
    """Return the sample that an absent tile is to have."""
    if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None:
        return int(page.colormap.min(axis=0).argmax())
    return 0 if page.photometric in (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.SEPARATED) else white


def _from_ycbcr(stored: _Samples, white: int, page: TiffPage) -> _Samples:
    """By section 21 of TIFF 6.0."""
    middle = (white + 1) // 2
    full_range = (0, 1, white, 1, middle, 1, white, 1, middle, 1, white, 1)
    zero, full = _fractions(page.tags.valueof("ReferenceBlackWhite", full_range)).reshape(3, 2).T
    of_red, of_green, of_blue = _fractions(page.tags.valueof("YCbCrCoefficients", _LUMA))
    luma, cb, cr = np.moveaxis((stored - zero) / (full - zero) * (white, middle - 1, middle - 1) / white, -1, 0)
    red, blue = luma + cr * (2 - 2 * of_red), luma + cb * (2 - 2 * of_blue)
    rgb = np.dstack([red, (luma - of_red * red - of_blue * blue) / of_green, blue])
    rgb[(stored == white).all(axis=-1)] = 1  # No colour has these samples, but an absent tile does.
    return rgb


def _fractions(rationals: tuple[int, ...]) -> _Samples:
    return np.divide(rationals[::2], rationals[1::2])
