"""How predictions were made of held-out patients, and how they were judged."""

from collections.abc import Iterator

from wsi_assets.cohorts.splits import INNER_FOLDS
from wsi_assets.evaluation.bootstrap import FEWEST_CASES, FEWEST_PATIENTS, RESAMPLES
from wsi_assets.evaluation.widening import FEWEST_GROUPS
from wsi_assets.reports.citations import cite
from wsi_assets.reports.methods.facts import Facts
from wsi_assets.reports.wording import listed, metric_name, percent


def predictions(facts: Facts, *, is_ensemble: bool) -> Iterator[str]:
    recipe = facts.recipe
    cross_fitted = f"the fold's training patients, each predicted by one of {INNER_FOLDS} models that had not seen them"
    if point := facts.protocol.operating_point:
        yield f"The model gave a probability of {recipe.classes[1]}, which was its prediction from a threshold upwards."
        yield (
            f"Each fold set that threshold on its validation {recipe.unit}s, aiming at a {point.aim} of "
            f"{percent(point.target)} for {recipe.classes[1]}, and applied it unchanged to those that it tested."
        )
    elif recipe.classes:
        yield "The model gave a probability for each class, and the likeliest was its prediction."
    elif facts.quantity == "value":
        coverage = percent(facts.protocol.coverage)
        yield f"The model gave a number, with a conformal interval that aimed to cover {coverage} of patients."
        yield f"Its width came from {cross_fitted}."
    else:
        yield "The model gave a risk, which was centred and scaled on its fold's training patients."
        yield f"High risk was above the median of {cross_fitted}."
    if recipe.unit == "slide":
        pooling = "that of their most suspicious slide" if recipe.task == "detection" else "the mean over their slides"
        yield f"A patient's prediction was {pooling}."
    tested = facts.patients_in("test")
    if facts.folds[1:] and (facts.flow.cohorts[1:] or sum(map(len, tested)) > len(frozenset().union(*tested))):
        yield "Where several folds held a patient out, their predictions were averaged."
        if point:
            yield "The class then followed the mean of their log odds, each less its own fold's threshold."
    if recipe.classes and facts.flow.cohorts[1:] and not is_ensemble:
        yield (
            "The model for new scans, whose calibration we judged on external patients, averaged the folds' logits. "
            f"Its temperature, and prediction sets that aimed to cover {percent(facts.protocol.coverage)}, were fitted "
            "on the internal test predictions."
        )


def statistics(facts: Facts) -> Iterator[str]:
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
        curves = f"Kaplan\N{EN DASH}Meier curves{cite('kaplan_meier')}"
        yield f"The risk groups were compared by {curves} and the log-rank test."
        yield "Its p-value allowed for the folds and any held-out groups as the intervals did."
    on_one_set = f", or on a single test set by DeLong's test{cite('delong')}" * (
        headline == "auc" and len(recipe.classes) == 2
    )
    yield (
        f"Any comparison with another model was on the patients that both tested, within each fold, by a paired "
        f"bootstrap{on_one_set}. Its p-value is also given adjusted by Holm's method{cite('holm')}."
    )


def _intervals(facts: Facts) -> Iterator[str]:
    yield (
        f"The 95% confidence intervals (CI) are percentiles of {RESAMPLES:,} bootstrap resamples of patients, widened "
        "by Student's t for the number of events or of patients in the rarest class."
    )
    if len(set(facts.patients_in("test"))) > 1:
        yield "Near chance they were widened by up to √2, since folds train on each other's test patients."
        yield "They were extended upwards to chance and to the result within folds, which pooling can lower."
    if column := facts.planned["splits"].group_by:
        yield f"They were at least as wide as a jackknife over the values of {column}, given {FEWEST_GROUPS} or more."


def _named(metric: str) -> str:
    name = "area under the ROC curve (AUC)" if metric == "auc" else metric_name(metric)
    return f"{name}{cite(metric)}" if name[0].isupper() else f"the {name}"
