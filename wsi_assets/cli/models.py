"""`wsi-assets deploy` and `score`."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from wsi_assets.cli.printing import complain, print_answer, progress_bars, say
from wsi_assets.engine.layout import DATABASE, in_use
from wsi_assets.errors import Status, some_of
from wsi_assets.operations.opening import open_live_study
from wsi_assets.operations.publishing import catch_up
from wsi_assets.scoring import NOTICE
from wsi_assets.serving.scorer import NamedFiles


def deploy_experiment(path: Path, name: str, version: int | None, reason: str | None) -> None:
    study = open_live_study(path)
    versions = study.versions(name)
    before = versions.history.live
    with in_use(study.store):
        study.remember()
        versions.deploy(study.freshness, version, reason=reason)
    now = versions.load().version
    was = "." if before is None else " already." if now == before.number else f", and was at {before.number}."
    say(f"{name} is at version {now}{was}")
    try:
        catch_up(study.plan)
    except Exception:
        say(f"That is live, but not published yet in {DATABASE}. The next command tries again.")
        raise


def score_files(files: NamedFiles, paths: Sequence[Path], covariates: Path | None, *, csv: bool, strict: bool) -> int:
    """Return the exit code."""
    with progress_bars() as show:
        scores, failures = files.score(paths, covariates, partial(show, "scores"))
    columns = [name for name in files.columns if csv or name in files.brief_columns or name.startswith("p_")]
    rows = [["|".join(cell) if isinstance(cell, list) else cell for cell in map(row.get, columns)] for row in scores]
    print_answer(columns, rows, csv=csv)
    scans_by_note = defaultdict(list)
    for score in scores:
        seen = "The model was trained on it." if score["seen_in_training"] else None
        for note in filter(None, (score.get("reason"), score.get("warning"), seen)):
            scans_by_note[note].append(score["scan_id"])
    for note, scan_ids in scans_by_note.items():
        say(f"{some_of(scan_ids)}: {note}")
    for failure in failures:
        complain(failure)
    say(f"{files.model.experiment}, version {files.model.version}. {NOTICE}")
    return int(bool(failures) or (strict and any(score["status"] != Status.OK for score in scores)))
