"""Join an experiment's design to its files, its encoders, and the groups within which it is judged too."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache

import numpy as np

from wsi_assets.cohorts.clinical import looks_like_a_number, read_numbers, stated, stated_in
from wsi_assets.cohorts.leaks import confounding
from wsi_assets.cohorts.sheet import MASK_PREFIX, Sheet
from wsi_assets.cohorts.spellings import plain
from wsi_assets.cohorts.splits import Part
from wsi_assets.cohorts.targets import FollowUp
from wsi_assets.engine.sources import SourceFile
from wsi_assets.engine.stage import AnyOutput, Output
from wsi_assets.errors import StudyError
from wsi_assets.heatmaps.drawn_classes import canonical
from wsi_assets.pipeline.experiment.deployed_model import model_of
from wsi_assets.pipeline.experiment.experiment_inputs import ExperimentInputsStage
from wsi_assets.pipeline.experiment.report import ReportStage
from wsi_assets.pipeline.experiment.scope import Example, ExperimentScope, Folds, SelectedSlide, Subgroups
from wsi_assets.pipeline.experiment.statistics import StatisticsStage
from wsi_assets.pipeline.plan.cohorts import CohortPlan, bag_source
from wsi_assets.pipeline.plan.designs import Design
from wsi_assets.pipeline.plan.encoders import EncoderPlan
from wsi_assets.pipeline.registry import wanted_in
from wsi_assets.pipeline.slide.feature_check import FeatureCheckStage
from wsi_assets.pipeline.slide.features import FeatureSpace, bag_of

_MOST_GROUPS, _MOST_NUMBERS_AS_GROUPS, _MOST_CONFOUNDERS = 200, 10, 5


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


def subgroups_of(design: Design) -> tuple[Subgroups, ...]:
    """Return the groups of each column. `leave_one_out` adds its own column, since each group's result is its point."""
    settings, sheet = design.settings, design.cohort.sheet
    held_out = [str(settings.splits.group_by)] if settings.splits.scheme == "leave_one_out" else []
    columns = dict.fromkeys(map(sheet.column, (*settings.subgroups, *held_out)))
    return tuple(_by_column(design, column) for column in columns)


def by_site(design: Design) -> Subgroups | None:
    """A cohort that names no site is left out."""
    sites = {cohort: _sites_as_written(cohort.sheet) for cohort in (design.cohort, *design.external)}
    slides = tuple(
        (of.name, row.case_id, row.slide_id, sites[of].get(row.slide_id)) for of, row in design.slides if sites[of]
    )
    are_several = len({(cohort, site) for cohort, _, _, site in slides}) > 1
    return Subgroups(design.cohort.sheet.site_column or "site", slides) if are_several else None


def _sites_as_written(sheet: Sheet) -> dict[str, str]:
    """The sheet compares sites without their letter case, and a reader wants it back."""
    cells = (row.get(str(sheet.site_column)) or "" for row in sheet.rows)
    written = {cell.casefold(): cell for cell in cells}
    return {slide_id: written.get(site, site) for slide_id, site in sheet.sites.items()}


def confounders_of(design: Design) -> tuple[Subgroups, ...]:
    """Return the columns that predict the label best, of those within whose values the label still varies."""
    labels, found = design.halves if design.objective.quantity == "value" else design.strata, []
    for groups in _candidates(design):
        own = tuple(slide for slide in groups.slides if slide[0] == design.cohort.name)
        value_of = {patient: value for _, patient, _, value in own}
        if strength := confounding([(value_of.get(patient), label) for patient, label in labels.items()]):
            found.append((strength, Subgroups(groups.column, own)))
    return tuple(groups for _, groups in sorted(found, key=lambda one: -one[0])[:_MOST_CONFOUNDERS])


def _candidates(design: Design) -> Iterator[Subgroups]:
    sheet = design.cohort.sheet
    passed_over = {"case_id", "slide_id", "attention_threshold", sheet.site_column, *design.target.columns}
    yield from filter(None, [by_site(design)])
    for column in (name for name in sheet.columns if name not in passed_over and not name.startswith(MASK_PREFIX)):
        with suppress(StudyError):  # Nobody asked for this column, so it may be empty, or free text.
            yield _by_column(design, column)


def _by_column(design: Design, column: str) -> Subgroups:
    settings = design.settings
    categorical = map(design.cohort.sheet.column, (*settings.categorical, *filter(None, [settings.splits.group_by])))
    texts = set(stated_in(design.rows, column).values())
    if not texts:
        raise StudyError(f"The column '{column}' has no value in these rows. Remove it from subgroups.")
    is_numeric = len(texts) > _MOST_NUMBERS_AS_GROUPS and sum(map(looks_like_a_number, texts)) > 0.9 * len(texts)
    group_of = (_thirds if is_numeric and column not in categorical else _categories)(design, column)
    slides = ((of.name, row.case_id, row.slide_id, group_of.get(row.get(column) or "")) for of, row in design.slides)
    return Subgroups(column, tuple(slides))


def _categories(design: Design, column: str) -> dict[str, str]:
    texts = [text for _, row in design.slides if (text := stated(row.get(column)))]
    first_spelling = {plain(text): text for text in reversed(texts)}
    if len(first_spelling) > _MOST_GROUPS:
        raise StudyError(
            f"The column '{column}' has {len(first_spelling)} different values, and the limit for subgroups is "
            f"{_MOST_GROUPS}. Merge some in a column of their own."
        )
    return {text: first_spelling[plain(text)] for text in texts}


def _thirds(design: Design, column: str) -> dict[str, str]:
    """Cut at the thirds of the experiment's own patients."""
    numbers = read_numbers(design.rows_by_cohort, column, is_target=False)
    by_patient = {row.case_id: numbers[text] for row in design.rows if (text := stated(row.get(column)))}
    low, high = np.quantile(list(by_patient.values()), [1 / 3, 2 / 3], method="lower").tolist()
    names = (f"up to {low:.10g}", f"over {low:.10g}, up to {high:.10g}", f"over {high:.10g}")
    return {text: names[(number > low) + (number > high)] for text, number in numbers.items()}
