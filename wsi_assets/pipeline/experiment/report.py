"""Work out what an experiment's pages need beyond its metrics: its methods, its flow, PCA views and heatmaps."""

import json
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Self

import polars as pl

from wsi_assets.cohorts.delimited import column_key
from wsi_assets.cohorts.spellings import plain
from wsi_assets.doubts import Doubt
from wsi_assets.drafts import Json
from wsi_assets.engine.artifacts import Draft
from wsi_assets.engine.database import Row, write_tables
from wsi_assets.engine.sources import reading_bags
from wsi_assets.engine.stage import Called, Output, Stage
from wsi_assets.errors import Status, UnusableSlideError, some_of
from wsi_assets.grouping import grouped
from wsi_assets.models.catalog import read_description
from wsi_assets.objectives import objective_of
from wsi_assets.pipeline.experiment.fold_checkpoint import CURVES, FoldCheckpointStage, checkpoints_of
from wsi_assets.pipeline.experiment.heatmap import HeatmapStage
from wsi_assets.pipeline.experiment.metrics import MetricsStage, thresholds_for_heatmaps
from wsi_assets.pipeline.experiment.scope import Example, ExperimentScope, SelectedSlide, SlideName
from wsi_assets.pipeline.experiment.selection import Results, counted_inputs, results_of
from wsi_assets.pipeline.shared.effect_rows import has_ratios
from wsi_assets.pipeline.shared.predictions import (
    IS_LABELLED,
    IS_TESTED,
    pooled_over_folds,
    read_predictions,
    read_thresholds,
)
from wsi_assets.pipeline.slide.scope import CohortScope
from wsi_assets.plugins.plugin import Plugin
from wsi_assets.recipes import BRIEF_HEATMAP
from wsi_assets.reports.disclosure import condition_in_words, public_values
from wsi_assets.reports.facts import Facts, Flow, FlowSlide, FoldRun, Protocol, Selection
from wsi_assets.reports.methods import methods_text
from wsi_assets.reports.wording import listed

_ERRORS, _AT_EACH_END, _MOST_SUCCESSES = 12, 3, 12
_PATIENT = ["cohort", "case_id"]


def _protocol_of(experiment: ExperimentScope) -> Protocol:
    settings, labelled = experiment.settings, [slide for slide in experiment.slides if slide.label is not None]
    scopes = [slide.scope for slide in labelled if slide.scope and not slide.bag]
    column, test_where = column_key(settings.target), settings.splits.test_where
    values = grouped((slide.label, str(slide.row.get(column))) for slide in labelled)
    return Protocol(
        target=_target_columns(experiment),
        values_of_class={name: tuple(sorted(set(values[name]))) for name in experiment.recipe.classes},
        event_value=settings.positive if settings.event else None,
        horizons=settings.horizons,
        time_unit=settings.known_time_unit,
        has_ratios=has_ratios(experiment),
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
        held_out_groups=len(set(experiment.groups.values())),
        has_sites=experiment.sites is not None,
        has_confounders=bool(experiment.confounders),
        has_barcodes=any("TCGA-" in slide.row.case_id + slide.row.slide_id for slide in labelled),
    )


def _target_columns(experiment: ExperimentScope) -> tuple[str, ...]:
    settings = experiment.settings
    return (*settings.time, settings.event) if settings.event else (settings.target,)


