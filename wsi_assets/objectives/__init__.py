"""What an experiment predicts: classes, grades, a number or survival. A new objective is a class, and a row here.

Planning imports them all, so PyTorch and SciPy are imported where they are used.
"""

from wsi_assets.objectives.classification import Detection, Ordinal, Subtyping
from wsi_assets.objectives.objective import Objective, Quantity
from wsi_assets.objectives.regression import Regression
from wsi_assets.objectives.survival import Survival
from wsi_assets.recipes import ModelRecipe

OBJECTIVES: dict[str, type[Objective]] = {
    "subtyping": Subtyping,
    "detection": Detection,
    "ordinal": Ordinal,
    "regression": Regression,
    "survival": Survival,
}


def objective_of(recipe: ModelRecipe) -> Objective:
    return OBJECTIVES[recipe.task](recipe.classes)


def quantity_of(task: str) -> Quantity | None:
    """Columns, charts and forms go by this, and not by a task's name, so that a new task needs none of its own."""
    return OBJECTIVES[task].quantity
