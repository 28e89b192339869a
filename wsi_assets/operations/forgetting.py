"""Erase a patient who has withdrawn.

The store is a cache, so nothing in it is searched for them. It keeps only what is surely another slide's, or what the
study would ask for without them. A new asset therefore needs no word here. The records and the models cannot be made
again, and are rewritten.
"""

import csv
import json
import os
import re
import shutil
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from wsi_assets.digests import full_hash
from wsi_assets.doubts import Doubt
from wsi_assets.drafts import Json, read_cache, replace_bytes, sync, write_cache
from wsi_assets.engine.artifacts import METADATA
from wsi_assets.engine.exporting import WRITTEN, defused
from wsi_assets.engine.file_index import FORGET, FileIndex, Forgotten
from wsi_assets.engine.layout import DATABASE, HISTORY, prepare, store_of
from wsi_assets.engine.records import Record, signed
from wsi_assets.errors import DamagedModelError, StudyError, counted, suggest
from wsi_assets.operations.format_1 import NAMING_SLIDES, RECORD, unneeded_of_format_1
from wsi_assets.operations.opening import WAY_BACK
from wsi_assets.operations.publishing import front_page
from wsi_assets.operations.traces import Place, Traces, unescaped
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.remote.staging import Scratch
from wsi_assets.reports.pages import OUR_NAMES
from wsi_assets.scoring.model_card import CARD
from wsi_assets.scoring.model_folder import MANIFEST, FoldModel, ModelFolder
from wsi_assets.scoring.seen import also_sealed, seal_weights, sealed, seen_by_weights
from wsi_assets.serving.live_study import LiveStudy, note_valid
from wsi_assets.shipped import cache_folder
from wsi_assets.study.schema import StudySettings, is_url

_KEY, _LITTER = re.compile(r"[0-9a-f]{32}"), re.compile(r"\.?[0-9a-f]{32}\.(draft|replaced)")
_RESULTS = (
    DATABASE,
    f"{DATABASE}.wal",
    f"{DATABASE}.tmp",
    ".publishing-*",
    "reports/index.html",
    "reports/**/.*.draft",
)
_LOOK_ALIKES = "look_alikes.json"
_NO_CACHES = {"lengths", "reuse", "drafts", WAY_BACK, _LOOK_ALIKES, "last_valid_training.json"}
_OF_OLD_HEATMAPS = re.compile(r"(heatmap|overlay|thumbnail|tissue|scores|index)\.\w+|(top|bottom|static|pictures)/.+")
"""Releases before format 3 did not list the files that they put in a heatmap's folder."""


class _BeforeErasure(Forgotten):
    def names(self, id_: str) -> bool:
        """Split files may still name a slide whose row has been deleted, and whose it was is not known yet."""
        return True


