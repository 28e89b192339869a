"""The keys of an `[experiments.NAME]` table."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, model_validator

from wsi_assets.recipes import COVARIATES_ONLY, ClamSettings, NagcnSettings, OperatingPoint, Splits, Training

DEFAULT_MODEL = "clam_mb"
ColumnNames = Annotated[tuple[str, ...], BeforeValidator(lambda one: [one] if isinstance(one, str) else one)]
_NOT_FOR_TASK = {
    "subtyping": ("time", "event"),
    "detection": ("time", "event"),
    "ordinal": ("time", "event", "positive"),
    "regression": ("time", "event", "positive", "classes", "knn", "operating_point"),
    "survival": ("target", "classes", "knn", "operating_point"),
}


class SettingsTable(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)

    def refuse_beside(self, key: str, *others: str) -> None:
        """Refuse keys that `key` would silently override."""
        if key in self.model_fields_set and (clashing := sorted(self.model_fields_set.intersection(others))):
            raise ValueError(f"{clashing[0]} has no effect beside {key}. Remove one of them")


def _as_class_table(classes: object) -> object:
    if isinstance(classes, list):
        return {str(name): [str(name)] for name in classes}
    if isinstance(classes, dict):
        listed = {name: values if isinstance(values, list) else [values] for name, values in classes.items()}
        return {name: [str(value) for value in values] for name, values in listed.items()}
    return classes


def _training_overrides(given: dict[str, Any]) -> dict[str, Any]:
    (training,) = TypeAdapter(tuple[Training], config=ConfigDict(extra="forbid")).validate_python((given,))
    return {key: getattr(training, key) for key in given}


def _auto_unless_designed(splits: object) -> object:
    """A seed alone asks for another draw of the default splits."""
    return {"scheme": "auto", **splits} if isinstance(splits, dict) and splits.keys() <= {"seed"} else splits


def _flag_as_text(value: object) -> object:
    return str(value).lower() if isinstance(value, bool) else value


class ExperimentSettings(SettingsTable):
    formerly: str | None = None
    cohort: str
    where: str | None = None
    target: str = "label"
    classes: Annotated[dict[str, list[str]] | None, BeforeValidator(_as_class_table)] = None
    task: Literal["subtyping", "detection", "ordinal", "regression", "survival"] = "subtyping"
    positive: Annotated[str | None, BeforeValidator(_flag_as_text)] = None
    time: ColumnNames = ()
    event: str | None = None
    unit: Literal["slide", "patient"] | None = None
    """None follows the task."""
    covariates: ColumnNames = ()
    categorical: ColumnNames = ()
    subgroups: ColumnNames = ()
    encoder: str | None = None
    model: str = DEFAULT_MODEL
    init_from: str | None = None
    select: Literal["best", "ensemble"] | None = None
    """Only the experiments that it adds to a sweep keep it."""
    operating_point: OperatingPoint | None = None
    splits: Annotated[Splits, BeforeValidator(_auto_unless_designed)] = Splits(scheme="auto")
    label_fraction: float = Field(1.0, gt=0, le=1)
    external: tuple[str, ...] = ()
    coverage: float = Field(0.9, ge=0.5, lt=1)
    training: Annotated[dict[str, Any], AfterValidator(_training_overrides)] = {}
    """Only what the study sets: the defaults depend on the model."""
    clam: ClamSettings = ClamSettings()
    nagcn: NagcnSettings = NagcnSettings()
    knn: bool | None = None
    """None: only for a HiDisc encoder."""
    allow_seen_patients: bool = False
    attention_threshold: float = Field(0.5, ge=0, le=1)
    attention_map: Literal["auto", "attention", "probability"] = "auto"
    not_shortcuts: ColumnNames = ()

    @property
    def bag_unit(self) -> Literal["slide", "patient"]:
        return self.unit or ("patient" if self.task == "survival" else "slide")

    @property
    def has_classes(self) -> bool:
        return self.task not in {"regression", "survival"}

    @property
    def is_cross_fitted(self) -> bool:
        return bool(self.covariates) or not self.has_classes

    @model_validator(mode="after")
    def _suits_its_task(self) -> Self:
        if stray := [key for key in _NOT_FOR_TASK[self.task] if key in self.model_fields_set and getattr(self, key)]:
            raise ValueError(f'{stray[0]} has no effect with task = "{self.task}". Remove it, or change the task')
        if self.task == "detection" and self.positive is None:
            raise ValueError('a detection task needs the class to detect, as in positive = "tumor"')
        if self.task == "survival" and not (self.time and self.event):
            raise ValueError('survival needs two columns, as in time = "os_days" and event = "os_event"')
        if self.model == COVARIATES_ONLY and not self.covariates:
            raise ValueError(f'{COVARIATES_ONLY} needs covariates, as in covariates = ["age", "stage"]')
        if stray := [name for name in self.categorical if name not in (*self.covariates, *self.subgroups)]:
            raise ValueError(f"categorical names '{stray[0]}', which is no covariate or subgroup. Add it to those")
        if (point := self.operating_point) and bool(point.sensitivity) == bool(point.specificity):
            raise ValueError(
                "operating_point takes either a sensitivity or a specificity, as in { sensitivity = 0.95 }"
            )
        return self

    @model_validator(mode="after")
    def _has_consistent_splits(self) -> Self:
        splits, default = self.splits, Splits()
        chosen = [key for key in vars(default) if getattr(splits, key) != getattr(default, key)]
        overridden = {
            "folder": (splits.folder, {"scheme", "folds", "val", "test", "group_by", "test_where"}),
            "test_where": (splits.test_where, {"scheme", "test"}),
            'scheme = "auto"': (splits.scheme == "auto", {"folds", "test", "group_by"}),
            "kfold": (splits.scheme == "kfold", {"test"}),
            "leave_one_out": (splits.scheme == "leave_one_out", {"folds", "test"}),
        }
        for way, (used, keys) in overridden.items():
            if used and (clashing := keys.intersection(chosen)):
                raise ValueError(f"splits.{min(clashing)} has no effect with {way}. Remove one of them")
        if splits.scheme == "kfold" and splits.folds < 2:
            raise ValueError("kfold needs splits.folds of 2 or more")
        if splits.scheme == "leave_one_out" and not splits.group_by:
            raise ValueError('leave_one_out needs the column whose values it holds out, as in group_by = "site"')
        if splits.val + splits.test >= 1:
            raise ValueError("splits.val and splits.test leave nothing to train on. Lower them")
        return self
