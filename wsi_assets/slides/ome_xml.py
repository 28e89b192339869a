"""What OME-XML says of each image, in an OME-TIFF or beside an OME-Zarr."""

import re
from typing import Any, NamedTuple

from defusedxml import ElementTree

from wsi_assets.slides.channels import Channel
from wsi_assets.slides.resolution import positive
from wsi_assets.slides.slide import Scale

_MICRONS = {"µm": 1, "μm": 1, "um": 1, "nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6}
_DYES = re.compile(r"dapi|hoechst|fitc|tritc|\bcy ?\d|alexa|\baf ?\d{3}|opal|texas ?red|gfp", re.IGNORECASE)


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
