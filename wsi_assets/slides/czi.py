"""Zeiss files that OpenSlide cannot read, such as those in JPEG XR, through Zeiss's own library."""

import math
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
from defusedxml import ElementTree
from numpy.typing import NDArray
from pylibCZIrw.czi import CacheOptions, CziReader

from wsi_assets.slides.arrays import DYES, ArrayPyramid, OmeImage, not_brightfield
from wsi_assets.slides.resolution import positive
from wsi_assets.slides.slide import Scale

_CACHE_BYTES = 128 << 20
"""Its tiles are whole camera frames, so a patch needs but a small part of one."""
_DTYPES = {"Gray8": np.uint8, "Gray16": np.uint16, "Bgr24": np.uint8, "Bgr48": np.uint16}


class _Layer:
    """One layer of the pyramid, as an array of rows, columns and samples. Its scenes lie as they do on the glass."""

    def __init__(self, reader: CziReader, downsample: int, plane: dict[str, int]) -> None:
        self._reader, self._downsample, self._plane = reader, downsample, plane
        self._box, kind = reader.total_bounding_rectangle_no_pyramid, reader.pixel_types[0]
        self.shape = self._box.h // downsample, self._box.w // downsample, 3 if kind.startswith("Bgr") else 1
        self.chunks, self.dtype = (1, 1), _DTYPES[kind]

    def __getitem__(self, spans: tuple[slice, slice, slice]) -> NDArray[Any]:
        ys, xs = (range(size)[span] for size, span in zip(self.shape[:2], spans, strict=False))
        if not (ys and xs):
            return np.empty((len(ys), len(xs), self.shape[2]), self.dtype)
        step = self._downsample
        # A little more, since the library rounds the size down.
        box = self._box.x + xs.start * step, self._box.y + ys.start * step, (len(xs) + 1) * step, (len(ys) + 1) * step
        stored = self._reader.read(box, self._plane, zoom=1 / step, background_pixel=(1, 1, 1))
        return np.asarray(stored[: len(ys), : len(xs), ::-1])


def czi_image(path: Path, open_files: ExitStack) -> ArrayPyramid:
    cache = CacheOptions(max_memory_usage=_CACHE_BYTES)
    reader = open_files.enter_context(closing(CziReader(str(path), cache_options=cache)))
    stated = ElementTree.fromstring(reader.raw_metadata)
    sizes = {axis: size for axis, (_, size) in reader.total_bounding_box.items() if axis not in "XY"}
    if sizes["C"] > 1 or reader.pixel_types[0] not in _DTYPES or _glows(stated):
        raise not_brightfield()
    middle = {axis: size // 2 for axis, size in sizes.items()}
    layers = [_Layer(reader, downsample, middle) for downsample in _downsamples(reader)]
    metres = (positive(stated.findtext(f".//Scaling/Items/Distance[@Id='{axis}']/Value")) for axis in "XY")
    x_mpp, y_mpp = (side and side * 1e6 for side in metres)
    power = positive(stated.findtext(".//Information/Instrument/Objectives/Objective/NominalMagnification"))
    bits = int(positive(stated.findtext(".//Information/Image/ComponentBitCount")) or 0)
    image = OmeImage(scale=Scale(x_mpp, y_mpp, power), significant_bits=bits)
    return ArrayPyramid(layers, "YXS", image, planes=math.prod(sizes.values()))


def _glows(stated: Any) -> bool:
    return any(
        "fluorescence" in f"{channel.findtext('IlluminationType')} {channel.findtext('ContrastMethod')}".lower()
        or DYES.search(channel.get("Name", ""))
        for channel in stated.iterfind(".//Information/Image/Dimensions/Channels/Channel")
    )


def _downsamples(reader: CziReader) -> list[int]:
    """Return those of the stored layers. For any other, the library would only skip pixels."""
    found = {1}

    def note(_: int, block: Any) -> bool:
        found.add(round(block.logicalRect.w / block.physicalSize.w))
        return True

    reader.enumerate_subblocks(note)
    box, step = reader.total_bounding_rectangle_no_pyramid, min(found - {1}, default=2)
    # The narrow blocks at an edge round to other ratios.
    return sorted(own for own in found & {step**power for power in range(16)} if own <= min(box.w, box.h))
