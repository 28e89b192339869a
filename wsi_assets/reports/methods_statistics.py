"""The methods' paragraphs on how the predictions were judged."""

from collections.abc import Iterable, Iterator

from wsi_assets.evaluation.judging import FEWEST_CASES, FEWEST_GROUPS, FEWEST_PATIENTS, MANY_GROUPS, RESAMPLES
from wsi_assets.objectives.covariate_head import FEWEST_IN_CATEGORY
from wsi_assets.reports.citations import cite
from wsi_assets.reports.facts import Facts
from wsi_assets.reports.wording import KAPLAN_MEIER, listed, metric_name

_SITES = "We give the results of each site's tested patients, with intervals that speak only for that site."
_CONFOUNDERS = (
    "We screened the sheet for columns that predicted the outcome, with numbers cut into thirds. For up to five of "
    "them, we give the main measure within each value, and its mean over the values, weighted by their pairs of "
    "differing outcomes. These analyses were not specified beforehand."
)
_JACKKNIFE = f"They were at least as wide as a jackknife over the values of {{}}, given {FEWEST_GROUPS} or more."


def analyses(facts: Facts) -> dict[str, Iterable[str]]:
    """Return the sentences of each paragraph, by its heading."""
    protocol = facts.protocol
    return {
        "Statistics": _statistics(facts),
        "Calibration": _calibration(facts) if facts.recipe.classes else (),
        "Sites": [_SITES] * protocol.has_sites,
        "Confounders": [_CONFOUNDERS] * protocol.has_confounders,
        "Hazard ratios" if facts.quantity == "risk" else "Odds ratios": _ratios(facts) if protocol.has_ratios else (),
        "Probabilities of survival": _probabilities(facts) if protocol.horizons else (),
    }


def _statistics(facts: Facts) -> Iterator[str]:
    recipe, (headline, *others) = facts.recipe, facts.flow.objective.metrics
    yield f"The main measure was {_named(headline)} by {recipe.unit}. We also give {listed(map(_named, others))}."
    if recipe.task == "ordinal":
        yield "Errors were counted in steps between classes."
    if len(recipe.classes) > 2:
        yield "The AUC was the mean of each class against the rest."
    yield f"Results pool the held-out predictions of all folds, and count each {recipe.unit} once."
    if facts.quantity == "risk" and facts.folds[1:]:
        yield "For the C-index, two test patients were compared only if one fold had tested both."
    yield from _intervals(facts)
    if len(recipe.classes) == 2:
        widened = ", widened where a patient's slides agree" if recipe.unit == "slide" else ""
        yield f"Sensitivity, specificity and predictive values have Wilson's interval{cite('wilson')}{widened}."
        clustered = f", extended to a patient's several slides{cite('obuchowski')}" if recipe.unit == "slide" else ""
        yield f"The interval of a single fold's AUC is by DeLong's method{cite('delong')}{clustered}."
    yield (
        f"No interval is given where it has no width, resamples fewer than {FEWEST_PATIENTS} patients, or rests on "
        f"fewer than {FEWEST_CASES} events or patients of a class."
    )
    if facts.folds[1:]:
        yield "Intervals hold the trained models fixed, so we give the standard deviation over folds beside them."
    if subgroups := facts.protocol.subgroups:
        yield f"We also give results in subgroups by {listed(subgroups, most=100)}."
    if facts.quantity == "risk":
        yield "Uno's C took the whole of follow-up, with no horizon."
        yield f"The median follow-up is by the reverse {KAPLAN_MEIER} method{cite('follow_up')}."
        curves = f"{KAPLAN_MEIER} curves{cite('kaplan_meier')}"
        yield f"The risk groups were compared by {curves}, their hazard ratio and the log-rank test."
        if facts.folds_differ:
            yield "That ratio and the test were stratified by fold, whereas the curves pooled the folds."
        yield "The test's p-value allowed for the folds and any held-out groups as that ratio's interval did."


def _intervals(facts: Facts) -> Iterator[str]:
    yield (
        f"The 95% confidence intervals (CI) are percentiles of {RESAMPLES:,} bootstrap resamples of patients, widened "
        "by Student's t for the number of events or of patients in the rarest class."
    )
    if facts.folds_differ:
        yield "Near chance they were widened by up to √2, since folds train on each other's test patients."
        yield "They were extended upwards to chance and to the result within folds, which pooling can lower."
    if facts.protocol.held_out_groups:
        yield _JACKKNIFE.format(facts.planned["splits"].group_by or "the site")
        yield "Those of an AUC, C-index or balanced accuracy then also covered that width on the scale of log odds."
    if facts.protocol.held_out_groups >= MANY_GROUPS:
        yield f"Where a pooled result took in {MANY_GROUPS} or more of those values, they were resampled whole."


def _named(metric: str) -> str:
    name = "area under the ROC curve (AUC)" if metric == "auc" else metric_name(metric)
    return f"{name}{cite(metric)}" if name[0].isupper() else f"the {name}"


