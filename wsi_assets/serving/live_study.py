"""A study's plan, joined to its records: for one command, or kept in memory while an inbox is watched."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path

from wsi_assets.drafts import read_cache, write_cache
from wsi_assets.engine.file_index import FileIndex
from wsi_assets.engine.freshness import Freshness
from wsi_assets.engine.layout import prepare, store_of
from wsi_assets.engine.task import Task
from wsi_assets.errors import StudyError, blaming, suggest
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.serving.identities import Identities, Identity
from wsi_assets.serving.inbox import Chain, Inbox
from wsi_assets.serving.inbox_labels import InboxLabels, check_inbox
from wsi_assets.serving.inventory import FolderWatch, Inventory, take_inventory
from wsi_assets.serving.model_versions import Deployments, ModelVersions, VersionHistory
from wsi_assets.serving.score_log import ScoreLog
from wsi_assets.study import study_folder
from wsi_assets.study.loading import load_study, read_tables
from wsi_assets.study.schema import StudySettings
from wsi_assets.study.sweeps import baselines_of

_LAST_VALID = "last_valid_training.json"
_OF_TRAINING = ("cohorts", "encoders", "experiments")
"""Only these tables of `study.toml` are kept. The others may hold a secret, as a webhook's URL does."""


def load_for_scoring(path: Path) -> StudySettings:
    """Load a study for its inboxes. A mistake in what trains is passed over, by taking that as it last was valid."""
    try:
        return load_study(path)
    except StudyError:
        with suppress(StudyError):
            return load_study(path, instead=read_cache(store_of(study_folder(path)) / _LAST_VALID))
        raise


def note_valid(study: StudySettings) -> None:
    kept, tables = store_of(study.folder) / _LAST_VALID, read_tables(study.folder)
    training = {key: tables.get(key, {}) for key in _OF_TRAINING}
    if read_cache(kept) != training:
        write_cache(kept, training)


class LiveStudy:
    def __init__(self, plan: Plan, scores: ScoreLog | None = None) -> None:
        self.plan = plan
        self.settings = plan.study
        self.store = plan.store
        self.opened_at = datetime.now(UTC).isoformat()
        self.freshness = Freshness()
        self.deployments = Deployments(plan.store)
        self.scores = scores or ScoreLog(plan.store)
        self._inboxes: dict[str, Inbox] = {}
        self._looks: dict[str, Inventory] = {}

    @cached_property
    def identities(self) -> Identities:
        def has_records(one: Identity) -> bool:
            if one.kind == "inbox":
                return bool(self.scores.of(one.id))
            return one.has_inbox or self.deployments.of(one.id).is_relied_on

        return Identities(self.plan, has_records)

    @property
    def inboxes_with_chains(self) -> list[Inbox]:
        return [one for inbox in self.inboxes for one in inbox.with_chains]

    def versions(self, experiment: str) -> ModelVersions:
        id_ = self.identities.experiments[self.plan.known_experiment(experiment)]
        return ModelVersions(self.plan, self.deployments, self.scores, experiment, id_)

    def inbox(self, name: str) -> Inbox:
        if name not in self.settings.inboxes:
            raise StudyError(f"There is no inbox '{name}'. {suggest(name, self.settings.inboxes)}")
        if name not in self._inboxes:
            settings, id_ = self.settings.inboxes[name], self.identities.inboxes[name]
            with blaming(f"inboxes.{name}"):
                versions = self.versions(settings.experiment) if settings.experiment else None
                inbox = Inbox(self.plan, name, id_, versions, self.scores)
                chains = {second: Chain(inbox, self.versions(second)) for second in settings.then.values()}
            inbox.then = {sent: chains[second] for sent, second in settings.then.items()}
            self._inboxes[name] = inbox
        return self._inboxes[name]

    def looked_at(self, inbox: Inbox) -> Inventory:
        """Return the inbox's files as they were at the first call, so that all that one command says of them agrees."""
        if inbox.name not in self._looks:
            self._looks[inbox.name] = take_inventory(inbox, waits=False)
        return self._looks[inbox.name]

    @property
    def inboxes(self) -> list[Inbox]:
        return [self.inbox(name) for name in self.settings.inboxes]

    def named(self, names: Collection[str]) -> tuple[list[Task], list[Inbox]]:
        """Return the work that the names ask for, or all. An inbox asks for its experiments until they have models."""
        if not names:
            return self.plan.tasks, self.inboxes
        known = [*self.plan.names, *self.settings.inboxes]
        if unknown := [name for name in names if name not in known]:
            raise StudyError(f"The study has nothing named '{unknown[0]}'. {suggest(unknown[0], known)}")
        inboxes = [inbox for inbox in self.inboxes if inbox.name in names]
        waited_for = [one.versions for inbox in inboxes for one in inbox.with_chains if one.versions]
        untrained = [one.name for one in waited_for if not (live := one.history.live) or live in one.damage()]
        baselines = [one for name in names for one in baselines_of(self.settings.experiments, name)]
        return self.plan.tasks_of([*names, *baselines, *untrained]), inboxes

    def check(self) -> None:
        """Raise whatever is wrong with the study, before any work."""
        _ = self.plan.tasks, self.identities, self.scores.by_inbox(), self.deployments.histories
        for inbox in self.inboxes:
            check_inbox(inbox)

    def remember(self, *, mending: bool = True) -> None:
        """Record the study's names, and the files seen so far, which then keep their results even when unreachable.

        `mending` also repairs the records and notes whose each file is, for which it reads every record and sheet.
        """
        if mending:
            prepare(self.store)
            with suppress(StudyError):  # Scores must not wait for a sheet.
                self.plan.files.note_patients(self.patients_of_files())
        self.start_new_inboxes()
        self.identities.save()
        self.plan.files.save()

    def patients_of_files(self) -> Iterator[tuple[str, str, str]]:
        """Yield the source, the name and the patient of each file that the sheets tell of."""
        for cohort in (cohort for cohort in self.plan.cohorts if not cohort.sources):
            own, first = cohort.settings, self.plan.cohort(cohort.settings.rescan_of or cohort.name)
            folders = [("slides", own.slides), *(("features", one) for one in own.features.values())]
            folders += [("annotations", one) for one in (own.outlines, *own.annotations.values())]
            sources = [self.plan.files.folder_source(kind, folder) for kind, folder in folders if folder]
            for row in cohort.sheet.rows:
                name = row.slide_id.removeprefix(own.id_prefix)
                patient = first.sheet.by_slide.get(first.settings.id_prefix + name, row).case_id
                yield from ((source, name, patient) for source in sources)
        for inbox in self.inboxes:
            yield from ((inbox.source, *scan) for scan in InboxLabels(inbox).patients().items())

    def lasting_histories(self) -> dict[str, VersionHistory]:
        """Return the versions, by id, of each experiment that is in the study, has scored or was deployed by hand."""
        lasting = {*self.identities.experiments.values(), *(score.experiment_id for score in self.scores)}
        histories = self.deployments.histories.items()
        return {id_: history for id_, history in histories if id_ in lasting or history.is_relied_on}

    def deploy_first_models(self) -> None:
        self.freshness.refresh()
        served = {inbox.settings.experiment for inbox in self.inboxes_with_chains}
        for name in self.settings.experiments:
            self.versions(name).follow_training(self.freshness, is_served=name in served)

    def start_new_inboxes(self) -> None:
        while self.identities.newly_served:
            self.versions(self.identities.newly_served.pop(0)).deploy_for_first_inbox(self.freshness)


