"""Read DICOM series through OpenSlide, or else through pydicom: focus stacks, grey scans and rarer encodings."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import lru_cache, partial
from itertools import pairwise
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, dcmread, encaps
from pydicom.pixels.decoders.base import get_decoder
from pydicom.pixels.utils import as_pixel_options

from wsi_assets.doubts import Doubt
from wsi_assets.errors import some_of
from wsi_assets.slides.arrays import ArrayPyramid, OmeImage, not_brightfield
from wsi_assets.slides.dicom import by_series, has_levels, header_of, if_stated, lost_beside, series_uid
from wsi_assets.slides.openslide_file import if_supported
from wsi_assets.slides.resolution import positive
from wsi_assets.slides.scenes import SubImage, choose_scenes
from wsi_assets.slides.slide import Scale, StoredPyramid, from_tiles, unknown_kind, unreadable, unsupported

_CACHE_BYTES = 32 << 20
_ITEM_HEADER_BYTES = 8
_EPIFLUORESCENCE = "111743"


def dicom_scenes(files: Sequence[Path], open_files: ExitStack) -> list[StoredPyramid]:
    """All the series among `files` make one bag."""
    groups = by_series(files)
    scans = list(filter(has_levels, groups))
    if not scans and not all(map(series_uid, files)):
        raise unreadable("Its DICOM header is damaged, or it is not DICOM.")
    if not scans:
        fault = "It is DICOM, but holds no level of a whole-slide image."
        raise unsupported(f"{fault} Copy the whole series, or export it as a TIFF.")
    if len({header_of(series[0]).patient_id for series in scans} - {""}) > 1:
        fault = f"The folder holds {len(scans)} DICOM series of several patients."
        raise unsupported(f"{fault} Give each series a folder of its own.")
    images = []
    for series in scans:
        size = sum(file.stat().st_size for file in series)
        images.append(SubImage(f"the series of {series[0].name}", size, partial(_pyramid, series, open_files)))
    scenes = choose_scenes(images)
    unread = [file for series in groups if series not in scans for file in series]
    if others := some_of(file.name for file in (*unread, *lost_beside(files))):
        scenes[0].doubts[Doubt.FILES_LEFT_OUT] = f"These DICOM files are damaged or belong to no scan: {others}."
    return scenes


def _pyramid(series: Sequence[Path], open_files: ExitStack) -> StoredPyramid:
    files, spacings, is_stack = [file for file in series if header_of(file).is_level], {}, False
    for file in files:
        tags = Dataset()
        with if_stated():
            tags = dcmread(file, stop_before_pixels=True)
        if _is_fluorescence(tags):
            raise not_brightfield()
        with if_stated():  # Of several frames for one tile, OpenSlide would take any, or fail.
            is_stack |= tags.get("TotalPixelMatrixFocalPlanes", 1) > 1 or tags.NumberOfFrames > math.prod(_grid(tags))
        with if_stated():  # OpenSlide tells only that of level 0.
            spacings[_size(tags)] = float(_shared(tags, "PixelMeasuresSequence").PixelSpacing[1])
    pyramid = (None if is_stack else if_supported(files[0], open_files)) or _through_pydicom(files, open_files)
    pyramid.states_each_spacing = True
    if finest := spacings.get(pyramid.level_sizes[0]):
        sizes = enumerate(pyramid.level_sizes)
        pyramid.stated_downsamples = {at: round(spacings[size] / finest, 6) for at, size in sizes if size in spacings}
    return pyramid


def _is_fluorescence(tags: Dataset) -> bool:
    with if_stated():
        return any(
            code.get("CodeValue") == _EPIFLUORESCENCE
            or re.search("fluoresc|dark ?field", str(code.get("CodeMeaning")).lower())
            for path in tags.OpticalPathSequence
            for code in path.get("IlluminationTypeCodeSequence") or ()
        )
    return False


def _through_pydicom(files: Sequence[Path], open_files: ExitStack) -> ArrayPyramid:
    by_size: dict[tuple[int, int], dict[str, _Instance]] = defaultdict(dict)
    for instance in (_Instance(file, open_files) for file in files):
        by_size[_size(instance.tags)][instance.tags.SOPInstanceUID] = instance
    levels = [_Level(list(by_size[size].values())) for size in sorted(by_size, reverse=True)]
    tags = levels[0].tags
    optics, spacing = _first(tags, "OpticalPathSequence"), _shared(tags, "PixelMeasuresSequence").get("PixelSpacing")
    y_mpp, x_mpp = (positive(1000 * (side or 0)) for side in spacing or (0, 0))
    scale = Scale(x_mpp, y_mpp, positive(optics.get("ObjectiveLensPower")))
    stated = OmeImage(scale=scale, significant_bits=tags.BitsStored)
    pyramid = ArrayPyramid(levels, "YXS", stated, planes=levels[0].planes)
    pyramid.icc_profile = optics.get("ICCProfile")
    return pyramid


class _Instance:
    """One file's frames."""

    def __init__(self, path: Path, open_files: ExitStack) -> None:
        self._file = open_files.enter_context(path.open("rb"))
        self.tags = tags = dcmread(self._file, stop_before_pixels=True)
        syntax, self._count = tags.file_meta.TransferSyntaxUID, int(tags.get("NumberOfFrames", 1))
        self._decoder = get_decoder(syntax)
        self._options: dict[str, Any] = as_pixel_options(tags)
        self._options |= {"number_of_frames": 1, "pixel_keyword": "PixelData"}  # Each frame is decoded alone.
        self._options.pop("extended_offsets", None)
        if not self._decoder.is_available or syntax.is_deflated or tags.PhotometricInterpretation == "PALETTE COLOR":
            raise unknown_kind(f"Its pixels are {tags.PhotometricInterpretation} in {syntax.name}")
        if tags.PixelRepresentation or tags.BitsAllocated not in (8, 16) or tags.get("NumberOfOpticalPaths", 1) > 1:
            raise not_brightfield()
        start = self._file.seek(8 if syntax.is_implicit_VR else 12, os.SEEK_CUR)  # Past the pixels' own header.
        self._starts = self._of_fragments() if syntax.is_encapsulated else self._evenly_from(start)
        if self._starts[-1] > path.stat().st_size or len(self._starts) != self._count + 1:
            raise ValueError(f"{path.name} lacks some of its {self._count} frames.")

    def _evenly_from(self, start: int) -> list[int]:
        samples = 2 if self.tags.PhotometricInterpretation == "YBR_FULL_422" else self.tags.SamplesPerPixel
        size = self.tags.Rows * self.tags.Columns * samples * self.tags.BitsAllocated // 8
        return list(range(start, start + size * self._count + 1, size))

    def _of_fragments(self) -> list[int]:
        """Return where each frame starts, and where the last one ends."""
        listed = encaps.parse_basic_offsets(self._file)
        count, fragments = encaps.parse_fragments(self._file)
        if count > self._count and not listed:
            raise unknown_kind("Its frames are split, and no table says where")
        length = int.from_bytes(os.pread(self._file.fileno(), 4, fragments[-1] + 4), "little")
        starts = fragments if count <= self._count else [fragments[0] + offset for offset in listed]
        return [*starts, fragments[-1] + _ITEM_HEADER_BYTES + length]

    def frame(self, number: int) -> NDArray[Any]:
        start, stop = self._starts[number : number + 2]
        stored = os.pread(self._file.fileno(), stop - start, start)
        if self._decoder.is_encapsulated:
            stored = encaps.itemize_fragment(b"") + stored  # An empty table of offsets.
        pixels = np.atleast_3d(self._decoder.as_array(stored, **self._options)[0])
        return 2**self.tags.BitsStored - 1 - pixels if self.tags.PhotometricInterpretation == "MONOCHROME1" else pixels

    def places(self) -> Iterator[tuple[int, int, tuple[float, int]]]:
        """Yield each frame's row and column of tiles, and what orders it among the focal planes there."""
        tags = self.tags
        if tags.get("DimensionOrganizationType") == "TILED_FULL" or "PerFrameFunctionalGroupsSequence" not in tags:
            shared = _shared(tags, "PlanePositionSlideSequence")
            depth = _depth(_first(tags, "TotalPixelMatrixOriginSequence")) or _depth(shared)
            first, grid = int(tags.get("ConcatenationFrameOffsetNumber", 0)), _grid(tags)
            for number in range(first, first + self._count):
                plane, tile = divmod(number, math.prod(grid))
                yield *divmod(tile, grid[1]), (depth, plane)
            return
        for groups in tags.PerFrameFunctionalGroupsSequence:
            place = groups.PlanePositionSlideSequence[0]
            row, below = divmod(place.RowPositionInTotalImagePixelMatrix - 1, tags.Rows)
            column, beside = divmod(place.ColumnPositionInTotalImagePixelMatrix - 1, tags.Columns)
            if below or beside:
                raise unknown_kind("Its frames lie on no grid")
            yield row, column, (_depth(place), 0)


