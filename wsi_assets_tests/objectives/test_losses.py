import numpy as np
import pytest
import torch
from lifelines.datasets import load_rossi
from scipy.special import expit

from wsi_assets.objectives.classification import Ordinal
from wsi_assets.objectives.covariate_head import CovariateHead, fit_linear
from wsi_assets.objectives.objective import HeldOut
from wsi_assets.objectives.regression import Regression
from wsi_assets.objectives.survival import Survival


def test_coxs_likelihood_with_efrons_ties_on_rossi():
    rossi = load_rossi().to_numpy(float)
    weights, _ = fit_linear(Survival(), rossi[:, 2:], rossi[:, :2], penalty=0)
    loss = Survival().loss(torch.from_numpy(rossi[:, 2:] @ weights), rossi[:, :2]).item()
    assert (weights[0, 0], -loss * len(rossi)) == pytest.approx((-0.3794, -658.748), abs=1e-3)


def test_a_batch_without_events_teaches_nothing_and_extreme_risks_stay_finite():
    risks = torch.tensor([[900.0], [-900.0], [0.0]], requires_grad=True)
    assert Survival().loss(risks, np.array([[0, 0], [2, 0], [3, 0.0]])).item() == 0
    Survival().loss(risks, np.array([[0, 1], [2, 1], [3, 1.0]])).backward()
    assert risks.grad.isfinite().all()


def test_events_are_dealt_evenly_over_batches():
    follow_up = np.stack([np.arange(100), np.arange(100) < 8], axis=1).astype(float)
    batches = Survival().batches(list(range(100)), follow_up, 4)
    assert [follow_up[batch, 1].sum() for batch in batches] == [2] * 4
    assert sorted(np.concatenate(batches)) == list(range(100))


def test_grades_follow_cumulative_logits():
    outputs = np.random.default_rng(0).normal(0, 3, (50, 3))
    shares = Ordinal(tuple("abcd")).decode(outputs)
    assert shares.sum(axis=1) == pytest.approx(1)
    higher = Ordinal(tuple("abcd")).decode(outputs + np.array([1, 0, 0]))
    assert (higher.cumsum(axis=1)[:, :-1] < shares.cumsum(axis=1)[:, :-1]).all()
    assert Ordinal(("a", "b")).decode(outputs[:, :1])[:, 1] == pytest.approx(expit(outputs[:, 0]))


def test_conformal_intervals_cover_what_they_aim_at():
    errors = np.random.default_rng(0).standard_t(3, (2000, 20))
    reaches = [Regression().calibrate(HeldOut(np.zeros((19, 1, 1)), own[1:]), coverage=0.9).reach for own in errors]
    assert np.mean(np.abs(errors[:, 0]) <= reaches) == pytest.approx(0.9, abs=0.02)
    assert Regression().calibrate(HeldOut(np.zeros((8, 1, 1)), errors[0, :8]), coverage=0.9).reach is None


def test_covariates_keep_their_units_and_a_misleading_image_gets_no_weight():
    rng = np.random.default_rng(0)
    ages, noise = rng.uniform(40, 80, 300), rng.normal(size=300)
    values = [(age, "b" if at % 3 == 0 else "a") for at, age in enumerate(ages.tolist())]
    levels = np.array([2 * age + 5 * (kind == "b") for age, kind in values]) + noise / 100
    head = CovariateHead.fit(Regression(), ["age", "kind"], values, -noise[:, None], levels)
    effects = {term: weight for term, _, weight in head.effects(Regression())}
    assert effects == pytest.approx({"age": 2, "kind = b": 5, "image": 0}, abs=0.01)
    assert head([(None, "new")], np.zeros((1, 1))).item() == pytest.approx(levels.mean(), abs=0.01)
