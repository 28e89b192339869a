"""List a cohort's slides with their status. Bags made elsewhere are inspected here."""

import json
from collections import Counter

import polars as pl

from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.stages.orders import ManifestOrder, ManifestRow, SourceFile
from wsi_assets.stages.sources import reading
from wsi_assets.stages.task import unusable
from wsi_assets.store.artifacts import Draft, Summary

MISSING: Summary = {"status": Status.MISSING, "reason": "No file has this name."}
_TEXT_COLUMNS = ("slide_id", "case_id", "label", "status", "reason", "provenance")
_SCHEMA = pl.Schema({**dict.fromkeys(_TEXT_COLUMNS, pl.String()), "patches": pl.Int64()})


def make(order: ManifestOrder, draft: Draft) -> Summary:
    rows = []
    for listed in order.rows:
        rows.append({"slide_id": listed.slide_id, "case_id": listed.case_id, "label": listed.label} | _verdict(listed))
        draft.report(len(rows) / len(order.rows))
    manifest = pl.DataFrame(rows, schema=_SCHEMA)
    manifest.write_parquet(draft.folder / order.main_file)
    return {
        "slides": len(manifest),
        "patients": manifest["case_id"].n_unique(),
        "patches": manifest["patches"].sum(),
        "statuses": dict(Counter(manifest["status"])),
        "labels": dict(Counter(manifest["label"].drop_nulls())),
    }


def _verdict(listed: ManifestRow) -> Summary:
    if listed.file is None:
        return MISSING
    return listed.patch_bag.summary() if listed.patch_bag else _inspect_bag(listed.file)


def _inspect_bag(source: SourceFile) -> Summary:
    from wsi_assets.bags.files import read_checked_bag  # Only these cohorts need PyTorch.
    from wsi_assets.bags.origins import read_provenance

    try:
        with reading(source):
            patches, width = read_checked_bag(source.path).shape
    except UnusableSlideError as error:
        return unusable(error)
    provenance = json.dumps(read_provenance(source.path, width), sort_keys=True)
    return {"status": Status.OK, "patches": patches, "provenance": provenance}
