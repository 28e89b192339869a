"""What is in doubt about an experiment before any file is read. A refusal that nothing overrides is raised here."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations, groupby, pairwise
from math import isfinite
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from wsi_assets.cohorts.clinical import Value
from wsi_assets.cohorts.delimited import column_key
from wsi_assets.cohorts.leaks import Shortcut, find_shortcut, find_site_shortcut, is_twin_of_label, names_an_origin
from wsi_assets.cohorts.sheet import MASK_PREFIX, SITE, Sheet
from wsi_assets.cohorts.spellings import skeleton
from wsi_assets.doubts import Doubt, RaisedDoubt
from wsi_assets.errors import StudyError, counted, some_of
from wsi_assets.evaluation.weighted import Floats, spearman_r
from wsi_assets.pipeline.experiment.scope import Subgroups
from wsi_assets.pipeline.plan.cohorts import CohortPlan
from wsi_assets.pipeline.plan.designs import Design
from wsi_assets.pipeline.plan.folds import sites_of
from wsi_assets.recipes import Splits

_FOLDS_TO_TRY = (5, 4, 3, 2)
_TELLING, _BINS, _FEWEST_PATIENTS, _FEWEST_PER_TERM = 0.9, 10, 10, 5
_FEWEST_FOR_PAIRS, _MOST_FOR_PAIRS = 20, 2000
"""Among fewer patients some pair would tell by luck, and more would only take time."""
_DISOWN = 'If it does not say which hospital made a slide, set columns = { site = "" } in the cohort or its parts.'


class OpenShortcut(NamedTuple):
    column: str
    balanced_accuracy: float
    chance: float
    advice: str
    is_site: bool


def design_doubts(design: Design, shortcuts: Iterable[OpenShortcut]) -> list[RaisedDoubt]:
    return [
        *_of_sites(design),
        *((Doubt.SHORTCUT, explain(shortcut)) for shortcut in shortcuts),
        *covariate_doubts(design),
        *_of_left_out(design),
        *design.target.doubts,
    ]


def marks_of_files(design: Design) -> Iterator[Doubt]:
    """Yield what the warnings of its cohort, and of the slides that it uses, say of its results."""
    cohort, used = design.read_as[design.cohort], {row.slide_id for row in design.labelled_rows}
    yield from (doubt for part in (cohort, *cohort.leaves) for doubt, _ in part.id_doubts)
    if any(not used.isdisjoint(group) for group in cohort.twins()):
        yield Doubt.IDENTICAL_CONTENT
    if any(used & leaf.file_doubts.keys() & leaf.found.keys() for leaf in cohort.leaves):
        yield Doubt.DOUBTFUL_FILE


def shared_with_training(design: Design, cohort: CohortPlan) -> Iterator[RaisedDoubt]:
    """An external cohort rewards recognising the site, too, if it is from the training sites."""
    own = set(map(skeleton, sites_of(design.cohort.sheet, design.labelled_rows)))
    shared = sorted(site for site in {*cohort.sheet.sites.values()} if skeleton(site) in own)
    if cohort is not design.cohort and shared and _shortcut_by(design, str(design.cohort.sheet.site_column)):
        message = f"The external cohort '{cohort.name}' shares sites with training, where the site predicts the label"
        yield Doubt.SHARED_EXTERNAL_SITES, f"{message}: {some_of(shared)}."


def open_shortcuts(design: Design, confounders: Sequence[Subgroups]) -> list[OpenShortcut]:
    """Return the columns that predict the label, do not describe the disease, and are on both sides of a split."""
    sheet, found = design.cohort.sheet, []
    others = design.study.experiments.values()
    targets = (name for other in others for name in (other.target, *other.time, other.event or ""))
    passed_over = {"case_id", "slide_id", "label", "attention_threshold", SITE}
    passed_over |= set(map(column_key, (*targets, *design.settings.covariates)))
    for column in sheet.columns:
        if column != sheet.site_column and (column in passed_over or column.startswith(MASK_PREFIX)):
            continue
        shortcut, sides = _shortcut_by(design, column), design.sides(design.cohort, partial(_values_in, column))
        if shortcut and any(learnt & tested for learnt, tested in sides):
            advice = _advice(design, column, confounders)
            found.append(OpenShortcut(column, *shortcut, advice, _is_origin(sheet, column)))
    return found


def _shortcut_by(design: Design, column: str) -> Shortcut | None:
    """Return how well the column alone predicts the label, if it clearly does so and may tell how a slide was made."""
    sheet, strata = design.cohort.sheet, list(design.strata.values())
    if design.is_no_shortcut(column) or column in design.target.columns or len(set(strata)) < 2:
        return None
    is_origin = _is_origin(sheet, column)
    if not (is_origin or design.objective.classes):  # Much that a sheet holds foretells an outcome, and rightly so.
        return None
    value_of = _values_in(column, sheet)
    values = [value_of[row.slide_id] for row in design.patients.values()]
    patients = list(zip(values, strata, strict=True))
    shortcut = find_site_shortcut(patients) if column == sheet.site_column else find_shortcut(patients)
    if not shortcut and design.settings.task == "regression":
        shortcut = find_shortcut(list(zip(values, design.halves.values(), strict=True)))
    is_of_disease = shortcut and not is_origin and is_twin_of_label(column, patients, design.target.columns[0])
    return None if is_of_disease else shortcut


def _is_origin(sheet: Sheet, column: str) -> bool:
    return column == sheet.site_column or names_an_origin(column)


def _values_in(column: str, sheet: Sheet) -> dict[str, str]:
    is_the_site = column == sheet.site_column
    return {
        one: (sheet.sites.get(one) if is_the_site else row.get(column)) or "" for one, row in sheet.by_slide.items()
    }


def explain(shortcut: OpenShortcut) -> str:
    column, is_site = shortcut.column, shortcut.is_site
    condition = "So" if is_site else "If it tells where or how a slide was made,"
    return (
        f"The column '{column}' alone predicts the label (balanced accuracy {shortcut.balanced_accuracy:.2f}, "
        f"chance {shortcut.chance:.2f}), and the splits do not group by it. "
        f"{condition} the test result may reward recognising it. "
        f"{shortcut.advice} If it {'is no shortcut' if is_site else 'describes the disease'}, "
        f'set not_shortcuts = ["{column}"].'
    )


def _advice(design: Design, column: str, confounders: Sequence[Subgroups]) -> str:
    """Suggest splits that keep the column's values apart, after trying that they can be drawn."""
    splitter = replace(design.splitter, targets=[design.target])
    for folds in _FOLDS_TO_TRY:
        try:
            splitter.keep_labelled(design.target, splitter.divide(Splits(scheme="kfold", folds=folds, group_by=column)))
        except StudyError as error:
            fault = str(error).partition(". ")[0].removesuffix(".")
        else:
            grouped = f'splits = {{ scheme = "kfold", folds = {folds}, group_by = "{column}" }}'
            return f"To measure that, add an experiment with {grouped} and compare."
    if any(groups.column == column for groups in confounders):
        return "The report gives the result within its values, which recognising them cannot raise."
    return f"No splits can keep its values apart ({fault}), so only an external cohort can measure that."


