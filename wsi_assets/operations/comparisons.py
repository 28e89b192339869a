"""The rows of `model_comparisons`: each experiment against the others, on the patients that both tested."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cache
from itertools import permutations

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
_Place = tuple[str, str]
"""A cohort or a sheet, and a part."""


def comparison_rows(plan: Plan, made: Iterable[Task]) -> list[Row]:
    """Return the rows, which belong to no one experiment and so are no artefact. They are cached for each target."""
    by_target = defaultdict(list)
    for task in (task for task in made if isinstance(task.stage, MetricsStage | SelectionStage)):
        design = plan.design(task.subject)
        by_target[design.target.columns, design.objective.quantity, *sorted(design.objective.classes)].append(task)
    before, now = read_cache(plan.store / _CACHE), {}
    for tasks in (tasks for tasks in by_target.values() if len(tasks) > 1):
        made_of = [(task.subject, task.artifact.key, task.output.metadata().output) for task in tasks]
        patients = [(_sheet(plan, task), plan.experiment(task.subject).groups) for task in tasks]
        key = digest(_CACHE_VERSION, made_of, patients)
        now[key] = before[key] if key in before else _adjusted(list(_compared(plan, tasks)))
    if now != before:
        write_cache(plan.store / _CACHE, now)
    return [row for rows in now.values() for row in rows]


def _compared(plan: Plan, tasks: Sequence[Task]) -> Iterator[Row]:
    objectives = {task: plan.design(task.subject).objective for task in tasks}
    held_out = {task: _held_out(plan, task, objectives[task]) for task in tasks}
    tested = {task: {place: frozenset(rows["case_id"]) for place, rows in held_out[task].items()} for task in tasks}
    groups = {task.subject: plan.experiment(task.subject).groups for task in tasks}
    leading = set(tasks[:_BASELINES_FOR_ALL])

    @cache
    def sample(task: Task, place: _Place, patients: frozenset[str], judge: Objective, sites: str) -> Sample:
        """Return its predictions as the metric of `judge` takes them, with the groups that `sites` held out."""
        own = sample_of(held_out[task][place].filter(pl.col("case_id").is_in(patients)), objectives[task])
        pooled, *folds = (_in_order(rows, objectives[task].classes, judge.classes) for rows in (own.rows, *own.folds))
        return Sample(pooled, folds, groups[sites] if place[1] == "test" else {})

    for one, other in permutations(tasks, 2):
        if leading.isdisjoint((one, other)) and other.subject not in baselines_of(plan.study.experiments, one.subject):
            continue
        sites = max(sorted((one.subject, other.subject)), key=lambda name: len(groups[name]))
        sites = next(name for name in groups if groups[name] == groups[sites])  # Equal samples are then made once.
        for place in sorted(tested[one].keys() & tested[other].keys()):
            if not (patients := tested[one][place] & tested[other][place]):
                continue
            own, theirs = (sample(side, place, patients, objectives[one], sites) for side in (one, other))
            if np.array_equal(own.rows.targets, theirs.rows.targets):  # Other labels make it another question.
                found, p_value, method = _difference(own, theirs, objectives[one])
                yield {
                    "experiment": one.subject,
                    "baseline": other.subject,
                    "cohort": one.cohort if place[1] == "test" else place[0],
                    "part": place[1],
                    "metric": objectives[one].metric,
                    "difference": found.value,
                    "low": found.low,
                    "high": found.high,
                    "note": found.note,
                    "p_value": p_value,
                    "method": method,
                    "patients": len(patients),
                    "place": place,
                    "seen_patients": any(side.columns["seen_patients"] for side in (one, other)),
                }


def _difference(own: Sample, theirs: Sample, judge: Objective) -> tuple[Estimate, float | None, str | None]:
    """Return it with its p-value, and the method that gave them."""
    rows = own.rows
    if note := judge.cannot_judge(rows.targets):
        return Estimate(note=note), None, None
    is_one_set = not (own.folds or theirs.folds or len(own.without_each_group))
    if is_one_set and judge.metric == "auc" and len(judge.classes) == len(set(rows.targets)) == 2:
        scores = rows.predicted[:, 1], theirs.rows.predicted[:, 1]
        return *paired_delong(rows.targets == 1, *scores, np.array(rows.patients)), "delong"
    return *difference(own, theirs, judge.metrics[judge.metric]), "bootstrap"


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


def _sheet(plan: Plan, task: Task) -> str:
    """A test set is named by its sheet, since two cohorts may hold the same patients with other features."""
    return str(plan.study.cohorts[task.cohort].labels or task.cohort)


def _held_out(plan: Plan, task: Task, objective: Objective) -> dict[_Place, pl.DataFrame]:
    rows = read_predictions(task.artifact.folder, objective).filter(IS_LABELLED, IS_TESTED, level="patient")
    by_place = rows.group_by("cohort", "part")
    return {(_sheet(plan, task) if part == "test" else cohort, part): own for (cohort, part), own in by_place}


def _in_order(rows: Labelled, own: Sequence[str], wanted: Sequence[str]) -> Labelled:
    """Put the classes into the `wanted` order, since two experiments may list the same classes differently."""
    if own == wanted:
        return rows
    places = np.array([wanted.index(name) for name in own], float)
    return Labelled(
        rows.patients, places[rows.targets.astype(int)], rows.predicted[:, places.argsort()], places[rows.called]
    )
