"""Gather values by a key, or by what they share."""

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


def linked(groups: Iterable[Iterable[str]]) -> list[set[str]]:
    """Merge the groups that share a member, directly or by way of others."""
    group_of: dict[str, set[str]] = {}
    for members in map(set, groups):
        together = members.union(*(group_of.get(member, ()) for member in members))
        group_of |= dict.fromkeys(together, together)
    return [group for member, group in group_of.items() if member == min(group)]
