"""Find columns, such as the hospital, from which a model could guess the label without reading the tissue."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

_LEAST_GAIN = 0.25
"""Of the way from chance to certainty."""
_STANDARD_ERRORS = 3


class Shortcut(NamedTuple):
    column: str
    balanced_accuracy: float
    chance: float


def find_shortcut(column: str, patients: Sequence[tuple[str | None, str]]) -> Shortcut | None:
    """Guess each patient's label from the others that share their value. `patients` holds (value, label)."""
    sizes = Counter(label for _, label in patients)
    holders: dict[str | None, Counter[str]] = defaultdict(Counter)
    for value, label in patients:
        holders[value][label] += 1
    right: dict[str, float] = dict.fromkeys(sizes, 0)
    for counts in holders.values():
        for label, count in counts.items():
            shares = {
                other: (counts[other] - (other == label)) / max(1, sizes[other] - (other == label)) for other in sizes
            }
            best = [other for other, share in shares.items() if share == max(shares.values())]
            right[label] += count * (label in best) / len(best)
    chance = 1 / len(sizes)
    accuracy = sum(right[label] / size for label, size in sizes.items()) * chance
    error = chance * sum(chance * (1 - chance) / size for size in sizes.values()) ** 0.5
    clear = accuracy - chance >= max(_LEAST_GAIN * (1 - chance), _STANDARD_ERRORS * error)
    return Shortcut(column, accuracy, chance) if clear else None
