"""Predict every slide with every fold that holds it, and save the result tables, a plot and what to trust."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, stdev
from typing import Annotated, Self

import polars as pl

from wsi_assets.doubts import Doubt
from wsi_assets.engine.artifacts import Draft
from wsi_assets.engine.database import Row, write_tables
from wsi_assets.engine.sources import reading_bags
from wsi_assets.engine.stage import Called, Gate, Output, Stage
from wsi_assets.errors import Status, StudyError, counted, some_of
from wsi_assets.evaluation.survival import survival_curve
from wsi_assets.objectives import objective_of
from wsi_assets.objectives.calibration import FEWEST_FOR_A_THRESHOLD, choose_threshold
from wsi_assets.objectives.objective import Calibration, Objective
from wsi_assets.pipeline.experiment.experiment_inputs import ExperimentInputsStage, sound_inputs
from wsi_assets.pipeline.experiment.fold_checkpoint import (
    CURVES,
    CrossFitStage,
    FoldCheckpointStage,
    checkpoints_of,
    cross_fits_of,
)
from wsi_assets.pipeline.experiment.scope import ExperimentScope, Folds, SlideName, Subgroups
from wsi_assets.pipeline.shared.metric_rows import Evaluation, survival_probabilities
from wsi_assets.pipeline.shared.predictions import (
    IS_LABELLED,
    PREDICTIONS,
    labelled,
    pooled_over_folds,
    probabilities_of,
    read_predictions,
    read_thresholds,
    with_calibrated,
    with_calibration,
    with_calls,
    with_margins,
    with_patients,
)
from wsi_assets.recipes import ModelRecipe, OperatingPoint
from wsi_assets.reports import figures
from wsi_assets.reports.charts import Exhibit

RESULT_TABLES = ("all_metrics", "all_predictions", "operating_points", "survival_probabilities")
OF_THE_DEPLOYED_MODEL = ("trust_metrics", "external_scores", "external_probabilities")
COUNTED_INPUTS = "inputs.arrow"
"""It is no table of the database, as a Parquet file would be."""


@dataclass(frozen=True, kw_only=True)
class MetricsSummary:
    metric: str = "auc"
    test_mean: float | None = None
    test_sd: float | None = None
    folds: int


class MetricsStage(Stage[MetricsSummary]):
    """Predictions and metrics by slide and by patient, as published in `results.duckdb`."""

    name, per, group, main_file = "metrics", ExperimentScope, "experiments", "all_metrics.parquet"
    is_wanted = True
    takes_every_core = True
    version = 4
    tables = (*RESULT_TABLES, *OF_THE_DEPLOYED_MODEL, "word_counts", "covariate_effects")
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
    horizons: tuple[float, ...] = ()
    groups: Annotated[Mapping[str, str], Called("labels or splits")]
    sites: Annotated[Subgroups | None, Called("labels or splits")]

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
            horizons=experiment.settings.horizons,
            groups=experiment.groups,
            sites=experiment.sites,
        )

    def make(self, draft: Draft) -> MetricsSummary:
        import torch
        from threadpoolctl import threadpool_limits

        from wsi_assets.models.aggregator import load_model
        from wsi_assets.pipeline.shared.predicting import CrossFitted, calibrate, judge_trust, predict, with_own_slides
        from wsi_assets.scoring.trust import Trust

        inputs = sound_inputs(self.inputs)
        torch.set_num_threads(draft.cores)
        threadpool_limits(draft.cores, "blas")  # Otherwise its last digits would depend on the worker's last task.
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
                set(inputs.filter(status=Status.OK.value)["fold", "cohort", "slide_id"].rows()),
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
        training = [own.predictions(objective, self.covariates) for own in cross_fitted if objective.quantity]
        by_fold = [calibrate(objective, own.items(), self.coverage, horizons=self.horizons) for own in training]
        summary = write_results(draft, self.recipe, predicted.rows(self.recipe), inputs, self.operating_point, by_fold)
        unseen = [pair for own in training for pair in own.items()]
        calibration = predicted.calibration(self.recipe, unseen, self.coverage, len(self.folds), self.horizons)
        if objective.classes:
            calibration = replace(calibration, thresholds=read_thresholds(draft.folder))

        trust = Trust(calibration, heads=heads, usual_scales=predicted.usual_scales)
        if self.recipe.sees_image:
            trust = with_own_slides(trust, predicted.slides, objective, self.groups, self.sites)
        trust.save(draft.folder)
        effects = [
            {"fold": fold, "term": term, "output": output, "coefficient": weight}
            for fold, head in enumerate(heads)
            for term, output, weight in head.effects(objective, with_image=self.recipe.sees_image, among=heads)
        ]
        write_tables(draft.folder, {"word_counts": predicted.word_counts, "covariate_effects": effects})
        sent = dict(inputs.filter(fold=0, part="external").group_by("cohort", maintain_order=True).len().rows())
        write_tables(draft.folder, judge_trust(trust, predicted.slides, objective.classes, sent))
        self._draw(draft.folder, objective)
        return summary

    def _draw(self, folder: Path, objective: Objective) -> None:
        """Draw the experiment at a glance, for Dagster to show."""
        from wsi_assets.reports.printing import print_figures

        level = "patient" if objective.quantity == "risk" else self.recipe.unit
        tested = read_predictions(folder, objective).filter(IS_LABELLED, part="test", level=level)
        whose = f"the test {level}s of all folds, each counted once"
        charts = _charts(pooled_over_folds(tested, objective), objective, whose) if len(tested) else []
        curves = (pl.read_parquet(one.file(CURVES), glob=False).to_dicts() for one in self.checkpoints)
        charts.append(figures.losses([row | {"fold": fold} for fold, rows in enumerate(curves) for row in rows]))
        if drawn := [chart.figure for chart in charts if chart and chart.figure]:
            print_figures(drawn, folder / "plot.png", footnote=charts[0].caption, dpi=110)


def _charts(pooled: pl.DataFrame, objective: Objective, whose: str) -> list[Exhibit]:
    rows = pooled.to_dicts()
    if classes := objective.classes:
        return [figures.roc(rows, classes, whose, sorted(classes), {}), figures.confusion(rows, classes, "")]
    if objective.quantity == "value":
        return [figures.against_observed(rows, "value", f"Of {whose}.")]
    follow_up = {group: labelled(own, objective).targets for (group,), own in pooled.group_by("risk_group")}
    steps = [{"risk_group": group} | step for group, own in follow_up.items() for step in survival_curve(own)]
    return [figures.kaplan_meier(steps, "Time", f"Of {whose}.")]


def write_results(
    draft: Draft,
    recipe: ModelRecipe,
    bags: pl.DataFrame,
    inputs: pl.DataFrame,
    point: OperatingPoint | None,
    calibrations: Sequence[Calibration],
    *,
    is_choice: bool = False,
) -> MetricsSummary:
    """Write each fold's predictions and metrics, given what it predicts of each bag.

    For a number or a risk, `calibrations` has each fold's, from its own training patients. `is_choice` says that
    validation patients chose the models.
    """
    objective = objective_of(recipe)
    rows = with_calibration(bags, calibrations) if calibrations else bags
    if recipe.unit == "slide":
        rows = with_patients(rows, objective)
    if objective.classes:
        rows = with_calibrated(rows, objective)
    if point:
        rows = with_margins(rows, _write_thresholds(draft, recipe, rows, point))
    rows = with_calls(rows, objective).with_columns(kind=pl.lit("fold"), folds=1)
    rows.write_parquet(draft.folder / PREDICTIONS)
    metrics = Evaluation(objective, rows, inputs, chosen_on_validation=is_choice or point is not None).by_fold()
    write_tables(
        draft.folder, {"all_metrics": metrics, "survival_probabilities": survival_probabilities(rows, calibrations)}
    )
    values = [row["value"] for row in headline_rows(metrics, recipe) if row["value"] is not None]
    return MetricsSummary(
        metric=objective.metric,
        test_mean=fmean(values) if values else None,
        test_sd=stdev(values) if len(values) > 1 else None,
        folds=rows["fold"].n_unique(),
    )


def headline_rows(metrics: Iterable[Row], recipe: ModelRecipe) -> list[Row]:
    wanted = {"part": "test", "level": recipe.unit, "metric": objective_of(recipe).metric, "class": None}
    return [row for row in metrics if wanted.items() <= row.items()]


def _write_thresholds(draft: Draft, recipe: ModelRecipe, rows: pl.DataFrame, point: OperatingPoint) -> list[float]:
    """Choose each fold's operating point on its validation bags, write them, and return them in log odds."""
    from scipy.special import expit

    positive = recipe.classes[1]
    chosen: list[Row] = []
    for fold in range(rows["fold"].n_unique()):
        bags = rows.filter(fold=fold, part="val", level=recipe.unit)
        is_positive = bags["label"] == positive
        counts = {
            "positives": bags.filter(is_positive)["case_id"].n_unique(),
            "negatives": bags.filter(~is_positive)["case_id"].n_unique(),
        }
        if not counts[point.set_by]:
            raise StudyError(
                f"Fold {fold} has no usable validation {point.set_by} to set its threshold. Raise splits.val."
            )
        log_odds = choose_threshold(point, probabilities_of(bags, 2), is_positive.to_numpy())
        aimed = {"fold": fold, "positive": positive, "aim": point.aim, "target": point.target}
        chosen.append(aimed | {"threshold": float(expit(log_odds)), "log_odds": log_odds} | counts)
    write_tables(draft.folder, {"operating_points": chosen})
    if (fewest := min(row[point.set_by] for row in chosen)) < FEWEST_FOR_A_THRESHOLD:
        cases = counted(fewest, f"validation {point.set_by.removesuffix('s')}")
        draft.warnings[Doubt.FEW_FOR_OPERATING_POINT] = (
            f"A fold has only {cases} to set its threshold by, and {FEWEST_FOR_A_THRESHOLD} are advised. "
            f"Its {point.aim} may fall well short of {point.target:.0%}: see the test result in pooled_metrics, "
            "and raise splits.val."
        )
    return [row["log_odds"] for row in chosen]


def _without(inputs: pl.DataFrame, unpredicted: Mapping[SlideName, str], draft: Draft) -> pl.DataFrame:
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
