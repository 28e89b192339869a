"""Print Plotly figures to SVG, PDF or PNG. Plotly's own export needs a browser, so Matplotlib draws them.

This knows no chart of ours: only scatter and heatmap traces, and a layout's axes, annotations and images.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from textwrap import fill
from typing import Any

import numpy as np
from matplotlib import font_manager, rc_context
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure, SubFigure
from matplotlib.ft2font import FT2Font
from matplotlib.layout_engine import ConstrainedLayoutEngine
from PIL import Image

from wsi_assets.drafts import Json
from wsi_assets.reports.charts import DASHES, SYMBOLS

_PT_PER_PX = 7 / 12
"""Plotly's 12-pixel text is printed at 7 points, and all else in proportion."""
_PX_PER_MM = 72 / 25.4 / _PT_PER_PX
COLUMN_PX, _TWO_COLUMNS_PX, LINE_PX = 89 * _PX_PER_MM, 183 * _PX_PER_MM, 15
_MOST_CATEGORIES_IN_A_COLUMN, _LONGEST_CATEGORY = 20, 30
_MARKERS = dict(zip(SYMBOLS, "oDs^PX*vp", strict=True)) | {"line-ns": "|"}
_LINES = dict(zip(DASHES, ("-", "--", "-.", ":"), strict=True))
_STYLE: Any = {
    "font.size": 12 * _PT_PER_PX,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "lines.linewidth": 2 * _PT_PER_PX,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # Journals refuse Type 3.
    "svg.fonttype": "none",
    "svg.hashsalt": "",
    "text.parse_math": False,  # A class may be called "$5".
}
_FONT = "DejaVu Sans"
_UNDATED = {".svg": {"Date": None}, ".pdf": {"CreationDate": None}}


def print_figures(figures: Sequence[Json], *paths: Path, footnote: str = "", dpi: int = 600) -> None:
    """Print them side by side, each as wide as a journal's column. The same figures give the same files."""
    written = json.dumps([figures, footnote], ensure_ascii=False, default=list)
    families, lacking = _fonts_for(written)
    if lacking:
        figures, footnote = json.loads(written.translate({ord(one): f"[U+{ord(one):04X}]" for one in lacking}))
        footnote += " No installed font has the characters in brackets. Install one, such as Noto, and export again."
    widths, heights = zip(*(_size_px(figure["layout"]) for figure in figures), strict=True)
    footnote = fill(footnote, 70 * len(figures))
    size_px = np.array([sum(widths), max(heights) + LINE_PX * len(footnote.splitlines())])
    with rc_context(_STYLE | {"font.family": families}):
        engine = ConstrainedLayoutEngine()
        page = Figure(figsize=tuple(size_px * _PT_PER_PX / 72), dpi=dpi, layout=engine)
        panels = page.subfigures(1, len(figures), width_ratios=widths, squeeze=False)
        for panel, figure in zip(panels.flat, figures, strict=True):
            _draw(panel, figure["data"], figure["layout"])
        if footnote:
            page.supxlabel(footnote, x=0.01, ha="left", fontsize="small")
        engine.execute(page)
        page.set_layout_engine(None)  # With one, it would be laid out again and drawn twice for each file.
        for path in paths:
            page.savefig(path, metadata=_UNDATED.get(path.suffix))


def _fonts_for(text: str) -> tuple[list[str], set[str]]:
    """Return the families to print the text in, and its characters that no font here has, which would be boxes."""
    families = [_FONT]
    lacking = set(filter(str.isprintable, text)) - _characters(font_manager.findfont(_FONT))
    for path in sorted(font_manager.findSystemFonts(), key=_is_styled) if lacking else ():
        if found := lacking & _characters(path):
            font_manager.fontManager.addfont(path)  # Matplotlib's list misses a font that was installed after it.
            families.append(FT2Font(path).family_name)
            lacking -= found
        if not lacking:
            break
    return families, lacking


def _is_styled(path: str) -> tuple[bool, str]:
    return any(word in path.lower() for word in ("bold", "italic", "serif", "lastresort")), path


@cache
def _characters(path: str) -> frozenset[str]:
    with suppress(RuntimeError, OSError):  # Such as a font of bitmaps, or a damaged one.
        if (font := FT2Font(path)).scalable:
            return frozenset(map(chr, font.get_charmap()))
    return frozenset()


def _size_px(layout: Json) -> tuple[float, float]:
    if len(_categories(layout["xaxis"])) > _MOST_CATEGORIES_IN_A_COLUMN:
        return _TWO_COLUMNS_PX, 0.9 * _TWO_COLUMNS_PX
    if any("\n" in name for name in _categories(layout["xaxis"])):  # Such names take half a column on two sides.
        return 1.5 * COLUMN_PX, 1.4 * COLUMN_PX
    wrapped_lines = sum(name.count("\n") for name in _categories(layout["yaxis"]))
    return COLUMN_PX, layout.get("height", 0.9 * COLUMN_PX) + LINE_PX * wrapped_lines


