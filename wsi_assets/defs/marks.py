"""The check `up_to_date`, which says of a whole asset what `wsi-assets status` says."""

from collections.abc import Sequence

import dagster as dg

from wsi_assets.defs.evaluations import CheckResult, as_table
from wsi_assets.defs.staleness import Reason, note_reasons
from wsi_assets.engine.freshness import TaskState
from wsi_assets.errors import WsiAssetsError, some_of
from wsi_assets.operations.status import due_tasks
from wsi_assets.pipeline.scan.scan_score import ScanScoreStage

SCAN_SCORE = dg.AssetKey(ScanScoreStage.name)
UP_TO_DATE = "up_to_date"
_LAUNCHPAD = "/guess/update_study/playground"


def mark_spec(asset: dg.AssetKey) -> dg.AssetCheckSpec:
    rule = "All that the study asks of this asset is made, from its files and settings as they are now."
    return dg.AssetCheckSpec(UP_TO_DATE, asset=asset, description=rule)


def mark_freshness(instance: dg.DagsterInstance, asset: dg.AssetKey, states: Sequence[TaskState]) -> CheckResult:
    """Note the reasons for the UI's own marks, and return the check's result. The states are the asset's own."""
    key, due = dg.AssetCheckKey(asset, UP_TO_DATE), due_tasks(states)
    reasons = [Reason(one.why, one.subjects, sorted({task.partition for task in one.tasks})) for one in due]
    note_reasons(instance, asset, reasons)
    if not due:
        return CheckResult(key=key, passed=True)
    rows = [{"tasks": len(one.tasks), "state": one.state, "why": one.why, "for": one.subjects} for one in due]
    has_failed = any(one.state == "failed" for one in due)
    return CheckResult(
        key=key,
        passed=False,
        description=some_of((f"{len(one.tasks)} {one.state} ({one.why})" for one in due), 3) + ".",
        severity=dg.AssetCheckSeverity.ERROR if has_failed else dg.AssetCheckSeverity.WARN,
        metadata={"to make": as_table(rows), "launch": dg.MetadataValue.url(_LAUNCHPAD)},
    )


def mark_fault(instance: dg.DagsterInstance, asset: dg.AssetKey, fault: WsiAssetsError) -> CheckResult:
    """Nothing is known to be up to date while the study cannot be planned."""
    note_reasons(instance, asset, [Reason(why := f"The study needs fixing. {fault}", "", [])])
    return CheckResult(key=dg.AssetCheckKey(asset, UP_TO_DATE), passed=False, description=why)
