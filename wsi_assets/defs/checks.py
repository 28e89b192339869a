"""Checks on an experiment's inputs: blocking ones, and a warning of shortcuts."""

import warnings
from collections.abc import Iterator

import dagster as dg

from wsi_assets.errors import StudyError
from wsi_assets.plan.shortcuts import explain, open_shortcuts
from wsi_assets.plan.study import Plan
from wsi_assets.stages.common.input_checks import CHECKS
from wsi_assets.stages.experiment.experiment_inputs import ExperimentInputsStage, read_inputs
from wsi_assets.stages.task import Task

_NO_SHORTCUT = "no_shortcut"


def input_check_specs(inputs: dg.AssetSpec) -> list[dg.AssetCheckSpec]:
    with warnings.catch_warnings(action="ignore", category=dg.PreviewWarning):
        return [
            dg.AssetCheckSpec(
                check.__name__,
                asset=inputs.key,
                description=check.__doc__,
                blocking=True,
                partitions_def=inputs.partitions_def,
            )
            for check in CHECKS
        ] + [
            dg.AssetCheckSpec(
                _NO_SHORTCUT,
                asset=inputs.key,
                description="No column such as the site predicts the label, unless the splits keep its values apart.",
                partitions_def=inputs.partitions_def,
            )
        ]


def check_inputs(plan: Plan, experiment: str, tasks: list[Task]) -> Iterator[dg.AssetCheckResult]:
    """Yield every check's result, then raise if one failed.

    A backfill goes on from any partition that was materialised, whatever its checks said.
    """
    if not tasks:
        raise StudyError(f"The study no longer has an experiment '{experiment}'.")
    inputs = read_inputs(plan.experiment(experiment).output(ExperimentInputsStage.of))
    faults = {check.__name__: check(inputs) for check in CHECKS}
    for name, fault in faults.items():
        yield dg.AssetCheckResult(check_name=name, passed=not fault, metadata={"fault": fault} if fault else {})
    warning = " ".join(map(explain, open_shortcuts(plan.study, plan.design(experiment))))
    yield dg.AssetCheckResult(
        check_name=_NO_SHORTCUT,
        passed=not warning,
        severity=dg.AssetCheckSeverity.WARN,
        metadata={"warning": warning} if warning else {},
    )
    if found := [fault for fault in faults.values() if fault]:
        raise StudyError(f"[experiments.{experiment}] {found[0]}")
