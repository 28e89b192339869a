"""The asset bodies. Dagster orders the work; the plan knows which slides belong where and what is stale."""

import re
from collections.abc import Iterator

import dagster as dg

from wsi_assets.defs.checks import check_inputs, input_check_specs
from wsi_assets.defs.events import Event, raise_if_any, report
from wsi_assets.defs.graph import asset_specs
from wsi_assets.defs.runner import Runner
from wsi_assets.defs.scan_asset import scan_step
from wsi_assets.plan.publishing import publish
from wsi_assets.plan.reporting import write_report
from wsi_assets.plan.study import Plan

# An asset and its child differ here so that a backfill gives them separate runs:
# a ranged step yields no output, and Dagster would skip a child in the same run.
_PARTITIONS_PER_RUN = {
    "patch_bag": 200,
    "hidisc_encoder": 1,
    "nagcn_codebook": 101,
    "fold_checkpoint": 100,
    "report": 52,
    "deployed_model": 51,
}


def build_assets(plan: Plan) -> list[dg.AssetsDefinition]:
    """Return the steps, each after those that it depends on."""
    specs = {spec.key.to_user_string(): spec for spec in asset_specs(plan)}
    special = {"experiment_inputs": _inputs_step, "scan_score": scan_step}
    mask = specs.pop("tissue_mask", None)
    return [
        special[name](spec)
        if name in special
        else _step([mask, spec] if mask and name == "patch_bag" else [spec], per_run=_PARTITIONS_PER_RUN.get(name, 50))
        for name, spec in specs.items()
    ]


def _step(specs: list[dg.AssetSpec], *, per_run: int) -> dg.AssetsDefinition:
    @dg.multi_asset(
        name=re.sub(r"\W", "_", specs[-1].key.to_user_string()),
        specs=specs,
        can_subset=len(specs) > 1,
        backfill_policy=dg.BackfillPolicy.multi_run(per_run),
    )
    def step(context: dg.AssetExecutionContext, runner: dg.ResourceParam[Runner]) -> Iterator[Event]:
        failed: list[str] = []
        for asset in (spec.key.to_user_string() for spec in specs if spec.key in context.selected_asset_keys):
            yield from report(context, asset, runner.bring_up_to_date(asset, sorted(context.partition_keys)), failed)
        if runner.publishes:
            publish(runner.plan.study.folder)
            if specs[-1].key.path == ["report"]:
                write_report(runner.plan)
        raise_if_any(failed)

    return step


def _inputs_step(spec: dg.AssetSpec) -> dg.AssetsDefinition:
    # A check's result belongs to a partition only in a run that names it, and a backfill policy gives ranges.
    @dg.multi_asset(specs=[spec], check_specs=input_check_specs(spec))
    def experiment_inputs(context: dg.AssetExecutionContext, runner: dg.ResourceParam[Runner]) -> Iterator[Event]:
        failed: list[str] = []
        outcomes = list(runner.bring_up_to_date("experiment_inputs", context.partition_keys))
        for partition, tasks, error in outcomes:
            if not error:
                yield from check_inputs(runner.plan, partition, tasks)
        yield from report(context, "experiment_inputs", outcomes, failed)
        raise_if_any(failed)

    return experiment_inputs
