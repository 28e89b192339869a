"""An experiment's methods in plain prose. Each sentence comes from what the study asked for, or from what ran."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib.metadata import version

from wsi_assets.cohorts.splits import INNER_FOLDS
from wsi_assets.errors import counted
from wsi_assets.grouping import grouped
from wsi_assets.models.catalog import WHOLE_BAGS_AT_ONCE, row_of
from wsi_assets.objectives.covariate_head import FEWEST_IN_CATEGORY
from wsi_assets.reports.citations import cite
from wsi_assets.reports.facts import Facts, Selection
from wsi_assets.reports.methods_data import flow, images, outcome, splits
from wsi_assets.reports.methods_statistics import analyses
from wsi_assets.reports.wording import listed, metric_name, percent, ranging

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
_MOST_VARIANTS = 6


def methods_text(facts: Facts, selection: Selection | None = None) -> str:
    """Each paragraph is one line, and its first words, up to a full stop, are its heading."""
    members = selection.members if selection else {"": facts}
    paragraphs = {
        "Patients and slides": flow(facts),
        "Outcome": outcome(facts),
        "Splits": splits(facts),
        "Selection": _choice(facts, selection) if selection else (),
        **_of_each(members, "Images", images),
        **_of_each(members, "Model", _model),
        **_of_each(members, "Training", _training),
        **_of_each(members, "Covariates", _covariates),
        "Predictions": _predictions(facts, is_ensemble=bool(selection and not selection.deployed)),
        **analyses(facts),
        "Software": _software(facts),
    }
    texts = {heading: " ".join(" ".join(sentences).split()) for heading, sentences in paragraphs.items()}
    return "\n\n".join(f"{heading}. {text}" for heading, text in texts.items() if text)


def _of_each(
    members: Mapping[str, Facts], heading: str, write: Callable[[Facts], Iterable[str]]
) -> dict[str, list[str]]:
    """Return the members' paragraphs by heading. One that is the same for several members is given once."""
    variants = grouped((" ".join(write(member)), name) for name, member in members.items())
    if len(variants) > _MOST_VARIANTS:
        return {heading: [f"This took {len(variants)} forms among the candidates. Each one's own methods give its."]}
    return {heading if len(variants) == 1 else f"{heading} of {listed(own)}": [text] for text, own in variants.items()}


def _model(facts: Facts) -> Iterator[str]:
    recipe, row = facts.recipe, row_of(facts.recipe)
    if not facts.recipe.sees_image:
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
    if recipe.site_robust:
        yield from _site_map(facts.planned.get("site_reference", ()))
    if seen := facts.protocol.seen_patients:
        yield f"Its encoder or its start had trained on {seen:,} of the tested patients, which flatters every result."


def _site_map(references: Sequence[str]) -> Iterator[str]:
    yield (
        "In training, each site counted as the square root of its size. A linear map, which is part of the model, "
        "shrank the directions in which the mean features of a fold's training sites differed within a class."
    )
    if references:
        yield (
            f"It also shrank those in which the sites or the rescans of {listed(references)} differed, which held no "
            "patient or site that the fold held out."
        )
    yield (
        "Its strength for sites, which could be zero, was chosen by cross-validating a ridge regression over the "
        "training sites, or fixed beforehand where those were fewer than three."
    )


def _training(facts: Facts) -> Iterator[str]:
    recipe, row, settings = facts.recipe, row_of(facts.recipe), facts.recipe.training
    if not facts.recipe.sees_image:
        return
    yield f"The loss was {_LOSSES[recipe.task]}."
    if row.batching == "solved":
        if not recipe.outcome and settings.weighted_sampling:
            yield "Classes were weighted equally."
        yield "It was minimised directly, with a ridge penalty."
        yield from _by_validation(facts, "penalty", "The penalty was fixed beforehand")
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


def _covariates(facts: Facts) -> Iterator[str]:
    linear, names = _LINEAR_MODELS[facts.recipe.task], listed(facts.planned.get("covariates", ()), most=100)
    if not names:
        return
    if facts.recipe.sees_image:
        yield f"{linear} model, fitted on each fold's training patients, joined {names} to the image model's output."
        yield f"That output came from up to {INNER_FOLDS} further models, each blind to the patients that it predicted."
        yield "Where its weight came out negative, the image was left out."
    else:
        yield f"{linear} model, fitted on each fold's training patients, used {names} and no image."
    yield "That model had a ridge penalty, fixed beforehand, of 1 on standardised coefficients."
    yield f"Categories with under {FEWEST_IN_CATEGORY} training patients were pooled into one."
    yield "A rare category was penalised as a common one."
    yield "Numbers entered linearly, and categories against the commonest. A missing value took the training average."
    if facts.recipe.sees_image:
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
    epochs, passes = [fold.epochs for fold in facts.folds], [fold.epochs * fold.passes for fold in facts.folds]
    repeats = f", which made {ranging(passes, 'pass')} over its few bags" * (passes != epochs)
    yield f"Training ran for {ranging(epochs, 'epoch')}{repeats}."
    if settings.average_weights and settings.max_epochs > 1:
        yield "The final weights were the mean over the last two thirds of the epochs, with no early stopping."
    elif settings.average_weights or not settings.early_stopping:
        yield "The last epoch was kept, with no early stopping."
    else:
        yield from _by_validation(facts, "epoch", "The last was kept")
        if stopped := sum(fold.epochs < settings.max_epochs for fold in facts.folds):
            yield (
                f"Training stopped early in {counted(stopped, 'fold')}, once that loss had not improved for "
                f"{counted(settings.patience, 'epoch')} and after more than {settings.min_epochs} "
                f"of at most {settings.max_epochs}."
            )


