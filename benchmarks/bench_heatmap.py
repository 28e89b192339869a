"""The finest heatmap by shared convolution, against encoding the same windows one by one."""

import time

import numpy as np
import torch
from common import call
from glas_layouts import big_slide, layouts_study
from scipy.stats import spearmanr

from wsi_assets import machine
from wsi_assets.encoders.feeding import encode_patches
from wsi_assets.engine.workers import perform
from wsi_assets.heatmaps.scoring import fine_heat
from wsi_assets.operations.opening import open_live_study
from wsi_assets.pipeline.registry import with_needs
from wsi_assets.recipes import HeatmapSettings
from wsi_assets.serving.scorer import NamedFiles
from wsi_assets.slides.patches import PatchBag

SAMPLE, CELLS_PER_REGION = 1000, 48
FINEST = HeatmapSettings(overlap=0.95)

call(study := layouts_study(), "run", quietly=True)
model, cores = open_live_study(study).versions("glas").load(1), machine.cores()
heatmap = NamedFiles(study / "store", model).scope(big_slide(8, 10)).heatmap(HeatmapSettings(show="attention"))
*encoding, _ = with_needs([heatmap.task])
for step in encoding:
    perform(step)

with heatmap.inputs.scored(cores=cores) as (_, scorer, slide, bag, mask, _):
    (group,) = scorer.groups
    group.encoder.load(True), group.encoder.stride_px()  # Neither side is timed while it loads.
    started = time.perf_counter()
    heat = fine_heat(scorer, slide, bag, mask, FINEST, cores=cores, on_progress=id)
    shared_seconds, (grid,) = time.perf_counter() - started, heat.grids

    cells = np.argwhere(~np.isnan(grid.values))
    rows, columns = cells[np.sort(np.random.default_rng(0).choice(len(cells), SAMPLE, replace=False))].T
    windows = PatchBag(np.stack([grid.corners(0)[columns], grid.corners(1)[rows]], axis=1).astype(int), bag.side_px, 0)
    encoder, started = group.encoder.load(False), time.perf_counter()
    exact = scorer(group, torch.from_numpy(np.concatenate(list(encode_patches(slide, windows, encoder, cores=cores)))))
    exact_seconds = (time.perf_counter() - started) * len(cells) / SAMPLE

print(f"{len(cells)} windows over {len(bag)} patches, at {heat.overlap:.2%}: {shared_seconds:.1f} s ({heat.method}).")
print(f"One by one, from a sample of {SAMPLE}: {exact_seconds:.0f} s. Ratio {exact_seconds / shared_seconds:.0f}.")
print(f"Spearman correlation on that sample: {spearmanr(exact, grid.values[rows, columns]).statistic:.3f}.")
steps = np.abs(np.diff(grid.values, axis=1))
# The step to the first window that reaches into a new region.
entering = (np.arange(steps.shape[1]) + 16) % CELLS_PER_REGION == 0
seam = np.nanmean(steps[:, entering]) / np.nanmean(steps)
print(f"Mean step between neighbours, at a region's edge against everywhere: {seam:.2f}.")
