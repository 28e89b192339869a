"""Predict an experiment's slides with each fold that holds them, and learn from that how far to trust the ensemble."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from wsi_assets.bags.feature_bag import FeatureBag
from wsi_assets.bags.files import mean_feature, odd_scale, scale_of, usual_scales
from wsi_assets.cohorts.likeness import narrowed
from wsi_assets.digests import digest
from wsi_assets.engine.database import Row
from wsi_assets.errors import StudyError
from wsi_assets.evaluation.weighted import Floats
from wsi_assets.grouping import grouped
from wsi_assets.models.aggregator import Aggregator
from wsi_assets.models.catalog import row_of
from wsi_assets.objectives import objective_of
from wsi_assets.objectives.calibration import ClassCalibration, calibration_error, log_loss, set_metrics
from wsi_assets.objectives.covariate_head import CovariateHead, with_rare_pooled
from wsi_assets.objectives.objective import Calibration, HeldOut, Objective
from wsi_assets.pipeline.experiment.scope import Example, Folds, SlideName, Subgroups
from wsi_assets.pipeline.shared.predictions import label_columns, predictions_from
from wsi_assets.pipeline.slide.features import patches_in
from wsi_assets.recipes import ModelRecipe
from wsi_assets.scoring.shift import Reference
from wsi_assets.scoring.trust import Novelty, Trust, few_patches

_NOT_A_NUMBER = "The model's prediction for it is not a number."
Unseen = Collection[tuple[Example, Floats]]
"""Predictions by networks that never trained on the patient."""


class BagPrediction(NamedTuple):
    """What one fold predicts of a slide, or of a patient's bag, for which their first slide stands."""

    fold: int
    level: str
    example: Example
    values: Floats


class Described(NamedTuple):
    """One usable slide: what each fold that holds it predicts, and its mean feature for judging novelty."""

    example: Example
    by_fold: list[Floats]
    mean_feature: Floats | None
    patches: int


