"""`wsi-assets score`."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from wsi_assets.cli.printing import complain, print_answer, progress_bars, say
from wsi_assets.errors import Status, StudyError, describe
from wsi_assets.plan.deploying import require_deployed
from wsi_assets.plan.named_files import NamedFiles
from wsi_assets.plan.scans import as_text
from wsi_assets.plan.study import Plan
from wsi_assets.scoring import NOTICE
from wsi_assets.scoring.model_folder import ModelFolder
from wsi_assets.stages.workers import Workers
from wsi_assets.store.artifacts import Summary
from wsi_assets.store.locks import in_use

_BRIEF = ("scan_id", "status", "predicted", "confidence", "prediction_set", "out_of_distribution", "patches")
_FURTHER = (
    *("path", "experiment", "model_version", "reason", "warning", "doubtful", "disagreement", "novelty"),
    *("little_tissue", "seen_in_training", "source_mpp", "tissue_mm2"),
)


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


def score_files(files: NamedFiles, paths: Sequence[Path], model: ModelFolder, *, csv: bool, strict: bool) -> int:
    """Return the exit code."""
    chains = [files.score_tasks(path, model) for path in paths]
    scores: list[Summary] = []
    failures: list[str] = []
    with progress_bars() as on_progress, closing(Workers()) as workers:

        def show(share: float) -> None:
            on_progress("scores", len(scores) + len(failures) + share, len(paths))

        for path, tasks in zip(paths, chains, strict=True):
            if error := workers.run_in_turn(tasks, show):
                failures.append(f"Failed: {path}. {describe(error)}")
            else:
                scores.append(tasks[-1].artifact.summary() | {"path": as_text(path)})

    columns = (*_BRIEF, *_FURTHER) if csv else _BRIEF
    rows = [
        [
            *("|".join(cell) if isinstance(cell, list) else cell for cell in map(score.get, columns)),
            *map(score.get("probabilities", {}).get, model.classes),
        ]
        for score in scores
    ]
    print_answer([*columns, *(f"p_{name}" for name in model.classes)], rows, csv=csv)
    for score in scores:
        seen = "The model was trained on it." if score["seen_in_training"] else None
        if notes := " ".join(filter(None, (score.get("reason"), score.get("warning"), seen))):
            say(f"{score['scan_id']}: {notes}")
    for failure in failures:
        complain(failure)
    say(f"{model.experiment}, version {model.version}. {NOTICE}")
    return int(bool(failures) or (strict and any(score["status"] != Status.OK for score in scores)))
