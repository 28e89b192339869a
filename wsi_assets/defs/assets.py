"""The asset graph. Dagster orders the work; the plan knows which slides belong where and what is stale."""

import re
from collections.abc import Iterator, Sequence

import dagster as dg

from wsi_assets.defs.checks import check_inputs, input_check_specs
from wsi_assets.defs.events import Event, raise_if_any, report
from wsi_assets.defs.partitions import COHORTS, EXPERIMENT_FOLDS, EXPERIMENTS, SCANS, SLIDES
from wsi_assets.defs.runner import Runner
from wsi_assets.defs.scan_asset import scan_step
from wsi_assets.plan.encoders import features_asset
from wsi_assets.plan.publishing import publish
from wsi_assets.plan.study import Plan


def build_assets(plan: Plan) -> list[dg.AssetsDefinition]:
    """Return the assets, each after those that it depends on."""
    has_slides = any(cohort.slides for cohort in plan.study.cohorts.values())
    encoders = plan.encoder_names() if has_slides else []
    slide_specs = [
        _spec("tissue_mask", SLIDES, "slides", "Where a slide's tissue is, with a preview for checking by eye."),
        _spec(
            "patch_bag",
            SLIDES,
            "slides",
            "The coordinates of a slide's patches, at the same field of view whatever the scanner.",
            after=["tissue_mask"],
        ),
    ]
    feature_specs = [
        _spec(features_asset(name), SLIDES, "slides", f"One `{name}` vector per patch, as HDF5.", after=["patch_bag"])
        for name in encoders
    ]
    manifest = _spec(
        "cohort_manifest",
        COHORTS,
        "cohorts",
        "A cohort's slides with their patient, label and status. An unusable slide has its reason.",
        after_all=["patch_bag"] if has_slides else [],
    )
    inputs = _spec(
        "experiment_inputs",
        EXPERIMENTS,
        "experiments",
        "Each slide's part in each fold, and its bag. Its checks stop a leak before anything trains.",
        after_all=["cohort_manifest", *map(features_asset, encoders)],
    )
    checkpoint = _spec(
        "fold_checkpoint",
        EXPERIMENT_FOLDS,
        "experiments",
        "One fold's trained model, as safetensors, with its training curve.",
        after=["experiment_inputs"],
    )
    metrics = _spec(
        "metrics",
        EXPERIMENTS,
        "experiments",
        "Predictions and metrics by slide and by patient, as published in `results.duckdb`.",
        after=["fold_checkpoint"],
    )
    model = _spec(
        "deployed_model",
        EXPERIMENTS,
        "scoring",
        "The folds as one calibrated model. The first is deployed at once, and later ones by `wsi-assets deploy`.",
        after=["metrics"],
    )
    score = _spec(
        "scan_score",
        SCANS,
        "scoring",
        "A scan's prediction and whether to believe it, as in `scores`. Its inbox's sensor asks for it.",
        after_all=["deployed_model"],
    )
    # An asset and its child differ in batch size so that a backfill gives them separate runs:
    # a ranged step yields no output, and Dagster would skip a child in the same run.
    return [
        *([_step(slide_specs, per_run=200)] if has_slides else []),
        _step([manifest], per_run=20),
        *(_step([spec], per_run=50) for spec in feature_specs),
        _inputs_step(inputs),
        _step([checkpoint], per_run=100),
        _step([metrics], per_run=20),
        _step([model], per_run=21),
        *([scan_step(score)] if plan.study.inboxes else []),
    ]


def _spec(
    asset: str,
    partitions: dg.PartitionsDefinition,
    group: str,
    description: str,
    *,
    after: Sequence[str] = (),
    after_all: Sequence[str] = (),
) -> dg.AssetSpec:
    key = dg.AssetKey.from_user_string
    every_partition = [dg.AssetDep(key(name), partition_mapping=dg.AllPartitionMapping()) for name in after_all]
    return dg.AssetSpec(
        key(asset),
        deps=[*map(key, after), *every_partition],
        partitions_def=partitions,
        group_name=group,
        description=description,
        skippable=True,
    )


def _step(specs: list[dg.AssetSpec], *, per_run: int) -> dg.AssetsDefinition:
    @dg.multi_asset(
        name=re.sub(r"\W", "_", specs[-1].key.to_user_string()),
        specs=specs,
        can_subset=len(specs) > 1,
        backfill_policy=dg.BackfillPolicy.multi_run(per_run),
    )
    def step(context: dg.AssetExecutionContext, runner: dg.ResourceParam[Runner]) -> Iterator[Event]:
        failed: list[str] = []
        for asset in (spec.key.to_user_string() for spec in specs if spec.key in context.selected_asset_keys):
            yield from report(context, asset, runner.bring_up_to_date(asset, sorted(context.partition_keys)), failed)
        if runner.publishes:
            publish(runner.plan.study.folder)
        raise_if_any(failed)

    return step


def _inputs_step(spec: dg.AssetSpec) -> dg.AssetsDefinition:
    # One experiment per run: a check's result belongs to a partition only then.
    @dg.multi_asset(specs=[spec], check_specs=input_check_specs(spec), backfill_policy=dg.BackfillPolicy.multi_run(1))
    def experiment_inputs(context: dg.AssetExecutionContext, runner: dg.ResourceParam[Runner]) -> Iterator[Event]:
        failed: list[str] = []
        outcomes = list(runner.bring_up_to_date("experiment_inputs", context.partition_keys))
        for partition, tasks, error in outcomes:
            if not error:
                yield from check_inputs(partition, tasks)
        yield from report(context, "experiment_inputs", outcomes, failed)
        raise_if_any(failed)

    return experiment_inputs