def _draw(panel: SubFigure, traces: Sequence[Json], layout: Json) -> None:
    axes, named = panel.subplots(), {}
    for image in layout.get("images", ()):
        with Image.open(image["source"]) as picture:
            left, top = image["x"], image["y"]
            axes.imshow(picture, extent=(left, left + image["sizex"], top + image["sizey"], top))
    scale = layout.get("coloraxis", {})
    if scale.get("showscale"):
        side = "bottom" if scale["colorbar"].get("orientation") == "h" else "right"
        panel.colorbar(_colours(scale), ax=axes, location=side, label=_title(scale["colorbar"]), aspect=30, pad=0.03)
    for trace in traces:
        if trace.get("type") == "heatmap":
            _draw_cells(axes, trace, _colours(scale))
            continue
        handle = _draw_scatter(axes, trace, layout)
        if trace["showlegend"]:
            named[fill(trace["name"], 50)] = handle
    if named:
        columns = 1 if max(map(len, named)) > 20 else min(len(named), 3)
        title = _title(layout.get("legend", {}))
        panel.legend(named.values(), named.keys(), loc="outside upper center", ncols=columns, title=title)
    for annotation in layout.get("annotations", ()):
        _draw_annotation(axes, annotation)
    _draw_axis(axes.xaxis, layout["xaxis"])
    _draw_axis(axes.yaxis, layout["yaxis"])
    axes.set(xlim=layout["xaxis"].get("range"), ylim=layout["yaxis"].get("range"))
    if layout["yaxis"].get("autorange") == "reversed":
        axes.set_ylim(len(layout["yaxis"]["categoryarray"]) - 0.5, -0.5)
    axes.axison = layout["xaxis"].get("visible", True)


def _draw_scatter(axes: Axes, trace: Json, layout: Json) -> Any:
    style: Json = {"linestyle": "", "alpha": trace.get("opacity"), "clip_on": False}
    if "lines" in trace["mode"]:
        line = trace["line"]
        style |= {"color": line["color"], "linewidth": line["width"] * _PT_PER_PX, "linestyle": _LINES[line["dash"]]}
        style |= {"drawstyle": "steps-post" if line.get("shape") == "hv" else "default", "solid_capstyle": "butt"}
    if "markers" in trace["mode"]:
        marker, symbol = trace["marker"], trace["marker"]["symbol"].removesuffix("-open")
        style |= {"color": marker["color"], "markersize": marker["size"] * _PT_PER_PX, "marker": _MARKERS[symbol]}
        style |= {"markeredgewidth": 0} if symbol == marker["symbol"] else {"markeredgewidth": 0.5, "fillstyle": "none"}
    for along in "xy":
        if bars := trace.get(f"error_{along}"):
            style[f"{along}err"] = np.array([bars["arrayminus"], bars["array"]], float)
    return axes.errorbar(_positions(trace["x"], layout["xaxis"]), _positions(trace["y"], layout["yaxis"]), **style)


def _colours(scale: Json) -> ScalarMappable:
    return ScalarMappable(Normalize(0, scale["cmax"]), LinearSegmentedColormap.from_list("", scale["colorscale"]))


def _draw_cells(axes: Axes, trace: Json, colours: ScalarMappable) -> None:
    values = np.array(trace["z"])
    axes.pcolormesh(range(len(trace["x"])), range(len(trace["y"])), values, cmap=colours.cmap, vmin=0)
    axes.spines[:].set_visible(False)
    for (row, column), value in np.ndenumerate(values) if "texttemplate" in trace else ():
        axes.text(column, row, str(value), ha="center", va="center", c="w" if value > values.max() / 2 else "k")


def _draw_annotation(axes: Axes, annotation: Json) -> None:
    across, up = ("axes fraction" if annotation.get(name) == "paper" else "data" for name in ("xref", "yref"))
    axes.annotate(
        annotation["text"],
        (annotation["x"], annotation["y"]),
        (annotation.get("xshift", 0) * _PT_PER_PX, annotation.get("yshift", 0) * _PT_PER_PX),
        xycoords=(across, up),
        textcoords="offset points",
        ha=annotation.get("xanchor", "center"),
        va=annotation["yanchor"].replace("middle", "center"),
        bbox={"facecolor": annotation.get("bgcolor", "none"), "linewidth": 0, "pad": 0.8},
        **annotation.get("font", {}),
    )


def _draw_axis(axis: Axis, settings: Json) -> None:
    axis.set_label_text(_title(settings))
    if "tickvals" in settings:
        axis.set_ticks(settings["tickvals"], settings.get("ticktext"))
    if names := _categories(settings):
        is_crowded = axis is axis.axes.xaxis and len(names) * max(map(len, names)) > 40
        axis.set_ticks(range(len(names)), names, rotation=90 if is_crowded else 0)


def _positions(values: Sequence[object], axis: Json) -> np.ndarray:
    return np.array(list(map(axis["categoryarray"].index, values)) if "categoryarray" in axis else values, float)


def _categories(axis: Json) -> list[str]:
    return [fill(name, _LONGEST_CATEGORY) for name in axis.get("categoryarray", ())]


def _title(settings: Json) -> str:
    return fill(settings.get("title", {}).get("text", ""), 55)
