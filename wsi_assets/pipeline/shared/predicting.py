"""Predict an experiment's slides with each fold that holds them, and learn from that how far to trust the ensemble."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from wsi_assets.bags.feature_bag import FeatureBag
from wsi_assets.bags.files import mean_feature, odd_scale, scale_of, usual_scales
from wsi_assets.digests import digest
from wsi_assets.engine.database import Row
from wsi_assets.errors import StudyError
from wsi_assets.evaluation.weighted import Floats
from wsi_assets.models.aggregator import Aggregator
from wsi_assets.models.catalog import row_of
from wsi_assets.objectives.calibration import ClassCalibration, calibration_error, log_loss, set_metrics
from wsi_assets.objectives.covariate_head import CovariateHead, with_rare_pooled
from wsi_assets.objectives.objective import Calibration, HeldOut, Objective
from wsi_assets.pipeline.experiment.scope import Example, Folds
from wsi_assets.pipeline.shared.predictions import label_columns, predictions_from
from wsi_assets.recipes import ModelRecipe
from wsi_assets.scoring.trust import Novelty, Trust, few_patches

Unpredicted = dict[tuple[str, str], str]
"""Why a slide has no prediction, by its cohort and id."""
_NOT_A_NUMBER = "The model's prediction for it is not a number."
Unseen = Iterable[tuple[Example, Floats]]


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

    def rows(self, recipe: ModelRecipe) -> pl.DataFrame:
        """Return them in the columns of `all_predictions`. A number or a risk is kept only for a whole bag."""
        return predictions_from(
            {"fold": number, "cohort": one.cohort, "part": one.part, "level": level, "case_id": one.case_id}
            | {"slide_id": one.slide_id if level == "slide" else None, **label_columns(one.label)}
            | ({"probabilities": own.tolist()} if recipe.classes else {"value": own.item()})
            for number, fold in enumerate(self.folds)
            for level, bags in (("slide", fold.slides), ("patient", fold.patients))
            if recipe.classes or level == recipe.unit
            for one, own in bags.items()
        )

    def calibration(
        self, objective: Objective, cross_fitted: Sequence[Mapping[Example, Floats]], coverage: float
    ) -> Calibration:
        """Calibrate the mean of all folds.

        Its intervals and risk groups come from all patients, each as predicted by a network that never saw them.
        """
        if objective.classes:
            tested, validated = (_in_part((own.slides for own in self.folds), part) for part in ("test", "val"))
            return calibrate(objective, tested, coverage, validated=validated, folds=len(self.folds))
        # The tested come last, so that the sheet's label counts and not a reviewer's.
        unseen = _in_part(cross_fitted, "train") + _in_part((own.bags for own in self.folds), "test")
        return calibrate(objective, unseen, coverage)


def predict(
    models: Sequence[Aggregator],
    heads: Sequence[CovariateHead],
    folds: Folds,
    usable: Collection[tuple[int, str, str]],
    *,
    encoder_per_fold: bool,
    on_progress: Callable[[float], None],
) -> Predicted:
    """Read each bag once, for all folds. `heads` is empty without covariates.

    A slide that one fold cannot predict is left out of all, and its patient's bag is then predicted again without it.
    """
    readers: dict[tuple[Path, ...], list[tuple[int, Example, bool]]] = defaultdict(list)
    for fold, examples in enumerate(folds):
        own = [one for one in examples if (fold, one.cohort, one.slide_id) in usable]
        for example in own:
            readers[_paths([example])].append((fold, example, False))
        for slides in _by_patient(own) if models[fold].recipe.unit == "patient" else ():
            readers[_paths(slides)].append((fold, _as_patient(slides), True))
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
    ends = () if encoder_per_fold else usual_scales([scales[name] for name in own_slides])
    usual = [float(f"{end:.2g}") for end in ends]
    found.unpredicted.update({name: why for name in external if usual and (why := odd_scale(scales[name], usual))})
    left_out = found.unpredicted or _of_unpredicted_patients(found.folds)
    if not left_out:
        return found._replace(slides=list(described.values()), usual_scales=usual)
    rest = {one for one in usable if one[1:] not in left_out}
    again = predict(models, heads, folds, rest, encoder_per_fold=encoder_per_fold, on_progress=on_progress)
    return again._replace(unpredicted=left_out | again.unpredicted)


def _of_unpredicted_patients(folds: Sequence[FoldPredictions]) -> Unpredicted:
    bags = (bag for fold in folds for bag in fold.patients.items())
    failed = {(one.cohort, one.case_id) for one, prediction in bags if not np.isfinite(prediction).all()}
    slides = (one for fold in folds for one in fold.slides if (one.cohort, one.case_id) in failed)
    return {(one.cohort, one.slide_id): _NOT_A_NUMBER for one in slides}


def _in_part(folds: Iterable[Mapping[Example, Floats]], part: str) -> list[tuple[Example, Floats]]:
    return [(example, own) for fold in folds for example, own in fold.items() if example.part == part]


def _by_patient(examples: Sequence[Example]) -> Iterable[list[Example]]:
    groups = defaultdict(list)
    for example in examples:
        groups[example.cohort, example.case_id].append(example)
    return groups.values()


def _as_patient(slides: Sequence[Example]) -> Example:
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


class CrossFitted(NamedTuple):
    examples: list[Example]
    """One for each bag."""
    inner_folds: np.ndarray
    outputs: Floats

    @classmethod
    def read(cls, path: Path, fold: Sequence[Example]) -> Self:
        rows, by_id = pl.read_parquet(path, glob=False), {one.slide_id: one for one in fold if one.part == "train"}
        rows = rows.filter(pl.all_horizontal(pl.col("^output_.*$").is_finite()))
        if rows["inner_fold"].n_unique() < 2:
            raise StudyError("A fold has too few usable training patients to hold any out. Change the splits.")
        return cls(
            [by_id[name] for name in rows["slide_id"]],
            rows["inner_fold"].to_numpy(),
            rows.select("^output_.*$").to_numpy(),
        )

    def head(self, objective: Objective, covariates: Sequence[str]) -> CovariateHead:
        targets = objective.targets([one.label for one in self.examples])
        values = with_rare_pooled([one.covariates for one in self.examples], [one.case_id for one in self.examples])
        return CovariateHead.fit(objective, covariates, values, self.outputs, targets)

    def predictions(self, objective: Objective, covariates: Sequence[str]) -> dict[Example, Floats]:
        """Decode the outputs. Any covariates are joined by weights that were fitted without that patient too."""
        outputs = self.outputs.copy()
        for inner in np.unique(self.inner_folds) if covariates else ():
            is_held = self.inner_folds == inner
            held = self._where(is_held)
            head = self._where(~is_held).head(objective, covariates)
            outputs[is_held] = head([one.covariates for one in held.examples], held.outputs)
        return dict(zip(self.examples, objective.decode(outputs), strict=True))

    def _where(self, chosen: np.ndarray) -> "CrossFitted":
        examples = [self.examples[at] for at in np.flatnonzero(chosen)]
        return CrossFitted(examples, self.inner_folds[chosen], self.outputs[chosen])


def calibrate(
    objective: Objective, tested: Unseen, coverage: float, *, validated: Unseen = (), folds: int = 1
) -> Calibration:
    """Calibrate a model that averages `folds` folds, from predictions by folds that never trained on the patient."""
    tested = list(tested)
    bags, unseen = _one_bag_each(tested), _one_bag_each([*tested, *validated])
    held_out = HeldOut(
        list(bags.values()),
        objective.targets([example.label for example in bags]),
        [own for own in unseen.values() if len(own) > 1],
        folds,
    )
    return objective.calibrate(held_out, coverage=coverage)


def _one_bag_each(predictions: Unseen) -> dict[Example, Floats]:
    """Keep one slide of each patient, with all its predictions. Two slides of a patient are no independent evidence."""
    examples, by_bag = {}, defaultdict(list)
    for example, prediction in predictions:
        examples[example.slide_id] = example
        by_bag[example.slide_id].append(prediction)
    chosen = {examples[slide_id].case_id: slide_id for slide_id in sorted(by_bag, key=digest)}.values()
    return {examples[slide_id]: np.array(by_bag[slide_id]) for slide_id in chosen}


def fit_trust(calibration: Calibration, own: Sequence[Described], heads: Sequence[CovariateHead]) -> Trust:
    shuffled = sorted(own, key=lambda slide: digest(slide.example.slide_id))
    described = [slide for slide in shuffled if slide.mean_feature is not None]
    means = np.array([slide.mean_feature for slide in described])
    novelty = Novelty.fit(means, [slide.example.case_id for slide in described])
    return Trust(calibration, novelty, few_patches([slide.patches for slide in own]), heads)


def judge_trust(
    trust: Trust, external: Sequence[Described], classes: Sequence[str], sent: Mapping[str, int]
) -> Mapping[str, list[Row]]:
    """Return the rows of `trust_metrics` and, for classes, of `external_scores` and `external_probabilities`.

    `sent` counts each external cohort's slides, usable or not.
    """
    tables: dict[str, list[Row]] = defaultdict(list)
    by_cohort: dict[str, list[Row]] = {cohort: [] for cohort in sent}
    for example, by_fold, mean, patches in external:
        score = trust.score(classes, np.array(by_fold), np.asarray(mean), patches)
        where = {"cohort": example.cohort, "slide_id": example.slide_id}
        tables["external_probabilities"] += [
            where | {"class": name, "probability": probability}
            for name, probability in score.pop("probabilities", {}).items()
        ]
        row = where | {"case_id": example.case_id, "label": example.label} | score
        tables["external_scores"] += [row] if classes else []
        by_cohort[example.cohort].append(row | {"by_fold": np.array(by_fold)})
    for cohort, rows in by_cohort.items():
        flags = [row["out_of_distribution"] for row in rows if row["novelty"] is not None]
        metrics: Row = {
            "cohort": cohort,
            "slides": len(rows),
            "excluded": sent[cohort] - len(rows),
            "out_of_distribution": float(np.mean(flags)) if flags else None,
        }
        labelled = [row for row in rows if row["label"] is not None]
        if labelled and isinstance(trust.calibration, ClassCalibration):
            raw = np.array([row["by_fold"].mean(axis=0) for row in labelled])
            calibrated = np.array([trust.calibration.probabilities(row["by_fold"]) for row in labelled])
            labels = np.array([classes.index(row["label"]) for row in labelled])
            metrics |= set_metrics(labelled) | {
                "calibration_error_before": calibration_error(raw, labels),
                "calibration_error": calibration_error(calibrated, labels),
                "log_loss_before": log_loss(raw, labels),
                "log_loss": log_loss(calibrated, labels),
            }
        elif within := [
            row["interval_low"] <= row["label"] <= row["interval_high"] for row in labelled if "interval_low" in row
        ]:
            metrics["coverage"] = float(np.mean(within))
        tables["trust_metrics"].append(metrics | {"labelled": len(labelled)})
    return tables
