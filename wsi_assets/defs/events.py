"""Tell Dagster what became of each partition."""

from collections.abc import Callable
from pathlib import Path

import dagster as dg

from wsi_assets.defs.presenting import shown_score, shown_tasks
from wsi_assets.digests import digest
from wsi_assets.engine.artifacts import Artifact, Metadata
from wsi_assets.engine.runner import Outcome
from wsi_assets.errors import WsiAssetsError, some_of

DATA_VERSION_TAG = "dagster/data_version"
QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}
"""The configuration of a run whose events go to the event log alone."""
Event = dg.AssetMaterialization | dg.AssetObservation | dg.AssetCheckEvaluation


class PartlyFailedError(WsiAssetsError):
    """Some partitions failed, and the others are recorded."""


def version_of(outcome: Outcome, read: Callable[[Artifact], Metadata | None] = Artifact.metadata) -> str:
    """Return its data version, which also changes when an artefact is made again and comes out otherwise."""
    if score := outcome.score:
        return f"{score.key}.{digest(score.heatmap_key, score.first_scan and score.first_scan.fingerprint)[:8]}"
    stored = ((task.artifact.key, read(task.artifact)) for task in outcome.tasks)
    return digest(sorted((key, metadata.output if metadata else "") for key, metadata in stored))


def recorded_versions(
    instance: dg.DagsterInstance,
    key: dg.AssetKey,
    kind: dg.DagsterEventType = dg.DagsterEventType.ASSET_MATERIALIZATION,
) -> dict[str, str | None]:
    """Return the data version that Dagster has for each materialised partition."""
    tags = instance.event_log_storage.get_latest_tags_by_partition(key, kind, [DATA_VERSION_TAG])
    return {partition: own.get(DATA_VERSION_TAG) for partition, own in tags.items()}


def materialisation(key: dg.AssetKey, outcome: Outcome, store: Path) -> dg.AssetMaterialization:
    """An ordinary output would mark a run's whole range at once, failures included."""
    shown = shown_score(outcome.score, store) if outcome.score else shown_tasks(outcome.tasks)
    tags = {DATA_VERSION_TAG: version_of(outcome)}
    return dg.AssetMaterialization(key, partition=outcome.partition, metadata=shown, tags=tags)


def raise_if_any(failed: list[str]) -> None:
    if failed:
        raise PartlyFailedError(f"{len(failed)} failed. {some_of(failed, 3)}")
