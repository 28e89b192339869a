"""The experiments that one table stands for: a sweep's members, its best and its ensemble, and covariate baselines."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from copy import deepcopy
from itertools import product
from math import prod
from typing import Any

from wsi_assets.errors import StudyError
from wsi_assets.recipes import COVARIATES_ONLY
from wsi_assets.study.schema import DEFAULT_MODEL, StudySettings

Table = dict[str, Any]
_MOST_EXPERIMENTS = 500
_LISTABLE = ("target", "model", "encoder", "label_fraction", "site_robust")
_FAMILIES = ("clam", "nagcn")
_OF_THE_QUESTION = ("target", "label_fraction")
"""Members that differ in these answer different questions, so each such group has its own best."""
_BASELINES = {
    "image_only": ("covariates", "categorical", "knn"),
    COVARIATES_ONLY: ("training", "clam", "nagcn", "knn", "init_from", "select", "site_robust", "site_reference"),
}
"""The experiments that covariates add, each with the keys that it leaves out."""


def expand_sweeps(written: Table) -> tuple[Table, dict[str, list[str]]]:
    """Return the tables with each sweep's experiments in its place, and the names of those."""
    _refuse_too_many(written)
    experiments: Table = {}
    sweeps = {}
    for name, table in written.items():
        members = list(expand(name, table)) if isinstance(table, dict) else [(name, table)]
        for member, own in members:
            if experiments.setdefault(member, own) is not own:
                raise StudyError(f"study.toml: two experiments are named {member}. Rename one.")
        if name not in dict(members):
            sweeps[name] = list(dict(members))
    return experiments, sweeps


def expand(name: str, table: Table) -> Iterator[tuple[str, Table]]:
    """Yield each experiment after its name. One without lists is itself."""
    axes, where = _axes(table), f"study.toml: experiments.{name}"
    for path, values in axes.items():
        if not values or len({_name_part(path[-1], value) for value in values}) < len(values):
            raise StudyError(f"{where}.{'.'.join(path)} is {values}. List each value once.")
    select = table.get("select", [])
    ways = select if isinstance(select, list) else [select]
    if any(way not in ("best", "ensemble") for way in ways):
        raise StudyError(f'{where}.select is {select!r}. Write "best", "ensemble" or a list of both.')
    combinations = [one for choices in _choices_by_model(table) for one in product(*choices)]
    if ("target",) in axes:  # The first axis varies slowest.
        combinations.sort(key=lambda combination: table["target"].index(combination[0]))
    by_question = defaultdict(list)
    for combination in combinations:
        one, parts = deepcopy({key: value for key, value in table.items() if key != "select"}), {}
        for path, value in zip(axes, combination, strict=True):
            (one[path[0]] if len(path) == 2 else one)[path[-1]] = value
            if _applies(path, one.get("model", DEFAULT_MODEL)):
                parts[path] = _name_part(path[-1], value)
        yield from _with_baselines("__".join([name, *parts.values()]), one, in_sweep=bool(axes))
        by_question["__".join([name, *(own for path, own in parts.items() if path[0] in _OF_THE_QUESTION)])].append(one)
    for (shared, members), way in product(by_question.items(), ways):
        if len(members) < 2:
            raise StudyError(
                f"{where}.select has nothing to choose from. List several models, encoders or training settings, as in "
                'model = ["abmil", "transmil"].'
            )
        yield from _with_baselines(f"{shared}__{way}", members[0] | {"select": way}, in_sweep=True)


def baselines_of(experiments: Collection[str], name: str) -> list[str]:
    return [own for suffix in _BASELINES if (own := f"{name}__{suffix}") in experiments]


def members_of(study: StudySettings, name: str) -> list[str]:
    """Return the experiments that this one chooses among, or none if it trains."""
    own = study.experiments[name]
    if not own.select:
        return []
    sweep = {one: study.experiments[one] for one in study.sweeps[str(study.sweep_of(name))]}
    baselines = {one for member in sweep for one in baselines_of(sweep, member)}
    return [
        member
        for member, other in sweep.items()
        if not other.select and (member in baselines) == (name in baselines)
        if all(getattr(own, key) == getattr(other, key) for key in (*_OF_THE_QUESTION, "covariates"))
    ]


def require_deployable(study: StudySettings, name: str) -> None:
    if name in study.experiments and study.experiments[name].select == "ensemble":
        raise StudyError(
            f"'{name}' is only reported, and has no model. Name one of its members, or use select = \"best\"."
        )


def _with_baselines(name: str, table: Table, *, in_sweep: bool) -> Iterator[tuple[str, Table]]:
    yield name, table
    if table.get("covariates") and table.get("model") != COVARIATES_ONLY:
        for suffix, left_out in _BASELINES.items():
            baseline = {key: value for key, value in table.items() if key not in left_out}
            if suffix == COVARIATES_ONLY:
                baseline["model"] = COVARIATES_ONLY
            if table.get("formerly") and not in_sweep:
                baseline["formerly"] = f"{table['formerly']}__{suffix}"
            yield f"{name}__{suffix}", baseline


def _refuse_too_many(experiments: Table) -> None:
    """Count without expanding, since a few lists can multiply to billions."""
    counts = {name: _count(table) if isinstance(table, dict) else 1 for name, table in experiments.items()}
    total = sum(counts.values())
    if total > _MOST_EXPERIMENTS:
        largest = max(counts, key=counts.__getitem__)
        remedy = f"Shorten the lists of experiments.{largest}, which gives {counts[largest]:,}, or split"
        raise StudyError(
            f"study.toml has {total:,} experiments, and the limit is {_MOST_EXPERIMENTS}. "
            f"{remedy if counts[largest] > 1 else 'Split'} the study."
        )


def _count(table: Table) -> int:
    return sum(prod(map(len, choices)) for choices in _choices_by_model(table)) * (3 if table.get("covariates") else 1)


def _choices_by_model(table: Table) -> Iterator[list[list[Any]]]:
    """Yield, for each model, the values that each axis takes with it."""
    axes = _axes(table)
    for model in axes.get(("model",), [table.get("model", DEFAULT_MODEL)]):
        yield [
            [model] if path == ("model",) else values if _applies(path, model) else values[-1:]
            for path, values in axes.items()
        ]


def _applies(path: tuple[str, ...], model: object) -> bool:
    """A family's setting does not multiply the other models."""
    return path[0] not in _FAMILIES or str(model).startswith(path[0])


def _axes(table: Table) -> dict[tuple[str, ...], list[Any]]:
    """Return each list of values by the path of its key."""
    values: dict[tuple[str, ...], Any] = {(key,): table.get(key) for key in _LISTABLE}
    for inner in ("training", *_FAMILIES):
        if isinstance(table.get(inner), dict):
            values |= {(inner, key): value for key, value in table[inner].items()}
    return {path: value for path, value in values.items() if isinstance(value, list)}


def _name_part(key: str, value: object) -> str:
    match value:
        case bool():
            text = f"{key}_{'on' if value else 'off'}"
        case int() | float():
            text = f"f{100 * value:g}" if key == "label_fraction" else f"{key}_{value:g}"
        case _:
            text = str(value)
    return re.sub(r"[^A-Za-z0-9_-]", "_", text)
