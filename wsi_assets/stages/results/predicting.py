"""Predict an experiment's slides, and its patients' bags, with each fold that holds them."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from wsi_assets.bags.feature_bag import FeatureBag
from wsi_assets.bags.files import mean_feature, odd_scale, scale_of, usual_scales
from wsi_assets.errors import StudyError
from wsi_assets.evaluation.weighted import Floats
from wsi_assets.models.aggregator import Aggregator
from wsi_assets.models.catalog import row_of
from wsi_assets.objectives.covariate_head import CovariateHead
from wsi_assets.stages.experiment.scope import Example, Folds
from wsi_assets.store.tables import Row

Unpredicted = dict[tuple[str, str], str]
"""Why a slide has no prediction, by its cohort and id."""
_NOT_A_NUMBER = "The model's prediction for it is not a number."


@dataclass
class FoldPredictions:
    slides: dict[Example, Floats] = field(default_factory=dict)
    """Each usable slide on its own."""
    patients: dict[Example, Floats] = field(default_factory=dict)
    """Each patient's bag, under their first slide. Empty unless the unit is the patient."""

    @property
    def bags(self) -> dict[Example, Floats]:
        """The predictions of slides or of patients, whichever the model trained on."""
        return self.patients or self.slides

    def times(self, factor: float) -> "FoldPredictions":
        return FoldPredictions(*({one: own * factor for one, own in bags.items()} for bags in vars(self).values()))


class Described(NamedTuple):
    """One usable slide: the predictions of the folds that never saw it, and its mean feature for judging novelty."""

    example: Example
    unseen_by: list[Floats]
    mean_feature: Floats | None
    patches: int


class Predicted(NamedTuple):
    folds: list[FoldPredictions]
    slides: list[Described]
    word_counts: list[Row]
    without_coords: set[str]
    """The slides that lack the coordinates which a fold trained with."""
    unpredicted: Unpredicted
    usual_scales: Sequence[float] = ()
    """Of the experiment's own bags. Empty where each fold has an encoder of its own."""


def predict(
    models: Sequence[Aggregator],
    heads: Sequence[CovariateHead],
    folds: Folds,
    usable: Collection[tuple[int, str, str]],
    *,
    encoder_per_fold: bool,
    on_progress: Callable[[float], None],
) -> Predicted:
    """Leave out of every fold a slide that one of them cannot predict. `heads` is empty without covariates."""
    left_out: Unpredicted = {}
    while (found := _predict(models, heads, folds, usable, encoder_per_fold, on_progress)).unpredicted:
        left_out |= found.unpredicted  # Its patient's bag is then predicted again, without it.
        usable = {one for one in usable if one[1:] not in left_out}
    return found._replace(unpredicted=left_out)


def _predict(
    models: Sequence[Aggregator],
    heads: Sequence[CovariateHead],
    folds: Folds,
    usable: Collection[tuple[int, str, str]],
    encoder_per_fold: bool,
    on_progress: Callable[[float], None],
) -> Predicted:
    """Read each bag once, for all folds."""
    readers: dict[tuple[Path, ...], list[tuple[int, Example, bool]]] = defaultdict(list)
    for fold, examples in enumerate(folds):
        own = [one for one in examples if (fold, one.cohort, one.slide_id) in usable]
        for example in own:
            readers[_paths([example])].append((fold, example, False))
        for slides in by_patient(own) if models[fold].recipe.unit == "patient" else ():
            readers[_paths(slides)].append((fold, as_patient(slides), True))
    found = Predicted([FoldPredictions() for _ in models], [], [], set(), {})
    described: dict[tuple[str, str], Described] = {}
    scales: dict[tuple[str, str], float] = {}
    for done, (paths, uses) in enumerate(readers.items()):
        bag = FeatureBag.read(paths, with_coords=models[0].reads_coords)
        outputs = {fold: models[fold].scaled(models[fold].predict(bag)) for fold in {use[0] for use in uses}}
        for fold, example, is_patient in uses:
            joined = heads[fold]([example.covariates], outputs[fold][None])[0] if heads else outputs[fold]
            prediction = models[fold].objective.decode(joined)
            if is_patient:
                found.folds[fold].patients[example] = prediction
                continue
            found.folds[fold].slides[example] = prediction
            found.without_coords.update([example.slide_id] if models[fold].misses_coords(bag) else [])
            found.word_counts.extend(_word_counts(models[fold], bag, fold, example))
            if (name := (example.cohort, example.slide_id)) not in described:
                comparable = fold == 0 or not encoder_per_fold
                described[name] = Described(example, [], mean_feature(bag.features) if comparable else None, len(bag))
                scales[name] = scale_of(bag.features)
            if not np.isfinite(prediction).all():
                found.unpredicted[name] = _NOT_A_NUMBER
            if example.part in {"test", "external"}:
                described[name].unseen_by.append(prediction)
        on_progress(done / len(readers))
    external = [name for name, own in described.items() if own.example.part == "external"]
    if not (own_slides := described.keys() - {*external, *found.unpredicted}):
        raise StudyError("The model predicts no number for any slide. Check its bags, and its learning rate.")
    # An exported model holds these, and all their digits would confirm two training slides.
    usual = (
        [] if encoder_per_fold else [float(f"{end:.2g}") for end in usual_scales([scales[name] for name in own_slides])]
    )
    found.unpredicted.update({name: why for name in external if usual and (why := odd_scale(scales[name], usual))})
    unpredicted = found.unpredicted or _of_unpredicted_patients(found.folds)
    return found._replace(slides=list(described.values()), unpredicted=unpredicted, usual_scales=usual)


def _of_unpredicted_patients(folds: Sequence[FoldPredictions]) -> Unpredicted:
    bags = (bag for fold in folds for bag in fold.patients.items())
    failed = {(one.cohort, one.case_id) for one, prediction in bags if not np.isfinite(prediction).all()}
    slides = (one for fold in folds for one in fold.slides if (one.cohort, one.case_id) in failed)
    return {(one.cohort, one.slide_id): _NOT_A_NUMBER for one in slides}


def in_part(folds: Iterable[Mapping[Example, Floats]], part: str) -> list[tuple[Example, Floats]]:
    return [(example, own) for fold in folds for example, own in fold.items() if example.part == part]


def by_cohort_and_part(examples: Iterable[Example]) -> dict[tuple[str, str], list[Example]]:
    groups = defaultdict(list)
    for example in examples:
        groups[example.cohort, str(example.part)].append(example)
    return groups


def by_patient(examples: Sequence[Example]) -> Iterable[list[Example]]:
    groups = defaultdict(list)
    for example in examples:
        groups[example.cohort, example.case_id].append(example)
    return groups.values()


def as_patient(slides: Sequence[Example]) -> Example:
    """Return the example that stands for a patient's bag: their first slide, with the first label that they have."""
    return replace(slides[0], label=next((one.label for one in slides if one.label is not None), None))


def _paths(examples: Sequence[Example]) -> tuple[Path, ...]:
    return tuple(example.bag.path for example in examples if example.bag)


def _word_counts(model: Aggregator, bag: FeatureBag, fold: int, example: Example) -> list[Row]:
    if row_of(model.recipe).draws != "words":
        return []
    where = {"fold": fold, "cohort": example.cohort, "slide_id": example.slide_id}
    counts = enumerate(np.bincount(model.explain(bag.features).values[0].numpy()).tolist())
    return [where | {"word": word, "patches": count} for word, count in counts if count]
