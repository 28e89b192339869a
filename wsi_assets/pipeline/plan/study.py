"""The plan of a whole study."""

from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property, wraps
from pathlib import Path
from typing import Any, Self, TypeVar, cast

from wsi_assets.doubts import marks_among
from wsi_assets.encoders.catalog import DEFAULT_ENCODER
from wsi_assets.encoders.plugged_in import require_working
from wsi_assets.engine.file_index import FileIndex
from wsi_assets.engine.layout import store_of
from wsi_assets.engine.stage import AnyOutput, Stage
from wsi_assets.engine.task import Planner, Task
from wsi_assets.errors import StudyError, blaming, some_of, suggest
from wsi_assets.grouping import grouped
from wsi_assets.pipeline.experiment.scope import ExperimentScope, Subgroups
from wsi_assets.pipeline.plan import teachers
from wsi_assets.pipeline.plan.cohorts import CohortPlan
from wsi_assets.pipeline.plan.design_doubts import OpenShortcut, design_doubts, marks_of_files, open_shortcuts
from wsi_assets.pipeline.plan.designs import Design
from wsi_assets.pipeline.plan.encoders import EncoderPlan, feature_space, plan_hidisc, seen_by
from wsi_assets.pipeline.plan.experiments import confounders_of, experiment_outputs, experiment_scope
from wsi_assets.pipeline.plan.look_alikes import LookAlikes
from wsi_assets.pipeline.plan.reviews import Reviews
from wsi_assets.pipeline.registry import asset_stages, wanted_in, with_needs
from wsi_assets.pipeline.slide.features import features_asset
from wsi_assets.pipeline.slide.hidisc_encoder import HidiscEncoderStage
from wsi_assets.pipeline.slide.tissue_mask import TissueMaskStage
from wsi_assets.plugins.finding import Plugins
from wsi_assets.scoring.model_folder import ModelFolder
from wsi_assets.study.loading import load_study
from wsi_assets.study.schema import StudySettings
from wsi_assets.study.sweeps import members_of

_Method = TypeVar("_Method", bound=Callable[..., Any])


