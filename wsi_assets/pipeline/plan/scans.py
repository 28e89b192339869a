"""Set a file of no cohort before a model: an inbox's scan, or one that a command names."""

from pathlib import Path, PurePath
from typing import Any

from wsi_assets.bags.provenance import Filing, encoder_called, filing_of
from wsi_assets.engine.sources import Kind, SourceFile
from wsi_assets.engine.task import Planner
from wsi_assets.pipeline.plan.cohort_files import load_preset
from wsi_assets.pipeline.scan.scope import ScanScope
from wsi_assets.pipeline.slide.scope import SlideScope
from wsi_assets.recipes import Tiling
from wsi_assets.scoring.model_folder import ModelFolder, rules_for
from wsi_assets.slides.files import ANY_BAG_SUFFIXES
from wsi_assets.slides.presets import Segmentation, adjusted
from wsi_assets.slides.resolution import GivenMpp
from wsi_assets.study.schema import InboxSettings, StudySettings


def kind_of(path: Path, segmentation: Segmentation) -> Kind:
    if path.suffix.lower() in ANY_BAG_SUFFIXES:
        return "bag file"
    return "patch folder" if segmentation.precut else "slide file"


def rules_in(inbox: InboxSettings, study: StudySettings, path: Path, model: ModelFolder) -> Segmentation:
    """An inbox's `mask` adjusts the preset that it names, or else its model's own rules."""
    rules = load_preset(inbox.preset, study.folder) if "preset" in inbox.model_fields_set else rules_for(path, model)
    return adjusted(rules, inbox.mask)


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
    whose: dict[str, Any] = {"planner": planner, "cohort": "", "subject": name, "partition": "", "file": file}
    if file.kind == "bag file":
        return ScanScope(**whose, slide=None, model=model, filed_as=_filed_as(file, model, study))
    slide = SlideScope(**whose, given_mpp=given_mpp, segmentation=segmentation, tiling=Tiling())
    return ScanScope(**whose, slide=slide, model=model, filed_as=None)


def _filed_as(bag: SourceFile, model: ModelFolder, study: StudySettings | None) -> Filing | None:
    """Return what a bag's folders say of it, or None if that is just what the model knows of its own bags."""
    path, found = bag.path.resolve(), []
    for cohort in study.cohorts.values() if study else ():
        folders = ((name, own.resolve()) for name, own in cohort.features.items() if name and isinstance(own, Path))
        found += [(len(own.parts), name, cohort) for name, own in folders if path.is_relative_to(own)]
    _, name, holder = max(found, key=lambda one: (one[0], one[1] == model.feature_folder), default=(0, "", None))
    if holder and model.feature_folder in holder.features:
        return None if name == model.feature_folder else Filing(name, is_another_folder=True)
    addresses = [PurePath(bag.address)] if bag.remote else [bag.path.absolute(), path]  # A link has two.
    beside = study.folder if study else model.folder.resolve()
    filings = [filing_of(one.parent, beside, tuple(model.unrelated_folders)) for one in addresses]
    encoder = encoder_called(name) or next((one.encoder for one in filings if one.encoder), None)
    geometry = next((one.geometry for one in filings if one.geometry), None) if model.geometry else None
    return None if encoder == model.encoder_name and geometry in {None, model.geometry} else Filing(encoder, geometry)
