"""Set a file that belongs to no cohort before a model."""

from pathlib import Path

from wsi_assets.errors import StudyError
from wsi_assets.plan.feature_folders import filed_as
from wsi_assets.plan.presets import load_segmentation
from wsi_assets.recipes import Tiling
from wsi_assets.scoring.mask_rules import rules_for
from wsi_assets.scoring.model_folder import ModelFolder
from wsi_assets.slides.files import BAG_SUFFIXES
from wsi_assets.slides.presets import Segmentation, adjusted
from wsi_assets.slides.resolution import GivenMpp
from wsi_assets.stages.scan.scope import ScanScope
from wsi_assets.stages.slide.scope import SlideScope
from wsi_assets.stages.sources import Kind, SourceFile
from wsi_assets.stages.task import Planner
from wsi_assets.study.schema import InboxSettings, StudySettings


def kind_of(path: Path, segmentation: Segmentation) -> Kind:
    return (
        "bag file" if path.suffix.lower() in BAG_SUFFIXES else "patch folder" if segmentation.precut else "slide file"
    )


def rules_in(inbox: InboxSettings, study: StudySettings, path: Path, model: ModelFolder) -> Segmentation:
    """An inbox's `mask` adjusts the preset that it names, or else its model's own rules."""
    if "preset" in inbox.model_fields_set:
        return load_segmentation(inbox.preset, inbox.mask, study.folder)
    try:
        return adjusted(rules_for(path, model), inbox.mask)
    except ValueError as error:
        raise StudyError(str(error)) from None


def scan_scope(
    planner: Planner,
    file: SourceFile,
    model: ModelFolder,
    segmentation: Segmentation,
    given_mpp: GivenMpp,
    *,
    name: str,
    study: StudySettings | None = None,
) -> ScanScope:
    slide = SlideScope(
        planner=planner,
        cohort="",
        subject=name,
        partition="",
        file=file,
        given_mpp=given_mpp,
        segmentation=segmentation,
        tiling=Tiling(),
    )
    is_bag = file.kind == "bag file"
    return ScanScope(
        planner=planner,
        cohort="",
        subject=name,
        partition="",
        file=file,
        slide=None if is_bag else slide,
        model=model,
        filed_as=filed_as(file, model, study) if is_bag else None,
    )
