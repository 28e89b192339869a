"""A study as Dagster definitions, and as a component of a `dg` project. Its graph follows from the stages."""

import re
from collections.abc import Iterator
from functools import cache
from inspect import getdoc
from os import PathLike
from pathlib import Path
from typing import Any

import dagster as dg

from wsi_assets.defs.checks import check_specs
from wsi_assets.defs.jobs import make_selected, score_what_is_due, scoring_job, update_job
from wsi_assets.defs.resources import ResultsLoader, StudyResource, unused_name
from wsi_assets.defs.sensors import build_sensors
from wsi_assets.engine.database import table_columns
from wsi_assets.engine.keys import declared_upstream
from wsi_assets.engine.queries import schema_scripts
from wsi_assets.engine.stage import Stage
from wsi_assets.errors import StudyError
from wsi_assets.pipeline.experiment.experiment_inputs import ExperimentInputsStage
from wsi_assets.pipeline.experiment.scope import FoldScope
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.pipeline.scan.scan_score import ScanScoreStage
from wsi_assets.serving.live_study import load_for_scoring
from wsi_assets.study import study_folder

AnyStage = type[Stage[object]]
_POOL = "gpu"
_BACKFILLS = {
    "segment_slides": (["tissue_mask", "patch_bag"], "Find the chosen slides' tissue, and lay their patches."),
    "train_folds": (["fold_checkpoint"], "Train the chosen folds of experiments whose inputs are made."),
    "evaluate_experiments": (["metrics"], "Compute the chosen experiments' metrics, once their folds are trained."),
}


def build_definitions(study: str | PathLike[str], *, prefix: str = "", pool: str = _POOL) -> dg.Definitions:
    """Return the definitions of the study in this folder. Only its `study.toml` is read.

    `prefix` lets several studies share an instance. Every step that may use a GPU takes a slot of `pool`.
    """
    if prefix and not re.fullmatch(r"\w+", prefix, re.ASCII):
        raise StudyError(f"The prefix '{prefix}' may hold only letters, digits and underscores.")
    folder = study_folder(Path(study).expanduser())
    return definitions_of(StudyResource(folder=str(folder), prefix=prefix), pool)


def definitions_of(resource: StudyResource, pool: str = _POOL) -> dg.Definitions:
    plan = Plan(load_for_scoring(resource.path))
    return dg.Definitions(
        assets=[_assets(resource, plan, pool)] if plan.assets else [],
        jobs=list(_jobs(resource, plan, pool)),
        sensors=list(build_sensors(resource, plan)),
        resources={resource.key: resource, resource.unique_name("results"): ResultsLoader(resource)},
    )


class StudyComponent(dg.Component, dg.Model, dg.Resolvable):
    """A wsi-assets study: its assets, checks, jobs and sensors."""

    folder: str
    """The folder that holds its study.toml. A relative path starts at the project's root."""
    prefix: str = ""
    pool: str = _POOL

    def build_defs(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        folder = context.project_root / Path(self.folder).expanduser()
        return build_definitions(folder, prefix=self.prefix, pool=self.pool)


def _jobs(resource: StudyResource, plan: Plan, pool: str) -> Iterator[Any]:
    assets = plan.assets
    yield update_job(resource, list(assets), pool)
    if ScanScoreStage.name in assets:
        yield scoring_job(resource, score_what_is_due, pool)
    backfills = dict(_BACKFILLS)
    for asset in (asset for asset, stage in assets.items() if stage.asset_per_encoder):
        name = unused_name(f"encode_{asset.partition('/')[2]}", backfills)
        backfills[name] = [asset], "Encode the chosen segmented slides."
    for name, (selected, description) in backfills.items():
        if assets.keys() >= set(selected):
            yield dg.define_asset_job(
                resource.prefixed(name),
                list(map(resource.asset_key, selected)),
                description=description,
                executor_def=dg.in_process_executor,
            )


def _assets(resource: StudyResource, plan: Plan, pool: str) -> dg.AssetsDefinition:
    """The assets share one step, so that a slide which fails holds up no other, and a remote one is fetched once."""
    stages = plan.assets

    @dg.multi_asset(
        name=resource.unique_name("make"),
        specs=[_spec(resource, asset, stages) for asset in stages],
        check_specs=[spec for asset in stages for spec in check_specs(resource, asset)],
        can_subset=True,
        # One run already fills the machine or the cluster, and each further one would plan the study again.
        backfill_policy=dg.BackfillPolicy.single_run(),
        required_resource_keys={resource.key},
        pool=pool,
    )
    def make(context: dg.AssetExecutionContext) -> Iterator[Any]:
        with resource.running(context) as study:
            yield from make_selected(context, study, list(stages))

    return make


def _spec(resource: StudyResource, asset: str, stages: dict[str, AnyStage]) -> dg.AssetSpec:
    stage = stages[asset]
    parents = _parents(stage, set(stages.values()))
    spec = dg.AssetSpec(
        resource.asset_key(asset),
        deps=[_dep(stage, parent, resource.asset_key(name)) for name, parent in stages.items() if parent in parents],
        partitions_def=resource.partitions_def(*stage.partitioned_by()),
        group_name=resource.prefixed(stage.group),
        description=getdoc(stage),
        metadata=_columns(stage),
        code_version=str(stage.version),
        skippable=True,
    )
    return spec.with_io_manager_key(resource.unique_name("results"))


def _dep(stage: AnyStage, parent: AnyStage, key: dg.AssetKey) -> dg.AssetDep:
    """Dagster matches partitions that share a dimension. It joins two assets in one run if told that all match."""
    own, theirs = stage.partitioned_by(), parent.partitioned_by()
    mapping: dg.PartitionMapping | None = None
    if own == theirs:
        mapping = dg.IdentityPartitionMapping()
    elif set(own).isdisjoint(theirs):
        mapping = dg.AllPartitionMapping()
    return dg.AssetDep(key, partition_mapping=mapping)


def _parents(stage: AnyStage, used: set[AnyStage]) -> set[AnyStage]:
    """Leave out an edge that a longer path implies, unless it shows the checks that stand before a fold's training."""
    direct = used.intersection(declared_upstream(stage))
    implied = {ancestor for parent in direct for ancestor in _ancestors(parent)}
    checked = direct & {ExperimentInputsStage} if stage.per is FoldScope else set()
    return (direct - implied) | checked


@cache
def _ancestors(stage: AnyStage) -> frozenset[AnyStage]:
    return frozenset(one for parent in declared_upstream(stage) for one in (parent, *_ancestors(parent)))


def _columns(stage: AnyStage) -> dict[str, object]:
    """List the columns of its SQL table, or the datasets of its HDF5 file."""
    if not stage.tables:
        columns = [dg.TableColumn(name, *own) for name, own in stage.datasets.items()]
        return {"dagster/column_schema": dg.TableSchema(columns)}
    table = stage.tables[0]
    commented = "score_log" if table == "scores" else table  # A view has no comments of its own.
    declared = "\n".join(schema_scripts()).partition(f"CREATE TABLE {commented} (")[2]
    comments = dict(re.findall(r"^ +(\w+) .*?-- (.*)", declared.partition("\n);")[0], re.MULTILINE))
    columns = [dg.TableColumn(name, kind, comments.get(name)) for name, kind in table_columns()[table].items()]
    return {"dagster/table_name": table, "dagster/column_schema": dg.TableSchema(columns)}
