"""An inbox: its model, its files, and how its scores stand to them now."""

import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import NamedTuple

from wsi_assets.cohorts.delimited import column_key
from wsi_assets.cohorts.sheet import SheetRow
from wsi_assets.digests import digest
from wsi_assets.doubts import Doubt
from wsi_assets.engine.file_index import KnownFile
from wsi_assets.engine.sources import SourceFile
from wsi_assets.engine.task import Task
from wsi_assets.errors import DamagedModelError, StudyError, blaming
from wsi_assets.objectives import quantity_of
from wsi_assets.pipeline.plan.cohort_files import load_preset, slug, source_file
from wsi_assets.pipeline.plan.reviews import why_unfit
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.pipeline.scan.scan_score import ScanScoreStage
from wsi_assets.pipeline.scan.scope import ScanScope, kind_of, rules_in, scan_scope
from wsi_assets.pipeline.slide.scope import Located
from wsi_assets.scoring.model_folder import ModelFolder
from wsi_assets.serving.model_versions import ModelVersions, kept_if_sound
from wsi_assets.serving.score_log import CHAIN_MARK, Score, ScoreLog, unchained
from wsi_assets.serving.scorer import Cells, covariates_among, read_scan_sheet, row_of
from wsi_assets.slides.presets import Segmentation, adjusted
from wsi_assets.slides.resolution import GivenMpp
from wsi_assets.study.schema import ExperimentSettings

_FIRST_RETRY_S, _LAST_RETRY_S = 10, 600


def require_safe_to_sample(model: ModelFolder | None, experiment: ExperimentSettings | None) -> None:
    """Both are checked, since the experiment's next model may differ from the one that is deployed."""
    both = [one for one in (model, experiment) if one]
    if any(one.task == "detection" for one in both):
        raise StudyError("early_stop can miss a small focus, so it is refused for a detection task. Remove it.")
    if any(quantity_of(one.task) for one in both):
        raise StudyError("early_stop waits for a class to settle, and this model predicts a number. Remove it.")
    if any(one.covariates for one in both):
        raise StudyError("early_stop judges by the image alone, and this model has covariates. Remove it.")
    if model and model.plugin:
        raise StudyError("early_stop gives a model parts of a bag, which a plug-in may not expect. Remove it.")
    if model and model.pools_slides:
        raise StudyError("early_stop judges parts of a bag, and this model's slide encoder takes it whole. Remove it.")
    if model and len({member.encoder_weights for member in model.members}) > 1:
        raise StudyError("early_stop needs one encoder, and this model has one per fold. Remove it.")


class Arrived(NamedTuple):
    """A file that has come into an inbox and is completely copied."""

    inbox: "Inbox"
    """Its inbox, or the chain that it has been sent on to."""
    scan_id: str
    file: SourceFile
    score: Score | None = None
    """Its present score, if that is of this file and of the inbox's settings as they are now."""

    @property
    def partition(self) -> str:
        return self.inbox.partition_of(self.scan_id)

    @property
    def task(self) -> Task:
        assert self.inbox.model is not None
        return self.inbox.scope(self, self.inbox.model).output(ScanScoreStage.of).task

    def is_due(self) -> bool:
        """Tell whether to try scoring it now. After each failure the wait doubles."""
        if (failure := self.task.artifact.failure()) is None:
            return True
        return bool(time.time() - failure.at >= min(_FIRST_RETRY_S * 2 ** (failure.attempts - 1), _LAST_RETRY_S))


