"""What is left of a result among patients who share the value of a column that predicts their label."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from wsi_assets.engine.database import Row
from wsi_assets.evaluation.judging import Estimate, Labelled, Sample, judge
from wsi_assets.evaluation.weighted import Floats
from wsi_assets.objectives.objective import Objective
from wsi_assets.pipeline.experiment.scope import Subgroups
from wsi_assets.pipeline.shared.metric_rows import Evaluation, estimate_rows, in_subgroups
from wsi_assets.pipeline.shared.predictions import IS_LABELLED, sample_of

MOST_VALUES = 12
"""More would make a long list, and would flatter a prediction that is fitted to each."""


def confounder_rows(evaluation: Evaluation, confounder: Subgroups, level: str) -> Iterator[Row]:
    """Yield rows of `all_metrics`: the headline metric of the column alone, within all its values, and within each."""
    objective, name = evaluation.objective, evaluation.objective.metric
    rows = in_subgroups(evaluation.predictions.filter(IS_LABELLED), confounder, level)
    if rows.is_empty():
        return
    whole = sample_of(rows, objective, evaluation.groups)
    each = [sample_of(own, objective) for own in rows.partition_by("subgroup_value")]
    # Risks of different folds are on different scales.
    strata = [one for own in each for one in (own.folds if objective.quantity == "risk" and own.folds else [own.rows])]
    by_value = [own.rows for own in each]
    alone = Labelled(
        [patient for own in by_value for patient in own.patients],
        np.concatenate([own.targets for own in by_value]),
        np.vstack([np.tile(_usual(objective, own.targets), (len(own.targets), 1)) for own in by_value]),
    )
    metric, has_few = objective.metrics[name], len(each) <= MOST_VALUES
    found = {
        "confounder": judge(replace(whole, folds=strata), metric, within_folds=True),
        "confounder_alone": judge(Sample(alone), metric, with_interval=False) if has_few else Estimate(),
    }
    where = {"cohort": rows["cohort"][0], "part": "test", "level": level, "subgroup": confounder.column}
    for kind, estimate in found.items():
        yield from (where | row | {"kind": kind} for row in estimate_rows(whole, {name: estimate}))
    for row in evaluation.of_subgroups(confounder, level) if has_few else ():
        if (row["metric"], row["class"]) == (name, None):
            yield row | {"kind": "confounder"}


def _usual(objective: Objective, targets: Floats) -> Floats:
    """Predict from a value's own patients: their shares of the classes, their mean, or their rate of events."""
    if objective.classes:
        return np.bincount(targets.astype(int), minlength=len(objective.classes)) / len(targets)
    return np.array([targets.mean() if targets.ndim == 1 else targets[:, 1].sum() / (targets[:, 0].sum() or 1)])
