"""A stored heatmap beside its bare tissue, with a colour bar, a scale bar and what it shows."""

from collections.abc import Iterator
from pathlib import Path
from textwrap import fill

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch, Rectangle
from matplotlib.patheffects import withStroke
from PIL import Image
from scipy.spatial import KDTree

from wsi_assets.heatmaps.painting import SCALE
from wsi_assets.plurals import agreeing
from wsi_assets.reports.paper.style import COLUMN_MM, journal_figure
from wsi_assets.reports.rows import Row
from wsi_assets.reports.slide_page import note_on, read_about
from wsi_assets.reports.wording import listed, number, percent

_KINDS = {
    "attention": "Attention for {}, as a percentile within the slide",
    "probability": "Each patch's own probability of {}",
    "prediction": "Each patch's own {}, as a percentile within the slide",
    "word": "Each patch's visual word",
}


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
