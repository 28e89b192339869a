"""The plan of a whole study."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Self

from wsi_assets.doubts import RaisedDoubt, marks_among
from wsi_assets.encoders.catalog import DEFAULT_ENCODER
from wsi_assets.encoders.plugged_in import require_working
from wsi_assets.engine.file_index import FileIndex
from wsi_assets.engine.keys import AnyOutput
from wsi_assets.engine.layout import store_of
from wsi_assets.engine.stage import Stage
from wsi_assets.engine.task import Planner, Task
from wsi_assets.errors import StudyError, blaming, some_of, suggest
from wsi_assets.grouping import grouped
from wsi_assets.pipeline.experiment.scope import ExperimentScope
from wsi_assets.pipeline.plan.cohorts import CohortPlan
from wsi_assets.pipeline.plan.design_doubts import OpenShortcut, design_doubts, marks_of_files, open_shortcuts
from wsi_assets.pipeline.plan.designs import Design
from wsi_assets.pipeline.plan.encoders import EncoderPlan, feature_space, plan_hidisc, seen_by
from wsi_assets.pipeline.plan.experiments import doubts_of_seen, experiment_outputs, experiment_scope, starting_from
from wsi_assets.pipeline.plan.feature_folders import chosen_folder, encoder_that_made, require_same_folder
from wsi_assets.pipeline.plan.look_alikes import Beside, LookAlikes, divided, doubts_of, with_searches
from wsi_assets.pipeline.plan.references import reference_rows, with_references
from wsi_assets.pipeline.plan.reviews import Reviews
from wsi_assets.pipeline.registry import asset_stages, wanted_in, with_needs
from wsi_assets.pipeline.slide.features import features_asset
from wsi_assets.pipeline.slide.hidisc_encoder import HidiscEncoderStage
from wsi_assets.pipeline.slide.tissue_mask import TissueMaskStage
from wsi_assets.plugins.finding import Plugins
from wsi_assets.scoring.model_folder import ModelFolder
from wsi_assets.study.loading import load_study
from wsi_assets.study.schema import EncoderSettings, StudySettings
from wsi_assets.study.sweeps import members_of


class Plan:
    """What a study wants now. It reads each file once, when first needed, so one run sees one study."""

    def __init__(
        self,
        study: StudySettings,
        *,
        files: FileIndex | None = None,
        planner: Planner | None = None,
        reviews: Reviews | None = None,
    ) -> None:
        self.study = study
        self.store = store_of(study.folder)
        self.files = files or FileIndex(self.store)
        self.planner = planner or Planner(self.store, device=study.compute.local_device)
        self.reviews = reviews or Reviews(self.store)
        self.plugins = Plugins(study.plugins, study.folder)
        self.look_alikes = LookAlikes(self.store, self.planner)
        self._cohorts: dict[str, CohortPlan] = {}
        self._designs: dict[str, Design] = {}
        self._doubts: dict[str, list[RaisedDoubt]] = {}
        self._shortcuts: dict[str, list[OpenShortcut]] = {}
        self._encoders: dict[str, EncoderPlan] = {}
        self._experiments: dict[str, ExperimentScope] = {}
        self._outputs: dict[str, list[AnyOutput]] = {}

    @classmethod
    def of(cls, path: Path) -> Self:
        return cls(load_study(path))

    def split_again(self) -> None:
        """Forget all that rests on the splits, since other look-alikes have been found."""
        for kept in (self._designs, self._doubts, self._shortcuts, self._encoders, self._experiments, self._outputs):
            kept.clear()
        for name in ("tasks", "partitions", "_tasks_by_partition"):
            vars(self).pop(name, None)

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
            self._cohorts[name] = CohortPlan(self.study, name, sources, self.planner, self.files, self.reviews)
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
            with self._blaming_experiment(name):
                external = [self.cohort(other) for other in dict.fromkeys(settings.external)]
                for cohort in (self.cohort(settings.cohort), *external):
                    cohort.require_clear_ids()
                own = self.cohort(settings.cohort)
                alike = self.look_alikes.patients(own)
                self._designs[name] = Design(self.study, name, own, external, self.plugins, alike)
        return self._designs[name]

    def experiment(self, name: str) -> ExperimentScope:
        if name not in self._experiments:
            design = self.design(name)
            with self._blaming_experiment(name):
                encoders, made_by = self._encoders_by_fold(design), encoder_that_made(design.cohort, design.folder)
                their_space = self.encoder(made_by).space if made_by else None
                scope = experiment_scope(design, encoders, their_space, self.planner)
                if design.recipe.site_robust and design.settings.site_reference:
                    scope = with_references(scope, design, self.cohort)
                if design.settings.init_from:
                    scope = self._started(design, scope, design.settings.init_from)
                teachers = self._teachers(design, scope)
                scope = with_searches(scope, design, teachers, self.look_alikes)
                apart = divided(scope, design, teachers, self.look_alikes)
                if not design.settings.allow_seen_patients:
                    scope = replace(scope, divided_look_alikes=tuple(apart))
                scope = replace(scope, members=tuple(map(self.experiment, members_of(self.study, name))))
                if scope.covariates and scope.recipe.sees_image:
                    scope = replace(scope, image_only=self.experiment(f"{name}__image_only"))
                doubts = [*design_doubts(design, self.shortcuts(name)), *doubts_of(self.look_alikes, design, apart)]
                self._doubts[name] = [*doubts, *doubts_of_seen(scope), *design.reviewed.doubts()]
            kinds = [kind for kind, _ in self._doubts[name]] + [kind for one in scope.members for kind in one.marks]
            marks = marks_among([*kinds, *marks_of_files(design)])
            self._experiments[name] = replace(scope, marks=tuple(map(str, marks)))
        return self._experiments[name]

    def doubts(self, experiment: str) -> list[RaisedDoubt]:
        self.experiment(experiment)
        return self._doubts[experiment]

    def shortcuts(self, experiment: str) -> list[OpenShortcut]:
        if experiment not in self._shortcuts:
            self._shortcuts[experiment] = open_shortcuts(self.design(experiment))
        return self._shortcuts[experiment]

    def encoder(self, name: str, design: Design | None = None, fold: int = 0) -> EncoderPlan:
        """Plan an encoder by its name. One that is fitted per fold needs the design and the fold."""
        table = self.study.encoders.get(name, EncoderSettings())
        run = f"{name}.{design.sweep or design.name}.{fold}" if design and table.fit_on == "fold" else name
        if run not in self._encoders:
            start = feature_space(self.study, name, self.plugins)
            with blaming(f"encoders.{name}"):
                require_working(start.encoder, start.weights_path)
                if table.method is None:
                    self._encoders[run] = EncoderPlan(start, seen=seen_by(start))
                    return self._encoders[run]
                if table.cohort:
                    cohort, rows = self.cohort(table.cohort), self.cohort(table.cohort).rows_where(table.where)
                elif design:
                    cohort, rows = design.cohort, design.training_rows(fold)
                else:
                    raise StudyError("It is fitted per fold, so only an experiment can use it.")
                self._encoders[run] = plan_hidisc(start, table.hidisc, cohort, rows, planner=self.planner, run=run)
        return self._encoders[run]

    @property
    def cohorts(self) -> list[CohortPlan]:
        return [self.cohort(name) for name in self.study.cohorts]

    @property
    def names(self) -> list[str]:
        """All that can be asked for by name."""
        return [*self.study.cohorts, *self.cohort_trained_encoders, *self.study.sweeps, *self.study.experiments]

    def encoder_of(self, experiment: str) -> str | None:
        """Return the name of the experiment's encoder, or None if it reads features made elsewhere."""
        settings = self.study.experiments[experiment]
        with self._blaming_experiment(experiment):
            folder = chosen_folder(self.cohort(settings.cohort), settings.encoder)
        return (settings.encoder or DEFAULT_ENCODER) if folder is None else None

    @cached_property
    def tasks(self) -> list[Task]:
        """Everything but scans, which are planned as they arrive. Each task comes after those that it needs."""
        return self.tasks_of(self.names)

    def tasks_of(self, names: Collection[str]) -> list[Task]:
        """Return the tasks of these cohorts, encoders, sweeps and experiments."""
        wanted = {*names, *(member for name in names for member in self.study.sweeps.get(name, ()))}
        outputs: list[AnyOutput] = []
        for cohort in (cohort for cohort in self.cohorts if cohort.name in wanted):
            outputs += _cohort_outputs(cohort)
            if not cohort.has_slides:
                # With no experiment to choose among its folders, it is there to have them compared.
                is_used = any(cohort.name in (own.cohort, *own.external) for own in self.study.experiments.values())
                for bags in (cohort, *map(cohort.of_folder, () if is_used else cohort.folder_names[1:])):
                    outputs += wanted_in(self.look_alikes.scope(bags, None))
            for name in cohort.settings.encoders:
                with blaming(f"cohorts.{cohort.name}"):
                    encoder = self.encoder(name)
                outputs += (*encoder.outputs, *wanted_in(self.look_alikes.scope(cohort, encoder.space)))
        for name in (name for name in self.cohort_trained_encoders if name in wanted):
            outputs += self.encoder(name).outputs
        for name in (name for name in self.study.experiments if name in wanted):
            outputs += self._experiment_outputs(name)
        return with_needs(output.task for output in outputs)

    @cached_property
    def assets(self) -> dict[str, type[Stage[object]]]:
        """The stage of each asset that `study.toml` has a use for, each after those that it depends on."""
        used = asset_stages(self.study)
        encoders = {name for cohort in self.study.cohorts.values() for name in cohort.encoders}
        encoders.update(filter(None, map(self.encoder_of, self.study.experiments)))
        per_encoder = list(map(features_asset, sorted(encoders - self.study.trained_encoders)))
        return {name: stage for stage in used for name in (per_encoder if stage.asset_per_encoder else [stage.name])}

    @cached_property
    def partitions(self) -> dict[str, list[str]]:
        """The keys of each dimension but the scans. A row with no file has none, since nothing is made of it."""
        made = self._tasks_by_partition
        most_folds = max((len(self.design(name).parts) for name in self.study.experiments), default=0)
        return {
            "slides": [partition for asset, partition in made if asset == TissueMaskStage.name],
            "cohorts": list(self.study.cohorts),
            "hidisc_runs": [partition for asset, partition in made if asset == HidiscEncoderStage.name],
            "experiments": list(self.study.experiments),
            "folds": list(map(str, range(most_folds))),
        }

    def tasks_of_partition(self, asset: str, partition: str) -> list[Task]:
        """A slide has one patch bag for each geometry in use."""
        return self._tasks_by_partition.get((asset, partition), [])

    @cached_property
    def _tasks_by_partition(self) -> dict[tuple[str, str], list[Task]]:
        return grouped(((task.asset, task.partition), task) for task in self.tasks)

    @property
    def cohort_trained_encoders(self) -> list[str]:
        """The encoders that the study trains once, on a cohort, and not per fold."""
        return [name for name, table in self.study.encoders.items() if table.cohort]

    def _blaming_experiment(self, name: str) -> AbstractContextManager[None]:
        """A sweep's member has no table of its own in `study.toml`."""
        return blaming(f"experiments.{self.study.sweep_of(name) or name}")

    def _encoders_by_fold(self, design: Design) -> list[EncoderPlan]:
        encoder = self.encoder_of(design.name)
        return [self.encoder(encoder, design, fold) for fold in range(len(design.parts))] if encoder else []

    def _started(self, design: Design, scope: ExperimentScope, init_from: str) -> ExperimentScope:
        if init_from in self.study.experiments or init_from in self.study.sweeps:
            if self.study.experiments[self.known_experiment(init_from)].init_from:
                raise StudyError(f"'{init_from}' has an init_from of its own. Export it, and name that folder.")
            started, source = starting_from(scope, self.experiment(init_from)), self.design(init_from)
            require_same_folder(design.cohort, design.folder, source.cohort, source.folder)
            return started
        folder = self.study.folder / Path(init_from).expanduser()
        if not folder.is_dir():
            hint = suggest(init_from, self.study.experiments)
            raise StudyError(f"init_from names neither an experiment nor a folder. {hint}")
        return starting_from(scope, ModelFolder.load(folder))

    def _teachers(self, design: Design, scope: ExperimentScope) -> Beside:
        references = map(self.cohort, design.settings.site_reference if scope.references else ())
        teachers = [(design.read_like(cohort), reference_rows(cohort)) for cohort in references]
        if isinstance(scope.start, ExperimentScope):
            start = self.design(scope.start.subject)
            teachers.append((start.read_as[start.cohort], start.labelled_rows))
        return teachers

    def _experiment_outputs(self, name: str) -> list[AnyOutput]:
        if name not in self._outputs:
            design, scope = self.design(name), self.experiment(name)
            self._outputs[name] = [
                *(output for cohort in (design.cohort, *design.external) for output in _cohort_outputs(cohort)),
                *(output for encoder in self._encoders_by_fold(design) for output in encoder.outputs),
                *(output for member in scope.members for output in self._experiment_outputs(member.subject)),
                *(output for bags in scope.maps for output in wanted_in(bags)),
                *experiment_outputs(scope),
            ]
        return self._outputs[name]


def _cohort_outputs(cohort: CohortPlan) -> Iterator[AnyOutput]:
    cohort.require_clear_ids()
    for source in cohort.sources.values():
        yield from _cohort_outputs(source)
    for scope in (cohort.scope, *([] if cohort.sources else cohort.slides)):
        yield from wanted_in(scope)
