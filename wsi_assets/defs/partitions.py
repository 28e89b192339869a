"""The partitions, which follow the study without a restart."""

from pathlib import Path

import dagster as dg
from filelock import FileLock

from wsi_assets.plan.study import Plan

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


def sync_partitions(plan: Plan, instance: dg.DagsterInstance) -> int:
    """Add what the study has gained and drop what it has lost. Return how many keys changed."""
    changed = 0
    for name, wanted in plan.partitions()._asdict().items():
        existing = set(instance.get_dynamic_partitions(name))
        if added := [key for key in wanted if key not in existing]:
            add_partitions(instance, name, added)
        for key in (dropped := existing.difference(wanted)):
            instance.delete_dynamic_partition(name, key)
        changed += len(added) + len(dropped)
    return changed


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
