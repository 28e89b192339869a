"""The rows of `model_comparisons`: each experiment against the others, on the patients that both tested."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cache
from itertools import permutations
from typing import NamedTuple

import numpy as np
import polars as pl

from wsi_assets.digests import digest
from wsi_assets.drafts import read_cache, write_cache
from wsi_assets.engine.database import Row
from wsi_assets.engine.task import Task
from wsi_assets.evaluation.judging import Estimate, Labelled, Sample, difference, holm
from wsi_assets.evaluation.metrics import paired_delong
from wsi_assets.objectives.objective import Objective
from wsi_assets.pipeline.experiment.metrics import MetricsStage
from wsi_assets.pipeline.experiment.selection import SelectionStage
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.pipeline.shared.predictions import IS_LABELLED, IS_TESTED, read_predictions, sample_of
from wsi_assets.study.sweeps import baselines_of

_CACHE, _CACHE_VERSION = "comparisons.json", 4
_BASELINES_FOR_ALL = 20
"""Of a target's experiments, the first so many are compared with every other. All pairs of 500 would take minutes."""


class _Tested(NamedTuple):
    name: str
    objective: Objective
    task: Task


def comparison_rows(plan: Plan, made: Iterable[Task]) -> list[Row]:
    """Return the rows, which belong to no one experiment and so are no artefact. They are cached for each target."""
    groups = defaultdict(list)
    for task in (task for task in made if isinstance(task.stage, MetricsStage | SelectionStage)):
        design = plan.design(task.subject)
        objective = design.objective
        kind = (design.target.columns, objective.quantity, *sorted(objective.classes))
        groups[kind].append(_Tested(task.subject, objective, task))
    before, now = read_cache(plan.store / _CACHE), {}
    for group in (group for group in groups.values() if len(group) > 1):
        contents = [
            (
                one.name,
                str(plan.study.cohorts[one.task.cohort].labels),
                one.task.artifact.key,
                one.task.output.metadata().output,
                plan.experiment(one.name).groups,
            )
            for one in group
        ]
        key = digest(_CACHE_VERSION, contents)
        now[key] = before[key] if key in before else _adjusted(list(_compared(plan, group)))
    if now != before:
        write_cache(plan.store / _CACHE, now)
    return [row for rows in now.values() for row in rows]


def _compared(plan: Plan, group: Sequence[_Tested]) -> Iterator[Row]:
    held_out = {one.name: _held_out(one, plan) for one in group}
    tested = {
        name: {place: frozenset(rows["case_id"]) for place, rows in own.items()} for name, own in held_out.items()
    }
    groups = {one.name: plan.experiment(one.name).groups for one in group}
    leading = {one.name for one in group[:_BASELINES_FOR_ALL]}

    @cache
    def sample(one: _Tested, place: tuple[str, str], patients: frozenset[str], judge: Objective, sites: str) -> Sample:
        """Return its predictions as the metric of `judge` takes them, with the groups that `sites` held out."""
        rows = held_out[one.name][place].filter(pl.col("case_id").is_in(patients))
        own = sample_of(rows, one.objective)
        pooled, *folds = (_in_order(each, one.objective.classes, judge.classes) for each in (own.rows, *own.folds))
        return Sample(pooled, folds, groups[sites] if place[1] == "test" else {})

    def compare(pair: tuple[_Tested, _Tested], place: tuple[str, str], patients: frozenset[str]) -> Row | None:
        judge, sites = pair[0].objective, max(sorted(one.name for one in pair), key=lambda name: len(groups[name]))
        sites = next(name for name in groups if groups[name] == groups[sites])  # Equal samples are then made once.
        own, theirs = (sample(side, place, patients, judge, sites) for side in pair)
        if not np.array_equal(own.rows.targets, theirs.rows.targets):  # Other labels make it another question.
            return None
        if note := judge.cannot_judge(own.rows.targets):
            return _as_difference(Estimate(note=note), None)
        is_one_set = not (own.folds or theirs.folds or len(own.without_each_group))
        if is_one_set and judge.metric == "auc" and len(judge.classes) == len(set(own.rows.targets)) == 2:
            return _by_delong(own.rows, theirs.rows)
        return _as_difference(*difference(own, theirs, judge.metrics[judge.metric])) | {"method": "bootstrap"}

    for one, other in permutations(group, 2):
        is_wanted = not leading.isdisjoint((one.name, other.name))
        if not (is_wanted or other.name in baselines_of(plan.study.experiments, one.name)):
            continue
        for place in sorted(tested[one.name].keys() & tested[other.name].keys()):
            patients = tested[one.name][place] & tested[other.name][place]
            if patients and (found := compare((one, other), place, patients)):
                yield found | {
                    "experiment": one.name,
                    "baseline": other.name,
                    "cohort": one.task.cohort if place[1] == "test" else place[0],
                    "part": place[1],
                    "metric": one.objective.metric,
                    "patients": len(patients),
                    "place": place,
                    "seen_patients": any(side.task.columns["seen_patients"] for side in (one, other)),
                }


def _by_delong(own: Labelled, theirs: Labelled) -> Row:
    found = paired_delong(own.targets == 1, own.predicted[:, 1], theirs.predicted[:, 1], np.array(own.patients))
    return _as_difference(*found) | {"method": "delong"}


def _adjusted(rows: list[Row]) -> list[Row]:
    """Add Holm's p-values. A family is all pairs of one target, cohort and part, each pair counting once."""
    families: dict[Hashable, dict[frozenset[str], list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in (row for row in rows if row["p_value"] is not None):
        families[row["place"], row["metric"]][frozenset([row["experiment"], row["baseline"]])].append(row)
    for pairs in families.values():
        for same, p_holm in zip(pairs.values(), holm([same[0]["p_value"] for same in pairs.values()]), strict=True):
            for row in same:
                row |= {"comparisons": len(pairs), "p_holm": p_holm}
    return [{name: value for name, value in row.items() if name != "place"} for row in rows]


def _as_difference(found: Estimate, p: float | None) -> Row:
    return {"difference": found.value, "low": found.low, "high": found.high, "p_value": p, "note": found.note}


def _held_out(one: _Tested, plan: Plan) -> dict[tuple[str, str], pl.DataFrame]:
    """Return the patients' predictions by cohort and part.

    A test set is named by its sheet, since two cohorts may hold the same patients with other features.
    """
    sheet = str(plan.study.cohorts[one.task.cohort].labels or one.task.cohort)
    rows = read_predictions(one.task.artifact.folder, one.objective).filter(IS_LABELLED, IS_TESTED, level="patient")
    return {(sheet if part == "test" else cohort, part): own for (cohort, part), own in rows.group_by("cohort", "part")}


def _in_order(rows: Labelled, own: Sequence[str], wanted: Sequence[str]) -> Labelled:
    """Put the classes into the `wanted` order, since two experiments may list the same classes differently."""
    if own == wanted:
        return rows
    places = np.array([wanted.index(name) for name in own], float)
    return Labelled(
        rows.patients, places[rows.targets.astype(int)], rows.predicted[:, places.argsort()], places[rows.called]
    )
