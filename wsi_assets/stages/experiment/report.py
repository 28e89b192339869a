"""Work out what an experiment's pages need beyond its metrics: its methods, its flow, PCA views and heatmaps."""

import shutil
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

import polars as pl

from wsi_assets.doubts import Doubt
from wsi_assets.errors import Status, UnusableSlideError, some_of
from wsi_assets.plugins.plugin import Plugin
from wsi_assets.recipes import BRIEF_HEATMAP
from wsi_assets.reports.flow import FlowSlide
from wsi_assets.reports.methods import methods_text
from wsi_assets.reports.methods.facts import Facts, Protocol, Selection
from wsi_assets.stages.experiment.bag_map import BagMapStage, heatmap_of
from wsi_assets.stages.experiment.experiment_inputs import ExperimentInputsStage, read_inputs
from wsi_assets.stages.experiment.fold_checkpoint import FoldCheckpointStage, checkpoints_of
from wsi_assets.stages.experiment.heatmap import HeatmapStage
from wsi_assets.stages.experiment.metrics import MetricsStage, thresholds_for_heatmaps
from wsi_assets.stages.experiment.scope import Example, ExperimentScope
from wsi_assets.stages.experiment.selection import Results, counted_inputs, results_of
from wsi_assets.stages.inputs import Called
from wsi_assets.stages.reporting.protocol import facts_of, protocol_of, sheet_rows_of
from wsi_assets.stages.reporting.telling_slides import extremes, most_confident
from wsi_assets.stages.results.stored_predictions import read_thresholds
from wsi_assets.stages.sources import reading_bags
from wsi_assets.stages.stage import Output, Stage
from wsi_assets.store.artifacts import Draft
from wsi_assets.store.tables import Row, write_tables

Heatmaps = Mapping[tuple[str, str], HeatmapStage | BagMapStage]
"""Any that a report may choose to draw, by cohort and slide."""


@dataclass(frozen=True, kw_only=True)
class ReportSummary:
    heatmaps: int
    open: str = "reports/index.html"


@dataclass(frozen=True)
class ReportedMember:
    """What the report of a sweep's best or ensemble takes from a member."""

    inputs: Output[ExperimentInputsStage]
    checkpoints: tuple[Output[FoldCheckpointStage], ...]
    facts: Mapping[str, Any]
    protocol: Protocol
    heatmaps: Heatmaps
    operating_points: Output[MetricsStage] | None = None


