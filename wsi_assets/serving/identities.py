"""The ids of a study's experiments and inboxes, and the record of the names that they have had."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from itertools import count, product
from operator import attrgetter
from typing import Literal

from wsi_assets.digests import digest
from wsi_assets.drafts import Json
from wsi_assets.engine.records import Record, audit
from wsi_assets.errors import StudyError
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.serving.score_log import CHAIN_MARK
from wsi_assets.study.schema import StudySettings

Kind = Literal["experiment", "inbox"]
_TABLES = {"experiment": "experiments", "inbox": "inboxes"}
_RECORDS = {"experiment": "deployed versions", "inbox": "scores"}


@dataclass(frozen=True, kw_only=True)
class Identity:
    """An experiment or an inbox, as the record of names holds it."""

    kind: Kind
    name: str
    definition: str
    """A hash that a rename leaves as it is: of an experiment's settings, or an inbox's folder."""
    formerly: str | None = None
    has_inbox: bool = False
    id: str = ""
    present: bool = True


def follow_renames(
    now: Sequence[Identity], known: Mapping[str, Identity], has_records: Callable[[Identity], bool]
) -> dict[str, str]:
    """Return each name's id: the one that `formerly` names, or else that of the same name, or the same definition.

    Refuse to guess where one that `has_records` could go to the wrong name, or to none.
    """
    ids: dict[str, str] = {}
    free = dict(known)
    by_name = {old.name: old for old in sorted(known.values(), key=attrgetter("present"))}

    def take(one: Identity, old: Identity | None) -> None:
        if old and old.id in free and one.name not in ids:
            ids[one.name] = free.pop(old.id).id

    for one in now:
        if one.formerly is not None:
            same = by_name.get(one.name)
            is_followed = same and same.formerly == one.formerly  # The key may stay, and its name be used again.
            take(one, same if is_followed else by_name.get(one.formerly))
    for one in now:
        same = by_name.get(one.name)
        if same and same.present and same.definition == one.definition and one.formerly != "":
            take(one, same)
    changed = [one for one in now if one.name not in ids and one.formerly != ""]
    at_stake = [old for old in free.values() if old.present and has_records(old)]
    for present, trait in product((True, False), (attrgetter("name"), attrgetter("definition"))):
        for one in changed:
            alike = (old for old in reversed(free.values()) if old.present == present and trait(old) == trait(one))
            take(one, next(alike, None))
    for one, old in product(changed, at_stake):
        own = next((own for own in known.values() if own.present and own.id == ids.get(one.name)), None)
        # An experiment with no inbox and the earlier settings of one that keeps its name is a copy, for comparison.
        is_copy = one.kind == "experiment" and not (own or one.has_inbox) and ids.get(old.name) == old.id
        has_its_definition = own is not old and one.definition == old.definition and not is_copy
        if has_its_definition or (own is None and old.id in free):
            raise StudyError(
                f"[{_TABLES[one.kind]}.{one.name}] Is this the {one.kind} that was named '{old.name}'? If so, add "
                f'formerly = "{old.name}" to it, and it keeps those {_RECORDS[one.kind]}. '
                f'If not, add formerly = "{own.name if own else ""}".'
            )
    for one in now:
        spellings = (f"{one.name}~{number}" if number else one.name for number in count())
        ids.setdefault(one.name, next(id_ for id_ in spellings if id_ not in known))
    return ids


class Identities:
    def __init__(self, plan: Plan, has_records: Callable[[Identity], bool]) -> None:
        self._store = plan.store
        self._record = Record(plan.store, "names")
        self._known = _latest(self._record.entries())
        self._now: dict[tuple[Kind, str], Identity] = {}
        """By kind and id: those of the study, and those that have left it."""
        self.experiments = self._follow("experiment", experiments_of(plan.study), has_records)
        self.inboxes = self._follow("inbox", inboxes_of(plan), has_records)
        self.newly_served = [
            self._now[key].name for key, old in self._known.items() if self._now[key].has_inbox and not old.has_inbox
        ]
        """The experiments that have an inbox now, and had none when last recorded."""

    def name_of(self, kind: Kind, id_: str) -> str:
        """Return an id's present name.

        One that has left the study keeps its last name, marked if another has that now.
        """
        if CHAIN_MARK in id_:
            inbox, experiment = id_.split(CHAIN_MARK)
            return f"{self.name_of('inbox', inbox)}{CHAIN_MARK}{self.name_of('experiment', experiment)}"
        if (one := self._now.get((kind, id_))) is None:
            return id_
        taken = self.experiments if kind == "experiment" else self.inboxes
        return f"{one.name} (removed: {id_})" if one.name in taken and not one.present else one.name

    def save(self) -> None:
        """Record the new names. What another process has recorded meanwhile stays, so no long run undoes a rename."""
        changed = {key: new for key, new in self._now.items() if new != self._known.get(key)}

        def unrecorded(entries: Sequence[Json]) -> Iterator[Json]:
            recorded = _latest(entries)
            return (asdict(new) for key, new in changed.items() if recorded.get(key) == self._known.get(key))

        for entry in self._record.extend(unrecorded) if changed else ():
            old = self._known.get((entry["kind"], entry["id"]))
            if old and old.name != entry["name"]:
                audit(self._store, "rename", entry["name"], f"The {old.kind} was named {old.name}.")

    def _follow(self, kind: Kind, named: Iterable[Identity], has_records: Callable[[Identity], bool]) -> dict[str, str]:
        now, known = list(named), {old.id: old for old in self._known.values() if old.kind == kind}
        ids = follow_renames(now, known, has_records)
        self._now |= {(kind, id_): replace(old, present=False) for id_, old in known.items()}
        self._now |= {(kind, ids[one.name]): replace(one, id=ids[one.name]) for one in now}
        return ids


def _latest(entries: Sequence[Json]) -> dict[tuple[Kind, str], Identity]:
    """An entry of an earlier release has a field more."""
    names = [field.name for field in fields(Identity)]
    return {(entry["kind"], entry["id"]): Identity(**{name: entry[name] for name in names}) for entry in entries}


def experiments_of(study: StudySettings) -> Iterator[Identity]:
    """A definition holds its cohort's sheet and not its name, which may change too."""
    served = {name for inbox in study.inboxes.values() for name in (inbox.experiment, *inbox.then.values())}
    for name, settings in study.experiments.items():
        labels = study.cohorts[settings.cohort].labels if settings.cohort in study.cohorts else None
        target = digest(labels and str(labels).removeprefix(str(study.folder)), settings.target)
        chosen = settings.model_dump(mode="json", exclude_defaults=True, exclude={"cohort", "external", "formerly"})
        formerly = settings.formerly and settings.formerly + name.removeprefix(study.sweep_of(name) or name)
        yield Identity(
            kind="experiment", name=name, definition=digest(target, chosen), formerly=formerly, has_inbox=name in served
        )


def inboxes_of(plan: Plan) -> Iterator[Identity]:
    for name, settings in plan.study.inboxes.items():
        definition = digest(plan.files.relative(settings.folder))
        yield Identity(kind="inbox", name=name, definition=definition, formerly=settings.formerly)
