"""List a cohort's slides with their status. Bags made elsewhere are inspected here."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Annotated, Any, Self

import polars as pl

from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.stages.inputs import Called
from wsi_assets.stages.slide.patch_bag import PatchBagStage
from wsi_assets.stages.slide.scope import CohortScope
from wsi_assets.stages.sources import SourceFile, reading
from wsi_assets.stages.stage import Output, Stage, Verdict
from wsi_assets.store.artifacts import Draft

MISSING = Verdict(status=Status.MISSING, reason="No file has this name.")
_UNFIT = Verdict(status=Status.UNFIT, reason="A reviewer marked it unfit.")
_TEXT_COLUMNS = ("slide_id", "case_id", "label", "status", "reason", "provenance")
_SCHEMA = pl.Schema({**dict.fromkeys(_TEXT_COLUMNS, pl.String()), "patches": pl.Int64()})


@dataclass(frozen=True)
class ManifestRow:
    slide_id: str
    case_id: str
    label: str | None
    source: Output[PatchBagStage] | SourceFile | None
    """A slide's patches, a bag made elsewhere, or None if no file was ever found."""
    is_unfit: bool = False


@dataclass(frozen=True, kw_only=True)
class ManifestSummary:
    slides: int
    patients: int
    patches: int
    statuses: dict[str, int]
    labels: dict[str, int]


@dataclass(frozen=True, kw_only=True)
class CohortManifestStage(Stage[ManifestSummary]):
    """A cohort's slides with their patient, label and status. An unusable slide has its reason."""

    name, per, group, main_file = "cohort_manifest", CohortScope, "cohorts", "manifest.parquet"
    version = 2
    tables = ("slides",)

    rows: Annotated[tuple[ManifestRow, ...], Called("label sheet")]

    @classmethod
    def of(cls, cohort: CohortScope) -> Self:
        sources = {
            slide_id: slide.output(PatchBagStage.of, slide.tiling) if slide else file
            for slide_id, (file, slide, _) in cohort.located.items()
        }
        rows = (
            ManifestRow(
                row.slide_id, row.case_id, row.get("label"), sources.get(row.slide_id), row.slide_id in cohort.unfit
            )
            for row in cohort.rows
        )
        return cls(rows=tuple(rows))

    @classmethod
    def wanted(cls, scope: CohortScope) -> Iterable[Output[Self]]:
        return [scope.output(cls.of)]

    def make(self, draft: Draft) -> ManifestSummary:
        rows = []
        for row in self.rows:
            found = asdict(_UNFIT) if row.is_unfit else _inspect(row.source)
            rows.append({"slide_id": row.slide_id, "case_id": row.case_id, "label": row.label} | found)
            draft.report(len(rows) / len(self.rows))
        _rule_out_odd_scales([row for row in rows if "scale" in row])
        manifest = pl.DataFrame(rows, schema=_SCHEMA)
        manifest.write_parquet(draft.folder / self.main_file)
        return ManifestSummary(
            slides=len(manifest),
            patients=manifest["case_id"].n_unique(),
            patches=int(manifest["patches"].sum()),
            statuses=dict(Counter(manifest["status"])),
            labels=dict(Counter(manifest["label"].drop_nulls())),
        )


def _inspect(source: Output[PatchBagStage] | SourceFile | None) -> dict[str, object]:
    if not isinstance(source, SourceFile):
        return source.metadata().summary if source else asdict(MISSING)

    from wsi_assets.bags.files import read_checked_bag, scale_of
    from wsi_assets.bags.origins import read_provenance

    try:
        with reading(source):
            patches, width = (features := read_checked_bag(source.path)).shape
    except UnusableSlideError as error:
        return {"status": error.status, "reason": error.reason}
    provenance = json.dumps(read_provenance(source.path, width), sort_keys=True)
    return {"status": Status.OK, "patches": patches, "provenance": provenance, "scale": scale_of(features)}


def _rule_out_odd_scales(bags: list[dict[str, Any]]) -> None:
    if not bags:
        return

    from wsi_assets.bags.files import odd_scale, usual_scales

    usual = usual_scales([bag["scale"] for bag in bags])
    for bag in bags:
        if reason := odd_scale(bag["scale"], usual):
            bag |= {"status": Status.UNREADABLE, "reason": reason, "patches": None, "provenance": None}
