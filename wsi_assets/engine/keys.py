"""Read a stage's key and dependencies off its fields.

An `Output` gives its key, a file its fingerprint, a model its identity, a plug-in the hash of its source and a setting
its value, however deep in tuples, mappings and dataclasses it lies. A field is left out only by a mark in its
annotation, or by `compare=False`.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import MISSING, dataclass, fields, is_dataclass
from functools import cache, cached_property
from operator import attrgetter
from typing import Any, NamedTuple, Protocol, cast, get_args

from wsi_assets.digests import digest, text_hash
from wsi_assets.engine.stage import Output, Stage

AnyOutput = Output[Stage[object]]
_PLAIN = (str, int, float, type(None))
_NO_STAGES: frozenset[type[Stage[object]]] = frozenset()
_LONGEST_TEXT = 256


class Content(Protocol):
    """An input from outside the store that is known by what it holds: a file, a model or a plug-in."""

    def as_input(self) -> tuple[str, str]:
        """Return the word by which `status` tells that it has changed, and its hash."""


Link = AnyOutput | Content
"""An input that is more than a setting."""


@dataclass(frozen=True)
class Unkeyed:
    """Marks a field that cannot change the result, and so is left out of the key."""

    why: str


@dataclass(frozen=True)
class Gate:
    """Marks an output that must be made first but stays out of the key.

    The stage reads only a part of it, which its other inputs decide. `Stage.read_from_gates` returns that part.
    """


@dataclass(frozen=True)
class Called:
    """Gives the name by which `status` tells that the field has changed."""

    label: str


@dataclass(frozen=True)
class MadeBy:
    """Marks a field that comes from this stage by way of a record. It adds an edge to Dagster's graph, and no task."""

    stage: type[Stage[object]]


@dataclass(eq=False, slots=True)
class Reference:
    """A link and its key. A link that several fields hold has one reference, so references compare by identity."""

    kind: str
    key: str
    link: Link


@dataclass(frozen=True)
class Inputs:
    """What the tracer found in one stage's fields."""

    settings: dict[str, str]
    """Hashes by label, with a placeholder for each link."""
    references: list[Reference]
    """One for each placeholder, in order."""
    kinds: dict[str, frozenset[str]]
    """By label, the kinds of link that its fields hold."""
    gates: tuple[AnyOutput, ...]
    stages: frozenset[type[Stage[object]]]
    """The stage itself, and any that it holds and runs as part of its own work."""

    @cached_property
    def distinct(self) -> list[Reference]:
        return list(dict.fromkeys(self.references))

    def hash(self) -> str:
        return digest(self.settings, text_hash(" ".join(map(attrgetter("key"), self.references))))

    def hashes(self) -> dict[str, str]:
        """Return a hash for each label and each kind of link, to say later which has changed."""
        parts = defaultdict(list, {label: [own] for label, own in self.settings.items()})
        for reference in self.distinct:
            parts[reference.kind].append(reference.key)
        return {label: text_hash(" ".join(own)) for label, own in parts.items()}


class _Traced(NamedTuple):
    text: str
    references: list[Reference]
    stages: frozenset[type[Stage[object]]]
    value: object
    """Held so that its id stays its own."""


class _Field(NamedTuple):
    name: str
    label: str
    default: object
    is_gate: bool


