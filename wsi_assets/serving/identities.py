"""The ids of a study's experiments and inboxes, and the record of the names that they have had."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import cached_property

from wsi_assets.digests import digest
from wsi_assets.plan.study import Plan
from wsi_assets.serving.renames import Kind, Known, Named, follow_renames
from wsi_assets.serving.score_log import CHAIN_MARK
from wsi_assets.store.records import Record, audit
from wsi_assets.store.small_files import Json
from wsi_assets.study.schema import StudySettings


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