class Inbox:
    def __init__(self, plan: Plan, name: str, id_: str, versions: ModelVersions | None, log: ScoreLog) -> None:
        self.plan, self.name, self.id, self.versions, self.log = plan, name, id_, versions, log
        self.settings = plan.study.inboxes[unchained(name)]
        self.table = f"inboxes.{unchained(name)}"
        """Its table in `study.toml`, for messages."""
        self.experiment = plan.study.experiments[versions.name] if versions else None
        self.source = index_source(unchained(id_))
        self.then: dict[str, Chain] = {}
        """The chain to which scans of each class are sent on."""
        self.first_scans = plan.cohort(self.settings.rescan_of) if self.settings.rescan_of else None
        self.lock = plan.store / "locks" / f"inbox.{unchained(id_)}.lock"
        """Held by the process that is scoring this inbox."""
        self.redo: set[str] = set()
        """The ids of the scans that `--redo` asks to score again."""
        self._names_a_preset = "preset" in self.settings.model_fields_set
        self._model: ModelFolder | None = None
        self._kept = cache(partial(kept_if_sound, plan.store))
        self._covariate_rows = cache(self._read_covariates)
        self._hash_with_first_scan = cache(self._hash_settings)

    @property
    def with_chains(self) -> list["Inbox"]:
        return [self, *dict.fromkeys(self.then.values())]

    @property
    def model(self) -> ModelFolder | None:
        """The model that scores, or None until there is one. It is loaded once, so that a run keeps to one version."""
        if self._model is None:
            with blaming(self.table):
                if self.settings.model_folder:
                    model = self._numbered(ModelFolder.load(self.settings.model_folder))
                    forgotten = self.plan.files.forgotten  # `forget` changes no folder of the user's.
                    if forgotten.trained(model.identity) or forgotten.are_among(model.seen):
                        model = replace(model, marks=sorted({*model.marks, Doubt.WITHDRAWN}))
                elif self.versions and (live := self.versions.history.live):
                    model = self.versions.load(live.number)
                else:
                    return None
                if self.settings.early_stop:
                    require_safe_to_sample(model, self.experiment)
                self._model = model
        return self._model

    @cached_property
    def challenger(self) -> ModelFolder | None:
        """A training that waits to be deployed, and meanwhile scores in the shadow."""
        return self.versions.challenger() if self.versions and self.settings.shadow else None

    @property
    def can_score(self) -> bool:
        with suppress(DamagedModelError):  # That has a warning of its own.
            return self.model is not None
        return False

    @property
    def model_identity(self) -> str | None:
        """The identity of its model. That of a deployed version is known even while its folder is damaged."""
        if self.versions and not self._model:
            live = self.versions.history.live
            return live.model if live else None
        return self.model.identity if self.model else None

    @cached_property
    def segmentation(self) -> Segmentation:
        """What its own keys say, which decides what counts as one scan. `scope` gives a scan its model's rules."""
        with blaming(self.table):
            return adjusted(load_preset(self.settings.preset, self.plan.study.folder), self.settings.mask)

    @property
    def known_files(self) -> dict[str, KnownFile]:
        """Every file that has arrived, by scan id, whether or not it is still there."""
        return self.plan.files.sources[self.source]

    def arrived(self, scan_id: str, file: KnownFile) -> Arrived:
        kind = kind_of(Path(file.path), self.segmentation)
        return Arrived(self, scan_id, source_file(kind, file, self.plan.files, self.plan.study.compute))

    def scope(self, scan: Arrived, model: ModelFolder) -> ScanScope:
        settings, study = self.settings, self.plan.study
        rules = self.segmentation if self._names_a_preset else rules_in(settings, study, scan.file.path, model)
        given_mpp = GivenMpp(fallback=settings.source_mpp, settles=settings.trust_source_mpp)
        scope = scan_scope(self.plan.planner, scan.file, model, rules, given_mpp, name=scan.scan_id, study=study)
        return replace(
            scope,
            cohort=self.name,
            partition=scan.partition,
            sampled_for=model if settings.early_stop else None,
            covariates=self.covariates_of(scan.scan_id, model),
        )

    def covariates_of(self, scan_id: str, model: ModelFolder) -> dict[str, str]:
        """Return a scan's covariates, from the inbox's sheet or else from the row of its first scan."""
        if not model.covariates:
            return {}
        own, first = row_of(self._covariate_rows(*model.covariates), scan_id), self.first_row(scan_id)
        return covariates_among({**first.values, **own} if first else own, model.covariates)

    def sheet_rows(self, required: Collection[str], *, also: Collection[str] = ()) -> Mapping[str, Cells]:
        if (path := self.settings.labels) is None or not path.exists():
            return {}
        with blaming(self.table):
            return read_scan_sheet(
                path, column_key(self.settings.columns.slide_id or "slide_id"), required=required, also=also
            )

    def known_score_tasks(self, *, with_shadows: bool = False) -> list[Task]:
        """Return the tasks that score each known file, as far as there is a sound model to score with."""
        return [
            inbox.scope(inbox.arrived(*scan), model).output(ScanScoreStage.of).task
            for inbox in self.with_chains
            if inbox.can_score
            for model in filter(None, (inbox.model, inbox.challenger if with_shadows else None))
            for scan in self.known_files.items()
        ]

    def present_score(self, scan_id: str) -> Score | None:
        """Return the score that counts for this scan, even if its file has gone."""
        return max(self.log.of_scan(self.id, scan_id), key=self.precedence, default=None)

    def chain_after(self, score: Score | None) -> "Chain | None":
        return self.then.get(score.prediction.predicted or "") if score else None

    def is_outdated(self, score: Score) -> bool:
        now = self.model_identity, self.settings_hash(score.scan_id)
        return (score.model, score.settings) != now or not score.is_of_this_release

    def later_doubts(self, score: Score) -> dict[str, str]:
        """Return the doubts that have arisen since a score was given, by kind."""
        why = why_unfit(self.plan.reviews.by_fingerprint.get(score.fingerprint, ()))
        doubts: dict[str, str] = {Doubt.UNFIT: why} if why else {}
        doubts |= self.log.shift_doubts(score)
        if self.is_outdated(score):
            cause = "another model or other settings" if score.is_of_this_release else "an earlier release"
            remedy = "To score it again from its file, set rescore = true or use: wsi-assets run --redo scan_score"
            doubts[Doubt.OUTDATED] = f"Its score is outdated: it is by {cause}. {remedy} {unchained(self.name)}"
        return doubts

    def as_it_stands(self, score: Score, patient: str | None = None) -> Score:
        """Return a recorded score with all that is known of it now. An earlier release also doubted less."""
        prediction, seen = score.prediction.if_finite().with_doubts(self.later_doubts(score)), score.seen_in_training
        if not seen and (patient or seen is None) and (model := self.model_of(score)):
            seen = model.training_data.includes(patient, [score.fingerprint])
        return replace(score, prediction=prediction, seen_in_training=seen)

    def precedence(self, score: Score) -> tuple[object, ...]:
        """Rank a scan's scores by whether their file, settings, model and code are today's, and then by date."""
        file = self.known_files.get(score.scan_id)
        return (
            file is not None and file.fingerprint == score.fingerprint,
            score.settings == self.settings_hash(score.scan_id),
            score.model == self.model_identity,
            score.is_of_this_release,
            score.scored_at,
        )

    def model_of(self, score: Score) -> ModelFolder | None:
        """Return the model that gave a score, if it can still be had."""
        if score.experiment_id is None:
            return self.model if self.settings.model_folder and score.model == self.model_identity else None
        return self._kept(score.model)

    def partition_of(self, scan_id: str) -> str:
        return f"{self.name}.{slug(scan_id)}"

    def first_row(self, scan_id: str) -> SheetRow | None:
        """Return the row of the `rescan_of` cohort that has this scan's name."""
        cohort = self.first_scans
        return cohort.sheet.by_slide.get(cohort.settings.id_prefix + scan_id.rpartition("/")[2]) if cohort else None

    def first_scan(self, scan_id: str) -> Located | None:
        row = self.first_row(scan_id)
        return self.first_scans.found.get(row.slide_id) if self.first_scans and row else None

    def settings_hash(self, scan_id: str) -> str:
        row = self.first_row(scan_id)
        return self._hash_with_first_scan(row.slide_id if row else None)

    def lacks_heatmap(self, scan: Arrived, score: Score) -> bool:
        heatmap = score.heatmap(self.plan.store)
        if scan.file.kind == "bag file" or (heatmap and heatmap.metadata()):
            return False
        model = self.model_of(score)
        return model is None or (model.sees_image and not model.pools_slides)

    def lacks_first_scan(self, score: Score) -> bool:
        first, compared = self.first_scan(score.scan_id), score.first_scan and score.first_scan.fingerprint
        return first is not None and first.file.fingerprint != compared

    def _hash_settings(self, first_scan: str | None) -> str:
        settings = self.settings
        later = {
            "preset": self._names_a_preset and self.segmentation == adjusted(Segmentation(), settings.mask),
            "trust_source_mpp": settings.trust_source_mpp,
        }  # These count only where they are set, so that earlier scores stay current.
        chosen = self.segmentation, settings.source_mpp, first_scan, settings.early_stop
        return digest(*chosen, *filter(later.get, later))

    def _read_covariates(self, *columns: str) -> Mapping[str, Cells]:
        with suppress(StudyError):  # Its scans wait. `run` and the sensor report the sheet's fault.
            return self.sheet_rows(columns)
        return {}

    def _numbered(self, model: ModelFolder) -> ModelFolder:
        """Give a `model_folder`'s model a version that no other has had in this inbox, whatever the folder says."""
        numbers = self.log.versions(self.id)
        if model.identity in numbers:
            return replace(model, version=numbers[model.identity])
        return replace(model, version=max(numbers.values()) + 1) if model.version in numbers.values() else model


