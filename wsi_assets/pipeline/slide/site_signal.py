"""Measure how well a cohort's features tell its sites apart, for each encoder or folder."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np
from threadpoolctl import threadpool_limits

from wsi_assets.drafts import Json
from wsi_assets.engine.artifacts import Draft
from wsi_assets.engine.database import write_tables
from wsi_assets.engine.keys import Called
from wsi_assets.engine.stage import Output, Stage
from wsi_assets.evaluation.site_signal import site_signal, telling_sites
from wsi_assets.pipeline.slide.slide_map import FeaturesScope, Name, SlideMapStage, read_means


@dataclass(frozen=True, kw_only=True)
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