class Erasure:
    """What there is to erase now. Making one changes nothing."""

    def __init__(self, settings: StudySettings, case_id: str) -> None:
        self.folder, self.store = settings.folder, store_of(settings.folder)
        self._forgotten = forgotten = Forgotten.of(self.store)
        own = (one for one in forgotten.receipts if forgotten.hashed("patient", case_id) in one["hashes"])
        self._earlier: Json = next(own, {})
        self._other_receipts = [one for one in forgotten.receipts if one is not self._earlier]
        self.study = self._planned(settings, _BeforeErasure(self._other_receipts))
        self.study.check()
        for inbox in self.study.inboxes:
            self.study.looked_at(inbox)
        self.traces = traces = Traces(self.study, case_id)
        self.scores = [one for one in Record(self.store, "scores").entries() if self._is_their_score(one)]
        self.reviews = {one["id"] for one in Record(self.store, "reviews").entries() if self._is_their_review(one)}
        if not (self._earlier or traces.places or any(map(traces.is_patient, traces.patients)) or self.models):
            raise StudyError(f"The study has no patient '{case_id}'. {suggest(case_id, traces.patients)}")

    @property
    def is_done(self) -> bool:
        """Whether an earlier `forget` finished, and nothing of theirs has been stored since."""
        return self._earlier.get("is_done", False) and not any(map(self._is_their_file, self._index.entries()))

    @cached_property
    def models(self) -> list[ModelFolder]:
        """The study's own that trained on them."""
        models = []
        for folder in _named_by_key(self.store, "models/*"):
            try:
                models.append(ModelFolder.load(folder))
            except DamagedModelError as error:
                described = b"".join(path.read_bytes() for path in folder.glob(MANIFEST))
                if any(one.encode() in described for one in self.traces.hashes):
                    remedy = "Mend it, as `wsi-assets run` may, or delete that folder."
                    raise StudyError(f"{folder} trained on them, and is damaged: {error.fault}. {remedy}") from None
        return list(filter(self.trained, models))

    @property
    def model_folders(self) -> dict[str, ModelFolder]:
        """The user's that trained on them, by the inbox that each serves."""
        inboxes = (inbox for inbox in self.study.inboxes if inbox.settings.model_folder and inbox.can_score)
        return {inbox.name: inbox.model for inbox in inboxes if inbox.model and self.trained(inbox.model)}

    def trained(self, model: ModelFolder) -> bool:
        is_known = model.identity in self._earlier.get("models", ())
        return is_known or bool(model.training_data.includes(files=self.traces.hashes))

    def derived(self) -> list[Path]:
        """Return the files and folders that go."""
        reports = front_page(self.study.plan).parent
        pages = (path for path in reports.glob("p*/*") if OUR_NAMES.fullmatch(path.relative_to(reports).as_posix()))
        results = (path for pattern in _RESULTS for path in self.folder.glob(pattern))
        history = (path for path in self.folder.glob(f"{HISTORY}/*") if path.is_dir())
        found = (*results, *pages, *self._heatmaps(reports), *history, *self._outside(), *self._stored())
        return [path for path in dict.fromkeys(found) if os.path.lexists(path)]

    def carry_out(self, reason: str) -> None:
        """The caller is alone in the study. What tells that a file is theirs goes last, so a kill can be made good."""
        prepare(self.store)
        self._index.rewrite(lambda one: one | {"case_id": self.traces.case_id} if self._is_their_file(one) else one)
        audit, receipt = Record(self.store, "audit"), self._receipt(reason)
        audit.rewrite(lambda one: receipt if one == self._earlier else self._scrubbed(one))
        audit.extend(lambda entries: [] if receipt in entries else [receipt])
        for model in self.models:
            self._rewrite_model(model)
        for path in self.derived():
            _delete(path)
        self._rewrite_lists()
        self._rewrite_scores()
        Record(self.store, "deployments").rewrite(self._scrubbed)
        Record(self.store, "reviews").rewrite(
            lambda one: None if one.get("undoes", one.get("id")) in self.reviews else self._scrubbed(one)
        )
        for path in _named_by_key(self.store, "weights/*"):
            if path.stat().st_nlink == 1:  # No model has it now.
                path.unlink()
        self._index.rewrite(self._without_them)
        audit.rewrite(lambda one: one | {"is_done": True} if one == receipt else one)

    def _receipt(self, reason: str) -> Json:
        """A second `forget` of one patient adds to the first one's."""
        traces, hashed = self.traces, self._forgotten.hashed
        hashes = {hashed("patient", traces.case_id), *self._earlier.get("hashes", ())}
        hashes |= {hashed("slide", name) for name in traces.distinct_names}
        hashes |= {hashed("file", one) for one in also_sealed(traces.hashes)}
        files, scores = counted(len(traces.places), "file"), counted(len({one["key"] for one in self.scores}), "score")
        detail = f"A patient withdrew, with {files}, {scores} and {counted(len(self.reviews), 'review')}."
        why = traces.scrubbed(reason, is_about_them=True)
        first = signed(why) | {"action": FORGET, "subject": "a patient", "detail": detail}
        trained = (*self.models, *self.model_folders.values())
        models = sorted({*self._earlier.get("models", ()), *(model.identity for model in trained)})
        known = {"key": self._forgotten.key, "hashes": sorted(hashes), "models": models, "is_done": False}
        return first | self._earlier | known

    @property
    def _index(self) -> Record:
        return Record(self.store, "files")

    def _planned(self, settings: StudySettings, forgotten: Forgotten) -> LiveStudy:
        return LiveStudy(Plan(settings, files=FileIndex(self.store, provisional=True, forgotten=forgotten)))

    def _is_their_score(self, entry: Json) -> bool:
        return Place.of_scan(entry["inbox_id"], entry["scan_id"], entry["fingerprint"]) in self.traces.places

    def _is_their_file(self, entry: Json) -> bool:
        return (
            bool(entry["file"]) and (entry["source"], entry["name"], entry["file"]["fingerprint"]) in self.traces.places
        )

    def _is_their_review(self, entry: Json) -> bool:
        for row in filter(None, map(entry.get, ("correction", "about"))):  # It spells the id as the sheet's file does.
            cohort = self.study.settings.cohorts.get(row["cohort"])
            if cohort and self.traces.is_patient(cohort.id_prefix + row["change"]["case_id"]):
                return True
        of_file = any(place.fingerprint == entry.get("fingerprint") for place in self.traces.places)
        return of_file and (entry["fingerprint"] in self.traces.hashes or entry["slide_id"] in self.traces.names)

    def _is_their_pseudonym(self, others: Container[object], line: str) -> bool:
        """Another patient's slide may be named as they are, or as one of theirs is."""
        slide = tuple(next(csv.reader([line]), ()))[1:]
        return slide not in others and any(one in self.traces.names or self.traces.are_in(one) for one in slide[1:])

    def _is_their_damaged_line(self, line: str) -> bool:
        text = unescaped(line)
        return self.traces.scrubbed(text) != text

    def _without_them(self, entry: Json) -> Json | None:
        """Another patient's file may once have been given to them by mistake, or have had the name before theirs."""
        if self._is_their_file(entry) and (entry["source"], entry["name"]) in self.traces.reused:
            return entry | {"file": None, "case_id": None}
        if self._is_their_file(entry) or (not entry["file"] and self.traces.are_in(entry["name"])):
            return None
        return entry | {"case_id": None} if self.traces.is_patient(entry.get("case_id")) else entry

    def _scrubbed(self, entry: Json) -> Json:
        """Take them out of whatever someone typed, and out of an inbox's baseline."""
        typed = ["reason", "comment", *(("subject", "detail") if entry.get("action") in {"redo", "export"} else ())]
        changed: Json = {name: self.traces.scrubbed(entry[name]) for name in typed if entry.get(name)}
        if scans := entry.get("scans"):
            theirs = {(place.fingerprint, place.name) for place in self.traces.places}
            changed["scans"] = dict(scan for scan in scans.items() if scan not in theirs)
        return entry | changed

    def _stored(self) -> Iterator[Path]:
        after = self._planned(self.study.settings, Forgotten([*self._other_receipts, self._receipt("")]))
        scores = [score for score in after.scores if not self._is_their_score(vars(score))]
        kept = {key for score in scores for key in (score.key, score.heatmap_key)}
        for name in after.plan.names:
            with suppress(StudyError):  # Without them it may have too few patients.
                kept |= {task.artifact.key for task in after.plan.tasks_of([name])}
        others = self.traces.hashes_of_others - {place.fingerprint for place in self.traces.places}
        for path in _named_by_key(self.store, "*/??/*/", "outbox/*/*", "drafts/*"):
            slide = read_cache(path / METADATA).get("origin", {}).get("slide") if path.is_dir() else None
            if not (path.stem in kept or slide in others or (path / RECORD).exists()):
                yield path
        yield from unneeded_of_format_1(self.store, others)
        yield from (path for pattern in (*NAMING_SLIDES, f"{WAY_BACK}*") for path in self.store.glob(pattern))
        yield from _caches_in(self.store)

    def _heatmaps(self, reports: Path) -> Iterator[Path]:
        """Yield those that `heatmap` wrote, unless surely of another slide. A file of theirs may have had any name."""
        others = self.traces.names_of_others
        for folder in reports.glob("heatmaps/*/"):
            try:
                is_theirs = json.loads((folder / "heatmap.json").read_bytes()).get("name") not in others
            except (FileNotFoundError, ValueError):  # It may be half removed.
                is_theirs = self.traces.are_in(folder.name)
            if is_theirs:
                yield from _as_written(folder, folder, dict(read_cache(folder / WRITTEN).get("files", ())))

    def _outside(self) -> Iterator[Path]:
        """Yield what this user's caches have of their files."""
        yield from (one for one in cache_folder("hashes").iterdir() if self.traces.hashes & {*read_cache(one).values()})
        if remote := {Path(file.path).name for file in self.traces.files if is_url(file.path)}:
            copies = Scratch.of(self.study.settings.compute).folder.glob("copies/*/files/*")
            yield from (copy.parents[1] for copy in copies if copy.name in remote)
            yield from cache_folder("headers").iterdir()  # Nothing says whose each is.

    def _rewrite_model(self, model: ModelFolder) -> None:
        """It keeps its weights and its identity, so that it scores as before. Saving it changes all at one moment."""
        members = [_with_sealed_encoder(member, model) for member in model.members]
        seen = set(model.seen) - self.traces.hashes
        unexplained = seen - self.traces.hashes_of_others  # These may be of a bag or an id that they once had.
        marks = sorted({*model.marks, Doubt.WITHDRAWN})
        model = replace(model, members=members, seen=sorted([*(seen - unexplained), *sealed(unexplained)]), marks=marks)
        kept = model.save().file_hashes
        for path in model.folder.glob("*encoder_*"):
            if path.name not in kept:
                path.unlink()
        card, mark = model.folder / CARD, f"- `{Doubt.WITHDRAWN}`: {Doubt.WITHDRAWN.message}\n".encode()
        if card.exists() and mark not in card.read_bytes():
            replace_bytes(card, card.read_bytes() + mark)

    def _rewrite_scores(self) -> None:
        """A batch's last scan holds the verdict on its shift, and that marks the other patients' scores too."""
        log, verdicts = self.study.scores, {}
        for inbox_id in list(log.by_inbox()):
            is_tested_by_them = False
            for batch in log.latest_batches(inbox_id):  # A batch's verdict also rests on the next one's.
                staying = [score for score in batch.scores if not self._is_their_score(vars(score))]
                if staying and (is_tested_by_them or staying[-1] is not batch.scores[-1]):
                    verdicts[staying[-1].key] = {"p_value": batch.verdict.p_value, "shifted": batch.verdict.shifted}
                is_tested_by_them = not staying

        def rewritten(entry: Json) -> Json | None:
            if entry["key"] in verdicts and entry.get("watched"):
                return entry | {"watched": entry["watched"] | verdicts[entry["key"]]}
            return None if self._is_their_score(entry) else entry

        Record(self.store, "scores").rewrite(rewritten)

    def _rewrite_lists(self) -> None:
        """These hold what the user, the inboxes or the splits rely on."""
        note_valid(self.study.settings)  # An earlier `where` may have named them.
        if pairs := read_cache(self.store / _LOOK_ALIKES).get("pairs"):
            write_cache(self.store / _LOOK_ALIKES, {"pairs": [one for one in pairs if not self.traces.names & {*one}]})
        for path in self.folder.glob("paper_pseudonyms.csv"):
            rows = ((cohort.name, row) for cohort in self.study.plan.cohorts for row in cohort.sheet.rows)
            others = {(name, defused(row.slide_id)) for name, row in rows if not self.traces.is_patient(row.case_id)}
            _drop_lines(path, partial(self._is_their_pseudonym, others))
        for path in self.store.glob("records/**/*.damaged"):
            _drop_lines(path, self._is_their_damaged_line)


