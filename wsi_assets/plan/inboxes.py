"""An inbox: which of its files have arrived, and which of those have no score."""

import time
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from wsi_assets.digests import digest
from wsi_assets.errors import StudyError
from wsi_assets.plan.cohorts import CohortPlan
from wsi_assets.plan.deploying import deployed
from wsi_assets.plan.keys import Place, blaming, slug
from wsi_assets.plan.scans import Scan, as_text, score_tasks
from wsi_assets.plan.slides import SlidePlan, load_segmentation
from wsi_assets.scoring.model_folder import ModelFolder
from wsi_assets.slides.files import BAG_SUFFIXES, scans_in, without_suffix
from wsi_assets.slides.presets import Segmentation
from wsi_assets.slides.resolution import GivenMpp
from wsi_assets.stages.orders import SourceFile
from wsi_assets.stages.task import Task
from wsi_assets.store.arrivals import Arrivals
from wsi_assets.store.artifacts import Artifact
from wsi_assets.store.fingerprints import Fingerprints, stat_signature
from wsi_assets.store.scores import stored_scores
from wsi_assets.study.schema import StudySettings

_FINGERPRINTING_S = 20
"""A sensor's tick must end within a minute. What is left waits for the next look."""
_LONGEST_WAIT_S = 30
_FIRST_RETRY_S, _LAST_RETRY_S = 10, 600


class Arrived(NamedTuple):
    scan_id: str
    file: SourceFile


@dataclass
class Look:
    """An inbox at one moment."""

    new: list[Arrived] = field(default_factory=list)
    outdated: list[Arrived] = field(default_factory=list)
    """Scored by another version, in an inbox that rescores."""
    scored: list[Arrived] = field(default_factory=list)
    copying: list[str] = field(default_factory=list)
    unreachable: dict[str, str] = field(default_factory=dict)

    @property
    def pending(self) -> list[Arrived]:
        return [*self.new, *self.outdated]


