"""Which files a path given to `score` stands for."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from wsi_assets.errors import StudyError
from wsi_assets.slides.files import BAG_SUFFIXES, files_by_folder, finished_bags, parts_of, without_suffix


class NamedBag(NamedTuple):
    scan_id: str
    path: Path
    is_finished: bool = True


def files_at(path: Path) -> list[NamedBag]:
    """A folder stands for the bags below it, unless it holds none or is itself one slide."""
    if not path.exists():
        raise StudyError(f"{path} does not exist.")
    bags = [bag for _, own in files_by_folder(path, BAG_SUFFIXES) for bag in own]
    if not bags or (parts_of(path) and all(bag.parent != path for bag in bags)):
        return [NamedBag(without_suffix(path.absolute().name), path)]
    by_name = defaultdict(list)
    for bag in bags:
        by_name[without_suffix(bag.name)].append(bag)
    named = []
    for name, rivals in sorted(by_name.items()):
        finished = finished_bags([bag.absolute() for bag in rivals])
        kept = [bag for bag in rivals if bag.absolute() in finished or not finished_bags([bag])]
        for bag in kept:
            scan_id = name if len(kept) == 1 else bag.relative_to(path).as_posix()
            named.append(NamedBag(scan_id, bag, bag.absolute() in finished))
    return named
