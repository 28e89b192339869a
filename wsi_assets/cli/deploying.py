"""`wsi-assets deploy`."""

from pathlib import Path

from wsi_assets.cli.printing import say
from wsi_assets.plan.deploying import deploy, require_deployed
from wsi_assets.plan.publishing import publish_scores
from wsi_assets.plan.study import Plan


def deploy_experiment(study: Path, name: str, version: int | None) -> None:
    plan = Plan.of(study)
    before = plan.current_version(name)
    deploy(plan.store, plan.experiment(name), version)
    publish_scores(plan.study.folder)
    now = require_deployed(plan.store, name).version
    say(f"{name} is at version {now}" + (" already." if now == before else f", and was at {before}."))
