"""Walk from tasks to those that they need, and to those that need them."""

from collections.abc import Callable, Collection, Iterable, Sequence

from wsi_assets.stages.registry import stages
from wsi_assets.stages.task import Task


def with_needs(tasks: Iterable[Task], *, unless: Callable[[Task], bool] = lambda _: False) -> list[Task]:
    """Return each task after all that it needs. The walk stops short of any task that `unless` picks."""
    found: dict[tuple[str, str, str, str], Task] = {}

    def visit(task: Task) -> None:
        if (place := (task.asset, task.partition, task.subject, task.artifact.key)) not in found and not unless(task):
            found[place] = task
            for need in task.needs:
                visit(need.task)

    for task in tasks:
        visit(task)
    order = {name: position for position, name in enumerate(stages())}
    return sorted(found.values(), key=lambda task: order[task.stage.name])


def with_dependants(chosen: Collection[Task], among: Sequence[Task]) -> list[Task]:
    """`among` is in order, as `with_needs` gives it."""
    keys, found = {task.artifact.key for task in chosen}, []
    for task in among:
        if task.artifact.key in keys or any(need.artifact.key in keys for need in task.needs):
            keys.add(task.artifact.key)
            found.append(task)
    return found
