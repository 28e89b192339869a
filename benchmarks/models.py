"""Run one of the comparisons of models in docs/results.md: python benchmarks/models.py NAME."""

import shutil

import numpy as np
import torch
from common import DATA, WORK
from outcomes import MEANS, PAIRS, SECONDS, SURVIVAL, cohort, experiment, given_splits, in_project, run_named

from wsi_assets.bags.files import read_bag
from wsi_assets.slides.patches import PatchBag, spread_sample

BATCHED = "training = { recipe = 'batched' }\n"


def subtypes(organ):
    return cohort(
        organ, organ, f"{DATA}/tcga-{organ}/labels.csv"
    ), f"splits = {{ folder = '{DATA}/tcga-{organ}/splits' }}\n"


def aggregators():
    """The transformers are slow, so kidney has only its first three splits."""
    tables = []
    for organ, folds in (("lung", 10), ("kidney", 3)):
        (folder := WORK / "aggregators" / organ).mkdir(exist_ok=True)
        for fold in range(folds):
            shutil.copyfile(DATA / f"tcga-{organ}/splits/splits_{fold}.csv", folder / f"splits_{fold}.csv")
        table, splits = subtypes(organ)[0], f"splits = {{ folder = '{organ}' }}\n"
        models = ("clam_mb", "dsmil", "transformer", "transmil")
        tables += [table, *(experiment(f"{organ}_{model}", organ, splits, BATCHED, model=model) for model in models)]
    return tables, [MEANS, PAIRS.format("baseline LIKE '%clam_mb'"), SECONDS]


def pretraining():
    (lung, lung_splits), (kidney, kidney_splits) = subtypes("lung"), subtypes("kidney")
    tenth, by_site = "label_fraction = 0.1\n", "splits = { scheme = 'kfold', folds = 5, group_by = 'site' }\n"
    tables = [
        *(lung, kidney, cohort("other", "other", f"{DATA}/tcga-other/labels.csv"), cohort("kirc", "kidney")),
        experiment(
            "pancancer", "other", "splits = { folds = 1 }\ntraining = { recipe = 'batched', max_epochs = 30 }\n"
        ),
    ]
    for name, of, *settings in (
        ("lung_tenth", "lung", lung_splits, tenth),
        ("kidney_tenth", "kidney", kidney_splits, tenth),
        ("lung_tenth_by_site", "lung", by_site, tenth),
        ("kirc_survival", "kirc", in_project("kirc"), SURVIVAL, given_splits("kirc")),
    ):
        tables += [
            experiment(name, of, *settings, BATCHED),
            experiment(f"{name}_started", of, *settings, BATCHED, "init_from = 'pancancer'\n"),
        ]
    return tables, [MEANS, PAIRS.format("experiment = baseline || '_started'")]


def budgets():
    """These bags have no coordinates, so a sample is spread along their rows."""
    tables, splits = [], subtypes("lung")[1]
    for budget in (4, 8, 16, None):
        (folder := WORK / "budgets" / (name := f"lung_rows{budget or 'all'}")).mkdir(exist_ok=True)
        for path in (DATA / "tcga-lung/pt_files").iterdir():
            along = PatchBag(np.arange(len(bag := read_bag(path)))[:, None] * [1, 0], 1, 0)
            torch.save(bag[spread_sample(along, budget).coords[:, 0]], folder / path.name)
        table = f"[cohorts.{name}]\nlabels = '{DATA}/tcga-lung/labels.csv'\nfeatures = '{name}'\n"
        tables += [table, experiment(name, name, splits, BATCHED)]
    losses = """SELECT a.experiment, avg(a.auc - b.auc) AS change, stddev(a.auc - b.auc) AS sd
        FROM fold_metrics a JOIN fold_metrics b USING (fold, part)
        WHERE part = 'test' AND b.experiment = 'lung_rowsall' GROUP BY ALL ORDER BY ALL"""
    return tables, [MEANS, losses]


if __name__ == "__main__":
    run_named(aggregators, pretraining, budgets)
