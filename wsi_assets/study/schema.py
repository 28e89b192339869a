"""The tables and keys of `study.toml`. A refusal never repeats a URL, since that may hold a secret."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, NewType, Self
from urllib.parse import unquote

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    HttpUrl,
    TypeAdapter,
    ValidationInfo,
    model_validator,
)

from wsi_assets.machine import AUTO, CPU, EVERY_GPU, DeviceChoice
from wsi_assets.recipes import (
    COVARIATES_ONLY,
    ClamSettings,
    HiDiscSettings,
    NagcnSettings,
    OperatingPoint,
    Precision,
    Splits,
    Storage,
    Tiling,
    Training,
)

DEFAULT_MODEL = "clam_mb"
_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+:]+://")
# A secret key may hold slashes, so a URL parser would miss it.
_PASSWORD = re.compile(r"://[^/]*:.*@")
_TOKEN = re.compile(r"^(s3a?|https?)://[^/]*@|\?", re.IGNORECASE)
_SCHEDULER = re.compile(r"(tcp|tls)://([\w.-]+|\[[\w:.%]+\]):\d{1,5}/?")
_DATABASE = re.compile(r"postgres(ql)?://[^/]*/[^/?].*")
Url = NewType("Url", str)
"""Of a folder in object storage."""
_NAME = "[A-Za-z0-9][A-Za-z0-9_-]*"
Name = Annotated[str, Field(pattern=f"^{_NAME}$", max_length=200)]
_ONE_OR_BY_NAME = BeforeValidator(lambda one: one if isinstance(one, dict) else {"": one})
SlurmName = Annotated[str, Field(pattern=r"^\w[\w.,@+-]*$")]
Mpp = Annotated[float, Field(ge=0.05, le=50)]
_ONE_OR_SEVERAL = BeforeValidator(lambda one: [one] if isinstance(one, str) else one)
Names = Annotated[tuple[Annotated[str, Field(min_length=1)], ...], _ONE_OR_SEVERAL]
Pixels = Annotated[int, Field(ge=32, le=4096)]
Times = Annotated[
    tuple[Annotated[float, Field(gt=0, strict=True, allow_inf_nan=False)], ...],
    BeforeValidator(lambda one: [one] if isinstance(one, int | float) else one),
    AfterValidator(lambda times: tuple(sorted(set(times)))),
]
_TIME_UNIT = re.compile(r"(?<!\d)(?<!\d[_ -])(days|weeks|months|years)")
"""In a column's name. `os_5_years` tells no unit."""
_OF_SURVIVAL = ("time", "event", "horizons", "time_unit")
_NOT_FOR_TASK = {
    "subtyping": _OF_SURVIVAL,
    "detection": _OF_SURVIVAL,
    "ordinal": (*_OF_SURVIVAL, "positive"),
    "regression": (*_OF_SURVIVAL, "positive", "classes", "knn", "operating_point"),
    "survival": ("target", "classes", "knn", "operating_point"),
}


def is_url(text: str) -> bool:
    return bool(_SCHEME.match(text))


def _storage_url(text: str) -> Url:
    scheme, _, rest = text.partition("://")
    if _PASSWORD.search(text) or _TOKEN.search(text):
        raise ValueError(
            "its URL holds credentials or options. Take them out, and set AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY "
            "and AWS_ENDPOINT_URL in the environment"
        )
    if ":" in scheme or "::" in rest or not rest.strip("/"):
        raise ValueError("it is not the URL of one folder, such as s3://bucket/slides")
    return Url(f"{scheme.lower()}://{rest.rstrip('/')}")


def _scheduler_address(text: str) -> str:
    if not _SCHEDULER.fullmatch(text):
        raise ValueError("it is not the address of a Dask scheduler, such as tcp://head-node:8786")
    return text


def _database_url(text: str) -> str:
    if _PASSWORD.search(text) or re.search(r"(password|secret|_key)\s*=", unquote(text), re.IGNORECASE):
        raise ValueError("it holds a password. Take that out, and set PGPASSWORD in the environment")
    if not _DATABASE.fullmatch(text):
        raise ValueError("it is not the URL of a database, such as postgresql://user@host:5432/database")
    return text


