"""Keep one copy of a large file that several artefacts hold."""

import shutil
from pathlib import Path

from filelock import FileLock


def share(source: Path, target: Path) -> None:
    """Give a file of the store a second name."""
    try:
        target.hardlink_to(source)
    except OSError:  # Some network shares have no hard links.
        shutil.copyfile(source, target)


def keep_weights(store: Path, weights: Path, fingerprint: str) -> Path:
    """Copy an encoder's weights into the store, once, where no one will overwrite them."""
    kept = store / "weights" / f"{fingerprint}{weights.suffix}"
    with FileLock(kept.with_suffix(".lock")):
        if not kept.exists() or kept.stat().st_size != weights.stat().st_size:
            Path(shutil.copyfile(weights, kept.with_suffix(".draft"))).replace(kept)
    return kept
