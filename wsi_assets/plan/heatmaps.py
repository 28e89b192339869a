"""Heatmaps of an experiment's slides, and the tasks built on them: its report and its match with annotations."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from wsi_assets.digests import fingerprint
from wsi_assets.errors import StudyError, suggest
from wsi_assets.plan.cohorts import CohortPlan
from wsi_assets.plan.experiments import ExperimentPlan
from wsi_assets.plan.keys import Place, blaming
from wsi_assets.recipes import BRIEF_HEATMAP, HeatmapSettings
from wsi_assets.slides.files import files_by_folder, without_suffix
from wsi_assets.stages import machine
from wsi_assets.stages.orders import AnnotationOrder, FoldOrder, HeatmapOrder, Reader, ReportOrder, SourceFile
from wsi_assets.stages.task import Task

_ANNOTATION_SUFFIXES = {".xml", ".geojson", ".json"}
_PREFERENCE = ("external", "test", None, "val", "train")
"""None is a fold that left the slide out."""


class ExperimentViews:
    def __init__(self, experiment: ExperimentPlan) -> None:
        self.experiment = experiment
        self.design = experiment.design

    def tasks(self) -> Iterator[Task]:
        yield from (*self.annotation_metrics, self.report)

    def unseen_folds(self, cohort: CohortPlan, slide_id: str) -> tuple[str, list[int]]:
        """Return the folds that saw least of this slide's patient, and the part that it had there."""
        patient, folds = cohort.sheet.by_slide[slide_id].case_id, defaultdict(list)
        for fold, parts in enumerate(self._patient_parts):
            folds[parts.get(patient) if cohort is self.design.cohort else "external"].append(fold)
        part = min(folds, key=_PREFERENCE.index)
        return part or "unused", folds[part]

    def heatmap(
        self, cohort: CohortPlan, slide_id: str, settings: HeatmapSettings, folds: list[int] | None = None
    ) -> HeatmapOrder | None:
        """Return None where there are no pixels."""
        found, experiment = cohort.found.get(slide_id), self.experiment
        if not (found and found.slide and experiment.encoders):
            return None
        part, unseen = self.unseen_folds(cohort, slide_id)
        readers = []
        for fold in folds or unseen:
            space, checkpoint = experiment.encoders[fold].space, experiment.checkpoints[fold].artifact
            features = cohort.encoding(slide_id, space)[-1].artifact
            readers.append(Reader(fold, checkpoint.folder / FoldOrder.main_file, features, space))
        row = cohort.sheet.by_slide[slide_id]
        about = {"name": slide_id, "experiment": experiment.name, "label": self.design.target.label(row)}
        own = cohort is self.design.cohort
        trained = own and any(self._patient_parts[reader.fold].get(row.case_id) == "train" for reader in readers)
        return HeatmapOrder(
            slide=found.slide.source,
            mask=found.slide.mask.artifact,
            readers=tuple(readers),
            model_key=experiment.model.artifact.key,
            settings=settings,
            about=about | {"seen_in_training": trained, "part": None if folds else part},
        )

    @cached_property
    def annotation_metrics(self) -> list[Task]:
        if self.design.recipe.model == "nagcn":  # Its map names words, and ranks nothing.
            return []
        cohorts = (self.design.cohort, *self.design.external)
        drawn = {cohort: _annotation_files(cohort) for cohort in cohorts}
        annotated = ((cohort, row.slide_id) for cohort, row in self.design.slides if row.slide_id in drawn[cohort])
        return list(filter(None, (self._compared(cohort, name, drawn[cohort][name]) for cohort, name in annotated)))

    @cached_property
    def report(self) -> Task:
        experiment, design, splits = self.experiment, self.design, self.design.settings.splits
        heatmaps = {
            (cohort.name, row.slide_id): self.heatmap(cohort, row.slide_id, BRIEF_HEATMAP)
            for cohort, row in design.slides
        }
        encoder = experiment.encoders[0] if experiment.encoders else None
        facts = {
            "folds": len(design.parts),
            "splits": splits,
            "label_fraction": design.settings.label_fraction,
            "external": [cohort.name for cohort in design.external],
            "presets": sorted({leaf.settings.preset for leaf in design.cohort.leaves if leaf.settings.slides}),
            "weights": encoder and (encoder.space.encoder.hub_id if not encoder.space.weights else None),
            "hidisc": getattr(encoder.tasks[-1].order, "settings", None) if encoder and encoder.tasks else None,
        }
        order = ReportOrder(
            inputs=experiment.inputs.artifact,
            metrics=experiment.metrics.artifact,
            checkpoint=experiment.checkpoints[0].artifact,
            examples=experiment.folds[0],
            recipe=design.recipe,
            heatmaps={name: heatmap for name, heatmap in heatmaps.items() if heatmap},
            facts=facts,
        )
        made_from = {**experiment.metrics.made_from, "description": (experiment.name, facts)}
        return experiment.place.task(
            order, made_from, needs=[experiment.inputs, *experiment.checkpoints, experiment.metrics]
        )

    @cached_property
    def _patient_parts(self) -> list[dict[str, str]]:
        rows = self.design.cohort.sheet.by_slide
        return [{rows[slide_id].case_id: part for slide_id, part in parts.items()} for parts in self.design.parts]

    def _compared(self, cohort: CohortPlan, slide_id: str, files: dict[str, SourceFile]) -> Task | None:
        design, row = self.design, cohort.sheet.by_slide[slide_id]
        own_threshold = (row.get("attention_threshold") or str(design.settings.attention_threshold)).replace(",", ".")
        if not (own_threshold.replace(".", "", 1).isdecimal() and float(own_threshold) <= 1):
            raise StudyError(
                f"[cohorts.{cohort.name}] '{slide_id}' has attention_threshold '{own_threshold}'. Give 0 to 1."
            )
        shown = design.settings.positive or design.target.label(row)
        settings = HeatmapSettings(overlap=0.75, threshold=float(own_threshold), class_name=shown)
        if (heatmap := self.heatmap(cohort, slide_id, settings)) is None:
            return None
        order = AnnotationOrder(
            heatmap=heatmap,
            annotations=files,
            class_of_value=design.target.class_of_value,
            subtyping=design.recipe.subtyping,
            columns={"cohort": cohort.name, "slide_id": slide_id, "part": heatmap.about["part"]},
        )
        checkpoints = [self.experiment.checkpoints[reader.fold] for reader in heatmap.readers]
        made_from = {
            "checkpoints": [task.artifact.key for task in checkpoints],
            "bags": [reader.features.key for reader in heatmap.readers],
            "annotations": {annotator: file.fingerprint for annotator, file in files.items()},
            "threshold or class": (settings, order.class_of_value, order.columns),
        }
        place = replace(self.experiment.place, cohort=cohort.name, subject=slide_id)
        return place.task(order, made_from, needs=[self.experiment.inputs, *checkpoints], cores=machine.cores())


