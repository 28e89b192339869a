"""Read a stage's key and dependencies off its fields.

An `Output` gives its key, a file its fingerprint, a model its identity and a setting its value, however deep in tuples,
mappings and dataclasses it lies. A field is left out only by a mark in its annotation.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import MISSING, dataclass, fields, is_dataclass
from functools import cache
from operator import itemgetter
from typing import Any, NamedTuple, get_args

from wsi_assets.digests import text_hash
from wsi_assets.scoring.model_folder import ModelFolder
from wsi_assets.stages.sources import SourceFile
from wsi_assets.stages.stage import Output, Stage

AnyOutput = Output[Stage[object]]
Link = AnyOutput | SourceFile | ModelFolder
"""An input that is more than a setting."""


@dataclass(frozen=True)
class Unkeyed:
    """The field cannot change the result."""

    why: str


@dataclass(frozen=True)
class Gate:
    """The output must be made first, but the stage takes only part of it, which its other inputs decide."""


@dataclass(frozen=True)
class Called:
    """What `status` calls the field when it has changed."""

    label: str


@dataclass(frozen=True)
class MadeBy:
    """The field comes from this stage by way of a record, so only Dagster's graph joins them."""

    stage: type[Stage[object]]


class Inputs(NamedTuple):
    settings: dict[str, str]
    """Hashes by label, with a placeholder for each link."""
    links: tuple[Link, ...]
    gates: tuple[AnyOutput, ...]
    stages: frozenset[type[Stage[object]]]
    """The stage itself, and any that it holds and runs as part of its own work."""

    def hashes(self) -> dict[str, str]:
        """Return a hash for each label and each kind of link."""
        parts = defaultdict(list, {label: [own] for label, own in self.settings.items()})
        for link in self.links:
            parts[_kind(link)].append(link.artifact.key if isinstance(link, Output) else content_of(link))
        return {label: text_hash(" ".join(own)) for label, own in parts.items()}


class _Traced(NamedTuple):
    text: str
    links: tuple[Link, ...] = ()
    stages: frozenset[type[Stage[object]]] = frozenset()


class _Field(NamedTuple):
    name: str
    label: str
    default: object
    is_gate: bool


class Tracer:
    """It remembers what it has walked, since folds and stages share most of their inputs."""

    def __init__(self) -> None:
        self._walked: dict[int, tuple[object, _Traced]] = {}

    def inputs(self, stage: Stage[object]) -> Inputs:
        texts, gates, stages = defaultdict(list), [], {type(stage)}
        links: list[Link] = []
        for field, value in _chosen(stage):
            if field.is_gate:
                gates.append(value)
            else:
                traced = self._trace(value)
                texts[field.label].append(f"{field.name}={traced.text}")
                links += traced.links
                stages |= traced.stages
        settings = {label: text_hash(",".join(own)) for label, own in texts.items()}
        return Inputs(settings, tuple(links), tuple(gates), frozenset(stages))

    def _trace(self, value: object) -> _Traced:
        if value is None or isinstance(value, str | int | float):
            return _Traced(json.dumps(value))
        if (known := self._walked.get(id(value))) is None:
            known = self._walked[id(value)] = value, self._walk(value)  # Holding the value keeps its id its own.
        return known[1]

    def _walk(self, value: object) -> _Traced:
        if isinstance(value, Output | SourceFile | ModelFolder):
            return _Traced(f"<{_kind(value)}>", (value,))
        if isinstance(value, tuple | list):
            return _joined("[]", [self._trace(item) for item in value])
        if isinstance(value, Mapping):
            named = sorted(value.items(), key=itemgetter(0))
        elif is_dataclass(value):
            named = sorted(((field.name, own) for field, own in _chosen(value)), key=itemgetter(0))
        else:
            raise TypeError(f"{value!r} cannot enter a key. Give a file as a SourceFile, or mark its field Unkeyed.")
        traced = _joined(json.dumps([name for name, _ in named]), [self._trace(own) for _, own in named])
        return traced._replace(stages=traced.stages | {type(value)}) if isinstance(value, Stage) else traced


def content_of(link: SourceFile | ModelFolder) -> str:
    return link.fingerprint if isinstance(link, SourceFile) else link.identity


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


def _chosen(value: Any) -> Iterator[tuple[_Field, Any]]:
    # Defaults are left out, so that a release which adds a setting leaves stored keys valid.
    owner: type = type(value)
    for field in _keyed_fields(owner):
        if (own := getattr(value, field.name)) is not field.default and (
            field.default is MISSING or own != field.default
        ):
            yield field, own


@cache
def _keyed_fields(owner: type) -> list[_Field]:
    keyed, marked = [], marks(owner)
    for field in fields(owner):
        if not any(isinstance(mark, Unkeyed) for mark in marked[field.name]):
            labels = (mark.label for mark in marked[field.name] if isinstance(mark, Called))
            keyed.append(_Field(field.name, next(labels, field.name), field.default, Gate() in marked[field.name]))
    return keyed


def _joined(head: str, parts: Sequence[_Traced]) -> _Traced:
    text = text_hash(head + ",".join([part.text for part in parts]))
    links = tuple([link for part in parts for link in part.links])
    return _Traced(f"#{text}", links, frozenset([stage for part in parts for stage in part.stages]))


def _kind(link: Link) -> str:
    return link.stage.name if isinstance(link, Output) else link.kind if isinstance(link, SourceFile) else "model"
