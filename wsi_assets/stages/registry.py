"""Every stage, found by importing the files of the three groups. Plans, Dagster's graph and SQL all start here."""

import pkgutil
from collections.abc import Iterator
from functools import cache
from graphlib import TopologicalSorter
from importlib import import_module

from wsi_assets.stages.inputs import AnyOutput, declared_upstream
from wsi_assets.stages.scope import Scope
from wsi_assets.stages.stage import Stage

_GROUPS = ("slide", "experiment", "scan")


@cache
def stages() -> dict[str, type[Stage[object]]]:
    """Return them by name, each after those that it depends on."""
    found = {stage: [upstream for upstream, _ in declared_upstream(stage)] for stage in _declared()}
    if len({stage.name for stage in found}) < len(found):
        raise TypeError(f"Two stages have one name: {sorted(stage.name for stage in found)}")
    return {stage.name: stage for stage in TopologicalSorter(found).static_order()}


def wanted_in(scope: Scope) -> Iterator[AnyOutput]:
    for stage in stages().values():
        if isinstance(scope, stage.per):
            yield from stage.wanted(scope)


def _declared() -> Iterator[type[Stage[object]]]:
    for package in (import_module(f"wsi_assets.stages.{group}") for group in _GROUPS):
        for file in pkgutil.iter_modules(package.__path__):
            module = import_module(f"{package.__name__}.{file.name}")
            for member in vars(module).values():
                if isinstance(member, type) and issubclass(member, Stage) and member.__module__ == module.__name__:
                    yield member
