"""Bring a study of an earlier format up to this one.

Old files are only read until the stamp changes, so a kill loses nothing.
"""

import json
import logging
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, fields, replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import polars as pl
from filelock import FileLock

from wsi_assets.digests import cached_full_hash
from wsi_assets.drafts import Json, replacing
from wsi_assets.engine.artifacts import Artifact, Draft, Origin, share
from wsi_assets.engine.file_index import Entry, FileIndex, KnownFile
from wsi_assets.engine.freshness import Freshness, note_made
from wsi_assets.engine.layout import DATABASE, STORE_FORMAT, alone, format_of, stamp, store_of
from wsi_assets.engine.queries import is_of_another_release
from wsi_assets.engine.records import RECORDS, Record, audit, signed
from wsi_assets.engine.task import Planner, Task
from wsi_assets.errors import DamagedModelError, StudyError, WsiAssetsError, counted
from wsi_assets.operations.format_1 import RECORD, Format1Keys, read_strictly, whole_record
from wsi_assets.operations.publishing import publish_planned, publish_scores
from wsi_assets.pipeline.experiment.metrics import MetricsStage
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.pipeline.registry import with_needs
from wsi_assets.pipeline.scan.scan_score import Prediction
from wsi_assets.scoring.model_folder import ModelFolder
from wsi_assets.serving.identities import Identity, Kind, experiments_of, inboxes_of
from wsi_assets.serving.inbox import Inbox, index_source
from wsi_assets.serving.live_study import LiveStudy
from wsi_assets.serving.model_versions import keep
from wsi_assets.serving.score_log import FirstScan, Score, ScoreLog
from wsi_assets.slides.files import BAG_SUFFIXES, parts_of
from wsi_assets.study.schema import StudySettings

WAY_BACK = "before_upgrade"
_NEVER_EDITED = ("store", "reports")
"""Their files are replaced and not written to, apart from records, so a second name costs nothing and keeps each."""
_README = f"""These are the study's files as the earlier release left them. `wsi-assets clean` removes them.
To go back, stop `ui` and every run, and type this in the study's folder. What was done since is then in upgraded/.

    mkdir upgraded && find store reports dagster_home {DATABASE} -prune -exec mv {{}} upgraded/ \\; 2>/dev/null
    mv upgraded/store/{WAY_BACK}/study/* .
"""
_UNSIGNED = {"who": "unknown", "reason": "It was deployed under format 1, which kept no log."}


def migrate(study: StudySettings, *, only_looking: bool = False) -> None:
    """Only format 1 needs converting. Any study keeps a way back before a later release writes to it."""
    store = store_of(study.folder)
    if format_of(store) == STORE_FORMAT and (only_looking or not is_of_another_release(study.folder)):
        return
    with FileLock(store / "locks" / "migrating.lock"):
        if format_of(store) > 1:
            _keep_way_back(study.folder)
            stamp(store)
            return
        logging.getLogger(__name__).warning("Migrating the study from format 1. Each of its slides is read once.")
        with alone(store, otherwise="it cannot be migrated"):
            _keep_way_back(study.folder)
            stamp(store, 1)
            for name in RECORDS:
                Record(store, name).begin()
            _migrate_files(study, store)
            _migrate_records(Plan(study))
        _publish(study)
        stamp(store)


def _publish(study: StudySettings) -> None:
    """The tables show the same results until a run, even where today's rules split otherwise or refuse the study."""
    with suppress(StudyError):
        first = adopt_artifacts(Plan(study))
        trained = (name for name in study.experiments if first.versions(name).history.live)
        if all(first.freshness.current(first.plan.experiment(name).output(MetricsStage.of).task) for name in trained):
            publish_planned(first)
            return
    publish_scores(study.folder)


