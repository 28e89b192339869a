"""OME-Zarr: one image, or several in bioformats2raw's layout."""

import os
import re
from dataclasses import replace
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import zarr
from numcodecs.errors import UnknownCodecError

from wsi_assets.doubts import Doubt
from wsi_assets.errors import agreeing, counted, some_of
from wsi_assets.slides.arrays import DYES, RGB, ArrayPyramid, Channel, OmeImage, named_order, ome_images
from wsi_assets.slides.resolution import positive, two_resolutions
from wsi_assets.slides.scenes import SubImage, choose_scenes
from wsi_assets.slides.slide import Scale, StoredPyramid, unknown_kind, unreadable, unsupported

_MICRONS = {"micrometer": 1, "micron": 1, "µm": 1, "um": 1, "nanometer": 1e-3, "millimeter": 1e3, "centimeter": 1e4}
_NEWEST = [0, 6]
_METADATA_FILES = {".zarray", ".zattrs", "zarr.json"}


def zarr_scenes(path: Path) -> list[StoredPyramid]:
    try:
        return _scenes(path)
    except (UnknownCodecError, zarr.errors.UnknownCodecError) as error:
        raise unknown_kind(f"Its compression is unknown ({error})") from error


def _scenes(path: Path) -> list[StoredPyramid]:
    root = zarr.open(path, mode="r")
    if isinstance(root, zarr.Array):
        raise unknown_kind("It is a bare Zarr array")
    version = str(_attributes(root).get("version", ""))
    if [int(number) for number in re.findall(r"\d+", version)[:2]] > _NEWEST:
        raise unknown_kind(f"It is of OME-Zarr {version}")
    xml = path / "OME" / "METADATA.ome.xml"
    described = dict(enumerate(ome_images(xml.read_bytes()))) if xml.is_file() else {}
    images, absent = [], []
    for at, name in enumerate(_image_groups(root, path)):
        if name and name not in root:
            absent.append(name)
            continue
        group: Any = root[name] if name else root
        stated, multiscale = described.get(at, OmeImage()), _multiscale(group)
        sizes = dict(zip(_axes(multiscale), group[multiscale["datasets"][0]["path"]].shape, strict=True))
        label = str(stated.name or multiscale.get("name") or f"image {at + 1}")
        images.append(SubImage(label, sizes["X"] * sizes["Y"], partial(_ZarrImage, path / name, group, stated)))
    if absent and not images:
        raise unreadable("Its images are absent or have no metadata. Copy it whole.")
    if not images:
        raise unsupported("It is a Zarr folder, but no OME-Zarr image. Convert the scan with bioformats2raw.")
    scenes = choose_scenes(images)
    if absent:
        scenes[0].doubts[Doubt.IMAGES_ABSENT] = f"Series {some_of(absent)} of it cannot be found. Was it copied whole?"
    return scenes


def _image_groups(root: zarr.Group, path: Path) -> list[str]:
    if "multiscales" in _attributes(root):
        return [""]
    if "plate" in _attributes(root):
        raise unsupported("It is a plate of wells, not a slide. Name each well's image.")
    listed = _attributes(root["OME"]).get("series") if "OME" in root else None
    folders = [one.name for one in path.iterdir() if re.fullmatch(r"0|[1-9]\d{0,3}", one.name) and one.is_dir()]
    numbers = [int(name) for name in folders if not isinstance(root.get(name), zarr.Array)]
    # Series are numbered from 0, so a gap is one that has been lost.
    numbered = sorted(numbers) if listed else range(max(numbers, default=-1) + 1)
    return list(dict.fromkeys(map(str, [*(listed or ()), *numbered])))


def _attributes(group: Any) -> dict[str, Any]:
    """Version 0.5 keeps them under a key of their own."""
    return dict(group.attrs.get("ome") or group.attrs)


def _multiscale(group: Any) -> dict[str, Any]:
    """Return it as version 0.5 has it. In 0.6 the axes are those of the system that the levels are mapped to."""
    multiscale = dict(_attributes(group)["multiscales"][0])
    if systems := multiscale.get("coordinateSystems"):
        output = multiscale["datasets"][0]["coordinateTransformations"][0].get("output") or systems[0]
        name = output["name"] if isinstance(output, dict) else output
        multiscale["axes"] = {system["name"]: system["axes"] for system in systems}[name]
        multiscale.pop("coordinateTransformations", None)  # They lead on to other systems.
    return multiscale