def index_source(inbox_id: str) -> str:
    """Return the name under which the `FileIndex` holds an inbox's files."""
    return f"inbox:{inbox_id}"


class Chain(Inbox):
    """A second experiment, which takes an inbox's scans of some classes. Its scores and partitions are its own."""

    def __init__(self, first: Inbox, versions: ModelVersions) -> None:
        name, id_ = f"{first.name}{CHAIN_MARK}{versions.name}", f"{first.id}{CHAIN_MARK}{versions.id}"
        super().__init__(first.plan, name, id_, versions, first.log)
        self.first = first
        self.settings = first.settings.model_copy(
            update={"experiment": versions.name, "model_folder": None, "then": {}, "early_stop": False}
        )

    def present_score(self, scan_id: str) -> Score | None:
        """A scan has a score here only while the first model sends it here, and only for the same file."""
        first = self.first.present_score(scan_id)
        if first is None or self.first.chain_after(first) is not self:
            return None
        of_file = (score for score in self.log.of_scan(self.id, scan_id) if score.fingerprint == first.fingerprint)
        return max(of_file, key=self.precedence, default=None)

    def as_it_stands(self, score: Score, patient: str | None = None) -> Score:
        """If the class that sent a scan here is in doubt, this model may not be the one for it at all."""
        own, first = super().as_it_stands(score, patient), self.first.present_score(score.scan_id)
        if first and self.sent_as(score) and self.first.as_it_stands(first).prediction.doubtful:
            return replace(own, prediction=own.prediction.doubted(["The score that sent it here is doubtful."]))
        return own

    def sent_as(self, score: Score) -> str | None:
        """Return the class that the first model gives the scan, if this is its present score here."""
        first = self.first.present_score(score.scan_id)
        return first.prediction.predicted if first and score == self.present_score(score.scan_id) else None

    def first_scan(self, scan_id: str) -> None:
        """A chain has no first scans: only the inbox's own model compares a rescan with its first scan."""
