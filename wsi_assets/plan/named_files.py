"""Files that a user names on the command line, outside any cohort or inbox."""

from dataclasses import dataclass
from pathlib import Path

from wsi_assets.digests import digest, fingerprint
from wsi_assets.errors import StudyError
from wsi_assets.plan.keys import Place
from wsi_assets.plan.scans import Scan, as_text, score_tasks
from wsi_assets.plan.slides import SlidePlan, load_preset
from wsi_assets.scoring.model_folder import ModelFolder
from wsi_assets.slides.files import BAG_SUFFIXES, PHOTO_SUFFIXES, parts_of, without_suffix
from wsi_assets.slides.resolution import GivenMpp
from wsi_assets.stages.orders import SourceFile
from wsi_assets.stages.task import Task

_CAMERA_SUFFIXES = PHOTO_SUFFIXES - {".tif", ".tiff"}


@dataclass(frozen=True)
class NamedFiles:
    store: Path
    preset: str | None = None
    source_mpp: float | None = None
    preset_folder: Path = Path()

    def scan(self, path: Path) -> Scan:
        if not path.exists():
            raise StudyError(f"{path} does not exist.")
        file = SourceFile(path.absolute(), fingerprint(parts := parts_of(path)))
        if path.suffix.lower() in BAG_SUFFIXES:
            return Scan(file, None)
        from_camera = all(part.suffix.lower() in _CAMERA_SUFFIXES for part in parts)
        segmentation = load_preset(self.preset or ("photo" if from_camera else "tcga"), self.preset_folder)
        given_mpp = GivenMpp(fallback=self.source_mpp)
        return Scan(file, SlidePlan(place=self.place(path), file=file, given_mpp=given_mpp, segmentation=segmentation))

    def score_tasks(self, path: Path, model: ModelFolder) -> list[Task]:
        scan = self.scan(path)
        return score_tasks(self.place(path), scan, model, settings=digest(scan.slide and scan.slide.mask.made_from))

    def place(self, path: Path) -> Place:
        return Place(store=self.store, cohort="", subject=as_text(without_suffix(path.absolute().name)), partition="")
