"""What in a sheet would flatter a result: two ids for one patient, or a column that gives the label away."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from wsi_assets.cohorts.clinical import looks_like_a_number, stated
from wsi_assets.cohorts.sheet import SheetRow
from wsi_assets.cohorts.spellings import as_number, barcode_in, is_placeholder, is_rewritten, quoted, skeleton
from wsi_assets.doubts import Doubt, RaisedDoubt
from wsi_assets.errors import some_of
from wsi_assets.grouping import grouped

SITE_COLUMNS = r"(^|_)(site|source|hospital|centre|center|institution|lab|scanner)($|_)"
_OF_THE_MAKING = (
    r"(^|_)(tss|clinic|country|city|cohort|dataset|study|trial|batch|plate|run|stain(ing|er)?|scan"
    r"|magnification|mpp|objective|microscope|camera|vendor|manufacturer|technician|fixation|fixative)(id|no)?($|_)"
)
_OF_THE_LABEL = r"(^|_)(labels?|class|target|truth|y|code|category|type|status|dx|cancer|tumou?r|malignan\w*)($|_)"
_OF_A_PATIENT = re.compile(
    r"(patient|(pat|pt)(?=.)|subject|participant|donor|person|individual)_?(id|uid|no|nr|number|code|barcode)?"
    r"|mrn|(medical_record|nhs|hospital)_(no|number)"
)
_PIECE_OF_A_CASE = re.compile(
    r"(?:[-_. ](?:node|block|slide|level|section|core|part|specimen|sample|scan|roi|dx)[-_. ]?(?:\d+|[a-z]\d*)"
    r"|[-_. ][a-hl](?:[1-9]\d?)?)+$",
    re.IGNORECASE,
)
"""As in `patient_004_node_1` and `S21-1001-A2`."""
_MOST_PIECES = 30
"""Ids that share a stem in greater numbers are those of a hospital or a year."""
_OF_THE_BODY = r"(primary|tumou?r|anatomic\w*|biopsy|disease|metasta\w*)_site|site_of_(resection|biopsy|origin)"
_OF_THE_DISEASE = (
    r"(^|_)(death|dead|died|vital|survival|os|dss|pfs|pfi|dfs|dfi|days_to|follow_?up|event|censor\w*|recurrence"
    r"|relapse|progression|response|stage|staging|ajcc|figo|p?tnm|(y?p|c)?[tnm]|grade|gleason|isup|diagnosis"
    r"|disease|subtype|histolog\w*|morphology|icd\w*|oncotree|mut|mutation|nodes?|metasta\w*)($|_)"
)
_FEWEST_MEASURED = 20
"""A column with so many different numbers is a measurement."""
_LEAST_GAIN = 0.25
"""Of the way from chance to certainty."""
_STANDARD_ERRORS = 3
_FEWEST_EXCEPTIONS = 5


def twin_patients(rows: Collection[SheetRow], *, of_one_register: bool = True) -> list[list[str]]:
    """Return the groups of ids such as `7` and `007`, `P-7` and `p7`, or those whose slides bear one barcode.

    Those of two blocks of one specimen are twins too. So are those with one `patient_id`, if all are `of_one_register`.
    """
    holders: dict[object, set[str]] = defaultdict(set)
    by_stem = defaultdict(set)
    columns = filter(_OF_A_PATIENT.fullmatch, {name for row in rows for name in row.values})
    of_patients = [name for name in columns if of_one_register and len({row.get(name) for row in rows}) > 3]
    for row in rows:
        for alias in (skeleton(row.case_id), as_number(row.case_id), skeleton(barcode_in(row.slide_id) or row.case_id)):
            holders[alias].add(row.case_id)
        for column in of_patients:
            if patient := stated(row.get(column)):
                holders[column, "is", skeleton(patient)].add(row.case_id)
        by_stem[skeleton(_PIECE_OF_A_CASE.sub("", row.case_id))].add(row.case_id)
    for stem, ids in by_stem.items() if len(by_stem) > 2 else ():
        if len(ids) <= _MOST_PIECES and re.search(r"\d$", stem):
            holders[stem] |= ids
    for patient in {row.case_id for row in rows}:
        # 12-345 may be 12345, but is not 123-45.
        unbroken = skeleton("".join(filter(str.isalnum, patient)))
        if unbroken in holders:
            holders[unbroken].add(patient)
    return sorted(map(list, {tuple(sorted(group)) for group in holders.values() if len(group) > 1}))


def doubts_of_ids(twins: Collection[list[str]], case_ids: Collection[str]) -> Iterator[RaisedDoubt]:
    if twins:
        yield (
            Doubt.TWIN_PATIENTS,
            f"The patients {quoted(twins)} may be one person, by their ids, their slides' barcodes or a column such as "
            "patient_id, and could then be on both sides of a split. Give each person one id, or name the column that "
            'does: columns = { case_id = "…" }.',
        )
    if found := sorted(filter(is_placeholder, case_ids)):
        yield (
            Doubt.PLACEHOLDER_ID,
            f"The case_id {quoted([found])} names nobody, so its slides may be any patient's. Find whose they are, or "
            "delete their rows.",
        )
    if found := sorted(filter(is_rewritten, case_ids)):
        yield (
            Doubt.REWRITTEN_PATIENT,
            f"A spreadsheet seems to have rewritten the case_id {some_of(found)}. Format that column as text, and "
            "enter the ids again.",
        )


class Shortcut(NamedTuple):
    balanced_accuracy: float
    chance: float


def find_shortcut(patients: Sequence[tuple[str | None, str]]) -> Shortcut | None:
    """Guess each patient's label from the others that share their value. `patients` holds (value, label)."""
    sizes = Counter(label for _, label in patients)
    holders: dict[str | None, Counter[str]] = defaultdict(Counter)
    for value, label in patients:
        holders[value][label] += 1
    right: dict[str, float] = dict.fromkeys(sizes, 0)
    for counts in holders.values():
        for label, count in counts.items():
            own = (count - 1) / max(1, sizes[label] - 1)
            rivals = [number / sizes[other] for other, number in counts.items() if other != label]
            if own >= max(rivals, default=0):
                right[label] += count / (1 + rivals.count(own) if own else len(sizes))
    chance = 1 / len(sizes)
    accuracy = sum(right[label] / size for label, size in sizes.items()) * chance
    error = chance * sum(chance * (1 - chance) / size for size in sizes.values()) ** 0.5
    clear = accuracy - chance >= max(_LEAST_GAIN * (1 - chance), _STANDARD_ERRORS * error)
    return Shortcut(accuracy, chance) if clear else None