def _keep_way_back(study_folder: Path) -> None:
    """The caller holds the lock of migrations. A way back that is there already leads further, and stays."""
    kept = study_folder / "store" / WAY_BACK
    if kept.exists():
        return
    with replacing(kept, over_folder=True) as draft:
        for name in ("store", "reports", "dagster_home", DATABASE):
            path, copy = study_folder / name, draft / "study" / name
            if path.is_dir():
                copy_file = _link if name in _NEVER_EDITED else shutil.copy2
                shutil.copytree(path, copy, True, shutil.ignore_patterns(draft.name), copy_file)
            elif path.exists():
                shutil.copy2(path, copy)
        (draft / "README.txt").write_text(_README, encoding="utf-8")
    logging.getLogger(__name__).warning("Upgrading the study. Until `clean`, you can go back: see %s/README.txt", kept)


def _link(source: str, target: str) -> None:
    (shutil.copy2 if source.endswith(".jsonl") else share)(Path(source), Path(target))


class _Listed(NamedTuple):
    source: str
    name: str
    path: Path
    stat: str
    sample_hash: str


def _migrate_files(study: StudySettings, store: Path) -> None:
    """Read every reachable file in full, once. It keeps its fingerprint, unless another file had the same."""
    index = FileIndex(store)
    listed = list(_listed(study, store, index))
    paths = defaultdict(set)
    for file in listed:
        paths[file.sample_hash].add(file.path)
    shared = {sample for sample, own in paths.items() if len(own) > 1 and len(set(map(_content, own))) > 1}

    def known(file: _Listed) -> KnownFile:
        # Another scan may take an archived one's name, and there is nothing to compare it with.
        in_doubt = file.sample_hash in shared or (file.source.startswith("inbox:") and not file.path.exists())
        sample, path = "" if in_doubt else file.sample_hash, index.relative(file.path)
        return KnownFile(path=path, stat=file.stat, sample_hash=sample, full_hash=None, fingerprint=file.sample_hash)

    Record(store, "files").begin(Entry(file.source, file.name, known(file)).as_json() for file in listed)
    for source in dict.fromkeys(file.source for file in listed):
        index.identify(source, {file.name: file.path for file in listed if file.source == source})
    index.save()


def _listed(study: StudySettings, store: Path, index: FileIndex) -> Iterator[_Listed]:
    folders = {
        index.folder_source(kind, folder): folder
        for cohort in study.cohorts.values()
        for kind, folder in (("slides", cohort.slides), ("features", next(iter(cohort.features.values()), None)))
        if isinstance(folder, Path)
    }
    for name, path, stat, sample in chain.from_iterable(map(_read, store.glob("fingerprints/cohorts/*.json"))):
        kind = "features" if path.suffix.lower() in BAG_SUFFIXES else "slides"
        places = {source: _within(folder, path, study) for source, folder in folders.items() if source.startswith(kind)}
        found = {source: place for source, place in places.items() if place}
        for source, place in (found or {index.folder_source(kind, path.parent): path}).items():
            yield _Listed(source, name, place, stat, sample)
    for listing in store.glob("fingerprints/inboxes/*.json"):
        inbox = study.inboxes.get(listing.stem)
        for name, path, stat, sample in _read(listing):
            moved = _within(inbox.folder, path, study) if inbox and isinstance(inbox.folder, Path) else None
            yield _Listed(index_source(listing.stem), name, moved or path, stat, sample)


def _read(listing: Path) -> list[tuple[str, Path, str, str]]:
    with suppress(ValueError, AttributeError):  # Format 1 took a damaged one as empty too.
        files = json.loads(listing.read_bytes()).items()
        return [(name, Path(path), stat, sample) for name, (path, stat, sample) in files]
    return []


def _within(folder: Path, path: Path, study: StudySettings) -> Path | None:
    """Return where a file of `folder` is now. Its path was absolute, and the study may have moved since."""
    if path.is_relative_to(folder):
        return path
    if not folder.is_relative_to(study.folder) or path.is_relative_to(study.folder):
        return None
    if folder == study.folder:
        return folder / path.name
    before, found, rest = str(path).rpartition(f"/{folder.relative_to(study.folder)}/")
    return folder / rest if before and found else None