class Tracer:
    """Walks a stage's fields. It remembers what it has walked, since folds and stages share most of their inputs."""

    def __init__(self) -> None:
        self._walked: dict[int, _Traced] = {}

    def inputs(self, stage: Stage[object]) -> Inputs:
        by_label: dict[str, list[object]] = defaultdict(list)
        gates = []
        for field, value in _keyed_values(stage):
            if field.is_gate:
                gates.append(value)
            else:
                by_label[field.label] += field.name, value
        traced = {label: self._joined("", items, items) for label, items in by_label.items()}
        return Inputs(
            {label: text_hash(own.text) for label, own in traced.items()},
            [reference for own in traced.values() for reference in own.references],
            {
                label: frozenset(map(attrgetter("kind"), own.references))
                for label, own in traced.items()
                if own.references
            },
            tuple(gates),
            frozenset([type(stage)]).union(*(own.stages for own in traced.values())),
        )

    def _walk(self, value: object) -> _Traced:
        if isinstance(value, tuple | list):
            return self._joined("", value, value)
        if isinstance(value, Output):
            return _referring(value.stage.name, value.artifact.key, value)
        if hasattr(value, "as_input"):  # Far quicker than asking `isinstance` of a protocol.
            content = cast(Content, value)
            return _referring(*content.as_input(), content)
        if is_dataclass(value):
            chosen = _keyed_values(value)
            traced = self._joined(" ".join([field.name for field, _ in chosen]), [own for _, own in chosen], value)
            return traced._replace(stages=traced.stages | {type(value)}) if isinstance(value, Stage) else traced
        if isinstance(value, Mapping):
            return self._joined("{}", [one for name in sorted(value) for one in (name, value[name])], value)
        raise TypeError(f"{value!r} cannot enter a key. Give a file as a SourceFile, or mark its field Unkeyed.")

    def _joined(self, head: str, items: Iterable[object], value: object) -> _Traced:
        texts, stages = [], _NO_STAGES
        references: list[Reference] = []
        for item in items:
            if (traced := self._walked.get(id(item))) is None:
                if isinstance(item, _PLAIN):
                    texts.append(ascii(item))
                    continue
                traced = self._walked[id(item)] = self._walk(item)
            texts.append(traced.text)
            references += traced.references
            stages = stages | traced.stages if traced.stages else stages
        text = f"({head}:{','.join(texts)})"
        return _Traced(text if len(text) < _LONGEST_TEXT else f"#{text_hash(text)}", references, stages, value)


def _referring(kind: str, key: str, link: Link) -> _Traced:
    return _Traced(f"<{kind}>", [Reference(kind, key, link)], _NO_STAGES, link)


def marks(owner: type) -> dict[str, tuple[object, ...]]:
    """Return the marks in each field's annotation."""
    return {field.name: getattr(field.type, "__metadata__", ()) for field in fields(owner)}


def declared_upstream(owner: type) -> Iterator[tuple[type[Stage[object]], bool]]:
    """Yield each stage whose output the fields can hold, and whether it is a gate."""
    hints = {field.name: field.type for field in fields(owner)}
    for name, own in marks(owner).items():
        yield from ((mark.stage, False) for mark in own if isinstance(mark, MadeBy))
        yield from ((stage, Gate() in own) for stage in _stages_in(hints[name]))


def _stages_in(annotation: Any) -> Iterator[type[Stage[object]]]:
    if getattr(annotation, "__origin__", None) is Output:
        yield get_args(annotation)[0]
    elif isinstance(annotation, type) and is_dataclass(annotation):
        yield from (stage for stage, _ in declared_upstream(annotation))
    else:
        yield from (stage for argument in get_args(annotation) for stage in _stages_in(argument))


def _keyed_values(value: Any) -> list[tuple[_Field, Any]]:
    """Return the fields that enter the key. Defaults are left out, so that a new setting leaves stored keys valid."""
    owner: type = type(value)
    values = [(field, getattr(value, field.name)) for field in _keyed_fields(owner)]
    return [(field, own) for field, own in values if field.default is MISSING or own != field.default]


@cache
def _keyed_fields(owner: type) -> list[_Field]:
    keyed, marked = [], marks(owner)
    for field in fields(owner):
        if field.compare and not any(isinstance(mark, Unkeyed) for mark in marked[field.name]):
            labels = (mark.label for mark in marked[field.name] if isinstance(mark, Called))
            keyed.append(_Field(field.name, next(labels, field.name), field.default, Gate() in marked[field.name]))
    return sorted(keyed, key=attrgetter("name"))
