"""One artefact to make, with its inputs and its key, and the scope that it is planned for."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Concatenate, ParamSpec, Self, TypeVar

from wsi_assets.digests import digest, text_hash
from wsi_assets.engine.artifacts import Artifact, Metadata, Origin
from wsi_assets.engine.keys import Tracer
from wsi_assets.engine.sources import SourceFile
from wsi_assets.engine.stage import AnyOutput, Output, Stage
from wsi_assets.machine import AUTO, CPU, DeviceChoice

Versions = frozenset[tuple[str, int]]
"""The stages that are past their first version, with that version."""
_Arguments = ParamSpec("_Arguments")
_Stage = TypeVar("_Stage", bound=Stage[object])


@dataclass(frozen=True, kw_only=True, eq=False)
class Task:
    stage: Stage[object]
    artifact: Artifact
    inputs: Mapping[str, str]
    """A hash of each input, by the names that `status` gives."""
    kinds: Mapping[str, set[str]]
    """For each of `inputs` that holds files or artefacts, their kinds, which are among `inputs` too."""
    reads: tuple[AnyOutput, ...]
    """Each artefact once."""
    needs: tuple[AnyOutput, ...]
    """Those and its gates. Identical slides share an artefact, and each has its own task here."""
    files: tuple[SourceFile, ...]
    changeable: tuple[Any, ...]
    """The files and models that someone could replace while it runs. Each has `require_unchanged`."""
    versions: Versions
    """Of this stage, and of all before it."""
    cores: int
    device: DeviceChoice = CPU
    """Where the study lets it run. Whoever starts it narrows that to one device."""
    redo: bool = False
    alongside: tuple["Task", ...] = ()
    """Later tasks that read the same pixels. It may do their work too, and leave that at their checkpoints."""
    then: "Task | None" = None
    """The task that its worker is to get next, for which it may begin to read."""

    # None of these enters the key, so equal work is shared and renaming costs nothing.
    asset: str
    partition: str
    cohort: str
    subject: str
    columns: Mapping[str, object]
    """What its rows get in the tables that have such columns."""

    @property
    def slot(self) -> str:
        """Its name apart from its key, by which what was last made in its place is found."""
        return f"{self.asset} {self.partition} {self.subject}"

    @property
    def output(self) -> AnyOutput:
        return Output(type(self.stage), self.artifact, self)

    def reuse_keys(self, read: Mapping[Artifact, Metadata]) -> list[str]:
        """Return hashes of what the inputs hold, by which work with equal inputs under another key is found.

        The first hash is for the stage as it is, and the others for its earlier versions, the latest first. `read` has
        the metadata of `reads`.
        """
        stage = self.stage.resolved()
        inputs = Tracer().inputs(stage)
        contents = [
            read[one.link.artifact].output if isinstance(one.link, Output) else one.key for one in inputs.references
        ]
        warnings = filter(None, [stage.passed_on()])
        given = digest(stage.name, inputs.settings, contents, stage.read_from_gates(inputs.gates), *warnings)
        versions = dict(self.versions)
        held = sorted((one.name, versions[one.name]) for one in inputs.stages - {type(stage)} if one.name in versions)
        return [digest(given, held, version) for version in range(versions.get(self.stage.name, 1), 0, -1)]

    def origin(self, read: Mapping[Artifact, Metadata], reuse_key: str | None) -> Origin:
        slides = {file.fingerprint for file in self.files if file.kind in {"slide file", "patch folder"}}
        slides = slides or {metadata.origin.slide for metadata in read.values() if metadata.origin.slide}
        return Origin(
            inputs=self.inputs,
            upstream=upstream_hash(read.values()) if len(read) == len(self.reads) else None,
            reuse_key=reuse_key,
            versions=dict(self.versions),
            slide=slides.pop() if slides and self.stage.per.is_one_slide else None,
        )

    def can_complete(self, stored: Metadata) -> bool:
        """Tell whether a slide that was unreachable when the artefact was made can be read now."""
        lacking = set(stored.lacking)
        return bool(lacking) and any(file.fingerprint in lacking and file.is_reachable() for file in self.files)


def upstream_hash(read: Iterable[Metadata]) -> str:
    return text_hash(" ".join([metadata.output for metadata in read]))


class Planner:
    """Gives stages their keys in one store. With `first_versions`, as if no stage's version had ever been raised."""

    def __init__(self, store: Path, *, device: DeviceChoice = AUTO, first_versions: bool = False) -> None:
        self.store = store
        self._device = device
        self._first_versions = first_versions
        self._tracer = Tracer()

    def task(self, stage: Stage[object], *, scope: "Scope", slide: tuple[str, str] | None) -> Task:
        cohort, subject = slide or (scope.cohort, scope.subject)
        inputs = self._tracer.inputs(stage)
        links = [reference.link for reference in inputs.distinct]
        outputs = [link for link in links if isinstance(link, Output)]
        reads = tuple({output.artifact.key: output for output in outputs}.values())
        raised = () if self._first_versions else (one for one in inputs.stages if one.version != 1)
        own = {(one.name, one.version) for one in raised}
        versions = {"stage version": digest(sorted(own))}
        if of_gates := _versions_of(inputs.gates):  # Any other input's versions are in its key.
            versions["an earlier stage's version"] = digest(sorted(of_gates))
        return Task(
            stage=stage,
            artifact=Artifact(self.store, stage.name, digest(stage.name, inputs.hash(), versions)),
            inputs=inputs.hashes() | versions,
            kinds=inputs.kinds,
            reads=reads,
            needs=(*inputs.gates, *outputs),
            files=tuple(link for link in links if isinstance(link, SourceFile)),
            changeable=tuple(link for link in links if hasattr(link, "require_unchanged")),
            versions=_versions_of(reads) | of_gates | own,
            cores=stage.cores(),
            device=self._device if stage.uses_gpu() else CPU,
            asset=stage.asset(),
            partition=stage.partition(scope),
            cohort=cohort,
            subject=subject,
            columns={**scope.columns, "cohort": cohort, "slide_id": subject} if slide else scope.columns,
        )


def _versions_of(outputs: Sequence[AnyOutput]) -> Versions:
    return frozenset[tuple[str, int]]().union(*{output.task.versions for output in outputs})


@dataclass(frozen=True, kw_only=True, eq=False)
class Scope:
    """Holds, in its subclasses, all that the study says of one slide, cohort, experiment, fold or scan.

    Stages take their inputs from it.
    """

    partitioned_by: ClassVar[tuple[str, ...]]
    is_one_slide: ClassVar[bool] = False

    planner: Planner
    cohort: str
    subject: str
    partition: str
    _outputs: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    @property
    def columns(self) -> Mapping[str, object]:
        """The SQL columns, with their values, that say which slide, experiment or fold a row belongs to."""
        return {}

    def output(
        self,
        build: Callable[Concatenate[Self, _Arguments], _Stage],
        *arguments: _Arguments.args,
        **options: _Arguments.kwargs,
    ) -> Output[_Stage]:
        """Plan the stage that `build` gives for this scope, once."""
        call = (build, arguments, *options.items())
        if call not in self._outputs:
            self._outputs[call] = self.plan(build(self, *arguments, **options))
        output: Output[_Stage] = self._outputs[call]
        return output

    def plan(self, stage: _Stage, *, slide: tuple[str, str] | None = None) -> Output[_Stage]:
        """`slide` is a cohort and a slide id, for a stage that has one artefact for each of several slides."""
        task = self.planner.task(stage, scope=self, slide=slide)
        return Output(type(stage), task.artifact, task)
