"""Fonts for the characters that Matplotlib's own lacks, and would print as boxes."""

from contextlib import suppress
from functools import cache

from matplotlib import font_manager
from matplotlib.ft2font import FT2Font

_OWN = "DejaVu Sans"


def fonts_for(text: str) -> tuple[list[str], set[str]]:
    """Return the families to print the text in, and its characters that no font on this machine has."""
    families = [_OWN]
    lacking = set(filter(str.isprintable, text)) - _characters(font_manager.findfont(_OWN))
    for path in sorted(font_manager.findSystemFonts(), key=_is_styled) if lacking else ():
        if found := lacking & _characters(path):
            font_manager.fontManager.addfont(path)  # Matplotlib's list misses a font that was installed after it.
            families.append(FT2Font(path).family_name)
            lacking -= found
        if not lacking:
            break
    return families, lacking


def _is_styled(path: str) -> tuple[bool, str]:
    return any(word in path.lower() for word in ("bold", "italic", "serif", "lastresort")), path


@cache
def _characters(path: str) -> frozenset[str]:
    with suppress(RuntimeError, OSError):  # Such as a font of bitmaps, or a damaged one.
        if (font := FT2Font(path)).scalable:
            return frozenset(map(chr, font.get_charmap()))
    return frozenset()
