"""An experiment's tasks: its inputs, each fold's codebook and checkpoint, its metrics and its model."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

from wsi_assets.cohorts.splits import Part
from wsi_assets.errors import StudyError, some_of
from wsi_assets.plan.cohorts import CohortPlan
from wsi_assets.plan.designs import Design
from wsi_assets.plan.hidisc import EncoderPlan
from wsi_assets.plan.keys import Place, blaming
from wsi_assets.scoring.model_folder import patient_hash
from wsi_assets.stages import machine, orders
from wsi_assets.stages.orders import Bag, Example, FeatureSpace
from wsi_assets.stages.task import Task

Folds = tuple[tuple[Example, ...], ...]
_FOLD_MEMORY_BYTES = 4 << 30
"""What a step on a bag of 150,000 patches needs."""


class ExperimentPlan:
    """`encoders` has one entry per fold, or none where the cohort brings its features."""

    def __init__(self, design: Design, encoders: Sequence[EncoderPlan], store: Path) -> None:
        self.name = design.name
        self.design = design
        self.encoders = encoders
        self.spaces = [encoders[fold].space if encoders else None for fold in range(len(design.parts))]
        self.place = Place(store=store, cohort=design.cohort.name, subject=self.name, partition=self.name)

    def tasks(self) -> Iterator[Task]:
        """Yield its own tasks in order. Those of its cohorts come first, and are the study's to add."""
        if self.seen_patients and not self.design.settings.allow_seen_patients:
            with blaming(f"experiments.{self.name}"):
                raise StudyError(
                    f"Encoder '{self.encoders[0].space.name}' trained on {len(self.seen_patients)} of the tested "
                    f'patients: {some_of(self.seen_patients)}. Train it on another cohort or with fit_on = "fold", '
                    "or set allow_seen_patients = true, which marks every result."
                )
        yield from (task for encoder in self.encoders for task in encoder.tasks)
        yield from (*self._encodings, self.inputs, *filter(None, [self.knn, *self.codebooks]))
        yield from (*self.checkpoints, self.metrics, self.model)

    @cached_property
    def seen_patients(self) -> list[str]:
        """The tested patients that their fold's encoder trained on, by id or by the content of a file."""
        return sorted(
            {
                example.case_id
                for encoder, fold in zip(self.encoders, self.folds, strict=False)
                for example in (fold if encoder.seen else ())
                if example.part in {"test", "external"}
                and not encoder.seen.isdisjoint((patient_hash(example.case_id), example.fingerprint))
            }
        )

    @cached_property
    def folds(self) -> Folds:
        @cache
        def example(cohort: CohortPlan, slide_id: str, part: Part, space: FeatureSpace | None) -> Example:
            row, found = cohort.sheet.by_slide[slide_id], cohort.found.get(slide_id)
            bag = Bag(found.file.fingerprint, found.file.path) if found else None
            if space and (tasks := cohort.encoding(slide_id, space)):
                features = tasks[-1].artifact
                bag = Bag(features.key, features.folder / orders.FeaturesOrder.main_file, features)
            label, fingerprint = self.design.target.label(row), found.file.fingerprint if found else None
            return Example(cohort.name, slide_id, row.case_id, label, part, bag, fingerprint)

        external = [(cohort, row.slide_id) for cohort in self.design.external for row in cohort.sheet.rows]
        return tuple(
            (
                *(example(self.design.cohort, slide_id, part, space) for slide_id, part in parts.items()),
                *(example(cohort, slide_id, "external", space) for cohort, slide_id in external),
            )
            for parts, space in zip(self.design.parts, self.spaces, strict=True)
        )

    @cached_property
    def inputs(self) -> Task:
        manifests = {cohort.name: cohort.manifest for cohort in (self.design.cohort, *self.design.external)}
        order = orders.InputsOrder(
            manifests={name: task.artifact for name, task in manifests.items()}, folds=self.folds
        )
        cohorts = [[example.cohort for example in fold] for fold in self.folds]
        made_from = {**_data_ingredients(self.folds), "cohorts": cohorts}
        return self.place.task(order, made_from, needs=[*manifests.values(), *self._encodings])

    @cached_property
    def knn(self) -> Task | None:
        wanted, recipe = self.design.settings.knn, self.design.recipe
        if not (any(encoder.tasks for encoder in self.encoders) if wanted is None else wanted):
            return None
        order = orders.KnnOrder(
            inputs=self.inputs.artifact, folds=self.folds, classes=recipe.classes, subtyping=recipe.subtyping
        )
        made_from = {**self.inputs.made_from, "classes": (recipe.classes, recipe.subtyping)}
        return self.place.task(order, made_from, needs=[self.inputs], cores=machine.cores())

    @cached_property
    def codebooks(self) -> list[Task | None]:
        recipe = self.design.recipe
        if recipe.model != "nagcn":
            return [None] * len(self.folds)
        slides = {name: found.slide.source for name, found in self.design.cohort.found.items() if found.slide}
        words, seed = recipe.nagcn.words, recipe.training.seed
        tasks: list[Task | None] = []
        for fold, examples in enumerate(_only(self.folds, "train")):
            order = orders.CodebookOrder(
                inputs=self.inputs.artifact, fold=fold, examples=examples, slides=slides, words=words, seed=seed
            )
            made_from = {**_data_ingredients([examples]), "model settings": (words, seed), "fold": fold}
            tasks.append(self._fold_place(fold).task(order, made_from, needs=[self.inputs], cores=self._fold_cores))
        return tasks

    @cached_property
    def checkpoints(self) -> list[Task]:
        tasks = []
        for fold, (examples, codebook) in enumerate(
            zip(_only(self.folds, "train", "val"), self.codebooks, strict=True)
        ):
            order = orders.FoldOrder(
                inputs=self.inputs.artifact,
                fold=fold,
                examples=examples,
                recipe=self.design.recipe,
                codebook=codebook.artifact if codebook else None,
            )
            made_from = {**_data_ingredients([examples]), "model settings": order.recipe, "fold": fold}
            made_from |= {"codebook": codebook.artifact.key} if codebook else {}
            needs = filter(None, [self.inputs, codebook])
            tasks.append(self._fold_place(fold).task(order, made_from, needs=needs, cores=self._fold_cores))
        return tasks

    @cached_property
    def metrics(self) -> Task:
        order = orders.MetricsOrder(
            inputs=self.inputs.artifact,
            checkpoints=tuple(task.artifact for task in self.checkpoints),
            folds=self.folds,
            recipe=self.design.recipe,
            coverage=self.design.settings.coverage,
            encoder_per_fold=len(set(self.spaces)) > 1,
        )
        made_from = {**self.inputs.made_from, **self._model_ingredients}
        return self.place.task(order, made_from, needs=[self.inputs, *self.checkpoints], cores=machine.cores())

    @cached_property
    def model(self) -> Task:
        """External cohorts do not shape the model, so adding one makes no new version."""
        order = orders.ModelOrder(
            experiment=self.name,
            inputs=self.inputs.artifact,
            metrics=self.metrics.artifact,
            checkpoints=tuple(task.artifact for task in self.checkpoints),
            spaces=tuple(self.spaces),
            recipe=self.design.recipe,
            class_of_value=self.design.target.class_of_value,
            seen_by_encoder=tuple(sorted({seen for encoder in self.encoders for seen in encoder.seen})),
            seen_patients=bool(self.seen_patients),
        )
        made_from = {
            **_data_ingredients(_only(self.folds, "train", "val", "test")),
            **self._model_ingredients,
            "names": (self.name, order.class_of_value),
            "metrics version": orders.MetricsOrder.version,
        }
        return self.place.task(order, made_from, needs=[self.inputs, *self.checkpoints, self.metrics])

    @cached_property
    def _encodings(self) -> list[Task]:
        """Unlabelled slides are encoded too, so that a label that comes later costs no encoding."""
        spaces = dict.fromkeys(filter(None, self.spaces))
        return [
            task
            for space in spaces
            for cohort, row in self.design.slides
            for task in cohort.encoding(row.slide_id, space)
        ]

    @property
    def _model_ingredients(self) -> dict[str, object]:
        checkpoints = [task.artifact.key for task in self.checkpoints]
        return {"checkpoints": checkpoints, "coverage": self.design.settings.coverage}

    @property
    def _fold_cores(self) -> int:
        # Threads follow the study and the machine, not the work that is left, so a resumed run gives equal numbers.
        fit_in_memory = max(1, machine.memory_bytes() // _FOLD_MEMORY_BYTES)
        return max(machine.cores() // len(self.folds), math.ceil(machine.cores() / fit_in_memory))

    def _fold_place(self, fold: int) -> Place:
        return replace(self.place, subject=f"{self.name}/{fold}", partition=f"{self.name}|{fold}")


def _only(folds: Folds, *parts: Part) -> Folds:
    return tuple(tuple(example for example in fold if example.part in parts) for fold in folds)


def _data_ingredients(folds: Iterable[tuple[Example, ...]]) -> dict[str, object]:
    return {
        "labels or splits": [[(one.slide_id, one.case_id, one.label, one.part) for one in fold] for fold in folds],
        "bags": [[one.bag and one.bag.key for one in fold] for fold in folds],
    }