def _calibration(facts: Facts) -> Iterator[str]:
    yield "We calibrated each fold's probabilities to the cohort's prevalence, by a temperature and an offset by class."
    if facts.folds_differ:
        yield "These were fitted on the held-out predictions of the patients whom that fold did not test."
        yield "The other folds' models, which made most of those, had trained on patients whom it did."
    else:
        yield "These were fitted on the predictions of the validation patients."
    yield f"With fewer than {FEWEST_PATIENTS} such patients, nothing was calibrated."
    if facts.flow.cohorts[1:]:
        yield "An external patient got the mean of the folds' probabilities, calibrated on the internal cohort."
    summed = ", summed over the classes" * (len(facts.recipe.classes) > 2)
    yield f"We judged the calibrated probabilities by the Brier score{summed}, and by a logistic regression on their"
    yield "log odds: its slope, and its intercept with the slope held at 1."
    yield "Within the cohort, that intercept is near 0 by design, and only external patients can test the prevalence."
    yield "The predicted class, the AUC and the average precision came from the uncalibrated probabilities."


def _ratios(facts: Facts) -> Iterator[str]:
    is_survival, sees_image = facts.quantity == "risk", facts.recipe.sees_image
    covariates = list(facts.planned.get("covariates", ()))
    terms = listed(["the image's score"] * sees_image + covariates, most=100)
    model = f"Cox's model{cite('cox')}, with Efron's rule for ties," if is_survival else "Logistic regression"
    yield f"{model} related the outcome of the tested patients to {terms}."
    if len(covariates) + sees_image > 1:
        yield "We fitted each alone and then all together, with no penalty and no selection of variables."
    if len(facts.recipe.classes) > 2:
        of = "grade and the higher ones were" if facts.recipe.task == "ordinal" else "class was"
        yield f"Each {of} set against the rest."
    if sees_image:
        score = ("risk" if is_survival else "log odds") + " by the model without covariates" * bool(covariates)
        yield f"The image's score was its held-out {score}, in standard deviations of its fold's training patients."
    if sees_image and is_survival:
        yield "It entered linearly, and in a second analysis as its two risk groups."
    if facts.folds_differ:
        own = "baseline hazard" if is_survival else "intercept"
        yield f"Each fold's test patients had their own {own}, so that no two folds' scores were compared."
    if covariates:
        yield f"Numbers entered linearly, and categories of under {FEWEST_IN_CATEGORY} patients were pooled."
        yield "Each of these models left out the patients who lacked one of its values."
    yield "Intervals and p-values are Wald's."
    if column := facts.planned["splits"].group_by:
        yield _JACKKNIFE.format(column)
    if sees_image and facts.folds_differ:
        yield "Near a ratio of 1, a prediction's were then widened by up to √2, since the folds share their training."
    if is_survival:
        yield f"We tested proportional hazards by Schoenfeld's residuals{cite('proportional')}, on {KAPLAN_MEIER} time."
    strata = ["site"] * facts.protocol.has_sites
    strata += ["any categorical covariate that failed that test at p < 0.05"] * bool(covariates)
    if is_survival and sees_image and strata:
        yield f"To test its sensitivity, we fitted the image's ratio again, stratified by {' or by '.join(strata)}."
    if not is_survival and sees_image and facts.protocol.has_confounders:
        yield "We fitted the image's ratio again for each confounder of few values, with an intercept for each value."
    if sees_image and facts.protocol.subgroups:
        yield "The image's ratio was also fitted within each subgroup, and Wald's test compared those for interaction."


def _probabilities(facts: Facts) -> Iterator[str]:
    times = listed(f"{horizon:,.10g}" for horizon in facts.protocol.horizons)
    at = f"{times} {facts.protocol.time_unit}" if facts.protocol.time_unit else f"the times {times}"
    yield f"We predicted the probability of being free of the event at {at}."
    yield (
        "Each fold fitted one coefficient of the risk, which could not be negative, and Breslow's baseline hazard"
        f"{cite('breslow')} to the same cross-fitted risks of its training patients that set its risk groups."
    )
    yield (
        f"The time-dependent AUC{cite('auc_at')} and the Brier score{cite('brier_at')} weighted each patient by the "
        f"inverse of {KAPLAN_MEIER}'s chance of being uncensored."
    )
    if facts.folds_differ:
        yield "That AUC compared patients only within a fold, and the other measures pooled all folds' probabilities."
    yield "Those weights took censoring to be independent of the risk, and stayed fixed in the bootstrap."
    yield (
        f"We judged calibration by {KAPLAN_MEIER}'s share with the event, overall and in up to five groups, and by "
        "Cox's coefficient of the predicted log cumulative hazard, with follow-up ended at the horizon."
    )
    if facts.protocol.held_out_groups >= FEWEST_GROUPS:
        yield "The intervals of that slope and of the ratio of observed to expected events had the same jackknife."
    yield f"{KAPLAN_MEIER}'s own intervals took patients to be independent."
    yield f"Decision curves{cite('decision')} gave the net benefit of acting on the probabilities."
