"""One artefact to make, and making it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module

from wsi_assets.errors import Status, UnusableSlideError, describe
from wsi_assets.stages.orders import Order
from wsi_assets.store.artifacts import Artifact, Summary


@dataclass(frozen=True, kw_only=True)
class Task:
    artifact: Artifact
    order: Order
    made_from: Mapping[str, str]
    needs: tuple[Artifact, ...]
    cores: int
    asset: str
    partition: str
    cohort: str
    subject: str


Ended = tuple[Task, BaseException | None]


def perform(task: Task) -> None:
    """Store the task's artefact unless it exists. For an unusable slide, that is its status and reason."""
    stage = import_module(f"wsi_assets.stages.{task.order.stage}")
    with task.artifact.drafting(cores=task.cores) as draft:
        if draft is None:
            return
        try:
            summary = stage.make(task.order, draft)
        except UnusableSlideError as error:
            draft.clear()
            summary = unusable(error)
        draft.commit(summary, task.made_from)


def ended(task: Task, error: BaseException | None) -> Ended:
    """Note a failure, for `status` and for a sensor's retries."""
    if error:
        with suppress(OSError):  # A full disk must not hide the error itself.
            task.artifact.note_failure(describe(error))
    return task, error


def unusable(error: UnusableSlideError) -> Summary:
    return {"status": error.status, "reason": error.reason}


def require_usable(upstream: Summary) -> None:
    """Pass on the verdict of an earlier stage."""
    if upstream["status"] != Status.OK:
        raise UnusableSlideError(Status(upstream["status"]), upstream["reason"])
