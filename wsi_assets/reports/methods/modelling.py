"""What the model was, and how it was trained."""

from collections.abc import Iterator

from wsi_assets.cohorts.splits import INNER_FOLDS
from wsi_assets.models.catalog import WHOLE_BAGS_AT_ONCE, row_of
from wsi_assets.plurals import counted
from wsi_assets.reports.citations import cite
from wsi_assets.reports.methods.facts import Facts
from wsi_assets.reports.wording import listed, percent, ranging

_MODELS = {
    "clam_mb": "CLAM with an attention branch for each class",
    "clam_sb": "CLAM with a single attention branch",
    "abmil": "multiple-instance learning with gated attention",
    "transmil": "TransMIL",
    "transformer": "a two-layer transformer",
    "dsmil": "DSMIL",
    "mil": "a patch classifier, whose most positive patch spoke for the bag",
    "mmil": "a patch classifier, whose most confident patch spoke for the bag",
    "sl": "a patch classifier that learnt each bag's label for all its patches, and whose probabilities were averaged",
    "mean_pool": "a linear model of the bag's mean feature",
    "nagcn": "NAGCN",
}
_LOSSES = {
    **dict.fromkeys(("subtyping", "detection"), "the cross-entropy"),
    "ordinal": "the negative log-likelihood of cumulative logits",
    "regression": "the squared error of the standardised outcome",
    "survival": f"Cox's negative partial log-likelihood{cite('cox')}, with Efron's rule for ties{cite('efron')}",
}
_SCHEDULES = {
    "constant": "The learning rate was {}",
    "cosine": "The learning rate fell from {} towards a tenth of that along a cosine",
    "steps": "The learning rate began at {} and fell tenfold at 30% and at 70% of the epochs allowed",
    "one_cycle": "The learning rate warmed up to at most {} and then fell along a cosine",
}
_LINEAR_MODELS = {
    **dict.fromkeys(("subtyping", "detection"), "A logistic"),
    "ordinal": "A proportional-odds",
    "regression": "A linear",
    "survival": "A Cox",
}
"""Neither this nor `_LOSSES` has a default, so that a new task is never described as another."""


def model(facts: Facts) -> Iterator[str]:
    recipe, row = facts.recipe, row_of(facts.recipe)
    if not facts.sees_images:
        return
    slides = "all of a patient's slides" if recipe.unit == "patient" else "each slide"
    yield f"The patches of {slides} made one bag."
    if recipe.plugin:
        yield f"The model was the plug-in {recipe.model} (source checksum {recipe.plugin.fingerprint[:8]})."
    else:
        name = "clam_sb" if row.family == "clam" and recipe.outcome else recipe.model  # Branches need classes.
        has_width = row.batching != "solved"
        width = f" Its hidden layer was {recipe.training.hidden_width} wide." if has_width else ""
        yield f"The model was {_MODELS.get(name, name)}{cite(row.family or name)}.{width}"
    if row.family == "nagcn":
        yield from _graphs(facts)
    if start := facts.planned.get("init_from"):
        yield f"All its layers but the last started from the first fold of {start}."
    if recipe.training.standardise:
        whose = f"as in {start}" if start else "on each fold's training slides"
        yield f"Features were standardised {whose}."
    if seen := facts.protocol.seen_patients:
        yield f"Its encoder or its start had trained on {seen:,} of the tested patients, which flatters every result."


def training(facts: Facts) -> Iterator[str]:
    recipe, row, settings = facts.recipe, row_of(facts.recipe), facts.recipe.training
    if not facts.sees_images:
        return
    yield f"The loss was {_LOSSES[recipe.task]}."
    if row.batching == "solved":
        yield from _solved(facts)
        return
    if row.family == "clam" and recipe.clam.clustering:
        clam, loss = recipe.clam, "a smooth SVM loss" if recipe.clam.instance_loss == "svm" else "a cross-entropy"
        yield (
            f"It had a weight of {clam.bag_weight:g}, and the rest went to {loss} that clustered up to "
            f"{clam.cluster_patches} each of the most and the least attended patches."
        )
    elif row.family == "clam":
        yield "CLAM's clustering of patches was not used."
    optimiser = "Adam" if settings.recipe == "paper" else "AdamW"
    dropout = f", and a dropout of {settings.dropout:g}" if settings.dropout and not recipe.plugin else ""
    yield f"We used {optimiser}{cite(optimiser.lower())} with a weight decay of {settings.weight_decay:g}{dropout}."
    yield _SCHEDULES[settings.schedule].format(f"{settings.learning_rate:g}") + "."
    yield _steps(facts)
    if row.batching != "patches" and settings.weighted_sampling:
        yield "Bags were drawn with replacement, so that each class was equally likely."
    if row.batching != "patches" and settings.mean_mixing:
        way = percent(settings.mean_mixing)
        yield f"Each bag's mean was shifted at random, up to {way} of the way to that of a bag of the same class."
    yield from _stopping(facts)
    yield f"The seed of training was {settings.seed}."


