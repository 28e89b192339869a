"""Predict every slide with every fold that holds it, and save the result tables, a plot and what to trust."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Self

import polars as pl

from wsi_assets.doubts import Doubt
from wsi_assets.engine.artifacts import Draft
from wsi_assets.engine.database import write_tables
from wsi_assets.engine.keys import Called, Gate
from wsi_assets.engine.sources import reading_bags
from wsi_assets.engine.stage import Output, Stage
from wsi_assets.errors import Status, some_of
from wsi_assets.objectives import objective_of
from wsi_assets.objectives.objective import Calibration
from wsi_assets.pipeline.experiment.experiment_inputs import (
    ExperimentInputsStage,
    read_inputs,
    require_sound,
    usable_slides,
)
from wsi_assets.pipeline.experiment.fold_checkpoint import (
    CrossFitStage,
    FoldCheckpointStage,
    checkpoints_of,
    cross_fits_of,
)
from wsi_assets.pipeline.experiment.scope import ExperimentScope, Folds
from wsi_assets.pipeline.experiment.training_stage import CURVES
from wsi_assets.pipeline.shared.stored_predictions import tested_over_folds
from wsi_assets.recipes import COVARIATES_ONLY, ModelRecipe, OperatingPoint

if TYPE_CHECKING:
    from wsi_assets.pipeline.shared.predicting import CrossFitted
    from wsi_assets.pipeline.shared.result_tables import ResultTables

PREDICTION_TABLES = (
    *("fold_metrics", "class_metrics", "predictions", "probabilities"),
    *("patient_metrics", "patient_predictions", "patient_probabilities"),
    *("ensemble_metrics", "ensemble_predictions", "ensemble_probabilities"),
    *("outcome_predictions", "operating_points"),
)
OF_THE_DEPLOYED_MODEL = ("trust_metrics", "external_scores", "external_probabilities")
COUNTED_INPUTS = "inputs.arrow"
"""It is no table of the database, as a Parquet file would be."""


@dataclass(frozen=True, kw_only=True)
class MetricsSummary:
    metric: str = "auc"
    test_mean: float | None = None
    test_sd: float | None = None
    folds: int


@dataclass(frozen=True, kw_only=True)
class MetricsStage(Stage[MetricsSummary]):
    """Predictions and metrics by slide and by patient, as published in `results.duckdb`."""

    name, per, group, main_file = "metrics", ExperimentScope, "experiments", "fold_metrics.parquet"
    takes_every_core = True
    version = 3
    tables = (*PREDICTION_TABLES, *OF_THE_DEPLOYED_MODEL, "word_counts", "covariate_effects")
    illustrations = ("plot.png",)

    inputs: Annotated[Output[ExperimentInputsStage], Gate()]
    folds: Annotated[Folds, Called("labels or splits")]
    recipe: Annotated[ModelRecipe, Called("model settings")]
    checkpoints: Annotated[tuple[Output[FoldCheckpointStage], ...], Called("fold_checkpoint")]
    coverage: float
    encoder_per_fold: bool
    covariates: tuple[str, ...] = ()
    cross_fits: Annotated[tuple[Output[CrossFitStage], ...], Called("cross_fit")] = ()
    operating_point: OperatingPoint | None = None

    @classmethod
    def of(cls, experiment: ExperimentScope) -> Self:
        return cls(
            inputs=experiment.output(ExperimentInputsStage.of),
            folds=experiment.folds,
            recipe=experiment.recipe,
            checkpoints=checkpoints_of(experiment),
            coverage=experiment.settings.coverage,
            encoder_per_fold=len(set(experiment.spaces)) > 1,
            covariates=experiment.covariates,
            cross_fits=cross_fits_of(experiment),
            operating_point=experiment.settings.operating_point,
        )

    @classmethod
    def wanted(cls, scope: ExperimentScope) -> Iterable[Output[Self]]:
        return [scope.output(cls.of)]

    def make(self, draft: Draft) -> MetricsSummary:
        import torch

        from wsi_assets.models.aggregator import load_model
        from wsi_assets.pipeline.shared.overview import draw_overview
        from wsi_assets.pipeline.shared.predicting import CrossFitted, fit_trust, judge_trust, predict
        from wsi_assets.pipeline.shared.result_tables import ResultTables
        from wsi_assets.scoring.trust import Trust

        require_sound(inputs := read_inputs(self.inputs))
        torch.set_num_threads(draft.cores)
        objective = objective_of(self.recipe)
        cross_fitted = [
            CrossFitted.read(own.path, fold) for own, fold in zip(self.cross_fits, self.folds, strict=False)
        ]
        heads = [own.head(objective, self.covariates) for own in cross_fitted if self.covariates]
        with reading_bags():
            predicted = predict(
                [load_model(checkpoint.path, self.recipe.plugin) for checkpoint in self.checkpoints],
                heads,
                self.folds,
                usable_slides(inputs),
                encoder_per_fold=self.encoder_per_fold,
                on_progress=draft.report,
            )
        if predicted.without_coords:
            draft.warnings[Doubt.NO_COORDINATES] = (
                "The model trained with coordinates, and predicts these slides without, since their files do not give "
                f"them in µm: {some_of(sorted(predicted.without_coords))}."
            )
        inputs = _without(inputs, predicted.unpredicted, draft)
        inputs.write_ipc(draft.folder / COUNTED_INPUTS)
        tables = ResultTables(draft, objective, self.folds, predicted.folds)
        calibration = self._write_classes(tables) if objective.classes else self._write_outcomes(tables, cross_fitted)

        own, external = (
            [one for one in predicted.slides if (one.example.part == "external") == side] for side in (False, True)
        )
        sees_image = self.recipe.model != COVARIATES_ONLY
        familiar = [one for one in own if not one.example.is_unfit]
        trust = fit_trust(calibration, familiar, heads) if sees_image else Trust(calibration, heads=heads)
        trust = replace(trust, usual_scales=predicted.usual_scales)
        trust.save(draft.folder)
        effects = [
            {"fold": fold, "term": term, "output": output, "coefficient": weight}
            for fold, head in enumerate(heads)
            for term, output, weight in head.effects(objective, with_image=sees_image, among=heads)
        ]
        further = {"word_counts": predicted.word_counts, "covariate_effects": effects}
        sent = dict(inputs.filter(fold=0, part="external").group_by("cohort", maintain_order=True).len().rows())
        write_tables(draft.folder, {**further, **judge_trust(trust, external, objective.classes, sent)})
        draw_overview(draft.folder, objective, self.recipe.unit, [fold.file(CURVES) for fold in self.checkpoints])
        mean, sd = tested_over_folds(draft.folder, objective, self.recipe.unit)
        return MetricsSummary(metric=objective.metric, test_mean=mean, test_sd=sd, folds=len(self.folds))

    def _write_classes(self, tables: "ResultTables") -> Calibration:
        from wsi_assets.pipeline.shared.predicting import calibrate, in_part

        thresholds = tables.write_thresholds(self.operating_point)
        tables.write_classes(thresholds)
        tested, validated = (in_part((own.slides for own in tables.predicted), part) for part in ("test", "val"))
        calibration = calibrate(tables.objective, tested, self.coverage, validated=validated, folds=len(self.folds))
        return replace(calibration, thresholds=thresholds)

    def _write_outcomes(self, tables: "ResultTables", cross_fitted: Sequence["CrossFitted"]) -> Calibration:
        """Write the tables of numbers or risks, and return the ensemble's calibration.

        Its intervals and risk groups come from all patients, each as predicted by a network that never saw them.
        """
        from wsi_assets.pipeline.shared.predicting import calibrate, in_part

        training = [own.predictions(tables.objective, self.covariates) for own in cross_fitted]
        tables.write_outcomes(training, unit=self.recipe.unit, coverage=self.coverage)
        # The tested come last, so that the sheet's label counts and not a reviewer's.
        unseen = in_part(training, "train") + in_part((own.bags for own in tables.predicted), "test")
        return calibrate(tables.objective, unseen, self.coverage)


def _without(inputs: pl.DataFrame, unpredicted: Mapping[tuple[str, str], str], draft: Draft) -> pl.DataFrame:
    """Make these slides unusable, and say so."""
    if not unpredicted:
        return inputs
    named = (
        f"{cohort}/{slide_id} ({why.removesuffix('.')})" for (cohort, slide_id), why in sorted(unpredicted.items())
    )
    draft.warnings[Doubt.NO_PREDICTION] = f"These slides are excluded from its results: {some_of(named)}."
    verdicts = [(*name, Status.UNSUPPORTED.value, why) for name, why in unpredicted.items()]
    return inputs.update(
        pl.DataFrame(verdicts, ["cohort", "slide_id", "status", "reason"], orient="row"), ["cohort", "slide_id"]
    )


def thresholds_for_heatmaps(experiment: ExperimentScope) -> Output[MetricsStage] | None:
    """Return the output that holds the folds' operating points, if a heatmap's class is to follow them.

    With covariates it does not: those thresholds are for the joined prediction, and a heatmap's is by the image alone.
    """
    follows = experiment.settings.operating_point and not experiment.covariates
    return experiment.output(MetricsStage.of) if follows else None
