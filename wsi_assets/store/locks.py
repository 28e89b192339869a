"""File locks, which the system frees when their holder dies."""

import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from wsi_assets.errors import WsiAssetsError


def is_held(lock: Path) -> bool:
    try:
        with FileLock(lock, blocking=False):
            return False
    except Timeout:
        return True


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
