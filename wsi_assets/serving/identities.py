"""The ids of a study's experiments and inboxes, and the record of the names that they have had."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import count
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
class Named:
    """An experiment or an inbox, as `study.toml` has it."""

    name: str
    definition: str
    """A hash that a rename leaves as it is."""
    purpose: str = ""
    """A hash that most edits leave as it is too."""
    formerly: str | None = None
    has_inbox: bool = False


@dataclass(frozen=True, kw_only=True)
class Known(Named):
    """An experiment or an inbox that a run has seen, with the id that it was given."""

    kind: Kind
    id: str
    present: bool = True


def follow_renames(
    kind: Kind, now: Sequence[Named], known: Mapping[str, Known], matters: Callable[[Known], bool]
) -> dict[str, str]:
    """Return each name's id. Refuse to guess where one that `matters` could be given to the wrong name, or to none."""
    ids: dict[str, str] = {}
    free, definitions = dict(known), {one.name: one.definition for one in now}
    by_name = {old.name: old for old in sorted(known.values(), key=lambda old: old.present)}

    def unsettled() -> list[Named]:
        return [one for one in now if one.name not in ids]

    def is_new(one: Named) -> bool:
        return one.name not in by_name or by_name[one.name].definition != one.definition

    def take(one: Named, old: Known | None) -> None:
        if old and old.id in free:
            ids[one.name] = free.pop(old.id).id

    def begin(one: Named) -> None:
        spellings = (f"{one.name}~{number}" if number else one.name for number in count())
        ids[one.name] = next(id_ for id_ in spellings if id_ not in known)

    def refuse_if_any(one: Named, rivals: Sequence[Known]) -> None:
        if rival := next(filter(matters, rivals), None):
            same = by_name.get(one.name)
            own = one.name if same and same.present and same.id in free else ""
            raise StudyError(
                f"[{_TABLES[kind]}.{one.name}] Is this the {kind} that was named '{rival.name}'? If so, add "
                f'formerly = "{rival.name}" to it, and it keeps those {_RECORDS[kind]}. If not, add formerly = "{own}".'
            )

    def left_behind(definition: str) -> list[Known]:
        alike = [old for old in free.values() if old.definition == definition != definitions.get(old.name)]
        return [old for old in alike if old.present] or alike

    for one in (one for one in now if one.formerly is not None):
        if (same := by_name.get(one.name)) and same.formerly == one.formerly:  # That has been followed already.
            take(one, same)
        elif one.formerly:
            take(one, by_name.get(one.formerly))
        else:
            begin(one)
    for one in unsettled():
        if (same := by_name.get(one.name)) and same.present and same.id in free:
            if same.definition != one.definition:
                refuse_if_any(one, [old for old in left_behind(one.definition) if old.present])
                # Its settings may have gone to a new name, and taken its inbox along.
                for heir in (other for other in unsettled() if other.definition == same.definition and is_new(other)):
                    refuse_if_any(heir, [same] if kind == "inbox" or heir.has_inbox else [])
            take(one, same)
    for one in (remaining := unsettled()):
        alike = left_behind(one.definition)
        if len(alike) == 1 == sum(other.definition == one.definition for other in remaining):
            take(one, alike[0] if alike[0].present or one.name not in by_name else None)
        else:
            refuse_if_any(one, [old for old in alike if old.present])
    for one in unsettled():
        gone = [old for old in free.values() if old.present]
        refuse_if_any(one, [old for old in gone if old.purpose == one.purpose or (old.has_inbox and one.has_inbox)])
        take(one, by_name.get(one.name))  # It was removed, and is back.
        if one.name not in ids:
            begin(one)
    return ids


