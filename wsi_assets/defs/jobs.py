"""Jobs: one that does what `wsi-assets run` does, one that scores inboxes, and one for each usual backfill."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import dagster as dg
from pydantic import Field

from wsi_assets.defs.events import Event, raise_if_any
from wsi_assets.defs.graph import Asset
from wsi_assets.defs.in_process import make_and_publish
from wsi_assets.defs.liveness import alive
from wsi_assets.defs.making import Making
from wsi_assets.defs.marks import SCAN_SCORE, mark_spec
from wsi_assets.defs.mirror import mirror
from wsi_assets.defs.notices import notice_specs
from wsi_assets.defs.plain_errors import plain_errors
from wsi_assets.engine.runner import Runner
from wsi_assets.errors import WsiAssetsError
from wsi_assets.operations.opening import open_valid_study
from wsi_assets.operations.status import audit_redo, choose_redo

SCORING_JOB = "score_inbox"
_BACKFILLS = {
    "segment_slides": (["tissue_mask", "patch_bag"], "Find the chosen slides' tissue, and lay their patches."),
    "train_folds": (["fold_checkpoint"], "Train the chosen folds of experiments whose inputs are made."),
    "evaluate_experiments": (["metrics"], "Compute the chosen experiments' metrics, once their folds are trained."),
}


class Wanted(dg.Config):
    names: list[str] = Field(
        [], description="Cohorts, sweeps, experiments or inboxes; with redo also slides, scans or folds. Empty is all."
    )
    redo: str = Field("", description="An asset to make again although it is stored, as `run --redo` does.")


def build_jobs(study_folder: Path, assets: Sequence[Asset]) -> Iterator[Any]:
    yield _update_job(study_folder, assets)
    keys = {asset.name: asset.spec.key for asset in assets}
    if SCAN_SCORE in keys.values():
        yield scoring_job(assets, marks=True)
    for name, (selected, description) in _BACKFILLS.items():
        if keys.keys() >= set(selected):
            yield dg.define_asset_job(name, [keys[asset] for asset in selected], description=description)
    for stage, spec in assets:
        if stage.asset_per_encoder:
            name = re.sub(r"\W", "_", f"encode_{spec.key.path[-1]}")
            yield dg.define_asset_job(name, [spec.key], description="Encode the chosen segmented slides.")


def scoring_job(assets: Sequence[Asset], *, marks: bool) -> dg.JobDefinition:
    """A run of the asset itself would have to bear the name of one scan. Its marks need a look at every scan."""
    checks = [spec.key for spec in (mark_spec(SCAN_SCORE), *notice_specs(SCAN_SCORE)) if marks]

    @dg.op(out={})
    def score_what_waits(context: dg.OpExecutionContext, runner: dg.ResourceParam[Runner]) -> Iterator[Event]:
        with plain_errors():
            yield from Making(context, runner, assets, [SCAN_SCORE, *checks]).events()

    @dg.job(name=SCORING_JOB, description="Score the scans that wait. An inbox's sensor launches it for that inbox.")
    def score_inbox() -> None:
        score_what_waits()

    return score_inbox


def _update_job(study_folder: Path, assets: Sequence[Asset]) -> dg.JobDefinition:
    @dg.op
    def make_what_is_stale(context: dg.OpExecutionContext, config: Wanted) -> None:
        with plain_errors():
            try:
                runner = _update(context, study_folder, config)
            finally:
                with suppress(WsiAssetsError):  # A fault of the study is on its way up already.
                    mirror(study_folder, context.instance, assets)
            for note in runner.notes:
                context.log.warning(note)
            raise_if_any(runner.failures)

    @dg.job(description="Make whatever is new or stale, as `wsi-assets run` does. Each asset gets a run of its own.")
    def update_study() -> None:
        make_what_is_stale()

    return update_study


def _update(context: dg.OpExecutionContext, study_folder: Path, wanted: Wanted) -> Runner:
    study, redo, names = open_valid_study(study_folder), wanted.redo, wanted.names
    chosen, tasks, inboxes = choose_redo(study, redo, names) if redo else ([], *study.named(names))
    if redo:
        audit_redo(study, redo, names)
    runner = Runner(study, publishes=False, redo=chosen)
    with alive(study.store, context.run.run_id):
        make_and_publish(runner, tasks, inboxes, context.instance)
    return runner