def _with_sealed_encoder(member: FoldModel, model: ModelFolder) -> FoldModel:
    """The encoders that formats 1 and 2 trained list their patients by plain hashes."""
    name = member.encoder_weights
    if not name or all(":" in one for one in seen_by_weights(model.folder / name)):
        return member
    copy = shutil.copyfile(model.folder / name, model.folder / f"sealed_{name}")
    seal_weights(copy)
    sync(copy)
    provenance = {"weights_hash": model.file_hashes[name]} | member.provenance
    return replace(member, encoder_weights=copy.name, provenance=provenance)


def _as_written(path: Path, heatmap: Path, listed: dict[str, str]) -> list[Path]:
    """Return the largest parts of a heatmap's folder that hold nothing which the user has added or edited."""
    if path.is_dir():
        within = list(path.iterdir())
        ours = [part for one in within for part in _as_written(one, heatmap, listed)]
        return [path] if ours == within else ours
    name = path.relative_to(heatmap).as_posix()
    is_ours = listed.get(name) == full_hash([path]) if listed else _OF_OLD_HEATMAPS.fullmatch(name)
    return [path] if is_ours or name == WRITTEN else []


def _named_by_key(store: Path, *patterns: str) -> list[Path]:
    """Pass over whatever a user has put there."""
    return [path for pattern in patterns for path in store.glob(pattern) if _KEY.fullmatch(path.stem.lstrip("."))]


def _caches_in(folder: Path) -> Iterator[Path]:
    """Yield every draft, and every file that `write_cache` wrote. Artefacts are not entered, but models are."""
    for path in folder.iterdir():
        if _LITTER.fullmatch(path.name):
            yield path
        elif path.is_dir():
            is_entered = folder.name == "models" or not (path.name in _NO_CACHES or _KEY.fullmatch(path.name))
            yield from _caches_in(path) if is_entered and not path.is_symlink() else ()
        elif path.suffix in {"", ".json"} and path.name not in _NO_CACHES:
            with path.open("rb") as file:
                yield from [path] if file.read(8) == b'{"crc":"' else ()


def _drop_lines(path: Path, is_theirs: Callable[[str], bool]) -> None:
    lines = path.read_bytes().splitlines(keepends=True)
    replace_bytes(path, b"".join(line for line in lines if not is_theirs(line.decode(errors="replace"))))


def _delete(path: Path) -> None:
    """Unlike a draft's, its failure must be seen."""
    if path.is_dir():
        shutil.rmtree(path.resolve())
    path.unlink(missing_ok=True)
