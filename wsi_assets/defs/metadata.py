"""What a partition shows in Dagster's UI: its result first and rounded, then its picture, then where it is stored."""

import base64
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import dagster as dg
import polars as pl

from wsi_assets.engine.artifacts import Artifact, Metadata
from wsi_assets.engine.task import Task
from wsi_assets.errors import Status
from wsi_assets.pipeline.slide.tissue_mask import PREVIEW
from wsi_assets.scoring import NOTICE
from wsi_assets.serving.score_log import Score, unchained

Shown = dict[str, Any]
_DIGITS = 3
_RESULT_FIELDS = 3
_FIRST_ROWS = 8
_NOT_ASKED_FOR = (
    "Nothing to make: the study does not ask for it. "
    "A sweep's best or ensemble has its results under selection and best_model."
)


def shown_tasks(tasks: Sequence[Task], *, with_viewer: bool) -> Shown:
    if not tasks:
        return {"note": _NOT_ASKED_FOR}
    artifact, main_file = tasks[0].artifact, tasks[0].stage.main_file
    if (stored := artifact.metadata()) is None:
        return {}
    pictures = _pictures(artifact, stored)
    if with_viewer and (slide_id := tasks[0].columns.get("slide_id")):
        pictures["viewer"] = _viewer_link(cohort=tasks[0].cohort, slide=str(slide_id))
    shown = _led_by_result(shown_fields({**stored.summary, "warnings": stored.warnings}), pictures)
    if main_file.endswith(".parquet") and main_file in stored.files:
        rows = pl.read_parquet(artifact.folder / main_file, n_rows=_FIRST_ROWS, glob=False).iter_rows(named=True)
        shown["first rows"] = dg.MetadataValue.table([dg.TableRecord(_rounded(row)) for row in rows])
    return shown | {"seconds": round(stored.seconds, 3), "folder in the study": _folder(artifact)}


def shown_score(score: Score, store: Path, *, with_viewer: bool) -> Shown:
    """It comes from the record, which outlasts the scan's file and its artefacts."""
    link = _viewer_link(inbox_id=unchained(score.inbox_id), slide=score.scan_id, experiment=score.experiment)
    shown = _led_by_result(shown_fields(asdict(score.prediction)), {"viewer": link} if with_viewer else {})
    if (heatmap := score.heatmap(store)) and (stored := heatmap.metadata()):
        shown = _led_by_result(shown, _pictures(heatmap, stored)) | {"heatmap in the study": _folder(heatmap)}
    first = asdict(score.first_scan) if score.first_scan else {}
    return shown | shown_fields(
        {
            "first scan": {name: value for name, value in first.items() if name != "fingerprint"},
            "scan": score.scan_id,
            "model": f"{score.experiment}, version {score.model_version}",
            "seen_in_training": score.seen_in_training,
            "scored_at": score.scored_at.partition(".")[0].replace("T", " ") + " UTC",
            "notice": NOTICE,
        }
    )


def shown_fields(summary: Mapping[str, Any]) -> Shown:
    """Keep a summary's order, in which its result leads. A verdict comes before that only where it is bad."""
    shown = {name: _readable(_rounded(value)) for name, value in summary.items()}
    if shown.get("status") == Status.OK:
        shown["status"] = shown.pop("status")
    return {name: value for name, value in shown.items() if value is not None}


def _viewer_link(**place: str) -> dg.MetadataValue[str]:
    """A link is stored for good, where others may read it. So it holds no port or token: `ui` sends it on."""
    return dg.MetadataValue.url(f"/viewer#{urlencode(place)}")


def _led_by_result(fields: Shown, pictures: Shown) -> Shown:
    return dict(islice(fields.items(), _RESULT_FIELDS)) | pictures | fields


def _rounded(value: Any) -> Any:
    if isinstance(value, float) and math.isfinite(value):
        return float(round(value)) if abs(value) >= 10**_DIGITS else float(f"{value:.{_DIGITS}g}")
    if isinstance(value, Mapping):
        return {name: _rounded(inner) for name, inner in value.items()}
    return list(map(_rounded, value)) if isinstance(value, list | tuple) else value


def _readable(value: Any) -> Any:
    """Spell out a flat list or mapping, which the UI would hide behind a link. An empty one gives None."""
    if not isinstance(value, dict | list):
        return str(value) if isinstance(value, str) else value  # A status is an enum.
    if any(isinstance(inner, dict | list) for inner in (value.values() if isinstance(value, dict) else value)):
        return dg.MetadataValue.json(value)
    if isinstance(value, dict):
        value = [f"{name}: {inner}" for name, inner in value.items() if inner is not None]
    return ", ".join(map(str, value)) or None


def _folder(artifact: Artifact) -> dg.MetadataValue[str]:
    """Relative, so that it stays true in a copy of the study."""
    return dg.MetadataValue.path(artifact.path_in_study("").rstrip("/"))


def _pictures(artifact: Artifact, stored: Metadata) -> Shown:
    folder = artifact.folder
    if "plot.png" in stored.files:
        return _picture("plot", "png", (folder / "plot.png").read_bytes())
    if stored.files.keys().isdisjoint([PREVIEW, "thumbnail.jpg"]):
        return {}
    from wsi_assets.slides.mask import MASK_LEGEND, small_with_legend

    if PREVIEW in stored.files:
        return _picture("mask", "webp", small_with_legend(folder / PREVIEW, MASK_LEGEND))
    about = json.loads((folder / "heatmap.json").read_bytes())
    legend = colours = about["colours"]
    if not isinstance(colours[0][0], str):
        legend = [("low", colours[0]), (f"high {about['kind']}", colours[-1])]
    return _picture("heatmap", "webp", small_with_legend(folder / "thumbnail.jpg", legend))


def _picture(title: str, kind: str, content: bytes) -> Shown:
    return {title: dg.MetadataValue.md(f"![{title}](data:image/{kind};base64,{base64.b64encode(content).decode()})")}