def _first(tags: Dataset, sequence: str) -> Dataset:
    return next(iter(tags.get(sequence) or ()), Dataset())


def _shared(tags: Dataset, sequence: str) -> Dataset:
    return _first(_first(tags, "SharedFunctionalGroupsSequence"), sequence)


def _size(tags: Dataset) -> tuple[int, int]:
    return tags.TotalPixelMatrixColumns, tags.TotalPixelMatrixRows


def _grid(tags: Dataset) -> tuple[int, int]:
    return math.ceil(tags.TotalPixelMatrixRows / tags.Rows), math.ceil(tags.TotalPixelMatrixColumns / tags.Columns)


def _depth(place: Dataset) -> float:
    return float(place.get("ZOffsetInSlideCoordinateSystem") or 0)


class _Level:
    """The middle focal plane of the files of one size, as an array of rows, columns and samples."""

    def __init__(self, instances: Sequence[_Instance]) -> None:
        self.tags = tags = instances[0].tags
        self.shape = tags.TotalPixelMatrixRows, tags.TotalPixelMatrixColumns, tags.SamplesPerPixel
        self.chunks, self.dtype = (tags.Rows, tags.Columns), np.dtype(f"uint{tags.BitsAllocated}")
        stacks = defaultdict(list)
        for instance in instances:
            for number, (row, column, depth) in enumerate(instance.places()):
                stacks[row, column].append((depth, partial(instance.frame, number)))
        for stack in stacks.values():
            stack.sort(key=itemgetter(0))
            if any(one[0] == other[0] for one, other in pairwise(stack)):
                raise unknown_kind("It holds several images of one size that are not focal planes")
        heights = {len(stack) for stack in stacks.values()}
        is_whole = len(stacks) == math.prod(_grid(tags)) and heights >= {tags.get("TotalPixelMatrixFocalPlanes", 1)}
        if "ConcatenationUID" in tags and tags.get("DimensionOrganizationType") == "TILED_FULL" and not is_whole:
            raise ValueError("a file of its series is absent.")
        self.planes = max(heights)
        middles = {place: stack[len(stack) // 2][1] for place, stack in stacks.items()}
        cached = lru_cache(_CACHE_BYTES // (3 * tags.Rows * tags.Columns))
        self._tile = cached(lambda *place: middles[place]() if place in middles else None)

    def __getitem__(self, spans: tuple[slice, slice, slice]) -> NDArray[Any]:
        ys, xs = (range(size)[span] for size, span in zip(self.shape[:2], spans, strict=False))
        glass = np.full((len(ys), len(xs), self.shape[2]), 2**self.tags.BitsStored - 1, self.dtype)
        return from_tiles(glass, xs.start, ys.start, self.chunks, self._tile)
