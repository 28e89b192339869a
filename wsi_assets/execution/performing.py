"""Make one task's artefact, in whichever process is given the task."""

import time
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import UTC, datetime
from typing import Any

from wsi_assets.devices import AUTO, CPU, as_gpu_error, is_unrepeatable, repeatable
from wsi_assets.doubts import Doubt
from wsi_assets.errors import UnreachableError, UnusableSlideError, describe
from wsi_assets.stages.slide.scope import SlideScope
from wsi_assets.stages.sources import staged
from wsi_assets.stages.stage import Stage, Verdict
from wsi_assets.stages.task import Task, upstream_hash
from wsi_assets.store.artifacts import Draft, Origin, made_from_same_content

Ended = tuple[Task, BaseException | None]
_KEPT_FROM_EARLIER = "An earlier release made its {}. That is kept until the slide can be reached again."


def perform(task: Task, verdict: Verdict | None = None) -> None:
    """Store the task's artefact unless it is there. With `verdict`, store that in place of doing the work."""
    assert isinstance(task.device, str), "Whoever starts a task gives it one device."
    with task.artifact.drafting(
        cores=task.cores, device=CPU if task.device == AUTO else task.device, afresh=task.redo
    ) as draft:
        read = {output.artifact: output.metadata() for output in task.reads}
        upstream, stored = upstream_hash(read.values()), task.artifact.metadata()
        if stored and stored.origin.upstream in {None, upstream} and not (task.redo or task.can_complete(stored)):
            return
        reuse_key, *earlier_keys = task.reuse_keys(read)
        origin = task.origin(read, reuse_key)
        if not task.redo and _reuse(task, reuse_key, origin, draft):
            return
        try:
            _make(task, origin, draft, verdict)
        except UnreachableError:
            # A slide that was archived must not lose its results to a new release.
            draft.clear()
            draft.lacking = {file.fingerprint for file in task.files if not file.is_reachable()}
            draft.warnings = {Doubt.EARLIER_VERSION: _KEPT_FROM_EARLIER.format(task.stage.name)}
            if task.redo or not any(_reuse(task, key, replace(origin, reuse_key=key), draft) for key in earlier_keys):
                raise


def decode(task: Task) -> None:
    """A verdict on the slide is no crash, and the stage would have given it too."""
    with suppress(UnusableSlideError), staged(task.files if task.stage.per is SlideScope else ()):
        task.stage.decode()


def ended(task: Task, error: BaseException | None) -> Ended:
    """Note a failure, for `status` and for a sensor's retries."""
    if error:
        with suppress(OSError):  # A full disk must not hide the error itself.
            task.artifact.note_failure(describe(error))
    return task, error


def _make(task: Task, origin: Origin, draft: Draft, verdict: Verdict | None) -> None:
    started, stage = time.monotonic(), task.stage
    try:
        # Training reads its bags again in each epoch. A slide is staged only when a stage comes to read it.
        with staged(file for file in task.files if file.kind == "bag file"):
            summary: Any = verdict or _on_its_device(stage, draft)
    except UnusableSlideError as error:
        draft.clear()
        summary = Verdict(status=error.status, reason=error.reason)
    for source in task.files:
        source.require_unchanged()
    for model in task.models:
        model.require_unchanged()
    for file in draft.folder.glob("*.parquet"):
        if file.name != stage.main_file and file.stem not in stage.tables:
            raise TypeError(f"{stage.name} wrote {file.name}, which would never be published. Add it to `tables`.")
    seconds, now = time.monotonic() - started, datetime.now(UTC).isoformat()
    draft.commit(asdict(summary), origin, illustrations=stage.illustrations, seconds=seconds, created_at=now)


def _on_its_device(stage: Stage[object], draft: Draft, *, strictly: bool = True) -> object:
    try:
        with repeatable(draft.device, strictly=strictly):
            return stage.make(draft)
    except Exception as error:
        if draft.device != CPU and (fault := as_gpu_error(error, draft.device)):
            raise fault from None
        if not (strictly and is_unrepeatable(error)):
            raise
    draft.clear()
    draft.warnings[Doubt.REPEATABILITY] = "A layer of its network cannot give the same numbers twice on a GPU."
    return _on_its_device(stage, draft, strictly=False)


def _reuse(task: Task, reuse_key: str, origin: Origin, draft: Draft) -> bool:
    """Take the files of an artefact that was given the same content, if there is one."""
    if not (found := made_from_same_content(task.artifact.store, reuse_key)) or task.can_complete(found[1]):
        return False
    artifact, twin = found
    draft.link(artifact.folder, list(twin.files))
    draft.warnings |= twin.warnings
    draft.lacking |= set(twin.lacking)
    draft.commit(
        twin.summary,
        origin,
        illustrations=task.stage.illustrations,
        seconds=twin.seconds,
        created_at=twin.created_at,
        reused=True,
    )
    return True
