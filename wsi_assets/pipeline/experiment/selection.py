"""Give a sweep one result: that of each fold's best member on validation, or that of their mean."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Self

import numpy as np
import polars as pl

from wsi_assets.doubts import Doubt
from wsi_assets.engine.artifacts import Draft, share
from wsi_assets.engine.database import write_tables
from wsi_assets.engine.keys import Called
from wsi_assets.engine.stage import Output, Stage
from wsi_assets.errors import Status, counted
from wsi_assets.objectives import objective_of
from wsi_assets.objectives.objective import Objective
from wsi_assets.pipeline.experiment.experiment_inputs import ExperimentInputsStage
from wsi_assets.pipeline.experiment.fold_checkpoint import CrossFitStage, cross_fits_of
from wsi_assets.pipeline.experiment.metrics import (
    COUNTED_INPUTS,
    OF_THE_DEPLOYED_MODEL,
    PREDICTION_TABLES,
    MetricsStage,
    MetricsSummary,
)
from wsi_assets.pipeline.experiment.scope import ExperimentScope, Folds
from wsi_assets.pipeline.shared.stored_predictions import tested_over_folds
from wsi_assets.recipes import ModelRecipe, OperatingPoint

if TYPE_CHECKING:
    from wsi_assets.study.schema import StudySettings


@dataclass(frozen=True)
class SweepMember:
    metrics: Output[MetricsStage]
    cross_fits: tuple[Output[CrossFitStage], ...]


@dataclass(frozen=True, kw_only=True)
class SelectionSummary(MetricsSummary):
    deployed: str | None
    """The member that is best on validation over all folds. None for an ensemble."""


@dataclass(frozen=True, kw_only=True)
class SelectionStage(Stage[SelectionSummary]):
    """The predictions and metrics of a sweep's best or its ensemble. No test patient has a say in the choice."""

    name, per, group, main_file = "selection", ExperimentScope, "experiments", ExperimentInputsStage.main_file
    tables = ("selections", *PREDICTION_TABLES, *OF_THE_DEPLOYED_MODEL)

    select: str
    members: Mapping[str, SweepMember]
    folds: Annotated[Folds, Called("labels or splits")]
    recipe: Annotated[ModelRecipe, Called("model settings")]
    """The first member's. All have its task and unit."""
    covariates: tuple[str, ...]
    coverage: float
    operating_point: OperatingPoint | None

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
        )

    @classmethod
    def is_used(cls, study: "StudySettings") -> bool:
        return any(experiment.select for experiment in study.experiments.values())

    def make(self, draft: Draft) -> SelectionSummary:
        objective = objective_of(self.recipe)
        chosen, deployed = self._choose(draft, objective)
        self._write_inputs(draft, chosen)
        self._write_predictions(draft, objective, chosen)
        for file in (
            self.members[deployed].metrics.file(f"{name}.parquet") for name in OF_THE_DEPLOYED_MODEL if deployed
        ):
            if file.exists():
                share(file, draft.folder / file.name)
        mean, sd = tested_over_folds(draft.folder, objective, self.recipe.unit)
        return SelectionSummary(
            metric=objective.metric, test_mean=mean, test_sd=sd, folds=len(self.folds), deployed=deployed
        )

    def _choose(self, draft: Draft, objective: Objective) -> tuple[list[list[str]], str | None]:
        """Return the members that each fold uses, and the one to deploy."""
        from wsi_assets.pipeline.shared.stored_predictions import best_of, validate

        names = sorted(self.members)
        if self.select == "ensemble":
            rows = [{"fold": fold, "member": name} for fold in range(len(self.folds)) for name in names]
            write_tables(draft.folder, {"selections": [row | {"chosen": True, "deployed": False} for row in rows]})
            return [names] * len(self.folds), None
        folders = {name: self.members[name].metrics.artifact.folder for name in names}
        folds = validate(folders, objective, self.recipe.unit, len(self.folds))
        best, deployed = [best_of([fold]) for fold in folds], best_of(folds)
        selections = [
            {"fold": fold, "member": name, "validation": own.value, "validation_loss": own.loss}
            | {"chosen": name == best[fold], "deployed": name == deployed}
            for fold, members in enumerate(folds)
            for name, own in members.items()
        ]
        write_tables(draft.folder, {"selections": selections})
        if by_loss := sum(all(own.value is None for own in fold.values()) for fold in folds):
            draft.warnings[Doubt.CHOSEN_BY_LOSS] = (
                f"In {by_loss} of {counted(len(folds), 'fold')} the validation patients are too few "
                f"for {objective.metric}, "
                "so the lowest loss chose, which is close to chance. Raise splits.val."
            )
        return [[name] for name in best], deployed

    def _write_inputs(self, draft: Draft, chosen: Sequence[Sequence[str]]) -> None:
        """Merge the members' inputs. A slide is unusable in a fold if it is so for any member that the fold uses."""
        inputs = {name: counted_inputs(own.metrics) for name, own in self.members.items()}
        rows = pl.concat(inputs[name].filter(fold=fold) for fold, names in enumerate(chosen) for name in names)
        worst_first = rows.sort(pl.col("status") == Status.OK.value, maintain_order=True)
        merged = worst_first.unique(["fold", "cohort", "slide_id"], keep="first", maintain_order=True)
        merged.sort("fold", maintain_order=True).write_parquet(draft.folder / self.main_file)

    def _write_predictions(self, draft: Draft, objective: Objective, chosen: Sequence[Sequence[str]]) -> None:
        from wsi_assets.pipeline.shared.predicting import CrossFitted, FoldPredictions, stored_folds
        from wsi_assets.pipeline.shared.result_tables import ResultTables
        from wsi_assets.pipeline.shared.stored_predictions import averaged

        stored = {
            name: stored_folds(self.members[name].metrics.artifact.folder, self.folds, objective, self.recipe.unit)
            for name in {name for names in chosen for name in names}
        }
        predicted, cross_fitted = [], []
        for fold, names in enumerate(chosen):
            used = [stored[name][fold] for name in names]
            mean = FoldPredictions(averaged([own.slides for own in used]), averaged([own.patients for own in used]))
            training = np.array([own for one, own in mean.bags.items() if one.part == "train"])
            factor = objective.scale_of_mean(training) if len(names) > 1 else 1.0
            predicted.append(mean.times(factor))
            if not objective.classes:
                paths = (self.members[name].cross_fits[fold].path for name in names)
                each = [
                    CrossFitted.read(one, self.folds[fold]).predictions(objective, self.covariates) for one in paths
                ]
                cross_fitted.append({one: own * factor for one, own in averaged(each).items()})
        tables = ResultTables(draft, objective, self.folds, predicted)
        if objective.classes:
            tables.write_classes(tables.write_thresholds(self.operating_point))
        else:
            tables.write_outcomes(cross_fitted, unit=self.recipe.unit, coverage=self.coverage)


Results = Output[MetricsStage] | Output[SelectionStage]


def counted_inputs(results: Results) -> pl.DataFrame:
    """Return the experiment's inputs as its results count them: a slide that got no prediction is unusable."""
    if results.stage is SelectionStage:
        return pl.read_parquet(results.path, glob=False)
    return pl.read_ipc(results.file(COUNTED_INPUTS).read_bytes())


def results_of(experiment: ExperimentScope) -> Results:
    """Return what holds the experiment's predictions."""
    return experiment.output(SelectionStage.of) if experiment.members else experiment.output(MetricsStage.of)
