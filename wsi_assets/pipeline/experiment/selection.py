"""Give a sweep one result: that of each fold's best member on validation, or that of their mean."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Annotated, Self

import numpy as np
import polars as pl

from wsi_assets.doubts import Doubt
from wsi_assets.engine.artifacts import Draft, share
from wsi_assets.engine.database import Row, write_tables
from wsi_assets.engine.stage import Called, Output, Stage
from wsi_assets.errors import Status, StudyError, counted
from wsi_assets.objectives import objective_of
from wsi_assets.objectives.objective import Calibration, Objective
from wsi_assets.pipeline.experiment.experiment_inputs import ExperimentInputsStage
from wsi_assets.pipeline.experiment.fold_checkpoint import CrossFitStage, cross_fits_of
from wsi_assets.pipeline.experiment.metrics import (
    COUNTED_INPUTS,
    OF_THE_DEPLOYED_MODEL,
    RESULT_TABLES,
    MetricsStage,
    MetricsSummary,
    write_results,
)
from wsi_assets.pipeline.experiment.scope import ExperimentScope, Folds
from wsi_assets.pipeline.shared.metric_rows import estimates
from wsi_assets.pipeline.shared.predictions import BAG, IS_LABELLED, averaged, read_predictions, sample_of
from wsi_assets.recipes import ModelRecipe, OperatingPoint


@dataclass(frozen=True)
class SweepMember:
    metrics: Output[MetricsStage]
    cross_fits: tuple[Output[CrossFitStage], ...]


@dataclass(frozen=True, kw_only=True)
class SelectionSummary(MetricsSummary):
    deployed: str | None
    """The member that is best on validation over all folds. None for an ensemble."""


class SelectionStage(Stage[SelectionSummary]):
    """The predictions and metrics of a sweep's best or its ensemble. No test patient has a say in the choice."""

    name, per, group, main_file = "selection", ExperimentScope, "experiments", ExperimentInputsStage.main_file
    tables = ("selections", *RESULT_TABLES, *OF_THE_DEPLOYED_MODEL)

    select: str
    members: Mapping[str, SweepMember]
    folds: Annotated[Folds, Called("labels or splits")]
    recipe: Annotated[ModelRecipe, Called("model settings")]
    """The first member's. All have its task and unit."""
    covariates: tuple[str, ...]
    coverage: float
    operating_point: OperatingPoint | None
    horizons: tuple[float, ...] = ()

    @classmethod
    def of(cls, experiment: ExperimentScope) -> Self:
        members = {
            one.subject: SweepMember(one.output(MetricsStage.of), cross_fits_of(one)) for one in experiment.members
        }
        return cls(
            select=str(experiment.settings.select),
            members=members,
            folds=experiment.folds,
            recipe=experiment.recipe,
            covariates=experiment.covariates,
            coverage=experiment.settings.coverage,
            operating_point=experiment.settings.operating_point,
            horizons=experiment.settings.horizons,
        )

    def make(self, draft: Draft) -> SelectionSummary:
        objective = objective_of(self.recipe)
        members = {
            name: read_predictions(self.members[name].metrics.artifact.folder, objective)
            for name in sorted(self.members)
        }
        chosen, deployed = self._choose(draft, objective, members)
        inputs = self._inputs(chosen)
        inputs.write_parquet(draft.folder / self.main_file)
        folds, calibrations = [], []
        for fold, names in enumerate(chosen):
            bags, factor = self._mean([members[name].filter(fold=fold) for name in names], objective)
            folds.append(bags)
            if objective.quantity:
                calibrations.append(self._calibration(fold, names, factor, objective))
        summary = write_results(
            draft, self.recipe, pl.concat(folds), inputs, self.operating_point, calibrations, is_choice=bool(deployed)
        )
        for table in OF_THE_DEPLOYED_MODEL if deployed else ():
            if (file := self.members[str(deployed)].metrics.file(f"{table}.parquet")).exists():
                share(file, draft.folder / file.name)
        return SelectionSummary(**asdict(summary), deployed=deployed)

    def _choose(
        self, draft: Draft, objective: Objective, members: Mapping[str, pl.DataFrame]
    ) -> tuple[list[list[str]], str | None]:
        """Write `selections`, and return each fold's members and the best over all folds. An ensemble takes all."""
        folds: list[dict[str, Row]] = [{name: {} for name in members} for _ in self.folds]
        chosen, deployed = [list(fold) for fold in folds], None
        if self.select == "best":
            folds = [self._validate(members, fold, objective) for fold in range(len(self.folds))]
            chosen, deployed = [[_best_of([fold])] for fold in folds], _best_of(folds)
            if by_loss := sum(all(row["validation"] is None for row in fold.values()) for fold in folds):
                draft.warnings[Doubt.CHOSEN_BY_LOSS] = (
                    f"In {by_loss} of {counted(len(folds), 'fold')} the validation patients are too few "
                    f"for {objective.metric}, so the lowest loss chose, which is close to chance. Raise splits.val."
                )
        selections = [
            {"fold": fold, "member": name, **row, "chosen": name in chosen[fold], "deployed": name == deployed}
            for fold, rows in enumerate(folds)
            for name, row in rows.items()
        ]
        write_tables(draft.folder, {"selections": selections})
        return chosen, deployed

    def _validate(self, members: Mapping[str, pl.DataFrame], fold: int, objective: Objective) -> dict[str, Row]:
        """Judge each member on the fold's validation bags that all of them could read. No other row is used."""
        bag = "slide_id" if self.recipe.unit == "slide" else "case_id"
        where = {"fold": fold, "part": "val", "level": self.recipe.unit}
        validated = {name: rows.filter(IS_LABELLED, **where) for name, rows in members.items()}
        if not (shared := set.intersection(*(set(rows[bag]) for rows in validated.values()))):
            raise StudyError(f"Fold {fold} has no usable validation patient to choose by. Raise splits.val.")
        found, headline = {}, {"headline": objective.metrics[objective.metric]}
        for name, rows in validated.items():
            sample = sample_of(rows.filter(pl.col(bag).is_in(shared)), objective)
            value = estimates(sample, objective, headline, with_intervals=False)["headline"].value
            loss = objective.held_out_loss(sample.rows.predicted, sample.rows.targets)
            found[name] = {"validation": value, "validation_loss": loss}
        return found

    def _inputs(self, chosen: Sequence[Sequence[str]]) -> pl.DataFrame:
        """Merge the members' inputs. A slide is unusable in a fold if it is so for any member that the fold uses."""
        inputs = {name: counted_inputs(own.metrics) for name, own in self.members.items()}
        rows = pl.concat(inputs[name].filter(fold=fold) for fold, names in enumerate(chosen) for name in names)
        worst_first = rows.sort(pl.col("status") == Status.OK.value, maintain_order=True)
        merged = worst_first.unique(["fold", "cohort", "slide_id"], keep="first", maintain_order=True)
        return merged.sort("fold", maintain_order=True)

    def _mean(self, members: Sequence[pl.DataFrame], objective: Objective) -> tuple[pl.DataFrame, float]:
        """Average one fold's predictions of the bags that every member could read. Return their new scale too."""
        rows = pl.concat(members, how="diagonal")
        bags = rows.filter(level="slide") if self.recipe.unit == "slide" else rows
        mean = averaged(bags, objective, ("fold", *BAG)).filter(folds=len(members))
        risks = mean.filter(part="train")["value"].to_numpy()
        factor = 1 / float(risks.std()) if objective.quantity == "risk" and len(members) > 1 and np.ptp(risks) else 1.0
        return mean.with_columns(pl.col("value") * factor), factor

    def _calibration(self, fold: int, names: Sequence[str], factor: float, objective: Objective) -> Calibration:
        """A fold's intervals and risk groups come from the same mean of its members' cross-fitted predictions."""
        from wsi_assets.pipeline.shared.predicting import CrossFitted, calibrate

        paths = (self.members[name].cross_fits[fold].path for name in names)
        each = [CrossFitted.read(path, self.folds[fold]).predictions(objective, self.covariates) for path in paths]
        shared = (one for one in each[0] if all(one in member for member in each))
        means = [(one, factor * np.mean([member[one] for member in each], axis=0)) for one in shared]
        return calibrate(objective, means, self.coverage, horizons=self.horizons)


def _best_of(folds: Sequence[Mapping[str, Row]]) -> str:
    """Return the member with the highest mean headline metric. Small sets often tie: then the loss decides."""
    judged_folds = [fold for fold in folds if any(row["validation"] is not None for row in fold.values())]

    def merit(name: str) -> tuple[float, float]:
        values = [-1.0 if fold[name]["validation"] is None else fold[name]["validation"] for fold in judged_folds]
        return round(fmean(values or [0]), 12), -fmean(fold[name]["validation_loss"] for fold in folds)

    return max(folds[0], key=merit)


Results = Output[MetricsStage] | Output[SelectionStage]


def counted_inputs(results: Results) -> pl.DataFrame:
    """Return the experiment's inputs as its results count them: a slide that got no prediction is unusable."""
    if results.stage is SelectionStage:
        return pl.read_parquet(results.path, glob=False)
    return pl.read_ipc(results.file(COUNTED_INPUTS).read_bytes())


def results_of(experiment: ExperimentScope) -> Results:
    """Return what holds the experiment's predictions."""
    return experiment.output(SelectionStage.of) if experiment.members else experiment.output(MetricsStage.of)
