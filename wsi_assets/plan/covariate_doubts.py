"""Doubt a covariate that is missing, strange, or all but states the target, as the date of death does."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby, pairwise
from operator import itemgetter

import numpy as np

from wsi_assets.cohorts.covariates import Value
from wsi_assets.cohorts.sheet import SheetRow
from wsi_assets.cohorts.shortcuts import find_shortcut
from wsi_assets.doubts import Doubt, Note
from wsi_assets.errors import some_of
from wsi_assets.evaluation.weighted import Floats, spearman_r
from wsi_assets.plan.designs import Design
from wsi_assets.plurals import counted
from wsi_assets.recipes import COVARIATES_ONLY

_TELLING, _BINS, _FEWEST_PATIENTS, _FEWEST_PER_TERM = 0.9, 10, 10, 5


def covariate_doubts(design: Design) -> Iterator[Note]:
    if not design.covariates.columns:
        return
    rows = {row.case_id: row for row in design.labelled_rows}
    labels = {patient: design.target.label(row) for patient, row in rows.items()}
    strata, targets = list(design.objective.strata(labels).values()), design.objective.targets(list(labels.values()))
    yield from _too_many_terms(design, rows.values(), strata)
    for at, column in enumerate(design.covariates.columns):
        values = [design.covariates_of(design.cohort, row)[at] for row in rows.values()]
        if (
            _tells_strata(values, strata)
            or _parts_strata(values, strata)
            or _tells_rank(values, targets.reshape(len(rows), -1)[:, 0])
        ):
            gives = f"The covariate '{column}' alone all but gives the target away."
            if not design.is_no_shortcut(column):
                raise Doubt.GIVEAWAY_COVARIATE.refusal(
                    f"{gives} Remove it from covariates. If it is truly known when a slide is scanned, set "
                    f'not_shortcuts = ["{column}"], which marks every result.'
                )
            yield Doubt.GIVEAWAY_COVARIATE, gives
        if strange := sorted(_untrained_categories(design, at)):
            yield (
                Doubt.UNKNOWN_COVARIATE,
                f"A fold has no training patient with this {column}, and counts it as missing: {some_of(strange)}. "
                "Merge rare categories in the sheet.",
            )
        lacking = [
            row.slide_id
            for cohort, row in design.slides
            if design.covariates_of(cohort, row)[at] is None
            and (cohort is not design.cohort or design.target.label(row) is not None)
        ]
        if lacking:
            yield (
                Doubt.MISSING_COVARIATE,
                f"{counted(len(lacking), 'slide')} had no {column}, and got the training average: "
                f"{some_of(lacking, 3)}.",
            )


def _untrained_categories(design: Design, at: int) -> set[str]:
    own = {row.slide_id: design.covariates_of(design.cohort, row)[at] for row in design.rows}
    external = {design.covariates_of(cohort, row)[at] for cohort in design.external for row in cohort.sheet.rows}
    strange: set[Value] = set()
    for parts in design.parts:
        trained = {own[slide_id] for slide_id, part in parts.items() if part == "train"}
        strange |= external.union(map(own.get, parts)) - trained
    return {value for value in strange if isinstance(value, str)}


def _too_many_terms(design: Design, patients: Collection[SheetRow], strata: Sequence[str]) -> Iterator[Note]:
    """Tell if a fold has too few events, or too few patients of its rarest class, for the linear model's terms."""
    by_column = zip(*(design.covariates_of(design.cohort, row) for row in patients), strict=True)
    terms = int(design.recipe.model != COVARIATES_ONLY)
    terms += sum(max(1, len({value for value in own if isinstance(value, str)}) - 1) for own in by_column)
    stratum_of, counts = dict(zip((row.case_id for row in patients), strata, strict=True)), []
    for parts in design.parts:
        training = Counter(
            map(stratum_of.get, {row.case_id for row in design.rows if parts.get(row.slide_id) == "train"})
        )
        counts.append(min(training.values()) if design.objective.classes else training["event"] or training.total())
    if min(counts) < _FEWEST_PER_TERM * terms:
        what = counted(min(counts), "event" if "event" in strata and not design.objective.classes else "patient")
        what += " of a class" if design.objective.classes else ""
        yield (
            Doubt.FEW_FOR_COVARIATES,
            f"A fold weighs {counted(terms, 'term')} on only {what}. With fewer than "
            f"{_FEWEST_PER_TERM} for each, the weights are largely chance. Use fewer covariates, or merge categories.",
        )


def _tells_strata(values: Sequence[Value], strata: Sequence[str]) -> bool:
    """Tell whether the values, or only which of them are missing, nearly give each patient's class or event."""
    numbers = [value for value in values if isinstance(value, float)]
    can_bin = numbers and min(Counter(strata).values()) >= 2 * _BINS  # Fewer may share a bin by luck.
    edges = np.quantile(numbers, np.arange(1, _BINS) / _BINS) if can_bin else np.empty(0)
    few = len(set(numbers)) <= _BINS
    bins = [str(value if few or not isinstance(value, float) else np.searchsorted(edges, value)) for value in values]
    ways = (bins, [str(value is None) for value in values]) if len(set(strata)) > 1 else ()
    found = (find_shortcut("", list(zip(way, strata, strict=True))) for way in ways)
    return any(one and one.balanced_accuracy >= _TELLING for one in found)


def _parts_strata(values: Sequence[Value], strata: Sequence[str]) -> bool:
    """Tell whether each class has a range of numbers to itself, which shows even among few patients."""
    known = sorted((value, stratum) for value, stratum in zip(values, strata, strict=True) if isinstance(value, float))
    runs = [list(run) for _, run in groupby(known, key=itemgetter(1))]
    has_ties = any(lower[-1][0] == higher[0][0] for lower, higher in pairwise(runs))
    return 1 < len(runs) == len(set(strata)) and min(map(len, runs)) >= _FEWEST_PER_TERM and not has_ties


def _tells_rank(values: Sequence[Value], targets: Floats) -> bool:
    known = [at for at, value in enumerate(values) if isinstance(value, float)]
    if len(known) < _FEWEST_PATIENTS:
        return False
    numbers = np.array([values[at] for at in known], float)
    return bool(abs(spearman_r(targets[known], numbers[:, None], np.ones((1, len(known))))[0]) >= _TELLING)
