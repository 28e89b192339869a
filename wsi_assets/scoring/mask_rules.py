"""The rules by which a model's training tissue was found, and which of them suit a new file.

Rules for photographs take the whole field as tissue. On a scanned slide they would take its glass too, so a model keeps
the two kinds apart.
"""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from wsi_assets.scoring.model_folder import ModelFolder
from wsi_assets.slides.files import parts_of
from wsi_assets.slides.formats import CAMERA_SUFFIXES, PHOTO_SUFFIXES, READABLE_SUFFIXES
from wsi_assets.slides.presets import PRESETS, Segmentation


def usual_rules(files: Iterable[tuple[Path, Segmentation]]) -> dict[str, Segmentation]:
    """Return the commonest rules for each kind of file. The files need not be reachable."""

    def kind(suffix: str, rules: Segmentation) -> str:
        is_folder_of_photos = rules.whole_field and suffix not in READABLE_SUFFIXES
        return "photo" if suffix in CAMERA_SUFFIXES or is_folder_of_photos else "slide"

    counts = Counter((kind(path.suffix.lower(), rules), rules) for path, rules in files)
    return dict(sorted(counts, key=lambda pair: (counts[pair], repr(pair))))


def rules_for(path: Path, model: ModelFolder) -> Segmentation:
    """Return the model's rules for this kind of file. For a kind that it did not train on, return the default."""
    parts = parts_of(path) if (is_folder := path.is_dir()) else [path]
    suffixes = {part.suffix.lower() for part in parts}
    is_photo = suffixes <= (PHOTO_SUFFIXES if len(parts) > 1 else CAMERA_SUFFIXES)
    default = PRESETS["photo"] if is_photo else Segmentation()
    if (stated := model.masks.get("photo" if is_photo else "slide")) is None:
        return default
    own = Segmentation(**stated)
    is_unsuited = (own.precut and not is_folder) or (own.whole_field and not suffixes <= PHOTO_SUFFIXES)
    return default if is_unsuited else own
