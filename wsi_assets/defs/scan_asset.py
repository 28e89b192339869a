"""The `scan_score` asset."""

from collections.abc import Iterator

import dagster as dg

from wsi_assets.defs.draining import drain
from wsi_assets.defs.events import Event, raise_if_any, report
from wsi_assets.defs.partitions import SCANS, add_partitions
from wsi_assets.defs.runner import Outcome, Runner
from wsi_assets.errors import WsiAssetsError
from wsi_assets.operations.reporting import write_report

INBOX_TAG = "wsi-assets/inbox"
"""A run with this tag goes on from its own partition to every scan that waits in that inbox."""


def scan_step(spec: dg.AssetSpec) -> dg.AssetsDefinition:
    @dg.multi_asset(specs=[spec], backfill_policy=dg.BackfillPolicy.multi_run(200))
    def scan_score(context: dg.AssetExecutionContext, runner: dg.ResourceParam[Runner]) -> Iterator[Event]:
        failed: list[str] = []
        yield from report(context, "scan_score", _outcomes(context, runner), failed)
        if runner.publishes and runner.scores:
            write_report(runner.plan)
        raise_if_any(failed)

    return scan_score


def _outcomes(context: dg.AssetExecutionContext, runner: Runner) -> Iterator[Outcome]:
    asked, whole_inbox = set(context.partition_keys), context.run.tags.get(INBOX_TAG)

    def warn(message: str) -> None:
        context.log.warning(message)
        runner.notes.append(message)

    for inbox in runner.study.inboxes:
        own = {partition for partition in asked if partition.partition(".")[0] == inbox.name}
        if own and inbox.model is None:
            waits = WsiAssetsError(f"It waits for a model of '{inbox.settings.experiment}'.")
            yield from (Outcome(partition, [], waits) for partition in sorted(own))
        elif own:
            for outcome in drain(runner, inbox, only=None if whole_inbox else own, warn=warn):
                add_partitions(context.instance, str(SCANS.name), [outcome.partition])
                own.discard(outcome.partition)
                yield outcome
            if not whole_inbox:  # A backfill counts a partition as failed unless it hears of it.
                yield from (Outcome(partition, [], None) for partition in sorted(own))
