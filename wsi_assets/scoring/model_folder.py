"""`model.json`: what a model's folder holds. Reading it loads no weights."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from wsi_assets.digests import digest
from wsi_assets.errors import StudyError

MODEL_FORMAT = 1
MANIFEST = "model.json"


@dataclass(frozen=True)
class Member:
    """One fold. File names are relative to the folder."""

    checkpoint: str
    provenance: dict[str, Any]
    """The only features that it takes."""
    encoder_weights: str | None
    """None if it was trained on bags made elsewhere."""


@dataclass(frozen=True, kw_only=True)
class ModelFolder:
    folder: Path
    key: str
    experiment: str
    version: int = 1
    task: str
    """Subtyping or detection."""
    classes: list[str]
    class_of_value: dict[str, str]
    members: list[Member]
    seen: list[str]
    """Hashes of the files and patients that it was trained or calibrated on, so that no id travels with it."""
    imported: bool = False
    """Trained elsewhere: whom it saw is unknown, and its features are as its importer said."""

    def has_seen(self, *, fingerprint: str | None = None, patient: str | None = None) -> bool:
        return fingerprint in self.seen or (patient is not None and patient_hash(patient) in self.seen)

    def save(self) -> None:
        stated = {name: value for name, value in asdict(self).items() if name != "folder"}
        sizes = {path.name: path.stat().st_size for path in sorted(self.folder.glob("*.safetensors"))}
        text = json.dumps({"format": MODEL_FORMAT, **stated, "file_bytes": sizes}, indent=2)
        (self.folder / MANIFEST).write_text(text, encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> Self:
        if not (folder / MANIFEST).is_file():
            raise StudyError(f"{folder} has no {MANIFEST}, so it is not a model. Make one with `wsi-assets export`.")
        try:
            stated = json.loads((folder / MANIFEST).read_bytes())
            if (found := stated.pop("format")) > MODEL_FORMAT:
                raise StudyError(
                    f"{folder} has format {found}, and this release reads {MODEL_FORMAT}. Upgrade wsi-assets."
                )
            for name, size in stated.pop("file_bytes").items():
                if (folder / name).stat().st_size != size:
                    raise ValueError(f"{name} is not {size} bytes")
            return cls(**stated | {"folder": folder, "members": [Member(**member) for member in stated["members"]]})
        except (FileNotFoundError, KeyError, TypeError, ValueError) as error:
            raise StudyError(f"The model in {folder} is damaged ({error}). Copy or deploy it again.") from None


def patient_hash(patient: str) -> str:
    return digest("patient", patient.casefold())