def covariate_doubts(design: Design) -> Iterator[RaisedDoubt]:
    if not design.covariates.columns:
        return
    labels = {patient: design.target.label(row) for patient, row in design.patients.items()}
    strata, targets = list(design.objective.strata(labels).values()), design.objective.targets(list(labels.values()))
    by_patient = (design.covariates_of(design.cohort, row) for row in design.patients.values())
    values = dict(zip(design.covariates.columns, zip(*by_patient, strict=True), strict=True))
    yield from _too_many_terms(design, values.values())
    for columns in _giveaways(values, strata, targets.reshape(len(labels), -1)[:, 0]):
        names = " and ".join(f"'{column}'" for column in columns)
        gives = f"The covariate {names} alone all but gives" if len(columns) == 1 else f"Together, {names} all but give"
        if not any(map(design.is_no_shortcut, columns)):
            raise Doubt.GIVEAWAY_COVARIATE.refusal(
                f"{gives} the target away. Remove '{columns[-1]}' from covariates. If it is truly known when a slide "
                f'is scanned, set not_shortcuts = ["{columns[-1]}"], which marks every result.'
            )
        yield Doubt.GIVEAWAY_COVARIATE, f"{gives} the target away."
    for at, column in enumerate(design.covariates.columns):
        own = {row.slide_id: design.covariates_of(design.cohort, row)[at] for row in design.labelled_rows}
        external = [(row.slide_id, design.covariates_of(cohort, row)[at]) for cohort, row in design.external_slides]
        untrained: set[Value] = set()
        for parts in design.parts:
            trained = {own[slide_id] for slide_id, part in parts.items() if part == "train"}
            untrained |= {*map(own.get, parts), *(value for _, value in external)} - trained
        if strange := _categories(untrained):
            told = f"A fold has no training patient with this {column}, and counts it as rare or else as missing"
            yield Doubt.UNKNOWN_COVARIATE, f"{told}: {some_of(strange)}. Merge rare categories in the sheet."
        if lacking := [slide_id for slide_id, value in (*own.items(), *external) if value is None]:
            told = f"{counted(len(lacking), 'slide')} had no {column}, and got the training average"
            yield Doubt.MISSING_COVARIATE, f"{told}: {some_of(lacking, 3)}."


