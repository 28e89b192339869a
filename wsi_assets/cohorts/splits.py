"""Divide patients into train, val and test, class by class.

Patients are taken in the order of a hash of their id, so a cohort that grows moves few of them.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from fractions import Fraction
from itertools import chain
from typing import Literal

from wsi_assets.digests import in_digest_order
from wsi_assets.errors import StudyError, agreeing, some_of
from wsi_assets.grouping import grouped, linked
from wsi_assets.recipes import Splits

Part = Literal["train", "val", "test", "external"]
INNER_FOLDS, _FEWEST_INNER_GROUPS = 4, 3
_MOST_LEFT_OUT = 100
Units = dict[str, Counter[str]]
"""What moves as a whole, a patient or a group of them, with its patients per class."""


def split_patients(
    classes: Mapping[str, str],
    splits: Splits,
    *,
    groups: Mapping[str, str] | None = None,
    fixed_test: Collection[str] = (),
    every_class: bool = True,
    alike: Iterable[Collection[str]] = (),
    spread: Iterable[Collection[str]] = (),
) -> list[dict[str, Part]]:
    """Return each patient's part in each fold. `classes` and `groups` are keyed by patient.

    Without `every_class`, a part may lack a rare one, as it may lack an event. Patients who are `alike` move
    together, and so do their groups, unless the user has chosen who is tested. Each set of patients in `spread` is
    dealt out like one more class, as far as it can be.
    """
    alone = {patient: patient for patient in classes}
    if splits.scheme == "leave_one_out" and groups:
        return _leaving_each_out(classes, splits, groups, joined(alone, alike))
    unit_of = joined(groups or alone, ({*patients} - {*fixed_test} for patients in alike))
    pool: Units = defaultdict(Counter)
    for patient in classes.keys() - set(fixed_test):
        pool[unit_of[patient]][classes[patient]] += 1
    holders = Counter(label for counts in pool.values() for label in counts) if every_class else {"": len(pool)}
    _require_enough(holders, splits, draws_test=not fixed_test, noun="group" if groups else "patient")
    for number, patients in enumerate(spread):
        for patient in set(patients).difference(fixed_test):
            pool[unit_of[patient]][f"\0{number}"] += 1  # No class has such a name.
    sizes, untested = _total(pool), dict(pool)

    folds = []
    for fold in range(splits.folds):
        if fixed_test:
            test = set()  # Its patients are not in the pool.
        elif splits.scheme == "kfold":
            folds_left = splits.folds - fold
            quota = {label: round(count / folds_left) for label, count in _total(untested).items()}
            test = set(untested) if folds_left == 1 else _draw(untested, quota, splits.seed, spare=folds_left - 1)
            untested = {unit: counts for unit, counts in untested.items() if unit not in test}
        else:
            test = _draw(pool, _quota(sizes, splits.test), (splits.seed, fold), spare=1 + bool(splits.val))
        rest = {unit: counts for unit, counts in pool.items() if unit not in test}
        val = _draw(rest, _quota(sizes, splits.val), (splits.seed, fold, "val"), spare=1)
        folds.append({patient: _part(unit_of[patient], rest, val) for patient in classes})
    return folds


def joined(unit_of: Mapping[str, str], alike: Iterable[Collection[str]]) -> dict[str, str]:
    """Return each patient's unit, after merging the units of those who may be one person."""
    merged = linked({unit_of[patient] for patient in patients if patient in unit_of} for patients in alike)
    first = {unit: min(units) for units in merged for unit in units}
    return {patient: first.get(unit, unit) for patient, unit in unit_of.items()}


def inner_folds(
    strata: Mapping[str, str], groups: Mapping[str, str], alike: Collection[Collection[str]] = ()
) -> dict[str, int]:
    """Deal training patients out for cross-fitting. The only one of a stratum is never held out.

    Their `groups` stay whole, provided that every stratum has three or more.
    """
    groups, first = joined(groups, alike), joined({patient: patient for patient in strata}, alike)
    holders = Counter(stratum for stratum, _ in {(strata[one], groups[one]) for one in strata if one in groups})
    count = min(INNER_FOLDS, min(holders.values(), default=0))
    if strata.keys() <= groups.keys() and count >= _FEWEST_INNER_GROUPS:
        folds = split_patients(strata, Splits(scheme="kfold", folds=count, val=0), groups=groups)
        return {patient: at for at, parts in enumerate(folds) for patient, part in parts.items() if part == "test"}
    sizes, in_order = Counter(strata.values()), sorted(in_digest_order(strata, "inner"), key=strata.__getitem__)
    dealt = {patient: at % INNER_FOLDS for at, patient in enumerate(in_order) if sizes[strata[patient]] > 1}
    return {patient: dealt[first[patient]] for patient in dealt if first[patient] in dealt}


