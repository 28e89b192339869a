"""The assets' checks, which say what `wsi-assets status` says. Each speaks of a whole asset, and none of one partition.

Dagster shows a check's latest result, so one experiment's pass would otherwise hide another's leak.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import dagster as dg

from wsi_assets.defs.resources import StudyResource
from wsi_assets.drafts import read_cache, write_cache
from wsi_assets.engine.freshness import TaskState
from wsi_assets.engine.layout import store_of
from wsi_assets.errors import PatientOverlapError, Status, WsiAssetsError, agreeing, counted, some_of
from wsi_assets.operations.opening import open_live_study
from wsi_assets.operations.slide_rows import SlideRows
from wsi_assets.operations.status import (
    due_tasks,
    folder_notes,
    inbox_notes,
    present_scores,
    task_states,
    undeployed_notes,
)
from wsi_assets.operations.updating import input_faults
from wsi_assets.pipeline.experiment.deployed_model import BestModelStage, DeployedModelStage
from wsi_assets.pipeline.experiment.experiment_inputs import CHECKS, ExperimentInputsStage, no_patient_overlap
from wsi_assets.pipeline.plan.design_doubts import explain
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.pipeline.scan.scan_score import ScanScoreStage
from wsi_assets.pipeline.slide.cohort_manifest import CohortManifestStage
from wsi_assets.serving.live_study import LiveStudy
from wsi_assets.serving.shift_watch import shift_note

Rows = Sequence[Mapping[str, str | int | None]]
_UP_TO_DATE = "up_to_date"
_UP_TO_DATE_RULE = "All that the study asks of this asset is made, from its files and settings as they are now."
_MOST_ROWS = 200


class StaleReason(NamedTuple):
    why: str
    subjects: str
    """Some of them, in words."""
    partitions: list[str]


def check_specs(resource: StudyResource, asset: str) -> Iterator[dg.AssetCheckSpec]:
    key = resource.asset_key(asset)
    yield dg.AssetCheckSpec(_UP_TO_DATE, asset=key, description=_UP_TO_DATE_RULE)
    for blocking in CHECKS if asset == ExperimentInputsStage.name else ():
        yield dg.AssetCheckSpec(blocking.__name__, asset=key, description=blocking.__doc__, blocking=True)
    for check in _WARNING_CHECKS.get(asset, ()):
        yield dg.AssetCheckSpec(check.__name__, asset=key, description=check.__doc__)


def check_results(
    resource: StudyResource, study: LiveStudy, asset: str, states: Sequence[TaskState] | None = None
) -> Iterator[dg.AssetCheckResult]:
    """A check that has nothing to check gives no result. `states` are the asset's own, where the caller has them."""
    if states is None and asset == ScanScoreStage.name:
        study = open_live_study(resource.path, only_looking=True)  # A file that is being copied is not read in full.
        states = task_states(study, [], study.inboxes)
    elif states is None:
        study.freshness.refresh()
        states = task_states(study, [task for task in study.plan.tasks if task.asset == asset], [])
    yield _up_to_date(resource, asset, states, _lacking_a_model(study) if asset == ScanScoreStage.name else "")
    if asset == ExperimentInputsStage.name:
        yield from _of_inputs(resource, study.plan, [one.task.partition for one in states if not one.is_due])
    for check in _WARNING_CHECKS.get(asset, ()):
        if warning := check(study, states):
            metadata = {"unusable": _as_table(warning.unusable)} if warning.unusable else {}
            yield _result(resource.asset_key(asset), check.__name__, warning.text, metadata, warns=True)


def results_despite(
    resource: StudyResource, assets: Sequence[str], fault: WsiAssetsError
) -> Iterator[dg.AssetCheckResult]:
    """Nothing is known to be up to date while the study needs fixing. Other checks speak only of what they can see."""
    why = f"The study needs fixing. {fault}"
    for asset in assets:
        _note_reasons(resource, asset, [StaleReason(why, "", [])])
        yield _result(resource.asset_key(asset), _UP_TO_DATE, why)
    if ExperimentInputsStage.name in assets:
        with suppress(WsiAssetsError):
            study = open_live_study(resource.path, only_looking=True)
            made = [name for name in study.settings.experiments if _has_inputs(study, name)]
            yield from (result for result in _of_inputs(resource, study.plan, made) if not result.passed)