class Predicted(NamedTuple):
    bags: list[BagPrediction]
    slides: list[Described]
    word_counts: list[Row]
    without_coords: set[str]
    """The slides that lack the coordinates which a fold trained with."""
    unpredicted: dict[SlideName, str]
    """Why each has no prediction."""
    usual_scales: Sequence[float]
    """Of the experiment's own bags. Empty where each fold has an encoder of its own."""

    def rows(self, recipe: ModelRecipe) -> pl.DataFrame:
        """Return them in the columns of `all_predictions`. A number or a risk is kept only for a whole bag."""
        return predictions_from(
            {"fold": fold, "cohort": one.cohort, "part": one.part, "level": level, "case_id": one.case_id}
            | {"slide_id": one.slide_id if level == "slide" else None, **label_columns(one.label)}
            | ({"probabilities": own.tolist()} if recipe.classes else {"value": own.item()})
            for fold, level, one, own in self.bags
            if recipe.classes or level == recipe.unit
        )

    def calibration(
        self, recipe: ModelRecipe, cross_fitted: Unseen, coverage: float, folds: int, horizons: Sequence[float]
    ) -> Calibration:
        """Calibrate the mean of all folds.

        Its intervals and risk groups come from all patients, each as predicted by a network that never saw them.
        """
        objective = objective_of(recipe)
        if objective.classes:
            tested, validated = self._in_part("test", "slide"), self._in_part("val", "slide")
            return calibrate(objective, tested, coverage, validated=validated, folds=folds)
        # The tested come last, so that the sheet's label counts and not a reviewer's.
        return calibrate(objective, [*cross_fitted, *self._in_part("test", recipe.unit)], coverage, horizons=horizons)

    def _in_part(self, part: str, level: str) -> Unseen:
        return [(one.example, one.values) for one in self.bags if one.level == level and one.example.part == part]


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
    readers = _readers_by_bag(folds, usable, models[0].recipe.unit)
    bags, word_counts, without_coords, scales = [], [], set(), {}
    slides: dict[SlideName, Described] = {}
    for done, (paths, uses) in enumerate(readers.items()):
        bag = FeatureBag.read(paths, with_coords=models[0].reads_coords)
        outputs = {fold: models[fold].scaled(models[fold].predict(bag)) for fold in {use[0] for use in uses}}
        for fold, level, example in uses:
            joined = heads[fold]([example.covariates], outputs[fold][None])[0] if heads else outputs[fold]
            bags.append(BagPrediction(fold, level, example, models[fold].objective.decode(joined)))
            if level == "patient":
                continue
            if models[fold].misses_coords(bag):
                without_coords.add(example.slide_id)
            word_counts += _word_counts(models[fold], bag, fold, example)
            if example.name not in slides:
                mean = mean_feature(bag.features) if fold == 0 or not encoder_per_fold else None
                slides[example.name] = Described(example, [], mean, patches_in(example.bag, len(bag)))
                scales[example.name] = scale_of(bag.features)
            slides[example.name].by_fold.append(bags[-1].values)
        on_progress(done / len(readers))

    left_out = {name: _NOT_A_NUMBER for name, slide in slides.items() if not np.isfinite(slide.by_fold).all()}
    external = [name for name, slide in slides.items() if slide.example.part == "external"]
    if not (own_slides := slides.keys() - {*external, *left_out}):
        raise StudyError("The model predicts no number for any slide. Check its bags, and its learning rate.")
    # An exported model holds these, and all their digits would confirm two training slides.
    ends = () if encoder_per_fold else usual_scales([scales[name] for name in own_slides])
    usual = [float(f"{end:.2g}") for end in ends]
    left_out |= {name: why for name in external if usual and (why := odd_scale(scales[name], usual))}
    if not left_out:  # A patient's bag may fail where each of their slides does not.
        failed = {one.example.patient for one in bags if not np.isfinite(one.values).all()}
        left_out = {name: _NOT_A_NUMBER for name, slide in slides.items() if slide.example.patient in failed}
    if not left_out:
        bags.sort(key=lambda one: (one.fold, one.level == "patient"))
        return Predicted(bags, list(slides.values()), word_counts, without_coords, {}, usual)
    rest = {one for one in usable if one[1:] not in left_out}
    again = predict(models, heads, folds, rest, encoder_per_fold=encoder_per_fold, on_progress=on_progress)
    return again._replace(unpredicted=left_out | again.unpredicted)


def _readers_by_bag(
    folds: Folds, usable: Collection[tuple[int, str, str]], unit: str
) -> dict[tuple[Path, ...], list[tuple[int, str, Example]]]:
    """Return, by a bag's files, each fold that predicts it, with the level and the example that stands for it."""
    readers: dict[tuple[Path, ...], list[tuple[int, str, Example]]] = defaultdict(list)
    for fold, examples in enumerate(folds):
        own = [one for one in examples if (fold, *one.name) in usable]
        for slide in own:
            readers[(slide.path,)].append((fold, "slide", slide))
        for slides in grouped((one.patient, one) for one in own).values() if unit == "patient" else ():
            label = next((one.label for one in slides if one.label is not None), None)
            readers[tuple(one.path for one in slides)].append((fold, "patient", replace(slides[0], label=label)))
    return readers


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
    objective: Objective,
    tested: Unseen,
    coverage: float,
    *,
    validated: Unseen = (),
    folds: int = 1,
    horizons: Sequence[float] = (),
) -> Calibration:
    """Calibrate a model that averages `folds` folds."""
    bags, unseen = _one_bag_each(tested), _one_bag_each([*tested, *validated])
    held_out = HeldOut(
        list(bags.values()),
        objective.targets([example.label for example in bags]),
        [own for own in unseen.values() if len(own) > 1],
        folds,
        horizons,
    )
    return objective.calibrate(held_out, coverage=coverage)


def _one_bag_each(predictions: Unseen) -> dict[Example, Floats]:
    """Keep one slide of each patient, with all its predictions. Two slides of a patient are no independent evidence."""
    examples = {example.slide_id: example for example, _ in predictions}
    by_bag = grouped((example.slide_id, prediction) for example, prediction in predictions)
    chosen = {examples[slide_id].case_id: slide_id for slide_id in sorted(by_bag, key=digest)}.values()
    return {examples[slide_id]: np.array(by_bag[slide_id]) for slide_id in chosen}


