"""Join an experiment's design to its files, its encoders and its subgroups."""

from collections.abc import Iterator, Sequence
from functools import cache

from wsi_assets.cohorts.splits import Part
from wsi_assets.cohorts.targets import FollowUp
from wsi_assets.engine.keys import AnyOutput
from wsi_assets.engine.sources import SourceFile
from wsi_assets.engine.stage import Output
from wsi_assets.errors import StudyError
from wsi_assets.heatmaps.drawn_classes import canonical
from wsi_assets.pipeline.experiment.deployed_model import model_of
from wsi_assets.pipeline.experiment.experiment_inputs import ExperimentInputsStage
from wsi_assets.pipeline.experiment.report import ReportStage
from wsi_assets.pipeline.experiment.scope import Example, ExperimentScope, Folds, SelectedSlide, Subgroups
from wsi_assets.pipeline.experiment.statistics import StatisticsStage
from wsi_assets.pipeline.plan.cohorts import CohortPlan
from wsi_assets.pipeline.plan.designs import Design
from wsi_assets.pipeline.plan.encoders import EncoderPlan
from wsi_assets.pipeline.plan.feature_folders import bag_source
from wsi_assets.pipeline.plan.subgroups import by_site, subgroups_of
from wsi_assets.pipeline.registry import wanted_in
from wsi_assets.pipeline.slide.feature_check import FeatureCheckStage
from wsi_assets.pipeline.slide.features import FeatureSpace, bag_of


def experiment_scope(
    design: Design, encoders: Sequence[EncoderPlan], made_by: FeatureSpace | None, confounders: tuple[Subgroups, ...]
) -> ExperimentScope:
    """`encoders` has one entry per fold, or none where the cohort brings its features."""
    spaces = tuple(encoders[fold].space if encoders else None for fold in range(len(design.parts)))
    sampling = [space.name for space in (*spaces, made_by) if space and space.encoder.max_patches]
    if sampling and design.recipe.task == "detection":
        raise StudyError(
            f"Encoder '{sampling[0]}' has max_patches, and a sample could miss the small focus that detection looks "
            "for. Name an encoder without it."
        )
    _require_follow_up_to_horizons(design)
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
        planner=design.cohort.planner,
        cohort=design.cohort.name,
        subject=design.name,
        partition=design.name,
        settings=design.settings,
        recipe=design.recipe,
        class_of_value=design.target.class_of_value,
        covariates=design.covariates.columns,
        units=tuple(design.covariates.units.items()),
        cohorts=[cohort.scope for cohort in design.read_as.values()],
        feature_checks=_feature_checks(design, made_by) if made_by else (),
        slides=slides,
        folds=_folds(design, spaces),
        spaces=spaces,
        seen_by_encoders=[encoder.seen for encoder in encoders] or [frozenset()] * len(spaces),
        held_out=design.held_out(design.cohort),
        groups=design.held_out_groups,
        origins=design.cohort.sheet.origins,
        alike=design.splitter.alike,
        bag_source=bag_source(design.read_as, design.folder),
        subgroups=subgroups_of(design),
        sites=by_site(design),
        confounders=confounders,
        facts=_facts(design, encoders[0] if encoders else None),
    )


def _require_follow_up_to_horizons(design: Design) -> None:
    if not (horizons := design.settings.horizons):
        return
    labels = [label for label in map(design.target.label, design.rows) if isinstance(label, FollowUp)]
    first = min((label.time for label in labels if label.event), default=0)
    last = max((label.time for label in labels), default=0)
    if outside := [horizon for horizon in horizons if not first <= horizon <= last]:
        raise StudyError(
            f"horizons has {outside[0]:g}, but in {design.target.columns[0]} the first event is at {first:g}, and "
            f"follow-up ends at {last:g}. Give times between those, in that column's unit."
        )


def experiment_outputs(experiment: ExperimentScope) -> Iterator[AnyOutput]:
    if experiment.members:
        yield from (experiment.output(ExperimentInputsStage.of), experiment.output(StatisticsStage.of))
        yield experiment.output(ReportStage.of)
        yield from filter(None, [model_of(experiment)])
        return
    # Unlabelled slides are encoded too, so that a label that comes later costs no encoding.
    scopes = [slide.scope for slide in experiment.slides if slide.scope]
    yield from (space.features(slide) for space in dict.fromkeys(experiment.spaces) if space for slide in scopes)
    for scope in (*experiment.fold_scopes, experiment):
        yield from wanted_in(scope)


def bag_file(cohort: CohortPlan, slide_id: str) -> SourceFile | None:
    located = cohort.found.get(slide_id)
    return located.file if located and not located.slide else None


def _feature_checks(design: Design, space: FeatureSpace) -> tuple[Output[FeatureCheckStage], ...]:
    pairs = zip(design.read_as[design.cohort].leaves, design.cohort.leaves, strict=True)
    return tuple(bags.scope.output(FeatureCheckStage.of, slides.scope, space) for bags, slides in pairs)


def _annotation_classes(cohort: CohortPlan, slide_id: str) -> tuple[str, ...]:
    return next(
        canonical(leaf.settings.annotation_classes) for leaf in cohort.leaves if slide_id in leaf.sheet.by_slide
    )


def _folds(design: Design, spaces: Sequence[FeatureSpace | None]) -> Folds:
    reviewed = design.reviewed

    @cache
    def example(cohort: CohortPlan, slide_id: str, part: Part, space_index: int) -> Example:
        row, files = cohort.sheet.by_slide[slide_id], design.read_as[cohort]
        located = (files.located if part == "train" else files.found).get(slide_id)
        return Example(
            cohort.name,
            slide_id,
            row.case_id,
            label=reviewed.label(cohort, row) if part == "train" else design.target.label(row),
            part=part,
            bag=bag_of(located, spaces[space_index]),
            file=located.file if located else None,
            covariates=design.covariates_of(cohort, row),
            is_unfit=part != "external" and slide_id in cohort.unfit,
            reviewed_label=reviewed.corrected.get((cohort.name, slide_id)) if part == "val" else None,
        )

    return tuple(
        (
            *(example(design.cohort, slide_id, part, space_index) for slide_id, part in parts.items()),
            *(example(cohort, row.slide_id, "external", space_index) for cohort, row in design.external_slides),
        )
        for parts, space_index in zip(reviewed.parts, map(spaces.index, spaces), strict=True)
    )


def _facts(design: Design, encoder: EncoderPlan | None) -> dict[str, object]:
    where_given = {
        "target": design.recipe.outcome and design.target.columns,
        "init_from": design.settings.init_from,
        "site_reference": design.recipe.site_robust and design.settings.site_reference,
        "covariates": design.covariates.columns,
        "stratified_by": design.stratified_by != design.target.columns[0] and design.stratified_by,
        "corrected_labels": len(design.reviewed.corrected),
        "unfit_slides": len(design.reviewed.unfit),
    }
    of_slides = (leaf for leaf in design.cohort.leaves if leaf.settings.slides and design.folder is None)
    return {
        **{name: fact for name, fact in where_given.items() if fact},
        "folds": len(design.parts),
        "splits": design.settings.splits,
        "label_fraction": design.settings.label_fraction,
        "external": [cohort.name for cohort in design.external],
        "presets": sorted({leaf.settings.preset for leaf in of_slides}),
        "weights": encoder.space.encoder.hub_id if encoder and not encoder.space.weights else None,
        "hidisc": encoder.hidisc if encoder else None,
    }