def covariates(facts: Facts) -> Iterator[str]:
    if not facts.covariates:
        return
    linear, names = _LINEAR_MODELS[facts.recipe.task], listed(facts.covariates, most=100)
    if facts.sees_images:
        yield f"{linear} model, fitted on each fold's training patients, joined {names} to the image model's output."
        yield f"That output came from {INNER_FOLDS} further models, each blind to the patients that it predicted."
        yield "Where its weight came out negative, the image was left out."
    else:
        yield f"{linear} model, fitted on each fold's training patients, used {names} and no image."
    yield "That model had a ridge penalty, fixed beforehand, of 1 on standardised coefficients."
    yield "A rare category was penalised as a common one."
    yield "Numbers entered linearly, and categories against the commonest. A missing value took the training average."
    if facts.sees_images:
        yield "The covariates alone and the image alone were fitted on the same folds, for comparison."


def _graphs(facts: Facts) -> Iterator[str]:
    settings = facts.recipe.nagcn
    words = ranging((fold.recipe.nagcn.words or 0 for fold in facts.folds), "visual word")
    joins = sorted({"averaged" if fold.recipe.nagcn.averaged else "summed" for fold in facts.folds})
    yield f"Each fold found {words} among its own training patches."
    yield (
        f"Up to {counted(settings.slots, 'patch')} of each word became nodes"
        f"{', or a random number in training' if settings.sampling == 'random' else ''}. A node was joined to those of "
        f"its word and to its {settings.neighbours} nearest in other words, and {listed(joins, 'or')} over them."
    )


def _solved(facts: Facts) -> Iterator[str]:
    if not facts.recipe.outcome and facts.recipe.training.weighted_sampling:
        yield "Classes were weighted equally."
    yield "It was minimised directly, with a ridge penalty."
    if unable := _unable_to_choose(facts):
        yield f"The penalty was fixed beforehand {unable}."
    if any(fold.could_choose for fold in facts.folds):
        yield f"{'Elsewhere it' if unable else 'The penalty'} was the one with the lowest validation loss."


def _steps(facts: Facts) -> str:
    recipe, batching = facts.recipe, row_of(facts.recipe).batching
    if batching == "patches":
        return "Each step took a batch of single patches."
    if batching == "graphs":
        return f"Each step took the graphs of up to {counted(recipe.nagcn.batch_slides, 'bag')}."
    if recipe.training.recipe != "batched":
        return "Each step took one whole bag."
    if not (sampled := [fold.sampled_patches for fold in facts.folds if fold.sampled_patches]):
        return f"Each step took up to {WHOLE_BAGS_AT_ONCE} whole bags."
    return (
        f"Each step took up to {counted(recipe.training.batch_bags, 'bag')}, "
        f"each sampled to {ranging(sampled, 'patch')}. "
        "Predictions used whole bags."
    )


def _stopping(facts: Facts) -> Iterator[str]:
    settings = facts.recipe.training
    yield f"Training ran for {ranging((fold.epochs for fold in facts.folds), 'epoch')}."
    if settings.average_weights and settings.max_epochs > 1:
        yield "The final weights were the mean over the last two thirds of them, with no early stopping."
    elif settings.average_weights or not settings.early_stopping:
        yield "The last was kept, with no early stopping."
    else:
        if unable := _unable_to_choose(facts):
            yield f"The last was kept {unable}."
        if any(fold.could_choose for fold in facts.folds):
            yield f"{'Elsewhere, the' if unable else 'The'} epoch with the lowest validation loss was kept."
        if stopped := sum(fold.epochs < settings.max_epochs for fold in facts.folds):
            yield (
                f"Training stopped early in {counted(stopped, 'fold')}, once that loss had not improved for "
                f"{counted(settings.patience, 'epoch')} and after more than {settings.min_epochs} "
                f"of at most {settings.max_epochs}."
            )


def _unable_to_choose(facts: Facts) -> str | None:
    unable = sum(not fold.could_choose for fold in facts.folds)
    where = "every fold" if unable == len(facts.folds) else counted(unable, "fold")
    lack = "too few events" if facts.quantity == "risk" else "no patients"
    return f"in {where}, which had {lack} in validation" if unable else None