class Identities:
    def __init__(
        self, plan: Plan, *, has_scores: Callable[[str], bool], is_deployed_by_hand: Callable[[str], bool]
    ) -> None:
        self._store = plan.store
        self._record = Record(plan.store, "names")
        self._now = named_in(plan)
        self._served: set[str] = set()
        self._known = _latest(self._record.entries())
        self.experiments = self._follow("experiment", lambda old: old.has_inbox or is_deployed_by_hand(old.id))
        self.inboxes = self._follow("inbox", lambda old: has_scores(old.id))

    def name_of(self, kind: Kind, id_: str) -> str:
        """Return an id's present name.

        One that has left the study keeps its last name, marked if another has that now.
        """
        if CHAIN_MARK in id_:
            inbox, experiment = id_.split(CHAIN_MARK)
            return f"{self.name_of('inbox', inbox)}{CHAIN_MARK}{self.name_of('experiment', experiment)}"
        return self._names[kind].get(id_, id_)

    def take_newly_served(self) -> list[str]:
        """Return the experiments that have an inbox now, and had none when last recorded. Each is returned once."""
        now, known = self._now["experiment"], self._known["experiment"]
        served = {one.name: known.get(self.experiments[one.name]) for one in now if one.has_inbox}
        new = [name for name, old in served.items() if old and not old.has_inbox and name not in self._served]
        self._served.update(new)
        return new

    def save(self) -> None:
        """Record the new names.

        What another process has recorded meanwhile stays, so a long run never undoes a rename.
        """
        changed = [new for new in self._as_known() if new != self._known[new.kind].get(new.id)]
        renamed: list[tuple[Known, Known]] = []

        def unrecorded(entries: Sequence[Json]) -> Iterator[Json]:
            recorded = _latest(entries)
            for new in changed:
                if (old := recorded[new.kind].get(new.id)) == self._known[new.kind].get(new.id):
                    renamed.extend([(old, new)] if old and old.name != new.name else [])
                    yield asdict(new)

        if changed:
            self._record.extend(unrecorded)
        for old, new in renamed:
            audit(self._store, "rename", new.name, f"The {new.kind} was named {old.name}.")

    def _follow(self, kind: Kind, matters: Callable[[Known], bool]) -> dict[str, str]:
        return follow_renames(kind, self._now[kind], self._known[kind], matters)

    def _as_known(self) -> Iterator[Known]:
        for kind, named in self._now.items():
            ids = self.experiments if kind == "experiment" else self.inboxes
            yield from (Known(**asdict(one), kind=kind, id=ids[one.name]) for one in named)
            kept = set(ids.values())
            yield from (replace(old, present=False) for old in self._known[kind].values() if old.id not in kept)

    @cached_property
    def _names(self) -> dict[Kind, dict[str, str]]:
        names: dict[Kind, dict[str, str]] = {"experiment": {}, "inbox": {}}
        taken = set()
        for one in self._as_known():
            names[one.kind][one.id] = f"{one.name} (removed: {one.id})" if (one.kind, one.name) in taken else one.name
            taken.add((one.kind, one.name))
        return names


def named_in(plan: Plan) -> dict[Kind, list[Named]]:
    return {"experiment": list(_experiments(plan.study)), "inbox": list(_inboxes(plan))}


def _latest(entries: Sequence[Json]) -> dict[Kind, dict[str, Known]]:
    known: dict[Kind, dict[str, Known]] = {"experiment": {}, "inbox": {}}
    for entry in entries:
        known[entry["kind"]][entry["id"]] = Known(**entry)
    return known


def _experiments(study: StudySettings) -> Iterator[Named]:
    """Yield each with hashes of its settings. They hold its cohort's sheet and not its name, which may change too."""
    sweep_of = {member: sweep for sweep, members in study.sweeps.items() for member in members}
    served = {name for inbox in study.inboxes.values() for name in (inbox.experiment, *inbox.then.values())}
    for name, settings in study.experiments.items():
        labels = cohort.labels if (cohort := study.cohorts.get(settings.cohort)) else None
        purpose = digest(labels and str(labels).removeprefix(str(study.folder)), settings.target)
        chosen = settings.model_dump(mode="json", exclude_defaults=True, exclude={"cohort", "external", "formerly"})
        formerly = settings.formerly and settings.formerly + name.removeprefix(sweep_of.get(name, name))
        yield Named(
            name=name, definition=digest(purpose, chosen), purpose=purpose, formerly=formerly, has_inbox=name in served
        )


def _inboxes(plan: Plan) -> Iterator[Named]:
    for name, settings in plan.study.inboxes.items():
        yield Named(name=name, definition=digest(plan.files.relative(settings.folder)), formerly=settings.formerly)
