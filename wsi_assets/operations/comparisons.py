"""Compare models in pairs: each experiment with the others, and each inbox's with the training in its shadow."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import permutations

import numpy as np
import polars as pl

from wsi_assets.cohorts.delimited import column_key
from wsi_assets.cohorts.sheet import Sheet, SheetRow
from wsi_assets.cohorts.targets import Label
from wsi_assets.digests import digest
from wsi_assets.drafts import read_cache, write_cache
from wsi_assets.engine.database import Row
from wsi_assets.engine.task import Task
from wsi_assets.errors import Status, StudyError
from wsi_assets.evaluation import weighted
from wsi_assets.evaluation.judging import Estimate, Labelled, Sample, difference, holm, paired_delong
from wsi_assets.objectives import OBJECTIVES
from wsi_assets.objectives.objective import Objective, Question
from wsi_assets.pipeline.experiment.metrics import MetricsStage
from wsi_assets.pipeline.experiment.selection import SelectionStage
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.pipeline.shared.predictions import IS_LABELLED, IS_TESTED, read_predictions, sample_of
from wsi_assets.scoring.model_folder import ModelFolder
from wsi_assets.serving.inbox import Inbox
from wsi_assets.serving.inbox_labels import InboxLabels
from wsi_assets.serving.live_study import LiveStudy
from wsi_assets.serving.score_log import Score, unchained
from wsi_assets.serving.scorer import row_of
from wsi_assets.study.sweeps import baselines_of

_CACHE, _CACHE_VERSION = "comparisons.json", 4
_BASELINES_FOR_ALL = 20
"""Of a target's experiments, the first so many are compared with every other. All pairs of 500 would take minutes."""
_Place = tuple[str, str]
"""A cohort or a sheet, and a part."""
Pair = tuple[Score, Score]
"""One file's score by the deployed model, and by the challenger."""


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


def challenger_rows(study: LiveStudy, experiment: str | None = None) -> Iterator[Row]:
    """Yield the rows of `challengers`: all, or those of one experiment."""
    for inbox in study.inboxes_with_chains:
        is_asked_for = inbox.versions and experiment in {None, inbox.versions.name}
        if is_asked_for and inbox.can_score and inbox.versions and inbox.model and inbox.challenger:
            yield {
                "inbox": unchained(inbox.name),
                "experiment": inbox.versions.name,
                "model_version": inbox.model.version,
                "challenger_version": inbox.challenger.version,
                **_against_live(inbox, inbox.model, inbox.challenger),
            }


def _against_live(inbox: Inbox, live: ModelFolder, challenger: ModelFolder) -> Row:
    scored = _pairs(inbox, live, challenger)
    pairs = [pair for pair in scored if pair[1].prediction.status == Status.OK]
    row: Row = {"scans": len(pairs), "unusable": len(scored) - len(pairs), "labelled": 0}
    if not pairs:
        return row | {"note": "No scan has been scored by both yet."}
    objective, theirs = (OBJECTIVES[model.task](tuple(model.classes)) for model in (live, challenger))
    if (objective.quantity, set(objective.classes)) != (theirs.quantity, set(theirs.classes)):
        return row | {"note": "They predict different things."}
    row |= {"agreement": _agreement(pairs, objective), "metric": objective.metric}
    known = InboxLabels(inbox)
    try:
        labels = _labels(inbox, known, live, [own.scan_id for own, _ in pairs])
    except StudyError as fault:
        return row | {"note": str(fault)}
    patients = {scan_id: known.of(scan_id).case_id for scan_id in labels}
    labelled = [pair for pair in pairs if pair[0].scan_id in labels]
    # A challenger has often been trained on the very scans whose labels have come.
    fair = [
        pair
        for pair in labelled
        if not any(
            score.seen_in_training or model.training_data.includes(patients[score.scan_id])
            for score, model in zip(pair, (live, challenger), strict=True)
        )
    ]
    value, low, high, note = _gain(fair, objective, labels, patients)
    counts = {"labelled": len(fair), "seen_in_training": len(labelled) - len(fair)}
    return row | counts | {"difference": value, "low": low, "high": high, "note": note}


