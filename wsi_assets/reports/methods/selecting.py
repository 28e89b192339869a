"""How a sweep's best or ensemble came from its members, and what those were."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

from wsi_assets.plurals import counted
from wsi_assets.reports.methods.facts import Facts, Selection
from wsi_assets.reports.wording import listed, metric_name

_MOST_VARIANTS = 6


def paragraphs(
    facts: Facts, selection: Selection, of_a_model: Mapping[str, Callable[[Facts], Iterable[str]]]
) -> dict[str, Iterable[str]]:
    """Return the paragraphs by heading. One that is the same for several members is given once."""
    found: dict[str, Iterable[str]] = {"Selection": _choice(facts, selection)}
    for heading, write in of_a_model.items():
        variants = defaultdict(list)
        for name, member in selection.members.items():
            variants[" ".join(write(member))].append(name)
        if len(variants) == 1:
            found[heading] = variants
        elif len(variants) > _MOST_VARIANTS:
            found[heading] = [f"This took {len(variants)} forms among the candidates. Each one's own methods give its."]
        else:
            found |= {f"{heading} of {listed(names)}": [text] for text, names in variants.items()}
    return found


def _choice(facts: Facts, selection: Selection) -> Iterator[str]:
    yield f"We trained {counted(len(selection.members), 'candidate')} on the same folds: {listed(selection.members)}."
    if selection.deployed is None:
        yield "In each fold we averaged the predictions of all of them, with equal weights, and chose none."
        return
    measure, wins = metric_name(facts.flow.objective.metric), Counter(name for (name,) in selection.chosen)
    yield (
        f"Each fold chose the one with the highest {measure} on its own validation {facts.recipe.unit}s, or with the "
        "lowest loss there where that tied or could not be measured."
    )
    winners = listed(f"{name} in {counted(folds, 'fold')}" for name, folds in wins.most_common())
    yield f"The choice fell on {winners}."
    yield "The test results are those of this whole procedure. No fold's test patients had a say in its choice."
    yield f"Over all folds' validation, the best was {selection.deployed}. Its folds alone score new scans."
