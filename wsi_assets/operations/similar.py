"""The slides and scans whose mean features are most like those of a given one."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from wsi_assets.bags.provenance import Provenance, conflict
from wsi_assets.cohorts.likeness import Rows, Sketch, placed, unit
from wsi_assets.engine.database import Row
from wsi_assets.engine.stage import Output
from wsi_assets.errors import StudyError, WsiAssetsError, suggest
from wsi_assets.pipeline.scan.scan_score import ScanScoreStage
from wsi_assets.pipeline.slide.features import BagFile
from wsi_assets.pipeline.slide.slide_map import checked_features, provenance_in, read_means
from wsi_assets.serving.live_study import LiveStudy

MAPS = """SELECT DISTINCT features, path FROM slide_map JOIN artifacts USING (cohort, key) ORDER BY ALL"""
_KEPT_MEANS = 1 << 16


class Place(NamedTuple):
    cohort: str | None
    inbox: str | None
    slide_id: str

    @property
    def in_full(self) -> str:
        return f"{self.cohort or self.inbox}/{self.slide_id}"


class Entry(NamedTuple):
    place: Place
    mean: Rows
    provenance: Provenance
    features: str | None = None
    """The name of its encoder or folder. A scan has none."""


def scan_bags(study: LiveStudy) -> dict[Place, BagFile]:
    """Plan each scan's bag, as its inbox's model reads it."""
    return {
        Place(None, inbox.name, task.subject): task.stage.bags[0]
        for inbox in study.inboxes
        for task in reversed(inbox.known_score_tasks())  # A second model's come last.
        if isinstance(task.stage, ScanScoreStage) and task.stage.bags
    }


def entries(study_folder: Path, maps: Iterable[Row], scans: dict[Place, BagFile]) -> Iterator[Entry]:
    """`maps` are the rows of `MAPS`. A scan that is unusable, or is not encoded yet, is left out."""
    for row in maps:
        means, provenance = read_means(study_folder / row["path"])
        for (cohort, slide_id), mean in means.items():
            yield Entry(Place(cohort, None, slide_id), mean, provenance, row["features"])
    for place, bag in scans.items():
        with suppress(WsiAssetsError):
            yield Entry(place, *_summary(Output(bag.stage, bag.artifact) if isinstance(bag, Output) else bag))


def named(name: str, known: list[Entry]) -> Place:
    """`name` is a slide's or scan's id, `cohort/id` or `inbox/id`."""
    places = list(dict.fromkeys(one.place for one in known if name in {one.place.slide_id, one.place.in_full}))
    if len(places) > 1:
        raise StudyError(f"Several are called '{name}'. Name one: {' or '.join(one.in_full for one in places)}.")
    if not places:
        hint = suggest(name, {one.place.slide_id for one in known}) if known else "Run `wsi-assets run` first."
        raise StudyError(f"No slide or scan '{name}' has usable features. {hint}")
    return places[0]


def most_similar(place: Place, known: list[Entry], top: int) -> list[tuple[Place, float]]:
    """Return the nearest first, among all whose features were made alike."""
    own = next((one for one in known if one.place == place), None)
    if own is None:
        return []
    alike = [one for one in known if not conflict(own.provenance, one.provenance)]
    if "encoder" not in own.provenance:  # Two folders may hold as many features, from different encoders.
        folder = next((one.features for one in (own, *alike) if one.features is not None), None)
        alike = [one for one in alike if one.features in {folder, None}]
    means = {one.place: one.mean for one in alike}
    points = dict(zip(means, unit(placed(np.array(list(means.values())))), strict=True))
    similarities = [(other, float(point @ points[place])) for other, point in points.items() if other != place]
    return sorted(similarities, key=lambda one: -one[1])[:top]


@lru_cache(_KEPT_MEANS)
def _summary(bag: BagFile) -> tuple[Rows, Provenance]:
    features = checked_features(bag)
    return Sketch.of(features).mean, provenance_in(bag, features.shape[1])
