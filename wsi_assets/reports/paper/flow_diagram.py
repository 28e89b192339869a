"""One cohort's rows of `flow_counts`, as boxes and arrows."""

from collections.abc import Sequence
from pathlib import Path
from textwrap import wrap

from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from wsi_assets.plurals import counted
from wsi_assets.reports.paper.style import COLUMN_MM, journal_figure
from wsi_assets.reports.rows import Row
from wsi_assets.reports.wording import slides_of_patients

_LINE_MM, _PADDING_MM, _GAP_MM, _LETTER_MM = 3.1, 1.6, 4.0, 1.42
_SPINE_MM, _ASIDE_MM, _EDGE_MM = 10.0, 20.0, 0.5


def save_flow_diagram(steps: Sequence[Row], stem: Path) -> None:
    """Exclusions stand to the side of the arrow from the sheet to what was analysed."""
    sheet, analysed = (next(step for step in steps if step["kind"] == kind) for kind in ("sheet", "analysed"))
    outcomes = [f"{step['reason']}: {_both(step)}" for step in steps if step["kind"] == "outcome"]
    boxes = [
        _box(_EDGE_MM, f"Cohort {sheet['cohort']}", slides_of_patients(sheet)),
        *(_box(_ASIDE_MM, f"Left out: {_both(step)}", step["reason"]) for step in steps if step["kind"] == "excluded"),
        _box(_EDGE_MM, f"Analysed: {slides_of_patients(analysed)}", *outcomes),
    ]
    heights = [2 * _PADDING_MM + _LINE_MM * (len(heading) + len(lines)) for _, heading, lines in boxes]
    total = sum(heights) + _GAP_MM * (len(boxes) - 1) + 2 * _EDGE_MM
    with journal_figure(stem, total) as figure:
        figure.set_layout_engine("none")
        axes = figure.add_axes((0, 0, 1, 1), xlim=(0, COLUMN_MM), ylim=(total, 0))
        axes.set_axis_off()
        top = _EDGE_MM
        for (left, heading, lines), height in zip(boxes, heights, strict=True):
            axes.add_patch(Rectangle((left, top), COLUMN_MM - _EDGE_MM - left, height, fill=False, linewidth=0.6))
            for at, line in enumerate([*heading, *lines]):
                weight, y = "bold" if at < len(heading) else "normal", top + _PADDING_MM + _LINE_MM * (at + 0.5)
                axes.text(left + _PADDING_MM, y, line, va="center", weight=weight)
            if left == _ASIDE_MM:
                _arrow(axes, (_SPINE_MM, top + height / 2), (left, top + height / 2))
            top += height + _GAP_MM
        _arrow(axes, (_SPINE_MM, _EDGE_MM + heights[0]), (_SPINE_MM, total - _EDGE_MM - heights[-1]))


def _both(step: Row) -> str:
    return f"{counted(step['slides'], 'slide')}, {counted(step['patients'], 'patient')}"


def _box(left_mm: float, heading: str, *texts: str) -> tuple[float, list[str], list[str]]:
    letters = int((COLUMN_MM - left_mm - 2 * _PADDING_MM) / _LETTER_MM)
    return left_mm, wrap(heading, letters * 7 // 8), [line for text in texts for line in wrap(text, letters)]


def _arrow(axes: Axes, start: tuple[float, float], end: tuple[float, float]) -> None:
    style = {"arrowstyle": "-|>", "color": "black", "linewidth": 0.6, "shrinkA": 0, "shrinkB": 0}
    axes.annotate("", end, start, arrowprops=style)
