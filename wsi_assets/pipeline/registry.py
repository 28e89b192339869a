"""Every stage, found by importing the files of the three groups, and walks along their tasks."""

import pkgutil
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache
from graphlib import TopologicalSorter
from importlib import import_module
from inspect import isabstract

from wsi_assets.engine.keys import declared_upstream
from wsi_assets.engine.stage import AnyOutput, Stage
from wsi_assets.engine.task import Scope, Task
from wsi_assets.study.schema import StudySettings

_GROUPS = ("slide", "experiment", "scan")


@cache
def stages() -> dict[str, type[Stage[object]]]:
    """Return them by name, each after those that it depends on."""
    found = {stage: list(declared_upstream(stage)) for stage in _declared()}
    if len({stage.name for stage in found}) < len(found):
        raise TypeError(f"Two stages have one name: {sorted(stage.name for stage in found)}")
    return {stage.name: stage for stage in TopologicalSorter(found).static_order()}


def asset_stages(study: StudySettings) -> list[type[Stage[object]]]:
    """Return those whose assets belong in the study's graph, by `study.toml` alone. One not listed here always does."""
    cohorts, experiments, trained = study.cohorts.values(), study.experiments.values(), study.trained_encoders
    is_used = {
        **dict.fromkeys(("tissue_mask", "patch_bag", "features"), any(one.slides for one in cohorts)),
        **dict.fromkeys(("hidisc_encoder", "hidisc_embeddings"), bool(trained)),
        "slide_features": any(one.slide_encoder for one in study.encoders.values()),
        "feature_check": any(one.made_by for one in cohorts),
        "nagcn_codebook": any(one.model == "nagcn" for one in experiments),
        "starting_weights": any(one.init_from in study.experiments for one in experiments),
        "site_reference": any(one.site_reference and one.site_robust is not False for one in experiments),
        "cross_fit": any(one.is_cross_fitted for one in experiments),
        "selection": any(one.select for one in experiments),
        "best_model": any(one.select == "best" for one in experiments),
        "knn_metrics": any(one.knn or (one.has_classes and one.encoder in trained) for one in experiments),
        "annotation_metrics": any(one.annotations for one in cohorts),
        "scan_score": bool(study.inboxes),
    }
    return [stage for name, stage in stages().items() if stage.is_asset and is_used.get(name, True)]


def wanted_in(scope: Scope) -> Iterator[AnyOutput]:
    for stage in stages().values():
        if isinstance(scope, stage.per):
            yield from stage.wanted(scope)


def _declared() -> Iterator[type[Stage[object]]]:
    for package in (import_module(f"wsi_assets.pipeline.{group}") for group in _GROUPS):
        for file in pkgutil.iter_modules(package.__path__):
            module = import_module(f"{package.__name__}.{file.name}")
            for member in vars(module).values():
                is_own = isinstance(member, type) and member.__module__ == module.__name__
                if is_own and issubclass(member, Stage) and not isabstract(member):
                    yield member


def with_needs(tasks: Iterable[Task], *, unless: Callable[[Task], bool] = lambda _: False) -> list[Task]:
    """Return each task after all that it needs. The walk stops short of any task that `unless` picks."""
    found: dict[tuple[str, str, str, str], Task] = {}

    def visit(task: Task) -> None:
        place = task.asset, task.partition, task.subject, task.artifact.key
        if place not in found and not unless(task):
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
