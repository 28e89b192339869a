"""The partitions, which follow the study without a restart."""

from collections.abc import Set
from itertools import product
from pathlib import Path

import dagster as dg
from filelock import FileLock

from wsi_assets.pipeline.plan.study import Plan, wanted_partitions

SLIDES = dg.DynamicPartitionsDefinition(name="slides")
EXPERIMENTS = dg.DynamicPartitionsDefinition(name="experiments")
FOLDS = dg.DynamicPartitionsDefinition(name="folds")
SCANS = dg.DynamicPartitionsDefinition(name="scans")
HIDISC_RUNS = dg.DynamicPartitionsDefinition(name="hidisc_runs")
RUN_SLIDES = dg.MultiPartitionsDefinition({"run": HIDISC_RUNS, "slide": SLIDES})
EXPERIMENT_FOLDS = dg.MultiPartitionsDefinition({"experiment": EXPERIMENTS, "fold": FOLDS})


def partitions_of(dimensions: tuple[str, ...]) -> dg.PartitionsDefinition:
    several = {("hidisc_runs", "slides"): RUN_SLIDES, ("experiments", "folds"): EXPERIMENT_FOLDS}
    return (
        dg.DynamicPartitionsDefinition(name=dimensions[0])
        if len(dimensions) == 1
        else several[dimensions[0], dimensions[1]]
    )


def partition_keys(dimensions: tuple[str, ...], instance: dg.DagsterInstance) -> list[str]:
    return ["|".join(keys) for keys in product(*map(instance.get_dynamic_partitions, dimensions))]


def sync_partitions(plan: Plan, instance: dg.DagsterInstance) -> None:
    """Add what the study has gained and drop what it has lost."""
    for name, wanted in wanted_partitions(plan)._asdict().items():
        existing = set(instance.get_dynamic_partitions(name))
        if added := [key for key in wanted if key not in existing]:
            add_partitions(instance, name, added)
        for key in existing.difference(wanted):
            instance.delete_dynamic_partition(name, key)


def sync_scans(instance: dg.DagsterInstance, existing: set[str], *, scored: Set[str], waiting: Set[str]) -> None:
    """A waiting scan is not added, since it may be half copied. One that a run has tried stays while its file does."""
    name = str(SCANS.name)
    if added := sorted(scored - existing):
        add_partitions(instance, name, added)
    for key in existing.difference(scored, waiting):
        instance.delete_dynamic_partition(name, key)


def add_partitions(instance: dg.DagsterInstance, name: str, keys: list[str]) -> None:
    # Dagster looks and then inserts, so of two runs that add one key at once, one would fail.
    with FileLock(Path(instance.root_directory, "partitions.lock")):
        instance.add_dynamic_partitions(name, keys)


def range_tags(first: str, last: str) -> dict[str, str]:
    """Return the tags that make one run cover a stretch of partitions."""
    if first == last:
        return {"dagster/partition": first}
    return {"dagster/asset_partition_range_start": first, "dagster/asset_partition_range_end": last}


def stretches(chosen: set[str], in_order: list[str]) -> list[list[str]]:
    """Group the chosen keys into neighbours, since a run's range follows the order in which keys were added."""
    groups: list[list[str]] = [[]]
    for key in in_order:
        if key in chosen:
            groups[-1].append(key)
        elif groups[-1]:
            groups.append([])
    return [group for group in groups if group]
