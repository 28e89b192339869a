"""Put each score on Dagster's record exactly once, whoever comes to it first: a run, or the mirror after a kill."""

from collections.abc import Iterator
from pathlib import Path

import dagster as dg
from filelock import FileLock

from wsi_assets.defs.events import DATA_VERSION_TAG, materialisation, recorded_versions, version_of
from wsi_assets.defs.marks import SCAN_SCORE
from wsi_assets.defs.presenting import shown_score
from wsi_assets.engine.runner import Outcome
from wsi_assets.serving.live_study import LiveStudy

_MOST_EVENTS = 1000
_MATERIALISED, _OBSERVED = dg.DagsterEventType.ASSET_MATERIALIZATION, dg.DagsterEventType.ASSET_OBSERVATION


def score_events(
    instance: dg.DagsterInstance, study: LiveStudy, outcome: Outcome, *, again: bool = False
) -> Iterator[dg.AssetMaterialization | dg.AssetObservation]:
    """Yield what Dagster lacks of one scan. Each event must be stored before the next is asked for.

    A score that is back after a rollback, or has gained its heatmap, is no new score: that is an observation.
    With `again`, someone has asked for the partition, and it counts as failed unless it is materialised.
    """
    present = outcome.score
    assert present is not None
    of_scan = dg.AssetRecordsFilter(SCAN_SCORE, asset_partitions=[outcome.partition])
    with FileLock(Path(instance.root_directory, "scores.lock")):
        made = instance.fetch_materializations(of_scan, _MOST_EVENTS).records
        recorded = {_version(record).partition(".")[0] for record in made}
        scores = study.scores.of_scan(present.inbox_id, present.scan_id)
        missed = [score for score in scores if score.key not in {*recorded, present.key}]
        for score in missed:
            yield materialisation(SCAN_SCORE, outcome._replace(score=score), study.store)
        if again or present.key not in recorded:
            yield materialisation(SCAN_SCORE, outcome, study.store)
            return
        last = max([*made, *instance.fetch_observations(of_scan, 1).records], key=lambda record: record.storage_id)
        if missed or _version(last) != version_of(outcome):
            shown, tags = shown_score(present, study.store), {DATA_VERSION_TAG: version_of(outcome)}
            yield dg.AssetObservation(SCAN_SCORE, partition=outcome.partition, metadata=shown, tags=tags)


def shown_versions(instance: dg.DagsterInstance) -> dict[str, str | None]:
    """Return the data version of each scan's latest event, of either kind."""
    versions = recorded_versions(instance, SCAN_SCORE)
    if observed := recorded_versions(instance, SCAN_SCORE, _OBSERVED):
        made, seen = (instance.get_latest_storage_id_by_partition(SCAN_SCORE, of) for of in (_MATERIALISED, _OBSERVED))
        versions |= {scan: version for scan, version in observed.items() if seen[scan] > made.get(scan, seen[scan])}
    return versions


def _version(record: dg.EventLogRecord) -> str:
    return (record.event_log_entry.tags or {}).get(DATA_VERSION_TAG, "")
