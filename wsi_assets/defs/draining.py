"""Score an inbox until nothing waits: one scan at a time, new ones first, each published as it is done."""

import time
from collections.abc import Collection, Iterator
from functools import partial

from filelock import FileLock

from wsi_assets.engine.runner import Outcome, Runner
from wsi_assets.engine.streaming import fetch_ahead
from wsi_assets.engine.workers import ended
from wsi_assets.errors import WsiAssetsError
from wsi_assets.operations.publishing import publish_scans
from wsi_assets.serving.inbox import Arrived, Inbox
from wsi_assets.serving.inbox_scoring import complete_score, score_scan, tell_webhook
from wsi_assets.serving.scorer import Scorer

_LOOK_AGAIN_S = 3
_WORK_PER_LOOK = 4
"""Where thousands wait, a look takes long. It then scores for so many times as long before the next."""


def drain(runner: Runner, inbox: Inbox, *, only: Collection[str] | None) -> Iterator[Outcome]:
    """Try each waiting scan once. `only` narrows that to some partitions."""
    scorer, listening = Scorer(runner.workers), True
    tried: set[tuple[str, str]] = set()

    def show(total: int, share: float) -> None:
        runner.show(f"scores in {inbox.name}", len(tried) + share, total)

    def is_wanted(scan: Arrived) -> bool:
        if (scan.partition, scan.file.fingerprint) in tried:
            return False
        if only is not None:
            return scan.partition in only
        return scan.is_due() or not runner.publishes  # Someone who types `run` wants a retry now.

    with FileLock(inbox.lock):
        while True:
            started, found = time.monotonic(), runner.look(inbox)
            if not (waiting := list(filter(is_wanted, found.pending))):
                return
            runner.study.remember(mending=False)  # The first scans' files too.
            next_look = time.monotonic() + max(_LOOK_AGAIN_S, _WORK_PER_LOOK * (time.monotonic() - started))
            total = len(tried) + len(waiting)
            incomplete = {scan.partition for scan in found.incomplete}
            for position, scan in enumerate(waiting):
                fetch_ahead([one.file for one in waiting[position : position + 2]])
                task, failure, score = scan.task, None, scan.score
                try:
                    if scan.partition in incomplete:
                        complete_score(scan, scorer)
                        runner.notes.append(f"{inbox.name}: made the heatmap or comparison that {scan.scan_id} lacked.")
                    else:
                        runner.scores.append(score := score_scan(scan, scorer, partial(show, total)))
                except WsiAssetsError as error:
                    ended(task, failure := error)
                    runner.note_failure(task, error)
                tried.add((scan.partition, scan.file.fingerprint))
                recorded = inbox.log.of(scan.inbox.id)[score.key] if score else None  # With what it has just gained.
                yield Outcome(scan.partition, [task], failure, recorded)
                if time.monotonic() > next_look:
                    break
            publish_scans(runner.study, inbox)
            listening = listening and tell_webhook(inbox)  # A dead one must not slow every scan.