def _folder_or_url(text: object, info: ValidationInfo) -> Path | Url:
    if not isinstance(text, str):
        raise ValueError("it should be a path, in quotes")
    local = text.removeprefix("file://")
    return _storage_url(text) if is_url(local) else Path((info.context or {})["folder"], Path(local).expanduser())


def _local_path(text: object, info: ValidationInfo) -> Path | Url:
    if is_url(str(text)):
        raise ValueError("only slides, features and an inbox's folder take a URL. Copy this to a local path")
    return _folder_or_url(text, info)


def _as_annotator_table(folders: object) -> object:
    listed = [folders] if isinstance(folders, str) else folders
    if not isinstance(listed, list):
        return folders
    named = {Path(str(folder)).name: folder for folder in listed}
    if len(named) < len(listed):
        raise ValueError('two folders have one name. Name each annotator, as in { first = "a/xml", second = "b/xml" }')
    return named


def _device_choice(given: object) -> DeviceChoice:
    names = [str(name).strip().lower() for name in (given if isinstance(given, list | tuple) else [given])]
    if names in ([AUTO], [CPU], [EVERY_GPU]):
        return names[0]
    if not (names and all(re.fullmatch(r"cuda:(0|[1-9][0-9]*)", name) for name in names)):
        raise ValueError('it should be "auto", "cpu", "cuda", or a list of GPUs such as ["cuda:0", "cuda:2"]')
    return tuple(names)


def _commit(text: str) -> str:
    if not re.fullmatch("[0-9a-f]{40}", text):
        raise ValueError("it should be a commit's 40 digits, from the model's history on the hub. A branch can move")
    return text


def _case_pattern(pattern: str) -> str:
    try:
        groups = re.compile(pattern).groups
    except re.error as error:
        raise ValueError(f"it is not a regular expression: {error}") from None
    if groups > 1:
        raise ValueError("it has several groups in brackets. Keep one around the case id, and write (?:…) for the rest")
    return pattern


def _flag_as_text(value: object) -> object:
    return str(value).lower() if isinstance(value, bool) else value


StudyPath = Annotated[Path, BeforeValidator(_local_path)]
FolderOrUrl = Annotated[Path | Url, BeforeValidator(_folder_or_url)]


class SettingsTable(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)

    def refuse_beside(self, key: str, *others: str) -> None:
        """Refuse keys that `key` would silently override."""
        if key in self.model_fields_set and (clashing := sorted(self.model_fields_set.intersection(others))):
            raise ValueError(f"{clashing[0]} has no effect beside {key}. Remove one of them")


class SlurmSettings(SettingsTable):
    partition: SlurmName | None = None
    account: SlurmName | None = None
    jobs: int = Field(4, ge=1, le=1000)
    gpus: int = Field(0, ge=0)
    cores: int = Field(8, ge=1)
    memory_gb: int = Field(32, ge=1)
    walltime: Annotated[str, Field(strict=True)] = "04:00:00"
    options: Names = ()
    interface: SlurmName | None = None

    @model_validator(mode="after")
    def _makes_a_sound_script(self) -> Self:
        if self.gpus > 1:
            raise ValueError("gpus are those of each job, whose worker uses one. Set gpus = 1, and raise jobs")
        if not re.fullmatch(r"([0-9]+-)?[0-9]+(:[0-9]+){0,2}", self.walltime):
            raise ValueError("walltime should be a time such as 04:00:00, or 2-00:00:00 for two days")
        if not all(re.fullmatch(r"-.+", option) and option.isprintable() for option in self.options):
            raise ValueError('each of options should be one option of sbatch, as in options = ["--qos=long"]')
        return self


