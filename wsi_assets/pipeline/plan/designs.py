"""An experiment's design: its slides, labels, model and splits. Working it out reads sheets and no slide."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import product
from typing import Any

import numpy as np

from wsi_assets.cohorts.clinical import Covariates, Values, read_covariates
from wsi_assets.cohorts.delimited import column_key
from wsi_assets.cohorts.leaks import twin_patients
from wsi_assets.cohorts.sheet import Sheet, SheetRow
from wsi_assets.cohorts.spellings import quoted, skeleton
from wsi_assets.cohorts.splits import Part
from wsi_assets.cohorts.targets import Label, Target, positive_of, require_one_label
from wsi_assets.doubts import Doubt, RaisedDoubt
from wsi_assets.errors import PatientOverlapError, StudyError, counted, some_of, suggest
from wsi_assets.grouping import grouped
from wsi_assets.models.catalog import BATCH_KEYS, MODEL, MODELS, OF_PLUGINS, ModelRow
from wsi_assets.objectives import OBJECTIVES
from wsi_assets.objectives.objective import Objective, Question
from wsi_assets.pipeline.plan.cohorts import UNNAMED, CohortPlan
from wsi_assets.pipeline.plan.folds import Fold, Splitter, groups_by_column, site_of_patients, sites_of
from wsi_assets.plugins.finding import Plugins
from wsi_assets.plugins.plugin import try_once
from wsi_assets.recipes import FEWEST_SITES, ModelRecipe, Training
from wsi_assets.study.schema import ExperimentSettings, StudySettings

_SITES_FOR_DEFAULT = 5


class Design:
    """An experiment's rows, target, recipe and splits. Creating a design raises whatever is wrong with them."""

    def __init__(
        self,
        study: StudySettings,
        name: str,
        cohort: CohortPlan,
        external: Sequence[CohortPlan],
        plugins: Plugins,
        alike: Sequence[set[str]] = (),
    ) -> None:
        settings = self.settings = study.experiments[name]
        self.study, self.name, self.sweep = study, name, study.sweep_of(name)
        self.cohort, self.external = cohort, external
        self.rows = cohort.rows_where(settings.where)
        self.question = Question(settings.target, settings.classes, settings.positive, settings.time, settings.event)
        siblings = study.sweeps[self.sweep] if self.sweep else [name]
        self.rows_by_cohort = [self.rows, *(other.sheet.rows for other in external)]
        self.external_slides = [(other, row) for other in external for row in other.sheet.rows]
        self.slides = [(cohort, row) for row in self.rows] + self.external_slides
        kind = OBJECTIVES[settings.task]
        targets = {
            column: kind.read_target(self.question._replace(target=column), cohort.sheet, self.rows_by_cohort)
            for column in dict.fromkeys(study.experiments[sibling].target for sibling in siblings)
        }
        self.target = targets[settings.target]
        self.stratified_by = next(iter(targets.values())).columns[0]
        self.objective = kind(self.target.classes)
        self.labelled_rows = [row for row in self.rows if self.target.label(row) is not None]
        if not self.labelled_rows:
            raise StudyError(f"No row has a value in {' and '.join(map(repr, self.target.columns))}.")
        self.patients = {row.case_id: row for row in self.labelled_rows}
        """One labelled row of each."""
        for rows in self.rows_by_cohort if settings.bag_unit == "patient" else ():
            require_one_label(rows, self.target.label, f'{self.target.columns[0]} with unit = "patient"')
        self.covariates = self._read_covariates()
        self.recipe = _model_recipe(settings, self.objective, plugins, in_sweep=bool(self.sweep))
        self.has_default_splits = settings.splits.scheme == "auto"
        self.splitter = Splitter(
            settings, cohort.sheet, self.rows, list(targets.values()), study.folder, cohort.forgotten, alike
        )
        splits, self._whole_parts, self.why_shared = self.splitter.chosen()
        self.settings = settings.model_copy(update={"splits": splits})
        self.in_splits = {slide_id for parts in self._whole_parts for slide_id in parts}
        self.parts = self.splitter.keep_labelled(self.target, self._whole_parts)
        self.strata = self.splitter.strata(self.target)
        self.recipe = replace(self.recipe, site_robust=self._is_site_robust())
        self._check_cohorts()
        self._check_validation()
        self.folder = cohort.chosen_folder(settings.encoder)
        self.read_as = {cohort: cohort if self.folder is None else cohort.of_folder(self.folder)}
        """Each cohort with the files that its bags come from: its slides, or one folder of features."""
        self.read_as |= {other: self.read_like(other) for other in external}

    def read_like(self, other: CohortPlan) -> CohortPlan:
        """Return another cohort as the experiment reads it: its slides, or its matching folder of features."""
        if self.folder is None and other.has_slides:
            return other
        wanted, names = self.settings.encoder if self.folder is None else self.folder, other.folder_names
        if wanted in names:
            return other.of_folder(wanted)
        if len(names) == 1 and (names == [UNNAMED] or names[0] not in self.cohort.folder_names):
            return other.of_folder(names[0])
        remedy = f"Name its folder '{wanted}'." if names else "It has only slides."
        raise StudyError(f"'{other.name}' needs features made like those of '{self.cohort.name}'. {remedy}")

    @cached_property
    def reviewed(self) -> "Reviewed":
        return Reviewed(self)

    def sides(
        self, cohort: CohortPlan, values_in: Callable[[Sheet], Mapping[str, str]]
    ) -> Iterator[tuple[set[str], set[str]]]:
        """Yield for each fold the values of the slides that it learns from, and of the cohort's that it tests."""
        ours, theirs = values_in(self.cohort.sheet), set(values_in(cohort.sheet).values())
        for parts in self.parts:
            learnt = {ours[one] for one, part in parts.items() if one in ours and part != "test"}
            tested = {ours[one] for one, part in parts.items() if one in ours and part == "test"}
            yield learnt, tested if cohort is self.cohort else theirs

    def held_out(self, cohort: CohortPlan) -> str:
        """Tell whether the sites of the cohort's tested patients are known to be new to the model, or only they are."""
        sides = self.sides(cohort, lambda sheet: {one: skeleton(site) for one, site in sheet.sites.items()})
        are_new = all(learnt and tested and learnt.isdisjoint(tested) for learnt, tested in sides)
        return "site" if are_new and not self.shared_barcode_sites(cohort) else "patient"

    def shared_barcode_sites(self, cohort: CohortPlan) -> set[str]:
        sides = self.sides(cohort, lambda sheet: sheet.barcode_sites)
        return {code for learnt, tested in sides for code in learnt & tested}

    @property
    def held_out_groups(self) -> dict[str, str]:
        """Each patient's site or other group, where the folds hold whole groups out. Split files may do so too."""
        sheet, column = self.cohort.sheet, self.settings.splits.group_by
        is_by_site = self.has_default_splits if column else self.held_out(self.cohort) == "site"
        if is_by_site:
            return site_of_patients(sheet, self.labelled_rows)
        return groups_by_column(sheet, self.labelled_rows, sheet.column(column)) if column else {}

    def is_no_shortcut(self, column: str) -> bool:
        return column in map(column_key, self.settings.not_shortcuts)

    def rows_in(self, fold: Fold, *parts: Part) -> list[SheetRow]:
        return [row for row in self.rows if fold.get(row.slide_id) in parts]

    def training_rows(self, fold: int) -> list[SheetRow]:
        """Return all slides of the fold's training patients, whatever the label fraction or their labels."""
        patients = {row.case_id for row in self.rows_in(self._whole_parts[fold], "train")}
        return [row for row in self.rows if row.case_id in patients]

    def shared_patients(self, own: Sequence[SheetRow], cohort: CohortPlan, rows: Sequence[SheetRow]) -> list[str]:
        """Name the patients of `own` who are in these rows of another cohort too, under any spelling."""
        ours, theirs = {row.case_id for row in own}, {row.case_id for row in rows}
        groups = twin_patients([*own, *rows], of_one_register=len(self.cohort.id_prefixes | cohort.id_prefixes) == 1)
        return [*sorted(ours & theirs), *(quoted([one]) for one in groups if ours & {*one} and theirs & {*one})]

    @cached_property
    def halves(self) -> dict[str, str]:
        """Whether each patient's number is over the median. Two batches cannot tell five quantiles apart."""
        numbers = self.objective.targets(list(map(self.target.label, self.patients.values())))
        return dict(zip(self.patients, map(str, numbers > np.median(numbers)), strict=True))

    def covariates_of(self, cohort: CohortPlan, row: SheetRow) -> Values:
        """Where a bag is a patient, a value on any of their slides counts for all of them."""
        if not self.covariates.columns or self.recipe.unit == "slide":
            return self.covariates.of(row)
        by_slide = map(self.covariates.of, self._rows_of_patient[cohort, row.case_id])
        return tuple(next((one for one in own if one is not None), None) for own in zip(*by_slide, strict=True))

    @cached_property
    def _rows_of_patient(self) -> dict[tuple[CohortPlan, str], list[SheetRow]]:
        return grouped(((cohort, row.case_id), row) for cohort, row in self.slides)

    def _read_covariates(self) -> Covariates:
        settings, sheet = self.settings, self.cohort.sheet
        columns = list(dict.fromkeys(map(sheet.column, settings.covariates)))
        if predicted := [column for column in columns if column in self.target.columns]:
            raise StudyError(f"'{predicted[0]}' is what is predicted, so it cannot be a covariate. Remove it.")
        for cohort in self.external:
            if absent := [column for column in columns if column not in cohort.sheet.columns]:
                raise StudyError(f"The external cohort '{cohort.name}' lacks the covariate '{absent[0]}'. Add it.")
        categorical = list(map(sheet.column, settings.categorical))
        covariates = read_covariates(self.rows_by_cohort, columns, categorical=categorical)
        for rows, column in product(self.rows_by_cohort if settings.bag_unit == "patient" else (), columns):
            require_one_label(rows, partial(covariates.value, column), column)
        return covariates

    def _is_site_robust(self) -> bool:
        asked, references = self.settings.site_robust, self.settings.site_reference
        if asked is False and references and not self.sweep:
            raise StudyError("site_reference has no effect with site_robust = false. Remove one of them.")
        if asked is False or not self.recipe.sees_image:
            return False
        fewest = min(len(sites_of(self.cohort.sheet, self.rows_in(parts, "train"))) for parts in self.parts)
        if asked and not references and fewest < FEWEST_SITES:
            raise StudyError(
                f"site_robust needs {FEWEST_SITES} training sites, and a fold has {fewest}. Give the sheet a column "
                "site, name a site_reference, or remove site_robust."
            )
        return bool(asked or references) or fewest >= _SITES_FOR_DEFAULT

    def _check_validation(self) -> None:
        point, classes = self.settings.operating_point, self.target.classes
        if point and len(classes) != 2:
            raise StudyError(f"operating_point needs two classes, not {some_of(classes)}. Merge them with `classes`.")
        is_said = self.settings.positive or self.settings.classes or self.settings.task == "ordinal"
        if point and not is_said and not positive_of(*classes):
            raise Doubt.ASSUMED_POSITIVE.refusal(
                f"operating_point needs to know whether {classes[0]} or {classes[1]} is the class to find. "
                f'Name it, as in positive = "{classes[1]}".'
            )
        for fold, parts in enumerate(self.parts if point or self.settings.select == "best" else ()):
            labels = set(map(self.target.label, self.rows_in(parts, "val")))
            if not labels or (point and classes[bool(point.sensitivity)] not in labels):
                key, lack = ("operating_point", point.set_by) if point else ("select", "patients")
                remedy = "List some under val, beside test." if self.settings.splits.folder else "Raise splits.val."
                raise StudyError(f"{key} chooses on validation, and fold {fold} has no validation {lack}. {remedy}")

    def _check_cohorts(self) -> None:
        self.cohort.require_resampled()
        own = [row for row in self.rows if row.slide_id in self.in_splits]
        for cohort in self.external:
            if shared := self.shared_patients(own, cohort, cohort.sheet.rows):
                raise PatientOverlapError(
                    f"The external cohort '{cohort.name}' shares {counted(len(shared), 'patient')} with "
                    f"'{self.cohort.name}': {some_of(shared)}. "
                    "Remove them; or, if these are other people, give it an id_prefix."
                )
            if (first := cohort.settings.rescan_of) and first not in self.settings.external:
                raise StudyError(f"'{cohort.name}' is a rescan of '{first}'. List both under external.")


