"""How a cohort or inbox finds tissue: a preset, by name or from a CLAM file, with the study's own changes."""

from collections.abc import Mapping
from pathlib import Path

from wsi_assets.cohorts.delimited import read_table
from wsi_assets.errors import StudyError, suggest
from wsi_assets.slides.presets import PRESETS, Segmentation, adjusted, from_clam


def load_segmentation(preset: str, settings: Mapping[str, object], folder: Path) -> Segmentation:
    try:
        return adjusted(load_preset(preset, folder), settings)
    except ValueError as error:
        raise StudyError(str(error)) from None


def load_preset(preset: str, folder: Path) -> Segmentation:
    """Resolve a preset's name, or the path of a CLAM preset file relative to `folder`."""
    if preset in PRESETS:
        return PRESETS[preset]
    if not preset.lower().endswith(".csv"):
        raise StudyError(f"There is no preset '{preset}'. {suggest(preset, PRESETS)} A CLAM preset file ends in .csv.")
    rows = read_table(folder / preset, required=["sthresh"]).rows
    if len(rows) != 1:
        raise StudyError(f"{preset} has {len(rows)} rows of settings, and a preset has one.")
    try:
        return from_clam(rows[0].cells)
    except ValueError as error:
        raise StudyError(f"{preset}: {error}.") from None
