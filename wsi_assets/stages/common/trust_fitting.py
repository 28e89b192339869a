"""Learn from an experiment's own slides how far to trust its ensemble, and judge that on external cohorts."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from wsi_assets.digests import digest
from wsi_assets.scoring.calibration import Calibration, Floats, calibration_error
from wsi_assets.scoring.novelty import Novelty
from wsi_assets.scoring.trust import Trust, few_patches
from wsi_assets.stages.experiment.scope import Example

Row = dict[str, Any]


class Predicted(NamedTuple):
    """One usable slide: what the folds that never saw it say, and its bag as the first fold's encoder sees it."""

    example: Example
    unseen_by: list[Floats]
    mean_feature: Floats | None
    patches: int


def fit_trust(own: Sequence[Predicted], classes: Sequence[str], *, coverage: float) -> Trust:
    # Two slides of one patient are not independent evidence, so one stands for each.
    shuffled = sorted(own, key=lambda slide: digest(slide.example.slide_id))
    tested = {slide.example.case_id: slide for slide in shuffled if slide.unseen_by}.values()
    calibration = Calibration.fit(
        np.array([np.mean(slide.unseen_by, axis=0) for slide in tested]).reshape(-1, len(classes)),
        np.array([classes.index(str(slide.example.label)) for slide in tested], np.int64),
        coverage=coverage,
    )
    described = [slide for slide in shuffled if slide.mean_feature is not None]
    means = np.array([slide.mean_feature for slide in described])
    novelty = Novelty.fit(means, [slide.example.case_id for slide in described])
    return Trust(calibration, novelty, few_patches([slide.patches for slide in own]))


def judge_trust(trust: Trust, external: Sequence[Predicted], classes: Sequence[str]) -> Mapping[str, list[Row]]:
    """Return the rows of `external_scores`, `external_probabilities` and `trust_metrics`."""
    tables: dict[str, list[Row]] = defaultdict(list)
    by_cohort: dict[str, list[Row]] = defaultdict(list)
    for example, by_fold, mean_feature, patches in external:
        score: Row = dict(trust.score(classes, np.array(by_fold), np.asarray(mean_feature), patches))
        where = {"cohort": example.cohort, "slide_id": example.slide_id}
        tables["external_probabilities"] += [
            where | {"class": name, "probability": probability}
            for name, probability in score.pop("probabilities").items()
        ]
        tables["external_scores"].append(row := where | {"case_id": example.case_id, "label": example.label} | score)
        by_cohort[example.cohort].append(row | {"raw": np.mean(by_fold, axis=0)})
    for cohort, rows in by_cohort.items():
        flags = [row["out_of_distribution"] for row in rows if row["novelty"] is not None]
        metrics: Row = {
            "cohort": cohort,
            "slides": len(rows),
            "out_of_distribution": float(np.mean(flags)) if flags else None,
        }
        if labelled := [row for row in rows if row["label"] is not None]:
            raw = np.array([row["raw"] for row in labelled])
            labels = np.array([classes.index(row["label"]) for row in labelled])
            metrics |= set_metrics(labelled) | {
                "calibration_error_before": calibration_error(raw, labels),
                "calibration_error": calibration_error(trust.calibration.calibrate(raw), labels),
            }
        tables["trust_metrics"].append(metrics | {"labelled": len(labelled)})
    return tables


def set_metrics(labelled: Sequence[Row]) -> Row:
    return {
        "coverage": float(np.mean([row["label"] in row["prediction_set"] for row in labelled])),
        "mean_set_size": float(np.mean([len(row["prediction_set"]) for row in labelled])),
    }
