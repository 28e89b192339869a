"""The plan of a whole study."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

from wsi_assets.encoders.catalog import DEFAULT_ENCODER
from wsi_assets.errors import StudyError, suggest
from wsi_assets.plan.cohorts import CohortPlan
from wsi_assets.plan.encoders import feature_space
from wsi_assets.plan.experiments import ExperimentPlan
from wsi_assets.plan.inbox_labels import InboxLabels
from wsi_assets.plan.inboxes import InboxPlan
from wsi_assets.plan.keys import blaming
from wsi_assets.stages.orders import FeatureSpace
from wsi_assets.stages.task import Task
from wsi_assets.store.deployments import Deployments
from wsi_assets.store.layout import stamp, store_of
from wsi_assets.study.loading import load_study
from wsi_assets.study.schema import Study


class Partitions(NamedTuple):
    slides: list[str]
    cohorts: list[str]
    experiments: list[str]
    folds: list[str]


class Plan:
    """What a study wants now. It reads each file once, when first needed, so one run sees one study."""

    def __init__(self, study: Study) -> None:
        self.study = study
        self.store = store_of(study.folder)
        self._cohorts: dict[str, CohortPlan] = {}
        self._experiments: dict[str, ExperimentPlan] = {}
        self._inboxes: dict[str, InboxPlan] = {}

    @classmethod
    def of(cls, path: Path) -> Self:
        return cls(load_study(path))

    def cohort(self, name: str, *, _within: tuple[str, ...] = ()) -> CohortPlan:
        if name not in self.study.cohorts:
            raise StudyError(f"There is no cohort '{name}'. {suggest(name, self.study.cohorts)}")
        if name in _within:
            raise StudyError(f"Cohort '{name}' combines itself. Remove it from combine.")
        if name not in self._cohorts:
            with blaming(f"cohorts.{name}"):
                sources = {
                    part: self.cohort(part, _within=(*_within, name)) for part in self.study.cohorts[name].combine
                }
                if (first := self.study.cohorts[name].rescan_of) and first not in self.study.cohorts:
                    raise StudyError(f"rescan_of names no cohort. {suggest(first, self.study.cohorts)}")
            self._cohorts[name] = CohortPlan(self.study, self.store, name, sources)
        return self._cohorts[name]

    def known_experiment(self, name: str) -> str:
        """Check an experiment's name without reading its sheet."""
        if name not in self.study.experiments:
            raise StudyError(f"There is no experiment '{name}'. {suggest(name, self.study.experiments)}")
        return name

    def current_version(self, experiment: str) -> int | None:
        version = Deployments(self.store, self.known_experiment(experiment)).current()
        return version.number if version else None

    def experiment(self, name: str) -> ExperimentPlan:
        if self.known_experiment(name) not in self._experiments:
            with blaming(f"experiments.{name}"):
                cohort, encoder = self.cohort(self.study.experiments[name].cohort), self._encoder_of(name)
                space = feature_space(self.study, encoder) if encoder else None
                external = [self.cohort(other) for other in dict.fromkeys(self.study.experiments[name].external)]
                self._experiments[name] = ExperimentPlan(self.study, self.store, name, cohort, external, space)
        return self._experiments[name]

    def inbox(self, name: str) -> InboxPlan:
        if name not in self.study.inboxes:
            raise StudyError(f"There is no inbox '{name}'. {suggest(name, self.study.inboxes)}")
        if name not in self._inboxes:
            settings = self.study.inboxes[name]
            with blaming(f"inboxes.{name}"):
                if settings.experiment:
                    self.known_experiment(settings.experiment)
                first_scans = self.cohort(settings.rescan_of) if settings.rescan_of else None
            self._inboxes[name] = InboxPlan(self.study, self.store, name, first_scans)
        return self._inboxes[name]

    def inbox_labels(self, name: str) -> InboxLabels:
        experiment = self.study.experiments.get(self.study.inboxes[name].experiment or "")
        return InboxLabels(self.inbox(name), experiment.target if experiment else "label")

    @property
    def inboxes(self) -> list[InboxPlan]:
        return [self.inbox(name) for name in self.study.inboxes]

    @property
    def cohorts(self) -> list[CohortPlan]:
        return [self.cohort(name) for name in self.study.cohorts]

    @property
    def experiments(self) -> list[ExperimentPlan]:
        return [self.experiment(name) for name in self.study.experiments]

    def encoder_names(self) -> list[str]:
        """Return the encoders in use, from `study.toml` alone."""
        names = [name for cohort in self.study.cohorts.values() for name in cohort.encoders]
        return sorted({*names, *filter(None, map(self._encoder_of, self.study.experiments))})

    def partitions(self) -> Partitions:
        """Return the partition keys, from the sheets alone."""
        with_slides = [cohort for cohort in self.cohorts if cohort.settings.slides]
        return Partitions(
            slides=[cohort.partition_of(row.slide_id) for cohort in with_slides for row in cohort.sheet.rows],
            cohorts=list(self.study.cohorts),
            experiments=list(self.study.experiments),
            folds=[str(fold) for fold in range(max((len(one.parts) for one in self.experiments), default=0))],
        )

    def tasks(self, names: Collection[str] = ()) -> list[Task]:
        """Return the tasks of the named cohorts and experiments (default: all), each after those it needs.

        An inbox's name asks for its experiment until that has a model. Scans are planned as they arrive.
        """
        known = [*self.study.cohorts, *self.study.experiments, *self.study.inboxes]
        if unknown := [name for name in names if name not in known]:
            raise StudyError(f"The study has nothing named '{unknown[0]}'. {suggest(unknown[0], known)}")
        awaited = {one.settings.experiment for one in self.inboxes if one.name in names and one.model is None}
        experiments = [one for one in self.experiments if not names or one.name in {*names, *awaited}]
        cohorts = [one for one in self.cohorts if not names or one.name in names]
        tasks = [task for cohort in cohorts for task in self._cohort_tasks(cohort)]
        tasks += [task for experiment in experiments for task in self._experiment_tasks(experiment)]
        return list({(task.asset, task.partition, task.artifact.key): task for task in tasks}.values())

    @cached_property
    def tasks_by_partition(self) -> dict[tuple[str, str], list[Task]]:
        """Keyed by asset and partition. A slide has one patch bag for each geometry in use."""
        grouped = defaultdict(list)
        for task in self.tasks():
            grouped[task.asset, task.partition].append(task)
        return dict(grouped)

    def check(self) -> None:
        """Raise whatever is wrong with the study, before any work."""
        self.tasks()
        for inbox in self.inboxes:
            inbox.check()
            self.inbox_labels(inbox.name).check()

    def remember_slides(self) -> None:
        """From now on, the slides seen so far keep their results when they are unreachable."""
        stamp(self.store)
        for cohort in self._cohorts.values():
            cohort.fingerprints.save()

    def _encoder_of(self, experiment: str) -> str | None:
        settings = self.study.experiments[experiment]
        with blaming(f"experiments.{experiment}"):
            if self.cohort(settings.cohort).has_slides:
                return settings.encoder or DEFAULT_ENCODER
            if settings.encoder:
                raise StudyError(f"Cohort '{settings.cohort}' brings its own features. Remove encoder.")
        return None

    def _cohort_tasks(self, cohort: CohortPlan, *, encoded: bool = True) -> Iterator[Task]:
        for source in cohort.sources.values():
            yield from self._cohort_tasks(source, encoded=encoded)
        yield from (found.slide.mask for found in cohort.found.values() if found.slide)
        yield from cohort.patch_bags.values()
        yield cohort.manifest
        for name in cohort.settings.encoders if encoded else ():
            with blaming(f"cohorts.{cohort.name}"):
                space = feature_space(self.study, name)
            yield from _encoding_tasks(cohort, space, cohort.found)

    def _experiment_tasks(self, experiment: ExperimentPlan) -> Iterator[Task]:
        for cohort in (experiment.cohort, *experiment.external):
            yield from self._cohort_tasks(cohort, encoded=False)
        for cohort, row in experiment.slides:
            if experiment.space:
                yield from _encoding_tasks(cohort, experiment.space, [row.slide_id])
        yield from (experiment.inputs, *experiment.checkpoints, experiment.metrics, experiment.model)


def _encoding_tasks(cohort: CohortPlan, space: FeatureSpace, slide_ids: Collection[str]) -> Iterator[Task]:
    for slide_id in slide_ids:
        if (found := cohort.found.get(slide_id)) and found.slide:
            yield from (found.slide.patch_bag(space.tiling), cohort.features(space)[slide_id])
