"""The asset graph, from the stages' declarations. An asset that a study has no use for is left out."""

from collections.abc import Iterator
from functools import cache
from inspect import getdoc
from typing import NamedTuple

import dagster as dg

from wsi_assets.defs.columns import column_metadata
from wsi_assets.defs.partitions import partitions_of
from wsi_assets.engine.keys import declared_upstream
from wsi_assets.engine.stage import Stage
from wsi_assets.pipeline.experiment.experiment_inputs import ExperimentInputsStage
from wsi_assets.pipeline.experiment.scope import FoldScope
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.pipeline.registry import stages
from wsi_assets.pipeline.slide.features import features_asset

AnyStage = type[Stage[object]]


class Asset(NamedTuple):
    stage: AnyStage
    spec: dg.AssetSpec

    @property
    def name(self) -> str:
        return self.spec.key.to_user_string()


def assets_of(plan: Plan) -> list[Asset]:
    """Return each after those that it depends on."""
    used = [stage for stage in stages().values() if stage.is_asset and stage.is_used(plan.study)]
    per_encoder = list(map(features_asset, plan.fixed_encoders()))
    keys = {stage: per_encoder if stage.asset_per_encoder else [stage.name] for stage in used}
    keys = {stage: own for stage, own in keys.items() if own}
    return [
        Asset(
            stage,
            _spec(stage, key, [_dep(stage, parent, own) for parent in _parents(stage, keys) for own in keys[parent]]),
        )
        for stage in keys
        for key in keys[stage]
    ]


def _spec(stage: AnyStage, key: str, deps: list[dg.AssetDep]) -> dg.AssetSpec:
    return dg.AssetSpec(
        dg.AssetKey.from_user_string(key),
        deps=deps,
        partitions_def=partitions_of(stage.partitioned_by()),
        group_name=stage.group,
        description=getdoc(stage),
        metadata=column_metadata(stage),
        code_version=str(stage.version),
        skippable=True,
    )


def _dep(stage: AnyStage, parent: AnyStage, key: str) -> dg.AssetDep:
    """Dagster matches partitions that share a dimension. It joins two assets in one run if told that all match."""
    own, theirs = stage.partitioned_by(), parent.partitioned_by()
    mapping: dg.PartitionMapping | None = None
    if own == theirs:
        mapping = dg.IdentityPartitionMapping()
    elif set(own).isdisjoint(theirs):
        mapping = dg.AllPartitionMapping()
    return dg.AssetDep(dg.AssetKey.from_user_string(key), partition_mapping=mapping)


def _parents(stage: AnyStage, used: dict[AnyStage, list[str]]) -> Iterator[AnyStage]:
    """Leave out an edge that a longer path implies, unless it shows the checks that stand before a fold's training."""
    direct = {parent for parent, _ in declared_upstream(stage) if parent in used}
    implied = {ancestor for parent in direct for ancestor in _ancestors(parent)}
    checked = direct & {ExperimentInputsStage} if stage.per is FoldScope else set()
    return (parent for parent in used if parent in (direct - implied) | checked)


@cache
def _ancestors(stage: AnyStage) -> frozenset[AnyStage]:
    return frozenset(one for parent, _ in declared_upstream(stage) for one in (parent, *_ancestors(parent)))
