"""Judge an experiment's encoder by nearest neighbours, fold by fold."""

from collections.abc import Iterable
from statistics import fmean
from typing import Annotated, Self

from wsi_assets.drafts import Json
from wsi_assets.engine.artifacts import Draft
from wsi_assets.engine.database import write_tables
from wsi_assets.engine.sources import reading_bags
from wsi_assets.engine.stage import Called, Gate, Output, Stage
from wsi_assets.errors import Status
from wsi_assets.grouping import grouped
from wsi_assets.objectives.classification import Detection, Subtyping
from wsi_assets.pipeline.experiment.experiment_inputs import ExperimentInputsStage, sound_inputs
from wsi_assets.pipeline.experiment.scope import ExperimentScope, Folds


class KnnMetricsStage(Stage[Json]):
    """The encoder judged by nearest neighbours, at patch, slide and patient level."""

    name, per, group, main_file = "knn_metrics", ExperimentScope, "experiments", "knn_metrics.parquet"
    takes_every_core = takes_gpu = True
    tables = ("knn_metrics", "knn_confusion")

    inputs: Annotated[Output[ExperimentInputsStage], Gate()]
    folds: Annotated[Folds, Called("labels or splits")]
    classes: tuple[str, ...]
    subtyping: Annotated[bool, Called("task")]

    @classmethod
    def of(cls, experiment: ExperimentScope) -> Self:
        inputs, recipe = experiment.output(ExperimentInputsStage.of), experiment.recipe
        return cls(inputs=inputs, folds=experiment.folds, classes=recipe.classes, subtyping=recipe.subtyping)

    @classmethod
    def wanted(cls, scope: ExperimentScope) -> Iterable[Output[Self]]:
        is_trained = any(space and isinstance(space.weights, Output) for space in scope.spaces)
        is_trained &= scope.settings.has_classes and scope.recipe.sees_image
        return [scope.output(cls.of)] if (is_trained if scope.settings.knn is None else scope.settings.knn) else []

    def make(self, draft: Draft) -> Json:
        import torch

        from wsi_assets.pipeline.shared.feature_views import knn_rows

        inputs = sound_inputs(self.inputs)
        torch.set_num_threads(draft.cores)
        objective = (Subtyping if self.subtyping else Detection)(self.classes)
        metrics, confusion = [], []
        for fold, examples in enumerate(self.folds):
            usable = inputs.filter(fold=fold, status=Status.OK.value)["cohort", "slide_id", "patches"]
            sizes = {(cohort, slide_id): size for cohort, slide_id, size in usable.rows()}
            with reading_bags():
                for row, counts in knn_rows(examples, sizes, objective, draft.device):
                    metrics.append({"fold": fold, **row})
                    confusion += [{"fold": fold, **count} for count in counts]
            draft.report((fold + 1) / len(self.folds))
        write_tables(draft.folder, {"knn_metrics": metrics, "knn_confusion": confusion})
        by_level = grouped((row["level"], row["accuracy"]) for row in metrics if row["part"] == "test")
        return {f"test_{level}_accuracy": fmean(accuracies) for level, accuracies in by_level.items()}
