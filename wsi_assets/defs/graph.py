"""The asset graph, in order. An asset that a study has no use for is left out."""

from collections.abc import Iterator, Sequence

import dagster as dg

from wsi_assets.defs.columns import column_metadata
from wsi_assets.defs.partitions import COHORTS, EXPERIMENT_FOLDS, EXPERIMENTS, HIDISC_RUNS, RUN_SLIDES, SCANS, SLIDES
from wsi_assets.plan.encoders import features_asset
from wsi_assets.plan.study import Plan


def asset_specs(plan: Plan) -> list[dg.AssetSpec]:
    study, experiments = plan.study, plan.study.experiments.values()
    has_slides = any(cohort.slides for cohort in study.cohorts.values())
    used = {
        "tissue_mask": has_slides,
        "patch_bag": has_slides,
        "hidisc_encoder": study.trained_encoders,
        "hidisc_embeddings": study.trained_encoders,
        "knn_metrics": any(one.knn or one.encoder in study.trained_encoders for one in experiments),
        "nagcn_codebook": any(one.model == "nagcn" for one in experiments),
        "annotation_metrics": any(cohort.annotations for cohort in study.cohorts.values()),
        "scan_score": study.inboxes,
    }

    def is_used(key: dg.AssetKey) -> bool:
        return bool(used.get(key.to_user_string(), True))

    return [
        spec.replace_attributes(deps=[dep for dep in spec.deps if is_used(dep.asset_key)])
        for spec in _all_specs(plan.fixed_encoders() if has_slides else [])
        if is_used(spec.key)
    ]


def _all_specs(encoders: Sequence[str]) -> Iterator[dg.AssetSpec]:
    yield _spec("tissue_mask", SLIDES, "slides", "Where a slide's tissue is, with a preview for checking by eye.")
    yield _spec(
        "patch_bag",
        SLIDES,
        "slides",
        "The coordinates of a slide's patches, at the same field of view whatever the scanner.",
        after=["tissue_mask"],
    )
    yield _spec(
        "cohort_manifest",
        COHORTS,
        "cohorts",
        "A cohort's slides with their patient, label and status. An unusable slide has its reason.",
        after_all=["patch_bag"],
    )
    for name in encoders:
        yield _spec(
            features_asset(name), SLIDES, "slides", f"One `{name}` vector per patch, as HDF5.", after=["patch_bag"]
        )
    yield _spec(
        "hidisc_encoder",
        HIDISC_RUNS,
        "hidisc",
        "An encoder trained without labels, on a cohort or on one fold's training patients.",
        after_all=["cohort_manifest"],
    )
    yield _spec(
        "hidisc_embeddings",
        RUN_SLIDES,
        "hidisc",
        "One vector per patch from a HiDisc encoder, as HDF5.",
        after=["hidisc_encoder", "patch_bag"],
    )
    yield _spec(
        "experiment_inputs",
        EXPERIMENTS,
        "experiments",
        "Each slide's part in each fold, and its bag. Its checks stop a leak before anything trains.",
        after_all=["cohort_manifest", "hidisc_embeddings", *map(features_asset, encoders)],
    )
    yield _spec(
        "knn_metrics",
        EXPERIMENTS,
        "experiments",
        "The encoder judged by nearest neighbours, at patch, slide and patient level.",
        after=["experiment_inputs"],
    )
    yield _spec(
        "nagcn_codebook",
        EXPERIMENT_FOLDS,
        "experiments",
        "One fold's visual words, from its training slides only, with example patches.",
        after=["experiment_inputs"],
    )
    yield _spec(
        "fold_checkpoint",
        EXPERIMENT_FOLDS,
        "experiments",
        "One fold's trained model, as safetensors, with its training curve.",
        after=["experiment_inputs", "nagcn_codebook"],
    )
    yield _spec(
        "metrics",
        EXPERIMENTS,
        "experiments",
        "Predictions and metrics by slide and by patient, as published in `results.duckdb`.",
        after=["fold_checkpoint"],
    )
    yield _spec(
        "annotation_metrics",
        EXPERIMENTS,
        "reports",
        "Dice, IoU and kappa of high attention against each annotator's regions.",
        after=["fold_checkpoint"],
    )
    yield _spec(
        "report",
        EXPERIMENTS,
        "reports",
        "PCA views, example heatmaps and methods, and the HTML pages in the study's `reports` folder.",
        after=["metrics", "annotation_metrics", "knn_metrics"],
    )
    yield _spec(
        "deployed_model",
        EXPERIMENTS,
        "scoring",
        "The folds as one calibrated model. The first is deployed at once, and later ones by `wsi-assets deploy`.",
        after=["metrics"],
    )
    yield _spec(
        "scan_score",
        SCANS,
        "scoring",
        "A scan's prediction and whether to believe it, as in `scores`. Its inbox's sensor asks for it.",
        after_all=["deployed_model"],
    )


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
        metadata=column_metadata(asset),
        skippable=True,
    )
