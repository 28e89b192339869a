"""Predict every slide with every fold that holds it, and save the result tables, a plot and what to trust."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import polars as pl
import torch

from wsi_assets.bags.files import mean_feature, read_bag
from wsi_assets.evaluation.auc import Floats
from wsi_assets.evaluation.plots import save_overview
from wsi_assets.models.checkpoints import load_model
from wsi_assets.stages.bag_files import reading_bags
from wsi_assets.stages.experiment_inputs import read_inputs, usable_slides
from wsi_assets.stages.orders import Example, FoldOrder, MetricsOrder
from wsi_assets.stages.result_tables import ResultTables
from wsi_assets.stages.trust_fitting import Predicted, fit_trust, judge_trust
from wsi_assets.store.artifacts import Draft, Summary

ByFold = list[dict[Example, Floats]]


def make(order: MetricsOrder, draft: Draft) -> Summary:
    tables = ResultTables(order.recipe)
    predicted, slides = _predict(order, tables, draft)
    tested = []
    for fold, examples in enumerate(order.folds):
        for (cohort, part), group in _by_cohort_and_part(examples).items():
            predictions = tables.add_fold({"fold": fold, "cohort": cohort, "part": part}, group, predicted[fold])
            if part == "test":
                tested.append(predictions)
    _add_ensembles(tables, order, predicted)

    own, external = ([one for one in slides if (one.example.part == "external") == side] for side in (False, True))
    trust = fit_trust(own, order.recipe.classes, coverage=order.coverage)
    trust.save(draft.folder)
    tables.rows.update(judge_trust(trust, external, order.recipe.classes))
    tables.save(draft.folder)

    curves = [pl.read_parquet(fold.folder / "training_curves.parquet", glob=False) for fold in order.checkpoints]
    save_overview(tested, [curve.to_dict(as_series=False) for curve in curves], draft.folder / "plot.png")
    aucs = [row["auc"] for row in tables.rows["fold_metrics"] if row["part"] == "test" and row["auc"] is not None]
    return {
        "folds": len(order.folds),
        "test_auc_mean": float(np.mean(aucs)) if aucs else None,
        "test_auc_sd": float(np.std(aucs, ddof=1)) if len(aucs) > 1 else None,
    }


def _predict(order: MetricsOrder, tables: ResultTables, draft: Draft) -> tuple[ByFold, list[Predicted]]:
    """Read each bag once, for all folds."""
    torch.set_num_threads(draft.cores)
    models = [load_model(checkpoint.folder / FoldOrder.main_file) for checkpoint in order.checkpoints]
    usable = usable_slides(read_inputs(order.inputs))
    readers: dict[Path, list[tuple[int, Example]]] = defaultdict(list)
    for fold, examples in enumerate(order.folds):
        for example in examples:
            if example.bag and (fold, example.cohort, example.slide_id) in usable:
                readers[example.bag.path].append((fold, example))
    predicted: ByFold = [{} for _ in models]
    slides: dict[tuple[str, str], Predicted] = {}
    with reading_bags():
        for done, (path, uses) in enumerate(readers.items()):
            bag = read_bag(path)
            for fold, example in uses:
                predicted[fold][example] = probabilities = models[fold].probabilities(bag)
                if order.recipe.model == "nagcn":
                    tables.add_words(fold, example, models[fold].explain(bag).values[0].numpy())
                if (name := (example.cohort, example.slide_id)) not in slides:
                    comparable = fold == 0 or not order.encoder_per_fold
                    slides[name] = Predicted(example, [], mean_feature(bag) if comparable else None, len(bag))
                if example.part in {"test", "external"}:
                    slides[name].unseen_by.append(probabilities)
            draft.report(done / len(readers))
    return predicted, list(slides.values())


def _by_cohort_and_part(examples: tuple[Example, ...]) -> dict[tuple[str, str], list[Example]]:
    groups = defaultdict(list)
    for example in examples:
        groups[example.cohort, str(example.part)].append(example)
    return groups


def _add_ensembles(tables: ResultTables, order: MetricsOrder, predicted: ByFold) -> None:
    """Average the folds on slides that none of them saw: external cohorts, and a test set that all share."""
    groups = [_by_cohort_and_part(examples) for examples in order.folds]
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