class Reviewed:
    """What reviews change in a design: what its networks learn from, and nothing else.

    A reviewer checks a model's errors and not its lucky hits. So the sheet alone says who is held out, and with what
    label. Creating one raises whatever is wrong with the corrections.
    """

    def __init__(self, design: Design) -> None:
        self._design = design
        self.corrected = self._corrected_labels()
        """By cohort and slide id. None is a value that no class takes."""
        self.parts = [self._with_reviewed_training(number, parts) for number, parts in enumerate(design.parts)]

    @cached_property
    def unfit(self) -> list[tuple[str, str]]:
        return [(cohort.name, row.slide_id) for cohort, row in self._design.slides if row.slide_id in cohort.unfit]

    def label(self, cohort: CohortPlan, row: SheetRow) -> Label | None:
        return self.corrected.get((cohort.name, row.slide_id), self._design.target.label(row))

    def doubts(self) -> Iterator[RaisedDoubt]:
        """Training on a review marks the result: the folds that the reviewer saw had learnt from tested patients."""
        own, folds = self._design.cohort.name, (*self._design.parts, *self.parts)
        trains = {(own, slide_id) for parts in folds for slide_id, part in parts.items() if part != "test"}
        for kind, slides, done in (
            (Doubt.REVIEWED_LABELS, self.corrected, "changed the labels of"),
            (Doubt.REVIEWED_UNFIT, self.unfit, "ruled out"),
        ):
            if not slides:
                continue
            said = (
                f"Reviews have {done} {counted(len(slides), 'slide')}: {some_of(name for _, name in slides)}. "
                "Held-out slides are judged by the sheet. The figure as reviewed flatters the model, and is in "
                "reviewed_metrics."
            )
            if trains.isdisjoint(slides):
                yield Doubt.REVIEWED_HELD_OUT, said
            else:
                yield kind, f"{said} Training follows the reviews, which flatters the test folds even so."

    def _corrected_labels(self) -> dict[tuple[str, str], Label | None]:
        design = self._design
        pairs = [(cohort, row, cohort.reviewed_sheet.by_slide[row.slide_id]) for cohort, row in design.slides]
        if all(row == now for _, row, now in pairs):
            return {}
        by_cohort = [[now for of, _, now in pairs if of is cohort] for cohort in (design.cohort, *design.external)]
        target: Target = design.target
        if not target.classes:  # It knows numbers by their text, and so only the sheet's.
            target = design.objective.read_target(design.question, design.cohort.sheet, by_cohort)
        for rows in by_cohort if design.settings.bag_unit == "patient" else ():
            require_one_label(rows, target.label, f"{target.columns[0]} after reviews")
        changed = [(cohort, row, now) for cohort, row, now in pairs if target.label(now) != design.target.label(row)]
        if any(row == now for _, row, now in changed):
            raise StudyError("A review changes how the column's other numbers are read. Use the sheet's decimal mark.")
        return {(cohort.name, row.slide_id): target.label(now) for cohort, row, now in changed}

    def _with_reviewed_training(self, number: int, parts: Fold) -> Fold:
        if not self.corrected:
            return parts
        design = self._design
        labels = {row.slide_id: self.label(design.cohort, row) for row in design.rows}
        parts = parts | dict.fromkeys(self._newly_training(parts), "train")
        parts = {name: part for name, part in parts.items() if part != "train" or labels[name] is not None}
        if lack := design.objective.cannot_train([labels[name] for name, part in parts.items() if part == "train"]):
            raise StudyError(f"With its reviews, fold {number} has {lack}.")
        return parts

    def _newly_training(self, parts: Fold) -> Iterator[str]:
        """Yield the slides that only a review has labelled, and that are apart from all that the fold holds out."""
        design, settings = self._design, self._design.settings
        part_of = {row.case_id: parts[row.slide_id] for row in design.rows if row.slide_id in parts}
        tested = set(map(self._group_of, design.rows_in(parts, "test")))
        takes_anyone = not (settings.splits.folder or settings.splits.test_where or settings.label_fraction < 1)
        for row in design.rows:
            if design.target.label(row) is None and (design.cohort.name, row.slide_id) in self.corrected:
                is_apart = takes_anyone and row.case_id not in part_of and self._group_of(row) not in {"", *tested}
                if is_apart or part_of.get(row.case_id) == "train":
                    yield row.slide_id

    def _group_of(self, row: SheetRow) -> str:
        sheet, column = self._design.cohort.sheet, self._design.settings.splits.group_by
        if column and (self._design.has_default_splits or sheet.column(column) == sheet.site_column):
            return sheet.sites.get(row.slide_id, "")
        return skeleton(row.get(sheet.column(column or "case_id")) or "")