def stale_reasons(study_folder: Path, asset: str) -> list[StaleReason] | None:
    """Return what `up_to_date` last found, or None if the asset has never been compared with its study."""
    noted = read_cache(_reasons_file(study_folder, asset))
    return [StaleReason(*reason) for reason in noted["reasons"]] if noted else None


def _note_reasons(resource: StudyResource, asset: str, reasons: list[StaleReason]) -> None:
    if stale_reasons(resource.path, asset) != reasons:
        write_cache(_reasons_file(resource.path, asset), {"reasons": reasons})


def _reasons_file(study_folder: Path, asset: str) -> Path:
    return store_of(study_folder) / "dagster" / "stale" / f"{asset}.json"


def _lacking_a_model(study: LiveStudy) -> str:
    """Such scans are no tasks yet, and must not pass for done."""
    idle = [inbox for inbox in study.inboxes if not inbox.can_score and study.looked_at(inbox).pending]
    return " ".join(inbox_notes(study, idle))


def _up_to_date(resource: StudyResource, asset: str, states: Sequence[TaskState], waits: str) -> dg.AssetCheckResult:
    due = due_tasks(states)
    reasons = [StaleReason(one.why, one.subjects, sorted({task.partition for task in one.tasks})) for one in due]
    _note_reasons(resource, asset, reasons)
    if not due:
        return _result(resource.asset_key(asset), _UP_TO_DATE, waits, warns=bool(waits))
    rows = [{"tasks": len(one.tasks), "state": one.state, "why": one.why, "for": one.subjects} for one in due]
    launchpad = dg.MetadataValue.url(f"/guess/{resource.prefixed('update_study')}/playground")
    return _result(
        resource.asset_key(asset),
        _UP_TO_DATE,
        some_of((f"{len(one.tasks)} {one.state} ({one.why})" for one in due), 3) + ".",
        {"to make": _as_table(rows), "launch": launchpad},
        warns=all(one.state != "failed" for one in due),
    )


def _of_inputs(resource: StudyResource, plan: Plan, made: Sequence[str]) -> Iterator[dg.AssetCheckResult]:
    """A check fails if any experiment does. Planning refuses a patient on both sides, so that needs no inputs."""
    faults = {name: input_faults(plan, name) for name in made}
    planned = {}
    for name in plan.study.experiments:
        with suppress(WsiAssetsError):
            try:
                plan.design(name)
                planned[name] = faults.get(name, {})
            except PatientOverlapError as error:
                planned[name] = {no_patient_overlap.__name__: str(error)}
    for check in (check.__name__ for check in CHECKS):
        checked = planned if check == no_patient_overlap.__name__ else faults
        found = " ".join(f"{name}: {own[check]}" for name, own in checked.items() if check in own)
        if checked:
            key = resource.asset_key(ExperimentInputsStage.name)
            yield _result(key, check, found, {"checked": some_of(sorted(checked), _MOST_ROWS)})


def _has_inputs(study: LiveStudy, experiment: str) -> bool:
    with suppress(WsiAssetsError):
        return bool(study.freshness.current(study.plan.experiment(experiment).output(ExperimentInputsStage.of).task))
    return False


def _result(
    asset: dg.AssetKey, check: str, fault: str, metadata: Mapping[str, Any] | None = None, *, warns: bool = False
) -> dg.AssetCheckResult:
    return dg.AssetCheckResult(
        asset_key=asset,
        check_name=check,
        passed=not fault,
        description=fault or None,
        metadata=metadata,
        severity=dg.AssetCheckSeverity.WARN if warns else dg.AssetCheckSeverity.ERROR,
    )


def _as_table(rows: Rows) -> dg.TableMetadataValue:
    columns = dg.TableSchema([dg.TableColumn(name) for name in rows[0]])
    return dg.MetadataValue.table([dg.TableRecord(row) for row in rows[:_MOST_ROWS]], columns)


