"""CLAM's training against a plain loop: one step on a large bag, and ten folds of the lung cohort."""

from contextlib import closing

import numpy as np
import plain_clam
import torch
from common import DATA, WORK, fresh_study, timed
from sklearn.metrics import roc_auc_score

from wsi_assets.bags.feature_bag import BagSet
from wsi_assets.engine.workers import Workers, perform
from wsi_assets.models.aggregator import build_model
from wsi_assets.models.training import train
from wsi_assets.pipeline.experiment.metrics import MetricsStage
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.pipeline.registry import with_needs
from wsi_assets.recipes import ModelRecipe, Training

STEPS, ROUNDS, EPOCHS = 12, 5, 4


def our_steps(path):
    recipe = ModelRecipe(model="clam_mb", classes=("a", "b"), training=Training(max_epochs=STEPS // 2))
    bags, no_bags = BagSet([[path]] * 2, np.arange(2.0), budget_bytes=2**30), BagSet([], np.empty(0), budget_bytes=0)
    return timed(lambda: train(build_model(1024, recipe), bags, no_bags, rng=np.random.default_rng(0), on_epoch=id))[0]


def plain_steps(path):
    model = plain_clam.PlainClam(1024, 2)
    optimiser = torch.optim.Adam(model.parameters(), lr=2e-4, weight_decay=1e-5)
    return timed(lambda: [plain_clam.step(model, optimiser, path, step % 2) for step in range(STEPS)])[0]


def large_bag():
    torch.save(torch.rand(10_000, 1024), path := WORK / "large_bag.pt")
    with closing(Workers()) as workers:
        rounds = [(workers.call(our_steps, path), plain_steps(path)) for _ in range(ROUNDS)]
    quick, slow = np.median(rounds, axis=0) / STEPS
    print(f"A step on 10,000 x 1024: {quick:.3f} s, against {slow:.3f} s. Ratio {slow / quick:.2f}.")


def ten_folds():
    lung = DATA / "tcga-lung"
    study = fresh_study(
        "ten_folds",
        f"cohorts.lung = {{ labels = '{lung}/labels.csv', features = '{lung}/pt_files' }}\n"
        f"experiments.clam = {{ cohort = 'lung', splits.folder = '{lung}/splits', site_robust = false, "
        f"training.max_epochs = {EPOCHS} }}",
    )
    experiment = Plan.of(study).experiment("clam")
    metrics = experiment.output(MetricsStage.of)
    *needs, _ = with_needs([metrics.task])
    checkpoints = [task for task in needs if task.asset == "fold_checkpoint"]
    for task in needs[: needs.index(checkpoints[0])]:
        perform(task)
    with closing(Workers()) as workers:
        quick, _ = timed(lambda: list(workers.run(checkpoints, on_progress=id)))
    perform(metrics.task)
    auc = metrics.summary().test_mean
    print(f"Ten folds of {EPOCHS} epochs, with the workers' start: {quick:.0f} s, test AUC {auc:.4f}.", flush=True)

    def bags(fold, part):
        return [(one.bag.path, experiment.recipe.classes.index(one.label)) for one in fold if one.part == part]

    torch.manual_seed(1)
    folds = experiment.folds
    slow, models = timed(
        lambda: [plain_clam.train_fold(bags(f, "train"), bags(f, "val"), epochs=EPOCHS) for f in folds]
    )
    aucs = [
        roc_auc_score([label for _, label in tested], plain_clam.logits_of(model, tested).diff()[:, 0])
        for model, tested in zip(models, (bags(fold, "test") for fold in folds), strict=True)
    ]
    print(f"The plain loop: {slow:.0f} s, test AUC {np.mean(aucs):.4f}. Ratio {slow / quick:.2f}.")


if __name__ == "__main__":
    large_bag()
    ten_folds()