def _model_recipe(
    settings: ExperimentSettings, objective: Objective, plugins: Plugins, *, in_sweep: bool
) -> ModelRecipe:
    model = settings.model
    found = None if model in MODELS else plugins.find(MODEL, model)
    if not (found or model in MODELS):
        hint = suggest(model, [*plugins.names(MODEL), *MODELS])
        raise StudyError(f"There is no model '{model}'. {hint} A plug-in's file goes in plugins.")
    row, is_plain = MODELS.get(model, OF_PLUGINS), settings.task in {"subtyping", "detection"}
    if row.only_classes and not is_plain:
        suited = (name for name, other in MODELS.items() if not other.only_classes and other.draws != "nothing")
        raise StudyError(f"{model} only tells classes apart, so it cannot do {settings.task}. Use {some_of(suited)}.")
    if row.most_classes and len(objective.classes) > row.most_classes:
        raise StudyError(f"{model} takes two classes, not {some_of(objective.classes)}. Use mmil.")
    family = {row.family: getattr(settings, row.family)} if row.family else {}
    if "clam" in family and not is_plain:  # Instance clustering needs a class for each patch.
        family["clam"] = replace(settings.clam, clustering=False)
    chosen = settings.training if is_plain else {"recipe": "batched", **settings.training}
    recipe = ModelRecipe(
        model=model,
        plugin=found.plugin if found else None,
        classes=objective.classes,
        subtyping=settings.task != "detection",
        outcome=None if is_plain else settings.task,
        unit=settings.bag_unit,
        training=_training(row, chosen, objective, in_sweep),
        **family,
    )
    if recipe.plugin:
        try_once(recipe.plugin, objective.outputs, lambda: _try_out(recipe))
    return recipe


def _try_out(recipe: ModelRecipe) -> None:
    from wsi_assets.models.aggregator import try_out  # Imports PyTorch.

    try_out(recipe)


def _training(row: ModelRow, chosen: dict[str, Any], objective: Objective, in_sweep: bool) -> Training:
    training = row.training(chosen)
    takes_one_bag = row.batching == "bags" and training.recipe != "batched"
    stray = chosen.keys() & BATCH_KEYS
    if takes_one_bag and stray and not in_sweep:
        raise StudyError(f'training.{min(stray)} has no effect without recipe = "batched". Add that, or remove it.')
    if takes_one_bag and objective.compares_patients:
        raise StudyError(
            f"Cox's loss compares patients, and the {training.recipe} recipe takes one at a time. "
            'Use recipe = "batched", which is the default for survival.'
        )
    if objective.classes:
        return training
    if stray := {key for key in ("weighted_sampling", "mean_mixing") if chosen.get(key)}:
        raise StudyError(f"training.{min(stray)} needs classes, and a {objective.quantity} has none. Remove it.")
    return replace(training, weighted_sampling=False, mean_mixing=0.0)
