"""Records belong to an id, which follows an experiment or an inbox from one name to the next."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Literal

from wsi_assets.errors import StudyError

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
