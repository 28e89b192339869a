"""What every stage declares, and how one stage refers to the output of another."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar, cast, dataclass_transform, get_type_hints

from wsi_assets import machine
from wsi_assets.engine.artifacts import Artifact, Draft, Metadata
from wsi_assets.errors import Status, UnusableSlideError, WsiAssetsError

if TYPE_CHECKING:
    from wsi_assets.engine.task import Scope, Task

Summary_co = TypeVar("Summary_co", covariant=True)
Stage_co = TypeVar("Stage_co", bound="Stage[object]", covariant=True)
_Summary = TypeVar("_Summary")


@dataclass(frozen=True, kw_only=True)
class Usability:
    """Whether a slide can be used. It is the whole summary of a stage that raises `UnusableSlideError`."""

    status: Status = Status.OK
    reason: str | None = None

    def require_usable(self) -> None:
        if self.status != Status.OK:
            raise UnusableSlideError(Status(self.status), str(self.reason))


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(field,))
@dataclass(frozen=True, kw_only=True)
class Stage(ABC, Generic[Summary_co]):
    """A subclass's fields are its inputs, and its docstring describes its asset.

    Its key and its dependencies follow from the fields, as `engine.keys` says. A subclass sets the attributes below
    without annotations, which would make them fields.
    """

    name: ClassVar[str]
    per: ClassVar[type["Scope"]]
    """What there is one of it for. That decides its partitions."""
    of: ClassVar[Callable[..., Any]]
    """It builds the stage, taking its inputs from a scope."""
    group: ClassVar[str]
    main_file: ClassVar[str]
    version: ClassVar[int] = 1
    """Raise it whenever the stage would give other results. All that depends on it then goes stale."""

    tables: ClassVar[Sequence[str]] = ()
    """The tables of `sql/schema` that it feeds, its own first. A Parquet file of such a name is published as it is."""
    datasets: ClassVar[Mapping[str, tuple[str, str]]] = {}
    """In place of a table: the type and meaning of each dataset in its HDF5 file."""
    path_columns: ClassVar[Sequence[str]] = ()
    """Columns that name a file of the artefact. They are published as paths within the study."""
    illustrations: ClassVar[Sequence[str]] = ()
    """Patterns for the files that no later stage reads, so that a change in them redoes nothing."""

    is_asset: ClassVar[bool] = True
    is_wanted: ClassVar[bool] = False
    """Whether a study wants one for every scope, even if no other stage needs it."""
    asset_per_encoder: ClassVar[bool] = False
    takes_every_core: ClassVar[bool] = False
    takes_gpu: ClassVar[bool] = False
    runs_on_cluster: ClassVar[bool] = False
    shows_progress: ClassVar[bool] = False
    """Whether it is most of one slide's work, and so moves that slide's progress bar."""

    def __init_subclass__(cls) -> None:
        """Every stage is a dataclass, so that no field can be forgotten in its key."""
        super().__init_subclass__()
        dataclass(frozen=True, kw_only=True)(cls)

    @abstractmethod
    def make(self, draft: Draft) -> Summary_co:
        """Write the artefact's files into the draft, and return its summary.

        That is a dict of JSON values, or a dataclass of them if other code is to read it through `Output.summary`.
        """

    @classmethod
    def wanted(cls, scope: Any) -> Iterable["Output[Stage[object]]"]:
        """Return the outputs that the study wants for their own sake. Those that others need are planned anyway."""
        return [scope.output(cls.of)] if cls.is_wanted else []

    @classmethod
    def partitioned_by(cls) -> tuple[str, ...]:
        return cls.per.partitioned_by

    def asset(self) -> str:
        return self.name

    def partition(self, scope: "Scope") -> str:
        return scope.partition

    def cores(self) -> int:
        return machine.cores() if self.takes_every_core else 1

    def cores_here(self, planned: int) -> int:
        """Return how many it takes where it runs, once its inputs are made. Training keeps to its plan."""
        return planned

    def uses_gpu(self) -> bool:
        """Tell whether its draft should name a GPU, where there is one. It then has that GPU to itself."""
        return self.takes_gpu

    def reading(self) -> Hashable:
        """Name the pixels that it reads, if it can use a draft's `alongside` and `then`."""
        return None

    def resolved(self) -> "Stage[object]":
        """Return the stage in a standard form, such as with its weights located, so that equal work is recognised."""
        return self

    def read_from_gates(self, gates: Sequence["Output[Stage[object]]"]) -> object:
        """Return all that it takes from the inputs marked `Gate`."""
        return [gate.metadata().output for gate in gates]

    def passed_on(self) -> Mapping[str, str]:
        """Return the warnings of earlier stages that its result repeats. The same files may come with other ones."""
        return {}

    def decode(self) -> None:
        """Read the slide as `make` does, and nothing else. If that crashes, the slide is to blame."""
        return


@dataclass(frozen=True)
class Unkeyed:
    """Marks a field that cannot change the result, and so is left out of the key."""

    why: str


@dataclass(frozen=True)
class Gate:
    """Marks an output, or a tuple of them, that must be made first but stays out of the key.

    The stage reads only a part of it, which its other inputs decide. `Stage.read_from_gates` returns that part.
    """


@dataclass(frozen=True)
class Called:
    """Gives the name by which `status` tells that the field has changed."""

    label: str


@dataclass(frozen=True)
class MadeBy:
    """Marks a field that comes from this stage by way of a record. It adds an edge to Dagster's graph, and no task."""

    stage: type[Stage[object]]


@dataclass(frozen=True)
class Output(Generic[Stage_co]):
    """A stage's artefact, made or not, as the input of another."""

    stage: type[Stage_co]
    artifact: Artifact
    planned: "Task | None" = field(default=None, compare=False, repr=False)

    @property
    def task(self) -> "Task":
        assert self.planned, "A worker is sent one task, and not those before it."
        return self.planned

    @property
    def inputs(self) -> Stage_co:
        return cast(Stage_co, self.task.stage)

    @property
    def path(self) -> Path:
        return self.artifact.folder / self.stage.main_file

    def file(self, name: str) -> Path:
        return self.artifact.folder / name

    def metadata(self) -> Metadata:
        if metadata := self.artifact.metadata():
            return metadata
        raise WsiAssetsError(f"{self.artifact.folder} is gone or damaged. Run again, which makes it anew.")

    def usability(self) -> Usability:
        summary = self.metadata().summary
        return Usability(status=Status(summary.get("status", Status.OK)), reason=summary.get("reason"))

    def summary(self: "Output[Stage[_Summary]]") -> _Summary:
        """Return the typed summary. For an unusable slide raise its verdict, which later stages store as theirs."""
        summary = self.metadata().summary
        Usability(status=summary.get("status", Status.OK), reason=summary.get("reason")).require_usable()
        return _typed(self.stage, summary)

    def measured(self: "Output[Stage[_Summary]]") -> _Summary | None:
        """Return the summary even of an unusable slide, or None if it holds nothing but the verdict."""
        summary = self.metadata().summary
        return None if summary.keys() == {"status", "reason"} else _typed(self.stage, summary)

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        return type(self), (self.stage, self.artifact)


AnyOutput = Output[Stage[object]]


def _typed(stage: type[Stage[_Summary]], summary: Mapping[str, Any]) -> _Summary:
    kind = _summary_type(stage)
    typed: _Summary = kind(**{one.name: summary[one.name] for one in fields(kind) if one.name in summary})
    return typed


@cache
def _summary_type(stage: type[Stage[object]]) -> Any:
    return get_type_hints(stage.make)["return"]
