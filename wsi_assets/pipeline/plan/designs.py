"""An experiment's design: its slides, labels, model and splits. Working it out reads sheets and no slide."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import product
from typing import Any

from wsi_assets.cohorts.clinical import Covariates, Values, read_covariates
from wsi_assets.cohorts.delimited import column_key
from wsi_assets.cohorts.leaks import twin_patients
from wsi_assets.cohorts.sheet import SheetRow
from wsi_assets.cohorts.spellings import quoted, skeleton
from wsi_assets.cohorts.targets import positive_of, require_one_label
from wsi_assets.doubts import Doubt
from wsi_assets.errors import PatientOverlapError, StudyError, counted, some_of, suggest
from wsi_assets.models.catalog import BATCH_KEYS, MODEL, MODELS, OF_PLUGINS, ModelRow
from wsi_assets.objectives import OBJECTIVES
from wsi_assets.objectives.objective import Objective, Question, Target
from wsi_assets.pipeline.plan.cohorts import CohortPlan
from wsi_assets.pipeline.plan.feature_folders import chosen_folder, read_as
from wsi_assets.pipeline.plan.folds import (
    Division,
    Fold,
    default_division,
    divide,
    groups_by_column,
    keep_labelled,
    patient_strata,
    site_of_patients,
    sites_of,
)
from wsi_assets.plugins.finding import Plugins
from wsi_assets.plugins.plugin import try_once
from wsi_assets.recipes import ModelRecipe, Splits, Training
from wsi_assets.study.schema import ExperimentSettings, StudySettings

_NEED_CLASSES = {"weighted_sampling": False, "mean_mixing": 0.0}


def model_recipe(
    settings: ExperimentSettings, objective: Objective, plugins: Plugins, *, in_sweep: bool
) -> ModelRecipe:
    found = None if (model := settings.model) in MODELS else plugins.find(MODEL, model)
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
    recipe = ModelRecipe(
        model=model,
        plugin=found.plugin if found else None,
        classes=objective.classes,
        subtyping=settings.task != "detection",
        outcome=None if is_plain else settings.task,
        unit=settings.bag_unit,
        training=_training(
            row, {**({} if is_plain else {"recipe": "batched"}), **settings.training}, objective, in_sweep
        ),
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
    if (
        training.recipe != "batched"
        and not in_sweep
        and (stray := chosen.keys() & BATCH_KEYS)
        and row.batching == "bags"
    ):
        raise StudyError(f'training.{min(stray)} has no effect without recipe = "batched". Add that, or remove it.')
    if objective.compares_patients and row.batching == "bags" and training.recipe != "batched":
        raise StudyError(
            f"Cox's loss compares patients, and the {training.recipe} recipe takes one at a time. "
            'Use recipe = "batched", which is the default for survival.'
        )
    if objective.classes:
        return training
    if stray := {key for key in _NEED_CLASSES if chosen.get(key)}:
        raise StudyError(f"training.{min(stray)} needs classes, and a {objective.quantity} has none. Remove it.")
    return replace(training, weighted_sampling=False, mean_mixing=0.0)


class Design:
    """An experiment's rows, target, recipe and splits. Creating a design raises whatever is wrong with them."""

    def __init__(
        self, study: StudySettings, name: str, cohort: CohortPlan, external: Sequence[CohortPlan], plugins: Plugins
    ) -> None:
        self.name = name
        self.study = study
        self.sweep = study.sweep_of(name)
        self.settings = settings = study.experiments[name]
        self.cohort = cohort
        self.external = external
        self.rows = cohort.rows_where(settings.where)
        self.question = Question(settings.target, settings.classes, settings.positive, settings.time, settings.event)
        siblings = study.sweeps[self.sweep] if self.sweep else [name]
        kind, self._cohort_rows = OBJECTIVES[settings.task], [self.rows, *(other.sheet.rows for other in external)]
        targets = {
            column: kind.read_target(self.question._replace(target=column), cohort.sheet, self._cohort_rows)
            for column in dict.fromkeys(study.experiments[sibling].target for sibling in siblings)
        }
        self.target = targets[settings.target]
        self.stratified_by = next(iter(targets.values())).columns[0]
        self.objective = kind(self.target.classes)
        self._check_rows()
        self.covariates = self._read_covariates()
        self.recipe = model_recipe(settings, self.objective, plugins, in_sweep=bool(self.sweep))
        self.has_default_splits = settings.splits.scheme == "auto"
        splits, self._whole_parts, self.why_shared = self._divide(list(targets.values()))
        self.settings = settings.model_copy(update={"splits": splits})
        self.parts = keep_labelled(settings, self.rows, self.objective, self.target, self._whole_parts)
        self._check_cohorts()
        self._check_validation()
        self.folder = chosen_folder(cohort, settings.encoder)
        self.read_as = {cohort: cohort if self.folder is None else cohort.of_folder(self.folder)}
        """Each cohort with the files that its bags come from: its slides, or one folder of features."""
        self.read_as |= {other: read_as(other, cohort, self.folder, settings.encoder) for other in external}

    @property
    def slides(self) -> list[tuple[CohortPlan, SheetRow]]:
        """Every slide that it selects, in its own cohort and the external ones."""
        own = [(self.cohort, row) for row in self.rows]
        return own + [(cohort, row) for cohort in self.external for row in cohort.sheet.rows]

    @cached_property
    def labelled_rows(self) -> list[SheetRow]:
        return [row for row in self.rows if self.target.label(row) is not None]

    @cached_property
    def strata(self) -> dict[str, str]:
        """Each labelled patient's class, or what stands for one."""
        return patient_strata(self.objective, self.rows, self.target)

    def held_out(self, cohort: CohortPlan) -> str:
        """Tell whether the sites of the cohort's tested patients are known to be new to the model, or only they are."""
        sheet = self.cohort.sheet
        for parts in self.parts:
            learnt = sites_of(sheet, (sheet.by_slide[one] for one, part in parts.items() if part != "test"))
            own = [sheet.by_slide[one] for one, part in parts.items() if part == "test"]
            tested = sites_of(cohort.sheet, own if cohort is self.cohort else cohort.sheet.rows)
            if not learnt or not tested or set(map(skeleton, learnt)) & set(map(skeleton, tested)):
                return "patient"
        return "site"

    @property
    def held_out_groups(self) -> dict[str, str]:
        """Each patient's site or other group, where the folds hold whole groups out."""
        sheet, column = self.cohort.sheet, self.settings.splits.group_by
        if column and self.has_default_splits:
            return site_of_patients(sheet, self.labelled_rows)
        return groups_by_column(sheet, self.labelled_rows, sheet.column(column)) if column else {}

    def is_no_shortcut(self, column: str) -> bool:
        return column in map(column_key, self.settings.not_shortcuts)

    @property
    def unsplit_slides(self) -> list[str]:
        """The labelled slides that the study's split files do not name."""
        named = {slide_id for parts in self._whole_parts for slide_id in parts}
        return [row.slide_id for row in self.labelled_rows if row.slide_id not in named]

    def training_rows(self, fold: int) -> list[SheetRow]:
        """Return all slides of the fold's training patients, whatever the label fraction or their labels."""
        parts = self._whole_parts[fold]
        patients = {row.case_id for row in self.rows if parts.get(row.slide_id) == "train"}
        return [row for row in self.rows if row.case_id in patients]

    def covariates_of(self, cohort: CohortPlan, row: SheetRow) -> Values:
        """Return a row's covariates.

        Where a bag is a patient, a value on any of their slides counts for all of them.
        """
        if not self.covariates.columns or self.recipe.unit == "slide":
            return self.covariates.of(row)
        by_slide = map(self.covariates.of, self._rows_of_patient[cohort, row.case_id])
        return tuple(next((one for one in own if one is not None), None) for own in zip(*by_slide, strict=True))

    @cached_property
    def _rows_of_patient(self) -> dict[tuple[CohortPlan, str], list[SheetRow]]:
        rows = defaultdict(list)
        for cohort, row in self.slides:
            rows[cohort, row.case_id].append(row)
        return rows

    def _divide(self, targets: Sequence[Target]) -> Division:
        """The first of a sweep's targets is the one to stratify by, and all its members get the same splits."""
        sheet, kind = self.cohort.sheet, type(self.objective)

        def draw(splits: Splits, groups: Mapping[str, str] | None = None) -> list[Fold]:
            folds = divide(splits, sheet, self.rows, kind(targets[0].classes), targets, self.study.folder, groups)
            for target in targets if groups else ():
                keep_labelled(self.settings, self.rows, kind(target.classes), target, folds)
            return folds

        if not self.has_default_splits:
            return Division(self.settings.splits, draw(self.settings.splits))
        rows = [row for row in self.rows if any(target.label(row) is not None for target in targets)]
        classes = [patient_strata(kind(target.classes), rows, target) for target in targets if target.classes]
        return default_division(self.settings.splits, sheet, rows, classes, draw)

    def _read_covariates(self) -> Covariates:
        settings, sheet = self.settings, self.cohort.sheet
        columns = list(dict.fromkeys(map(sheet.column, settings.covariates)))
        if predicted := [column for column in columns if column in self.target.columns]:
            raise StudyError(f"'{predicted[0]}' is what is predicted, so it cannot be a covariate. Remove it.")
        for cohort in self.external:
            if absent := [column for column in columns if column not in cohort.sheet.columns]:
                raise StudyError(
                    f"The external cohort '{cohort.name}' lacks the covariate '{absent[0]}'. Add that column."
                )
        covariates = read_covariates(
            self._cohort_rows, columns, categorical=list(map(sheet.column, settings.categorical))
        )
        for rows, column in product(self._cohort_rows if settings.bag_unit == "patient" else (), columns):
            require_one_label(rows, partial(covariates.value, column), column)
        return covariates

    def _check_rows(self) -> None:
        if not self.labelled_rows:
            raise StudyError(f"No row has a value in {' and '.join(map(repr, self.target.columns))}.")
        for rows in self._cohort_rows if self.settings.bag_unit == "patient" else ():
            require_one_label(rows, self.target.label, f'{self.target.columns[0]} with unit = "patient"')

    def _check_validation(self) -> None:
        point, classes = self.settings.operating_point, self.target.classes
        if point and len(classes) != 2:
            raise StudyError(
                f"operating_point needs two classes, and there are {len(classes)}: {some_of(classes)}. "
                "Merge them with `classes`."
            )
        is_said = self.settings.positive or self.settings.classes or self.settings.task == "ordinal"
        if point and not is_said and not positive_of(*classes):
            raise Doubt.ASSUMED_POSITIVE.refusal(
                f"operating_point needs to know whether {classes[0]} or {classes[1]} is the class to find. "
                f'Name it, as in positive = "{classes[1]}".'
            )
        for fold, parts in enumerate(self.parts if point or self.settings.select == "best" else ()):
            labels = {self.target.label(row) for row in self.rows if parts.get(row.slide_id) == "val"}
            if not labels or (point and classes[bool(point.sensitivity)] not in labels):
                key, lack = ("operating_point", point.set_by) if point else ("select", "patients")
                raise StudyError(
                    f"{key} chooses on validation, and fold {fold} has no validation {lack}. Raise splits.val."
                )

    def _check_cohorts(self) -> None:
        if not all(leaf.settings.resample for leaf in self.cohort.leaves):
            raise StudyError(f"Cohort '{self.cohort.name}' has resample = false, which is for external cohorts only.")
        used = {slide_id for parts in self._whole_parts for slide_id in parts}
        own = [row for row in self.rows if row.slide_id in used]
        ours = {row.case_id for row in own}
        for cohort in self.external:
            theirs = cohort.sheet.patients
            twins = (one for one in twin_patients([*own, *cohort.sheet.rows]) if ours & {*one} and theirs & {*one})
            if shared := [*sorted(ours & theirs), *(quoted([one]) for one in twins)]:
                raise PatientOverlapError(
                    f"The external cohort '{cohort.name}' shares {counted(len(shared), 'patient')} with "
                    f"'{self.cohort.name}': {some_of(shared)}. "
                    "Remove them; or, if these are other people, give it an id_prefix."
                )
            if (first := cohort.settings.rescan_of) and first not in self.settings.external:
                raise StudyError(f"'{cohort.name}' is a rescan of '{first}'. List both under external.")