class InboxPlan:
    def __init__(self, study: StudySettings, store: Path, name: str, first_scans: CohortPlan | None) -> None:
        self.name = name
        self.settings = study.inboxes[name]
        self.first_scans = first_scans
        self.store = store
        self.lock = store / "locks" / f"inbox.{name}.lock"
        """Held by whoever is scoring it."""
        self._study = study
        self._model: ModelFolder | None = None

    @property
    def model(self) -> ModelFolder | None:
        """None until there is a model, and from then on the same one, so that a run keeps to one version."""
        if self._model is None:
            with blaming(f"inboxes.{self.name}"):
                folder, experiment = self.settings.model_folder, str(self.settings.experiment)
                model = ModelFolder.load(folder) if folder else deployed(self.store, experiment)
                if self.settings.early_stop:
                    self._require_safe_to_sample(model)
                self._model = model
        return self._model

    @cached_property
    def segmentation(self) -> Segmentation:
        with blaming(f"inboxes.{self.name}"):
            return load_segmentation(self.settings.preset, self.settings.mask, self._study.folder)

    def check(self) -> None:
        """Read the preset, the first scans' sheet and the model, each of which may be wrong."""
        _ = self.settings_hash(""), self.model

    def fingerprints(self) -> Fingerprints:
        return Fingerprints(self.store / "fingerprints" / "inboxes" / f"{self.name}.json")

    def look(self, *, patient: bool = True) -> Look:
        """Sort the files. With `patient` off, take each as complete and remember nothing, as `status` does."""
        look, fingerprints = Look(), self.fingerprints()
        arrivals = Arrivals(self.store / "arrivals" / f"{self.name}.json", settle_seconds=self.settings.settle_seconds)
        models_of = defaultdict(set)
        for score in stored_scores(self.store, self.name).values():
            models_of[score["scan_id"], score["fingerprint"], score["settings"]].add(score["model_key"])
        deadline = time.monotonic() + _FINGERPRINTING_S
        for scan_id, path in self._files(fingerprints).items():
            try:
                stat, last = stat_signature(path), fingerprints.known.get(scan_id)
                changed = patient and (last is None or last.stat != stat)
                if changed and not (arrivals.has_arrived(scan_id, path, stat) and time.monotonic() < deadline):
                    look.copying.append(scan_id)
                    continue
                scan = Arrived(scan_id, SourceFile(path, fingerprints.see(scan_id, path).fingerprint))
            except OSError as error:
                look.unreachable[scan_id] = str(error)
                continue
            models = models_of[scan_id, scan.file.fingerprint, self.settings_hash(scan_id)]
            outdated = self.settings.rescore and self.model and self.model.key not in models
            (look.new if not models else look.outdated if outdated else look.scored).append(scan)
        if patient:
            arrivals.save()
            fingerprints.save()
        return look

    def look_when_settled(self) -> Look:
        """Give files that have just stopped changing the time to count as arrived. Those that go on are left."""
        deadline = time.monotonic() + min(self.settings.settle_seconds, _LONGEST_WAIT_S) + 1
        while (look := self.look()).copying and time.monotonic() < deadline:
            time.sleep(0.5)
        return look

    def tasks(self, scan: Arrived, *, paired: bool = True) -> list[Task]:
        """Return what scoring takes, the score last. Its key is the same without `paired`, which is quicker."""
        assert self.model is not None
        place = Place(store=self.store, cohort=self.name, subject=scan.scan_id, partition=self.partition_of(scan))
        given_mpp = GivenMpp(fallback=self.settings.source_mpp)
        slide = SlidePlan(place=place, file=scan.file, given_mpp=given_mpp, segmentation=self.segmentation)
        first_id = self.first_slide_id(scan.scan_id) if paired else None
        first = self.first_scans.found.get(first_id) if self.first_scans and first_id else None
        return score_tasks(
            place,
            Scan(scan.file, None if scan.file.path.suffix.lower() in BAG_SUFFIXES else slide),
            self.model,
            settings=self.settings_hash(scan.scan_id),
            early_stop=self.settings.early_stop,
            first_scan=Scan(first.file, first.slide) if first and first.reachable else None,
        )

    def score_of(self, scan: Arrived) -> Artifact:
        return self.tasks(scan, paired=False)[-1].artifact

    def is_due(self, scan: Arrived) -> bool:
        """After a passing fault, wait twice as long each time."""
        if (failure := self.score_of(scan).failure()) is None:
            return True
        return bool(time.time() - failure.at >= min(_FIRST_RETRY_S * 2 ** (failure.attempts - 1), _LAST_RETRY_S))

    def partition_of(self, scan: Arrived) -> str:
        return f"{self.name}.{slug(scan.scan_id)}"

    def first_slide_id(self, scan_id: str) -> str | None:
        """Return the slide of the `rescan_of` cohort that has this scan's name."""
        if self.first_scans is None:
            return None
        slide_id = self.first_scans.settings.id_prefix + scan_id.rpartition("/")[2]
        return slide_id if slide_id in self.first_scans.sheet.by_slide else None

    def settings_hash(self, scan_id: str) -> str:
        return digest(
            self.segmentation, self.settings.source_mpp, self.first_slide_id(scan_id), self.settings.early_stop
        )

    def _require_safe_to_sample(self, model: ModelFolder | None) -> None:
        experiment = self._study.experiments.get(self.settings.experiment or "")
        if any(one and one.task == "detection" for one in (model, experiment)):
            raise StudyError("early_stop can miss a small focus, so it is refused for a detection task. Remove it.")
        if model and len({member.encoder_weights for member in model.members}) > 1:
            raise StudyError("early_stop needs one encoder, and this model has one per fold. Remove it.")

    def _files(self, fingerprints: Fingerprints) -> dict[str, Path]:
        """Of two files that differ only in extension, the one that came later keeps its extension in its id."""
        root, named = self.settings.folder, defaultdict(list)
        for path in scans_in(root, photos=self.segmentation.whole_field):
            within = as_text(path.relative_to(root).as_posix())
            named[within if path.is_dir() else without_suffix(within)].append((within, path))
        files = {}
        for scan_id, rivals in named.items():
            owner = Path(last.path).name if (last := fingerprints.known.get(scan_id)) else None
            for within, path in sorted(rivals, key=lambda rival: rival[1].name != owner):
                files[within if scan_id in files or within in fingerprints.known else scan_id] = path
        return files
