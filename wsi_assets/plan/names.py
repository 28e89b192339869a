"""Users' names, made safe for partition keys and for SQL."""

import os
import re

from wsi_assets.digests import digest

_MAX_SLUG = 100


def slug(text: str) -> str:
    """Make text safe as a partition key. A hash keeps two texts apart where characters were dropped."""
    safe = re.sub(r"[^A-Za-z0-9_.-]+|\.{2,}", "_", text)[:_MAX_SLUG]
    return safe if safe == text else f"{safe}-{digest(text)[:8]}"


def as_text(name: str | os.PathLike[str]) -> str:
    """Spell a file's name so that SQL can hold it, even if its bytes are not UTF-8."""
    return os.fsencode(name).decode(errors="backslashreplace")
