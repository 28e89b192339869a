"""One row of `warnings`."""

from dataclasses import dataclass

from wsi_assets.store.tables import Row


@dataclass(frozen=True)
class StudyWarning:
    subject: str
    kind: str
    cohort: str | None
    message: str
    is_of_file: bool = True
    """Whether the subject is a slide or scan, whose id means something only within its cohort or inbox."""

    def as_row(self) -> Row:
        return {"subject": self.subject, "kind": self.kind, "cohort": self.cohort, "message": self.message}