def _pairs(inbox: Inbox, live: ModelFolder, challenger: ModelFolder) -> list[Pair]:
    """Copies of one file count once."""
    pairs = {}
    for scan_id, shadow in inbox.log.shadows(inbox.id).items():
        own = inbox.present_score(scan_id)
        if own and own.prediction.status == Status.OK:
            is_of_same_input = (own.fingerprint, own.settings) == (shadow.fingerprint, shadow.settings)
            if is_of_same_input and (own.model, shadow.model) == (live.identity, challenger.identity):
                pairs[own.fingerprint] = own, shadow
    return list(pairs.values())


def _agreement(pairs: Sequence[Pair], objective: Objective) -> float | None:
    """Return the share with the same class or risk group. Of numbers, return the correlation."""
    if objective.quantity != "value":
        calls = [{score.prediction.predicted or score.prediction.risk_group for score in pair} for pair in pairs]
        return sum(len(own) == 1 for own in calls) / len(calls)
    numbers = np.array([[score.prediction.number for score in pair] for pair in pairs])
    (correlation,) = weighted.pearson_r(numbers[:, 0], numbers[:, 1:], np.ones((1, len(pairs))))
    return float(correlation) if np.isfinite(correlation) else None


def _labels(inbox: Inbox, known: InboxLabels, model: ModelFolder, scan_ids: Sequence[str]) -> dict[str, Label]:
    """Return those that have come. An outcome is read as a cohort's is, from the columns that its experiment names."""
    texts = {scan_id: text for scan_id in scan_ids if (text := known.of(scan_id).label)}
    if model.classes:
        class_of = {name.casefold(): name for name in model.classes} | model.class_of_value
        return {scan_id: class_of[text.casefold()] for scan_id, text in texts.items() if text.casefold() in class_of}
    settings = inbox.experiment
    assert settings is not None
    columns = list(map(column_key, filter(None, [*settings.time, settings.event])))
    sheet, rows = inbox.sheet_rows((), also=columns), []
    for scan_id in scan_ids:
        first = inbox.first_row(scan_id)
        cells = {**(first.values if first else {}), **row_of(sheet, scan_id), "label": texts.get(scan_id, "")}
        rows.append(SheetRow(scan_id, scan_id, {name: cells[name] for name in ("label", *columns) if cells.get(name)}))
    if not (rows := [row for row in rows if row.values]):
        return {}
    question = Question("label", positive=settings.positive, time=settings.time, event=settings.event)
    target = OBJECTIVES[model.task].read_target(question, Sheet(("label", *columns), tuple(rows)), [rows])
    return {row.slide_id: label for row in rows if (label := target.label(row)) is not None}


def _gain(
    pairs: Sequence[Pair], objective: Objective, labels: Mapping[str, Label], patients: Mapping[str, str | None]
) -> Estimate:
    """Return the challenger's headline metric minus the deployed model's."""
    if not pairs:
        return Estimate(note="No scan that is new to both has a label.")
    scan_ids = [own.scan_id for own, _ in pairs]
    targets = objective.targets([labels[scan_id] for scan_id in scan_ids])
    if note := objective.cannot_judge(targets):
        return Estimate(note=note)

    def sample(scores: Sequence[Score]) -> Sample:
        predicted = [
            [own.probabilities[name] for name in objective.classes] if own.probabilities else [own.number]
            for own in (score.prediction for score in scores)
        ]
        return Sample(Labelled([patients[one] or one for one in scan_ids], targets, np.array(predicted)))

    live, challenger = map(sample, zip(*pairs, strict=True))
    found, _ = difference(challenger, live, objective.metrics[objective.metric])
    return Estimate(note="It is undefined: the labels do not vary.") if found.value is None else found
