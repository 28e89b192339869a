"""`wsi-assets deploy`, `accept` and `score`."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from wsi_assets.cli.printing import complain, print_answer, progress_bars, say
from wsi_assets.engine.database import Row
from wsi_assets.engine.layout import DATABASE, in_use
from wsi_assets.errors import Status, some_of
from wsi_assets.operations.comparisons import challenger_rows
from wsi_assets.operations.opening import open_live_study
from wsi_assets.operations.publishing import catch_up
from wsi_assets.scoring import NOTICE
from wsi_assets.serving.scorer import NamedFiles
from wsi_assets.serving.shift_watch import accept_baseline

_COMPARISON = ("inbox", "scans", "unusable", "agreement", "labelled", "metric", "difference", "low", "high", "note")


def deploy_experiment(path: Path, name: str, version: int | None, reason: str | None) -> None:
    study = open_live_study(path)
    versions = study.versions(name)
    before = versions.history.live
    if version is None:
        _print_challengers(list(challenger_rows(study, name)))
    with in_use(study.store):
        study.remember()
        now = versions.deploy(study.freshness, version, reason=reason)
    was = "." if before is None else " already." if now == before.number else f", and was at {before.number}."
    say(f"{name} is at version {now}{was}")
    try:
        catch_up(study.plan)
    except Exception:
        say(f"That is live, but not published yet in {DATABASE}. The next command tries again.")
        raise


def _print_challengers(rows: Sequence[Row]) -> None:
    if rows:
        say(f"Version {rows[0]['challenger_version']} in the shadow of version {rows[0]['model_version']}:")
        columns = [name for name in _COMPARISON if any(row.get(name) is not None for row in rows)]
        print_answer(columns, [list(map(row.get, columns)) for row in rows])
    for row in (row for row in rows if (row.get("high") or 0) < 0):
        back = f"wsi-assets deploy {row['experiment']} --version {row['model_version']}"
        say(f"Its {row['metric']} is clearly lower in {row['inbox']}. To go back: {back}")


def accept_inbox(path: Path, name: str, reason: str | None) -> None:
    study = open_live_study(path)
    with in_use(study.store):
        study.remember()
        count = accept_baseline(study.inbox(name), reason)
    say(f"{name} now has a baseline of {count} scans, and later ones are tested against those.")
    catch_up(study.plan)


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
