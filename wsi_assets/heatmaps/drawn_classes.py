"""The names of drawn classes, and which of them count. Planning imports this, so it needs no geometry."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

UNCLASSIFIED, TMA_CORE = "unclassified", "TMA core"
_CUT_OUTS = frozenset({"_2", "exclusion", "ignore*"})
_CAMELYON_TUMOUR = frozenset({"_0", "_1", "tumor", "metastases"})


@dataclass(frozen=True)
class ClassChoice:
    wanted: Collection[str] = ()
    """Empty: every class."""
    passed_over: Collection[str] = ()

    def counts(self, name: str) -> bool:
        return not is_among(name, self.passed_over) and (not self.wanted or is_among(name, self.wanted))

    def cut_outs(self, drawn: Collection[str]) -> set[str]:
        """Return those of one file's classes that stand for holes, unless they are asked for by name."""
        is_camelyon17 = any(is_among(name, ["metastases"]) for name in drawn)
        holes = _CUT_OUTS | {"normal"} if is_camelyon17 else _CUT_OUTS
        holes -= {part for name in self.wanted for part in _parts(name)}
        return {name for name in drawn if is_among(name, holes)}


def is_among(name: str, classes: Iterable[str]) -> bool:
    """A derived class, such as `Tumor: Positive`, belongs to each of its parts."""
    return any(_parts(other) <= _parts(name) for other in classes)


def canonical(classes: Iterable[str]) -> tuple[str, ...]:
    """Spell a choice one way, so that its order and letter case redo nothing."""
    return tuple(sorted({name.strip().casefold() for name in classes}))


def mixed_slides(drawn: Mapping[str, Collection[str]], *, alike: Collection[str] = ()) -> list[str]:
    """Return the slides that have several classes, or another than most slides have. Those `alike` are one class."""
    same = _CAMELYON_TUMOUR.union(alike)
    kinds = {slide: {"" if name in same else name for name in canonical(own)} for slide, own in drawn.items()}
    counts = Counter(kind for own in kinds.values() for kind in own)
    usual = max(sorted(counts), key=counts.__getitem__, default="")
    return [slide for slide, own in kinds.items() if own - {usual}]


def _parts(name: str) -> set[str]:
    return {part.strip() for part in name.casefold().split(":")}
