"""The experiments that one table stands for: a sweep's members, its best and its ensemble, and covariate baselines."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from copy import deepcopy
from itertools import product
from math import prod
from typing import TYPE_CHECKING, Any

from wsi_assets.errors import StudyError
from wsi_assets.recipes import COVARIATES_ONLY
from wsi_assets.study.experiment_table import DEFAULT_MODEL

if TYPE_CHECKING:
    from wsi_assets.study.schema import StudySettings

IMAGE_ONLY = "image_only"
_OF_COVARIATES = ("covariates", "categorical")
_OF_THE_NETWORK = ("training", "clam", "nagcn", "knn", "init_from", "select")
OF_THE_QUESTION = ("target", "label_fraction")
"""Members that differ in these answer different questions, so each such group has its own best."""
_WAYS = ("best", "ensemble")
Tables = dict[str, Any]
MOST_EXPERIMENTS = 500
_LISTABLE = ("target", "model", "encoder", "label_fraction")
_FAMILIES = ("clam", "nagcn")


def with_baselines(name: str, table: dict[str, Any], *, in_sweep: bool) -> dict[str, dict[str, Any]]:
    if not table.get("covariates") or table.get("model") == COVARIATES_ONLY:
        return {name: table}
    baselines = {
        IMAGE_ONLY: {key: value for key, value in table.items() if key not in (*_OF_COVARIATES, "knn")},
        COVARIATES_ONLY: {key: value for key, value in table.items() if key not in _OF_THE_NETWORK}
        | {"model": COVARIATES_ONLY},
    }
    for suffix, baseline in baselines.items():
        if isinstance(formerly := table.get("formerly"), str) and formerly and not in_sweep:
            baseline["formerly"] = f"{formerly}__{suffix}"
    return {name: table} | {f"{name}__{suffix}": baseline for suffix, baseline in baselines.items()}


def baselines_of(experiments: Collection[str], name: str) -> list[str]:
    return [own for suffix in (IMAGE_ONLY, COVARIATES_ONLY) if (own := f"{name}__{suffix}") in experiments]


def selections(name: str, select: object, groups: Mapping[str, list[dict[str, Any]]]) -> Iterator[dict[str, Any]]:
    """Yield the tables to add, by name. `groups` holds the members' tables, by the start of their names."""
    ways = select if isinstance(select, list) else [select]
    if any(way not in _WAYS for way in ways):
        raise StudyError(
            f'study.toml: experiments.{name}.select is {select!r}. Write "best", "ensemble" or a list of both.'
        )
    for shared, members in groups.items():
        if len(members) < 2:
            raise StudyError(
                f"study.toml: experiments.{name}.select has nothing to choose from. List several models, encoders or "
                'training settings, as in model = ["abmil", "transmil"].'
            )
        yield from (with_baselines(f"{shared}__{way}", members[0] | {"select": way}, in_sweep=True) for way in ways)


def members_of(study: "StudySettings", name: str) -> list[str]:
    """Return the experiments that this one chooses among, or none if it trains."""
    if not (own := study.experiments[name]).select:
        return []
    sweep = {one: study.experiments[one] for one in study.sweeps[str(study.sweep_of(name))]}
    baselines = {one for member in sweep for one in baselines_of(sweep, member)}
    return [
        member
        for member, other in sweep.items()
        if not other.select and (member in baselines) == (name in baselines)
        if all(getattr(own, key) == getattr(other, key) for key in (*OF_THE_QUESTION, "covariates"))
    ]


def require_deployable(study: "StudySettings", name: str) -> None:
    if name in study.experiments and study.experiments[name].select == "ensemble":
        raise StudyError(
            f"'{name}' is only reported, and has no model. Name one of its members, or use select = \"best\"."
        )


def refuse_too_many(experiments: Tables) -> None:
    """Count without expanding, since a few lists can multiply to billions."""
    counts = {name: _count(table) if isinstance(table, dict) else 1 for name, table in experiments.items()}
    if (total := sum(counts.values())) > MOST_EXPERIMENTS:
        largest = max(counts, key=counts.__getitem__)
        remedy = f"Shorten the lists of experiments.{largest}, which gives {counts[largest]:,}, or split"
        raise StudyError(
            f"study.toml has {total:,} experiments, and the limit is {MOST_EXPERIMENTS}. "
            f"{remedy if counts[largest] > 1 else 'Split'} the study."
        )


def expand(name: str, table: Tables) -> dict[str, Tables]:
    """Return the experiments by name. One without lists is itself."""
    axes = list(_axes(table))
    for path, values in axes:
        if not values or len({_name_part(path[-1], value) for value in values}) < len(values):
            raise StudyError(f"study.toml: experiments.{name}.{'.'.join(path)} is {values}. List each value once.")
    select, table = table.get("select"), {key: value for key, value in table.items() if key != "select"}
    experiments: dict[str, Tables] = {}
    by_question = defaultdict(list)
    for combination in _combinations(table):
        one, parts = deepcopy(table), {}
        for (path, _), value in zip(axes, combination, strict=True):
            (one[path[0]] if len(path) == 2 else one)[path[-1]] = value
            if _applies(path, one.get("model", DEFAULT_MODEL)):
                parts[path] = _name_part(path[-1], value)
        experiments |= with_baselines("__".join([name, *parts.values()]), one, in_sweep=bool(axes))
        by_question["__".join([name, *(own for path, own in parts.items() if path[0] in OF_THE_QUESTION)])].append(one)
    for added in selections(name, select, by_question) if select is not None else ():
        if taken := sorted(added.keys() & experiments.keys()):
            raise StudyError(f"study.toml: select adds {taken[0]}, which is a member's name. Rename that member.")
        experiments |= added
    return experiments


def _count(table: Tables) -> int:
    return sum(prod(map(len, choices)) for choices in _choices_by_model(table)) * (3 if table.get("covariates") else 1)


def _combinations(table: Tables) -> list[tuple[Any, ...]]:
    combinations = [one for choices in _choices_by_model(table) for one in product(*choices)]
    if isinstance(targets := table.get("target"), list):  # The first axis varies slowest.
        combinations.sort(key=lambda combination: targets.index(combination[0]))
    return combinations


def _choices_by_model(table: Tables) -> Iterator[list[list[Any]]]:
    """Yield, for each model, the values that each axis takes with it."""
    axes = dict(_axes(table))
    for model in axes.get(("model",), [table.get("model", DEFAULT_MODEL)]):
        yield [
            [model] if path == ("model",) else values if _applies(path, model) else values[-1:]
            for path, values in axes.items()
        ]


def _applies(path: tuple[str, ...], model: object) -> bool:
    """A family's setting does not multiply the other models."""
    return path[0] not in _FAMILIES or str(model).startswith(path[0])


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
