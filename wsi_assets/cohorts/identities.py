"""One patient is one patient: find the ids that may stand for the same person, or for nobody."""

from collections import defaultdict
from collections.abc import Collection, Iterator

from wsi_assets.cohorts.sheet import SheetRow
from wsi_assets.cohorts.spellings import as_number, barcode_in, is_placeholder, is_rewritten, quoted, skeleton
from wsi_assets.doubts import Doubt, Note
from wsi_assets.errors import some_of


def twin_patients(rows: Collection[SheetRow]) -> list[list[str]]:
    """Return the groups of ids such as `7` and `007`, `P-7` and `p7`, or those whose slides bear one barcode."""
    holders: dict[object, set[str]] = defaultdict(set)
    for row in rows:
        for alias in (skeleton(row.case_id), as_number(row.case_id), skeleton(barcode_in(row.slide_id) or row.case_id)):
            holders[alias].add(row.case_id)
    for patient in {row.case_id for row in rows}:
        # 12-345 may be 12345, but is not 123-45.
        if (unbroken := skeleton("".join(filter(str.isalnum, patient)))) in holders:
            holders[unbroken].add(patient)
    return sorted(map(list, {tuple(sorted(group)) for group in holders.values() if len(group) > 1}))


def doubts_of_twins(twins: Collection[list[str]]) -> Iterator[Note]:
    if twins:
        yield (
            Doubt.TWIN_PATIENTS,
            f"The patients {quoted(twins)} may be one person, by their ids or their slides' barcodes, and could then "
            "be on both sides of a split. Give each person one id.",
        )


def doubts_of_ids(case_ids: Collection[str]) -> Iterator[Note]:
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
