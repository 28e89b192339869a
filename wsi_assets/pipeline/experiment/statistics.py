"""Give every metric its interval, fold by fold and over all held-out patients together."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Annotated, Self

import polars as pl

from wsi_assets.drafts import Json
from wsi_assets.engine.artifacts import Draft
from wsi_assets.engine.database import Row, write_tables
from wsi_assets.engine.stage import Called, Stage
from wsi_assets.grouping import grouped
from wsi_assets.objectives import objective_of
from wsi_assets.pipeline.experiment.metrics import headline_rows
from wsi_assets.pipeline.experiment.scope import ExperimentScope, Subgroups
from wsi_assets.pipeline.experiment.selection import Results, counted_inputs, results_of
from wsi_assets.pipeline.shared.effect_rows import Effects
from wsi_assets.pipeline.shared.metric_rows import Evaluation, survival_rows
from wsi_assets.pipeline.shared.predictions import PREDICTIONS, pooled_over_folds, read_predictions
from wsi_assets.recipes import ModelRecipe


class StatisticsStage(Stage[Json]):
    """Predictions and metrics over all folds, for the held-out patients and their subgroups, with 95% intervals."""

    name, per, group, main_file = "statistics", ExperimentScope, "experiments", "all_metrics.parquet"
    is_wanted = True
    version = 5
    tables = ("all_metrics", "all_predictions", "survival_curves", "horizon_curves", "effect_ratios")

    metrics: Results
    recipe: Annotated[ModelRecipe, Called("model settings")]
    subgroups: tuple[Subgroups, ...] = ()
    sites: Subgroups | None = None
    confounders: tuple[Subgroups, ...] = ()
    chosen_on_validation: bool = False
    groups: Annotated[Mapping[str, str], Called("labels or splits")]
    effects: Annotated[Effects | None, Called("covariates")] = None

    @classmethod
    def of(cls, experiment: ExperimentScope) -> Self:
        settings = experiment.settings
        return cls(
            metrics=results_of(experiment),
            recipe=experiment.recipe,
            subgroups=experiment.subgroups,
            sites=experiment.sites,
            confounders=experiment.confounders,
            chosen_on_validation=settings.select == "best" or settings.operating_point is not None,
            groups=experiment.groups,
            effects=Effects.of(experiment),
        )

    def make(self, draft: Draft) -> Json:
        objective, folder = objective_of(self.recipe), self.metrics.artifact.folder
        predictions, inputs = read_predictions(folder, objective), counted_inputs(self.metrics)
        evaluation = Evaluation(objective, predictions, inputs, self.chosen_on_validation, self.groups)
        by_kind = [pooled_over_folds(predictions, objective).with_columns(kind=pl.lit("pooled"))]
        metrics = evaluation.pooled()
        test = next(iter(headline_rows(metrics, self.recipe)), {"patients": 0})
        metrics += self._within_groups(evaluation)
        if objective.classes:
            shared, of_ensemble = evaluation.of_ensemble()
            by_kind.append(pooled_over_folds(shared, objective).with_columns(kind=pl.lit("ensemble")))
            metrics += of_ensemble
        tables = grouped(survival_rows(predictions, folder, self.groups) if objective.quantity == "risk" else ())
        tables["all_metrics"] += metrics
        if self.effects:
            tables["effect_ratios"] = list(self.effects.rows(predictions, objective, self.subgroups, self.groups))
        pl.concat(by_kind, how="diagonal_relaxed").write_parquet(draft.folder / PREDICTIONS)
        write_tables(draft.folder, tables)
        headline = {f"test_{name}": test.get(name) for name in ("value", "low", "high", "patients")}
        return {"metric": objective.metric, **headline}

    def _within_groups(self, evaluation: Evaluation) -> Iterator[Row]:
        for subgroups, level in product(self.subgroups, ("slide", "patient")):
            yield from evaluation.of_subgroups(subgroups, level)
        if self.sites:
            yield from (row | {"kind": "site"} for row in evaluation.of_subgroups(self.sites, self.recipe.unit))
        for confounder in self.confounders:
            yield from evaluation.of_confounder(confounder, self.recipe.unit)
