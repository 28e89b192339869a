"""List a cohort's slides with their status. Bags made elsewhere are inspected here."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Annotated, Any, Self

import polars as pl

from wsi_assets.drafts import Json
from wsi_assets.engine.artifacts import Draft
from wsi_assets.engine.sources import SourceFile, reading
from wsi_assets.engine.stage import Called, Output, Stage, Usability
from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.pipeline.slide.patch_bag import PatchBagStage
from wsi_assets.pipeline.slide.scope import CohortScope
from wsi_assets.pipeline.slide.tissue_mask import TissueMaskStage
from wsi_assets.slides.resolution import at_odds_with_cohort

MISSING = Usability(status=Status.MISSING, reason="No file has this name.")
_TEXT_COLUMNS = ("slide_id", "case_id", "label", "status", "reason", "provenance", "hash_of_copy", "hash_of_rows")
_SCHEMA = pl.Schema({**dict.fromkeys(_TEXT_COLUMNS, pl.String()), "patches": pl.Int64()})


@dataclass(frozen=True)
class ManifestRow:
    slide_id: str
    case_id: str
    label: str | None
    source: Output[PatchBagStage] | SourceFile | None
    """A slide's patches, a bag made elsewhere, or None if no file was ever found."""


class CohortManifestStage(Stage[Json]):
    """A cohort's slides with their patient, label and status. An unusable slide has its reason."""

    name, per, group, main_file = "cohort_manifest", CohortScope, "cohorts", "manifest.parquet"
    is_wanted = True
    version = 2
    tables = ("slides",)

    rows: Annotated[tuple[ManifestRow, ...], Called("label sheet")]
    masks: tuple[Mapping[str, Output[TissueMaskStage]], ...] = ()
    """Those of each cohort that it combines, by slide id. Their resolutions are compared."""

    @classmethod
    def of(cls, cohort: CohortScope) -> Self:
        sources: dict[str, Output[PatchBagStage] | SourceFile] = {}
        masks: dict[str, dict[str, Output[TissueMaskStage]]] = defaultdict(dict)
        for slide_id, (file, slide, _) in cohort.located.items():
            sources[slide_id] = slide.output(PatchBagStage.of, slide.tiling) if slide else file
            if slide:
                masks[slide.cohort][slide_id] = slide.output(TissueMaskStage.of)
        rows = (
            ManifestRow(one.slide_id, one.case_id, one.get("label"), sources.get(one.slide_id)) for one in cohort.rows
        )
        return cls(rows=tuple(rows), masks=tuple(masks.values()))

    def make(self, draft: Draft) -> Json:
        odd = {slide_id: why for masks in self.masks for slide_id, why in _odd_resolutions(masks).items()}
        masks = {slide_id: mask for masks in self.masks for slide_id, mask in masks.items()}
        rows = []
        for row in self.rows:
            found = _inspect(row.source)
            if found["status"] in {Status.OK, Status.NO_TISSUE} and row.slide_id in odd:  # Too fine a scale shrinks it.
                found = {"status": Status.NO_RESOLUTION, "reason": odd[row.slide_id]}
            if mask := masks.get(row.slide_id):
                found = found | {"hash_of_copy": mask.metadata().summary.get("hash_of_copy")}
            rows.append({"slide_id": row.slide_id, "case_id": row.case_id, "label": row.label} | found)
            draft.report(len(rows) / len(self.rows))
        if bags := [row for row in rows if "scale" in row]:
            _rule_out_odd_scales(bags)
        manifest = pl.DataFrame(rows, schema=_SCHEMA)
        manifest.write_parquet(draft.folder / self.main_file)
        return {
            "slides": len(manifest),
            "patients": manifest["case_id"].n_unique(),
            "patches": int(manifest["patches"].sum()),
            "statuses": dict(Counter(manifest["status"])),
            "labels": dict(Counter(manifest["label"].drop_nulls())),
        }


def _inspect(source: Output[PatchBagStage] | SourceFile | None) -> dict[str, object]:
    if not isinstance(source, SourceFile):
        return source.metadata().summary if source else asdict(MISSING)

    from wsi_assets.bags.files import hash_of_rows, read_checked_bag, read_provenance, scale_of

    try:
        with reading(source):
            features, hash_of_copy = read_checked_bag(source.path), source.hash_of_copy()
    except UnusableSlideError as error:
        return {"status": error.status, "reason": error.reason}
    return {
        "status": Status.OK,
        "patches": len(features),
        "provenance": json.dumps(read_provenance(source.path, features.shape[1]), sort_keys=True),
        "scale": scale_of(features),
        "hash_of_copy": hash_of_copy,
        "hash_of_rows": hash_of_rows(features),
    }


def _odd_resolutions(masks: Mapping[str, Output[TissueMaskStage]]) -> dict[str, str]:
    """Say of which slides of one cohort the resolution is far from the others', and has nothing to bear it out."""
    measured = {slide_id: summary for slide_id, mask in masks.items() if (summary := mask.measured())}
    odd = at_odds_with_cohort({slide_id: summary.source_mpp for slide_id, summary in measured.items()})
    return {slide_id: reason for slide_id, reason in odd.items() if not measured[slide_id].mpp_confirmed}


def _rule_out_odd_scales(bags: list[dict[str, Any]]) -> None:
    from wsi_assets.bags.files import odd_scale, usual_scales

    usual = usual_scales([bag["scale"] for bag in bags])
    for bag in bags:
        if reason := odd_scale(bag["scale"], usual):
            bag |= {"status": Status.UNREADABLE, "reason": reason, "patches": None, "provenance": None}
