"""Every file that planning a study reads. While none of them changes, a plan or a finished run still holds."""

import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from wsi_assets.cohorts.patient_table import visit_files
from wsi_assets.engine.layout import DATABASE, HISTORY
from wsi_assets.engine.snapshots import RECEIPT, Snapshot, walk
from wsi_assets.engine.task import Task
from wsi_assets.errors import Status, WsiAssetsError
from wsi_assets.operations.opening import open_live_study
from wsi_assets.operations.status import lag_of_database
from wsi_assets.pipeline.plan.cohorts import CohortPlan
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.plugins.finding import imported_files
from wsi_assets.scoring.seen import secret_file
from wsi_assets.serving.inbox import Inbox
from wsi_assets.serving.inventory import Inventory
from wsi_assets.serving.live_study import LiveStudy
from wsi_assets.serving.webhook import undelivered
from wsi_assets.shipped import PACKAGE, SQL_QUERIES, SQL_SCHEMA
from wsi_assets.slides.presets import PRESETS
from wsi_assets.study import STUDY_FILE
from wsi_assets.study.loading import load_study
from wsi_assets.study.schema import CohortSettings, InboxSettings, StudySettings, is_url

_Found = TypeVar("_Found")
_PUBLISHED = ("store", "reports", DATABASE)
_IDLE_PARTS = ("locks", "drafts", "reuse", "dagster", RECEIPT)
"""Nothing in these parts of the store can give a run something to do."""


def snapshot_of_inputs(folder: Path) -> Snapshot:
    """Take it before planning, so that an edit during the work is seen afterwards."""
    snapshot = _empty_snapshot(folder)
    snapshot.add([folder / STUDY_FILE, PACKAGE, SQL_SCHEMA, SQL_QUERIES])
    snapshot.add(named_paths(load_study(folder)))
    return snapshot


def add_results(snapshot: Snapshot, study: LiveStudy) -> None:
    """Add what a run has made, and the inputs that only its plan could tell."""
    snapshot.add(_found_in_planning(study.settings.folder, study.plan.cohorts))
    snapshot.add(study.settings.folder / name for name in _PUBLISHED)


def is_at_rest(study: LiveStudy, tasks: Iterable[Task], inboxes: Sequence[Inbox]) -> bool:
    """Tell whether only a change on this machine's disks could give the run more to do. Time or a server could too."""
    now = LiveStudy(study.plan)  # Another process may have changed the store.
    return (
        not _has_remote_folder(study.settings)
        and not any(map(_has_unopened_file, study.plan.cohorts))
        and all(replace(study.looked_at(inbox), scored=[]) == Inventory() for inbox in inboxes)
        and not any(map(undelivered, inboxes))
        and all(map(now.freshness.is_done, tasks))
        and now.deployments.histories == study.deployments.histories
        and not lag_of_database(now, is_settled=True)
    )


class KeptPlan:
    """Its folders are watched by their dates alone, since a look at each of 10,000 slides would take too long."""

    def __init__(self, folder: Path) -> None:
        self._snapshot = _empty_snapshot(folder)
        self._snapshot.add([folder / STUDY_FILE, folder / "store" / "records"])
        self._dates: dict[Path, int] = {}
        self._cohorts: set[str] = set()
        for root in named_paths(load_study(folder)):
            found = walk(str(root), self._snapshot.passed_over)
            dates = {Path(path): one.st_ctime_ns for path, one in found if one and stat.S_ISDIR(one.st_mode)}
            self._dates |= dates
            self._snapshot.add([] if dates else [root])
        self.plan = open_live_study(folder, only_looking=True).plan
        self._is_local = not _has_remote_folder(self.plan.study)

    def look_up(self, cohort: str, find: Callable[[Plan], _Found]) -> _Found:
        if cohort not in self._cohorts:
            self._snapshot.add(_found_in_planning(self.plan.study.folder, [self.plan.cohort(cohort)]))
            self._cohorts.add(cohort)
        found = find(self.plan)
        self._snapshot.add(imported_files())  # An installed plug-in is imported only once it is needed.
        return found

    def is_current(self) -> bool:
        with suppress(OSError):
            has_same_dates = all(folder.stat().st_ctime_ns == date for folder, date in self._dates.items())
            return self._is_local and has_same_dates and self._snapshot.is_current()
        return False


_KEPT: dict[Path, KeptPlan] = {}
"""That of the last study that was asked."""


def look_up(folder: Path, cohort: str, find: Callable[[Plan], _Found]) -> _Found:
    """Plan only if the study has changed since the last call. `find` must raise if a slide that it relies on has."""
    kept = _KEPT.get(folder)
    if kept and kept.is_current():
        with suppress(WsiAssetsError):  # A new plan decides whether that is so.
            return kept.look_up(cohort, find)
    _KEPT.clear()
    _KEPT[folder] = kept = KeptPlan(folder)
    return kept.look_up(cohort, find)


def _empty_snapshot(folder: Path) -> Snapshot:
    """The study's own folder may also be that of its slides."""
    ours = [folder / name for name in (*_PUBLISHED, HISTORY)] + [folder / "store" / name for name in _IDLE_PARTS]
    return Snapshot(passed_over=list(map(str, ours)))


def named_paths(study: StudySettings) -> Iterator[Path]:
    """A setting of the type `StudyPath` is found by itself. Any other file that a plan seeks needs a line here."""
    yield from (value for value in _values_in(study.model_dump(exclude={"compute"})) if isinstance(value, Path))
    yield from (study.folder / Path(name).expanduser() for name in study.plugins if name.endswith(".py"))  # If links.
    for cohort in study.cohorts.values():
        yield from visit_files(cohort.patients) if cohort.patients else ()
    tables: list[CohortSettings | InboxSettings] = [*study.cohorts.values(), *study.inboxes.values()]
    for table in tables:
        yield from _preset_files(study.folder, [table.preset, table.mask.get("preset")])
    for experiment in study.experiments.values():
        if experiment.splits.folder:
            yield study.folder / experiment.splits.folder
        if experiment.init_from and experiment.init_from not in study.experiments:
            yield study.folder / Path(experiment.init_from).expanduser()


def _found_in_planning(folder: Path, cohorts: Iterable[CohortPlan]) -> Iterator[Path]:
    yield from (*imported_files(), secret_file())
    for leaf in (leaf for cohort in cohorts for leaf in cohort.leaves):
        yield from _preset_files(folder, {row.mask_settings.get("preset") for row in leaf.sheet.rows})


def _preset_files(folder: Path, presets: Iterable[object]) -> Iterator[Path]:
    return (folder / str(preset) for preset in presets if preset and preset not in PRESETS)


def _has_unopened_file(cohort: CohortPlan) -> bool:
    """A disk's fault may pass, and leave no trace in the file's dates."""
    for own in (cohort, *cohort.folders_in_use.values()):
        doubted = (slide_id for slide_id, doubt in own.file_doubts.items() if doubt.status == Status.UNREADABLE)
        if any(slide_id not in own.found or not own.found[slide_id].reachable for slide_id in doubted):
            return True
    return False


def _has_remote_folder(study: StudySettings) -> bool:
    return any(isinstance(value, str) and is_url(value) for value in _values_in(study.model_dump(exclude={"compute"})))


def _values_in(setting: object) -> Iterator[object]:
    if isinstance(setting, dict | list | tuple):
        for part in setting.values() if isinstance(setting, dict) else setting:
            yield from _values_in(part)
    else:
        yield setting
