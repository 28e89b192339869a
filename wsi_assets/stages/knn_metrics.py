"""Judge an experiment's encoder by nearest neighbours, fold by fold, at patch, slide and patient level."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl
import torch

from wsi_assets.bags.files import read_bag
from wsi_assets.cohorts.targets import patient_label
from wsi_assets.errors import Status
from wsi_assets.evaluation.auc import Floats
from wsi_assets.evaluation.knn import PatchBank, knn_metrics
from wsi_assets.models.aggregator import best_device
from wsi_assets.models.codebook import sample_patches
from wsi_assets.stages.bag_files import reading_bags
from wsi_assets.stages.experiment_inputs import read_inputs
from wsi_assets.stages.input_checks import require_sound
from wsi_assets.stages.orders import Example, KnnOrder
from wsi_assets.store.artifacts import Draft, Summary

_BANK_BYTES = 2 << 30


def make(order: KnnOrder, draft: Draft) -> Summary:
    require_sound(inputs := read_inputs(order.inputs))
    torch.set_num_threads(draft.cores)
    figures: list[dict[str, Any]] = []
    confusion: list[dict[str, Any]] = []
    for fold, examples in enumerate(order.folds):
        usable = inputs.filter(fold=fold, status=Status.OK.value)
        sizes = {(cohort, slide_id): size for cohort, slide_id, size in usable["cohort", "slide_id", "patches"].rows()}
        groups = defaultdict(list)
        for example in examples:
            if example.label is not None:
                groups[example.cohort, str(example.part)].append(example)
        training = [one for one in examples if one.part == "train" and (one.cohort, one.slide_id) in sizes]
        bank = _bank(training, [sizes[one.cohort, one.slide_id] for one in training], order.classes)
        for (cohort, part), group in groups.items():
            if part == "train" or not (queries := [one for one in group if (cohort, one.slide_id) in sizes]):
                continue
            for level, labels, votes in _levels(queries, [bank.votes(_read(one)) for one in queries], order):
                where = {"fold": fold, "cohort": cohort, "part": part, "level": level}
                figures.append(where | {"excluded": len(group) - len(queries)} | knn_metrics(labels, votes))
                confusion += [
                    where | {"label": order.classes[label], "predicted": order.classes[predicted], "count": count}
                    for (label, predicted), count in Counter(zip(labels, votes.argmax(axis=1), strict=True)).items()
                ]
        draft.report((fold + 1) / len(order.folds))
    if figures:
        pl.DataFrame(figures, infer_schema_length=None).write_parquet(draft.folder / order.main_file)
        pl.DataFrame(confusion).write_parquet(draft.folder / "knn_confusion.parquet")
    tested = defaultdict(list)
    for row in figures:
        if row["part"] == "test":
            tested[f"test_{row['level']}_accuracy"].append(row["accuracy"])
    return {name: float(np.mean(accuracies)) for name, accuracies in tested.items()}


def _read(example: Example) -> torch.Tensor:
    assert example.bag is not None
    with reading_bags():
        return read_bag(example.bag.path)


def _bank(training: Sequence[Example], sizes: Sequence[int], classes: Sequence[str]) -> PatchBank:
    sample = sample_patches(
        lambda index: _read(training[index]), sizes, np.random.default_rng(0), max_bytes=_BANK_BYTES
    )
    labels = torch.tensor([classes.index(str(example.label)) for example in training])[sample.origins[:, 0]]
    return PatchBank(sample.features.to(best_device()), labels.to(best_device()), len(classes))


def _levels(slides: Sequence[Example], votes: Sequence[Floats], order: KnnOrder) -> Iterator[tuple[str, Any, Floats]]:
    """A slide or a patient is the mean of all its patches."""
    labels = np.array([order.classes.index(str(slide.label)) for slide in slides])
    yield "patch", labels.repeat(list(map(len, votes))), np.concatenate(votes)
    yield "slide", labels, np.array([own.mean(axis=0) for own in votes])
    slides_of = defaultdict(list)
    for index, slide in enumerate(slides):
        slides_of[slide.case_id].append(index)
    patient_labels = [
        patient_label([str(slides[index].label) for index in own], order.classes, subtyping=order.subtyping)
        for own in slides_of.values()
    ]
    pooled = [np.concatenate([votes[index] for index in own]).mean(axis=0) for own in slides_of.values()]
    yield "patient", np.array([order.classes.index(label) for label in patient_labels]), np.array(pooled)
