"""A paper's figures: at the width of a journal's column, with text that stays text."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from textwrap import fill, wrap

import numpy as np
from matplotlib import rc_context
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from matplotlib.patheffects import withStroke
from PIL import Image
from scipy.spatial import KDTree

from wsi_assets.errors import agreeing, counted
from wsi_assets.evaluation.colours import MOST_CLASSES_WITH_COUNTS
from wsi_assets.heatmaps.painting import SCALE
from wsi_assets.reports.charts import Chart, Series
from wsi_assets.reports.pages import note_on, read_about
from wsi_assets.reports.wording import Row, listed, number, percent, slides_of_patients

COLUMN_MM, TWO_COLUMNS_MM, FONT_PT = 89, 183, 7
MM_PER_INCH = 25.4
_MARKERS = "oDs^PX*vp"
_DASHES = ("-", "--", "-.", ":")
_LINE_MM, _LONGEST_LABEL = 3.4, 30
_BOX_LINE_MM, _PADDING_MM, _GAP_MM, _LETTER_MM = 3.1, 1.6, 4.0, 1.42
_SPINE_MM, _ASIDE_MM, _EDGE_MM = 10.0, 20.0, 0.5
_KINDS = {
    "attention": "Attention for {}, as a percentile within the slide",
    "probability": "Each patch's own probability of {}",
    "prediction": "Each patch's own {}, as a percentile within the slide",
    "word": "Each patch's visual word",
}


@contextmanager
def journal_figure(stem: Path, height_mm: float, width_mm: float = COLUMN_MM) -> Iterator[Figure]:
    """Save what is drawn as SVG and PDF. The same results give the same files."""
    with rc_context(
        {
            "font.size": FONT_PT,
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.linewidth": 0.6,
            "legend.frameon": False,
            "pdf.fonttype": 42,  # Journals refuse Type 3.
            "svg.fonttype": "none",
            "svg.hashsalt": "",
            "text.parse_math": False,  # A class may be called "$5".
        }
    ):
        yield (figure := Figure(figsize=(width_mm / MM_PER_INCH, height_mm / MM_PER_INCH), layout="constrained"))
        figure.savefig(f"{stem}.svg", dpi=600, metadata={"Date": None})
        figure.savefig(f"{stem}.pdf", dpi=600, metadata={"CreationDate": None})


def save_chart(chart: Chart, stem: Path) -> None:
    is_large = len(chart.x.categories) > 20
    width_mm = TWO_COLUMNS_MM if is_large else COLUMN_MM
    height_mm = 0.9 * width_mm
    if chart.mark == "intervals":
        height_mm = 18 + (_LINE_MM + 0.6) * sum(1 + _wrapped(name).count("\n") for name in chart.y.categories)
    footnote = fill(f"Marks: {', '.join(chart.marks)}", 70) if chart.marks else ""
    with journal_figure(stem, height_mm + _LINE_MM * len(footnote.splitlines()), width_mm) as figure:
        axes = figure.subplots()
        if chart.mark == "matrix":
            _draw_matrix(figure, axes, chart)
        else:
            dashes = dict(zip(dict.fromkeys(series.name for series in chart.series()), cycle(_DASHES)))
            handles = [(_draw_series(axes, chart, series, dashes[series.name]), series) for series in chart.series()]
            named = {fill(series.name, 60): handle for handle, series in handles if series.is_in_legend}
            if named:
                columns = 1 if max(map(len, named)) > 20 else min(len(named), 3)
                figure.legend(named.values(), named.keys(), loc="outside upper center", ncols=columns)
        _draw_axes(axes, chart)
        if chart.at_risk:
            _draw_numbers_at_risk(axes, chart)
        if footnote:  # A figure is often passed on without its legend.
            figure.supxlabel(footnote, x=0.01, ha="left", fontsize=FONT_PT - 1)


def _draw_series(axes: Axes, chart: Chart, series: Series, dashes: str) -> Artist:
    """The categories' order gives their places."""
    xs, ys = series.column("x"), series.column("y")
    if chart.mark == "intervals":
        ys = [chart.y.categories.index(name) for name in ys]
        lows, highs = (np.array(series.column(end), float) for end in ("low", "high"))
        axes.hlines(ys, lows, highs, color=series.colour, linewidth=0.9)
    has_points, has_lines = chart.mark not in {"lines", "steps"}, chart.mark not in {"points", "intervals"}
    (line,) = axes.plot(
        xs,
        ys,
        color=series.colour,
        alpha=0.4 if series.is_faint else 0.7 if chart.mark == "points" else 1,
        linewidth=0.6 if series.is_faint else 1,
        linestyle=dashes if has_lines else "",
        drawstyle="steps-post" if chart.mark == "steps" else "default",
        marker=_MARKERS[series.symbol % len(_MARKERS)] if has_points else "",
        markersize=2.2 if len(chart.rows) > 200 else 3.2,
        markeredgewidth=0.5 if series.is_hollow else 0,
        fillstyle="none" if series.is_hollow else "full",
        clip_on=False,
    )
    if censored := [row for row in series.rows if row.get("censored")]:
        marks = ([row[axis] for row in censored] for axis in "xy")
        axes.plot(*marks, "|", color=series.colour, markersize=3.5, markeredgewidth=0.4)
    return line