@dataclass(frozen=True, kw_only=True)
class ReportStage(Stage[ReportSummary]):
    """Methods, the flow of slides, PCA views and heatmaps, and the HTML pages in the study's `reports` folder."""

    name, per, group, main_file = "report", ExperimentScope, "reports", "methods.parquet"
    version = 3
    tables = ("methods", "flow_counts", "flow_slides", "confident_errors", "pca_slides", "pca_patches", "heatmaps")
    path_columns = ("path",)

    examples: Annotated[tuple[Example, ...], Called("labels or splits")]
    """Of the first fold."""
    sheet_rows: Annotated[tuple[FlowSlide, ...], Called("labels or splits")]
    checkpoints: Annotated[tuple[Output[FoldCheckpointStage], ...], Called("fold_checkpoint")]
    """Where it has members, the first one's."""
    metrics: Results
    heatmaps: Annotated[Heatmaps, Called("its slides")]
    facts: Annotated[Mapping[str, Any], Called("description")]
    protocol: Annotated[Protocol, Called("description")]
    members: Mapping[str, ReportedMember]
    plugin: Plugin | None = None
    operating_points: Output[MetricsStage] | None = None

    @classmethod
    def of(cls, experiment: ExperimentScope) -> Self:
        members = {member.subject: _reported(member) for member in experiment.members}
        return cls(
            examples=experiment.folds[0],
            sheet_rows=sheet_rows_of(experiment),
            checkpoints=checkpoints_of(experiment.members[0] if members else experiment),
            metrics=results_of(experiment),
            heatmaps={} if members else _heatmaps_of(experiment),
            facts=experiment.facts,
            protocol=protocol_of(experiment),
            members=members,
            plugin=experiment.recipe.plugin,
            operating_points=None if members else thresholds_for_heatmaps(experiment),
        )

    @classmethod
    def wanted(cls, scope: ExperimentScope) -> Iterable[Output[Self]]:
        return [scope.output(cls.of)]

    def make(self, draft: Draft) -> ReportSummary:
        import torch

        torch.set_num_threads(draft.cores)
        inputs = counted_inputs(self.metrics)
        usable, predictions = inputs.filter(status=Status.OK.value), self.metrics.artifact.folder
        facts = facts_of(self.protocol, self.facts, self.sheet_rows, inputs, self.checkpoints)
        selection = self._selection() if self.members else None
        tables = {
            "methods": [{"text": methods_text(facts, selection)}],
            "flow_counts": facts.flow.counts(),
            "flow_slides": facts.flow.by_slide(),
            **self._pca_views(facts, usable),
        }
        if facts.recipe.classes:
            errors, successes = most_confident(predictions, facts.flow.objective, facts.recipe.unit)
            tables["confident_errors"] = errors
            telling = [(row["cohort"], row["slide_id"]) for row in (*errors, *successes)]
        else:
            telling = extremes(predictions, usable)
        drawers = {slide: _member_to_draw(slide, selection, usable) if selection else None for slide in telling}
        heatmaps = list(self._drawn(drawers, draft))
        write_tables(draft.folder, tables | {"heatmaps": heatmaps})
        return ReportSummary(heatmaps=len(heatmaps))

    def _selection(self) -> Selection:
        rows = pl.read_parquet(self.metrics.file("selections.parquet"), glob=False)
        return Selection(
            members={
                name: facts_of(own.protocol, own.facts, self.sheet_rows, read_inputs(own.inputs), own.checkpoints)
                for name, own in self.members.items()
            },
            chosen=rows.filter("chosen").group_by("fold", maintain_order=True).agg("member")["member"].to_list(),
            deployed=next(iter(rows.filter("deployed")["member"]), None),
        )

    def _pca_views(self, facts: Facts, usable: pl.DataFrame) -> dict[str, list[Row]]:
        from wsi_assets.models.checkpoints import load_model
        from wsi_assets.stages.reporting.pca_views import pca_views

        if self.members or not (facts.recipe.classes and facts.sees_images):
            return {}
        model = load_model(self.checkpoints[0].path, self.plugin)
        with reading_bags():
            return pca_views(self.examples, model, usable.filter(fold=0).remove(part="train"))

    def _drawn(self, members: Mapping[tuple[str, str], str | None], draft: Draft) -> Iterator[Row]:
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
            (folder := draft.folder / f"heatmap_{number}").mkdir()
            try:
                heatmap.draw(folder, cores=draft.cores)
            except UnusableSlideError:  # Damage to a coarse level must not cost the whole report.
                shutil.rmtree(folder)
                undrawn.append(slide_id)
                continue
            yield {
                "cohort": cohort,
                "slide_id": slide_id,
                "path": f"{folder.name}/{heatmap.main_file}",
                "member": member,
            }
        if undrawn:
            draft.warnings[Doubt.NO_HEATMAP] = (
                f"The report lacks the heatmaps of {some_of(undrawn)}, whose files could not be read or placed."
            )


def _heatmaps_of(experiment: ExperimentScope) -> Heatmaps:
    return {
        (slide.cohort, slide.row.slide_id): heatmap
        for slide in experiment.slides
        if slide.label is not None and slide.located and slide.located.slide
        if (heatmap := heatmap_of(experiment, slide, BRIEF_HEATMAP))
    }


def _reported(member: ExperimentScope) -> ReportedMember:
    report, inputs = member.output(ReportStage.of).inputs, member.output(ExperimentInputsStage.of)
    return ReportedMember(
        inputs, report.checkpoints, report.facts, report.protocol, report.heatmaps, report.operating_points
    )


def _member_to_draw(slide: tuple[str, str], selection: Selection, usable: pl.DataFrame) -> str:
    """Return a member that predicted the slide in the first fold that held it out."""
    held_out = usable.filter(pl.col("part").is_in(["test", "external"]), cohort=slide[0], slide_id=slide[1])
    return selection.chosen[int(min(held_out["fold"]))][0]
