"""What a stage can be planned for: a slide, a cohort, an experiment, a fold or a scan."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Concatenate, ParamSpec, Self, TypeVar

from wsi_assets.stages.stage import Output, Stage
from wsi_assets.stages.task import Planner

if TYPE_CHECKING:
    from wsi_assets.study.schema import StudySettings

_Arguments = ParamSpec("_Arguments")
_Stage = TypeVar("_Stage", bound=Stage[object])


@dataclass(frozen=True, kw_only=True, eq=False)
class Scope:
    """Holds, in its subclasses, all that the study says of one slide, cohort, experiment, fold or scan.

    Stages take their inputs from it.
    """

    partitioned_by: ClassVar[tuple[str, ...]]

    planner: Planner
    cohort: str
    subject: str
    partition: str
    _outputs: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def occurs_in(cls, study: "StudySettings") -> bool:
        return True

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
        if (call := (build, arguments, *options.items())) not in self._outputs:
            self._outputs[call] = self.plan(build(self, *arguments, **options))
        output: Output[_Stage] = self._outputs[call]
        return output

    def plan(self, stage: _Stage, *, slide: tuple[str, str] | None = None) -> Output[_Stage]:
        """`slide` is a cohort and a slide id, for a stage that has one artefact for each of several slides."""
        cohort, subject = slide or (self.cohort, self.subject)
        task = self.planner.task(
            stage,
            partition=stage.partition(self),
            cohort=cohort,
            subject=subject,
            columns={**self.columns, "cohort": cohort, "slide_id": subject} if slide else self.columns,
        )
        return Output(type(stage), task.artifact, task)