def _content(path: Path) -> str:
    try:
        return cached_full_hash(parts_of(path))
    except OSError:  # What cannot be compared is taken to differ.
        return str(path)


def _migrate_records(plan: Plan) -> None:
    """An experiment's or inbox's id is the name that it had."""
    store = plan.store
    deployments = [
        entry for listing in sorted(store.glob("deployments/*.json")) for entry in _deployments(store, listing)
    ]
    identities = {entry["key"]: entry["model"] for entry in deployments}
    for inbox in plan.study.inboxes.values():
        with suppress(StudyError):
            model = inbox.model_folder and ModelFolder.load(inbox.model_folder)
            identities |= {model.key: model.identity} if model else {}
    versions = {(entry["experiment"], entry["key"]) for entry in deployments}
    found = (_score(plan, folder, identities, versions) for folder in store.glob("scan_score/??/*"))
    scores = sorted(filter(None, found), key=lambda score: score.scored_at)
    Record(store, "deployments").begin(deployments)
    Record(store, "scores").begin(map(asdict, scores))
    Record(store, "names").begin(map(asdict, _names(plan, deployments, scores)))
    detail = f"with {counted(len(versions), 'deployed version')} and {counted(len(scores), 'score')}."
    reason = "A later release opened the study."
    audit(store, "migrate", plan.study.folder.name, f"From format 1 to format {STORE_FORMAT}, {detail}", reason)


def _deployments(store: Path, listing: Path) -> Iterator[Json]:
    stored = read_strictly(listing, "current", "versions", without_it="delete it to make the latest training version 1")
    events: dict[str, Json] = {}
    for number, (key, at) in enumerate(stored["versions"].items(), start=1):
        identity = key  # A damaged version keeps its number, and is reported.
        with suppress(DamagedModelError):
            model = ModelFolder.load(Artifact(store, "deployed_model", key).folder)
            keep(store, model)
            identity = model.identity
        version = {"version": number, "before": number - 1 or None, "model": identity, "key": key}
        events[key] = {"action": "deploy", "experiment": listing.stem, **version, "by_hand": number > 1, "at": at}
        yield events[key] | _UNSIGNED
    live = events[stored["current"]]
    if live["version"] < len(events):
        yield live | {"action": "rollback", "before": len(events), "by_hand": True} | signed() | _UNSIGNED


def _score(plan: Plan, folder: Path, identities: dict[str, str], versions: set[tuple[str, str]]) -> Score | None:
    without_it = f"delete {folder} to give that score up. Its scan is scored again if it is still in its inbox"
    stored = read_strictly(folder / RECORD, "summary", without_it=without_it)["summary"]
    if not stored["inbox"]:  # It was a file that someone had named.
        return None
    has_pixels = Path(stored["path"]).suffix.lower() not in BAG_SUFFIXES
    copied = ("scan_id", "path", "fingerprint", "settings", "experiment", "model_key", "model_version", "scored_at")
    return Score(
        **{name: stored[name] for name in (*copied, "seen_in_training")},
        key=folder.name,
        inbox_id=stored["inbox"],
        experiment_id=stored["experiment"] if (stored["experiment"], stored["model_key"]) in versions else None,
        model=identities.get(stored["model_key"], stored["model_key"]),
        stage_versions=dict.fromkeys(
            ["scan_score", *(("tissue_mask", "patch_bag", "features") if has_pixels else ())], 1
        ),
        prediction=Prediction(**{one.name: stored[one.name] for one in fields(Prediction) if one.name in stored}),
        heatmap_key=_heatmap(plan.store, folder) if stored.get("heatmap") else None,
        first_scan=_first_scan(plan, stored),
    )


