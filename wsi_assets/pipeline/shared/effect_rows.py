"""The rows of `effect_ratios`: what the held-out image score and each covariate say, alone and adjusted."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from wsi_assets.cohorts.clinical import Value, Values
from wsi_assets.cohorts.spellings import as_people_sort, plain
from wsi_assets.engine.database import Row
from wsi_assets.evaluation.ratios import Fit, Patients, Ratio, interaction
from wsi_assets.evaluation.weighted import Floats, log_odds
from wsi_assets.grouping import grouped
from wsi_assets.objectives.classification import Ordinal
from wsi_assets.objectives.covariate_head import RARE, common_categories
from wsi_assets.objectives.objective import Objective
from wsi_assets.pipeline.experiment.scope import ExperimentScope, Subgroups
from wsi_assets.pipeline.experiment.selection import Results, results_of
from wsi_assets.pipeline.shared.metric_rows import MOST_VALUES
from wsi_assets.pipeline.shared.predictions import (
    IS_LABELLED,
    IS_TESTED,
    each_once,
    labelled,
    probabilities_of,
    read_predictions,
)

_MOST_CLASSES = 8


def has_ratios(experiment: ExperimentScope) -> bool:
    """An odds ratio with nothing to adjust for or to compare says no more than the AUC."""
    if not (classes := experiment.recipe.classes):
        return bool(experiment.settings.event)
    return len(classes) <= _MOST_CLASSES and bool(experiment.covariates or experiment.subgroups or _strata(experiment))


def _strata(experiment: ExperimentScope) -> tuple[Subgroups, ...]:
    """Cox's model bears any number of sites. An intercept for each of many values would inflate an odds ratio."""
    if not experiment.recipe.classes:
        return (experiment.sites,) if experiment.sites else ()
    return tuple(
        own
        for own in experiment.confounders
        if own.column not in experiment.covariates and len({name for *_, name in own.slides if name}) <= MOST_VALUES
    )


class _Factor(NamedTuple):
    """The image or a covariate, as inputs [patients, terms] that are NaN where it is missing."""

    terms: list[Row]
    inputs: Floats


