"""Find a fold's visual words among its training slides, and save a few patches that show each."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl
import torch
from PIL import Image
from safetensors.torch import save_file
from threadpoolctl import threadpool_limits

from wsi_assets.bags.files import read_bag
from wsi_assets.bags.origins import read_placement
from wsi_assets.digests import random_seed
from wsi_assets.errors import UnusableSlideError
from wsi_assets.models.codebook import Sample, fit_codebook, nearest_words, sample_patches, words_for
from wsi_assets.slides.patch_bag import PatchBag
from wsi_assets.stages.bag_files import reading_bags
from wsi_assets.stages.experiment_inputs import read_inputs, training_sizes
from wsi_assets.stages.input_checks import require_sound
from wsi_assets.stages.orders import Bag, CodebookOrder
from wsi_assets.stages.sources import open_source
from wsi_assets.store.artifacts import Draft, Summary

_EXAMPLES, _EXAMPLE_PX = 4, 128


def make(order: CodebookOrder, draft: Draft) -> Summary:
    require_sound(inputs := read_inputs(order.inputs))
    sizes = training_sizes(inputs, order.fold)
    bags = {example.slide_id: example.bag for example in order.examples if example.bag and example.slide_id in sizes}
    slide_ids, seed = list(bags), random_seed(order.seed, order.fold)

    def read(index: int) -> torch.Tensor:
        draft.report(0.8 * index / len(bags))
        return read_bag(bags[slide_ids[index]].path)

    with reading_bags():
        sample = sample_patches(read, list(sizes.values()), np.random.default_rng(seed))
    torch.set_num_threads(draft.cores)
    with threadpool_limits(draft.cores):
        codebook = fit_codebook(sample.features, order.words or words_for(list(sizes.values())), seed=seed)
    save_file({"codebook": codebook}, draft.folder / order.main_file)
    examples = [
        row | _picture(row, bags[row["slide_id"]], order, draft) for row in _examples(sample, codebook, slide_ids)
    ]
    pl.DataFrame(examples, infer_schema_length=None).write_parquet(draft.folder / "word_examples.parquet")
    return {"words": len(codebook), "train_slides": len(bags), "sampled_patches": len(sample.features)}


def _examples(sample: Sample, codebook: torch.Tensor, slide_ids: list[str]) -> Iterator[dict[str, Any]]:
    """Yield the patches nearest to each word, each from another slide."""
    words = nearest_words(sample.features, codebook)
    for word, centre in enumerate(codebook):
        members = (words == word).nonzero()[:, 0]
        nearest_first = sample.origins[members[(sample.features[members] - centre).norm(dim=1).argsort()].numpy()]
        _, firsts = np.unique(nearest_first[:, 0], return_index=True)
        for rank, (slide, patch) in enumerate(nearest_first[np.sort(firsts)[:_EXAMPLES]].tolist(), start=1):
            yield {"word": word, "rank": rank, "slide_id": slide_ids[slide], "patch": patch}


def _picture(example: dict[str, Any], bag: Bag, order: CodebookOrder, draft: Draft) -> dict[str, Any]:
    if bag.features is None:
        placed = read_placement(bag.path, source_mpp=None)
        return dict(zip("xy", placed.coords[example["patch"]].tolist(), strict=True)) if placed else {}
    patches, name = PatchBag.load(bag.path), f"word_{example['word']}_{example['rank']}.jpg"
    where = dict(zip("xy", patches.coords[example["patch"]].tolist(), strict=True))
    try:
        with open_source(order.slides[example["slide_id"]]) as slide:
            Image.fromarray(patches.read(slide, example["patch"], size_px=_EXAMPLE_PX)).save(draft.folder / name)
    except (OSError, UnusableSlideError):  # Training needs only the features, so it must not wait for a slide.
        return where
    return where | {"picture": draft.artifact.path_in_study(name)}
