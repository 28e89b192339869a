"""Keep one copy of a large file that several artefacts hold."""

import shutil
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from wsi_assets.digests import full_hash


def share(source: Path, target: Path) -> None:
    """Hard-link a file of the store to `target`, or copy it where that is not possible."""
    try:
        target.hardlink_to(source)
    except OSError:  # Some network shares have no hard links.
        shutil.copyfile(source, target)


def keep_once(store: Path, weights: Path) -> None:
    """Replace a new file of weights by a hard link to the store's copy.

    If there is none, this file becomes that copy.
    """
    weights.chmod(weights.parent.stat().st_mode & 0o666)  # safetensors writes files that only their owner can read.
    kept = store / "weights" / (content := full_hash([weights]))
    with FileLock(store / "locks" / "weights.lock"), suppress(OSError):  # Without hard links each has its own.
        if kept.exists() and full_hash([kept]) == content:
            (link := weights.with_suffix(".link")).hardlink_to(kept)
            link.replace(weights)
        else:
            kept.parent.mkdir(exist_ok=True)
            kept.unlink(missing_ok=True)
            kept.hardlink_to(weights)
