"""An experiment's tasks: its inputs, one checkpoint per fold, and its metrics."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from wsi_assets.cohorts.conditions import slides_where
from wsi_assets.cohorts.sheet import SheetRow
from wsi_assets.cohorts.splits import Part
from wsi_assets.cohorts.targets import choose_target
from wsi_assets.errors import StudyError, suggest
from wsi_assets.models.catalog import MODELS
from wsi_assets.plan.cohorts import CohortPlan
from wsi_assets.plan.encoders import FeatureSpace
from wsi_assets.plan.folds import plan_folds
from wsi_assets.plan.keys import Place
from wsi_assets.recipes import ModelRecipe
from wsi_assets.stages import machine
from wsi_assets.stages.orders import Bag, Example, FeaturesOrder, FoldOrder, InputsOrder, MetricsOrder
from wsi_assets.stages.task import Task
from wsi_assets.study.schema import Study

_FOLD_MEMORY_BYTES = 4 << 30
"""What a step on a bag of 150,000 patches needs."""


class ExperimentPlan:
    """Creating one checks the classes and splits, from the sheet alone. Tasks are worked out on first use."""

    def __init__(self, study: Study, store: Path, name: str, cohort: CohortPlan, space: FeatureSpace | None) -> None:
        self.name = name
        self.settings = settings = study.experiments[name]
        self.cohort = cohort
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

    @cached_property
    def features(self) -> list[Task]:
        """Unlabelled slides are encoded too, so that a label that comes later costs no encoding."""
        encoded = self.cohort.features(self.space) if self.space else {}
        return [encoded[row.slide_id] for row in self.rows if row.slide_id in encoded]

    @cached_property
    def folds(self) -> tuple[tuple[Example, ...], ...]:
        bags = {row.slide_id: self._bag(self.cohort, row) for row in self.rows}

        def example(row: SheetRow, part: Part) -> Example:
            return Example(
                self.cohort.name, row.slide_id, row.case_id, self.target.label(row), part, bags[row.slide_id]
            )

        return tuple(
            tuple(example(row, parts[row.slide_id]) for row in self.rows if row.slide_id in parts)
            for parts in self.parts
        )

    @cached_property
    def inputs(self) -> Task:
        order = InputsOrder(manifests={self.cohort.name: self.cohort.manifest.artifact}, folds=self.folds)
        cohorts = [[example.cohort for example in fold] for fold in self.folds]
        made_from = {**_data_ingredients(self.folds), "cohorts": cohorts}
        return self._place.task(order, made_from, needs=[self.cohort.manifest, *self.features])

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
        order = MetricsOrder(inputs=self.inputs.artifact, checkpoints=checkpoints, folds=self.folds, recipe=self.recipe)
        made_from = {**self.inputs.made_from, "checkpoints": [checkpoint.key for checkpoint in checkpoints]}
        return self._place.task(order, made_from, needs=[self.inputs, *self.checkpoints], cores=machine.cores())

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
