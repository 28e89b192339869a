"""Find which of a study's files and scans are one patient's, whether or not their rows and files are still there."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import polars as pl

from wsi_assets.cohorts.spellings import barcode_in, patient_of, plain
from wsi_assets.engine.file_index import Entry, KnownFile
from wsi_assets.engine.queries import ask
from wsi_assets.errors import WsiAssetsError
from wsi_assets.operations.opening import WAY_BACK
from wsi_assets.scoring.seen import patient_hashes
from wsi_assets.serving.inbox import index_source
from wsi_assets.serving.live_study import LiveStudy
from wsi_assets.serving.score_log import unchained

_SMALL_NUMBER = re.compile(r"[1-9]?\d{1,2}")
_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+')


class Place(NamedTuple):
    """One content under one name. An inbox may get another patient's scan under a name that it has had."""

    source: str
    name: str
    fingerprint: str

    @property
    def is_scan(self) -> bool:
        return self.source.startswith(index_source(""))

    @classmethod
    def of_scan(cls, inbox_id: str, scan_id: str, fingerprint: str) -> "Place":
        return cls(index_source(unchained(inbox_id)), scan_id, fingerprint)


class Traces:
    """The study's index must hold every file that is there now."""

    def __init__(self, study: LiveStudy, case_id: str) -> None:
        self.case_id, self._study = case_id, study
        self._plain_id = plain(patient_of(case_id))
        self._prefixes = {"", *(cohort.id_prefix for cohort in study.settings.cohorts.values())}
        self._rows = {(source, name): patient for source, name, patient in study.patients_of_files()}
        self._listed = _stored_lists(study.store)
        self._hashes: dict[Place, set[str]] = defaultdict(set)
        self._files: dict[Place, set[KnownFile]] = defaultdict(set)
        study.plan.files.note_patients((*place, patient) for place, patient in self._rows.items())
        self._owners = {Place(*place): patient for place, patient in study.plan.files.owners().items()}
        for source, name, file, _ in study.plan.files.history:
            if file:
                place = Place(source, name, file.fingerprint)
                self._hashes[place] |= {file.fingerprint, file.sample_hash, file.full_hash or "", file.stat} - {""}
                self._files[place].add(file)
        for score in study.scores:
            self._hashes[Place.of_scan(score.inbox_id, score.scan_id, score.fingerprint)].add(score.fingerprint)
        self.patients = {*self._rows.values(), *self._owners.values(), *(patient for patient, *_ in self._listed)}
        self.places = self._places()
        self._others = self._hashes.keys() - self.places
        self.files = {file for place in self.places for file in self._files[place]}
        of_others = self._others & self._owners.keys()
        self.files_of_others = {file for place in of_others for file in self._files[place]}
        self.reused = {place[:2] for place in of_others} & {place[:2] for place in self.places}
        """Each source and name that another patient's file has had too."""

    def is_patient(self, case_id: str | None) -> bool:
        return case_id is not None and plain(patient_of(case_id)) == self._plain_id

    @cached_property
    def names(self) -> set[str]:
        """Of their slides and scans, also those that never had a file."""
        in_sheets = (name for (_, name), patient in self._rows.items() if self.is_patient(patient))
        return self._with_prefixes([*in_sheets, *(place.name for place in self.places)])

    @cached_property
    def distinct_names(self) -> set[str]:
        """Those that no other patient's slide has, in any cohort or inbox."""
        return self.names - self._words_of_others

    @cached_property
    def names_of_others(self) -> set[str]:
        """Of all other slides and scans, unless one of theirs has that name too."""
        return self._with_prefixes(place.name for place in self._others) - self.names

    @cached_property
    def hashes(self) -> set[str]:
        """Every plain hash of their id and their files, unless it is another patient's too."""
        of_bags = (own for patient, _, own in self._listed if self.is_patient(patient))
        of_id = patient_hashes([self.case_id, *filter(self.is_patient, self.patients)])
        return of_id.union(*of_bags, self._hashes_of(self.places)) - self.hashes_of_others

    @cached_property
    def hashes_of_others(self) -> set[str]:
        index = self._study.plan.files
        since_corrected = (one.case_id for one in index.history if one.case_id and one.file in self.files_of_others)
        of_ids = patient_hashes(one for one in (*self.patients, *since_corrected) if not self.is_patient(one))
        of_bags = (own for patient, name, own in self._listed if not (self.is_patient(patient) or name in self.names))
        return of_ids.union(*of_bags, self._hashes_of(self._others))

    def twins(self) -> set[str]:
        """Return the names of other patients' files that are copies of theirs."""
        own = self._hashes_of(self.places)
        return {place.name for place in self._others if own & self._hashes[place]}

    def look_alikes(self) -> set[str]:
        """Return the ids of other patients' slides that look like one of theirs."""
        rows = ((cohort.name, row) for cohort in self._study.plan.cohorts for row in cohort.sheet.rows)
        others = {(cohort, row.slide_id) for cohort, row in rows if not self.is_patient(row.case_id)}
        pairs = (ends for pair in self._study.plan.look_alikes.pairs for ends in (pair, pair[::-1]))
        return {other[1] for own, other in pairs if own[1] in self.names and own not in others and other in others}

    def namesakes(self) -> set[str]:
        """Return the names that hold their id, of files whose patient is not known."""
        return {place.name for place in self._others - self._owners.keys() if self.are_in(place.name)}

    def scrubbed(self, text: str, *, is_about_them: bool = False) -> str:
        """Take their id, their slides' names and their hashes out of a text. In most, a small number is just that."""

        def replacement(word: re.Match[str]) -> str:
            is_number = _SMALL_NUMBER.fullmatch(word[0]) and not is_about_them
            return word[0] if word["other"] or is_number else "[forgotten]"

        return self._words.sub(replacement, text)

    def are_in(self, text: str) -> bool:
        return any(not word["other"] for word in self._words.finditer(text))

    @cached_property
    def _words_of_others(self) -> set[str]:
        names = {name for (_, name), patient in self._rows.items() if not self.is_patient(patient)}
        names |= {place.name for place in self._others & self._owners.keys()}
        return self._with_prefixes(names) | {patient for patient in self.patients if not self.is_patient(patient)}

    @cached_property
    def _words(self) -> re.Pattern[str]:
        """Matches whole words. Another patient's id or slide that holds one of them is tried first, as `other`."""
        own = _any_of({self.case_id, patient_of(self.case_id), *self.distinct_names, *self.hashes})
        holding = _any_of(filter(re.compile(own, re.IGNORECASE).search, self._words_of_others - {self.case_id}))
        return re.compile(rf"(?<![^\W_])(?:(?P<other>{holding})|{own})(?![^\W_])", re.IGNORECASE)

    def _places(self) -> set[Place]:
        """Formats 1 and 2 noted no patient in the index, so for their files the sheets and the results speak."""
        slides = {name for patient, name, _ in self._listed if self.is_patient(patient)}
        scans = {scan for scan, patient in _published_scans(self._study.settings.folder) if self.is_patient(patient)}
        in_doubt = _before_their_rows_changed(self._study.plan.files.history)

        def is_theirs(place: Place) -> bool:
            noted, in_sheet = self._owners.get(place), self._rows.get(place[:2])
            if place.is_scan and noted:
                return any(map(self.is_patient, {noted, *in_doubt[place]}))
            if noted or in_sheet:  # A row's earlier files are its patient's too.
                return self.is_patient(noted) or self.is_patient(in_sheet)
            is_listed = place[:2] in scans if place.is_scan else bool(slides & self._with_prefixes([place.name]))
            return is_listed or self.is_patient(barcode_in(place.name) or place.name)

        places = set(filter(is_theirs, self._hashes))
        # The same files under earlier names or ids, and their rescans, unless a sheet gives those to another patient.
        hashes, present = self._hashes_of(places), set(self._rows.values())
        related = {place for place, own in self._hashes.items() if own & hashes}
        for score in self._study.scores:
            if score.first_scan and score.first_scan.fingerprint in hashes:
                related.add(Place.of_scan(score.inbox_id, score.scan_id, score.fingerprint))
        return places | {place for place in related if self._owners.get(place) not in present}

    def _hashes_of(self, places: Iterable[Place]) -> set[str]:
        return {one for place in places for one in self._hashes[place]}

    def _with_prefixes(self, names: Iterable[str]) -> set[str]:
        return {prefix + name for name in names for prefix in self._prefixes}


