"""How well an encoder's features tell the site. It needs no label."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from wsi_assets.digests import in_digest_order
from wsi_assets.evaluation.judging import FEWEST_PATIENTS, Labelled, Sample, estimate
from wsi_assets.evaluation.weighted import Floats, auc, balanced_accuracy, unweighted
from wsi_assets.grouping import grouped

Origin = tuple[str, str]
"""A slide's patient and site."""
FOLDS = 5
_MOST_PER_SITE, _MOST_SITES = 100, 50


def telling_sites(origins: Iterable[Origin]) -> list[str]:
    """Return the largest sites that have enough patients, or none unless there are two."""
    sizes = Counter(dict(sorted(origins)).values())
    large = [site for site, patients in sizes.most_common(_MOST_SITES) if patients >= FEWEST_PATIENTS]
    return large if len(large) > 1 else []


def site_signal(means: Floats, origins: Sequence[Origin]) -> list[dict[str, float | None]]:
    """Return the row of `site_signal`, given each slide's mean feature, or no row if too few sites are large enough.

    One slide stands for each patient, since a second would be recognised as theirs and not as their site's.
    """
    from sklearn.linear_model import RidgeClassifierCV  # Slow to import, and planning does not need it.
    from sklearn.model_selection import StratifiedKFold, cross_val_predict
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    slide_of = {origins[at][0]: at for at in sorted(range(len(origins)), key=origins.__getitem__)}
    by_site = grouped((origins[slide_of[one]][1], slide_of[one]) for one in in_digest_order(slide_of, "site"))
    chosen = [by_site[site][:_MOST_PER_SITE] for site in telling_sites(origins)]
    if not chosen:
        return []
    slides, site = np.concatenate(chosen), np.repeat(np.arange(len(chosen)), list(map(len, chosen)))
    model = make_pipeline(StandardScaler(), RidgeClassifierCV(alphas=np.logspace(-1, 4, 6), class_weight="balanced"))
    scores = cross_val_predict(model, means[slides], site, cv=StratifiedKFold(FOLDS), method="decision_function")
    scores = np.column_stack([-scores, scores]) if scores.ndim == 1 else scores
    sample = Sample(Labelled([origins[at][0] for at in slides], site.astype(float), scores))
    # `judge` would widen it for the smallest site, which is only one of many here.
    found = estimate(sample.resampled(balanced_accuracy), patients=len(slides))
    counts = {"sites": len(chosen), "patients": len(slides), "chance": 1 / len(chosen)}
    accuracy = {"balanced_accuracy": found.value, "low": found.low, "high": found.high}
    return [counts | accuracy | {"auc": unweighted(auc, site.astype(float), scores)}]