def with_own_slides(
    trust: Trust, slides: Sequence[Described], objective: Objective, groups: Mapping[str, str], sites: Subgroups | None
) -> Trust:
    """Let it doubt a bag that is unlike the experiment's own or far smaller, and an inbox that shifts from them.

    `groups` has any held-out sites. An inbox is held against one slide of each patient, in the strata of the folds.
    """
    own = [slide for slide in slides if slide.example.part != "external" and not slide.example.is_unfit]
    own.sort(key=lambda slide: digest(slide.example.slide_id))
    means = {slide.example: slide.mean_feature for slide in own if slide.mean_feature is not None}
    novelty = Novelty.fit(np.array(list(means.values())), [one.case_id for one in means], groups)
    chosen = {one.case_id: one for one in means if one.label is not None}
    kinds = objective.strata({patient: one.label for patient, one in chosen.items()})
    site_of = {(cohort, slide_id): site for cohort, _, slide_id, site in sites.slides} if sites else {}
    reference = Reference.fit(
        narrowed(np.array([means[one] for one in chosen.values()])),
        [kinds[patient] for patient in chosen],
        [site_of.get(one.name) for one in chosen.values()],
    )
    return replace(trust, novelty=novelty, few_patches=few_patches([one.patches for one in own]), reference=reference)


def judge_trust(
    trust: Trust, slides: Sequence[Described], classes: Sequence[str], sent: Mapping[str, int]
) -> Mapping[str, list[Row]]:
    """Return the rows of `trust_metrics` and, for classes, of `external_scores` and `external_probabilities`.

    `sent` counts each external cohort's slides, usable or not.
    """
    scores, probabilities = [], []
    by_cohort: dict[str, list[Row]] = {cohort: [] for cohort in sent}
    for example, by_fold, mean, patches in (one for one in slides if one.example.part == "external"):
        score = trust.score(classes, np.array(by_fold), np.asarray(mean), patches)
        where = {"cohort": example.cohort, "slide_id": example.slide_id}
        for name, probability in score.pop("probabilities", {}).items():
            probabilities.append(where | {"class": name, "probability": probability})
        scores.append(where | {"case_id": example.case_id, "label": example.label} | score)
        by_cohort[example.cohort].append(scores[-1] | {"by_fold": np.array(by_fold)})
    metrics = [
        {"cohort": cohort, "slides": len(rows), "excluded": sent[cohort] - len(rows)}
        | _trust_metrics(rows, trust.calibration, classes)
        for cohort, rows in by_cohort.items()
    ]
    of_classes = {"external_scores": scores, "external_probabilities": probabilities} if classes else {}
    return {"trust_metrics": metrics, **of_classes}


def _trust_metrics(scores: Sequence[Row], calibration: Calibration, classes: Sequence[str]) -> Row:
    flags = [row["out_of_distribution"] for row in scores if row["novelty"] is not None]
    metrics: Row = {"out_of_distribution": fmean(flags) if flags else None}
    labelled = [row for row in scores if row["label"] is not None]
    if labelled and isinstance(calibration, ClassCalibration):
        raw = np.array([row["by_fold"].mean(axis=0) for row in labelled])
        calibrated = np.array([calibration.probabilities(row["by_fold"]) for row in labelled])
        labels = np.array([classes.index(row["label"]) for row in labelled])
        metrics |= set_metrics(labelled)
        for name, metric in (("calibration_error", calibration_error), ("log_loss", log_loss)):
            metrics |= {f"{name}_before": metric(raw, labels), name: metric(calibrated, labels)}
    elif bounded := [row for row in labelled if "interval_low" in row]:
        metrics["coverage"] = fmean(row["interval_low"] <= row["label"] <= row["interval_high"] for row in bounded)
    return metrics | {"labelled": len(labelled)}