class ComputeSettings(SettingsTable):
    device: Annotated[DeviceChoice, BeforeValidator(_device_choice)] = AUTO
    scheduler: Annotated[str, AfterValidator(_scheduler_address)] | None = None
    slurm: SlurmSettings | None = None
    postgres: Annotated[str, AfterValidator(_database_url)] | None = None
    scratch: StudyPath | None = None
    scratch_gb: Annotated[float, Field(gt=0)] = 50

    @property
    def local_device(self) -> DeviceChoice:
        """With a cluster, `device` is of its workers, and this machine may have no GPU."""
        return AUTO if (self.scheduler or self.slurm) and self.device != CPU else self.device

    @model_validator(mode="after")
    def _has_one_cluster(self) -> Self:
        self.refuse_beside("slurm", "scheduler")
        if self.slurm and self.device not in (AUTO, EVERY_GPU if self.slurm.gpus else CPU):
            raise ValueError("Slurm gives each job its device. Set slurm.gpus = 1 or 0, and remove device")
        return self


class Columns(SettingsTable):
    case_id: str | None = None
    slide_id: str | None = None
    label: str | None = None


class CohortColumns(Columns):
    site: str | None = None
    """Empty where the cohort has no sites, whatever its columns and barcodes suggest."""


class CohortSettings(SettingsTable):
    labels: StudyPath | None = None
    patients: StudyPath | None = None
    patient_column: str | None = None
    patient_rows: dict[str, Annotated[str, BeforeValidator(_flag_as_text)]] = {}
    columns: CohortColumns = CohortColumns()
    missing: tuple[str, ...] = ("",)
    id_prefix: str = ""
    ids_as_written: bool = False
    slides: FolderOrUrl | None = None
    features: Annotated[dict[Annotated[str, Field(pattern=f"^({_NAME})?$")], FolderOrUrl], _ONE_OR_BY_NAME] = {}
    """By name. A single folder has the empty one."""
    made_by: Annotated[dict[str, str], _ONE_OR_BY_NAME] = {}
    combine: tuple[str, ...] = ()
    preset: str = "auto"
    mask: dict[str, str | float | bool] = {}
    outlines: StudyPath | None = None
    outline_classes: Names = ()
    source_mpp: Mpp | None = None
    annotations: Annotated[dict[str, StudyPath], BeforeValidator(_as_annotator_table)] = {}
    annotation_classes: Names = ()
    resample: bool = True
    rescan_of: str | None = None
    encoders: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _names_its_files(self) -> Self:
        self.refuse_beside("combine", *set(type(self).model_fields) - {"combine", "encoders", "ids_as_written"})
        if not self.slides:
            self.refuse_beside("features", "preset", "mask", "outlines", "resample", "annotations", "encoders")
        if self.patient_rows and not self.patients:
            raise ValueError("patient_rows has no effect without patients. Name that table, or remove it")
        if self.made_by and not self.slides:
            raise ValueError("made_by is checked on the slides themselves. Add slides, which need hold only a few")
        if stray := sorted(self.made_by.keys() - self.features.keys()):
            raise ValueError(
                f"made_by names '{stray[0]}', which is no name in features. "
                'Write made_by = { NAME = "encoder" }, or made_by = "encoder" for a folder with no name'
            )
        if not self.combine and not (self.labels and (self.slides or self.features)):
            raise ValueError("it needs labels, and slides or features; or else combine")
        for key in ("outline", "annotation"):
            if getattr(self, f"{key}_classes") and not getattr(self, f"{key}s"):
                raise ValueError(f"{key}_classes has no effect without {key}s. Name their folder, or remove it")
        return self


class EncoderSettings(SettingsTable):
    base: str | None = None
    architecture: str | None = None
    weights: StudyPath | None = None
    revision: Annotated[str, AfterValidator(_commit)] | None = None
    pooling: Literal["stage3_mean", "class_and_mean", "default"] | None = None
    input_px: Pixels | None = None
    mean: tuple[float, float, float] | None = None
    std: tuple[float, float, float] | None = None
    mpp: Mpp | None = None
    patch_px: Pixels | None = None
    overlap: Annotated[float, Field(ge=0, le=0.9)] | None = None
    stain: Literal["macenko", "reinhard", "none"] | None = None
    precision: Precision | None = None
    max_patches: Annotated[int, Field(ge=1, strict=True)] | None = None
    storage: Storage | None = None
    colour_profile: bool | None = None
    slide_encoder: str | None = None
    method: Literal["hidisc"] | None = None
    cohort: str | None = None
    where: str | None = None
    fit_on: Literal["cohort", "fold"] = "cohort"
    hidisc: HiDiscSettings = HiDiscSettings()

    @model_validator(mode="after")
    def _knows_its_patients(self) -> Self:
        if not self.method and (stray := sorted(self.model_fields_set & {"cohort", "where", "fit_on", "hidisc"})):
            raise ValueError(f'{stray[0]} needs method = "hidisc"')
        if self.method and (self.fit_on == "fold") == bool(self.cohort):
            raise ValueError('HiDisc needs either a cohort to train on, or fit_on = "fold"')
        if self.where and not self.cohort:
            raise ValueError("where selects from the encoder's cohort, and it has none")
        return self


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


