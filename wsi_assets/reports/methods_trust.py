"""The paragraphs of the methods on calibration, sites and confounders."""

from collections.abc import Iterator

from wsi_assets.evaluation.judging import FEWEST_PATIENTS
from wsi_assets.reports.facts import Facts


def calibration(facts: Facts) -> Iterator[str]:
    if not (classes := facts.recipe.classes):
        return
    yield "We calibrated each fold's probabilities to the cohort's prevalence, by a temperature and an offset by class."
    if len(set(facts.patients_in("test"))) > 1:
        yield "These were fitted on the held-out predictions of the patients whom that fold did not test."
        yield "The other folds' models, which made most of those, had trained on patients whom it did."
    else:
        yield "These were fitted on the predictions of the validation patients."
    yield f"With fewer than {FEWEST_PATIENTS} such patients, nothing was calibrated."
    if facts.flow.cohorts[1:]:
        yield "An external patient got the mean of the folds' probabilities, calibrated on the internal cohort."
    summed = ", summed over the classes" * (len(classes) > 2)
    yield f"We judged the calibrated probabilities by the Brier score{summed}, and by a logistic regression on their"
    yield "log odds: its slope, and its intercept with the slope held at 1."
    yield "Within the cohort, that intercept is near 0 by design, and only external patients can test the prevalence."
    yield "The predicted class, the AUC and the average precision came from the uncalibrated probabilities."


def sites(facts: Facts) -> Iterator[str]:
    if facts.protocol.has_sites:
        yield "We give the results of each site's tested patients, with intervals that speak only for that site."


def confounders(facts: Facts) -> Iterator[str]:
    if facts.protocol.has_confounders:
        yield "We screened the sheet for columns that predicted the outcome, with numbers cut into thirds."
        yield "For up to five of them, we give the main measure within each value, and its mean over the values,"
        yield "weighted by their pairs of differing outcomes. These analyses were not specified beforehand."
