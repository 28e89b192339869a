"""The assets' one step. Dagster orders the work; the plan knows which slides belong where and what is stale.

A step that records its partitions one by one yields no output, and Dagster would skip a later step of the same run.
So all assets share one, which makes those that a run selects in the graph's order.
"""

from collections.abc import Iterator, Sequence

import dagster as dg

from wsi_assets.defs.checks import INPUTS, input_check_specs
from wsi_assets.defs.events import Event
from wsi_assets.defs.graph import Asset
from wsi_assets.defs.liveness import cancelled_with_caller
from wsi_assets.defs.making import Making
from wsi_assets.defs.marks import mark_spec
from wsi_assets.defs.notices import notice_specs
from wsi_assets.defs.plain_errors import plain_errors
from wsi_assets.engine.runner import Runner


def build_step(assets: Sequence[Asset], *, for_the_ui: bool) -> dg.AssetsDefinition:
    """A run of the UI's stands alone, so it marks its assets. Otherwise the caller goes on from there."""
    checks = [check for _, spec in assets if spec.key == INPUTS for check in input_check_specs(spec)]
    checks += [check for _, spec in assets if for_the_ui for check in (mark_spec(spec.key), *notice_specs(spec.key))]

    @dg.multi_asset(
        specs=[spec for _, spec in assets],
        check_specs=checks,
        can_subset=True,
        # One run already fills the machine or the cluster, and each further one would plan the study again.
        backfill_policy=dg.BackfillPolicy.single_run(),
    )
    def make(context: dg.AssetExecutionContext, runner: dg.ResourceParam[Runner]) -> Iterator[Event]:
        with plain_errors() if for_the_ui else cancelled_with_caller(context.instance, context.run.run_id):
            selected: list[dg.AssetKey | dg.AssetCheckKey] = [
                *context.selected_asset_keys,
                *context.selected_asset_check_keys,
            ]
            yield from Making(context.op_execution_context, runner, assets, selected).events()

    return make