def keep_fraction(classes: Mapping[str, str], fraction: float, *, salt: object) -> set[str]:
    """Keep a share of each class's patients, rounded up. A smaller share nests in a larger one."""
    if fraction == 1:
        return set(classes)
    by_class = grouped((classes[patient], patient) for patient in in_digest_order(classes, (salt, "fraction")))
    share = Fraction(str(fraction))  # As floats, 0.28 * 25 would round up to 8.
    return {patient for members in by_class.values() for patient in members[: math.ceil(share * len(members))]}


def patients_on_both_sides(assignments: Iterable[tuple[str, str]]) -> list[str]:
    """Given one fold's (patient, part) pairs, return the patients that are in more than one part."""
    return sorted(patient for patient, parts in grouped(assignments).items() if len(set(parts)) > 1)


def _leaving_each_out(
    classes: Mapping[str, str], splits: Splits, groups: Mapping[str, str], unit_of: Mapping[str, str]
) -> list[dict[str, Part]]:
    """Test on each group in turn. Validation draws patients from all others: a whole group would cost too many."""
    names = sorted(set(groups.values()))
    if not 2 <= len(names) <= _MOST_LEFT_OUT:
        remedy = ' Use scheme = "kfold", which holds several out at once.' if len(names) > 1 else ""
        raise StudyError(
            f"leave_one_out needs from 2 to {_MOST_LEFT_OUT} values of {splits.group_by}, and there "
            f"{agreeing(len(names), 'is', 'are')} {len(names)}.{remedy}"
        )
    folds = []
    for name in names:
        others = grouped((unit_of[patient], label) for patient, label in classes.items() if groups[patient] != name)
        rest = {unit: Counter(labels) for unit, labels in others.items()}
        val = _draw(rest, _quota(_total(rest), splits.val), (splits.seed, name, "val"), spare=1)
        folds.append({one: "test" if groups[one] == name else _part(unit_of[one], rest, val) for one in classes})
    return folds


def _part(unit: str, untested: Collection[str], val: Collection[str]) -> Part:
    return "val" if unit in val else "train" if unit in untested else "test"


def _draw(units: Units, quota: Mapping[str, int], salt: object, *, spare: int) -> set[str]:
    """Take units while they bring each class nearer its quota, leaving `spare` units of every class."""
    wanted = Counter(quota)
    left = Counter(chain.from_iterable(units.values()))
    order = in_digest_order(units, salt)
    drawn: set[str] = set()

    def can_take(unit: str) -> bool:
        return unit not in drawn and all(left[label] > spare for label in units[unit])

    def take(unit: str) -> None:
        drawn.add(unit)
        wanted.subtract(units[unit])
        left.subtract(units[unit].keys())

    for unit in order:
        if max(wanted.values(), default=0) <= 0:
            break
        gain = sum(wanted[label] ** 2 - (wanted[label] - count) ** 2 for label, count in units[unit].items())
        if gain > 0 and can_take(unit):
            take(unit)
    # Where every group overshoots a quota, the smallest is still better than a part without that class.
    for label, count in sorted(quota.items()):
        if count and wanted[label] == count:
            holders = [unit for unit in order if label in units[unit] and can_take(unit)]
            if holders:
                take(min(holders, key=lambda unit: units[unit].total()))
    return drawn


def _total(units: Units) -> Counter[str]:
    return Counter(label for counts in units.values() for label in counts.elements())


def _quota(sizes: Counter[str], share: float) -> dict[str, int]:
    return {label: max(1, round(Fraction(str(share)) * size)) if share else 0 for label, size in sizes.items()}


def _require_enough(holders: Mapping[str, int], splits: Splits, *, draws_test: bool, noun: str) -> None:
    """`holders` counts the units that have each class, or all units under "" where a part may lack a class."""
    needed = 1 + bool(splits.val)
    if draws_test:
        needed = max(needed + 1, splits.folds) if splits.scheme == "kfold" else needed + bool(splits.test)
    need = f"These splits need at least {needed} {noun}s"
    if holders.keys() == {""} and holders[""] < needed:
        raise StudyError(f"{need}, not {holders['']}. Use fewer folds in `splits`.")
    if scarce := [f"'{label}' has {count}" for label, count in sorted(holders.items()) if count < needed]:
        remedy = "Use fewer folds in `splits`, or merge or leave out that class with `classes`."
        raise StudyError(f"{need} of each class, but {some_of(scarce)}. {remedy}")