def _sheet_rows(experiment: ExperimentScope, cohort: CohortScope) -> Iterator[FlowSlide]:
    """Yield a cohort's rows: those that are left out, in the order of the reasons, and then those that are used."""
    settings = experiment.settings
    selected = {slide.row.slide_id: slide for slide in experiment.slides if slide.cohort == cohort.cohort}
    in_folds = {one.slide_id for fold in experiment.folds for one in fold if one.cohort == cohort.cohort}
    if passed_over := [row for row in cohort.rows if row.slide_id not in selected]:
        why = f"not meeting {condition_in_words(str(settings.where), cohort.rows)}"
        yield from (FlowSlide(cohort.cohort, row.slide_id, row.case_id, None, why) for row in passed_over)

    def unused_value(slide: SelectedSlide) -> str | None:
        return slide.row.get(column_key(settings.target)) if experiment.recipe.classes else None

    unlabelled = [slide for slide in selected.values() if slide.label is None]
    labelled = [slide for slide in selected.values() if slide.label is not None]
    unused = sorted(set(filter(None, map(unused_value, unlabelled))))
    public = public_values(cohort.rows, column_key(settings.target)) if unused else set()
    named = f" ({some_of(unused)})" if public.issuperset(map(plain, unused)) else ""
    ways = ["in no split file"] * bool(settings.splits.folder)
    ways += ["outside every fold's share of training labels"] * (settings.label_fraction < 1)
    groups = {
        f"with no value in {listed(_target_columns(experiment), 'or')}": [
            slide for slide in unlabelled if not unused_value(slide)
        ],
        f"with a value of {settings.target} that no class takes{named}": list(filter(unused_value, unlabelled)),
        " or ".join(ways): [slide for slide in labelled if slide.row.slide_id not in in_folds],
        None: [slide for slide in labelled if slide.row.slide_id in in_folds],
    }
    for reason, slides in groups.items():
        yield from (FlowSlide(cohort.cohort, one.row.slide_id, one.row.case_id, one.label, reason) for one in slides)


def _fold_run(checkpoint: Output[FoldCheckpointStage], usable: pl.DataFrame, flow: Flow) -> FoldRun:
    from wsi_assets.models.training import passes_in_an_epoch, patches_to_sample  # Imports PyTorch.

    recipe = read_description(checkpoint.path)[1]
    bags = usable.group_by("part", pl.col("case_id" if recipe.unit == "patient" else "slide_id").alias("bag")).agg(
        pl.col("slide_id").first(), pl.col("patches").sum()
    )
    labels = {one.slide_id: one.label for one in flow.slides if one.cohort == flow.slides[0].cohort}
    validation = flow.objective.targets([labels[slide_id] for slide_id in bags.filter(part="val")["slide_id"]])
    sizes = bags.filter(part="train")["patches"].to_list()
    return FoldRun(
        recipe=recipe,
        patients={str(part): frozenset(own["case_id"]) for (part,), own in usable.group_by("part")},
        epochs=len(pl.read_parquet(checkpoint.file(CURVES), glob=False)),
        could_choose=flow.objective.can_choose_by(validation),
        sampled_patches=patches_to_sample(recipe, sizes),
        passes=passes_in_an_epoch(recipe, sizes),
    )


def _most_confident(pooled: pl.DataFrame, classes: Sequence[str], unit: str) -> tuple[list[Row], list[Row]]:
    """Return the most confident errors, one for each patient, and each class's most confident success.

    A patient's bag is shown by the slide that speaks most for what was predicted of them.
    """
    pooled = pooled.filter(IS_LABELLED)
    bags = pooled.filter(level=unit)[*_PATIENT, "slide_id", "part", "label", "predicted", "confidence"]
    if unit == "patient":
        slides = pooled.filter(level="slide")[*_PATIENT, "slide_id", "probabilities"]
        bags = bags.drop("slide_id").join(slides, on=_PATIENT, maintain_order="left")
        called = pl.col("predicted").cast(pl.Enum(classes)).to_physical()
        bags = bags.sort(pl.col("probabilities").list.get(called), descending=True, maintain_order=True)
    bags = bags.sort("confidence", descending=True, maintain_order=True).drop("probabilities", strict=False)
    is_right = pl.col("predicted") == pl.col("label")
    errors = bags.remove(is_right).unique(_PATIENT, keep="first", maintain_order=True).head(_ERRORS)
    successes = bags.filter(is_right).unique("label", keep="first", maintain_order=True).head(_MOST_SUCCESSES)
    return errors.with_row_index("rank", 1).to_dicts(), successes.to_dicts()


