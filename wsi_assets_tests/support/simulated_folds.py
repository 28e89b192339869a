"""Five-fold studies of a synthetic cohort, in which a ridge regression stands for the network and all else is real."""

from collections import defaultdict

import numpy as np
import polars as pl

from wsi_assets.evaluation.judging import difference
from wsi_assets.evaluation.ratios import Patients
from wsi_assets.objectives.classification import Ordinal, Subtyping
from wsi_assets.objectives.covariate_head import CovariateHead
from wsi_assets.objectives.regression import Regression
from wsi_assets.objectives.survival import Survival
from wsi_assets.pipeline.shared.metric_rows import estimates
from wsi_assets.pipeline.shared.predictions import predictions_from, sample_of, with_calls

PATIENTS, SITES, FOLDS, WIDTH = 300, 20, 5, 8
TASKS = {
    "survival": Survival(),
    "classes": Subtyping(("a", "b")),
    "grades": Ordinal(("1", "2", "3")),
    "number": Regression(),
}
CHANCE = {"survival": 0.5, "classes": 0.5, "grades": 0, "number": 0}


def cohort(rng, task, signal, by_site):
    """Age and grade bear on the outcome. Five patients have a rare grade, and do well: none of them dies.

    With `by_site`, sites differ in size, in their outcomes and, apart from that, in their images.
    """
    site = rng.choice(SITES, PATIENTS, p=rng.dirichlet(np.full(SITES, 2)))
    age, image = rng.normal(size=PATIENTS), rng.normal(size=(PATIENTS, WIDTH))
    grade = np.where(np.arange(PATIENTS) < 5, 0, rng.integers(1, 4, PATIENTS))
    severity = 0.5 * age + 0.4 * (grade - 2) - 30 * (grade == 0) * (task != "number") + signal * image[:, 0]
    if by_site:
        severity, image = severity + rng.normal(size=SITES)[site], image + rng.normal(size=(SITES, WIDTH))[site]
    level = severity + rng.logistic(size=PATIENTS)
    death, lost = rng.exponential(np.exp(-severity)), rng.exponential(0.5, PATIENTS)
    targets = {
        "survival": np.column_stack([np.minimum(death, lost), death < lost]),
        "classes": (level > 0.5).astype(float),
        "grades": np.digitize(level, [-1, 1]).astype(float),
        "number": level,
    }[task]
    values = [(float(years), f"g{own}") for years, own in zip(age, grade, strict=True)]
    stratified = np.argsort(targets.reshape(PATIENTS, -1)[:, -1], kind="stable").argsort()
    return values, image, targets, site if by_site else stratified


def _image_model(objective, image, targets, training):
    """Return every patient's outputs. Like a network, it learns the mix of outcomes that it trained on."""
    taught = (targets[:, 1] if targets.ndim == 2 else targets)[training]
    centred = image - image[training].mean(axis=0)
    known = centred[training]
    score = centred @ np.linalg.solve(known.T @ known + 100 * np.eye(WIDTH), known.T @ taught)
    if not objective.classes:
        return (score + taught.mean() * (targets.ndim == 1))[:, None]
    score = 4 * (score + taught.mean() - (objective.outputs == 2 and len(objective.classes) == 3) / 2 - 0.5)
    return np.column_stack([score, 0 * score] if len(objective.classes) == 3 else [-score / 2, score / 2])


def cross_validated(objective, values, image, targets, group):
    """Return the test rows of the image, a shuffled image, the covariates and both, and each fold's head of both."""
    rows, heads, shuffled = defaultdict(list), [], np.random.default_rng(0).permutation(image)
    for fold in range(FOLDS):
        tested, inner = group % FOLDS == fold, group // FOLDS % 4
        cross_fitted = np.zeros((PATIENTS, objective.outputs))
        for held in (inner == one for one in range(4)):
            cross_fitted[held] = _image_model(objective, image, targets, ~tested & ~held)[held]
        outputs = {
            name: _image_model(objective, own, targets, ~tested)[tested]
            for name, own in (("image", image), ("shuffled", shuffled))
        }
        trained, test = ([values[at] for at in np.flatnonzero(side)] for side in (~tested, tested))
        for name, sees in (("covariates", 0), ("both", 1)):
            head = CovariateHead.fit(
                objective, ["age", "grade"], trained, sees * cross_fitted[~tested], targets[~tested]
            )
            outputs[name] = head(test, sees * outputs["image"])
        heads.append(head)
        for name, own in outputs.items():
            rows[name].append(rows_of(objective, fold, np.flatnonzero(tested), targets[tested], objective.decode(own)))
    return {name: pl.concat(own) for name, own in rows.items()}, heads


def rows_of(objective, fold, patients, targets, predicted):
    """Lay one fold's test patients out as `read_predictions` does."""

    def columns(target, own):
        if objective.classes:
            return {"label": objective.classes[int(target)], "probabilities": own.tolist()}
        observed, event = (target[0], bool(target[1])) if targets.ndim == 2 else (target, None)
        return {"observed": float(observed), "event": event, "value": own.item()}

    where = {"fold": int(fold), "cohort": "main", "part": "test", "level": "patient"}
    each = zip(patients, targets, predicted, strict=True)
    return with_calls(
        predictions_from(where | {"case_id": f"p{one:03}"} | columns(*own) for one, *own in each), objective
    )


def trial_of_image(seed, task, signal=0, by_site=False):
    """Return which claims a study makes of an image. With no `signal`, each is false."""
    objective, (*_, group) = TASKS[task], (drawn := cohort(np.random.default_rng(seed), task, signal, by_site))
    rows, heads = cross_validated(objective, *drawn)
    sites = {f"p{at:03}": str(site) for at, site in enumerate(group)} if by_site else {}
    samples = {name: sample_of(own, objective, sites) for name, own in rows.items()}
    metric = objective.metrics[objective.metric]
    alone = estimates(samples["image"], objective, {"it": metric})["it"]
    gain, p = difference(samples["both"], samples["covariates"], metric)
    _, p_of_images = difference(samples["image"], samples["shuffled"], metric)
    claims = {
        "the image adds": p is not None and gain.low > 0,
        "it differs from the covariates": p is not None and p < 0.05,
        "it differs from a shuffled image": p_of_images is not None and p_of_images < 0.05,
        "the interval excludes chance": alone.low is not None and not alone.low <= CHANCE[task] <= alone.high,
        "a coefficient runs away": any(
            abs(weight) > 5 for head in heads for *_, weight in head.effects(objective, with_image=False)
        ),
    }
    if task == "survival":
        own = samples["image"].rows
        found = Patients.of(own.targets, group % FOLDS, own.patients, sites).high_against_low(own.predicted[:, 0] > 0)
        claims["the log-rank test is significant"] = found["log_rank_p"].value < 0.05
    return claims
