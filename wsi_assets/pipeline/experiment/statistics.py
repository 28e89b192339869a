"""Give every metric its interval, fold by fold and over all held-out patients together."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np
import polars as pl

from wsi_assets.drafts import Json
from wsi_assets.engine.artifacts import Draft
from wsi_assets.engine.database import Row, write_tables
from wsi_assets.engine.keys import Called
from wsi_assets.engine.stage import Stage
from wsi_assets.evaluation.judging import Estimate
from wsi_assets.objectives import objective_of
from wsi_assets.pipeline.experiment.metrics import headline_rows
from wsi_assets.pipeline.experiment.scope import ExperimentScope, Subgroups
from wsi_assets.pipeline.experiment.selection import Results, counted_inputs, results_of
from wsi_assets.pipeline.shared.metric_rows import Evaluation, estimate_rows
from wsi_assets.pipeline.shared.predictions import (
    IS_LABELLED,
    PREDICTIONS,
    pooled_over_folds,
    read_predictions,
    sample_of,
)
from wsi_assets.recipes import ModelRecipe


@dataclass(frozen=True, kw_only=True)
class StatisticsStage(Stage[Json]):
    """Predictions and metrics over all folds, for the held-out patients and their subgroups, with 95% intervals."""

    name, per, group, main_file = "statistics", ExperimentScope, "experiments", "all_metrics.parquet"
    is_wanted = True
    version = 3
    tables = ("all_metrics", "all_predictions", "survival_curves")

    metrics: Results
    recipe: Annotated[ModelRecipe, Called("model settings")]
    subgroups: tuple[Subgroups, ...] = ()
    chosen_on_validation: bool = False
    groups: Annotated[Mapping[str, str], Called("labels or splits")]

    @classmethod
    def of(cls, experiment: ExperimentScope) -> Self:
        settings = experiment.settings
        return cls(
            metrics=results_of(experiment),
            recipe=experiment.recipe,
            subgroups=experiment.subgroups,
            chosen_on_validation=settings.select == "best" or settings.operating_point is not None,
            groups=experiment.groups,
        )

    def make(self, draft: Draft) -> Json:
        objective = objective_of(self.recipe)
        predictions = read_predictions(self.metrics.artifact.folder, objective)
        inputs = counted_inputs(self.metrics)
        evaluation = Evaluation(objective, predictions, inputs, self.chosen_on_validation, self.groups)
        by_kind = [pooled_over_folds(predictions, objective).with_columns(kind=pl.lit("pooled"))]
        metrics = evaluation.pooled()
        test = next(iter(headline_rows(metrics, self.recipe)), {"patients": 0})
        metrics += [row for subgroups in self.subgroups for row in evaluation.of_subgroups(subgroups)]
        if objective.classes:
            shared, of_ensemble = evaluation.of_ensemble()
            by_kind.append(pooled_over_folds(shared, objective).with_columns(kind=pl.lit("ensemble")))
            metrics += of_ensemble
        if not self.metrics.file(PREDICTIONS).exists():  # An earlier release made it, and fed neither table.
            by_kind.append(predictions.with_columns(kind=pl.lit("fold"), folds=1))
            metrics += evaluation.by_fold()
        curves, log_ranks = self._by_risk_group(predictions) if objective.quantity == "risk" else ([], [])
        pl.concat(by_kind, how="diagonal_relaxed").write_parquet(draft.folder / PREDICTIONS)
        write_tables(draft.folder, {"all_metrics": metrics + log_ranks, "survival_curves": curves})
        headline = {f"test_{name}": test.get(name) for name in ("value", "low", "high", "patients")}
        return {"metric": objective.metric, **headline}

    def _by_risk_group(self, predictions: pl.DataFrame) -> tuple[list[Row], list[Row]]:
        """Return the rows of `survival_curves`, and those of `all_metrics` for the log-rank test."""
        from wsi_assets.evaluation.kaplan_meier import log_rank, survival_curve  # SciPy is slow to import.

        objective = objective_of(self.recipe)
        curves: list[Row] = []
        tests: list[Row] = []
        held_out = predictions.filter(IS_LABELLED, level="patient").remove(part="train")
        for (cohort, part), rows in held_out.group_by("cohort", "part", maintain_order=True):
            where, sample = {"cohort": cohort, "part": part}, sample_of(rows, objective, self.groups)
            names = pooled_over_folds(rows, objective)["risk_group"].to_numpy()
            for name in np.unique(names):
                steps = survival_curve(sample.rows.targets[names == name])
                curves += [where | {"risk_group": name} | step for step in steps]
            if test := log_rank(sample, names == "high"):
                found = {"log_rank": Estimate(test[0]), "log_rank_p": Estimate(test[1])}
                tests += [where | {"kind": "pooled", "level": "patient"} | row for row in estimate_rows(sample, found)]
        return curves, tests
