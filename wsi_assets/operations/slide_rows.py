"""What is known of each slide of a cohort, as the rows of `slides`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict

import polars as pl

from wsi_assets.doubts import Doubt
from wsi_assets.engine.database import Row
from wsi_assets.engine.freshness import Freshness
from wsi_assets.engine.stage import AnyOutput, Output, Usability
from wsi_assets.engine.task import Task
from wsi_assets.errors import Status, some_of
from wsi_assets.grouping import grouped
from wsi_assets.pipeline.experiment.metrics import MetricsStage
from wsi_assets.pipeline.experiment.selection import counted_inputs
from wsi_assets.pipeline.plan.cohort_files import as_text
from wsi_assets.pipeline.plan.cohorts import CohortPlan
from wsi_assets.pipeline.slide.cohort_manifest import MISSING, CohortManifestStage
from wsi_assets.pipeline.slide.features import FeaturesStage
from wsi_assets.pipeline.slide.patch_bag import PatchBagStage
from wsi_assets.pipeline.slide.scope import Located
from wsi_assets.pipeline.slide.tissue_mask import PREVIEW, TissueMaskStage


def absence(cohort: CohortPlan, slide_id: str) -> Usability:
    """Say why a row has no file. A file that is there, but was not taken, is never called missing."""
    if why := cohort.unfit.get(slide_id):
        return Usability(status=Status.UNFIT, reason=why)
    return next((leaf.file_doubts[slide_id] for leaf in cohort.leaves if slide_id in leaf.file_doubts), MISSING)


class SlideRows:
    def __init__(self, tasks: Sequence[Task], freshness: Freshness) -> None:
        self._freshness = freshness
        self._unpredicted = _unpredicted(tasks, freshness)
        # A mask is read from a coarse level, so a damaged tile may show only in encoding.
        self._damaged = {
            task.stage.slide.fingerprint: stored.summary
            for task in tasks
            if isinstance(task.stage, FeaturesStage)
            and (stored := freshness.current(task))
            and stored.status == Status.UNREADABLE
        }
        self._encoded = grouped(
            ((task.stage.slide.fingerprint, task.subject), task.stage)
            for task in tasks
            if isinstance(task.stage, FeaturesStage)
        )

    def of(self, cohort: CohortPlan) -> Iterator[Row]:
        """Yield a row for each slide of the sheet. A column that is not known yet reads as None."""
        inspected = self._manifest(cohort)
        brought = next(map(self._manifest, cohort.folders_in_use.values()), {})
        for row in cohort.reviewed_sheet.rows:
            located = cohort.located.get(row.slide_id)
            listed = inspected.get(row.slide_id, {})
            known = listed | (self._measured(located) if located else asdict(absence(cohort, row.slide_id)))
            if located and listed.get("status") == Status.NO_RESOLUTION:  # Only the manifest compares slides.
                known |= listed
            if located and known.get("status") == Status.OK:
                known |= self._unpredicted.get(located.file.fingerprint, {})
            if located and row.slide_id in brought and not self._encoded[located.file.fingerprint, row.slide_id]:
                known |= {"patches": brought[row.slide_id]["patches"]}
            known |= {
                "cohort": cohort.name,
                "slide_id": row.slide_id,
                "case_id": row.case_id,
                "label": row.get("label"),
            }
            yield defaultdict(lambda: None, known)

    def _manifest(self, cohort: CohortPlan) -> dict[str, Row]:
        manifest = cohort.scope.output(CohortManifestStage.of)
        if not self._freshness.current(manifest.task):
            return {}
        return pl.read_parquet(manifest.path, glob=False).rows_by_key("slide_id", named=True, unique=True)

    def _measured(self, located: Located) -> Row:
        known: Row = {"path": as_text(located.file.address), "reachable": located.reachable}
        if slide := located.slide:
            mask = slide.output(TissueMaskStage.of)
            known |= self._summary(mask) | self._summary(slide.output(PatchBagStage.of, slide.tiling))
            encoded = self._encoded[located.file.fingerprint, slide.subject]
            if encoded and all(one.tiling != slide.tiling for one in encoded):  # Nothing reads the study's own.
                known["patches"] = self._summary(encoded[0].patch_bag).get("patches")
            known |= self._damaged.get(located.file.fingerprint, {})
            known["preview"] = mask.artifact.path_in_study(PREVIEW) if "tissue_mm2" in known else None
        return known

    def _summary(self, output: AnyOutput) -> Row:
        return stored.summary if (stored := self._freshness.current(output.task)) else {}


def _unpredicted(tasks: Sequence[Task], freshness: Freshness) -> dict[str, Row]:
    """Say, by fingerprint, which files a model could not predict. One that another experiment predicts stays usable."""
    stored = {task: own for task in tasks if isinstance(task.stage, MetricsStage) and (own := freshness.current(task))}
    if not any(Doubt.NO_PREDICTION in own.warnings for own in stored.values()):
        return {}
    inputs = pl.concat(
        counted_inputs(Output(MetricsStage, task.artifact)).with_columns(experiment=pl.lit(task.subject))
        for task in stored
    )
    predicted, found = set(inputs.filter(status=Status.OK.value)["fingerprint"]), {}
    for (fingerprint,), rows in inputs.filter(status=Status.UNSUPPORTED.value).group_by("fingerprint"):
        found[fingerprint] = {
            "status": Status.OK if fingerprint in predicted else Status.UNSUPPORTED,
            "reason": f"It is left out of {some_of(sorted(set(rows['experiment'])))}. {rows['reason'][0]}",
        }
    return found
