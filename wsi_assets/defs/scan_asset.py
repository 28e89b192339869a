"""What a run of `scan_score` does."""

from collections.abc import Iterator, Sequence

import dagster as dg

from wsi_assets.defs.draining import drain
from wsi_assets.defs.partitions import SCANS, add_partitions
from wsi_assets.engine.runner import Outcome, Runner
from wsi_assets.errors import WsiAssetsError
from wsi_assets.operations.status import present_scores
from wsi_assets.serving.score_log import unchained

INBOX_TAG = "wsi-assets/inbox"
"""A run with no partitions scores every scan that waits in the inbox of this tag, or else in all inboxes."""


def scan_outcomes(context: dg.OpExecutionContext, runner: Runner, partitions: Sequence[str]) -> Iterator[Outcome]:
    runner.study.remember(mending=runner.publishes)  # Otherwise whoever began the run has done that.
    for inbox in runner.study.inboxes:
        own = {partition for partition in partitions if unchained(partition.partition(".")[0]) == inbox.name}
        is_whole = not partitions and context.run.tags.get(INBOX_TAG) in {inbox.name, None}
        if (own or is_whole) and inbox.model:
            for outcome in drain(runner, inbox, only=None if is_whole else own):
                add_partitions(context.instance, str(SCANS.name), [outcome.partition])
                own.discard(outcome.partition)
                yield outcome
        scores = present_scores(inbox) if own else {}
        for partition in sorted(own):  # A backfill counts a partition as failed unless it hears of it.
            if score := scores.get(partition):
                yield Outcome(partition, [], score=score)
            else:
                why = "Its file is gone" if inbox.model else f"It waits for a model of '{inbox.settings.experiment}'"
                yield Outcome(partition, [], WsiAssetsError(f"{why}, and it has no score."))
