"""Work out what an experiment's pages need beyond its tables: PCA views, heatmaps of telling slides, its methods."""

import json
import shutil
from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl
import torch
from sklearn.decomposition import PCA

from wsi_assets.bags.files import read_bag
from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.models.aggregator import Aggregator
from wsi_assets.models.checkpoints import load_model
from wsi_assets.reports.methods import methods_paragraph
from wsi_assets.stages.bag_files import reading_bags
from wsi_assets.stages.experiment_inputs import read_inputs
from wsi_assets.stages.heatmap import draw
from wsi_assets.stages.orders import FoldOrder, ReportOrder
from wsi_assets.store.artifacts import Draft, Summary

_PATCH_SHARE, _FEWEST_PATCHES, _MOST_PATCHES = 0.02, 1000, 5000
_ERRORS, _RIGHT_PER_CLASS = 6, 1
Row = dict[str, Any]


def make(order: ReportOrder, draft: Draft) -> Summary:
    torch.set_num_threads(draft.cores)
    inputs = read_inputs(order.inputs)
    usable = inputs.filter(status=Status.OK.value)
    provenance = json.loads(usable["provenance"][0])
    own = inputs.remove(part="external").unique("slide_id")
    counts = {
        "slides": len(own),
        "patients": own["case_id"].n_unique(),
        "excluded": len(own.remove(status=Status.OK.value)),
    }
    model = load_model(order.checkpoint.folder / FoldOrder.main_file)  # Its recipe leaves nothing to the data.
    text = methods_paragraph(model.recipe, provenance, {**order.facts, **counts})
    with reading_bags():
        tables = {"methods": [{"text": text}], **_pca_views(order, model, usable.filter(fold=0).remove(part="train"))}
    tables["heatmaps"] = list(_heatmaps(order, draft))
    for name, rows in tables.items():
        if rows:
            pl.DataFrame(rows, infer_schema_length=None).write_parquet(draft.folder / f"{name}.parquet")
    return {"heatmaps": len(tables["heatmaps"]), "open": "reports/index.html"}


def _pca_views(order: ReportOrder, model: Aggregator, held_out: pl.DataFrame) -> dict[str, list[Row]]:
    """Each fold has a space of its own, so the views show the first."""
    rng = np.random.default_rng(0)
    bags = {(example.cohort, example.slide_id): example.bag for example in order.examples}
    total = max(1, int(held_out["patches"].sum()))
    share = np.clip(_PATCH_SHARE, _FEWEST_PATCHES / total, _MOST_PATCHES / total)
    points: dict[str, list[tuple[Row, torch.Tensor]]] = {"pca_slides": [], "pca_patches": []}
    for row in held_out["cohort", "slide_id", "part", "label"].iter_rows(named=True):
        if bag := bags[row["cohort"], row["slide_id"]]:
            slide, patches, calls = model.embed(read_bag(bag.path))
            points["pca_slides"].append((row, slide))
            chosen = np.flatnonzero(rng.random(len(patches)) < share).tolist()
            points["pca_patches"] += [(row | {"patch": at, "called": calls[at]}, patches[at].clone()) for at in chosen]
    views = {}
    for name, own in points.items():
        if len(own) > 2:
            projected = PCA(2, random_state=0).fit_transform(torch.stack([vector for _, vector in own]).numpy())
            views[name] = [row | {"x": x, "y": y} for (row, _), (x, y) in zip(own, projected.tolist(), strict=True)]
    return views


def _heatmaps(order: ReportOrder, draft: Draft) -> Iterator[Row]:
    """Draw the most confident errors, and each class's most confident success."""
    tested = pl.read_parquet(order.metrics.folder / "predictions.parquet", glob=False)
    tested = tested.filter(pl.col("part").is_in(["test", "external"])).sort(
        "confidence", descending=True, maintain_order=True
    )
    tested = tested.drop_nulls("label").unique(["cohort", "slide_id"], keep="first", maintain_order=True)
    right = pl.col("predicted") == pl.col("label")
    best = tested.filter(right).filter(pl.int_range(pl.len()).over("label") < _RIGHT_PER_CLASS)
    for number, row in enumerate(pl.concat([tested.remove(right).head(_ERRORS), best]).iter_rows(named=True)):
        heatmap = order.heatmaps.get((row["cohort"], row["slide_id"]))
        if heatmap and heatmap.slide.path.exists():
            (folder := draft.folder / f"heatmap_{number}").mkdir()
            try:
                draw(heatmap, folder, cores=draft.cores)
            except UnusableSlideError:  # Damage to a coarse level must not cost the whole report.
                shutil.rmtree(folder)
                continue
            path = draft.artifact.path_in_study(f"{folder.name}/heatmap.png")
            yield {"cohort": row["cohort"], "slide_id": row["slide_id"], "path": path}
