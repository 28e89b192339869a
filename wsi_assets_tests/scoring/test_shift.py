"""The test of a shift, on synthetic mean features whose sites and classes are known."""

import numpy as np
import pytest

from wsi_assets.cohorts.likeness import narrowed
from wsi_assets.scoring.shift import Reference, Verdict

STREAMS = 40


def slides(random, classes, width, site=None):
    """Classes lie far apart, and a site moves each feature by half as much as patients differ."""
    means = 3 + random.normal(size=(len(classes), width)) * np.linspace(0.5, 1.5, width)
    means += 2 * np.random.default_rng(1).normal(size=(3, width))[classes]
    return narrowed(means if site is None else means + np.random.default_rng(site).choice([-0.5, 0.5], width))


def share_flagged(reference, draw):
    return np.mean([reference.judge(draw(), was_shifted=False).shifted for _ in range(STREAMS)])


@pytest.mark.parametrize(("patients", "width"), [(300, 64), (24, 64), (24, 1024)])
def test_a_new_site_is_flagged_and_no_mix_of_classes_is(patients, width):
    random, classes = np.random.default_rng(0), np.arange(patients) % 3
    reference = Reference.fit(slides(random, classes, width), classes)
    for mix in (np.arange(20) % 3, np.zeros(20, int), np.arange(20) // 17 + 1):
        assert share_flagged(reference, lambda mix=mix: slides(random, mix, width)) <= 1 / STREAMS
    assert share_flagged(reference, lambda: slides(random, np.arange(20) % 3, width, site=7)) >= 0.9


def test_a_mix_that_leans_to_one_known_site_is_no_shift_and_neither_are_three_slides_of_one_patient():
    random, one_class = np.random.default_rng(0), np.zeros(20, int)
    training = np.vstack([slides(random, one_class, 64, site) for site in range(10, 16)])
    reference = Reference.fit(training, [0] * 120, np.arange(120) // 20)

    def mix(count, more=()):
        return np.vstack([slides(random, [0], 64, site) for site in (*more, *random.integers(10, 16, count))])

    assert share_flagged(reference, lambda: mix(15, [12] * 5)) <= 1 / STREAMS
    assert share_flagged(reference, lambda: slides(random, one_class, 64, site=20)) >= 0.9
    assert share_flagged(reference, lambda: mix(18)[[0, 0, *range(18)]]) <= 1 / STREAMS


def test_a_baseline_of_one_class_takes_another_class_and_flags_another_site():
    random, classes = np.random.default_rng(0), np.arange(300) % 3
    training = Reference.fit(slides(random, classes, 64), classes)

    def scans(label, site):
        return training.without_kinds(slides(random, np.full(20, label), 64, site))

    baseline = Reference.fit(scans(0, site=7), [0] * 20)
    assert share_flagged(baseline, lambda: scans(1, site=7)) <= 0.1
    assert share_flagged(baseline, lambda: scans(0, site=8)) >= 0.9


def test_a_reference_holds_no_mean_of_few_patients_and_few_scans_get_no_verdict():
    random, kinds = np.random.default_rng(0), [0] * 12 + [1] * 6 + [2]
    training = slides(random, kinds, 64)
    reference = Reference.fit(training, kinds, ["large"] * 11 + ["small"] * 8)
    assert reference.sizes.tolist() == [11, 6]
    assert np.unique(np.linalg.eigvalsh(reference.whitening).round(6)).size == 2  # One axis, and not one per slide.
    assert reference.judge(training[:9], was_shifted=False) == Verdict(None, False)
    assert Reference.fit(training[:12], np.arange(12) % 3) is None
    assert not Reference.fit(np.ones((12, 4)), [0] * 12).judge(np.ones((20, 4)), was_shifted=False).shifted


def test_eight_slides_of_one_patient_in_a_row_start_no_shift_unless_they_are_known_to_be_eight_patients():
    random, one_class = np.random.default_rng(0), np.zeros(300, int)
    reference = Reference.fit(slides(random, one_class, 64), one_class)

    def with_a_run():
        return slides(random, one_class[:13], 64)[[*range(13), *[12] * 7]] + random.normal(scale=0.4, size=(20, 64))

    assert share_flagged(reference, with_a_run) <= 1 / STREAMS
    assert any(reference.judge(with_a_run(), was_shifted=False, knows_cases=True).shifted for _ in range(STREAMS))
