"""Join an experiment's design to its files and encoders."""

from collections.abc import Iterator, Sequence
from functools import cache

from wsi_assets.cohorts.splits import Part
from wsi_assets.doubts import Doubt, marks_among
from wsi_assets.errors import StudyError, blaming, some_of
from wsi_assets.heatmaps.drawn_classes import canonical
from wsi_assets.plan.cohorts import CohortPlan
from wsi_assets.plan.designs import Design
from wsi_assets.plan.feature_folders import bag_source
from wsi_assets.plan.pretraining import EncoderPlan
from wsi_assets.plan.reviewed import Reviewed
from wsi_assets.plan.subgroups import subgroups_of
from wsi_assets.stages.common.feature_space import FeatureSpace
from wsi_assets.stages.experiment.best_model import model_of
from wsi_assets.stages.experiment.experiment_inputs import ExperimentInputsStage
from wsi_assets.stages.experiment.report import ReportStage
from wsi_assets.stages.experiment.scope import Example, ExperimentScope, Folds, SelectedSlide
from wsi_assets.stages.experiment.statistics import StatisticsStage
from wsi_assets.stages.inputs import AnyOutput
from wsi_assets.stages.registry import wanted_in
from wsi_assets.stages.slide.feature_check import FeatureCheckStage
from wsi_assets.stages.sources import SourceFile
from wsi_assets.stages.stage import Output
from wsi_assets.stages.task import Planner


def experiment_scope(
    design: Design, encoders: Sequence[EncoderPlan], made_by: FeatureSpace | None, planner: Planner
) -> ExperimentScope:
    """`encoders` has one entry per fold, or none where the cohort brings its features."""
    spaces = tuple(encoders[fold].space if encoders else None for fold in range(len(design.parts)))
    sampling = [space.name for space in (*spaces, made_by) if space and space.encoder.max_patches]
    if sampling and design.recipe.task == "detection":
        raise StudyError(
            f"Encoder '{sampling[0]}' has max_patches, and a sample could miss the small focus that detection looks "
            "for. Name an encoder without it."
        )
    reviewed = Reviewed(design)
    slides = [
        SelectedSlide(
            cohort=cohort.name,
            row=row,
            label=design.target.label(row),
            is_external=cohort is not design.cohort,
            located=cohort.found.get(row.slide_id),
            bag=bag_file(design.read_as[cohort], row.slide_id),
            annotations=cohort.annotations.get(row.slide_id, {}),
            annotation_classes=_annotation_classes(cohort, row.slide_id),
        )
        for cohort, row in design.slides
    ]
    return ExperimentScope(
        planner=planner,
        cohort=design.cohort.name,
        subject=design.name,
        partition=design.name,
        settings=design.settings,
        recipe=design.recipe,
        class_of_value=design.target.class_of_value,
        covariates=design.covariates.columns,
        cohorts=[cohort.scope for cohort in design.read_as.values()],
        feature_checks=_feature_checks(design, made_by) if made_by else (),
        slides=slides,
        folds=_folds(design, reviewed, spaces),
        spaces=spaces,
        seen_by_encoders=[encoder.seen for encoder in encoders] or [frozenset()] * len(spaces),
        marks=tuple(marks_among(kind for kind, _ in reviewed.doubts())),
        groups=design.held_out_groups,
        bag_source=bag_source(design.read_as, design.folder),
        subgroups=subgroups_of(design),
        facts=_facts(design, reviewed, encoders[0] if encoders else None),
    )


