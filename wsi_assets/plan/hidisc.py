"""A HiDisc encoder's training task, and the feature space that it will give."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from wsi_assets.cohorts.sheet import SheetRow
from wsi_assets.errors import StudyError
from wsi_assets.plan.cohorts import CohortPlan
from wsi_assets.plan.encoders import seen_by
from wsi_assets.plan.keys import Place
from wsi_assets.recipes import HiDiscSettings
from wsi_assets.scoring.model_folder import patient_hash
from wsi_assets.stages import machine
from wsi_assets.stages.orders import FeatureSpace, HiDiscOrder, PretrainingSlide, SourceFile
from wsi_assets.stages.task import Task


class EncoderPlan(NamedTuple):
    """A feature space, and for HiDisc the tasks that must come before it, its training last."""

    space: FeatureSpace
    tasks: tuple[Task, ...] = ()
    seen: frozenset[str] = frozenset()
    """Hashes of the patients and files that trained it."""


def plan_hidisc(
    start: FeatureSpace,
    settings: HiDiscSettings,
    cohort: CohortPlan,
    rows: Sequence[SheetRow],
    *,
    store: Path,
    run: str,
) -> EncoderPlan:
    """`run` is the partition: the encoder's name, and its sweep and fold if it is fitted per fold."""
    if not all(leaf.settings.slides for leaf in cohort.leaves):
        raise StudyError(f"HiDisc needs pixels, and cohort '{cohort.name}' brings features.")
    column = cohort.sheet.column(settings.balance_by) if settings.balance_by else None
    slides, needs = [], []
    for row in rows:
        if (found := cohort.found.get(row.slide_id)) and found.slide:
            needs += [found.slide.mask, patch_bag := found.slide.patch_bag(start.tiling)]
            group = row.get(column) if column else None
            slides.append(PretrainingSlide(row.case_id, found.slide.source, patch_bag.artifact, group))
    seen = seen_by(start).union(*((patient_hash(slide.case_id), slide.file.fingerprint) for slide in slides))
    backbone = replace(start.encoder, precision="exact")  # Precision concerns encoding, and must not retrain it.
    order = HiDiscOrder(
        slides=tuple(slides), encoder=backbone, start=start.weights, settings=settings, seen=tuple(sorted(seen))
    )
    made_from = {
        "patients or patches": [(slide.case_id, slide.patch_bag.key, slide.group) for slide in slides],
        "backbone": (backbone, start.weights and start.weights.fingerprint),
        "hidisc settings": settings,
    }
    place = Place(store=store, cohort=cohort.name, subject=run, partition=run)
    task = place.task(order, made_from, needs=needs, cores=machine.cores())
    weights = SourceFile(task.artifact.folder / order.main_file, task.artifact.key)
    return EncoderPlan(replace(start, weights=weights, trained_by=(run, task.artifact)), (*needs, task), seen)
