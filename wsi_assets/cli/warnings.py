"""Print a study's warnings, with one line for all the subjects that share a message."""

from collections import defaultdict
from collections.abc import Iterable

from wsi_assets.cli.printing import say
from wsi_assets.doubts import Doubt, Effect
from wsi_assets.errors import some_of
from wsi_assets.operations.study_warning import StudyWarning
from wsi_assets.operations.warnings import UNUSABLE

_LINES_PER_KIND = 8
_LEADS = {Effect.EXCLUDE: "Left out:", Effect.MARK: "Warning:", Effect.INFORM: "Note:"}


def print_warnings(warnings: Iterable[StudyWarning]) -> int:
    """Return how many of the cohorts' slides are unusable."""
    subjects: dict[str, dict[str, dict[str, None]]] = defaultdict(lambda: defaultdict(dict))
    for one in warnings:
        subjects[one.kind][one.message][f"{one.cohort}/{one.subject}" if one.is_of_file else one.subject] = None
    for kind, by_message in subjects.items():
        lead = "Unusable:" if kind.endswith(UNUSABLE) else _LEADS[Doubt.of(kind).outcome]
        for message, own in list(by_message.items())[:_LINES_PER_KIND]:
            say(f"{lead} {some_of(own)}{'' if kind.endswith(UNUSABLE) else '.'} {message}")
        if len(by_message) > _LINES_PER_KIND:
            query = f"FROM warnings WHERE kind = '{kind}'"
            say(f'{lead} {len(by_message) - _LINES_PER_KIND} more of this kind. For all: wsi-assets sql "{query}"')
    return sum(map(len, subjects[UNUSABLE].values()))
