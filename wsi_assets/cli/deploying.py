"""`wsi-assets deploy` and `export`."""

from pathlib import Path

from wsi_assets.cli.printing import say
from wsi_assets.plan.deploying import awaits_deployment, deploy, export_model, require_deployed
from wsi_assets.plan.publishing import publish_scores
from wsi_assets.plan.study import Plan


def deploy_experiment(study: Path, name: str, version: int | None) -> None:
    plan = Plan.of(study)
    before = plan.current_version(name)
    deploy(plan.store, plan.experiment(name), version)
    publish_scores(plan.study.folder)
    now = require_deployed(plan.store, name).version
    say(f"{name} is at version {now}" + (" already." if now == before else f", and was at {before}."))


def export_experiment(study: Path, name: str, version: int | None, target: Path) -> None:
    plan = Plan.of(study)
    model = require_deployed(plan.store, plan.known_experiment(name), version)
    export_model(model, target)
    say(f"Wrote version {model.version} of {name} to {target}. Use it with `wsi-assets score FILE --model {target}`.")
    if version is None and awaits_deployment(plan.store, plan.experiment(name)):
        say(f"{name} has been retrained since. To export that model, first run `wsi-assets deploy {name}`.")
