"""An experiment's design: its slides, classes, model and splits. Working it out reads sheets and no slide."""

from collections.abc import Sequence

from wsi_assets.cohorts.sheet import SheetRow
from wsi_assets.cohorts.spellings import plain, point_zero_twins, refuse_point_zero
from wsi_assets.cohorts.targets import choose_target
from wsi_assets.errors import StudyError, some_of, suggest
from wsi_assets.models.catalog import MODELS
from wsi_assets.plan.cohorts import CohortPlan
from wsi_assets.plan.folds import divide, keep_labelled
from wsi_assets.recipes import ModelRecipe
from wsi_assets.study.schema import StudySettings


class Design:
    """Creating one raises whatever is wrong with it."""

    def __init__(self, study: StudySettings, name: str, cohort: CohortPlan, external: Sequence[CohortPlan]) -> None:
        self.name = name
        self.sweep = study.sweep_of(name)
        self.settings = settings = study.experiments[name]
        self.cohort = cohort
        self.external = external
        self.rows = cohort.rows_where(settings.where)
        siblings = study.sweeps[self.sweep] if self.sweep else [name]
        targets = {
            column: choose_target(
                self.rows, cohort.sheet.column(column), classes=settings.classes, positive=settings.positive
            )
            for column in dict.fromkeys(study.experiments[sibling].target for sibling in siblings)
        }
        self.target = targets[settings.target]
        self._check_spellings()
        self.recipe = self._recipe()
        self._whole_parts = divide(settings, cohort.sheet, self.rows, list(targets.values()), study.folder)
        self.parts = keep_labelled(settings, self.rows, self.target, self._whole_parts)
        self._check_cohorts()

    @property
    def slides(self) -> list[tuple[CohortPlan, SheetRow]]:
        """Every slide that it selects, in its own cohort and the external ones."""
        own = [(self.cohort, row) for row in self.rows]
        return own + [(cohort, row) for cohort in self.external for row in cohort.sheet.rows]

    def training_rows(self, fold: int) -> list[SheetRow]:
        """Return all slides of the fold's training patients, whatever the label fraction or their labels."""
        parts = self._whole_parts[fold]
        patients = {row.case_id for row in self.rows if parts.get(row.slide_id) == "train"}
        return [row for row in self.rows if row.case_id in patients]

    def _recipe(self) -> ModelRecipe:
        model = self.settings.model
        if model not in MODELS:
            raise StudyError(f"There is no model '{model}'. {suggest(model, MODELS)}")
        row = MODELS[model]
        if row.two_classes_only and len(self.target.classes) > 2:
            raise StudyError(f"{model} takes two classes, not {some_of(self.target.classes)}. Use mmil.")
        return ModelRecipe(
            model=model,
            classes=self.target.classes,
            subtyping=self.settings.task == "subtyping",
            training=row.training(self.settings.training),
            **({row.family: getattr(self.settings, row.family)} if row.family else {}),
        )

    def _check_spellings(self) -> None:
        self.target.require_merged(row for cohort in self.external for row in cohort.sheet.rows)
        if group_by := self.settings.splits.group_by:
            groups = (row.get(self.cohort.sheet.column(group_by)) or "" for row in self.rows)
            refuse_point_zero(point_zero_twins(groups), subject=f"In column '{group_by}', the groups")

    def _check_cohorts(self) -> None:
        if not all(leaf.settings.resample for leaf in self.cohort.leaves):
            raise StudyError(f"Cohort '{self.cohort.name}' has resample = false, which is for external cohorts only.")
        used = {slide_id for parts in self._whole_parts for slide_id in parts}
        own = {plain(row.case_id): row.case_id for row in self.rows if row.slide_id in used}
        for cohort in self.external:
            pairs = ((theirs, own[plain(theirs)]) for theirs in sorted(cohort.sheet.patients) if plain(theirs) in own)
            if shared := [theirs if theirs == ours else f"'{theirs}' as '{ours}'" for theirs, ours in pairs]:
                raise StudyError(
                    f"The external cohort '{cohort.name}' shares {len(shared)} patients with '{self.cohort.name}': "
                    f"{some_of(shared)}. Remove them; or, if these are other people, give it an id_prefix."
                )
            if cohort.has_slides and not self.cohort.has_slides:
                raise StudyError(f"'{cohort.name}' needs features made like those of '{self.cohort.name}', not slides.")
            if (first := cohort.settings.rescan_of) and first not in self.settings.external:
                raise StudyError(f"'{cohort.name}' is a rescan of '{first}'. List both under external.")
