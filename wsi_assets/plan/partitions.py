"""The partition keys of a study's assets. They follow from the sheets alone, with no look at a slide."""

from typing import NamedTuple

from wsi_assets.plan.study import Plan


class Partitions(NamedTuple):
    slides: list[str]
    cohorts: list[str]
    hidisc_runs: list[str]
    experiments: list[str]
    folds: list[str]


def wanted_partitions(plan: Plan) -> Partitions:
    with_slides = [cohort for cohort in plan.cohorts if cohort.settings.slides]
    designs = [plan.design(name) for name in plan.study.experiments]
    per_fold = (
        plan.hidisc_run(encoder, design, fold)
        for design in designs
        if (encoder := plan.encoder_of(design.name) or "") in plan.study.trained_encoders
        for fold in range(len(design.parts))
    )
    return Partitions(
        slides=[cohort.partition_of(row.slide_id) for cohort in with_slides for row in cohort.sheet.rows],
        cohorts=list(plan.study.cohorts),
        hidisc_runs=list(dict.fromkeys([*plan.cohort_trained_encoders, *per_fold])),
        experiments=list(plan.study.experiments),
        folds=[str(fold) for fold in range(max((len(design.parts) for design in designs), default=0))],
    )