def unescaped(text: str) -> str:
    """Undo JSON's escapes, which hide an id that has an accent or begins a line. The text need not be whole JSON."""
    return _ESCAPES.sub(lambda escapes: json.loads(f'"{escapes[0]}"'), text)


def _before_their_rows_changed(history: Iterable[Entry]) -> dict[Place, set[str]]:
    """Return whose each replaced file was before its row was given to the patient of the file that replaced it.

    The row was either corrected, or edited early for a name that was to be reused. Nothing tells which.
    """
    by_name: dict[tuple[str, str], dict[str, list[str]]] = defaultdict(dict)
    for source, name, file, patient in history:
        if file and patient:
            by_name[source, name].setdefault(file.fingerprint, []).append(patient)
    earlier: dict[Place, set[str]] = defaultdict(set)
    for (source, name), files in by_name.items():
        of_next: set[str] = set()
        for fingerprint, (*before, last) in reversed(files.items()):
            earlier[Place(source, name, fingerprint)] = own = set(before[-1:] if last in of_next else ())
            of_next = {last, *own}
    return earlier


def _any_of(words: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)"


def _stored_lists(store: Path) -> set[tuple[str, str, frozenset[str]]]:
    """Return the patient, the id and any further hashes of each slide that a manifest lists, however old."""
    found = set()
    for manifest in store.glob("cohort_manifest/??/*/manifest.parquet"):
        with suppress(pl.exceptions.PolarsError):  # A damaged one is removed like any other.
            rows = pl.read_parquet(manifest, glob=False).select("case_id", "slide_id", "^hash_of_.*$").rows()
            found |= {(patient, slide_id, frozenset(filter(None, hashes))) for patient, slide_id, *hashes in rows}
    return found


def _published_scans(study_folder: Path) -> Iterator[tuple[tuple[str, str], str | None]]:
    for folder in (study_folder, study_folder / "store" / WAY_BACK / "study"):
        with suppress(WsiAssetsError):
            rows = ask(folder, "SELECT inbox, scan_id, case_id FROM score_log").rows
            yield from (((index_source(inbox), scan_id), patient) for inbox, scan_id, patient in rows)
