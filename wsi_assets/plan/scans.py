"""Set a file that belongs to no cohort before a model."""

from pathlib import Path

from wsi_assets.recipes import Tiling
from wsi_assets.scoring.model_folder import ModelFolder
from wsi_assets.slides.files import BAG_SUFFIXES
from wsi_assets.slides.presets import Segmentation
from wsi_assets.slides.resolution import GivenMpp
from wsi_assets.stages.scan.scope import ScanScope
from wsi_assets.stages.slide.scope import SlideScope
from wsi_assets.stages.sources import Kind, SourceFile
from wsi_assets.stages.task import Planner


def kind_of(path: Path, segmentation: Segmentation) -> Kind:
    return (
        "bag file" if path.suffix.lower() in BAG_SUFFIXES else "patch folder" if segmentation.precut else "slide file"
    )


def scan_scope(
    planner: Planner,
    file: SourceFile,
    model: ModelFolder,
    segmentation: Segmentation,
    source_mpp: float | None,
    *,
    name: str,
) -> ScanScope:
    slide = SlideScope(
        planner=planner,
        cohort="",
        subject=name,
        partition="",
        file=file,
        given_mpp=GivenMpp(fallback=source_mpp),
        segmentation=segmentation,
        tiling=Tiling(),
    )
    pixels = None if file.kind == "bag file" else slide
    return ScanScope(planner=planner, cohort="", subject=name, partition="", file=file, slide=pixels, model=model)
