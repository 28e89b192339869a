"""Measure how a fold's reference cohorts say that sites and scanners move features."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Self

import numpy as np
import polars as pl

from wsi_assets.drafts import Json
from wsi_assets.engine.artifacts import Draft
from wsi_assets.engine.sources import reading_bags
from wsi_assets.engine.stage import AnyOutput, Called, Gate, Output, Stage
from wsi_assets.errors import Status, StudyError
from wsi_assets.pipeline.experiment.experiment_inputs import ExperimentInputsStage, reference_manifests
from wsi_assets.pipeline.experiment.scope import Example, FoldScope, Reference
from wsi_assets.pipeline.slide.cohort_manifest import CohortManifestStage

if TYPE_CHECKING:
    from wsi_assets.models.site_map import Shifts


class SiteReferenceStage(Stage[Json]):
    """How far each site of the reference cohorts, and each of their rescans, moves a slide's mean feature."""

    name, per, group, main_file = "site_reference", FoldScope, "experiments", "shifts.safetensors"
    runs_on_cluster = True

    inputs: Annotated[Output[ExperimentInputsStage], Gate()]
    reference: Annotated[Reference, Called("site_reference")]
    manifests: Annotated[Mapping[str, Output[CohortManifestStage]], Called("cohorts")]

    @classmethod
    def of(cls, fold: FoldScope) -> Self:
        experiment = fold.experiment
        inputs, manifests = experiment.output(ExperimentInputsStage.of), reference_manifests(experiment)
        return cls(inputs=inputs, reference=experiment.references[fold.number], manifests=manifests)

    def read_from_gates(self, gates: Sequence[AnyOutput]) -> object:
        """It only waits for them to be checked."""
        return None

    def make(self, draft: Draft) -> Json:
        from safetensors.numpy import save_file

        from wsi_assets.bags.files import mean_feature, read_bag
        from wsi_assets.models.site_map import site_shifts

        listed = {
            (cohort, slide_id)
            for cohort, manifest in self.manifests.items()
            for slide_id in pl.read_parquet(manifest.path, glob=False).filter(status=Status.OK.value)["slide_id"]
        }
        slides, means = self.reference.slides, {}
        for done, one in enumerate(slides):
            if one.name in listed and one.name not in means and _is_encoded(one):
                with reading_bags():
                    means[one.name] = mean_feature(read_bag(one.path))
            draft.report(done / len(slides))
        of_sites = [(one, site) for one, site in self.reference.of_sites if one.name in means]
        pairs = [(first.name, again.name) for first, again in self.reference.rescans]
        rescans = [means[again] - means[first] for first, again in pairs if first in means and again in means]
        shifts = {"rescans": np.array(rescans)}
        if of_sites:
            classes, sites, patients = zip(
                *((str(one.label), site, one.case_id) for one, site in of_sites), strict=True
            )
            own = site_shifts(np.array([means[one.name] for one, _ in of_sites]), classes, sites, patients)
            shifts |= {"sites": own.rows, "site_weights": own.weights}
        if self.reference.of_sites and np.allclose(shifts.get("sites", 0), 0, atol=1e-12):
            raise StudyError(
                "site_reference needs two sites with the same label, each with two usable patients or more."
            )
        if self.reference.rescans and not rescans:
            raise StudyError("site_reference has no rescan that is usable together with its first scan.")
        save_file(shifts, draft.folder / self.main_file)
        return {"slides": len(means), "sites": len(shifts.get("sites", ())), "rescans": len(rescans)}


def _is_encoded(slide: Example) -> bool:
    return not isinstance(slide.bag, Output) or slide.bag.usability().status == Status.OK


def read_shifts(path: Path | None, width: int) -> "tuple[Shifts, Shifts]":
    """Return those of the sites, and those of the rescans."""
    from safetensors.numpy import load_file

    from wsi_assets.models.site_map import Shifts

    stored = load_file(path) if path else {}
    sites, rescans = (np.reshape(stored.get(name, ()), (-1, width)) for name in ("sites", "rescans"))
    return Shifts(sites, stored.get("site_weights", np.zeros(0))), Shifts(rescans, np.ones(len(rescans)))
