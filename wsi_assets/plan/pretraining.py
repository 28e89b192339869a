"""A HiDisc run, and the feature space that it will give."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from wsi_assets.cohorts.sheet import SheetRow
from wsi_assets.errors import StudyError
from wsi_assets.plan.cohorts import CohortPlan
from wsi_assets.plan.encoders import seen_by
from wsi_assets.recipes import HiDiscSettings
from wsi_assets.stages.common.feature_space import FeatureSpace
from wsi_assets.stages.inputs import AnyOutput
from wsi_assets.stages.registry import wanted_in
from wsi_assets.stages.slide.hidisc_encoder import HidiscEncoderStage
from wsi_assets.stages.slide.scope import PretrainingScope
from wsi_assets.stages.sources import SourceFile
from wsi_assets.stages.task import Planner


class EncoderPlan(NamedTuple):
    space: FeatureSpace
    seen: frozenset[str]
    """Hashes of the patients and files that trained it."""
    hidisc: HiDiscSettings | None = None
    outputs: Sequence[AnyOutput] = ()
    """What the study makes to train it."""


def plan_hidisc(
    start: FeatureSpace,
    settings: HiDiscSettings,
    cohort: CohortPlan,
    rows: Sequence[SheetRow],
    *,
    planner: Planner,
    run: str,
) -> EncoderPlan:
    if not all(leaf.settings.slides for leaf in cohort.leaves):
        raise StudyError(f"HiDisc needs pixels, and cohort '{cohort.name}' brings features.")
    scope = PretrainingScope(
        planner=planner,
        cohort=cohort.name,
        subject=run,
        partition=run,
        slides=[(row, own.slide) for row in rows if (own := cohort.located.get(row.slide_id)) and own.slide],
        balance_column=cohort.sheet.column(settings.balance_by) if settings.balance_by else None,
        encoder=start.encoder,
        start=start.weights if isinstance(start.weights, SourceFile) else None,
        tiling=replace(start.tiling, overlap=0.0),  # Two patches that share pixels would be too easy a pair.
        settings=settings,
        seen_by_start=seen_by(start),
    )
    trained = scope.output(HidiscEncoderStage.of)
    return EncoderPlan(replace(start, weights=trained), trained.inputs.hashes, settings, [*wanted_in(scope)])