def _categories(values: Iterable[Value]) -> list[str]:
    return sorted({value for value in values if isinstance(value, str)})


def _too_many_terms(design: Design, covariates: Iterable[Sequence[Value]]) -> Iterator[RaisedDoubt]:
    """Tell if a fold has too few events, or too few patients of its rarest class, for the linear model's terms."""
    terms = design.recipe.sees_image + sum(max(1, len(_categories(own)) - 1) for own in covariates)
    counts = []
    for parts in design.parts:
        training = Counter(map(design.strata.get, {row.case_id for row in design.rows_in(parts, "train")}))
        counts.append(min(training.values()) if design.objective.classes else training["event"] or training.total())
    if min(counts) < _FEWEST_PER_TERM * terms:
        what = counted(min(counts), "event" if design.settings.task == "survival" else "patient")
        what += " of a class" if design.objective.classes else ""
        yield (
            Doubt.FEW_FOR_COVARIATES,
            f"A fold weighs {counted(terms, 'term')} on only {what}. With fewer than "
            f"{_FEWEST_PER_TERM} for each, the weights are largely chance. Use fewer covariates, or merge categories.",
        )


def _giveaways(values: Mapping[str, Sequence[Value]], strata: Sequence[str], targets: Floats) -> Iterator[list[str]]:
    """Yield each covariate that gives the target away, and each pair whose difference, sum or ratio does.

    Age at the last visit, less age at diagnosis, is the time of follow-up.
    """

    def tells(own: Sequence[Value], of: slice) -> bool:
        return _tells_strata(own, strata[of]) or _parts_strata(own, strata[of]) or _tells_rank(own, targets[of])

    numeric, sample = {}, slice(None, None, 1 + len(strata) // _MOST_FOR_PAIRS)
    for column, own in values.items():
        if tells(own, slice(None)):
            yield [column]
        elif len(own) >= _FEWEST_FOR_PAIRS and not any(isinstance(value, str) for value in own):
            numeric[column] = np.array(own[sample], float)
    for (first, one), (second, other) in combinations(numeric.items(), 2):
        with np.errstate(all="ignore"):
            ways = (one - other, one + other, one / other)
        if any(tells([number if isfinite(number) else None for number in way.tolist()], sample) for way in ways):
            yield [first, second]


def _tells_strata(values: Sequence[Value], strata: Sequence[str]) -> bool:
    """Tell whether the values, or only which of them are missing, nearly give each patient's class or event."""
    numbers = [value for value in values if isinstance(value, float)]
    can_bin = numbers and min(Counter(strata).values()) >= 2 * _BINS  # Fewer may share a bin by luck.
    edges = np.quantile(numbers, np.arange(1, _BINS) / _BINS) if can_bin else np.empty(0)
    few = len(set(numbers)) <= _BINS
    bins = [str(value if few or not isinstance(value, float) else np.searchsorted(edges, value)) for value in values]
    ways = (bins, [str(value is None) for value in values]) if len(set(strata)) > 1 else ()
    found = (find_shortcut(list(zip(way, strata, strict=True))) for way in ways)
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


def _of_sites(design: Design) -> Iterator[RaisedDoubt]:
    sheet, rows = design.cohort.sheet, design.labelled_rows
    sites = f"{counted(len(sites_of(sheet, rows)), 'site')} in '{sheet.site_column}'"
    if not design.has_default_splits or not sheet.sites:
        return
    if not design.settings.splits.group_by:
        why = f"The {sites} cannot be held out: {design.why_shared or 'the other slides have none'}."
        if _shortcut_by(design, str(sheet.site_column)):
            raise Doubt.SITE_GIVES_LABEL.refusal(
                f"{why} The site alone predicts the label, so a model could pass by recognising it. To accept a marked "
                'result, write splits = { scheme = "kfold", folds = 5 }, and test on an external cohort. '
                f"With two sites or more of each class, group_by in those splits and fewer folds will do. {_DISOWN}"
            )
        if design.why_shared:
            yield Doubt.SHARED_SITES, f"{why} The folds divide patients, so it may do worse at a new site. {_DISOWN}"
        return
    if shared := sorted(design.shared_barcode_sites(design.cohort)):
        yield (
            Doubt.SHARED_SITES,
            f"Its folds hold out the {sites}, but by their barcodes these hospitals are on both sides: "
            f"{some_of(shared)}. Correct that column, or remove columns.site from the cohort.",
        )
    else:
        yield Doubt.SITES_HELD_OUT, f"Its five folds hold out whole sites, of the {sites}. {_DISOWN}"
    if unplaced := sorted(row.slide_id for row in rows if row.slide_id not in sheet.sites):
        slides_have = counted(len(unplaced), "slide has", "slides have")
        yield Doubt.UNKNOWN_SITE, f"{slides_have} no site, and may be of any: {some_of(unplaced, 3)}. Fill it in."


def _of_left_out(design: Design) -> Iterator[RaisedDoubt]:
    target, reviewed = design.target, design.reviewed
    unlabelled = (row for row in design.rows if target.label(row) is None)
    if left_out := [row.slide_id for row in unlabelled if reviewed.label(design.cohort, row) is None]:
        lack = "no class" if target.classes else "no outcome"
        yield (
            Doubt.LEFT_OUT,
            f"{counted(len(left_out), 'slide')} had {lack}, and so no part in any figure: {some_of(left_out)}.",
        )
    external = (row for _, row in design.external_slides if target.classes)
    if strange := sorted(filter(None, {row.get(target.columns[0]) for row in external if not target.label(row)})):
        yield Doubt.LEFT_OUT, f"External slides with these labels have no class, and are left out: {some_of(strange)}."
    if unnamed := [row.slide_id for row in design.labelled_rows if row.slide_id not in design.in_splits]:
        slides_are = counted(len(unnamed), "labelled slide is", "labelled slides are")
        yield Doubt.NOT_IN_SPLITS, f"{slides_are} in no split file, and left out: {some_of(unnamed, 3)}."