def _draw_matrix(figure: Figure, axes: Axes, chart: Chart) -> None:
    counts = np.array(chart.cells())
    cells = axes.pcolormesh(*(np.arange(size) for size in counts.shape), counts, cmap="Blues", vmin=0)
    axes.spines[:].set_visible(False)
    if len(counts) > MOST_CLASSES_WITH_COUNTS:
        figure.colorbar(cells, label="Count", shrink=0.6)
        return
    for (row, column), count in np.ndenumerate(counts):
        axes.text(column, row, str(count), ha="center", va="center", c="w" if count > counts.max() / 2 else "k")


def _draw_axes(axes: Axes, chart: Chart) -> None:
    axes.set(xlabel=fill(chart.x.title, 55), ylabel=fill(chart.y.title, 50))
    if chart.x.span:
        axes.set_xlim(*chart.x.span)
    if chart.y.span:
        axes.set_ylim(*chart.y.span)
    if chart.x.ticks:
        axes.set_xticks(chart.x.ticks)
    if names := chart.x.categories:
        is_crowded = len(names) * max(map(len, names)) > 40
        axes.set_xticks(range(len(names)), list(map(_wrapped, names)), rotation=90 if is_crowded else 0)
    if names := chart.y.categories:
        axes.set_yticks(range(len(names)), list(map(_wrapped, names)))
        axes.set_ylim(len(names) - 0.5, -0.5)
    if chart.has_diagonal:
        axes.axline(
            (low := (chart.x.span or (0, 1))[0], low), slope=1, color="#999", linestyle=":", linewidth=0.6, zorder=0
        )


def _draw_numbers_at_risk(axes: Axes, chart: Chart) -> None:
    def write(text: str, x: float, line: int, colour: str, *, is_name: bool = False) -> None:
        axes.annotate(
            text,
            (x, 0),
            xytext=(-12 * is_name, -36 - 1.3 * FONT_PT * line),
            xycoords=axes.get_xaxis_transform(),
            textcoords="offset points",
            ha="right" if is_name else "center",
            color=colour,
        )

    write("At risk", 0, 0, "black", is_name=True)
    for line, series in enumerate(chart.series(), start=1):
        write(series.name, 0, line, series.colour, is_name=True)
        for tick, count in zip(chart.x.ticks, chart.at_risk[series.name], strict=True):
            write(str(count), tick, line, series.colour)


def _wrapped(name: str) -> str:
    return fill(name, _LONGEST_LABEL)


def save_flow_diagram(steps: Sequence[Row], stem: Path) -> None:
    """Exclusions stand to the side of the arrow from the sheet to what was analysed."""
    sheet, analysed = (next(step for step in steps if step["kind"] == kind) for kind in ("sheet", "analysed"))
    outcomes = [f"{step['reason']}: {_both(step)}" for step in steps if step["kind"] == "outcome"]
    boxes = [
        _box(_EDGE_MM, f"Cohort {sheet['cohort']}", slides_of_patients(sheet)),
        *(_box(_ASIDE_MM, f"Left out: {_both(step)}", step["reason"]) for step in steps if step["kind"] == "excluded"),
        _box(_EDGE_MM, f"Analysed: {slides_of_patients(analysed)}", *outcomes),
    ]
    heights = [2 * _PADDING_MM + _BOX_LINE_MM * (len(heading) + len(lines)) for _, heading, lines in boxes]
    total = sum(heights) + _GAP_MM * (len(boxes) - 1) + 2 * _EDGE_MM
    with journal_figure(stem, total) as figure:
        figure.set_layout_engine("none")
        axes = figure.add_axes((0, 0, 1, 1), xlim=(0, COLUMN_MM), ylim=(total, 0))
        axes.set_axis_off()
        top = _EDGE_MM
        for (left, heading, lines), height in zip(boxes, heights, strict=True):
            axes.add_patch(Rectangle((left, top), COLUMN_MM - _EDGE_MM - left, height, fill=False, linewidth=0.6))
            for at, line in enumerate([*heading, *lines]):
                weight, y = "bold" if at < len(heading) else "normal", top + _PADDING_MM + _BOX_LINE_MM * (at + 0.5)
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


