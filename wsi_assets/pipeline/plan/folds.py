"""Which part each labelled slide plays in each fold. By default, whole sites are held out."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from statistics import mode

from wsi_assets.cohorts.conditions import slides_where
from wsi_assets.cohorts.sheet import Sheet, SheetRow
from wsi_assets.cohorts.spellings import one_spelling_each
from wsi_assets.cohorts.split_files import read_split_folder
from wsi_assets.cohorts.splits import Part, joined, keep_fraction, patients_on_both_sides, split_patients
from wsi_assets.cohorts.targets import Target
from wsi_assets.engine.file_index import Forgotten
from wsi_assets.errors import PatientOverlapError, StudyError, agreeing, counted, some_of
from wsi_assets.grouping import grouped, linked
from wsi_assets.objectives import OBJECTIVES
from wsi_assets.objectives.objective import Objective
from wsi_assets.recipes import Splits
from wsi_assets.study.schema import ExperimentSettings

Fold = dict[str, Part]
"""Keyed by slide id. A slide that the fold does not use has no entry."""
_FOLDS, _LARGEST_TEST_SHARE, _DRAWS = 5, 0.4, 20
_UNKNOWN = ""
_HELD_OUT = {"test": "test", "val": "validation"}


@dataclass(frozen=True)
class Splitter:
    """Divides the rows that have a label for any of `targets`, so that a sweep over targets shares its splits."""

    settings: ExperimentSettings
    sheet: Sheet
    rows: Sequence[SheetRow]
    targets: Sequence[Target]
    """The first is the one to stratify by."""
    study_folder: Path
    forgotten: Forgotten
    alike: Sequence[set[str]] = ()
    """Each set of patients whose slides look like one person's."""

    def chosen(self) -> tuple[Splits, list[Fold], str | None]:
        """Return the experiment's splits and their folds, and why the default has sites on both sides, if it has."""
        splits, folds, why = self._best()
        if gap := self._gap(folds):
            raise StudyError(
                f"{gap}, since the targets of a sweep share their folds. Take it out of `target` and give it an "
                "experiment of its own, or change `splits`."
            )
        return splits, folds, why

    def _best(self) -> tuple[Splits, list[Fold], str | None]:
        asked = self.settings.splits
        if asked.scheme != "auto":
            return asked, self.divide(asked), None
        by_patient = replace(asked, scheme="kfold", folds=_FOLDS)
        if len(sites_of(self.sheet, self._labelled)) < 2:
            return by_patient, self.divide(by_patient), None
        site_of = joined(site_of_patients(self.sheet, self._labelled), self.alike)
        why = _too_few_sites(site_of, [self.strata(target) for target in self.targets if target.classes])
        most_tested = _LARGEST_TEST_SHARE * len(site_of)
        is_possible = not why and max(Counter(site_of.values()).values()) <= most_tested
        why = why or f"a fold would test over {_LARGEST_TEST_SHARE:.0%} of the patients"
        with_gap = None
        for attempt in range(_DRAWS if is_possible else 0):  # One draw may put two large sites into the same fold.
            by_site = replace(by_patient, group_by=self.sheet.site_column, seed=asked.seed + 1000 * attempt)
            try:
                folds = self.divide(by_site, site_of)
                for target in self.targets:
                    self.keep_labelled(target, folds)
            except StudyError:  # A fold would have nothing to learn from, as where all events are at one site.
                why = "some fold would lack a class or an event"
                continue
            tested = ({row.case_id for row in self._labelled if fold[row.slide_id] == "test"} for fold in folds)
            if all(0 < len(patients) <= most_tested for patients in tested):
                if not self._gap(folds):
                    return by_site, folds, None
                with_gap = by_site, folds, None
        return with_gap or (by_patient, self.divide(by_patient), why)

    def _gap(self, folds: Sequence[Fold]) -> str | None:
        """Say where one of several targets has nobody to be tested or validated on, although others have."""
        for target in self.targets if len(self.targets) > 1 else ():
            labelled = [row.slide_id for row in self.rows if target.label(row) is not None]
            for (part, name), (number, fold) in product(_HELD_OUT.items(), enumerate(folds)):
                if part in fold.values() and all(fold.get(slide_id) != part for slide_id in labelled):
                    return f"Fold {number} would have no {name} patient with a value in '{target.columns[0]}'"
        return None

    def divide(self, splits: Splits, groups: Mapping[str, str] | None = None) -> list[Fold]:
        """`groups` gives each patient's, in place of the column `group_by`."""
        sheet, rows, first = self.sheet, self._labelled, self.targets[0]
        if splits.folder:
            patient_of = {row.slide_id: row.case_id for row in sheet.rows}
            return read_split_folder(self.study_folder / splits.folder, patient_of, self.forgotten.names)
        if splits.group_by and not groups:
            groups = groups_by_column(sheet, rows, sheet.column(splits.group_by))
        strata = self.strata(first)
        others = {row.case_id for row in rows} - strata.keys()
        # Those who lack the first target are spread like a class, if enough of them can move apart.
        apart = {groups[patient] for patient in others} if groups else others
        strata |= dict.fromkeys(others, "" if len(apart) >= max(3, splits.folds) else mode(strata.values()))
        fixed_test = _fixed_test(sheet, rows, splits.test_where, groups) if splits.test_where else ()
        draw = partial(split_patients, groups=groups, fixed_test=fixed_test, every_class=bool(first.classes))

        def drawn(spread: Iterable[frozenset[str]]) -> list[Fold]:
            folds = draw(strata, splits, alike=self.alike, spread=spread)
            return [{row.slide_id: parts[row.case_id] for row in rows} for parts in folds]

        folds = drawn(())
        if self._gap(folds):  # As where only some sites have tested a gene.
            return drawn(dict.fromkeys(frozenset(self.strata(target)) for target in self.targets))
        return folds

    def keep_labelled(self, target: Target, folds: Sequence[Fold]) -> list[Fold]:
        """Keep the slides that have this target's label, and of the training patients the label fraction."""
        strata, planned = self.strata(target), []
        labels = {row.slide_id: label for row in self.rows if (label := target.label(row)) is not None}
        for number, parts in enumerate(folds):
            used = [row for row in self.rows if row.slide_id in parts and row.slide_id in labels]
            training = {row.case_id: strata[row.case_id] for row in used if parts[row.slide_id] == "train"}
            kept = keep_fraction(training, self.settings.label_fraction, salt=(self.settings.splits.seed, number))
            fold = {
                row.slide_id: parts[row.slide_id] for row in used if row.case_id in kept or row.case_id not in training
            }
            if lack := self._objective(target).cannot_train([labels[one] for one in fold if fold[one] == "train"]):
                raise StudyError(f"Fold {number} has {lack}.")
            planned.append(fold)
        return planned

    def strata(self, target: Target) -> dict[str, str]:
        """Return each labelled patient's class, or what stands for one."""
        return self._objective(target).strata_of((row.case_id, target.label(row)) for row in self.rows)

    def _objective(self, target: Target) -> Objective:
        return OBJECTIVES[self.settings.task](target.classes)

    @cached_property
    def _labelled(self) -> list[SheetRow]:
        return [row for row in self.rows if any(target.label(row) is not None for target in self.targets)]


