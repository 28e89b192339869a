"""Find a sheet's ids among the names of files, where they are not spelt quite alike."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from wsi_assets.errors import some_of

_TCGA_NAME = re.compile(r"(tcga-\w{2}-\w{4})((?:-\w+)*)(?:\.[^/]*)?")


class Match(NamedTuple):
    paths: list[Path]
    """Empty if no name matches, or several do."""
    doubt: str | None = None
    """Why none was chosen, or what was assumed."""


def look_up(index: Mapping[str, list[Path]], slide_ids: Iterable[str]) -> dict[str, Match]:
    """Match each id to its own name in `index`, or else to the only one that it is a barcode or a spelling of."""
    slide_ids = list(slide_ids)
    matches = {slide_id: Match(index[slide_id]) for slide_id in slide_ids if slide_id in index}
    if not (unmatched := [slide_id for slide_id in slide_ids if slide_id not in matches]):
        return matches
    names = defaultdict(list)
    for name in index:
        for alias in set(_aliases(name)):
            names[alias].append(name)
    return matches | {slide_id: _only_one(slide_id, names[_folded(slide_id)], index) for slide_id in unmatched}


def _only_one(slide_id: str, names: list[str], index: Mapping[str, list[Path]]) -> Match:
    if not names:
        return Match([])
    if len(names) > 1:
        return Match([], f"'{slide_id}' could be any of {some_of(sorted(names), 4)}. Give the whole name in the sheet.")
    # A slide's barcode names its file beyond doubt. A patient's may just be the only one that has been downloaded.
    is_sure = names[0].startswith(f"{slide_id}.")
    return Match(
        index[names[0]], None if is_sure else f"No file is named '{slide_id}', so '{names[0]}' is taken for it."
    )


def _aliases(name: str) -> Iterator[str]:
    yield (folded := _folded(name))
    if found := _TCGA_NAME.fullmatch(folded):
        patient, parts = found[1], found[2].split("-")
        yield from (patient + "-".join(parts[:count]) for count in range(1, len(parts) + 1))
        yield patient + found[2][:3]  # The sample without its vial, as cBioPortal gives it.


def _folded(name: str) -> str:
    """macOS stores an accent apart from its letter, and a sheet stores them as one."""
    return unicodedata.normalize("NFC", name).casefold()