class HeatmapFigure:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._about = read_about(folder)
        self._width_um, self._height_um = (px * self._about["source_mpp"] for px in self._about["box"][2:])

    @property
    def shows(self) -> str:
        about = self._about
        return _KINDS[about["kind"]].format(about["class"])

    @property
    def caption(self) -> str:
        about = self._about
        folds = f"{agreeing(len(about['folds']), 'fold', 'folds')} {listed(about['folds'])}"
        chance = about["probabilities"].get(about["predicted"])
        sentences = (
            f"A slide with the outcome {about['label']}, bare and under a map of {percent(about['opacity'])} opacity.",
            f"{self.shows}, from {folds}, which {'trained' if about['seen_in_training'] else 'did not train'} on it.",
            f"From this image alone the model predicted {about['predicted']}"
            f"{' at its operating point' if about.get('at_operating_point') else ''}"
            f"{f', with uncalibrated probability {number(chance)}' if chance else ''}.",
            "It was chosen as one of the most extreme predictions, and is not a typical slide.",
            note_on(about),
        )
        return " ".join(filter(None, sentences))

    def save(self, stem: Path) -> None:
        aspect = self._height_um / self._width_um
        is_stacked = aspect < 0.6
        height_mm = (2 * aspect * (COLUMN_MM - 4) if is_stacked else min(aspect, 3) * (COLUMN_MM / 2 - 3)) + 20
        with journal_figure(stem, height_mm) as figure:
            bare, painted = panels = figure.subplots(*((2, 1) if is_stacked else (1, 2)))
            for axes, name in ((bare, "tissue.jpg"), (painted, "heatmap.png")):
                with Image.open(self._folder / name) as picture:
                    axes.imshow(picture, extent=(0, self._width_um, self._height_um, 0))
                axes.set_axis_off()
            self._draw_scale_bar(bare)
            if self._about["kind"] == "word":
                words = [Patch(color=np.divide(rgb, 255), label=name) for name, rgb in self._about["colours"]]
                title = f"{self.shows}, in fold {self._about['folds'][0]}"
                figure.legend(handles=words, loc="outside lower center", ncols=4, title=title, columnspacing=1)
            else:
                colours = ScalarMappable(cmap=ListedColormap(SCALE / 255))
                colours.set_clim(0, self._top_of_scale)
                figure.colorbar(colours, ax=panels, location="bottom", label=fill(self.shows, 60), aspect=30, pad=0.03)

    def data(self, pseudonym: str) -> Iterator[Row]:
        """Read the map's colours back, one patch's side apart. Places are in the slide's level-0 pixels."""
        about = self._about
        with Image.open(self._folder / "overlay.png") as picture:
            overlay = np.asarray(picture)
        (left, top, width, height), side = about["box"], about["patch_side_px"]
        xs, ys = np.meshgrid(np.arange(side / 2, width, side), np.arange(side / 2, height, side))
        pixels = overlay[(ys * overlay.shape[0] / height).astype(int), (xs * overlay.shape[1] / width).astype(int)]
        if about["kind"] == "word":
            values, colours = zip(*about["colours"], strict=True)
        else:
            values, colours = tuple(np.linspace(0, self._top_of_scale, len(SCALE)).round(3).tolist()), tuple(SCALE)
        shown = pixels[..., 3] > 0
        for x, y, nearest in zip(xs[shown], ys[shown], KDTree(colours).query(pixels[shown][:, :3])[1], strict=True):
            yield {
                "slide": pseudonym,
                "x_px": round(left + x),
                "y_px": round(top + y),
                self.shows: values[nearest],
            }

    @property
    def _top_of_scale(self) -> int:
        return 1 if self._about["kind"] == "probability" else 100

    def _draw_scale_bar(self, axes: Axes) -> None:
        lengths = (step * 10**power for power in range(7) for step in (1, 2, 5))
        length_um = max(length for length in lengths if length <= max(1, self._width_um / 3))
        label = f"{length_um // 1000} mm" if length_um >= 1000 else f"{length_um} µm"
        left, y = 0.04 * self._width_um, self._height_um - 0.04 * self._width_um
        halo = [withStroke(linewidth=1.5, foreground="white")]
        axes.add_patch(Rectangle((left, y), length_um, -self._width_um / 80, color="black", lw=0, path_effects=halo))
        plate = {"facecolor": "white", "linewidth": 0, "alpha": 0.85, "pad": 0.8}
        axes.annotate(label, (left, y), xytext=(0.8, 5), textcoords="offset points", va="bottom", bbox=plate)