@dataclass(frozen=True, kw_only=True)
class Effects:
    """What the ratios need beyond the experiment's own predictions."""

    sees_image: bool
    image_only: Results | None
    """Where its own predictions hold the covariates too."""
    columns: tuple[str, ...]
    values: tuple[tuple[str, str, Values], ...]
    """Each tested slide's cohort, patient and covariates, as the sheet spells them."""
    strata: tuple[Subgroups, ...]
    """The columns within whose values the image is judged again."""

    @classmethod
    def of(cls, experiment: ExperimentScope) -> Self | None:
        if not has_ratios(experiment):
            return None
        columns = experiment.covariates
        cells = ((name, one.row.get(name) or "") for one in reversed(experiment.slides) for name in columns)
        spelt: dict[tuple[str, Value], Value] = {(name, plain(text)): text for name, text in cells}
        tested = {one.name: one for fold in experiment.folds for one in fold if one.part in {"test", "external"}}
        values = (
            (*one.patient, tuple(spelt.get(pair, pair[1]) for pair in zip(columns, one.covariates, strict=True)))
            for one in tested.values()
        )
        return cls(
            sees_image=experiment.recipe.sees_image,
            image_only=results_of(experiment.image_only) if experiment.image_only else None,
            columns=columns,
            values=tuple(values) if columns else (),
            strata=_strata(experiment),
        )

    def rows(
        self, predictions: pl.DataFrame, objective: Objective, subgroups: Sequence[Subgroups], groups: Mapping[str, str]
    ) -> Iterator[Row]:
        if self.image_only:
            predictions = read_predictions(self.image_only.artifact.folder, objective)
        for outcome, classes in _outcomes(objective).items():
            scored = _scored(predictions.filter(level="patient"), objective, classes).filter(IS_LABELLED, IS_TESTED)
            for (cohort, part), rows in scored.group_by("cohort", "part", maintain_order=True):
                once = each_once(rows, objective)
                targets = labelled(once, objective).targets
                outcomes = np.isin(targets, classes).astype(float) if classes else targets
                patients = Patients.of(outcomes, once["fold"], once["case_id"], groups if part == "test" else {})
                found = list(self._alone_and_adjusted(patients, once))
                for own in subgroups if self.sees_image else ():
                    found += _within(own, patients, once)
                where = {"cohort": cohort, "part": part, "outcome": outcome}
                yield from (where | {"position": position} | row for position, row in enumerate(found))

    def _alone_and_adjusted(self, patients: Patients, once: pl.DataFrame) -> Iterator[Row]:
        by_patient = grouped(((cohort, case_id), values) for cohort, case_id, values in self.values)
        covariates = [
            _factor(column, [[own[at] for own in by_patient[one]] for one in once["cohort", "case_id"].rows()])
            for at, column in enumerate(self.columns)
        ]
        images = [_Factor([{"per": 1.0}], once.select("value").to_numpy())] if self.sees_image else []
        if images and patients.outcomes.ndim == 2:
            is_high = once.select(pl.col("risk_group") == "high").to_numpy().astype(float)
            images.append(_Factor([{"category": "high", "reference": "low"}], is_high))
        for factor in (*images, *covariates):
            yield from _model("alone", patients, [factor])
        adjusted = []
        if len(images[:1] + covariates) > 1:
            adjusted = list(_model("adjusted", patients, images[:1] + covariates))
            yield adjusted[0]
            # The risk group takes the score's place in a model of its own, whose covariates would only repeat these.
            yield from (next(_model("adjusted", patients, [group, *covariates])) for group in images[1:])
            yield from adjusted[1:]
        if images:
            yield from self._stratified(patients, once, [images[0], *covariates], adjusted)

    def _stratified(
        self, patients: Patients, once: pl.DataFrame, factors: Sequence[_Factor], adjusted: Sequence[Row]
    ) -> Iterator[Row]:
        """Judge the image again within `strata`, and each covariate whose categories' hazards are out of step."""
        changing = {row["covariate"] for row in adjusted if "reference" in row and (row["p_proportional"] or 1) < 0.05}
        strata = {
            column: one.inputs @ np.arange(1, len(one.terms) + 1)
            for one in factors
            if (column := one.terms[0].get("covariate")) in changing
        }
        for own in self.strata:
            if len(set(names := _names(own, once)) - {""}) > 1:
                strata[own.column] = np.where(names == "", np.nan, np.unique(names, return_inverse=True)[1])
        for column, within in strata.items():
            inputs = np.where(np.isnan(within)[:, None], np.nan, np.hstack([one.inputs for one in factors]))
            fit = patients.fit(inputs, predicted=1, within=np.nan_to_num(within))
            yield _row("stratified", fit, fit.ratios[0]) | {"covariate": column, "per": 1.0}


def _outcomes(objective: Objective) -> dict[str | None, list[int]]:
    """Return each outcome's name and its classes. Survival has one, with neither."""
    names = objective.classes
    if len(names) > 2 and isinstance(objective, Ordinal):
        upwards = (list(range(at, len(names))) for at in range(1, len(names)))
        return {names[own[0]] + " or higher" * (len(own) > 1): own for own in upwards}
    return {name: [at] for at, name in enumerate(names) if at or len(names) > 2} or {None: []}


def _scored(rows: pl.DataFrame, objective: Objective, classes: Sequence[int]) -> pl.DataFrame:
    """Put each fold's risk, or its log odds of these classes, into `value`, in s.d. of its own training patients."""
    if classes:
        probabilities = probabilities_of(rows, len(objective.classes))
        rest = np.delete(probabilities, classes, axis=1).sum(axis=1)
        rows = rows.with_columns(value=log_odds(np.c_[rest, probabilities[:, classes].sum(axis=1)]))
    training = pl.col("value").filter(pl.col("part") == "train")
    return rows.with_columns(value=((pl.col("value") - training.mean()) / training.std(ddof=0)).over("fold"))


