"""What a store of format 1 holds. Nothing here may change: it describes files that exist."""

import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from wsi_assets.digests import digest
from wsi_assets.errors import DamagedRecordError
from wsi_assets.store.small_files import Json

RECORD = "record.json"
_FOLDERS = ("deployments", "encoded", "fingerprints")


def has_format_1_files(store: Path) -> bool:
    return (store / "fingerprints").exists()


def whole_record(folder: Path) -> Json | None:
    """Return an artefact's record, unless a file is absent or has another size."""
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        record: Json = json.loads((folder / RECORD).read_bytes())
        if all((folder / name).stat().st_size == size for name, size in record["file_bytes"].items()):
            return record
    return None


def read_strictly(path: Path, *keys: str, without_it: str) -> Json:
    with suppress(FileNotFoundError, ValueError):
        if isinstance(content := json.loads(path.read_bytes()), dict) and content.keys() >= set(keys):
            return content
    raise DamagedRecordError(
        f"{path} is damaged, so the study was not migrated. Restore it from a backup, or {without_it}."
    )


def unneeded_of_format_1(store: Path, archived: Collection[str]) -> Iterator[Path]:
    """Yield what the migration left behind, except what was made from slides that are now unreachable."""
    if not has_format_1_files(store):
        return
    irreplaceable = {one for fingerprint in archived for one in (digest(fingerprint), digest(digest(fingerprint)))}
    any_kept = False
    for record in store.glob(f"*/??/*/{RECORD}"):
        is_of_slide = record.parts[-4] in {"tissue_mask", "patch_bag", "features"}
        if is_of_slide and (whole_record(record.parent) or {}).get("made_from", {}).get("slide file") in irreplaceable:
            any_kept = True
        else:
            yield record.parent
    yield from (store / name for name in _FOLDERS if (store / name).exists() and not any_kept)