# These checks only warn, of what no run would mend. Each one's docstring describes it in Dagster's UI.


class _Found(NamedTuple):
    text: str
    """Empty where all is well."""
    unusable: Rows = ()


def no_shortcut(study: LiveStudy, _states: Sequence[TaskState]) -> _Found:
    """No column such as the site predicts the label, unless the splits keep its values apart."""
    names = study.settings.experiments
    return _Found(" ".join(f"{name}: {explain(one)}" for name in names for one in study.plan.shortcuts(name)))


def usable_slides(study: LiveStudy, states: Sequence[TaskState]) -> _Found | None:
    """Every slide in a cohort's sheet has a file that can be used."""
    slides = SlideRows(study.plan.tasks, study.freshness)
    rows = [
        {"cohort": cohort.name, "slide": row["slide_id"], "status": str(row["status"]), "reason": row["reason"]}
        for cohort in study.plan.cohorts
        for files in (() if cohort.sources else (cohort, *cohort.folders_in_use.values()))
        for row in slides.of(files)
        if row["status"] not in {None, Status.OK}
    ]
    if not rows:
        return None if all(one.state == "new" for one in states) else _Found("")
    names = some_of(f"{row['slide']} ({row['status']})" for row in rows)
    unusable = counted(len(rows), "slide is unusable, and counts", "slides are unusable, and count")
    return _Found(f"{unusable} as excluded: {names}.", rows)


def usable_scans(study: LiveStudy, states: Sequence[TaskState]) -> _Found | None:
    """Every inbox and its webhook can be reached, and each scan in it could be read and holds tissue."""
    there = {one.task.partition for one in states if not one.is_due}  # Taking a bad file away clears the warning.
    rows = [
        {"inbox": inbox.name, "scan": score.scan_id, "status": str(own.status), "reason": own.reason}
        for inbox in study.inboxes
        for partition, score in sorted(present_scores(inbox).items())
        if partition in there and (own := score.prediction).status != Status.OK
    ]
    names = some_of(f"{row['scan']} ({row['status']})" for row in rows)
    share = f"{len(rows)} of {counted(len(there), 'scan')}"
    notes = [f"{share} {agreeing(len(rows), 'is', 'are')} unusable: {names}."] if rows else []
    for inbox in study.inboxes:
        notes += (f"{inbox.name}: {note}" for note in folder_notes(inbox, study.looked_at(inbox)))
    is_unread = not there and any(study.looked_at(inbox).pending for inbox in study.inboxes)
    return None if is_unread and not notes else _Found(" ".join(notes), rows)


def current_scores(study: LiveStudy, states: Sequence[TaskState]) -> _Found | None:
    """Every score is by its inbox's present model and settings."""
    if not any(inbox.log.of(inbox.id) for inbox in study.inboxes):
        return None
    outdated = [one.task.subject for one in states if one.state == "outdated"]
    remedy = "To score again, launch update_study with redo: scan_score."
    scores_are = counted(len(outdated), "score is", "scores are")
    return _Found(f"{scores_are} outdated: {some_of(outdated)}. {remedy}" if outdated else "")


def no_shift(study: LiveStudy, _states: Sequence[TaskState]) -> _Found:
    """No inbox's latest scans have shifted from its model's training slides or its baseline. Ten are needed to tell."""
    return _Found(" ".join(f"{inbox.name}: {note}" for inbox in study.inboxes if (note := shift_note(inbox))))


def is_live(study: LiveStudy, states: Sequence[TaskState]) -> _Found | None:
    """The latest training is live, wherever an inbox or a deployment keeps to one version."""
    if all(one.state == "new" for one in states):
        return None
    return _Found("; ".join(undeployed_notes(study, dict.fromkeys(one.task.subject for one in states))))


_WARNING_CHECKS: dict[str, Iterable[Callable[[LiveStudy, Sequence[TaskState]], _Found | None]]] = {
    CohortManifestStage.name: (usable_slides,),
    ExperimentInputsStage.name: (no_shortcut,),
    DeployedModelStage.name: (is_live,),
    BestModelStage.name: (is_live,),
    ScanScoreStage.name: (usable_scans, current_scores, no_shift),
}
