"""Score a slide's patches, and then overlapping windows, with one fold or several."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import product
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from wsi_assets.encoders.encoder import REGION_PX, Encoder, Features
from wsi_assets.encoders.feeding import encode_patches
from wsi_assets.errors import StudyError
from wsi_assets.evaluation.weighted import calls_of_folds
from wsi_assets.heatmaps.painting import Binary, Coords, Grid, Values, percentiles
from wsi_assets.models.aggregator import Aggregator
from wsi_assets.models.catalog import row_of
from wsi_assets.recipes import HeatmapSettings
from wsi_assets.slides.mask import TissueMask
from wsi_assets.slides.patches import PatchBag
from wsi_assets.slides.slide import Box, Slide

_MARGIN_CELLS = 8
"""How far a ResNet's cell sees. Cells nearer than this to a region's edge are dropped, so regions meet with no seam."""
_BAND_REGIONS = 16
_Windows = Iterator[tuple[Coords, Coords, Features]]
"""The rows, the columns and the features of a grid's windows, some at a time."""
_AS_PERCENTILES = ("attention", "prediction")
_FEWEST_CELLS = 7
_CONTRARY_BELOW, _FEWEST_TO_JUDGE = -0.3, 10


def window_features(slide: Slide, grid: Grid, wanted: Binary, encoder: Encoder) -> _Windows:
    """Share one convolution between the wanted windows. The grid's step is the network's stride."""
    span = round(grid.side_px / grid.step_px)
    region_cells = REGION_PX * span // encoder.blueprint.input_px
    core = region_cells - 2 * _MARGIN_CELLS

    @lru_cache(2 * _BAND_REGIONS + 3)
    def feature_map(row: int, column: int) -> Features:
        corner = np.add(grid.origin, (np.array([column, row]) * core - _MARGIN_CELLS) * grid.step_px)
        region = PatchBag(np.round(corner[None]).astype(np.int64), region_cells * grid.step_px, 0)
        cells = encoder(region.read(slide, 0, size_px=REGION_PX)[None])[0]
        return np.array(cells[_MARGIN_CELLS:-_MARGIN_CELLS, _MARGIN_CELLS:-_MARGIN_CELLS])

    blocks = product(*(range(-(-length // core)) for length in wanted.shape))
    # Down one band of columns at a time, so that a region is still cached when the next row needs it.
    for row, column in sorted(blocks, key=lambda block: (block[1] // _BAND_REGIONS, block)):
        rows, columns = np.nonzero(wanted[row * core : (row + 1) * core, column * core : (column + 1) * core])
        if len(rows) == 0:
            continue
        height, width = rows.max() + span, columns.max() + span
        canvas = np.zeros((height + 1, width + 1, feature_map(row, column).shape[2]), np.float32)
        for top, left in product(range(0, height, core), range(0, width, core)):
            cells = feature_map(row + top // core, column + left // core)[: height - top, : width - left]
            canvas[1 + top : 1 + top + core, 1 + left : 1 + left + core] = cells
        yield row * core + rows, column * core + columns, _box_means(canvas, span)[rows, columns]


def _exact_features(slide: Slide, grid: Grid, wanted: Binary, encoder: Encoder, *, cores: int) -> _Windows:
    """Encode each of the wanted windows alone, a row at a time."""
    for row in np.flatnonzero(wanted.any(axis=1)):
        columns = np.flatnonzero(wanted[row])
        rows = np.full_like(columns, row)
        coords = np.round(np.column_stack([grid.corners(0)[columns], grid.corners(1)[rows]])).astype(np.int64)
        batches = list(encode_patches(slide, PatchBag(coords, grid.side_px, 0), encoder, cores=cores))
        yield rows, columns, np.concatenate(batches)


def _box_means(canvas: Features, span: int) -> Features:
    """Average over every square of `span` cells.

    The canvas starts with a row and a column of zeros, and is overwritten.
    """
    for _ in range(2):
        for line in range(1, len(canvas)):  # Several times faster than cumsum on an outer axis.
            canvas[line] += canvas[line - 1]
        canvas = (canvas[span:] - canvas[:-span]).swapaxes(0, 1)
    return canvas / np.float32(span**2)


class Encoding(NamedTuple):
    load: Callable[[bool], Encoder]
    """Takes whether it should give feature maps."""
    stride_px: Callable[[], int | None]
    input_px: int


class FoldGroup(NamedTuple):
    """The folds that read one encoder, and the slide's stored features from it."""

    networks: Sequence[Aggregator]
    features: torch.Tensor
    encoding: Encoding | None = None
    """None for a bag made elsewhere."""
    coords_um: torch.Tensor | None = None

    @property
    def encoder(self) -> Encoding:
        assert self.encoding is not None
        return self.encoding


@dataclass(frozen=True)
class Heat:
    """A slide's scored windows, and a value for each patch of its bag.

    Attention and predicted numbers are percentiles within each field.
    """

    kind: str
    grids: list[Grid]
    patches: Values
    method: Literal["plain", "exact", "shared"] = "plain"
    overlap: float = 0.0


class PatchScorer:
    """One number per patch for one class, as the mean over folds."""

    def __init__(self, groups: Sequence[FoldGroup], class_index: int, *, votes: bool = False) -> None:
        self.groups = groups
        self._class = class_index
        self._votes = votes
        self._scales: dict[Aggregator, tuple[float, float]] = {}
        first, coords = groups[0].networks[0], groups[0].coords_um
        self.kind = first.explain(groups[0].features[:1], None if coords is None else coords[:1], votes=votes).kind
        self.takes_windows = self.kind != "word" and not first.reads_whole_bag
        self.patches = np.sum([self(group, group.features) for group in groups], axis=0)

    def __call__(self, group: FoldGroup, features: torch.Tensor) -> Values:
        """Return the group's share of the mean."""
        total = np.zeros(len(features), np.float32)
        for network in group.networks:
            if network.reads_whole_bag:
                pieces = [network.explain(features, group.coords_um, votes=self._votes)]
            else:
                pieces = [network.explain(some, votes=self._votes) for some in features.split(8192)]
            values = torch.cat([piece.values[self._class] for piece in pieces]).numpy()
            if self.kind == "attention":  # Each fold's has a scale of its own, which the slide's patches set.
                centre, spread = self._scales.setdefault(network, (values.mean(), values.std() + 1e-12))
                values = (values - centre) / spread
            total += values
        return total / np.float32(sum(len(group.networks) for group in self.groups))


class ScoredSlide(NamedTuple):
    heat: Heat
    scorer: PatchScorer
    slide: Slide
    bag: PatchBag
    mask: TissueMask
    about: dict[str, Any]
    """For `heatmap.json`."""


def predict_and_score(
    groups: list[FoldGroup], folds: list[int], settings: HeatmapSettings, thresholds: Sequence[float]
) -> tuple[PatchScorer, dict[str, Any]]:
    """Predict the slide, and return a scorer of its patches for the class to show, with what the heatmap will say."""
    recipe = groups[0].networks[0].recipe
    by_fold = np.array([one.prediction(group.features, group.coords_um) for group in groups for one in group.networks])
    mean = by_fold.mean(axis=0)
    if classes := recipe.classes:
        called = calls_of_folds(by_fold, [thresholds[fold] for fold in folds]) if thresholds else mean.argmax()
        predicted, probabilities = classes[int(called)], dict(zip(classes, mean.tolist(), strict=True))
        shown = settings.class_name or predicted
    else:
        shown, probabilities = str(groups[0].networks[0].objective.quantity), {}
        predicted = f"{shown} {mean.item():.3g}"
    if row_of(recipe).draws == "words":  # Each fold numbers its words in its own way.
        groups, folds = [groups[0]._replace(networks=groups[0].networks[:1])], folds[:1]
    scorer, contrary = choose_scorer(groups, classes.index(shown) if classes else 0, settings.show)
    return scorer, {
        "predicted": predicted,
        "probabilities": probabilities,
        "class": shown,
        "folds": folds,
        "contrary_attention": bool(contrary),
        **({"at_operating_point": True} if thresholds else {}),
    }


def choose_scorer(groups: Sequence[FoldGroup], class_index: int, show: str) -> tuple[PatchScorer, bool]:
    """Return the scorer, and whether it gives probabilities because attention proved contrary.

    Nothing makes a class's attention go to that class: a model may just as well learn to look for what rules it out.
    """
    scorer = PatchScorer(groups, class_index, votes=show == "probability")
    task = groups[0].networks[0].recipe.task  # Detection attends to the positive, and an outcome to either end.
    looks_for_it = task == "subtyping" or (task == "detection" and class_index == 1)
    if show != "auto" or scorer.kind != "attention" or len(scorer.patches) < _FEWEST_TO_JUDGE or not looks_for_it:
        return scorer, False
    votes = PatchScorer(groups, class_index, votes=True)
    ranks = [percentiles(values, values) for values in (scorer.patches, votes.patches)]
    contrary = min(map(np.ptp, ranks)) > 0 and np.ravel(np.corrcoef(ranks))[1] < _CONTRARY_BELOW
    return (votes, True) if contrary else (scorer, False)


def plain_heat(scorer: PatchScorer, bag: PatchBag, mask: TissueMask) -> Heat:
    grids, patches = [], scorer.patches.copy()
    for _, own in _by_field(bag, mask):
        if scorer.kind in _AS_PERCENTILES:
            patches[own] = percentiles(patches[own], patches[own])
        grid = Grid.around(bag.coords[own], side_px=bag.side_px, step_px=bag.step_px, margin_px=bag.step_px)
        grid.values[grid.cells_of(bag.coords[own])] = patches[own]
        grids.append(grid.apart() if scorer.kind == "word" else grid)
    return Heat(scorer.kind, grids, patches, overlap=bag.overlap)


def fine_heat(
    scorer: PatchScorer,
    slide: Slide,
    bag: PatchBag,
    mask: TissueMask,
    settings: HeatmapSettings,
    *,
    cores: int,
    on_progress: Callable[[float], object],
    is_sample: bool = False,
) -> Heat:
    input_px = scorer.groups[0].encoder.input_px
    step_px = max(1, int(input_px * (1 - settings.overlap) + 1e-6))
    stride_px = _stride_to_use(scorer.groups[0].encoder, bag, step_px, settings)
    cell_px = stride_px or step_px
    nth = max(1, round(step_px / cell_px))
    overlap, scale, grids = 1 - nth * cell_px / input_px, bag.side_px / input_px, []
    features_of = window_features if stride_px else partial(_exact_features, cores=cores)
    for field, own in _by_field(bag, mask):
        reached = _with_corners_of(field, bag.coords[own], bag.side_px) if is_sample else bag.coords[own]
        grid = Grid.around(reached, side_px=bag.side_px, step_px=cell_px * scale, margin_px=bag.side_px)
        shown = grid.every(nth).on_tissue(mask, overlap=overlap, within=Box(*settings.roi) if settings.roi else field)
        if not shown.any():
            continue
        wanted, at_patches = np.zeros(grid.values.shape, bool), grid.cells_of(bag.coords[own])
        wanted[::nth, ::nth] = shown
        if stride_px:  # Shared features differ a little from stored ones, so the patches are scored from them too.
            wanted[at_patches] = True
        grid.values[wanted] = 0
        done, total = 0, np.count_nonzero(wanted) * len(scorer.groups)
        for group in scorer.groups:
            for rows, columns, features in features_of(slide, grid, wanted, group.encoder.load(bool(stride_px))):
                grid.values[rows, columns] += scorer(group, torch.from_numpy(features))
                done += len(rows)
                on_progress(done / total)
        reference = np.sort(grid.values[at_patches] if stride_px else scorer.patches[own])
        grid = grid.every(nth)
        grid.values[~shown] = np.nan
        if scorer.kind in _AS_PERCENTILES:
            for row in grid.values:
                row[:] = percentiles(row, reference)
        grids.append(grid)
    plain = plain_heat(scorer, bag, mask)
    return replace(plain, grids=grids, method="shared" if stride_px else "exact", overlap=overlap) if grids else plain


def _with_corners_of(field: Box, coords: Coords, side_px: float) -> Coords:
    """Add two patches, in line with the others, at the field's corners. A sample need not reach all the tissue."""
    sides = (np.array([field[:2], np.add(field[:2], field[2:])]) - coords[0]) // side_px
    return np.concatenate([coords, coords[0] + np.round(sides * side_px).astype(np.int64)])


def _stride_to_use(encoding: Encoding, bag: PatchBag, step_px: int, settings: HeatmapSettings) -> int | None:
    """Return the encoder's stride if windows are to share one convolution, or None if each is to be encoded alone."""
    stride_px, input_px = None if settings.method == "exact" else encoding.stride_px(), encoding.input_px
    if settings.method == "shared" and stride_px is None:
        raise StudyError("This encoder is not purely convolutional, so it cannot share work. Use --method exact.")
    if settings.method == "shared" or stride_px is None:
        return stride_px
    if input_px < _FEWEST_CELLS * stride_px:  # Such a window is all edge, and unlike its shared features.
        return None
    # The reference needs the whole slide convolved, so a small region is cheaper window by window.
    regions = max(1, len(bag) * (input_px // stride_px) ** 2 / (REGION_PX // stride_px - 2 * _MARGIN_CELLS) ** 2)
    patches_shown = min(len(bag), settings.roi[2] * settings.roi[3] / bag.side_px**2) if settings.roi else len(bag)
    windows = patches_shown * (input_px / step_px) ** 2
    return stride_px if regions * (REGION_PX / input_px) ** 2 < windows else None


def _by_field(bag: PatchBag, mask: TissueMask) -> list[tuple[Box, Binary]]:
    """Pair each field that has patches with those. Photographs lie side by side, so a patch's x tells its field."""
    fields = np.searchsorted([field.x for field in mask.fields[1:]], bag.coords[:, 0], side="right")
    return [(mask.fields[index], fields == index) for index in np.unique(fields)]
