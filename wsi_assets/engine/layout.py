"""A study's store: where it is, which format it has, and the locks that guard it."""

import json
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from wsi_assets.drafts import replace_bytes
from wsi_assets.engine.records import FORMAT_FILE, RECORDS, Record
from wsi_assets.errors import StudyError, WsiAssetsError

STORE_FORMAT = 3
DATABASE = "results.duckdb"
HISTORY = "dagster_home"


def store_of(study_folder: Path) -> Path:
    """Return the study's store, after checking that it is not of a later release."""
    store = study_folder / "store"
    if (stored := format_of(store)) > STORE_FORMAT:
        raise StudyError(f"{store} has format {stored}, and this release reads {STORE_FORMAT}. Upgrade wsi-assets.")
    return store


def format_of(store: Path) -> int:
    """Return the store's format. If `format.json` is lost, tell it by what the store holds."""
    if stamped := _stamped_format(store):
        return stamped
    return 1 if (store / "fingerprints").exists() and not (store / "records").exists() else STORE_FORMAT


def prepare(store: Path) -> None:
    """Make the store ready to be written to, and mend any record that has one damaged copy."""
    with FileLock(store / "locks" / "preparing.lock"):
        for name in RECORDS:
            Record(store, name).mend()
        if _stamped_format(store) is None:
            stamp(store)


def stamp(store: Path, number: int = STORE_FORMAT) -> None:
    replace_bytes(store / FORMAT_FILE, json.dumps({"format": number}).encode())


def _stamped_format(store: Path) -> int | None:
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        return int(json.loads((store / FORMAT_FILE).read_bytes())["format"])
    return None


def is_held(lock: Path) -> bool:
    try:
        with FileLock(lock, blocking=False):
            return False
    except Timeout:
        return True


def is_in_use(store: Path) -> bool:
    return any(map(is_held, (store / "locks" / "users").glob("*.lock")))


@contextmanager
def in_use(store: Path) -> Iterator[None]:
    """Keep `clean` away while work reads and writes the store. Any number may hold this at once."""
    own = store / "locks" / "users" / f"{uuid.uuid4().hex}.lock"
    with ExitStack() as held:
        held.callback(own.unlink, missing_ok=True)
        with FileLock(store / "locks" / "cleaning.lock"):
            held.enter_context(FileLock(own))
        yield


@contextmanager
def alone(store: Path, *, otherwise: str) -> Iterator[None]:
    """Keep all other work out of the store, or refuse if some is under way. `otherwise` says what is then not done."""
    with FileLock(store / "locks" / "cleaning.lock"):
        for user in (store / "locks" / "users").glob("*.lock"):
            if is_held(user):
                raise WsiAssetsError(f"A run is using this study, so {otherwise}. Try again when it has ended.")
            user.unlink(missing_ok=True)
        yield
