"""The plan of a whole study."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

from wsi_assets.encoders.catalog import DEFAULT_ENCODER
from wsi_assets.errors import StudyError, some_of, suggest
from wsi_assets.plan.cohorts import CohortPlan
from wsi_assets.plan.designs import Design
from wsi_assets.plan.encoders import feature_space, seen_by
from wsi_assets.plan.experiments import ExperimentPlan
from wsi_assets.plan.heatmaps import ExperimentViews
from wsi_assets.plan.hidisc import EncoderPlan, plan_hidisc
from wsi_assets.plan.inbox_labels import InboxLabels
from wsi_assets.plan.inboxes import InboxPlan
from wsi_assets.plan.keys import blaming
from wsi_assets.stages.task import Task
from wsi_assets.store.deployments import Deployments
from wsi_assets.store.layout import stamp, store_of
from wsi_assets.study.loading import load_study
from wsi_assets.study.schema import StudySettings


class Partitions(NamedTuple):
    slides: list[str]
    cohorts: list[str]
    hidisc_runs: list[str]
    experiments: list[str]
    folds: list[str]


class Plan:
    """What a study wants now. It reads each file once, when first needed, so one run sees one study."""

    def __init__(self, study: StudySettings) -> None:
        self.study = study
        self.store = store_of(study.folder)
        self._cohorts: dict[str, CohortPlan] = {}
        self._designs: dict[str, Design] = {}
        self._encoders: dict[str, EncoderPlan] = {}
        self._experiments: dict[str, ExperimentPlan] = {}
        self._views: dict[str, ExperimentViews] = {}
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
            settings = self.study.cohorts[name]
            with blaming(f"cohorts.{name}"):
                sources = {part: self.cohort(part, _within=(*_within, name)) for part in settings.combine}
                if settings.rescan_of and settings.rescan_of not in self.study.cohorts:
                    raise StudyError(f"rescan_of names no cohort. {suggest(settings.rescan_of, self.study.cohorts)}")
            self._cohorts[name] = CohortPlan(self.study, self.store, name, sources)
        return self._cohorts[name]

    def known_experiment(self, name: str) -> str:
        """Check an experiment's name without reading its sheet."""
        if name in self.study.sweeps:
            raise StudyError(f"'{name}' is a sweep. Name one of its experiments: {some_of(self.study.sweeps[name])}.")
        if name not in self.study.experiments:
            raise StudyError(f"There is no experiment '{name}'. {suggest(name, self.study.experiments)}")
        return name

    def design(self, name: str) -> Design:
        if self.known_experiment(name) not in self._designs:
            settings = self.study.experiments[name]
            with blaming(f"experiments.{self.study.sweep_of(name) or name}"):
                external = [self.cohort(other) for other in dict.fromkeys(settings.external)]
                self._designs[name] = Design(self.study, name, self.cohort(settings.cohort), external)
        return self._designs[name]

    def experiment(self, name: str) -> ExperimentPlan:
        if name not in self._experiments:
            design, encoder = self.design(name), self.encoder_of(name)
            with blaming(f"experiments.{design.sweep or name}"):
                encoders = [self.encoder(encoder, design, fold) for fold in range(len(design.parts))] if encoder else []
            self._experiments[name] = ExperimentPlan(design, encoders, self.store)
        return self._experiments[name]

    def views(self, name: str) -> ExperimentViews:
        return self._views.setdefault(name, ExperimentViews(self.experiment(name)))

    def encoder(self, name: str, design: Design | None = None, fold: int = 0) -> EncoderPlan:
        """One that is fitted per fold needs the design and the fold."""
        if (run := self._run_of(name, design, fold)) not in self._encoders:
            start, table = feature_space(self.study, name), self.study.encoders.get(name)
            with blaming(f"encoders.{name}"):
                if table is None or table.method is None:
                    self._encoders[run] = EncoderPlan(start, seen=seen_by(start))
                    return self._encoders[run]
                if table.cohort:
                    cohort, rows = self.cohort(table.cohort), self.cohort(table.cohort).rows_where(table.where)
                elif design:
                    cohort, rows = design.cohort, design.training_rows(fold)
                else:
                    raise StudyError("It is fitted per fold, so only an experiment can use it.")
                self._encoders[run] = plan_hidisc(start, table.hidisc, cohort, rows, store=self.store, run=run)
        return self._encoders[run]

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
    def cohorts(self) -> list[CohortPlan]:
        return [self.cohort(name) for name in self.study.cohorts]

    @property
    def experiments(self) -> list[ExperimentPlan]:
        return [self.experiment(name) for name in self.study.experiments]

    @property
    def inboxes(self) -> list[InboxPlan]:
        return [self.inbox(name) for name in self.study.inboxes]

    def named_inboxes(self, names: Collection[str]) -> list[InboxPlan]:
        return [inbox for inbox in self.inboxes if not names or inbox.name in names]

    def current_version(self, experiment: str) -> int | None:
        version = Deployments(self.store, self.known_experiment(experiment)).current()
        return version.number if version else None

    def encoder_of(self, experiment: str) -> str | None:
        settings = self.study.experiments[experiment]
        with blaming(f"experiments.{self.study.sweep_of(experiment) or experiment}"):
            if self.cohort(settings.cohort).has_slides:
                return settings.encoder or DEFAULT_ENCODER
            if settings.encoder:
                raise StudyError(f"Cohort '{settings.cohort}' brings its own features. Remove encoder.")
        return None

    def fixed_encoders(self) -> list[str]:
        """Return the encoders in use that the study does not train, from `study.toml` alone."""
        names = [name for cohort in self.study.cohorts.values() for name in cohort.encoders]
        return sorted(
            {*names, *filter(None, map(self.encoder_of, self.study.experiments))} - self.study.trained_encoders
        )

    def partitions(self) -> Partitions:
        """Return the partition keys, from the sheets alone."""
        with_slides = [cohort for cohort in self.cohorts if cohort.settings.slides]
        designs = [self.design(name) for name in self.study.experiments]
        per_fold = (
            self._run_of(encoder, design, fold)
            for design in designs
            if (encoder := self.encoder_of(design.name) or "") in self.study.trained_encoders
            for fold in range(len(design.parts))
        )
        return Partitions(
            slides=[cohort.partition_of(row.slide_id) for cohort in with_slides for row in cohort.sheet.rows],
            cohorts=list(self.study.cohorts),
            hidisc_runs=list(dict.fromkeys([*self._cohort_trained_encoders, *per_fold])),
            experiments=list(self.study.experiments),
            folds=[str(fold) for fold in range(max((len(design.parts) for design in designs), default=0))],
        )

    def tasks(self, names: Collection[str] = ()) -> list[Task]:
        """Return the tasks of the named cohorts, encoders, sweeps and experiments (default: all), in order.

        An inbox's name asks for its experiment until that has a model. Scans are planned as they arrive.
        """
        study = self.study
        known = [*study.cohorts, *self._cohort_trained_encoders, *study.sweeps, *study.experiments, *study.inboxes]
        if unknown := [name for name in names if name not in known]:
            raise StudyError(f"The study has nothing named '{unknown[0]}'. {suggest(unknown[0], known)}")
        wanted: set[str | None] = {*(names or known), *(one for name in names for one in study.sweeps.get(name, ()))}
        wanted |= {inbox.settings.experiment for inbox in self.inboxes if inbox.name in names and not inbox.model}
        experiments = [self.experiment(name) for name in study.experiments if name in wanted]
        tasks = [task for cohort in self.cohorts if cohort.name in wanted for task in self._encoded_cohort(cohort)]
        tasks += [task for name in self._cohort_trained_encoders if name in wanted for task in self.encoder(name).tasks]
        for experiment in experiments:
            cohorts = (experiment.design.cohort, *experiment.design.external)
            tasks += [*(task for cohort in cohorts for task in cohort.tasks()), *experiment.tasks()]
            tasks += self.views(experiment.name).tasks()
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
        _ = self.tasks_by_partition
        for inbox in self.inboxes:
            inbox.check()
            self.inbox_labels(inbox.name).check()

    def remember_slides(self) -> None:
        """From now on, the slides seen so far keep their results when they are unreachable."""
        stamp(self.store)
        for cohort in self._cohorts.values():
            cohort.fingerprints.save()

    @property
    def _cohort_trained_encoders(self) -> list[str]:
        return [name for name, table in self.study.encoders.items() if table.cohort]

    def _run_of(self, encoder: str, design: Design | None, fold: int) -> str:
        per_fold = encoder in self.study.encoders and self.study.encoders[encoder].fit_on == "fold"
        return f"{encoder}.{design.sweep or design.name}.{fold}" if design and per_fold else encoder

    def _encoded_cohort(self, cohort: CohortPlan) -> Iterator[Task]:
        yield from cohort.tasks()
        for name in cohort.settings.encoders:
            with blaming(f"cohorts.{cohort.name}"):
                encoder = self.encoder(name)
            yield from encoder.tasks
            yield from (task for slide_id in cohort.found for task in cohort.encoding(slide_id, encoder.space))