def _channels(group: Any) -> list[Channel]:
    """Return the settings for display. They are optional, so malformed ones count as none."""
    omero = _attributes(group).get("omero")
    listed = omero.get("channels") if isinstance(omero, dict) else None
    settings = [one if isinstance(one, dict) else {} for one in listed] if isinstance(listed, list) else []
    return [Channel(str(one.get("label") or ""), str(one.get("color") or "").lstrip("#").upper()) for one in settings]


def _axes(multiscale: dict[str, Any]) -> str:
    """Before version 0.3 there are always five, and before 0.4 they are only named."""
    axes = [axis if isinstance(axis, dict) else {"name": axis} for axis in multiscale.get("axes", "tczyx")]
    return "".join("C" if axis.get("type") == "channel" else axis["name"][0].upper() for axis in axes)


def _factor(holder: dict[str, Any], axis: int) -> float:
    listed = holder.get("coordinateTransformations") or []
    steps = [step for one in listed for step in one.get("transformations", [one])]  # One may be a sequence.
    return float(prod(step["scale"][axis] for step in steps if step["type"] == "scale"))


def _mpp(multiscale: dict[str, Any], axis: int) -> float | None:
    stated = multiscale.get("axes", "tczyx")[axis]
    microns = _MICRONS.get(stated.get("unit", "")) if isinstance(stated, dict) else None
    return positive(_factor(multiscale, axis) * _factor(multiscale["datasets"][0], axis) * microns) if microns else None


class _ZarrImage(ArrayPyramid):
    def __init__(self, folder: Path, group: Any, stated: OmeImage) -> None:
        multiscale, shown = _multiscale(group), _channels(group)
        channels = shown if any(channel.name for channel in shown) else stated.channels
        colours = [channel.colour for channel in shown if channel.colour]
        # Writers that are given no colours show every channel in white.
        is_tinted = len(set(colours)) > 1 and colours != RGB and not named_order(channels)
        glows = stated.is_fluorescence or is_tinted or any(DYES.search(channel.name) for channel in shown)
        axes, datasets = _axes(multiscale), multiscale["datasets"]
        x_axis, y_axis = axes.index("X"), axes.index("Y")
        scale = Scale(_mpp(multiscale, x_axis), _mpp(multiscale, y_axis), stated.scale.objective_power)
        image = stated._replace(scale=scale if scale.x_mpp else stated.scale, is_fluorescence=glows, channels=channels)
        arrays = [group[dataset["path"]] for dataset in datasets]
        white = 2 ** image.bits(arrays[0].dtype) - 1
        super().__init__([_white_where_absent(array, white) for array in arrays], axes, image)
        self.doubts |= two_resolutions(("Zarr metadata", scale.x_mpp), ("OME-XML", stated.scale.x_mpp))
        factors = [_factor(dataset, x_axis) for dataset in datasets]
        self.stated_downsamples = {level: factor / factors[0] for level, factor in enumerate(factors) if factors[0]}
        # Writers leave out a chunk that holds only the fill value, so absent white ones are no loss.
        if not arrays[0].fill_value and (absent := _absent_chunks(folder / datasets[0]["path"], arrays[0])):
            self.doubts[Doubt.CHUNKS_ABSENT] = (
                f"{counted(absent, 'chunk')} of its finest level {agreeing(absent, 'is', 'are')} absent, "
                "and read as glass. Was it copied whole?"
            )


def _white_where_absent(array: Any, white: int) -> Any:
    if array.fill_value:
        return array
    return zarr.Array(zarr.AsyncArray(replace(array.metadata, fill_value=white), array.store_path))


def _absent_chunks(folder: Path, array: Any) -> int:
    expected = prod(-(-size // piece) for size, piece in zip(array.shape, array.shards or array.chunks, strict=True))
    return int(max(0, expected - sum(len(set(names) - _METADATA_FILES) for _, _, names in os.walk(folder))))
