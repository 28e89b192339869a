"""Read a stage's key and dependencies off its fields.

An `Output` gives its key, a file its fingerprint, a model its identity, a plug-in the hash of its source and a setting
its value, however deep in tuples, mappings and dataclasses it lies. A field is left out only by a mark in its
annotation, or by `compare=False`.

A *link* is an input that is more than a setting: an `Output`, or anything with a method `as_input`, which returns the
word by which `status` tells that it has changed, and the hash of what it holds.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import MISSING, dataclass, fields, is_dataclass
from functools import cache, cached_property
from operator import attrgetter
from typing import Any, NamedTuple, get_args, get_origin

from wsi_assets.digests import digest, text_hash
from wsi_assets.engine.stage import AnyOutput, Called, Gate, MadeBy, Output, Stage, Unkeyed

_PLAIN = (str, int, float, type(None))
_LONGEST_TEXT = 256


@dataclass(eq=False, slots=True)
class Reference:
    """A link and its key. A link that several fields hold has one reference, so references compare by identity."""

    kind: str
    key: str
    link: object


@dataclass(frozen=True)
class Inputs:
    """What the tracer found in one stage's fields."""

    settings: dict[str, str]
    """Hashes by label, with a placeholder for each link."""
    references: list[Reference]
    """One for each placeholder, in order."""
    kinds: dict[str, set[str]]
    """By label, the kinds of link that its fields hold."""
    gates: tuple[AnyOutput, ...]
    stages: set[type[Stage[object]]]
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
    stages: set[type[Stage[object]]]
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
        gates: list[AnyOutput] = []
        for field, value in _keyed_values(stage):
            if field.is_gate:
                gates += value if isinstance(value, tuple) else [value]
            else:
                by_label[field.label] += field.name, value
        traced = {label: self._joined("", items, items) for label, items in by_label.items()}
        return Inputs(
            {label: text_hash(own.text) for label, own in traced.items()},
            [reference for own in traced.values() for reference in own.references],
            {label: {one.kind for one in own.references} for label, own in traced.items() if own.references},
            tuple(gates),
            {type(stage)}.union(*(own.stages for own in traced.values())),
        )

    def _walk(self, value: object) -> _Traced:
        if isinstance(value, tuple | list):
            return self._joined("", value, value)
        if isinstance(value, Output):
            return _referring(value, value.stage.name, value.artifact.key)
        if hasattr(value, "as_input"):
            return _referring(value, *value.as_input())
        if is_dataclass(value):
            chosen = _keyed_values(value)
            traced = self._joined(" ".join([field.name for field, _ in chosen]), [own for _, own in chosen], value)
            return traced._replace(stages=traced.stages | {type(value)}) if isinstance(value, Stage) else traced
        if isinstance(value, Mapping):
            return self._joined("{}", [one for name in sorted(value) for one in (name, value[name])], value)
        raise TypeError(f"{value!r} cannot enter a key. Give a file as a SourceFile, or mark its field Unkeyed.")

    def _joined(self, head: str, items: Iterable[object], value: object) -> _Traced:
        texts, stages = [], set()
        references: list[Reference] = []
        for item in items:
            if (traced := self._walked.get(id(item))) is None:
                if isinstance(item, _PLAIN):
                    texts.append(ascii(item))
                    continue
                traced = self._walked[id(item)] = self._walk(item)
            texts.append(traced.text)
            references += traced.references
            stages |= traced.stages
        text = f"({head}:{','.join(texts)})"
        return _Traced(text if len(text) < _LONGEST_TEXT else f"#{text_hash(text)}", references, stages, value)


def _referring(link: object, kind: str, key: str) -> _Traced:
    return _Traced(f"<{kind}>", [Reference(kind, key, link)], set(), link)


def field_marks(owner: type) -> dict[str, tuple[object, ...]]:
    return {field.name: getattr(field.type, "__metadata__", ()) for field in fields(owner)}


def declared_upstream(annotation: Any) -> Iterator[type[Stage[object]]]:
    """Yield each stage whose output a value of this type can hold."""
    if isinstance(annotation, MadeBy):
        yield annotation.stage
    elif get_origin(annotation) is Output:
        yield get_args(annotation)[0]
    else:
        is_record = isinstance(annotation, type) and is_dataclass(annotation)
        for part in [field.type for field in fields(annotation)] if is_record else get_args(annotation):
            yield from declared_upstream(part)


def _keyed_values(value: Any) -> list[tuple[_Field, Any]]:
    """Return the fields that enter the key. Defaults are left out, so that a new setting leaves stored keys valid."""
    owner: type = type(value)
    values = [(field, getattr(value, field.name)) for field in _keyed_fields(owner)]
    return [(field, own) for field, own in values if field.default is MISSING or own != field.default]


@cache
def _keyed_fields(owner: type) -> list[_Field]:
    keyed, marked = [], field_marks(owner)
    for field in fields(owner):
        if field.compare and not any(isinstance(mark, Unkeyed) for mark in marked[field.name]):
            labels = (mark.label for mark in marked[field.name] if isinstance(mark, Called))
            keyed.append(_Field(field.name, next(labels, field.name), field.default, Gate() in marked[field.name]))
    return sorted(keyed, key=attrgetter("name"))