def _until_split_again(method: _Method) -> _Method:
    """Keep each answer of a method that rests on the splits."""

    @wraps(method)
    def answer(plan: "Plan", *arguments: Hashable) -> Any:
        if (method, arguments) not in plan._answers:
            plan._answers[method, arguments] = method(plan, *arguments)
        return plan._answers[method, arguments]

    return cast(_Method, answer)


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
        self.look_alikes = LookAlikes(self.store)
        self._cohorts: dict[str, CohortPlan] = {}
        self._answers: dict[Hashable, Any] = {}

    @classmethod
    def of(cls, path: Path) -> Self:
        return cls(load_study(path))

    def split_again(self) -> None:
        """Forget all that rests on the splits, since other look-alikes have been found."""
        self._answers.clear()

    @property
    def names(self) -> list[str]:
        """All that can be asked for by name."""
        encoders = (name for name, table in self.study.encoders.items() if table.cohort)
        return [*self.study.cohorts, *encoders, *self.study.sweeps, *self.study.experiments]

    @property
    def cohorts(self) -> list[CohortPlan]:
        return [self.cohort(name) for name in self.study.cohorts]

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

    @_until_split_again
    def encoder(self, name: str, fitted_for: tuple[str, int] | None = None, /) -> EncoderPlan:
        """An encoder that is fitted per fold needs the name of an experiment or a sweep, and the fold."""
        start, table = feature_space(self.study, name, self.plugins), self.study.encoders.get(name)
        with blaming(f"encoders.{name}"):
            require_working(start.encoder, start.weights_path)
            if not (table and table.method):
                return EncoderPlan(start, seen=seen_by(start))
            if table.cohort:
                cohort = self.cohort(table.cohort)
                return plan_hidisc(start, table.hidisc, cohort, cohort.rows_where(table.where), run=name)
            if not fitted_for:
                raise StudyError("It is fitted per fold, so only an experiment can use it.")
            table_name, fold = fitted_for
            design = self.design(self.study.sweeps.get(table_name, [table_name])[0])  # A sweep shares its splits.
            run = f"{name}.{table_name}.{fold}"
            return plan_hidisc(start, table.hidisc, design.cohort, design.training_rows(fold), run=run)

    def encoder_of(self, experiment: str) -> str | None:
        """Return the name of the experiment's encoder, or None if it reads features made elsewhere."""
        settings = self.study.experiments[experiment]
        with self._blaming_experiment(experiment):
            folder = self.cohort(settings.cohort).chosen_folder(settings.encoder)
        return (settings.encoder or DEFAULT_ENCODER) if folder is None else None

    def known_experiment(self, name: str) -> str:
        """Check an experiment's name without reading its sheet."""
        if name in self.study.sweeps:
            raise StudyError(f"'{name}' is a sweep. Name one of its experiments: {some_of(self.study.sweeps[name])}.")
        if name not in self.study.experiments:
            raise StudyError(f"There is no experiment '{name}'. {suggest(name, self.study.experiments)}")
        return name

    @_until_split_again
    def design(self, name: str, /) -> Design:
        settings = self.study.experiments[self.known_experiment(name)]
        with self._blaming_experiment(name):
            own, *external = map(self.cohort, (settings.cohort, *dict.fromkeys(settings.external)))
            for cohort in (own, *external):
                cohort.require_clear_ids()
            return Design(self.study, name, own, external, self.plugins, self.look_alikes.patients(own))

    @_until_split_again
    def experiment(self, name: str, /) -> ExperimentScope:
        design = self.design(name)
        with self._blaming_experiment(name):
            encoders, made_by = self._encoders_by_fold(design), design.cohort.encoder_that_made(design.folder)
            their_space = self.encoder(made_by).space if made_by else None
            scope = experiment_scope(design, encoders, their_space, self._confounders(design))
            scope = self._with_teachers(design, scope)
            scope = replace(scope, members=tuple(map(self.experiment, members_of(self.study, name))))
            if scope.covariates and scope.recipe.sees_image:
                scope = replace(scope, image_only=self.experiment(f"{name}__image_only"))
            of_design = design_doubts(design, self.shortcuts(name))
            of_teachers = (*teachers.doubts_of_seen(scope), *teachers.doubts_of_withdrawn(scope, self.files.forgotten))
            doubts = (*of_design, *scope.doubts, *of_teachers, *design.reviewed.doubts())
        kinds = [kind for kind, _ in doubts] + [kind for member in scope.members for kind in member.marks]
        return replace(scope, doubts=doubts, marks=tuple(map(str, marks_among([*kinds, *marks_of_files(design)]))))

    @_until_split_again
    def shortcuts(self, experiment: str, /) -> list[OpenShortcut]:
        design = self.design(experiment)
        return open_shortcuts(design, self._confounders(design))

    @property
    @_until_split_again
    def tasks(self) -> list[Task]:
        """Everything but scans, which are planned as they arrive. Each task comes after those that it needs."""
        return self.tasks_of(self.names)

    def tasks_of(self, names: Collection[str]) -> list[Task]:
        """Return the tasks of these cohorts, encoders, sweeps and experiments."""
        wanted = {*names, *(member for name in names for member in self.study.sweeps.get(name, ()))}
        outputs: list[AnyOutput] = []
        for cohort in (cohort for cohort in self.cohorts if cohort.name in wanted):
            outputs += (*_cohort_outputs(cohort), *self._map_outputs(cohort))
        for name in (name for name, table in self.study.encoders.items() if table.cohort and name in wanted):
            outputs += self.encoder(name).outputs
        for name in (name for name in self.study.experiments if name in wanted):
            outputs += self._experiment_outputs(name)
        return with_needs(output.task for output in outputs)

    def tasks_of_partition(self, asset: str, partition: str) -> list[Task]:
        """A slide has one patch bag for each geometry in use."""
        return self._tasks_by_partition().get((asset, partition), [])

    @cached_property
    def assets(self) -> dict[str, type[Stage[object]]]:
        """The stage of each asset that `study.toml` has a use for, each after those that it depends on."""
        used = asset_stages(self.study)
        encoders = {name for cohort in self.study.cohorts.values() for name in cohort.encoders}
        encoders.update(filter(None, map(self.encoder_of, self.study.experiments)))
        per_encoder = list(map(features_asset, sorted(encoders - self.study.trained_encoders)))
        return {name: stage for stage in used for name in (per_encoder if stage.asset_per_encoder else [stage.name])}

    @property
    @_until_split_again
    def partitions(self) -> dict[str, list[str]]:
        """The keys of each dimension but the scans. A row with no file has none, since nothing is made of it."""
        made = self._tasks_by_partition()
        most_folds = max((len(self.design(name).parts) for name in self.study.experiments), default=0)
        return {
            "slides": [partition for asset, partition in made if asset == TissueMaskStage.name],
            "cohorts": list(self.study.cohorts),
            "hidisc_runs": [partition for asset, partition in made if asset == HidiscEncoderStage.name],
            "experiments": list(self.study.experiments),
            "folds": list(map(str, range(most_folds))),
        }

    @_until_split_again
    def _tasks_by_partition(self) -> dict[tuple[str, str], list[Task]]:
        return grouped(((task.asset, task.partition), task) for task in self.tasks)

    def _blaming_experiment(self, name: str) -> AbstractContextManager[None]:
        """A sweep's member has no table of its own in `study.toml`."""
        return blaming(f"experiments.{self.study.sweep_of(name) or name}")

    def _encoders_by_fold(self, design: Design) -> list[EncoderPlan]:
        if not (name := self.encoder_of(design.name)):
            return []
        if name in self.study.encoders and self.study.encoders[name].fit_on == "fold":
            return [self.encoder(name, (design.sweep or design.name, fold)) for fold in range(len(design.parts))]
        return [self.encoder(name)] * len(design.parts)

    def _confounders(self, design: Design) -> tuple[Subgroups, ...]:
        """Every column is tried, so a sweep's members share the answer wherever it cannot differ."""
        settings = design.settings
        question = (design.sweep or design.name, settings.target, settings.categorical, settings.splits.group_by)
        if question not in self._answers:
            self._answers[question] = confounders_of(design)
        return cast(tuple[Subgroups, ...], self._answers[question])

    def _with_teachers(self, design: Design, scope: ExperimentScope) -> ExperimentScope:
        """Add its references and its start, and search them too for look-alikes of its slides."""
        settings, beside = design.settings, []
        if design.recipe.site_robust and settings.site_reference:
            scope = teachers.with_references(scope, design, self.cohort)
            references = map(self.cohort, settings.site_reference)
            beside = [(design.read_like(cohort), teachers.reference_rows(cohort)) for cohort in references]
        if settings.init_from in {*self.study.experiments, *self.study.sweeps}:
            name = self.known_experiment(str(settings.init_from))
            if self.study.experiments[name].init_from:
                raise StudyError(f"'{name}' has an init_from of its own. Export it, and name that folder.")
            scope, start = teachers.starting_from(scope, self.experiment(name)), self.design(name)
            teachers.require_same_folder(design, start)
            beside.append((start.read_as[start.cohort], start.labelled_rows))
        elif settings.init_from:
            folder = self.study.folder / Path(settings.init_from).expanduser()
            if not folder.is_dir():
                hint = suggest(settings.init_from, self.study.experiments)
                raise StudyError(f"init_from names neither an experiment nor a folder. {hint}")
            scope = teachers.starting_from(scope, ModelFolder.load(folder))
        return self.look_alikes.applied_to(scope, design, beside)

    def _map_outputs(self, cohort: CohortPlan) -> Iterator[AnyOutput]:
        """Yield the maps that a cohort asks for itself, and what trains their encoders."""
        if not cohort.has_slides:
            # With no experiment to choose among its folders, it is there to have them compared.
            is_used = any(cohort.name in (own.cohort, *own.external) for own in self.study.experiments.values())
            for bags in (cohort, *map(cohort.of_folder, () if is_used else cohort.folder_names[1:])):
                yield from wanted_in(self.look_alikes.scope(bags, None))
        for name in cohort.settings.encoders:
            with blaming(f"cohorts.{cohort.name}"):
                encoder = self.encoder(name)
            yield from (*encoder.outputs, *wanted_in(self.look_alikes.scope(cohort, encoder.space)))

    @_until_split_again
    def _experiment_outputs(self, name: str, /) -> list[AnyOutput]:
        design, scope = self.design(name), self.experiment(name)
        return [
            *(output for cohort in (design.cohort, *design.external) for output in _cohort_outputs(cohort)),
            *(output for encoder in self._encoders_by_fold(design) for output in encoder.outputs),
            *(output for member in scope.members for output in self._experiment_outputs(member.subject)),
            *(output for bags in scope.maps for output in wanted_in(bags)),
            *experiment_outputs(scope),
        ]


def _cohort_outputs(cohort: CohortPlan) -> Iterator[AnyOutput]:
    cohort.require_clear_ids()
    for source in cohort.sources.values():
        yield from _cohort_outputs(source)
    for scope in (cohort.scope, *([] if cohort.sources else cohort.slides)):
        yield from wanted_in(scope)
