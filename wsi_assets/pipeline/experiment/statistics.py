"""Give every metric its interval, fold by fold and over all held-out patients together."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np
import polars as pl

from wsi_assets.engine.artifacts import Draft
from wsi_assets.engine.database import Row, write_tables
from wsi_assets.engine.keys import Called
from wsi_assets.engine.stage import Output, Stage
from wsi_assets.evaluation.judging import Estimate
from wsi_assets.objectives import objective_of
from wsi_assets.objectives.survival import risk_group
from wsi_assets.pipeline.experiment.scope import ExperimentScope, Subgroups
from wsi_assets.pipeline.experiment.selection import Results, counted_inputs, results_of
from wsi_assets.pipeline.shared.stored_predictions import (
    Place,
    fold_rows,
    pooled_over_folds,
    pooled_rows,
    read_predictions,
    sample_of,
    subgroup_rows,
)
from wsi_assets.recipes import ModelRecipe

_CHOSEN_HERE = "These patients made the choice, so it flatters."


@dataclass(frozen=True, kw_only=True)
class StatisticsSummary:
    metric: str
    test_value: float | None = None
    test_low: float | None = None
    test_high: float | None = None
    test_patients: int = 0


@dataclass(frozen=True, kw_only=True)
class StatisticsStage(Stage[StatisticsSummary]):
    """Each metric by fold, and pooled over the held-out patients and their subgroups, with 95% intervals."""

    name, per, group, main_file = "statistics", ExperimentScope, "experiments", "metric_values.parquet"
    version = 2
    tables = ("metric_values", "pooled_metrics", "survival_curves")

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

    @classmethod
    def wanted(cls, scope: ExperimentScope) -> Iterable[Output[Self]]:
        return [scope.output(cls.of)]

    def make(self, draft: Draft) -> StatisticsSummary:
        objective = objective_of(self.recipe)
        predictions = read_predictions(self.metrics.artifact.folder, objective)
        pooled = pooled_over_folds(predictions, self.groups)
        inputs = counted_inputs(self.metrics)
        inputs = inputs.join(pl.DataFrame({"level": predictions["level"].unique().sort()}), how="cross")
        stored = dict(self._stored_estimates()) if objective.classes else {}
        by_fold = list(fold_rows(objective, predictions, inputs, stored))
        overall = list(pooled_rows(objective, pooled, inputs.remove(part="train")))
        for row in (*by_fold, *overall) if self.chosen_on_validation else ():
            row["note"] = row["note"] or (_CHOSEN_HERE if row["part"] == "val" else None)
        by_group = [row for one in self.subgroups for row in subgroup_rows(objective, pooled, inputs, one)]
        curves, log_ranks = _by_risk_group(pooled) if objective.quantity == "risk" else ([], [])
        write_tables(
            draft.folder,
            {"metric_values": by_fold, "pooled_metrics": overall + log_ranks + by_group, "survival_curves": curves},
        )
        headline = {"part": "test", "level": self.recipe.unit, "metric": objective.metric}
        test = next((row for row in overall if headline.items() <= row.items()), {})
        return StatisticsSummary(
            metric=objective.metric,
            **{f"test_{name}": test[name] for name in ("value", "low", "high", "patients") if test},
        )

    def _stored_estimates(self) -> Iterator[tuple[Place, dict[str, Estimate]]]:
        """Yield the estimates that `fold_metrics` and `patient_metrics` hold.

        They are copied, so that the tables agree.
        """
        means = ("auprc",) if len(self.recipe.classes) == 2 else ("auprc", "sensitivity", "specificity")
        for level, table in (("slide", "fold_metrics"), ("patient", "patient_metrics")):
            for row in pl.read_parquet(self.metrics.file(f"{table}.parquet"), glob=False).iter_rows(named=True):
                known = {name: Estimate(row[name], note=row["note"] if row[name] is None else None) for name in means}
                known["auc"] = Estimate(row["auc"], row["auc_low"], row["auc_high"], row["note"])
                yield (row["fold"], row["cohort"], row["part"], level), known


def _by_risk_group(pooled: pl.DataFrame) -> tuple[list[Row], list[Row]]:
    """Return the rows of `survival_curves`, and those of `pooled_metrics` for the log-rank test."""
    from wsi_assets.evaluation.kaplan_meier import log_rank, survival_curve  # SciPy is slow to import.

    curves: list[Row] = []
    tests: list[Row] = []
    for (cohort, part), rows in pooled.filter(level="patient").group_by("cohort", "part", maintain_order=True):
        where, sample = {"cohort": cohort, "part": part}, sample_of(rows)
        names = np.array(list(map(risk_group, rows["risk_percentile"])))
        groups = {name: sample.rows.targets[names == name] for name in sorted(set(names.tolist()))}
        curves += [
            where | {"risk_group": name} | step._asdict()
            for name, own in groups.items()
            for step in survival_curve(own)
        ]
        if found := log_rank(sample, names == "high"):
            where |= {"level": "patient", "patients": len(rows)}
            tests += [
                where | {"metric": name, "value": own}
                for name, own in zip(("log_rank", "log_rank_p"), found, strict=True)
            ]
    return curves, tests
