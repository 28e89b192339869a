"""Turn an experiment whose settings hold lists into one experiment per combination."""

import re
from collections.abc import Iterator
from copy import deepcopy
from itertools import product
from typing import Any

from wsi_assets.errors import StudyError

Tables = dict[str, Any]
_LISTABLE = ("target", "model", "encoder", "label_fraction")
_FAMILIES = ("clam", "nagcn")


def expand(name: str, table: Tables) -> dict[str, Tables]:
    """Return the experiments by name. One without lists is itself."""
    axes = list(_axes(table))
    for path, values in axes:
        if not values or len({_name_part(path[-1], value) for value in values}) < len(values):
            raise StudyError(f"study.toml: experiments.{name}.{'.'.join(path)} is {values}. List each value once.")
    experiments = {}
    for combination in product(*(values for _, values in axes)):
        one, parts = deepcopy(table), [name]
        for (path, _), value in zip(axes, combination, strict=True):
            (one[path[0]] if len(path) == 2 else one)[path[-1]] = value
            # A family's setting does not multiply the other models.
            if path[0] not in _FAMILIES or str(one.get("model", "clam_mb")).startswith(path[0]):
                parts.append(_name_part(path[-1], value))
        experiments["__".join(parts)] = one
    return experiments


def _axes(table: Tables) -> Iterator[tuple[tuple[str, ...], list[Any]]]:
    yield from (((key,), table[key]) for key in _LISTABLE if isinstance(table.get(key), list))
    for inner in ("training", *_FAMILIES):
        if isinstance(table.get(inner), dict):
            yield from (((inner, key), values) for key, values in table[inner].items() if isinstance(values, list))


def _name_part(key: str, value: object) -> str:
    match value:
        case bool():
            text = f"{key}_{'on' if value else 'off'}"
        case int() | float():
            text = f"f{100 * value:g}" if key == "label_fraction" else f"{key}_{value:g}"
        case _:
            text = str(value)
    return re.sub(r"[^A-Za-z0-9_-]", "_", text)
