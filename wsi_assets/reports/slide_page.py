"""One slide under its heatmap, to pan and zoom."""

import json
from collections.abc import Callable
from pathlib import Path

from wsi_assets.reports.folder import ReportFolder, page_of
from wsi_assets.reports.results import Results, Row

ATTENTION_NOTE = (
    "Attention is relative within this slide: every slide has a highest tenth. It is not a tumour probability."
)
CONTRARY_NOTE = (
    "On this slide the attention for that class goes to the patches that speak against it, "
    "so the map shows what the model would call each patch on its own."
)


def read_about(heatmap_folder: Path) -> Row:
    """Return what its `heatmap.json` says."""
    return dict(json.loads((heatmap_folder / "heatmap.json").read_bytes()))


def note_on(about: Row) -> str:
    """Return what a reader must know so as not to misread this heatmap. It is empty for most that show no attention."""
    of_kind = CONTRARY_NOTE if about.get("contrary_attention") else ATTENTION_NOTE * (about["kind"] == "attention")
    return f"{note_on_sample(about)} {of_kind}".strip()


def note_on_sample(about: Row) -> str:
    if "sample" not in about:
        return ""
    unseen = " Tissue without colour was not seen." if about["method"] == "plain" else ""
    return "The prediction is from a sample of {:,} of its {:,} patches.".format(*about["sample"]) + unseen


def write_slide_page(
    results: Results, picture_in_study: str, *names: str, experiment: str, score: Row | None = None
) -> Row | None:
    """Write the page, and return what a link to it needs. Return None if the heatmap's files are gone."""
    source = (results.study_folder / picture_in_study).parent
    if not (source / "heatmap.json").exists():
        return None
    page = page_of("slide", *names)
    heatmap = _write(
        results.report, page, source, lambda name: results.report.picture(source / name), experiment, score
    )
    return heatmap | {"page": page, "thumbnail": results.report.picture(source / "thumbnail.jpg")}


def write_standalone_page(folder: Path, experiment: str) -> None:
    """Add `index.html` to a heatmap's own folder."""
    report = ReportFolder(folder)
    report.write_static()
    _write(report, "index.html", folder, str, experiment, None)


def _write(
    report: ReportFolder, page: str, source: Path, link: Callable[[str], str], experiment: str, score: Row | None
) -> Row:
    heatmap: Row = read_about(source) | {"experiment": experiment}
    report.write_page(
        page,
        "slide.html",
        title=heatmap["name"],
        heatmap=heatmap,
        score=score,
        note=note_on(heatmap),
        layers={name: link(file) for name, file in (("tissue", "tissue.jpg"), ("overlay", "overlay.png"))},
        patches={
            end: [patch | {"file": link(patch["file"])} for patch in heatmap.get(end, [])] for end in ("top", "bottom")
        },
    )
    return heatmap
