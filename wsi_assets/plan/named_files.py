"""Files that a user names outside any cohort or inbox, and the model that is to read them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from wsi_assets.digests import digest, sample_hash
from wsi_assets.errors import StudyError, describe
from wsi_assets.plan.deploying import require_deployed
from wsi_assets.plan.keys import Place
from wsi_assets.plan.scans import Scan, as_text, score_tasks
from wsi_assets.plan.slides import SlidePlan, load_preset
from wsi_assets.plan.study import Plan
from wsi_assets.scoring.model_folder import ModelFolder
from wsi_assets.slides.files import BAG_SUFFIXES, PHOTO_SUFFIXES, parts_of, without_suffix
from wsi_assets.slides.resolution import GivenMpp
from wsi_assets.stages.orders import SourceFile
from wsi_assets.stages.task import Task
from wsi_assets.stages.workers import Workers
from wsi_assets.store.artifacts import Summary
from wsi_assets.store.locks import in_use

BRIEF_COLUMNS = ("scan_id", "status", "predicted", "confidence", "prediction_set", "out_of_distribution", "patches")
_FURTHER_COLUMNS = (
    *("path", "experiment", "model_version", "reason", "warning", "doubtful", "disagreement", "novelty"),
    *("little_tissue", "seen_in_training", "source_mpp", "tissue_mm2"),
)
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
        file = SourceFile(path.absolute(), sample_hash(parts := parts_of(path)))
        if path.suffix.lower() in BAG_SUFFIXES:
            return Scan(file, None)
        from_camera = all(part.suffix.lower() in _CAMERA_SUFFIXES for part in parts)
        segmentation = load_preset(self.preset or ("photo" if from_camera else "tcga"), self.preset_folder)
        given_mpp = GivenMpp(fallback=self.source_mpp)
        return Scan(file, SlidePlan(place=self.place(path), file=file, given_mpp=given_mpp, segmentation=segmentation))

    def score(
        self, paths: Sequence[Path], model: ModelFolder, on_progress: Callable[[float], None] = lambda _: None
    ) -> tuple[list[Summary], list[str]]:
        """Return the rows, and a message for each file that failed. Progress is counted in files."""
        chains = [self._score_tasks(path, model) for path in paths]
        rows: list[Summary] = []
        failures: list[str] = []
        with closing(Workers()) as workers:
            for path, tasks in zip(paths, chains, strict=True):
                if error := workers.run_in_turn(tasks, lambda share: on_progress(len(rows) + len(failures) + share)):
                    failures.append(f"Failed: {path}. {describe(error)}")
                else:
                    rows.append(score_row(tasks[-1].artifact.summary(), path, model))
        return rows, failures

    def place(self, path: Path) -> Place:
        return Place(store=self.store, cohort="", subject=as_text(without_suffix(path.absolute().name)), partition="")

    def _score_tasks(self, path: Path, model: ModelFolder) -> list[Task]:
        scan = self.scan(path)
        return score_tasks(self.place(path), scan, model, settings=digest(scan.slide and scan.slide.mask.made_from))


@contextmanager
def chosen_model(study: Path, experiment: str | None, folder: Path | None) -> Iterator[tuple[ModelFolder, Path]]:
    """Yield the model and a store to work in: the study's, so that nothing is encoded twice, or a temporary one."""
    if (experiment is None) == (folder is None):
        raise StudyError("Name one model: --experiment NAME from a study, or --model FOLDER.")
    if folder:
        with TemporaryDirectory(prefix="wsi-assets-") as store:
            yield ModelFolder.load(folder.resolve()), Path(store)
    else:
        plan = Plan.of(study)
        model = require_deployed(plan.store, plan.known_experiment(str(experiment)))
        with in_use(plan.store):
            yield model, plan.store


def score_row(score: Summary, path: Path, model: ModelFolder) -> Summary:
    """Lay a stored score out with the same columns whatever its status, and one more for each class."""
    probabilities = {f"p_{name}": score.get("probabilities", {}).get(name) for name in model.classes}
    return (
        {name: score.get(name) for name in (*BRIEF_COLUMNS, *_FURTHER_COLUMNS)}
        | {"path": as_text(path)}
        | probabilities
    )