class ExperimentSettings(SettingsTable):
    formerly: str | None = None
    cohort: str
    where: str | None = None
    target: str = "label"
    classes: Annotated[dict[str, list[str]] | None, BeforeValidator(_as_class_table)] = None
    task: Literal["subtyping", "detection", "ordinal", "regression", "survival"] = "subtyping"
    positive: Annotated[str | None, BeforeValidator(_flag_as_text)] = None
    time: Names = ()
    event: str | None = None
    horizons: Times = ()
    time_unit: Literal["days", "weeks", "months", "years"] | None = None
    unit: Literal["slide", "patient"] | None = None
    """None follows the task."""
    covariates: Names = ()
    categorical: Names = ()
    subgroups: Names = ()
    encoder: str | None = None
    model: str = DEFAULT_MODEL
    site_robust: bool | None = None
    """None: where every fold trains on five sites or more, or there is a reference."""
    site_reference: Names = ()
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
    not_shortcuts: Names = ()

    @property
    def bag_unit(self) -> Literal["slide", "patient"]:
        return self.unit or ("patient" if self.task == "survival" else "slide")

    @property
    def known_time_unit(self) -> str | None:
        """As it is set, or else as every column of `time` is named."""
        named = {" ".join(_TIME_UNIT.findall(column.casefold())) for column in self.time}
        return self.time_unit or (named.pop() if len(named) == 1 and min(named).isalpha() else None)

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
        point = self.operating_point
        if point and bool(point.sensitivity) == bool(point.specificity):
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


class InboxSettings(SettingsTable):
    formerly: str | None = None
    folder: FolderOrUrl
    experiment: str | None = None
    model_folder: StudyPath | None = None
    preset: str = "auto"
    mask: dict[str, str | float | bool] = {}
    source_mpp: Mpp | None = None
    trust_source_mpp: bool = False
    labels: StudyPath | None = None
    columns: Columns = Columns()
    id_prefix: str = ""
    case_pattern: Annotated[str, Field(min_length=1), AfterValidator(_case_pattern)] | None = None
    then: dict[str, str] = {}
    """The experiment that also scores the scans of each class."""
    rescan_of: str | None = None
    rescore: bool = False
    shadow: bool = True
    early_stop: bool = False
    settle_seconds: float = Field(10, ge=0, le=86_400)
    keep_warm: bool = True
    webhook: HttpUrl | None = None

    @model_validator(mode="after")
    def _has_one_model(self) -> Self:
        self.refuse_beside("model_folder", "experiment")
        if not (self.experiment or self.model_folder):
            raise ValueError("it needs an experiment, or a model_folder")
        if self.experiment in self.then.values():
            raise ValueError(f"then sends scans to '{self.experiment}', which has just scored them. Name another")
        return self


class StudySettings(SettingsTable):
    folder: Path = Field(exclude=True)
    sweeps: dict[str, tuple[str, ...]] = Field(exclude=True)
    """The experiments that each sweep has become."""
    plugins: Names = ()
    tiling: Tiling = Tiling()
    compute: ComputeSettings = ComputeSettings()
    cohorts: dict[Name, CohortSettings] = {}
    encoders: dict[Name, EncoderSettings] = {}
    experiments: dict[Name, ExperimentSettings] = {}
    inboxes: dict[Name, InboxSettings] = {}

    def sweep_of(self, experiment: str) -> str | None:
        return next((sweep for sweep, members in self.sweeps.items() if experiment in members), None)

    @property
    def trained_encoders(self) -> set[str]:
        return {name for name, table in self.encoders.items() if table.method}
