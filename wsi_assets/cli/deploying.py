"""`wsi-assets deploy`."""

from pathlib import Path

from wsi_assets.cli.printing import say
from wsi_assets.operations.opening import opened
from wsi_assets.operations.publishing import publish_scores
from wsi_assets.store.locks import in_use


def deploy_experiment(path: Path, name: str, version: int | None, reason: str | None) -> None:
    study = opened(path)
    versions = study.versions(name)
    before = versions.history.live
    with in_use(study.store):
        study.remember()
        versions.deploy(study.freshness, version, reason=reason)
    publish_scores(study.settings.folder)
    now = versions.load().version
    was = "." if before is None else " already." if now == before.number else f", and was at {before.number}."
    say(f"{name} is at version {now}{was}")
