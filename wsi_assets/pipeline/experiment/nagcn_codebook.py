"""Find a fold's visual words among its training slides, and save a few patches that show each."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Self

import numpy as np
import polars as pl

from wsi_assets.digests import random_seed
from wsi_assets.doubts import Doubt
from wsi_assets.drafts import Json
from wsi_assets.engine.artifacts import Draft
from wsi_assets.engine.sources import SourceFile, reading_bags, staged
from wsi_assets.engine.stage import AnyOutput, Called, Gate, Output, Stage, Unkeyed
from wsi_assets.errors import UnusableSlideError
from wsi_assets.pipeline.experiment.experiment_inputs import ExperimentInputsStage, bag_sizes, sound_inputs
from wsi_assets.pipeline.experiment.scope import FoldScope, LabelledBag
from wsi_assets.pipeline.slide.features import BagFile

if TYPE_CHECKING:
    import torch

    from wsi_assets.models.nagcn import PatchSample

_EXAMPLES, _EXAMPLE_PX = 4, 128


class NagcnCodebookStage(Stage[Json]):
    """One fold's visual words, from its training slides only, with example patches."""

    name, per, group, main_file = "nagcn_codebook", FoldScope, "experiments", "codebook.safetensors"
    tables = ("word_examples",)
    path_columns = ("picture",)
    illustrations = ("*.jpg", "word_examples.parquet")
    runs_on_cluster = True

    inputs: Annotated[Output[ExperimentInputsStage], Gate()]
    fold: int
    bags: Annotated[tuple[LabelledBag, ...], Called("labels or splits")]
    slides: Annotated[Mapping[str, SourceFile], Called("labels or splits")]
    words: Annotated[int | None, Called("model settings")]
    seed: Annotated[int, Called("model settings")]
    threads: Annotated[int, Unkeyed("A study keeps its results on another machine.")]

    @classmethod
    def of(cls, fold: FoldScope) -> Self:
        experiment, bags = fold.experiment, fold.bags("train")
        located = experiment.cohorts[0].located
        return cls(
            inputs=experiment.output(ExperimentInputsStage.of),
            fold=fold.number,
            bags=bags,
            slides={one.slide_id: located[one.slide_id].file for one in bags if isinstance(one.bag, Output)},
            words=experiment.recipe.nagcn.words,
            seed=experiment.recipe.training.seed,
            threads=fold.threads,
        )

    def cores(self) -> int:
        return self.threads

    def read_from_gates(self, gates: Sequence[AnyOutput]) -> object:
        return bag_sizes(self.inputs, self.fold, "train")

    def make(self, draft: Draft) -> Json:
        import torch
        from safetensors.torch import save_file
        from threadpoolctl import threadpool_limits

        from wsi_assets.bags.files import read_bag
        from wsi_assets.models.nagcn import fit_codebook, sample_patches, words_for

        sound_inputs(self.inputs)
        sizes = bag_sizes(self.inputs, self.fold, "train")
        bags = {one.slide_id: one.bag for one in self.bags if one.bag and one.slide_id in sizes}
        slide_ids, seed = list(bags), random_seed(self.seed, self.fold)

        def read(index: int) -> torch.Tensor:
            draft.report(0.8 * index / len(bags))
            return read_bag(bags[slide_ids[index]].path)

        with reading_bags():
            sample = sample_patches(read, list(sizes.values()), np.random.default_rng(seed))
        torch.set_num_threads(draft.cores)
        with threadpool_limits(draft.cores):
            codebook = fit_codebook(sample.features, self.words or words_for(list(sizes.values())), seed=seed)
        save_file({"codebook": codebook}, draft.folder / self.main_file)
        examples = list(_examples(sample, codebook, slide_ids))
        for row in sorted(examples, key=lambda row: row["slide_id"]):  # A remote slide is then staged once.
            row |= self._picture(row, bags[row["slide_id"]], draft)
        pl.DataFrame(examples, infer_schema_length=None).write_parquet(draft.folder / "word_examples.parquet")
        return {"words": len(codebook), "train_slides": len(bags), "sampled_patches": len(sample.features)}

    def _picture(self, example: dict[str, Any], bag: BagFile, draft: Draft) -> dict[str, Any]:
        from PIL import Image

        from wsi_assets.bags.files import read_placement

        if (patches := read_placement(bag.path, source_mpp=None)) is None:
            return {}
        where = dict(zip("xy", patches.coords[example["patch"]].tolist(), strict=True))
        if (source := self.slides.get(example["slide_id"])) is None:
            return where
        name = f"word_{example['word']}_{example['rank']}.jpg"
        try:
            with staged([source]), source.open() as slide:
                Image.fromarray(patches.read(slide, example["patch"], size_px=_EXAMPLE_PX)).save(draft.folder / name)
        except (OSError, UnusableSlideError):  # Training needs only the features, so it must not wait for a slide.
            draft.warnings[Doubt.NO_PICTURE] = "Some words have no picture, since their slides could not be read."
            draft.lacking |= set() if source.is_reachable() else {source.fingerprint}
            return where
        return where | {"picture": name}


def _examples(sample: "PatchSample", codebook: "torch.Tensor", slide_ids: list[str]) -> Iterator[dict[str, Any]]:
    """Yield the patches nearest to each word, each from another slide."""
    from wsi_assets.models.nagcn import nearest_words

    words = nearest_words(sample.features, codebook)
    for word, centre in enumerate(codebook):
        members = (words == word).nonzero()[:, 0]
        nearest_first = sample.origins[members[(sample.features[members] - centre).norm(dim=1).argsort()].numpy()]
        _, firsts = np.unique(nearest_first[:, 0], return_index=True)
        for rank, (slide, patch) in enumerate(nearest_first[np.sort(firsts)[:_EXAMPLES]].tolist(), start=1):
            yield {"word": word, "rank": rank, "slide_id": slide_ids[slide], "patch": patch}