def find_site_shortcut(patients: Sequence[tuple[str | None, str]]) -> Shortcut | None:
    """As `find_shortcut`, but sites that each hold one label count even among too few patients to be sure."""
    sites, labels = ({pair[side] for pair in patients} for side in (0, 1))
    is_pure = len(labels) > 1 and len(set(patients)) == len(sites) <= len(patients) / 2
    return find_shortcut(patients) or (Shortcut(1, 1 / len(labels)) if is_pure else None)


def confounding(patients: Sequence[tuple[str | None, str]]) -> float | None:
    """Return how well the values predict the label, if they clearly do so and yet leave patients to tell apart."""
    by_value = grouped((value, label) for value, label in patients if value is not None)
    exceptions = sum(len(labels) - max(Counter(labels).values()) for labels in by_value.values())
    found = find_shortcut(patients) if len(by_value) > 1 and exceptions >= _FEWEST_EXCEPTIONS else None
    return found.balanced_accuracy if found else None


def names_an_origin(column: str) -> bool:
    """Tell whether a column's name says where or how a slide was made, and not where in the body it is from."""
    name = _in_words(column)
    is_of_making = re.search(_OF_THE_MAKING, name) and not re.search(_OF_THE_DISEASE, name)
    return bool((is_of_making or re.search(SITE_COLUMNS, name)) and not re.search(_OF_THE_BODY, name))


def is_twin_of_label(column: str, patients: Sequence[tuple[str | None, str]], target: str) -> bool:
    """Tell whether a column that predicts the label describes the disease, as the T of a stage does.

    A model that can tell such a column from the image has read the disease, and taken no shortcut.
    """
    known = [(text, label) for value, label in patients if (text := stated(value))]
    values, labels = {value for value, _ in known}, {label for _, label in known}
    name = _in_words(column)
    if re.search(f"{_OF_THE_DISEASE}|{_OF_THE_BODY}", name):
        return True
    if len(labels) < 2 and all(value[0].isdigit() for value in values):  # Only the dead have a date of death.
        return True
    if len(set(known)) == len(values) == len(labels):
        spells_label = all(_has_words(value, label) for value, label in known)  # As TCGA-LUAD does.
        return bool(spells_label or _has_words(column, target) or re.search(_OF_THE_LABEL, name))
    return len(values) >= _FEWEST_MEASURED and all(map(looks_like_a_number, values))


def _has_words(text: str, words: str) -> bool:
    return f"_{_in_words(words)}_".casefold() in f"_{_in_words(text)}_".casefold()


def _in_words(column: str) -> str:
    return re.sub(r"[\W_]+", "_", column)
