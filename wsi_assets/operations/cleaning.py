"""Find and remove what the store holds that nothing needs, and that can be made again."""

import re
import shutil
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

from wsi_assets.drafts import read_cache, removed_afterwards
from wsi_assets.engine.artifacts import METADATA, Artifact
from wsi_assets.engine.freshness import of_earlier_versions
from wsi_assets.engine.layout import alone, store_of
from wsi_assets.engine.records import audit
from wsi_assets.errors import is_full_disk
from wsi_assets.operations.format_1 import RECORD, unneeded_of_format_1
from wsi_assets.operations.opening import WAY_BACK, open_live_study
from wsi_assets.pipeline.registry import stages, with_needs
from wsi_assets.serving.live_study import LiveStudy

_OUR_NAME = re.compile(r"\.?[0-9a-f]{32}(\.(draft|replaced|resume|lock|safetensors|pt|pth|bin|ckpt))?")
_LEFT_DRAFT = f".{'[0-9a-f]' * 32}.draft"
_RECORD_OWED = f"drafts/{'0' * 32}"
"""An empty file, which fits on a full disk. It is there while `clean` makes room for its own record."""


def unneeded(study: LiveStudy) -> list[Path]:
    """Return files and folders, each in the store's folder for its kind."""
    store, needed, archived = study.store, set(_needed_keys(study)), _archived(study)
    artifacts = [
        folder
        for stage in stages()
        for part in store.glob(f"{stage}/??")
        for folder in _named_by_key(part)
        if folder.name not in needed
        and not (folder / RECORD).exists()
        and read_cache(folder / METADATA).get("origin", {}).get("slide") not in archived
    ]
    drafts = {*_named_by_key(store / "drafts"), *store.glob(_LEFT_DRAFT), *store.glob(f"*/{_LEFT_DRAFT}")}
    unfinished = [path for path in drafts if not (path.suffix == ".resume" and path.stem in needed)]
    kept_models = {model for history in study.lasting_histories().values() for model in history.numbers}
    kept_models |= {score.model for score in study.scores}
    models = [folder for folder in _named_by_key(store / "models") if folder.name not in kept_models]
    found = [*artifacts, *unfinished, *models, *unneeded_of_format_1(store, archived), *store.glob(f"{WAY_BACK}*")]
    links = _links(found)
    weights = _named_by_key(store / "weights")
    return sorted([*found, *(path for path in weights if path.stat().st_nlink == 1 + links[path.stat().st_ino])])


def bytes_freed(paths: Collection[Path]) -> dict[Path, int]:
    """Return what removing each path would free. A file that has a hard link elsewhere frees nothing."""
    links, freed = _links(paths), dict.fromkeys(paths, 0)
    for path in paths:
        for stat in (file.stat() for file in _files(path)):
            freed[path] += stat.st_size if links.pop(stat.st_ino, 0) == stat.st_nlink else 0
    return freed


def remove(study_folder: Path, shown: Collection[Path], reason: str | None) -> int:
    """Remove those of `shown` that are still unneeded, and return how many. The record comes first."""
    store = store_of(study_folder)
    owed = store / _RECORD_OWED
    with alone(store, otherwise="nothing was removed"), removed_afterwards(store / "drafts" / uuid4().hex) as bin_:
        study = open_live_study(study_folder, only_looking=True)  # It may have changed while the question stood.
        removed = sorted(set(shown).intersection(unneeded(study)) - {owed})
        detail = _account_of(removed, store)
        left = sorted(removed, key=lambda path: path.parent.name != "models")  # Those go last, once they are retired.
        bin_.parent.mkdir(exist_ok=True)
        while True:
            try:
                _retire_dropped_experiments(study)
                audit(store, "clean", study_folder.name, detail, reason)
                break
            except OSError as error:
                if not (is_full_disk(error) and left):
                    raise
            with suppress(OSError):
                owed.touch()
            _delete(left.pop(), bin_)
        owed.unlink(missing_ok=True)
        for path in left:
            _delete(path, bin_)
        for note in store.glob("reuse/??/*"):
            if not (noted := read_cache(note)) or not Artifact(store, **noted).folder.exists():
                note.unlink()
    return len(removed)


def _account_of(removed: Collection[Path], store: Path) -> str:
    kinds = Counter(path.relative_to(store).parts[0] for path in removed)
    listed = ", ".join(f"{count} {kind}" for kind, count in kinds.items()) or "nothing"
    account = f"Removing {listed}, which frees {sum(bytes_freed(removed).values())} bytes."
    if (store / _RECORD_OWED).exists():
        account += " An earlier clean began to remove such things, and was cut short on a disk too full for its record."
    return account


def _delete(path: Path, bin_: Path) -> None:
    """A folder is moved first, so that a kill leaves no half of it."""
    shutil.rmtree(path.rename(bin_)) if path.is_dir() else path.unlink(missing_ok=True)


def _named_by_key(folder: Path) -> list[Path]:
    """Pass over whatever a user has put there, such as a backup of a model."""
    return [path for path in folder.glob("*") if _OUR_NAME.fullmatch(path.name)]


def _retire_dropped_experiments(study: LiveStudy) -> None:
    for id_ in study.deployments.histories.keys() - study.lasting_histories().keys():
        study.deployments.add(id_, lambda _: {"action": "retire"})


def _needed_keys(study: LiveStudy) -> Iterator[str]:
    yield from (task.artifact.key for task in study.plan.tasks)
    yield from (artifact.key for artifact in of_earlier_versions(study.store, study.plan.tasks, study.freshness))
    yield from (score.heatmap_key for score in study.scores if score.heatmap_key)
    for inbox in study.inboxes:  # Rescoring and finer heatmaps reuse a scan's features.
        yield from (task.artifact.key for task in with_needs(inbox.known_score_tasks(with_shadows=True)))


def _archived(study: LiveStudy) -> set[str]:
    """Return the fingerprints of files that the study has ever known and cannot reach, in a cohort or not."""
    index = study.plan.files
    files = [file for source in index.sources.values() for file in source.values()]
    return {file.fingerprint for file in files} - {file.fingerprint for file in files if index.is_reachable(file)}


def _links(paths: Iterable[Path]) -> Counter[int]:
    return Counter(file.stat().st_ino for path in paths for file in _files(path))


def _files(path: Path) -> list[Path]:
    return [file for file in (path.rglob("*") if path.is_dir() else [path]) if file.is_file()]
