"""One row of `warnings`."""

from dataclasses import dataclass, field

from wsi_assets.doubts import Doubt, Effect
from wsi_assets.stages.task import Task
from wsi_assets.store.tables import Row


@dataclass(frozen=True)
class StudyWarning:
    subject: str
    kind: str
    """A `Doubt`, after any prefix that says that it is a scan's."""
    cohort: str | None
    message: str
    is_of_file: bool = True
    """Whether the subject is a slide or scan, whose id means something only within its cohort or inbox."""
    is_of_design: bool = False
    """Whether it comes from an experiment's plan, which knows its own marks."""
    task: Task | None = field(default=None, compare=False)
    """The one whose artefact holds it."""

    @property
    def effect(self) -> Effect:
        return Doubt.of(self.kind).outcome

    def as_row(self) -> Row:
        return {name: str(own) if (own := getattr(self, name)) else None for name in _COLUMNS}


_COLUMNS = ("subject", "kind", "cohort", "message", "effect")
