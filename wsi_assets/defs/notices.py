"""The checks that only warn, of what `wsi-assets status` notes and no run would mend."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import dagster as dg

from wsi_assets.defs.evaluations import CheckResult, Rows, as_table
from wsi_assets.engine.freshness import TaskState
from wsi_assets.errors import Status, agreeing, counted, some_of
from wsi_assets.operations.slide_rows import SlideRows
from wsi_assets.operations.status import folder_notes, present_scores, undeployed_notes
from wsi_assets.pipeline.experiment.deployed_model import BestModelStage, DeployedModelStage
from wsi_assets.pipeline.scan.scan_score import ScanScoreStage
from wsi_assets.pipeline.slide.cohort_manifest import CohortManifestStage
from wsi_assets.serving.live_study import LiveStudy


class Notice(NamedTuple):
    text: str = ""
    """Empty where all is well."""
    unusable: Rows = ()


def usable_slides(study: LiveStudy, _findings: Sequence[TaskState]) -> Notice:
    """Every slide in a cohort's sheet has a file that can be used."""
    slides = SlideRows(study.plan.tasks, study.freshness)
    rows = [
        {"cohort": cohort.name, "slide": row["slide_id"], "status": str(row["status"]), "reason": row["reason"]}
        for cohort in study.plan.cohorts
        for files in (() if cohort.sources else (cohort, *cohort.folders_in_use.values()))
        for row in slides.of(files)
        if row["status"] not in {None, Status.OK}
    ]
    names = some_of(f"{row['slide']} ({row['status']})" for row in rows)
    unusable = counted(len(rows), "slide is unusable, and counts", "slides are unusable, and count")
    return Notice(f"{unusable} as excluded: {names}." if rows else "", rows)


def usable_scans(study: LiveStudy, states: Sequence[TaskState]) -> Notice:
    """Every inbox and its webhook can be reached, and each scan in it could be read and holds tissue."""
    # Only a scan with a finding counts, so that taking a bad file out of its inbox clears the mark.
    there = {task_state.task.partition for task_state in states if not task_state.is_due}
    rows = [
        {"inbox": inbox.name, "scan": score.scan_id, "status": str(own.status), "reason": own.reason}
        for inbox in study.inboxes
        for partition, score in sorted(present_scores(inbox).items())
        if partition in there and (own := score.prediction).status != Status.OK
    ]
    names = some_of(f"{row['scan']} ({row['status']})" for row in rows)
    share = f"{len(rows)} of {counted(len(there), 'scan')}"
    notes = [f"{share} {agreeing(len(rows), 'is', 'are')} unusable: {names}."] if rows else []
    notes += [
        f"{inbox.name}: {note}" for inbox in study.inboxes for note in folder_notes(inbox, study.looked_at(inbox))
    ]
    return Notice(" ".join(notes), rows)


def current_scores(_study: LiveStudy, states: Sequence[TaskState]) -> Notice:
    """Every score is by its inbox's present model and settings."""
    outdated = [task_state.task.subject for task_state in states if task_state.state == "outdated"]
    remedy = "To score again, launch update_study with redo: scan_score."
    scores_are = counted(len(outdated), "score is", "scores are")
    return Notice(f"{scores_are} outdated: {some_of(outdated)}. {remedy}" if outdated else "")


def is_live(study: LiveStudy, states: Sequence[TaskState]) -> Notice:
    """The latest training is live, wherever an inbox or a deployment keeps to one version."""
    return Notice(" ".join(undeployed_notes(study, dict.fromkeys(task_state.task.subject for task_state in states))))


_NOTICES: dict[str, tuple[Callable[[LiveStudy, Sequence[TaskState]], Notice], ...]] = {
    CohortManifestStage.name: (usable_slides,),
    DeployedModelStage.name: (is_live,),
    BestModelStage.name: (is_live,),
    ScanScoreStage.name: (usable_scans, current_scores),
}


def notice_specs(asset: dg.AssetKey) -> list[dg.AssetCheckSpec]:
    checks = _NOTICES.get(asset.to_user_string(), ())
    return [dg.AssetCheckSpec(check.__name__, asset=asset, description=check.__doc__) for check in checks]


def notices(study: LiveStudy, asset: dg.AssetKey, states: Sequence[TaskState]) -> Iterator[CheckResult]:
    """The states are the asset's own."""
    for check in _NOTICES.get(asset.to_user_string(), ()):
        text, unusable = check(study, states)
        yield CheckResult(
            key=dg.AssetCheckKey(asset, check.__name__),
            passed=not text,
            description=text or None,
            severity=dg.AssetCheckSeverity.WARN,
            metadata={"unusable": as_table(unusable)} if unusable else {},
        )
