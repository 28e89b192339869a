"""Gather values by a key."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


def grouped(pairs: Iterable[tuple[_Key, _Value]]) -> dict[_Key, list[_Value]]:
    """Return each key's values, with both in the order given. Any other key gives an empty list, and is added."""
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return groups