def _by_validation(facts: Facts, chosen: str, otherwise: str) -> Iterator[str]:
    """Say what validation chose, and what was done in any fold whose validation patients were too few."""
    unable = sum(not fold.could_choose for fold in facts.folds)
    if unable:
        where = "every fold" if unable == len(facts.folds) else counted(unable, "fold")
        lack = "too few events" if facts.quantity == "risk" else "no patients"
        yield f"{otherwise} in {where}, which had {lack} in validation."
    if unable < len(facts.folds):
        yield f"{'Elsewhere, the' if unable else 'The'} {chosen} with the lowest validation loss was kept."


def _choice(facts: Facts, selection: Selection) -> Iterator[str]:
    yield f"We trained {counted(len(selection.members), 'candidate')} on the same folds: {listed(selection.members)}."
    if selection.deployed is None:
        yield "In each fold we averaged the predictions of all of them, with equal weights, and chose none."
        return
    measure, wins = metric_name(facts.flow.objective.metric), Counter(name for (name,) in selection.chosen)
    yield (
        f"Each fold chose the one with the highest {measure} on its own validation {facts.recipe.unit}s, or with the "
        "lowest loss there where that tied or could not be measured."
    )
    winners = listed(f"{name} in {counted(folds, 'fold')}" for name, folds in wins.most_common())
    yield f"The choice fell on {winners}."
    yield "The test results are those of this whole procedure. No fold's test patients had a say in its choice."
    yield f"Over all folds' validation, the best was {selection.deployed}. Its folds alone score new scans."


def _predictions(facts: Facts, *, is_ensemble: bool) -> Iterator[str]:
    recipe = facts.recipe
    cross_fitted = "the fold's training patients, each predicted by a further model that had not seen them"
    if point := facts.protocol.operating_point:
        yield f"The model gave a probability of {recipe.classes[1]}, which was its prediction from a threshold upwards."
        yield (
            f"Each fold set that threshold on its validation {recipe.unit}s, aiming at a {point.aim} of "
            f"{percent(point.target)} for {recipe.classes[1]}, and applied it unchanged to those that it tested."
        )
    elif recipe.classes:
        yield "The model gave a probability for each class, and the likeliest was its prediction."
    elif facts.quantity == "value":
        coverage = percent(facts.protocol.coverage)
        yield f"The model gave a number, with a conformal interval that aimed to cover {coverage} of patients."
        yield f"Its width came from {cross_fitted}."
    else:
        yield "The model gave a risk, which was centred and scaled on its fold's training patients."
        yield f"High risk was above the median of {cross_fitted}."
    if recipe.unit == "slide":
        pooling = "that of their most suspicious slide" if recipe.task == "detection" else "the mean over their slides"
        yield f"A patient's prediction was {pooling}."
    tested = facts.patients_in("test")
    if facts.folds[1:] and (facts.flow.cohorts[1:] or sum(map(len, tested)) > len(frozenset().union(*tested))):
        yield "Where several folds held a patient out, their predictions were averaged."
        if point:
            yield "The class then followed the mean of their log odds, each less its own fold's threshold."
    if recipe.classes and facts.flow.cohorts[1:] and not is_ensemble:
        yield (
            "The model for new scans, whose calibration we judged on external patients, averaged the folds' logits. "
            f"Its calibration, and prediction sets that aimed to cover {percent(facts.protocol.coverage)}, were fitted "
            "on the internal test predictions."
        )


def _software(facts: Facts) -> Iterator[str]:
    libraries = {"torch": "PyTorch", "scikit-learn": "scikit-learn", "numpy": "NumPy", "scipy": "SciPy"}
    libraries |= {"statsmodels": "statsmodels"} if facts.protocol.has_ratios else {}
    if facts.protocol.masks and facts.recipe.sees_image:
        libraries |= {"timm": "timm", "onnxruntime": "ONNX Runtime", "openslide-python": "OpenSlide Python"}
    installed = listed(f"{name} {version(package)}{cite(package)}" for package, name in libraries.items())
    yield f"We used wsi-assets {version('wsi-assets')}, installed with {installed}."
