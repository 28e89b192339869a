"""Gather what an experiment's methods and flow of slides are written from: first as planned, then as it ran."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import polars as pl

from wsi_assets.cohorts.delimited import column_key
from wsi_assets.errors import Status, some_of
from wsi_assets.models.descriptions import read_description
from wsi_assets.objectives.catalog import objective_of
from wsi_assets.reports.discretion import condition_in_words
from wsi_assets.reports.flow import Flow, FlowSlide
from wsi_assets.reports.methods.facts import Facts, FoldRun, Protocol
from wsi_assets.reports.wording import listed
from wsi_assets.stages.experiment.fold_checkpoint import FoldCheckpointStage
from wsi_assets.stages.experiment.scope import ExperimentScope, SelectedSlide
from wsi_assets.stages.stage import Output
from wsi_assets.stages.training.training_stage import CURVES


def protocol_of(experiment: ExperimentScope) -> Protocol:
    settings, labelled = experiment.settings, [slide for slide in experiment.slides if slide.label is not None]
    scopes = [slide.located.slide for slide in labelled if slide.located and slide.located.slide and not slide.bag]
    values, test_where = defaultdict(set), settings.splits.test_where
    for slide in labelled if experiment.recipe.classes else ():
        values[slide.label].add(str(slide.row.get(column_key(settings.target))))
    return Protocol(
        target=_target_columns(experiment),
        values_of_class={name: tuple(sorted(values[name])) for name in experiment.recipe.classes},
        event_value=settings.positive if settings.event else None,
        coverage=settings.coverage,
        operating_point=settings.operating_point,
        subgroups=tuple(groups.column for groups in experiment.subgroups),
        encoder=settings.encoder,
        made_elsewhere=tuple(dict.fromkeys(slide.cohort for slide in labelled if slide.bag)),
        unresampled_slides=sum(not scope.resample for scope in scopes),
        masks=tuple(mask for mask, _ in Counter(scope.segmentation for scope in scopes).most_common()),
        outlined_slides=sum(scope.outline is not None for scope in scopes),
        encoder_per_fold=len(set(experiment.spaces)) > 1,
        seen_patients=len(experiment.seen_patients),
        test_where=test_where and condition_in_words(test_where, experiment.cohorts[0].rows),
        holds_sites_out=experiment.held_out == "site",
        has_barcodes=any("TCGA-" in slide.row.case_id + slide.row.slide_id for slide in labelled),
    )


def sheet_rows_of(experiment: ExperimentScope) -> tuple[FlowSlide, ...]:
    return tuple(one for cohort in range(len(experiment.cohorts)) for one in _sheet_rows(experiment, cohort))


def facts_of(
    protocol: Protocol,
    planned: Mapping[str, Any],
    sheet_rows: Sequence[FlowSlide],
    inputs: pl.DataFrame,
    checkpoints: Sequence[Output[FoldCheckpointStage]],
) -> Facts:
    usable = inputs.filter(status=Status.OK.value)
    unusable = inputs.join(usable, ["cohort", "slide_id"], "anti", maintain_order="left")  # In every fold.
    flow = Flow(sheet_rows, objective_of(read_description(checkpoints[0].path)[1]))
    flow = flow.without({row[:2]: row[2] for row in unusable["cohort", "slide_id", "status"].rows()})
    analysed = {(one.cohort, one.slide_id) for one in flow.slides if not one.excluded}
    slides = usable.unique(["cohort", "slide_id"], keep="first", maintain_order=True)
    own = usable.remove(part="external")
    return Facts(
        protocol=protocol,
        planned=planned,
        flow=flow,
        folds=[_fold_run(checkpoint, own.filter(fold=fold), flow) for fold, checkpoint in enumerate(checkpoints)],
        provenances=[
            json.loads(row[2]) for row in slides["cohort", "slide_id", "provenance"].rows() if row[:2] in analysed
        ],
    )


def _target_columns(experiment: ExperimentScope) -> tuple[str, ...]:
    settings = experiment.settings
    return (*settings.time, settings.event) if settings.event else (settings.target,)


def _sheet_rows(experiment: ExperimentScope, cohort_number: int) -> Iterator[FlowSlide]:
    """Yield a cohort's rows: those that are left out, in the order of the reasons, and then those that are used."""
    settings, cohort = experiment.settings, experiment.cohorts[cohort_number]
    selected = {slide.row.slide_id: slide for slide in experiment.slides if slide.cohort == cohort.cohort}
    in_folds = {one.slide_id for fold in experiment.folds for one in fold if one.cohort == cohort.cohort}
    if passed_over := [row for row in cohort.rows if row.slide_id not in selected]:
        why = f"not meeting {condition_in_words(str(settings.where), cohort.rows)}"
        yield from (FlowSlide(cohort.cohort, row.slide_id, row.case_id, None, why) for row in passed_over)

    def unused_value(slide: SelectedSlide) -> str | None:
        return slide.row.get(column_key(settings.target)) if experiment.recipe.classes else None

    unlabelled = [slide for slide in selected.values() if slide.label is None]
    labelled = [slide for slide in selected.values() if slide.label is not None]
    unused = some_of(sorted(set(filter(None, map(unused_value, unlabelled)))))
    ways = ["in no split file"] * bool(settings.splits.folder)
    ways += ["outside every fold's share of training labels"] * (settings.label_fraction < 1)
    groups = {
        f"with no value in {listed(_target_columns(experiment), 'or')}": [
            slide for slide in unlabelled if not unused_value(slide)
        ],
        f"with a value of {settings.target} that no class takes ({unused})": list(filter(unused_value, unlabelled)),
        " or ".join(ways): [slide for slide in labelled if slide.row.slide_id not in in_folds],
        None: [slide for slide in labelled if slide.row.slide_id in in_folds],
    }
    for reason, slides in groups.items():
        yield from (FlowSlide(cohort.cohort, one.row.slide_id, one.row.case_id, one.label, reason) for one in slides)


def _fold_run(checkpoint: Output[FoldCheckpointStage], usable: pl.DataFrame, flow: Flow) -> FoldRun:
    from wsi_assets.models.batching import patches_to_sample  # Imports PyTorch.

    recipe = read_description(checkpoint.path)[1]
    bags = usable.group_by("part", pl.col("case_id" if recipe.unit == "patient" else "slide_id").alias("bag")).agg(
        pl.col("slide_id").first(), pl.col("patches").sum()
    )
    labels = {one.slide_id: one.label for one in flow.slides if one.cohort == flow.slides[0].cohort}
    validation = flow.objective.targets([labels[slide_id] for slide_id in bags.filter(part="val")["slide_id"]])
    return FoldRun(
        recipe=recipe,
        patients={str(part): frozenset(own["case_id"]) for (part,), own in usable.group_by("part")},
        epochs=len(pl.read_parquet(checkpoint.file(CURVES), glob=False)),
        could_choose=flow.objective.can_choose_by(validation),
        sampled_patches=patches_to_sample(recipe, bags.filter(part="train")["patches"].to_list()),
    )