def groups_by_column(sheet: Sheet, rows: Sequence[SheetRow], column: str) -> dict[str, str]:
    values = one_spelling_each({row.slide_id: value for row in rows if (value := row.get(column))})
    values |= sheet.sites if column == sheet.site_column else {}
    if empty := [row.slide_id for row in rows if row.slide_id not in values]:
        have = agreeing(len(empty), "has", "have")
        raise StudyError(f"group_by needs a {column} for every slide, but {some_of(empty)} {have} none.")
    pairs = [(row.case_id, values[row.slide_id]) for row in rows]
    if divided := patients_on_both_sides(pairs):
        patients_have = counted(len(divided), "patient has", "patients have")
        raise StudyError(f"{patients_have} more than one {column}: {some_of(divided)}. Give each patient one.")
    return dict(pairs)


def sites_of(sheet: Sheet, rows: Iterable[SheetRow]) -> set[str]:
    return {sheet.sites[row.slide_id] for row in rows if row.slide_id in sheet.sites}


def site_of_patients(sheet: Sheet, rows: Sequence[SheetRow]) -> dict[str, str]:
    """Sites that share a patient move together, and so do the patients whose site is unknown."""
    rows_of = grouped((row.case_id, row) for row in rows)
    of_patient = {patient: sites_of(sheet, own) for patient, own in rows_of.items()}
    first = {site: min(sites) for sites in linked(of_patient.values()) for site in sites}
    return {patient: first[min(own)] if own else _UNKNOWN for patient, own in of_patient.items()}


def _fixed_test(sheet: Sheet, rows: Sequence[SheetRow], condition: str, groups: Mapping[str, str] | None) -> set[str]:
    tested = slides_where(sheet, condition)
    sides = [(row.case_id, str(row.slide_id in tested)) for row in rows]
    if shared := patients_on_both_sides(sides):
        raise PatientOverlapError(
            f"test_where takes some slides but not others of {counted(len(shared), 'patient')}: {some_of(shared)}. "
            "Keep them together."
        )
    if groups and (shared := patients_on_both_sides((groups[case], side) for case, side in sides)):
        raise StudyError(
            f"test_where divides {counted(len(shared), 'group')}: {some_of(shared)}. "
            "Keep them together, or drop group_by."
        )
    patients = {row.case_id for row in rows if row.slide_id in tested}
    if not patients:
        raise StudyError(f'test_where = "{condition}" matches no labelled slide. Values are compared with their case.')
    return patients


def _too_few_sites(site_of: Mapping[str, str], classes: Sequence[Mapping[str, str]]) -> str | None:
    count = len(set(site_of.values()) - {_UNKNOWN})
    if count < _FOLDS:
        return f"that needs {_FOLDS} sites that share no patient, and it has {count}"
    for class_of in classes:
        held = {(name, site_of[patient]) for patient, name in class_of.items()}
        sites = Counter(name for name, site in held if site != _UNKNOWN)
        for name in sorted(set(class_of.values())):
            if sites[name] < _FOLDS:
                return f"that needs {_FOLDS} sites of each class, and '{name}' has {counted(sites[name], 'site')}"
    return None
