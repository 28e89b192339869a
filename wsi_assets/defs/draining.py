"""Score an inbox until nothing waits: one scan at a time, new ones first, each published as it is done."""

import time
from collections.abc import Callable, Collection, Iterator
from functools import partial

from filelock import FileLock

from wsi_assets.defs.runner import Outcome, Runner
from wsi_assets.errors import describe
from wsi_assets.plan.inboxes import Arrived, InboxPlan
from wsi_assets.plan.publishing import publish_scores
from wsi_assets.store.layout import stamp
from wsi_assets.store.outbox import Outbox

_LOOK_AGAIN_S = 3


def drain(
    runner: Runner, inbox: InboxPlan, *, only: Collection[str] | None, warn: Callable[[str], None]
) -> Iterator[Outcome]:
    """Try each waiting scan once. `only` narrows that to some partitions."""
    stamp(inbox.store)
    tried: set[Arrived] = set()
    listening = True

    def show(total: int, share: float) -> None:
        runner.show(f"scores in {inbox.name}", len(tried) + share, total)

    def is_wanted(scan: Arrived) -> bool:
        if only is not None:
            return inbox.partition_of(scan) in only
        return inbox.is_due(scan) or not runner.publishes  # Someone who types `run` wants a retry now.

    with FileLock(inbox.lock):
        while waiting := [scan for scan in inbox.look().pending if scan not in tried and is_wanted(scan)]:
            looked, total = time.monotonic(), len(tried) + len(waiting)
            for scan in waiting:
                if inbox.settings.webhook:
                    Outbox(inbox.store, inbox.name).expect(inbox.score_of(scan))
                tasks = inbox.tasks(scan)
                error = runner.make_in_turn(tasks, partial(show, total))
                if error:
                    tasks[-1].artifact.note_failure(describe(error))
                tried.add(scan)
                yield Outcome(inbox.partition_of(scan), tasks[-1:], error)
                if time.monotonic() - looked > _LOOK_AGAIN_S:
                    break
            publish_scores(runner.plan.study.folder)
            listening = listening and tell_webhook(inbox, warn)  # A dead one must not slow every scan.


def tell_webhook(inbox: InboxPlan, warn: Callable[[str], None]) -> bool:
    """Return whether all went well."""
    if inbox.settings.webhook and (fault := Outbox(inbox.store, inbox.name).deliver(str(inbox.settings.webhook))):
        warn(f"{inbox.name}: {fault}")
        return False
    return True
