"""The methods' paragraphs on hazard and odds ratios, and on probabilities of survival."""

from collections.abc import Iterator

from wsi_assets.evaluation.judging import FEWEST_GROUPS
from wsi_assets.objectives.covariate_head import FEWEST_IN_CATEGORY
from wsi_assets.reports.citations import cite
from wsi_assets.reports.facts import Facts
from wsi_assets.reports.wording import listed

KAPLAN_MEIER = "Kaplan\N{EN DASH}Meier"


def ratios(facts: Facts) -> Iterator[str]:
    if not facts.protocol.has_ratios:
        return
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
    if len(set(facts.patients_in("test"))) > 1:
        own = "baseline hazard" if is_survival else "intercept"
        yield f"Each fold's test patients had their own {own}, so that no two folds' scores were compared."
    if covariates:
        yield f"Numbers entered linearly, and categories of under {FEWEST_IN_CATEGORY} patients were pooled."
        yield "Each of these models left out the patients who lacked one of its values."
    yield "Intervals and p-values are Wald's."
    if column := facts.planned["splits"].group_by:
        yield f"They were at least as wide as a jackknife over the values of {column}, given {FEWEST_GROUPS} or more."
    if sees_image and len(set(facts.patients_in("test"))) > 1:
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


def probabilities(facts: Facts) -> Iterator[str]:
    if not (horizons := facts.protocol.horizons):
        return
    times = listed(f"{horizon:,.10g}" for horizon in horizons)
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
    if len(set(facts.patients_in("test"))) > 1:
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
