"""An experiment's tasks: its inputs, one checkpoint per fold, its metrics and its model."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

from wsi_assets.cohorts.conditions import slides_where
from wsi_assets.cohorts.sheet import SheetRow
from wsi_assets.cohorts.splits import Part
from wsi_assets.cohorts.targets import choose_target
from wsi_assets.errors import StudyError, some_of, suggest
from wsi_assets.models.catalog import MODELS
from wsi_assets.plan.cohorts import CohortPlan
from wsi_assets.plan.folds import plan_folds
from wsi_assets.plan.keys import Place
from wsi_assets.recipes import ModelRecipe
from wsi_assets.stages import machine
from wsi_assets.stages.orders import (
    Bag,
    Example,
    FeaturesOrder,
    FeatureSpace,
    FoldOrder,
    InputsOrder,
    MetricsOrder,
    ModelOrder,
)
from wsi_assets.stages.task import Task
from wsi_assets.study.schema import Study

_FOLD_MEMORY_BYTES = 4 << 30
"""What a step on a bag of 150,000 patches needs."""


class ExperimentPlan:
    """Creating one checks the classes and splits, from the sheet alone. Tasks are worked out on first use."""

    def __init__(
        self,
        study: Study,
        store: Path,
        name: str,
        cohort: CohortPlan,
        external: Sequence[CohortPlan],
        space: FeatureSpace | None,
    ) -> None:
        self.name = name
        self.settings = settings = study.experiments[name]
        self.cohort = cohort
        self.external = external
        self.space = space
        self._place = Place(store=store, cohort=cohort.name, subject=name, partition=name)

        sheet = cohort.sheet
        selected = slides_where(sheet, settings.where) if settings.where else None
        self.rows = [row for row in sheet.rows if selected is None or row.slide_id in selected]
        if not self.rows:
            raise StudyError(f'where = "{settings.where}" matches no slide. Values are compared with their case.')
        column = sheet.column(settings.target)
        self.target = choose_target(self.rows, column, classes=settings.classes, positive=settings.positive)
        self.recipe = self._recipe()
        self.parts = plan_folds(settings, sheet, self.rows, self.target, study.folder)
        self.patients = {sheet.by_slide[slide_id].case_id for parts in self.parts for slide_id in parts}
        self._check_cohorts()

    @property
    def slides(self) -> list[tuple[CohortPlan, SheetRow]]:
        """Every slide that it selects, in its own cohort and the external ones."""
        own = [(self.cohort, row) for row in self.rows]
        return own + [(cohort, row) for cohort in self.external for row in cohort.sheet.rows]

    @cached_property
    def features(self) -> list[Task]:
        """Unlabelled slides are encoded too, so that a label that comes later costs no encoding."""
        tasks = (self.space and cohort.features(self.space).get(row.slide_id) for cohort, row in self.slides)
        return [task for task in tasks if task]

    @cached_property
    def folds(self) -> tuple[tuple[Example, ...], ...]:
        @cache
        def example(cohort: CohortPlan, slide_id: str, part: Part) -> Example:
            row, found = cohort.sheet.by_slide[slide_id], cohort.found.get(slide_id)
            bag, fingerprint = self._bag(cohort, row), found.file.fingerprint if found else None
            return Example(cohort.name, slide_id, row.case_id, self.target.label(row), part, bag, fingerprint)

        external = [example(cohort, row.slide_id, "external") for cohort in self.external for row in cohort.sheet.rows]
        return tuple(
            (*(example(self.cohort, slide_id, part) for slide_id, part in parts.items()), *external)
            for parts in self.parts
        )

    @cached_property
    def inputs(self) -> Task:
        manifests = {cohort.name: cohort.manifest for cohort in (self.cohort, *self.external)}
        order = InputsOrder(manifests={name: task.artifact for name, task in manifests.items()}, folds=self.folds)
        cohorts = [[example.cohort for example in fold] for fold in self.folds]
        made_from = {**_data_ingredients(self.folds), "cohorts": cohorts}
        return self._place.task(order, made_from, needs=[*manifests.values(), *self.features])

    @cached_property
    def checkpoints(self) -> list[Task]:
        # Threads follow the study and the machine, not the work that is left, so a resumed run gives equal numbers.
        fit_in_memory = max(1, machine.memory_bytes() // _FOLD_MEMORY_BYTES)
        cores = max(machine.cores() // len(self.folds), math.ceil(machine.cores() / fit_in_memory))
        tasks = []
        for fold, examples in enumerate(self.folds):
            seen = tuple(example for example in examples if example.part in {"train", "val"})
            order = FoldOrder(inputs=self.inputs.artifact, fold=fold, examples=seen, recipe=self.recipe)
            made_from = {**_data_ingredients([seen]), "model settings": self.recipe, "fold": fold}
            place = replace(self._place, subject=f"{self.name}/{fold}", partition=f"{self.name}|{fold}")
            tasks.append(place.task(order, made_from, needs=[self.inputs], cores=cores))
        return tasks

    @cached_property
    def metrics(self) -> Task:
        checkpoints = tuple(task.artifact for task in self.checkpoints)
        order = MetricsOrder(
            inputs=self.inputs.artifact,
            checkpoints=checkpoints,
            folds=self.folds,
            recipe=self.recipe,
            coverage=self.settings.coverage,
            encoder_per_fold=False,
        )
        made_from = {**self.inputs.made_from, **self._model_ingredients}
        return self._place.task(order, made_from, needs=[self.inputs, *self.checkpoints], cores=machine.cores())

    @cached_property
    def model(self) -> Task:
        """External cohorts do not shape the model, so adding one makes no new version."""
        order = ModelOrder(
            experiment=self.name,
            inputs=self.inputs.artifact,
            metrics=self.metrics.artifact,
            checkpoints=tuple(task.artifact for task in self.checkpoints),
            spaces=(self.space,) * len(self.parts),
            recipe=self.recipe,
            class_of_value=self.target.class_of_value,
        )
        own = [tuple(example for example in fold if example.part != "external") for fold in self.folds]
        made_from = {
            **_data_ingredients(own),
            **self._model_ingredients,
            "names": (self.name, self.target.class_of_value),
            "metrics version": MetricsOrder.version,
        }
        return self._place.task(order, made_from, needs=[self.inputs, *self.checkpoints, self.metrics])

    @property
    def _model_ingredients(self) -> dict[str, object]:
        return {"checkpoints": [task.artifact.key for task in self.checkpoints], "coverage": self.settings.coverage}

    def _check_cohorts(self) -> None:
        if not all(leaf.settings.resample for leaf in self.cohort.leaves):
            raise StudyError(f"Cohort '{self.cohort.name}' has resample = false, which is for external cohorts only.")
        own = {patient.casefold() for patient in self.patients}
        for cohort in self.external:
            if shared := sorted({row.case_id for row in cohort.sheet.rows if row.case_id.casefold() in own}):
                raise StudyError(
                    f"The external cohort '{cohort.name}' shares {len(shared)} patients with '{self.cohort.name}': "
                    f"{some_of(shared)}. Remove them; or, if these are other people, give it an id_prefix."
                )
            if cohort.has_slides and not self.space:
                raise StudyError(f"'{cohort.name}' needs features made like those of '{self.cohort.name}', not slides.")
            if (first := cohort.settings.rescan_of) and first not in self.settings.external:
                raise StudyError(f"'{cohort.name}' is a rescan of '{first}'. List both under external.")

    def _recipe(self) -> ModelRecipe:
        if self.settings.model not in MODELS:
            raise StudyError(f"There is no model '{self.settings.model}'. {suggest(self.settings.model, MODELS)}")
        row = MODELS[self.settings.model]
        return ModelRecipe(
            model=self.settings.model,
            classes=self.target.classes,
            subtyping=self.settings.task == "subtyping",
            training=replace(row.training, **self.settings.training),
            **({row.family: getattr(self.settings, row.family)} if row.family else {}),
        )

    def _bag(self, cohort: CohortPlan, row: SheetRow) -> Bag | None:
        if (found := cohort.found.get(row.slide_id)) is None:
            return None
        if found.slide is None or self.space is None:
            return Bag(found.file.fingerprint, found.file.path)
        features = cohort.features(self.space)[row.slide_id].artifact
        return Bag(features.key, features.folder / FeaturesOrder.main_file, features)


def _data_ingredients(folds: Iterable[tuple[Example, ...]]) -> dict[str, object]:
    return {
        "labels or splits": [[(one.slide_id, one.case_id, one.label, one.part) for one in fold] for fold in folds],
        "bags": [[one.bag and one.bag.key for one in fold] for fold in folds],
    }
