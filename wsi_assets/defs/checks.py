"""Checks on an experiment's inputs: blocking ones, and a warning of shortcuts."""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache

import dagster as dg

from wsi_assets.defs.evaluations import CheckResult
from wsi_assets.engine.stage import Output
from wsi_assets.errors import PatientOverlapError, WsiAssetsError
from wsi_assets.pipeline.experiment.experiment_inputs import (
    CHECKS,
    ExperimentInputsStage,
    no_patient_overlap,
    read_inputs,
)
from wsi_assets.pipeline.plan.design_doubts import explain
from wsi_assets.pipeline.plan.study import Plan

INPUTS = dg.AssetKey(ExperimentInputsStage.name)
NO_OVERLAP = dg.AssetCheckKey(INPUTS, no_patient_overlap.__name__)
_NO_SHORTCUT = dg.AssetCheckKey(INPUTS, "no_shortcut")
_SHORTCUT_RULE = "No column such as the site predicts the label, unless the splits keep its values apart."


def input_check_specs(inputs: dg.AssetSpec) -> list[dg.AssetCheckSpec]:
    rules = {check.__name__: check.__doc__ for check in CHECKS} | {_NO_SHORTCUT.name: _SHORTCUT_RULE}
    with warnings.catch_warnings(action="ignore", category=dg.PreviewWarning):
        return [
            dg.AssetCheckSpec(
                name,
                asset=INPUTS,
                description=rule,
                blocking=name != _NO_SHORTCUT.name,
                partitions_def=inputs.partitions_def,
            )
            for name, rule in rules.items()
        ]


def blocking_fault(plan: Plan, experiment: str) -> str | None:
    """Return why nothing may train on the experiment's stored inputs."""
    return next(filter(None, _faults(plan, experiment).values()), None)


def input_results(plan: Plan, experiment: str) -> Iterator[CheckResult]:
    """The experiment's inputs must be stored."""
    for name, fault in _faults(plan, experiment).items():
        yield _result(dg.AssetCheckKey(INPUTS, name), experiment, fault)
    warning = " ".join(map(explain, plan.shortcuts(experiment)))
    yield CheckResult(
        key=_NO_SHORTCUT,
        partition=experiment,
        passed=not warning,
        description=warning or None,
        severity=dg.AssetCheckSeverity.WARN,
        metadata={"warning": warning} if warning else {},
    )


def overlap_results(plan: Plan) -> Iterator[CheckResult]:
    """Planning refuses a patient on both sides, so there are never stored inputs to find one in."""
    for experiment in plan.study.experiments:
        with suppress(WsiAssetsError):
            try:
                plan.design(experiment)
            except PatientOverlapError as error:
                yield _result(NO_OVERLAP, experiment, str(error))
            else:
                yield _result(NO_OVERLAP, experiment, None)


def _result(key: dg.AssetCheckKey, experiment: str, fault: str | None) -> CheckResult:
    metadata = {"fault": fault} if fault else {}
    return CheckResult(key=key, partition=experiment, passed=not fault, description=fault, metadata=metadata)


def _faults(plan: Plan, experiment: str) -> dict[str, str | None]:
    inputs = plan.experiment(experiment).output(ExperimentInputsStage.of)
    return _faults_of(Output(inputs.stage, inputs.artifact), inputs.metadata().output)


@lru_cache(maxsize=1024)  # The sensor asks at every tick.
def _faults_of(inputs: Output[ExperimentInputsStage], _content: str) -> dict[str, str | None]:
    rows = read_inputs(inputs)
    return {check.__name__: check(rows) for check in CHECKS}