def _factor(column: str, by_patient: Sequence[Sequence[Value]]) -> _Factor:
    """Where a patient's slides differ, a number is their mean, and a category is missing."""
    stated = [{value for value in own if value is not None} for own in by_patient]
    if any(isinstance(value, float) for own in stated for value in own):
        numbers = np.array([fmean(map(float, own)) if own else np.nan for own in stated])
        per = _round_unit(numbers[np.isfinite(numbers)])
        return _Factor([{"covariate": column, "per": per}], numbers[:, None] / per)
    texts = [str(*own) if len(own) == 1 else None for own in stated]
    common = common_categories((str(patient), text) for patient, text in enumerate(texts))
    texts = [text if text is None or text in common else RARE for text in texts]
    counts = Counter(sorted(filter(None, texts), key=as_people_sort))
    reference = max(counts, key=counts.__getitem__, default=None)
    if not (names := [name for name in counts if name != reference]):  # Its row says why it has no ratio.
        return _Factor([{"covariate": column}], np.zeros((len(texts), 1)))
    inputs = np.array([[np.nan if text is None else text == name for name in names] for text in texts], float)
    return _Factor([{"covariate": column, "category": name, "reference": reference} for name in names], inputs)


def _round_unit(numbers: Floats) -> float:
    """Return the power of ten that is nearest to their spread, such as 10 years of age. A count keeps whole units."""
    unit = 10.0 ** round(math.log10(numbers.std())) if np.ptp(numbers) else 1.0
    return max(unit, 1.0) if np.array_equal(numbers, numbers.round()) else unit


def _model(analysis: str, patients: Patients, factors: Sequence[_Factor]) -> Iterator[Row]:
    terms, inputs = [term for one in factors for term in one.terms], np.hstack([one.inputs for one in factors])
    fit = patients.fit(inputs, predicted=sum("covariate" not in term for term in terms))
    is_complete = np.isfinite(inputs).all(axis=1)
    for term, ratio, own in zip(terms, fit.ratios, inputs.T, strict=True):
        events = patients.events[is_complete & (own == 1)]
        counts = {"category_patients": len(events), "category_events": int(events.sum())} if "category" in term else {}
        yield _row(analysis, fit, ratio) | term | counts


def _within(subgroups: Subgroups, patients: Patients, once: pl.DataFrame) -> list[Row]:
    """Judge the image in each group."""
    names, scores = _names(subgroups, once), once.select("value").to_numpy()
    fits = {
        name: patients.where(names == name).fit(scores[names == name], predicted=1)
        for name in sorted(filter(None, set(names.tolist())), key=as_people_sort)
    }
    p_interaction = interaction([one.ratios[0] for one in fits.values()])
    shared = {"covariate": subgroups.column, "per": 1.0, "p_interaction": p_interaction}
    return [_row("subgroup", fit, fit.ratios[0]) | shared | {"category": name} for name, fit in fits.items()]


def _names(subgroups: Subgroups, once: pl.DataFrame) -> np.ndarray:
    """Return each patient's group. It is empty for one with no value, or whose slides differ."""
    stated = grouped(((cohort, case_id), name) for cohort, case_id, _, name in subgroups.slides if name)
    by_patient = (set(stated[patient]) for patient in once["cohort", "case_id"].rows())
    return np.array([min(own) if len(own) == 1 else "" for own in by_patient])


def _row(analysis: str, fit: Fit, ratio: Ratio) -> Row:
    return {
        "analysis": analysis,
        **dict(zip(("ratio", "low", "high", "note"), ratio.estimate, strict=True)),
        "p_value": ratio.p_value,
        "patients": fit.patients,
        "events": fit.events,
        "p_proportional": ratio.p_proportional,
        "p_all_proportional": fit.p_proportional,
    }
