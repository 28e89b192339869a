"""`wsi-assets score`."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from wsi_assets.cli.printing import complain, print_answer, progress_bars, say
from wsi_assets.errors import Status, describe
from wsi_assets.plan.named_files import BRIEF_COLUMNS, NamedFiles, score_row
from wsi_assets.scoring import NOTICE
from wsi_assets.scoring.model_folder import ModelFolder
from wsi_assets.stages.workers import Workers
from wsi_assets.store.artifacts import Summary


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
                scores.append(score_row(tasks[-1].artifact.summary(), path, model))

    columns = [name for name in score_row({}, Path(), model) if csv or name in BRIEF_COLUMNS or name.startswith("p_")]
    rows = [["|".join(cell) if isinstance(cell, list) else cell for cell in map(row.get, columns)] for row in scores]
    print_answer(columns, rows, csv=csv)
    for score in scores:
        seen = "The model was trained on it." if score["seen_in_training"] else None
        if notes := " ".join(filter(None, (score.get("reason"), score.get("warning"), seen))):
            say(f"{score['scan_id']}: {notes}")
    for failure in failures:
        complain(failure)
    say(f"{model.experiment}, version {model.version}. {NOTICE}")
    return int(bool(failures) or (strict and any(score["status"] != Status.OK for score in scores)))
