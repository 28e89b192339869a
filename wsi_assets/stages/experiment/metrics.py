"""Predict every slide with every fold that holds it, and save the result tables, a plot and what to trust."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np
import polars as pl

from wsi_assets import machine
from wsi_assets.recipes import ModelRecipe
from wsi_assets.stages.common.input_checks import require_sound
from wsi_assets.stages.experiment.experiment_inputs import ExperimentInputsStage, read_inputs, usable_slides
from wsi_assets.stages.experiment.fold_checkpoint import CURVES, FoldCheckpointStage, checkpoints_of
from wsi_assets.stages.experiment.scope import ExperimentScope, Folds
from wsi_assets.stages.inputs import Called, Gate
from wsi_assets.stages.sources import reading_bags
from wsi_assets.stages.stage import Output, Stage
from wsi_assets.store.artifacts import Draft
from wsi_assets.store.tables import write_tables


@dataclass(frozen=True, kw_only=True)
class MetricsSummary:
    folds: int
    test_auc_mean: float | None
    test_auc_sd: float | None


@dataclass(frozen=True, kw_only=True)
class MetricsStage(Stage[MetricsSummary]):
    """Predictions and metrics by slide and by patient, as published in `results.duckdb`."""

    name, per, group, main_file = "metrics", ExperimentScope, "experiments", "fold_metrics.parquet"
    tables = (
        *("fold_metrics", "class_metrics", "predictions", "probabilities", "word_counts"),
        *("patient_metrics", "patient_predictions", "patient_probabilities"),
        *("ensemble_metrics", "ensemble_predictions", "ensemble_probabilities"),
        *("trust_metrics", "external_scores", "external_probabilities"),
    )
    illustrations = ("plot.png",)

    inputs: Annotated[Output[ExperimentInputsStage], Gate()]
    folds: Annotated[Folds, Called("labels or splits")]
    recipe: Annotated[ModelRecipe, Called("model settings")]
    checkpoints: Annotated[tuple[Output[FoldCheckpointStage], ...], Called("fold_checkpoint")]
    coverage: float
    encoder_per_fold: bool

    @classmethod
    def of(cls, experiment: ExperimentScope) -> Self:
        return cls(
            inputs=experiment.output(ExperimentInputsStage.of),
            folds=experiment.folds,
            recipe=experiment.recipe,
            checkpoints=checkpoints_of(experiment),
            coverage=experiment.settings.coverage,
            encoder_per_fold=len(set(experiment.spaces)) > 1,
        )

    @classmethod
    def wanted(cls, scope: ExperimentScope) -> Iterable[Output[Self]]:
        return [scope.output(cls.of)]

    def cores(self) -> int:
        return machine.cores()

    def make(self, draft: Draft) -> MetricsSummary:
        import torch

        from wsi_assets.evaluation.plots import save_overview
        from wsi_assets.models.checkpoints import load_model
        from wsi_assets.stages.common.predicting import add_ensembles, by_cohort_and_part, predict
        from wsi_assets.stages.common.result_tables import ResultTables
        from wsi_assets.stages.common.trust_fitting import fit_trust, judge_trust

        require_sound(inputs := read_inputs(self.inputs))
        torch.set_num_threads(draft.cores)
        tables, models = ResultTables(self.recipe), [load_model(checkpoint.path) for checkpoint in self.checkpoints]
        with reading_bags():
            predicted, slides = predict(
                models,
                self.folds,
                usable_slides(inputs),
                tables,
                encoder_per_fold=self.encoder_per_fold,
                on_progress=draft.report,
            )
        tested = []
        for fold, examples in enumerate(self.folds):
            for (cohort, part), group in by_cohort_and_part(examples).items():
                predictions = tables.add_fold({"fold": fold, "cohort": cohort, "part": part}, group, predicted[fold])
                if part == "test":
                    tested.append(predictions)
        add_ensembles(tables, self.folds, predicted)

        own, external = ([one for one in slides if (one.example.part == "external") == side] for side in (False, True))
        trust = fit_trust(own, self.recipe.classes, coverage=self.coverage)
        trust.save(draft.folder)
        write_tables(draft.folder, {**tables.rows, **judge_trust(trust, external, self.recipe.classes)})

        curves = [pl.read_parquet(fold.file(CURVES), glob=False).to_dict(as_series=False) for fold in self.checkpoints]
        save_overview(tested, curves, draft.folder / "plot.png")
        aucs = [row["auc"] for row in tables.rows["fold_metrics"] if row["part"] == "test" and row["auc"] is not None]
        return MetricsSummary(
            folds=len(self.folds),
            test_auc_mean=float(np.mean(aucs)) if aucs else None,
            test_auc_sd=float(np.std(aucs, ddof=1)) if len(aucs) > 1 else None,
        )
