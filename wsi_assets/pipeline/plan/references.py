"""Which slides of an experiment's reference cohorts may teach each fold what sites and scanners do."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache

from wsi_assets.cohorts.leaks import twin_patients
from wsi_assets.cohorts.sheet import Sheet, SheetRow
from wsi_assets.cohorts.spellings import skeleton
from wsi_assets.errors import PatientOverlapError, StudyError, counted, some_of
from wsi_assets.pipeline.experiment.scope import Example, ExperimentScope, Reference
from wsi_assets.pipeline.plan.cohorts import CohortPlan
from wsi_assets.pipeline.plan.designs import Design
from wsi_assets.pipeline.plan.feature_folders import bag_source
from wsi_assets.pipeline.slide.features import FeatureSpace

Pair = tuple[SheetRow, SheetRow]
"""A first scan and its rescan."""


def with_references(experiment: ExperimentScope, design: Design, named: Callable[[str], CohortPlan]) -> ExperimentScope:
    """`named` gives any of the study's cohorts."""
    cohorts = list(map(named, dict.fromkeys(design.settings.site_reference)))
    first_of = {cohort: named(cohort.settings.rescan_of) for cohort in cohorts if cohort.settings.rescan_of}
    files = {one: design.read_like(one) for one in (*cohorts, *first_of.values())}
    bag_source(design.read_as | files, design.folder, design.study.folder)
    for cohort in files:
        cohort.require_clear_ids()
        if not all(leaf.settings.resample for leaf in cohort.leaves):
            raise StudyError(f"Cohort '{cohort.name}' has resample = false, which is for external cohorts only.")

    def example(cohort: CohortPlan, row: SheetRow, space: FeatureSpace | None) -> Example:
        file, slide, _ = files[cohort].located.get(row.slide_id) or (None, None, False)
        label = f"{cohort.name}/{skeleton(row.get('label') or '')}"
        bag = space.features(slide) if space and slide else file
        return Example(cohort.name, row.slide_id, row.case_id, label, "train", bag, file)

    @cache
    def of_sites(space: FeatureSpace | None) -> tuple[tuple[Example, str], ...]:
        rows = ((cohort, row) for cohort in cohorts if cohort not in first_of for row in reference_rows(cohort))
        return tuple((example(of, row, space), f"{of.name}/{of.sheet.sites[row.slide_id]}") for of, row in rows)

    sides = _Sides(design)
    for cohort in (cohort for cohort in cohorts if cohort not in first_of):
        sides.require_apart(cohort, reference_rows(cohort))
    pairs = {cohort: sides.training_pairs(first, cohort) for cohort, first in first_of.items()}

    def rescans(fold: int, space: FeatureSpace | None) -> Iterator[tuple[Example, Example]]:
        for cohort, by_fold in pairs.items():
            for first, again in by_fold[fold]:
                yield example(first_of[cohort], first, space), example(cohort, again, space)

    by_fold = tuple(Reference(of_sites(own), tuple(rescans(fold, own))) for fold, own in enumerate(experiment.spaces))
    for examples, reference in zip(experiment.folds, by_fold, strict=True):
        held_out = {one.file.fingerprint for one in examples if one.file and one.part != "train"}
        if copies := [one.slide_id for one in reference.slides if one.file and one.file.fingerprint in held_out]:
            raise StudyError(f"site_reference has copies of held-out slides: {some_of(copies)}. Remove them.")
    return replace(experiment, references=by_fold, reference_cohorts=[one.scope for one in files.values()])


def reference_rows(cohort: CohortPlan) -> Sequence[SheetRow]:
    if cohort.settings.rescan_of:
        return cohort.sheet.rows
    if len(set(cohort.sheet.sites.values())) < 2:
        raise StudyError(
            f"site_reference names '{cohort.name}', which has fewer than two sites. Give its sheet a column site, or "
            "the cohort a rescan_of."
        )
    return [row for row in cohort.sheet.rows if row.slide_id in cohort.sheet.sites]


def _sites_of(sheet: Sheet, rows: Sequence[SheetRow]) -> set[str]:
    known = (sites.get(row.slide_id) for sites in (sheet.sites, sheet.barcode_sites) for row in rows)
    return set(map(skeleton, filter(None, known)))


class _Sides:
    """The patients and sites that an experiment holds out: for validation, for testing or in an external cohort."""

    def __init__(self, design: Design) -> None:
        self._design, sheet = design, design.cohort.sheet
        self._training: list[set[str]] = []
        self._held_out_sites: list[set[str]] = []
        external = {site for one in design.external for site in _sites_of(one.sheet, one.sheet.rows)}
        held_out = {row.case_id: row for _, row in design.external_slides}
        for parts in design.parts:
            training = [row for row in design.rows if parts.get(row.slide_id) == "train"]
            others = [row for row in design.rows if parts.get(row.slide_id, "train") != "train"]
            self._training.append({row.case_id for row in training})
            self._held_out_sites.append((_sites_of(sheet, others) | external) - _sites_of(sheet, training))
            held_out |= {row.case_id: row for row in others}
        self._held_out = held_out

    def require_apart(self, cohort: CohortPlan, rows: Sequence[SheetRow]) -> None:
        theirs = {row.case_id for row in rows}
        of_one_register = len(self._design.cohort.id_prefixes | cohort.id_prefixes) == 1
        groups = twin_patients([*self._held_out.values(), *rows], of_one_register=of_one_register)
        twins = {one for group in groups if self._held_out.keys() & group for one in theirs.intersection(group)}
        if shared := sorted(twins | (theirs & self._held_out.keys())):
            raise PatientOverlapError(
                f"The reference '{cohort.name}' has {counted(len(shared), 'patient')} whom this experiment holds out: "
                f"{some_of(shared)}. Remove them from it; or, if these are other people, give it an id_prefix."
            )
        _refuse_sites(cohort, _sites_of(cohort.sheet, rows) & set().union(*self._held_out_sites))

    def training_pairs(self, first: CohortPlan, again: CohortPlan) -> list[list[Pair]]:
        """Return each fold's. The rescan of one of the experiment's own patients teaches only where they train."""
        first_rows, prefix = first.sheet.by_slide, again.settings.id_prefix
        names = ((first.settings.id_prefix + row.slide_id.removeprefix(prefix), row) for row in again.sheet.rows)
        pairs = [(first_rows[name], row) for name, row in names if name in first_rows]
        if not pairs:
            raise StudyError(f"No slide of '{again.name}' is named like one of '{first.name}'. Give both one slide_id.")
        patients = {row.case_id for _, row in self._design.slides}
        self.require_apart(first, [row for row, _ in pairs if row.case_id not in patients])
        by_fold = []
        for fold, training in enumerate(self._training):
            own = [pair for pair in pairs if pair[0].case_id in training or pair[0].case_id not in patients]
            if not own:
                raise StudyError(
                    f"Fold {fold} trains on no patient who is rescanned in '{again.name}'. Rescan more slides, or "
                    "remove it from site_reference."
                )
            _refuse_sites(again, _sites_of(again.sheet, [row for _, row in own]) & self._held_out_sites[fold])
            by_fold.append(own)
        return by_fold


def _refuse_sites(cohort: CohortPlan, shared: set[str]) -> None:
    if shared:
        raise StudyError(
            f"The reference '{cohort.name}' has {counted(len(shared), 'site')} that this experiment holds out: "
            f"{some_of(sorted(shared))}. Remove those rows from it; or, if these are other hospitals, rename them."
        )
