"""`wsi-assets forget`: show what goes and what stays, ask, and erase."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import typer
from filelock import FileLock

from wsi_assets.cli.printing import print_answer, say
from wsi_assets.cohorts.delimited import read_table
from wsi_assets.engine.layout import DATABASE, HISTORY, alone, is_held
from wsi_assets.engine.queries import require_own_database
from wsi_assets.engine.records import Record
from wsi_assets.engine.snapshots import walk
from wsi_assets.errors import StudyError, WsiAssetsError, describe
from wsi_assets.operations.forgetting import Erasure
from wsi_assets.operations.opening import open_live_study
from wsi_assets.operations.publishing import publish, write_report
from wsi_assets.operations.traces import unescaped
from wsi_assets.operations.watching import named_paths
from wsi_assets.pipeline.plan.cohort_files import as_text, slug
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.scoring.model_folder import MANIFEST, ModelFolder
from wsi_assets.scoring.seen import Seen, seen_by_weights
from wsi_assets.study.schema import is_url

_TEXT = {".csv", ".tsv", ".txt", ".json", ".jsonl", ".toml", ".md", ".log", ".out", ".ipynb"}
_LONGEST_TEXT_BYTES = 64 << 20
_WEIGHTS = ".safetensors"


def forget_patient(path: Path, case_id: str, reason: str, *, yes: bool) -> None:
    if not (case_id.strip() and reason.strip()):
        raise StudyError("Give the patient's case_id, and a --reason for the audit log.")
    study = open_live_study(path, only_looking=True)
    settings, erasure = study.settings, Erasure(study.settings, case_id.strip())
    require_own_database(settings.folder)
    serving = study.store / "locks" / "ui.lock"
    if is_held(serving):
        raise WsiAssetsError("`wsi-assets ui` is serving this study, and has its history open. Stop it, and try again.")
    _show(erasure)
    if erasure.is_done:
        say("This patient is forgotten already, and nothing of theirs is stored.")
    elif yes or (sys.stdin.isatty() and typer.confirm("Erase this patient? It cannot be undone.", err=True)):
        with alone(study.store, otherwise="nothing was erased"), FileLock(serving, blocking=False):
            if settings.compute.postgres:
                from wsi_assets.defs.instance import wipe_history  # Dagster is slow to import.

                wipe_history(settings)
            Erasure(settings, case_id.strip()).carry_out(reason)  # A scan may have come while the question stood.
        say("The patient is erased, and will not be read again. To make again whatever rested on them: wsi-assets run")
    else:
        say("Nothing was erased. To erase this patient, add --yes.")
        return
    try:
        publish(settings.folder)
        write_report(Plan(settings))
    except StudyError as error:
        say(f"There is no {DATABASE} or report until this is mended: {describe(error)}")


def _show(erasure: Erasure) -> None:
    study, traces = erasure.study, erasure.traces
    going = [] if erasure.is_done else erasure.derived()
    if going:
        kinds = Counter(_kind_of(path, erasure.folder) for path in going)
        records = {"scores": len({one["key"] for one in erasure.scores}), "reviews": len(erasure.reviews)}
        print_answer(("to remove", "count"), [(kind, count) for kind, count in (records | kinds).items() if count])
    _list("Their slides and scans", (place.name for place in traces.places))
    _list("Models that trained on them, which stay and are marked", _models(erasure))
    _list("Exports that trained on them or may name them, which are yours to recall", _exports(erasure))
    _list("Your own files, which are theirs or name them, to delete or edit", _own_files(erasure, going))
    _list("These stay, as another patient's, though each is the same file as one of theirs", traces.twins())
    _list("These stay, as another patient's, though each looks like one of theirs", traces.look_alikes())
    _list(
        "These stay, having no known patient, though named like them. Each id can be forgotten too", traces.namesakes()
    )
    holders = {*study.settings.cohorts, *(inbox.name for inbox in study.inboxes_with_chains)}
    made = {task.partition for task in study.plan.tasks}
    made |= {inbox.partition_of(scan) for inbox in study.inboxes_with_chains for scan in inbox.log.changes(inbox.id)}
    places = {f"{holder}.{slug(name)}" for holder in holders for name in traces.names}
    _list("If a Dagster of your own loads this study, wipe its runs' logs and these partitions", places & made)
    if erasure.scores:
        told = (inbox.settings.webhook.host or "" for inbox in study.inboxes if inbox.settings.webhook)
        _list("Webhooks that may have been sent their scores", told)


def _list(heading: str, lines: Iterable[str]) -> None:
    if own := sorted(set(lines)):
        print(f"\n{heading}:", *own, sep="\n  ")


def _kind_of(path: Path, study_folder: Path) -> str:
    if not path.is_relative_to(study_folder):
        return "your cache"
    parts = path.relative_to(study_folder).parts
    if parts[0] == "reports" and parts[1] != "heatmaps":
        return "reports (written again)"
    return "/".join(parts[:2]) if parts[0] in {"store", "reports"} else parts[0]


def _models(erasure: Erasure) -> Iterator[str]:
    study, trained = erasure.study, {model.identity for model in erasure.models}
    for id_, history in study.deployments.histories.items():
        name = study.identities.name_of("experiment", id_)
        for model in trained & history.numbers.keys():
            is_live = history.live and history.live.model == model
            remedy = f": still deployed. Use `wsi-assets run`, then `wsi-assets deploy {name}`" if is_live else ""
            yield f"{name}, version {history.numbers[model]}{remedy}"
    for inbox, folder in erasure.model_folders.items():
        yield f"{folder.folder}: still deployed in {inbox}. It is your own folder, so only its new scores are marked"


def _exports(erasure: Erasure) -> Iterator[str]:
    trained = {model.identity for model in erasure.models}
    for entry in Record(erasure.store, "audit").entries():
        if entry["action"] == "export" and entry["model"] in {None, *trained}:
            yield entry["subject"]


def _own_files(erasure: Erasure, going: list[Path]) -> Iterator[str]:
    """Search the study's folder, and every file and folder that it names."""
    index, folder, traces = erasure.study.plan.files, erasure.folder, erasure.traces
    now = {file for files in index.sources.values() for file in files.values()}
    others = now & traces.files_of_others - traces.files  # One may lie where theirs did, or be named like them.
    for file in filter(index.is_reachable, traces.files):
        if all(file.path != one.path for one in others):
            yield file.path if is_url(file.path) else as_text(index.path_of(file))
    ours = {str(path) for path in (*going, folder / "store", folder / HISTORY, folder / "paper_pseudonyms.csv")}
    ours |= {str(folder / "reports" / name) for name in ("pages", "pictures", "static")}
    ours |= {str(index.path_of(file)) for file in others}
    named = (path for path in named_paths(erasure.study.settings) if not path.is_relative_to(folder))
    for root in {folder, *named}:
        for name, stat in walk(str(root), ours):
            path = Path(name)
            is_searched = stat and (stat.st_size < _LONGEST_TEXT_BYTES or path.suffix == _WEIGHTS)
            if stat and (traces.are_in(path.name) or (is_searched and _names(erasure, path))):
                yield as_text(path)


def _names(erasure: Erasure, path: Path) -> bool:
    with suppress(StudyError, OSError):
        if path.name == MANIFEST:
            return erasure.trained(ModelFolder.load(path.parent))
        if path.suffix == _WEIGHTS:
            return bool(Seen(seen_by_weights(path)).includes(files=erasure.traces.hashes))
        if path.suffix.lower() == ".xlsx":
            return erasure.traces.are_in(str([row.cells for row in read_table(path, required=[]).rows]))
        if path.suffix.lower() in _TEXT:
            text = path.read_text(errors="replace").replace("\0", "")
            return erasure.traces.are_in(text) or erasure.traces.are_in(unescaped(text))
    return False
