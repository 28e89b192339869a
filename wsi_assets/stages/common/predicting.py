"""Predict an experiment's slides with each fold that holds them."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import numpy as np

from wsi_assets.bags.files import mean_feature, read_bag
from wsi_assets.evaluation.auc import Floats
from wsi_assets.models.aggregator import Aggregator
from wsi_assets.stages.common.result_tables import ResultTables
from wsi_assets.stages.common.trust_fitting import Predicted
from wsi_assets.stages.experiment.scope import Example, Folds

ByFold = list[dict[Example, Floats]]


def predict(
    models: Sequence[Aggregator],
    folds: Folds,
    usable: Collection[tuple[int, str, str]],
    tables: ResultTables,
    *,
    encoder_per_fold: bool,
    on_progress: Callable[[float], None],
) -> tuple[ByFold, list[Predicted]]:
    """Read each bag once, for all folds."""
    readers: dict[Path, list[tuple[int, Example]]] = defaultdict(list)
    for fold, examples in enumerate(folds):
        for example in examples:
            if example.bag and (fold, example.cohort, example.slide_id) in usable:
                readers[example.bag.path].append((fold, example))
    predicted: ByFold = [{} for _ in models]
    slides: dict[tuple[str, str], Predicted] = {}
    for done, (path, uses) in enumerate(readers.items()):
        bag = read_bag(path)
        for fold, example in uses:
            predicted[fold][example] = probabilities = models[fold].probabilities(bag)
            if models[fold].recipe.model == "nagcn":
                tables.add_words(fold, example, models[fold].explain(bag).values[0].numpy())
            if (name := (example.cohort, example.slide_id)) not in slides:
                comparable = fold == 0 or not encoder_per_fold
                slides[name] = Predicted(example, [], mean_feature(bag) if comparable else None, len(bag))
            if example.part in {"test", "external"}:
                slides[name].unseen_by.append(probabilities)
        on_progress(done / len(readers))
    return predicted, list(slides.values())


def by_cohort_and_part(examples: tuple[Example, ...]) -> dict[tuple[str, str], list[Example]]:
    groups = defaultdict(list)
    for example in examples:
        groups[example.cohort, str(example.part)].append(example)
    return groups


def add_ensembles(tables: ResultTables, folds: Folds, predicted: ByFold) -> None:
    """Average the folds on slides that none of them saw: external cohorts, and a test set that all share."""
    groups = [by_cohort_and_part(examples) for examples in folds]
    for (cohort, part), first in groups[0].items():
        in_each_fold = [group.get((cohort, part), []) for group in groups]
        shared = len({tuple(example.slide_id for example in group) for group in in_each_fold}) == 1
        if part in {"test", "external"} and shared:
            averaged = {
                same[0]: np.mean([fold[example] for fold, example in zip(predicted, same, strict=True)], axis=0)
                for same in zip(*in_each_fold, strict=True)
                if all(example in fold for fold, example in zip(predicted, same, strict=True))
            }
            tables.add_ensemble({"cohort": cohort, "part": part}, first, averaged)