def experiment_outputs(experiment: ExperimentScope) -> Iterator[AnyOutput]:
    if experiment.members:
        yield from (experiment.output(ExperimentInputsStage.of), experiment.output(StatisticsStage.of))
        yield experiment.output(ReportStage.of)
        yield from filter(None, [model_of(experiment)])
        return
    spaces = list(dict.fromkeys(filter(None, experiment.spaces)))
    if (seen := experiment.seen_patients) and not experiment.settings.allow_seen_patients:
        with blaming(f"experiments.{experiment.subject}"):
            raise Doubt.SEEN_PATIENTS.refusal(
                f"Encoder '{spaces[0].name}' trained on {len(seen)} of the tested patients: {some_of(seen)}. "
                'Train it on another cohort or with fit_on = "fold", or set allow_seen_patients = true, '
                "which marks every result."
            )
    # Unlabelled slides are encoded too, so that a label that comes later costs no encoding.
    scopes = [slide.located.slide for slide in experiment.slides if slide.located and slide.located.slide]
    yield from (space.features(slide) for space in spaces for slide in scopes)
    for scope in (*experiment.fold_scopes, experiment):
        yield from wanted_in(scope)


def bag_file(cohort: CohortPlan, slide_id: str) -> SourceFile | None:
    return located.file if (located := cohort.found.get(slide_id)) and not located.slide else None


def _feature_checks(design: Design, space: FeatureSpace) -> tuple[Output[FeatureCheckStage], ...]:
    pairs = zip(design.read_as[design.cohort].leaves, design.cohort.leaves, strict=True)
    return tuple(bags.scope.output(FeatureCheckStage.of, slides.scope, space) for bags, slides in pairs)


def _annotation_classes(cohort: CohortPlan, slide_id: str) -> tuple[str, ...]:
    return next(
        canonical(leaf.settings.annotation_classes) for leaf in cohort.leaves if slide_id in leaf.sheet.by_slide
    )


def _folds(design: Design, reviewed: Reviewed, spaces: Sequence[FeatureSpace | None]) -> Folds:
    @cache
    def example(cohort: CohortPlan, slide_id: str, part: Part, space_index: int) -> Example:
        row, space = cohort.sheet.by_slide[slide_id], spaces[space_index]
        files = design.read_as[cohort].located if part == "train" else design.read_as[cohort].found
        file, slide, _ = files.get(slide_id) or (None, None, False)
        return Example(
            cohort.name,
            slide_id,
            row.case_id,
            label=reviewed.label(cohort, row) if part == "train" else design.target.label(row),
            part=part,
            bag=space.features(slide) if space and slide else file,
            file=file,
            covariates=design.covariates_of(cohort, row),
            is_unfit=part != "external" and slide_id in cohort.unfit,
            reviewed_label=reviewed.corrected.get((cohort.name, slide_id)) if part == "val" else None,
        )

    external = [(cohort, row.slide_id) for cohort in design.external for row in cohort.sheet.rows]
    return tuple(
        (
            *(example(design.cohort, slide_id, part, space_index) for slide_id, part in parts.items()),
            *(example(cohort, slide_id, "external", space_index) for cohort, slide_id in external),
        )
        for parts, space_index in zip(reviewed.parts, map(spaces.index, spaces), strict=True)
    )


def _facts(design: Design, reviewed: Reviewed, encoder: EncoderPlan | None) -> dict[str, object]:
    predicted = {"target": design.target.columns} if design.recipe.outcome else {}
    return {
        **predicted,
        **({"init_from": design.settings.init_from} if design.settings.init_from else {}),
        **({"covariates": design.covariates.columns} if design.covariates.columns else {}),
        **({"stratified_by": design.stratified_by} if design.stratified_by != design.target.columns[0] else {}),
        **({"corrected_labels": len(reviewed.corrected)} if reviewed.corrected else {}),
        **({"unfit_slides": len(reviewed.unfit)} if reviewed.unfit else {}),
        "folds": len(design.parts),
        "splits": design.settings.splits,
        "label_fraction": design.settings.label_fraction,
        "external": [cohort.name for cohort in design.external],
        "presets": sorted(
            {leaf.settings.preset for leaf in design.cohort.leaves if leaf.settings.slides and design.folder is None}
        ),
        "weights": encoder.space.encoder.hub_id if encoder and not encoder.space.weights else None,
        "hidisc": encoder.hidisc if encoder else None,
    }
