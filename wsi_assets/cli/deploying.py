"""`wsi-assets deploy`."""

from pathlib import Path

from wsi_assets.cli.printing import say
from wsi_assets.operations.opening import opened
from wsi_assets.operations.publishing import catch_up
from wsi_assets.store.layout import DATABASE
from wsi_assets.store.locks import in_use


def deploy_experiment(path: Path, name: str, version: int | None, reason: str | None) -> None:
    study = opened(path)
    versions = study.versions(name)
    before = versions.history.live
    with in_use(study.store):
        study.remember()
        versions.deploy(study.freshness, version, reason=reason)
    now = versions.load().version
    was = "." if before is None else " already." if now == before.number else f", and was at {before.number}."
    say(f"{name} is at version {now}{was}")
    try:
        catch_up(study.plan)
    except Exception:
        say(f"That is live, but not published yet in {DATABASE}. The next command tries again.")
        raise
