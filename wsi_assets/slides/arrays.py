"""What TIFF series and OME-Zarr images share: OME's metadata, and a pyramid of chunked arrays with named axes."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from defusedxml import ElementTree
from numpy.typing import DTypeLike, NDArray

from wsi_assets.doubts import Doubt
from wsi_assets.errors import UnusableSlideError
from wsi_assets.slides.resolution import positive
from wsi_assets.slides.slide import Box, Pixels, Scale, StoredPyramid, decoding, if_sound, unsupported

_MICRONS = {"µm": 1, "μm": 1, "um": 1, "nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6}
DYES = re.compile(r"dapi|hoechst|fitc|tritc|\bcy ?\d|alexa|\baf ?\d{3}|opal|texas ?red|gfp", re.IGNORECASE)
_CAMERA_BITS = (8, 10, 12, 14)
_WHITE = 2**16 - 1
_WINDOW_PX, _WINDOWS_ACROSS, _WHOLE_PX = 256, 5, 4_000_000
RGB = ["FF0000", "00FF00", "0000FF"]
_COLOUR = re.compile(r"(?<![a-z])(red|green|blue|[rgb])(?![a-z])", re.IGNORECASE)
_MARKER = re.compile(
    r"(?<![a-z])(dna|draq|syto[x]?|cd ?\d+|(?:cyto)?keratin|pan-?ck|ki-?67|foxp3|pd-?l?1|vimentin|a?sma"
    r"|ha?ematoxylin|eosin|dab|residual)(?![a-z])",
    re.IGNORECASE,
)


class Channel(NamedTuple):
    name: str = ""
    colour: str = ""
    """As RRGGBB."""


class OmeImage(NamedTuple):
    name: str = ""
    scale: Scale = Scale()
    significant_bits: int = 0
    is_fluorescence: bool = False
    channels: Sequence[Channel] = ()

    def bits(self, dtype: DTypeLike) -> int:
        """Return how many of the stored bits are said to count. Refuse what cannot be brightfield."""
        stored = np.dtype(dtype)
        if self.is_fluorescence:
            raise not_brightfield()
        if stored.kind != "u" or stored.itemsize > 2:
            reason = f"Its samples are {stored.name}. Only brightfield slides of unsigned 8 or 16 bits are supported."
            raise unsupported(reason)
        return 8 if stored.itemsize == 1 else min(16, max(8, self.significant_bits or 16))


def ome_images(xml: str | bytes) -> Iterator[OmeImage]:
    root = ElementTree.fromstring(xml)
    lenses = root.iterfind("{*}Instrument/{*}Objective")
    powers = {lens.get("ID"): positive(lens.get("NominalMagnification")) for lens in lenses}
    only_power = next(iter(powers.values())) if len(powers) == 1 else None
    for image in root.iterfind("{*}Image"):
        lens = image.find("{*}ObjectiveSettings")
        power = only_power if lens is None else powers.get(lens.get("ID"))
        for pixels in image.iterfind("{*}Pixels"):
            channels = pixels.findall("{*}Channel")
            yield OmeImage(
                image.get("Name", ""),
                Scale(_physical_size_um(pixels, "X"), _physical_size_um(pixels, "Y"), power),
                int(positive(pixels.get("SignificantBits")) or 0),
                any(map(_glows, channels)),
                [Channel(one.get("Name", ""), _colour(one.get("Color", ""))) for one in channels],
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
    return bool(fluor or has_wavelength or DYES.search(channel.get("Name", "")))


def named_order(channels: Sequence[Channel]) -> list[int] | None:
    """Return where red, green and blue are stored, if the names say so."""
    # The last one counts, as a name may begin with that of block B.
    initials = [(_COLOUR.findall(channel.name) or [" "])[-1][0].lower() for channel in channels]
    return [initials.index(initial) for initial in "rgb"] if sorted(initials) == sorted("rgb") else None


def _rgb_order(channels: Sequence[Channel]) -> tuple[list[int], dict[str, str]]:
    """Return where red, green and blue are stored, and any doubt that they are those."""
    stored = [0, 1, 2]
    if len(channels) != len(stored):
        return stored, {}
    names, colours = [channel.name for channel in channels], [channel.colour for channel in channels]
    # A brightfield scan may be named after its one antibody or its two stains, but then every channel is.
    if len({found[1].lower() for name in names if (found := _MARKER.search(name))}) > 1:
        reason = f"Its channels, {', '.join(names)}, are markers or separated stains. Only RGB or grey is supported."
        raise unsupported(reason)
    if order := named_order(channels):
        return order, {}
    order = [colours.index(colour) for colour in RGB] if sorted(colours) == sorted(RGB) else stored
    if len({re.sub(r"[\W\d_]", "", name).lower() for name in names} - {""}) > 1:
        fault = f"named {', '.join(names)}"
    elif len(set(colours) - {""}) > 1 and colours != RGB:
        fault = f"shown in the colours {', '.join(colours)}"
    else:
        return order, {}
    read_as = ", ".join(("red", "green", "blue")[order.index(at)] for at in stored)
    message = f"Its channels are {fault}, and are read as {read_as}. If it is not brightfield, leave it out."
    return order, {Doubt.CHANNELS_IN_DOUBT: message}


class ArrayPyramid(StoredPyramid):
    """`axes` has a letter for each dimension: Y and X, S or C for colour, and any other for a stack of planes."""

    _may_be_shallow = True
    _convert: Callable[[NDArray[Any], int], NDArray[Any]] | None = None
    """It takes samples and the value of white to grey or RGB, where they are stored as neither."""

    def __init__(self, levels: Sequence[Any], axes: str, stated: OmeImage, *, planes: int = 1) -> None:
        """`planes` is for levels that are themselves the middle of a stack."""
        bits, sizes = stated.bits(levels[0].dtype), dict(zip(axes, levels[0].shape, strict=True))
        self._levels, self._axes, self._bits = levels, axes, bits
        if sizes.get("C", 1) not in {1, 3}:
            raise not_brightfield()
        self.level_sizes = tuple((level.shape[axes.index("X")], level.shape[axes.index("Y")]) for level in levels)
        downsamples = [sizes["X"] / width for width, _ in self.level_sizes]
        super().__init__(Box(0, 0, sizes["X"], sizes["Y"]), downsamples, stated.scale)
        self._colour_axis = next((axis for axis in "SC" if axis in sizes), None)
        self._order, self.doubts = _rgb_order(stated.channels if self._colour_axis == "C" and sizes["C"] == 3 else ())
        if bits == 16 and self._may_be_shallow:
            with if_sound():
                self._bits = _used_bits(levels[-1], axes)
        if self._bits != bits:
            self.doubts[Doubt.BIT_DEPTH_INFERRED] = (
                f"It stores 16 bits, but its values fit {self._bits}, so {2**self._bits - 1} is taken for white."
            )
        self._planes = {axis: size // 2 for axis, size in sizes.items()}  # The middle of a focus stack.
        planes *= math.prod(size for axis, size in sizes.items() if axis not in ("X", "Y", self._colour_axis))
        if planes > 1:
            self.doubts[Doubt.ONE_PLANE_OF_SEVERAL] = f"It is a stack of {planes} planes. The middle one is read."

    def read(self, x: int, y: int, *, level: int, width_px: int, height_px: int) -> Pixels:
        left, top = (round(at / self.downsamples[level]) for at in (x, y))
        spans = {"X": slice(max(left, 0), max(left + width_px, 0)), "Y": slice(max(top, 0), max(top + height_px, 0))}
        spans |= {self._colour_axis: slice(None)} if self._colour_axis else {}
        with decoding():
            stored = self._levels[level][tuple(spans.get(axis, self._planes[axis]) for axis in self._axes)]
        kept = [axis for axis in self._axes if axis in spans]
        stored = np.atleast_3d(stored.transpose([kept.index(axis) for axis in sorted(kept, key="YXSC".index)]))
        if self._convert:
            stored = self._convert(stored, 2**self._bits - 1)
        if self._order != sorted(self._order):
            stored = stored[..., self._order]
        region = np.full((height_px, width_px, 3), 255, np.uint8)
        within = region[max(-top, 0) :, max(-left, 0) :][: stored.shape[0], : stored.shape[1]]
        within[:] = np.minimum(stored[..., : 3 if stored.shape[2] >= 3 else 1] >> (self._bits - 8), 255)
        return region


def not_brightfield() -> UnusableSlideError:
    return unsupported("It is not an RGB or grey image, as in fluorescence. Only brightfield slides are supported.")


def _used_bits(level: Any, axes: str) -> int:
    """Cameras store 12 or 14 bits in 16 without saying so, which would read as black.

    Judge by the brightest values of a coarse level, which in brightfield are glass.
    """
    sizes = dict(zip(axes, level.shape, strict=True))
    is_whole = sizes["X"] * sizes["Y"] <= _WHOLE_PX or level.chunks[axes.index("Y")] >= sizes["Y"]
    side, across = (max(sizes.values()), 1) if is_whole else (_WINDOW_PX, _WINDOWS_ACROSS)
    samples = []
    for y, x in product(*(np.linspace(0, max(0, sizes[axis] - side), across).astype(int).tolist() for axis in "YX")):
        spans = {"Y": slice(y, y + side), "X": slice(x, x + side), "S": slice(3), "C": slice(3)}
        stored = level[tuple(spans.get(axis, sizes[axis] // 2) for axis in axes)].ravel()
        samples.append(stored[:: 1 + len(stored) // _WHOLE_PX * 3])
    values = np.concatenate(samples)
    values = values[(values > 0) & (values < _WHITE)]  # The rest is what was not scanned.
    if not values.size:
        return 16
    typical, brightest = np.percentile(values, [50, 99.9])
    bits = next((bits for bits in _CAMERA_BITS if brightest < 2**bits), 16)
    return bits if typical >= 2**bits / 8 else 16  # A dark ground is not brightfield at any depth.
