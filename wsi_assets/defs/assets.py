"""The asset bodies. Dagster orders the work; the plan knows which slides belong where and what is stale."""

import re
from collections.abc import Iterable, Iterator
from itertools import count

import dagster as dg

from wsi_assets.defs.checks import check_inputs, input_check_specs
from wsi_assets.defs.events import Event, raise_if_any, report
from wsi_assets.defs.graph import Asset, assets_of
from wsi_assets.defs.runner import Runner
from wsi_assets.defs.scan_asset import scan_step
from wsi_assets.operations.publishing import publish
from wsi_assets.operations.reporting import write_report
from wsi_assets.plan.study import Plan


def build_assets(plan: Plan) -> list[dg.AssetsDefinition]:
    """Return the steps, each after those that it depends on."""
    assets = {asset.spec.key.to_user_string(): asset for asset in assets_of(plan)}
    per_run = _partitions_per_run(assets.values())
    parents = {dep.asset_key for _, spec in assets.values() for dep in spec.deps}
    special = {"experiment_inputs": _inputs_step, "scan_score": scan_step}
    mask = assets.pop("tissue_mask", None)
    return [
        special[name](spec)
        if name in special
        else _step(
            [mask.spec, spec] if mask and name == "patch_bag" else [spec],
            per_run=per_run[spec.key],
            writes_report=bool(stage.tables) and spec.key not in parents,
        )
        for name, (stage, spec) in assets.items()
    ]


def _partitions_per_run(assets: Iterable[Asset]) -> dict[dg.AssetKey, int]:
    """An asset and its child differ here, so that a backfill gives them separate runs.

    A ranged step yields no output, and Dagster would skip a child in the same run.
    """
    per_run: dict[dg.AssetKey, int] = {}
    for stage, spec in assets:
        taken = {per_run[dep.asset_key] for dep in spec.deps}
        per_run[spec.key] = next(number for number in count(stage.partitions_per_run) if number not in taken)
    return per_run


def _step(specs: list[dg.AssetSpec], *, per_run: int, writes_report: bool) -> dg.AssetsDefinition:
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
            if writes_report:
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
