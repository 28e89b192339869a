"""Print a study's warnings, with one line for all the subjects that share a message."""

from collections import defaultdict
from collections.abc import Iterable

from wsi_assets.cli.printing import say
from wsi_assets.errors import some_of
from wsi_assets.operations.study_warning import StudyWarning
from wsi_assets.operations.warnings import UNUSABLE

_LINES_PER_KIND = 8


def print_warnings(warnings: Iterable[StudyWarning]) -> int:
    """Return how many of the cohorts' slides are unusable."""
    subjects: dict[str, dict[str, dict[str, None]]] = defaultdict(lambda: defaultdict(dict))
    for one in warnings:
        subjects[one.kind][one.message][f"{one.cohort}/{one.subject}" if one.is_of_file else one.subject] = None
    for kind, by_message in subjects.items():
        for message, own in list(by_message.items())[:_LINES_PER_KIND]:
            say(
                f"Unusable: {some_of(own)} {message}"
                if kind.endswith(UNUSABLE)
                else f"Warning: {some_of(own)}. {message}"
            )
        if len(by_message) > _LINES_PER_KIND:
            query = f"FROM warnings WHERE kind = '{kind}'"
            say(f'Warning: {len(by_message) - _LINES_PER_KIND} more of this kind. For all: wsi-assets sql "{query}"')
    return sum(map(len, subjects[UNUSABLE].values()))
