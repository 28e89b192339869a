"""What a cohort's features say without labels: its map, its look-alikes, and how far its sites differ."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Self

import numpy as np
from threadpoolctl import threadpool_limits

from wsi_assets.bags.provenance import Provenance
from wsi_assets.cohorts.likeness import Rows, Sketch, look_alikes, mapped
from wsi_assets.drafts import Json
from wsi_assets.engine.artifacts import Draft
from wsi_assets.engine.database import Row, write_tables
from wsi_assets.engine.sources import SourceFile, reading
from wsi_assets.engine.stage import Called, Output, Stage
from wsi_assets.engine.task import Scope
from wsi_assets.errors import UnusableSlideError
from wsi_assets.evaluation.site_signal import site_signal, telling_sites
from wsi_assets.pipeline.slide.features import BagFile

Name = tuple[str, str]
"""The cohort whose sheet has a slide, and the slide's id."""


@dataclass(frozen=True, kw_only=True, eq=False)
class FeaturesScope(Scope):
    """A cohort's bags from one encoder or folder, perhaps beside those of further cohorts."""

    partitioned_by = ("cohorts",)

    features: str
    bags: Mapping[Name, BagFile]
    external: Mapping[Name, BagFile]
    origins: Mapping[Name, tuple[str, str]]
    """The patient and the site of each of its own bags that has a site."""

    @property
    def columns(self) -> Mapping[str, object]:
        return {"cohort": self.cohort, "features": self.features}


class SlideMapStage(Stage[Json]):
    """Each slide's place among its cohort's, and the pairs of look-alikes. Its means never leave the store."""

    name, per, group, main_file = "slide_map", FeaturesScope, "cohorts", "means.npz"
    is_asset = False
    is_wanted = takes_every_core = True
    tables = ("slide_map", "look_alike_pairs")

    bags: Annotated[Mapping[Name, BagFile], Called("its slides")]
    external: Annotated[Mapping[Name, BagFile], Called("its slides")] = field(default_factory=dict)
    """With these it is only a search, for the pairs that the cohort's own cannot find."""

    @classmethod
    def of(cls, scope: FeaturesScope) -> Self:
        return cls(bags=scope.bags, external=scope.external)

    def make(self, draft: Draft) -> Json:
        bags = {**self.bags, **self.external}
        with threadpool_limits(draft.cores, "blas"):
            readable = list(_sketches(bags, draft))
            width = max(widths := Counter(own for _, own, _ in readable), key=widths.__getitem__, default=0)
            names = [name for name, own, _ in readable if own == width]  # An experiment refuses the others.
            sketches = [sketch for _, own, sketch in readable if own == width]
            found = look_alikes(sketches, lambda at: checked_features(bags[names[at]]))
            means = np.array([one.mean for one in sketches], np.float32)
            places = [] if self.external else list(_places(names, means))
        pairs = [
            (*names[one], *names[other], min(similarity, 1.0))
            for (one, other), similarity in found.items()
            if not (self.external and names[one] in self.bags and names[other] in self.bags)
        ]
        columns = ("first_cohort", "slide_id", "other_cohort", "other_slide_id", "similarity")
        rows = [dict(zip(columns, pair, strict=True)) for pair in pairs]
        write_tables(draft.folder, {"slide_map": places, "look_alike_pairs": rows})
        provenance = json.dumps(provenance_in(bags[names[0]], width) if names else {}, sort_keys=True)
        np.savez(draft.folder / self.main_file, names=np.array(names, str), means=means, provenance=provenance)
        return {"slides": len(names), "look_alikes": [pair[:4] for pair in pairs]}


class SiteSignalStage(Stage[Json]):
    """How well a slide's mean feature predicts its site. It needs no label, and so ranks encoders before training."""

    name, per, group, main_file = "site_signal", FeaturesScope, "cohorts", "site_signal.parquet"
    is_asset = False
    tables = ("site_signal",)

    means: Annotated[Output[SlideMapStage], Called("its slides")]
    origins: Annotated[Mapping[Name, tuple[str, str]], Called("label sheet")]

    @classmethod
    def of(cls, scope: FeaturesScope) -> Self:
        return cls(means=scope.output(SlideMapStage.of), origins=scope.origins)

    @classmethod
    def wanted(cls, scope: FeaturesScope) -> Iterable[Output[Self]]:
        return [scope.output(cls.of)] if telling_sites(scope.origins.values()) else []

    def make(self, draft: Draft) -> Json:
        means, _ = read_means(self.means.path)
        names = sorted(means.keys() & self.origins.keys())
        with threadpool_limits(draft.cores, "blas"):
            rows = site_signal(np.array([means[name] for name in names], float), [self.origins[name] for name in names])
        write_tables(draft.folder, {"site_signal": rows})
        return dict(*rows)


def _sketches(bags: Mapping[Name, BagFile], draft: Draft) -> Iterator[tuple[Name, int, Sketch]]:
    """Yield each usable bag's name, width and sketch. The manifest says what is wrong with the others."""
    for done, name in enumerate(sorted(bags)):
        bag = bags[name]
        if isinstance(bag, SourceFile) and not bag.is_reachable():
            draft.lacking.add(bag.fingerprint)
            continue
        with suppress(UnusableSlideError):
            features = checked_features(bag)
            yield name, features.shape[1], Sketch.of(features)
        draft.report(done / len(bags) / 2)


def checked_features(bag: BagFile) -> Rows:
    if isinstance(bag, SourceFile):
        from wsi_assets.bags.files import read_checked_bag  # Imports PyTorch, which the viewer does without.

        with reading(bag):
            return read_checked_bag(bag.path).numpy()
    bag.usability().require_usable()
    from wsi_assets.slides.patches import open_hdf5

    with open_hdf5(bag.path) as file:
        return np.asarray(file["features"], np.float32)


def provenance_in(bag: BagFile, width: int) -> Provenance:
    if isinstance(bag, Output):
        return bag.summary().provenance
    from wsi_assets.bags.files import read_provenance

    with reading(bag):
        return read_provenance(bag.path, width)


def _places(names: list[Name], means: Rows) -> Iterator[Row]:
    if len(names) > 2:
        for (_, slide_id), (x, y), outlier in zip(names, *(one.tolist() for one in mapped(means)), strict=True):
            yield {"slide_id": slide_id, "x": x, "y": y, "outlier": outlier}


def read_means(path: Path) -> tuple[dict[Name, Rows], Provenance]:
    """Return each usable slide's mean, projected to at most 256 numbers, and how the features were made."""
    with np.load(path) as stored:
        means = dict(zip(map(tuple, stored["names"].tolist()), stored["means"], strict=True))
        return means, json.loads(stored["provenance"].item())