def _extremes(pooled: pl.DataFrame, unit: str, usable: pl.DataFrame) -> list[SlideName]:
    """Return the cohort and a slide of each of the patients with the highest and the lowest predictions."""
    bags = pooled.filter(level=unit)
    if unit == "patient":
        slides = usable[*_PATIENT, "slide_id"].unique(_PATIENT, keep="last")
        bags = bags.drop("slide_id").join(slides, on=_PATIENT, maintain_order="left")
    ranked = bags.sort("value", descending=True, maintain_order=True)
    highest = ranked.unique(_PATIENT, keep="first", maintain_order=True).head(_AT_EACH_END)
    lowest = ranked.unique(_PATIENT, keep="last", maintain_order=True).tail(_AT_EACH_END)
    return pl.concat([highest, lowest])["cohort", "slide_id"].rows()


class ReportStage(Stage[Json]):
    """Methods, the flow of slides, PCA views and heatmaps, and the HTML pages in the study's `reports` folder."""

    name, per, group, main_file = "report", ExperimentScope, "reports", "methods.parquet"
    is_wanted = True
    version = 4
    tables = ("methods", "flow_counts", "flow_slides", "confident_errors", "pca_slides", "pca_patches", "heatmaps")
    path_columns = ("path",)

    examples: Annotated[tuple[Example, ...], Called("labels or splits")]
    """Of the first fold."""
    sheet_rows: Annotated[tuple[FlowSlide, ...], Called("labels or splits")]
    checkpoints: Annotated[tuple[Output[FoldCheckpointStage], ...], Called("fold_checkpoint")]
    """Where it has members, the first one's."""
    metrics: Results
    heatmaps: Annotated[Mapping[SlideName, HeatmapStage], Called("its slides")]
    """Any that it may choose to draw, by cohort and slide."""
    facts: Annotated[Mapping[str, Any], Called("description")]
    protocol: Annotated[Protocol, Called("description")]
    members: Mapping[str, "ReportStage"]
    """For a sweep's best or ensemble."""
    plugin: Plugin | None = None
    operating_points: Output[MetricsStage] | None = None

    @classmethod
    def of(cls, experiment: ExperimentScope) -> Self:
        members = {member.subject: member.output(cls.of).inputs for member in experiment.members}
        return cls(
            examples=experiment.folds[0],
            sheet_rows=tuple(row for cohort in experiment.cohorts for row in _sheet_rows(experiment, cohort)),
            checkpoints=checkpoints_of(experiment.members[0] if members else experiment),
            metrics=results_of(experiment),
            heatmaps={} if members else _heatmaps_of(experiment),
            facts=experiment.facts,
            protocol=_protocol_of(experiment),
            members=members,
            plugin=experiment.recipe.plugin,
            operating_points=None if members else thresholds_for_heatmaps(experiment),
        )

    def make(self, draft: Draft) -> Json:
        import torch

        torch.set_num_threads(draft.cores)
        inputs = counted_inputs(self.metrics)
        usable = inputs.filter(status=Status.OK.value)
        facts = self._facts(inputs)
        selection = self._selection() if self.members else None
        tables = {
            "methods": [{"text": methods_text(facts, selection)}],
            "flow_counts": facts.flow.counts(),
            "flow_slides": facts.flow.by_slide(),
            **self._pca_views(facts, usable),
        }
        tested = read_predictions(self.metrics.artifact.folder, facts.flow.objective).filter(IS_TESTED)
        pooled = pooled_over_folds(tested, facts.flow.objective)
        if facts.recipe.classes:
            errors, successes = _most_confident(pooled, facts.recipe.classes, facts.recipe.unit)
            tables["confident_errors"] = errors
            telling = [(row["cohort"], row["slide_id"]) for row in (*errors, *successes)]
        else:
            telling = _extremes(pooled, facts.recipe.unit, usable)
        drawers = {slide: _member_to_draw(slide, selection, usable) if selection else None for slide in telling}
        heatmaps = list(self._drawn(drawers, draft))
        write_tables(draft.folder, tables | {"heatmaps": heatmaps})
        return {"heatmaps": len(heatmaps), "open": "reports/index.html"}

    def _facts(self, inputs: pl.DataFrame) -> Facts:
        usable = inputs.filter(status=Status.OK.value)
        unusable = inputs.join(usable, ["cohort", "slide_id"], "anti", maintain_order="left")  # In every fold.
        flow = Flow(self.sheet_rows, objective_of(read_description(self.checkpoints[0].path)[1]))
        flow = flow.without({row[:2]: row[2] for row in unusable["cohort", "slide_id", "status"].rows()})
        analysed = {(one.cohort, one.slide_id) for one in flow.slides if not one.excluded}
        provenances = usable["cohort", "slide_id", "provenance"].rows_by_key(["cohort", "slide_id"])
        own = usable.remove(part="external")
        return Facts(
            protocol=self.protocol,
            planned=self.facts,
            flow=flow,
            folds=[_fold_run(one, own.filter(fold=fold), flow) for fold, one in enumerate(self.checkpoints)],
            provenances=[json.loads(by_fold[0][0]) for name, by_fold in provenances.items() if name in analysed],
        )

    def _selection(self) -> Selection:
        rows = pl.read_parquet(self.metrics.file("selections.parquet"), glob=False)
        return Selection(
            members={name: member._facts(counted_inputs(member.metrics)) for name, member in self.members.items()},
            chosen=rows.filter("chosen").group_by("fold", maintain_order=True).agg("member")["member"].to_list(),
            deployed=next(iter(rows.filter("deployed")["member"]), None),
        )

    def _pca_views(self, facts: Facts, usable: pl.DataFrame) -> dict[str, list[Row]]:
        from wsi_assets.models.aggregator import load_model
        from wsi_assets.pipeline.shared.feature_views import pca_views

        if self.members or not (facts.recipe.classes and facts.recipe.sees_image):
            return {}
        model = load_model(self.checkpoints[0].path, self.plugin)
        with reading_bags():
            return pca_views(self.examples, model, usable.filter(fold=0).remove(part="train"))

    def _drawn(self, members: Mapping[SlideName, str | None], draft: Draft) -> Iterator[Row]:
        """Draw each slide and yield its row of `heatmaps`. `members` says which member of a sweep draws it, if any."""
        undrawn = []
        for number, ((cohort, slide_id), member) in enumerate(members.items()):
            drawer = self.members[member] if member else self
            heatmap = drawer.heatmaps.get((cohort, slide_id))
            if heatmap is None or heatmap.slide is None:
                continue
            if not heatmap.slide.is_reachable():
                draft.lacking.add(heatmap.slide.fingerprint)
                undrawn.append(slide_id)
                continue
            if drawer.operating_points:
                heatmap = replace(heatmap, thresholds=read_thresholds(drawer.operating_points.artifact.folder))
            folder = draft.folder / f"heatmap_{number}"
            folder.mkdir()
            try:
                heatmap.draw(folder, cores=draft.cores)
            except UnusableSlideError:  # Damage to a coarse level must not cost the whole report.
                shutil.rmtree(folder)
                undrawn.append(slide_id)
                continue
            path = f"{folder.name}/{heatmap.main_file}"
            yield {"cohort": cohort, "slide_id": slide_id, "path": path, "member": member}
        if undrawn:
            draft.warnings[Doubt.NO_HEATMAP] = (
                f"The report lacks the heatmaps of {some_of(undrawn)}, whose files could not be read or placed."
            )


def _heatmaps_of(experiment: ExperimentScope) -> dict[SlideName, HeatmapStage]:
    slides = (slide for slide in experiment.slides if slide.label is not None and slide.scope)
    heatmaps = {(one.cohort, one.row.slide_id): HeatmapStage.of(experiment, one, BRIEF_HEATMAP) for one in slides}
    return {name: heatmap for name, heatmap in heatmaps.items() if heatmap}


def _member_to_draw(slide: SlideName, selection: Selection, usable: pl.DataFrame) -> str:
    """Return a member that predicted the slide in the first fold that held it out."""
    held_out = usable.filter(IS_TESTED, cohort=slide[0], slide_id=slide[1])
    return selection.chosen[int(min(held_out["fold"]))][0]
