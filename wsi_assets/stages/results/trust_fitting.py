"""Learn from an experiment's own slides how far to trust its ensemble, and judge that on external cohorts."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from wsi_assets.digests import digest
from wsi_assets.evaluation.weighted import Floats
from wsi_assets.objectives.calibration import ClassCalibration, calibration_error, log_loss
from wsi_assets.objectives.covariate_head import CovariateHead
from wsi_assets.objectives.objective import Calibration, HeldOut, Objective
from wsi_assets.scoring.novelty import Novelty
from wsi_assets.scoring.trust import Trust, few_patches
from wsi_assets.stages.experiment.scope import Example
from wsi_assets.stages.results.predicting import Described
from wsi_assets.store.tables import Row

Unseen = Iterable[tuple[Example, Floats]]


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
    for example, by_fold, mean_feature, patches in external:
        score = trust.score(classes, np.array(by_fold), np.asarray(mean_feature), patches)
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


def set_metrics(labelled: Sequence[Row]) -> Row:
    """Return how often the prediction sets hold the label, and their mean size."""
    return {
        "coverage": float(np.mean([row["label"] in row["prediction_set"] for row in labelled])),
        "mean_set_size": float(np.mean([len(row["prediction_set"]) for row in labelled])),
    }
