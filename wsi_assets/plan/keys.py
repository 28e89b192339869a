"""Name a task's artefact after everything that it is made from."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from wsi_assets.digests import digest
from wsi_assets.errors import StudyError
from wsi_assets.stages.orders import Order
from wsi_assets.stages.task import Task
from wsi_assets.store.artifacts import Artifact

_MAX_SLUG = 100


@dataclass(frozen=True, kw_only=True)
class Place:
    """Whose a task is. None of this enters its key, so equal work is shared and renaming costs nothing."""

    store: Path
    cohort: str
    subject: str
    partition: str

    def task(
        self,
        order: Order,
        made_from: Mapping[str, object],
        *,
        needs: Iterable[Task] = (),
        cores: int = 1,
    ) -> Task:
        """The names in `made_from` are what `status` says has changed."""
        hashes = {name: digest(value) for name, value in {**made_from, "stage version": order.version}.items()}
        return Task(
            artifact=Artifact(self.store, order.stage, digest(order.stage, hashes)),
            order=order,
            made_from=hashes,
            needs=tuple(task.artifact for task in needs),
            cores=cores,
            asset=order.stage,
            partition=self.partition,
            cohort=self.cohort,
            subject=self.subject,
        )


def slug(text: str) -> str:
    """Make text safe as a partition key. A hash keeps two texts apart where characters were dropped."""
    safe = re.sub(r"[^A-Za-z0-9_.-]+|\.{2,}", "_", text)[:_MAX_SLUG]
    return safe if safe == text else f"{safe}-{digest(text)[:8]}"


@contextmanager
def blaming(table: str) -> Iterator[None]:
    """Say which table of `study.toml` an error belongs to. The innermost one is kept."""
    try:
        yield
    except StudyError as error:
        raise error if str(error).startswith("[") else StudyError(f"[{table}] {error}") from None