class InboxWatcher:
    """Finds one inbox's new files quickly.

    The sensor goes through the whole folder, and points out any that this misses.
    """

    def __init__(self, study_folder: Path, inbox: str) -> None:
        self._folder, self._store, self._name = study_folder, store_of(study_folder), inbox
        self._files, self._scores = FileIndex(self._store), ScoreLog(self._store)
        self._watch: FolderWatch | None = None
        self.paths: set[Path] = set()
        """Those that are new, are being copied or wait for work."""
        self.copying: set[Path] = set()

    def study(self) -> LiveStudy:
        """Load the study as it is now. Of the records, only new entries are read."""
        study = LiveStudy(Plan(load_for_scoring(self._folder), files=self._files), self._scores)
        folder = settings.folder if (settings := study.settings.inboxes.get(self._name)) else None
        if not isinstance(folder, Path):
            self._watch = None
        elif self._watch is None or self._watch.root != folder:
            self._watch = FolderWatch(folder)
        return study

    def has_news(self) -> bool:
        news = self._watch.changes() if self._watch else set()
        if pointed_out := read_cache(note := _note(self._store, self._name)):
            note.unlink(missing_ok=True)
            news.update(map(Path, pointed_out["paths"]))
        self.paths |= news
        return bool(news)

    def look(self, inbox: Inbox) -> Inventory:
        """Return the work that is due. A remote folder cannot be watched, so it is listed whole."""
        self.has_news()
        near = {path for path in self.paths if path.is_relative_to(self._watch.root)} if self._watch else None
        found = take_inventory(inbox, near=near)
        found = found.due() if inbox.can_score else Inventory(copying=found.copying)
        self.copying = set(found.copying.values() if self._watch else ())
        self.paths = self.copying | {scan.file.path for scan in found.pending}
        return found


def point_out(inbox: Inbox, paths: Iterable[Path]) -> None:
    """Tell the inbox's watcher, which is in another process."""
    if texts := sorted(map(str, paths)):
        write_cache(_note(inbox.plan.store, inbox.name), {"paths": texts})


def _note(store: Path, inbox: str) -> Path:
    return store / "arrivals" / f"{inbox}.pointed_out.json"
