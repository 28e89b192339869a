"""DICOM series that OpenSlide cannot read, through pydicom: focus stacks, grey scans and rarer encodings."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import lru_cache
from itertools import pairwise, product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, dcmread, encaps
from pydicom.pixels.decoders.base import get_decoder
from pydicom.pixels.utils import as_pixel_options

from wsi_assets.slides.arrays import ArrayPyramid, OmeImage, not_brightfield
from wsi_assets.slides.dicom import tile_grid
from wsi_assets.slides.resolution import positive
from wsi_assets.slides.slide import Scale, unsupported

_CACHE_BYTES = 32 << 20
_ITEM_HEADER_BYTES = 8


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
            raise unsupported(f"Its pixels are {tags.PhotometricInterpretation} in {syntax.name}")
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
            raise unsupported("Its frames are split, and no table says where")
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
            shared = _first(_first(tags, "SharedFunctionalGroupsSequence"), "PlanePositionSlideSequence")
            depth = _depth(_first(tags, "TotalPixelMatrixOriginSequence")) or _depth(shared)
            first, grid = int(tags.get("ConcatenationFrameOffsetNumber", 0)), tile_grid(tags)
            for number in range(first, first + self._count):
                plane, tile = divmod(number, math.prod(grid))
                yield *divmod(tile, grid[1]), (depth, plane)
            return
        for groups in tags.PerFrameFunctionalGroupsSequence:
            place = groups.PlanePositionSlideSequence[0]
            row, below = divmod(place.RowPositionInTotalImagePixelMatrix - 1, tags.Rows)
            column, beside = divmod(place.ColumnPositionInTotalImagePixelMatrix - 1, tags.Columns)
            if below or beside:
                raise unsupported("Its frames lie on no grid")
            yield row, column, (_depth(place), 0)


def _first(tags: Dataset, sequence: str) -> Dataset:
    return next(iter(tags.get(sequence) or ()), Dataset())


def _depth(place: Dataset) -> float:
    return float(place.get("ZOffsetInSlideCoordinateSystem") or 0)


class _Level:
    """The middle focal plane of the files of one size, as an array of rows, columns and samples."""

    def __init__(self, instances: Sequence[_Instance]) -> None:
        self.tags = tags = instances[0].tags
        self.shape = tags.TotalPixelMatrixRows, tags.TotalPixelMatrixColumns, tags.SamplesPerPixel
        self.chunks, self.dtype = (tags.Rows, tags.Columns), np.dtype(f"uint{tags.BitsAllocated}")
        stacks = defaultdict(list)
        for at, instance in enumerate(instances):
            for number, (row, column, depth) in enumerate(instance.places()):
                stacks[row, column].append((depth, at, number))
        for stack in stacks.values():
            stack.sort()
            if any(one[0] == other[0] for one, other in pairwise(stack)):
                raise unsupported("It holds several images of one size that are not focal planes")
        heights = {len(stack) for stack in stacks.values()}
        is_whole = len(stacks) == math.prod(tile_grid(tags)) and heights >= {tags.get("TotalPixelMatrixFocalPlanes", 1)}
        if "ConcatenationUID" in tags and tags.get("DimensionOrganizationType") == "TILED_FULL" and not is_whole:
            raise ValueError("a file of its series is absent.")
        self.planes = max(heights)
        self._tiles = {place: stack[len(stack) // 2][1:] for place, stack in stacks.items()}
        cached = _CACHE_BYTES // (3 * tags.Rows * tags.Columns)
        self._frame = lru_cache(cached)(lambda at, number: instances[at].frame(number))

    def __getitem__(self, spans: tuple[slice, slice, slice]) -> NDArray[Any]:
        ys, xs = (range(size)[span] for size, span in zip(self.shape[:2], spans, strict=False))
        height, width = self.chunks
        rows, columns = range(ys.start // height, -(-ys.stop // height)), range(xs.start // width, -(-xs.stop // width))
        shape = len(rows), height, len(columns), width, self.shape[2]
        tiles = np.full(shape, 2**self.tags.BitsStored - 1, self.dtype)
        for row, column in self._tiles.keys() & product(rows, columns):
            tiles[row - rows.start, :, column - columns.start] = self._frame(*self._tiles[row, column])
        whole = tiles.reshape(len(rows) * height, len(columns) * width, self.shape[2])
        return whole[ys.start % height :, xs.start % width :][: len(ys), : len(xs)]


class DicomFrames(ArrayPyramid):
    def __init__(self, files: Sequence[Path], open_files: ExitStack) -> None:
        by_size: dict[tuple[int, int], dict[str, _Instance]] = defaultdict(dict)
        for instance in (_Instance(file, open_files) for file in files):
            tags = instance.tags
            by_size[tags.TotalPixelMatrixColumns, tags.TotalPixelMatrixRows][tags.SOPInstanceUID] = instance
        levels = [_Level(list(by_size[size].values())) for size in sorted(by_size, reverse=True)]
        tags = levels[0].tags
        measures = _first(_first(tags, "SharedFunctionalGroupsSequence"), "PixelMeasuresSequence")
        y_mpp, x_mpp = (positive(1000 * (side or 0)) for side in measures.get("PixelSpacing") or (0, 0))
        self._optics = _first(tags, "OpticalPathSequence")
        scale = Scale(x_mpp, y_mpp, positive(self._optics.get("ObjectiveLensPower")))
        super().__init__(levels, "YXS", OmeImage(scale=scale, significant_bits=tags.BitsStored))
        self.note_planes(levels[0].planes)

    def icc_profile(self) -> bytes | None:
        return bytes(self._optics.get("ICCProfile") or b"") or None