def _heatmap(store: Path, folder: Path) -> str | None:
    if (record := whole_record(folder)) is None:
        return None
    with Artifact(store, "heatmap", folder.name).drafting() as draft:
        draft.link(folder, list(record["file_bytes"]))
        origin = Origin(inputs={}, upstream=None, reuse_key=None)
        draft.commit({}, origin, seconds=record["seconds"], created_at=record["created_at"])
    return folder.name


def _first_scan(plan: Plan, stored: Json) -> FirstScan | None:
    """Format 1 did not say which file it was, so it is taken to be the present one."""
    if "first_predicted" not in stored:
        return None
    first, name = None, stored["inbox"]
    if name in plan.study.inboxes:
        first = Inbox(plan, name, name, None, ScoreLog(plan.store)).first_scan(stored["scan_id"])
    return FirstScan(
        fingerprint=first.file.fingerprint if first else None,
        predicted=stored["first_predicted"],
        confidence=stored["first_confidence"],
        probability_change=stored["probability_change"],
    )


def _names(plan: Plan, deployments: list[Json], scores: list[Score]) -> Iterator[Identity]:
    """One that `study.toml` no longer has may have been renamed just now, so it counts as present."""
    now = {(one.kind, one.name): one for one in (*experiments_of(plan.study), *inboxes_of(plan))}
    served = {score.experiment_id for score in scores}
    stored: set[tuple[Kind, str]] = {("experiment", entry["experiment"]) for entry in deployments}
    stored.update(("inbox", score.inbox_id) for score in scores)
    stored.update(("inbox", path.stem) for path in plan.store.glob("fingerprints/inboxes/*.json"))
    for kind, name in sorted(stored):
        gone = Identity(kind=kind, name=name, definition="", has_inbox=kind == "experiment" and name in served)
        yield replace(now.get((kind, name), gone), id=name, formerly=None)


def adopt_artifacts(plan: Plan) -> LiveStudy:
    """Plan the study with each stage's first version, and give the artefacts of format 1 those keys. Return that study.

    A run then reuses what it can. The old folders stay until `clean`, and each is adopted whole, so this can be
    interrupted and begun again.
    """
    first = LiveStudy(Plan(plan.study, files=plan.files, planner=Planner(plan.store, first_versions=True)))
    with FileLock(plan.store / "locks" / "adopting.lock"):
        scores = (score for inbox in first.inboxes for score in inbox.known_score_tasks())
        tasks = [*first.plan.tasks, *with_needs(need.task for score in scores for need in score.needs)]
        keys = Format1Keys(first.plan)
        note_made(plan.store, [task for task in tasks if _adopt(task, keys, first.freshness)])
    return first


def _adopt(task: Task, keys: Format1Keys, freshness: Freshness) -> bool:
    """Return whether the task has gained an artefact."""
    old = keys.artifact(task)
    if freshness.stored(task.artifact) or not (record := whole_record(old.folder)):
        return False
    read = {one.artifact: own for one in task.reads if (own := freshness.stored(one.artifact))}
    reuse_key = None
    with suppress(WsiAssetsError, OSError, KeyError):  # Its weights, or one of its inputs, may be gone.
        reuse_key = task.reuse_keys(read)[0] if keys.is_reusable(task, record["summary"]) else None
    with task.artifact.drafting() as draft:
        draft.link(old.folder, list(record["file_bytes"]))
        _make_paths_relative(task, old, draft)
        draft.commit(
            record["summary"],
            task.origin(read, reuse_key),
            illustrations=task.stage.illustrations,
            seconds=record["seconds"],
            created_at=record["created_at"],
        )
    freshness.forget(task)
    return True


def _make_paths_relative(task: Task, old: Artifact, draft: Draft) -> None:
    for file in list(draft.folder.glob("*.parquet")) if task.stage.path_columns else ():
        rows = pl.read_parquet(file, glob=False)
        if paths := [name for name in task.stage.path_columns if name in rows.columns]:
            file.unlink()  # It is a second name of the old file.
            rows.with_columns(pl.col(paths).str.strip_prefix(old.path_in_study(""))).write_parquet(file)
