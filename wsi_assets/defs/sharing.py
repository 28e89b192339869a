"""Let the members of a Unix group take turns with one Dagster instance."""

import os
import shlex
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from wsi_assets.errors import WsiAssetsError


def create_by_umask(path: Path) -> None:
    """SQLite would create it 0644 whatever the umask. Its -wal and -shm files take the mode of this one."""
    with suppress(FileExistsError):  # Closing an existing database would drop this process's locks on it.
        path.touch(0o666, exist_ok=False)


def share_own(paths: Iterable[Path]) -> None:
    """Let the group write this user's files where it may write their folder, and so could replace them anyway."""
    for path in paths:
        with suppress(OSError):  # It is another's, or a run has just removed it.
            mode = path.stat().st_mode
            if stat.S_ISREG(mode) and not mode & stat.S_IWGRP and path.parent.stat().st_mode & stat.S_IWGRP:
                path.chmod(mode | stat.S_IWGRP)


def require_writable(paths: Iterable[Path], study_folder: Path) -> None:
    for path in paths:
        if not os.access(path, os.R_OK | os.W_OK) and path.exists():
            folder = shlex.quote(str(study_folder))
            raise WsiAssetsError(
                f"You may not write {path}. Have {_owner(path)}, who owns it, run: chmod -R ug+rwX {folder}\n"
                "To share a study, all must be in its folder's group, the folder setgid, and each umask 002."
            )


def _owner(path: Path) -> str:
    try:
        return path.owner()
    except KeyError:
        return f"user {path.stat().st_uid}"