def heatmap_task(place: Place, order: HeatmapOrder, classes: list[str] | tuple[str, ...]) -> Task:
    if (name := order.settings.class_name) and name not in classes:
        raise StudyError(f"The model has no class '{name}'. {suggest(name, classes)}")
    made_from = {
        "model": (order.model_key, [reader.fold for reader in order.readers]),
        "bags": [reader.features.key for reader in order.readers],
        "settings": (order.settings, order.about),
    }
    return place.task(order, made_from, cores=machine.cores())


def _annotation_files(cohort: CohortPlan) -> dict[str, dict[str, SourceFile]]:
    """Return each slide's file from each annotator."""
    files: dict[str, dict[str, SourceFile]] = defaultdict(dict)
    for leaf in cohort.leaves:
        with blaming(f"cohorts.{leaf.name}"):
            for annotator, folder in leaf.settings.annotations.items():
                for path in _files_in(folder):
                    own = files[leaf.settings.id_prefix + without_suffix(path.stem)]
                    if annotator in own:
                        raise StudyError(f"{own[annotator].path} and {path} annotate one slide. Keep one.")
                    own[annotator] = SourceFile(path, fingerprint([path]))
    return files


def _files_in(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise StudyError(f"The annotations folder {folder} does not exist. Correct its path.")
    return [path for _, paths in files_by_folder(folder, _ANNOTATION_SUFFIXES) for path in paths]
