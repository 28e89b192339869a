"""Give artefacts of format 1 their new keys. Each moves whole, so this can be interrupted and begun again."""

import shutil
from contextlib import suppress
from pathlib import Path

import polars as pl
from filelock import FileLock

from wsi_assets.digests import cached_full_hash
from wsi_assets.encoders.weights import resolve
from wsi_assets.errors import WsiAssetsError
from wsi_assets.operations.migration.format_1 import has_format_1_files, whole_record
from wsi_assets.operations.migration.format_1_keys import Format1Keys
from wsi_assets.plan.freshness import Freshness, note_made
from wsi_assets.plan.study import Plan
from wsi_assets.plan.task_graph import with_needs
from wsi_assets.serving.live_study import LiveStudy
from wsi_assets.stages.experiment.nagcn_codebook import NagcnCodebookStage
from wsi_assets.stages.experiment.report import ReportStage
from wsi_assets.stages.slide.cohort_manifest import CohortManifestStage
from wsi_assets.stages.slide.features import FeaturesStage
from wsi_assets.stages.slide.patch_bag import PatchBagStage
from wsi_assets.stages.task import Planner, Task
from wsi_assets.store.artifacts import Artifact, Draft, Metadata
from wsi_assets.store.small_files import Json


def adopt_artifacts(study: LiveStudy) -> None:
    """They were made at every stage's first version, and so get those keys. A later version then reuses what it can."""
    if not has_format_1_files(store := study.store):
        return
    with FileLock(store / "locks" / "adopting.lock"):
        first = LiveStudy(Plan(study.settings, files=study.plan.files, planner=Planner(store, first_versions=True)))
        adoption = _Adoption(first.plan)
        for task in (*first.plan.tasks, *_scans_tasks(first)):
            adoption.adopt(task)
        note_made(store, adoption.adopted)
        for artifact in adoption.to_delete:
            shutil.rmtree(artifact.folder, ignore_errors=True)


class _Adoption:
    def __init__(self, plan: Plan) -> None:
        self.adopted: list[Task] = []
        self.to_delete: list[Artifact] = []
        self._keys, self._store, self._freshness = Format1Keys(plan), plan.store, Freshness()
        self._encoders: dict[object, Json | None] = {}

    def adopt(self, task: Task) -> None:
        if (record := whole_record((old := self._keys.artifact(task)).folder)) is None:
            return
        # What was wrong is adopted too, and then deleted: all below it stays, unless it comes out otherwise.
        is_wrong = self._is_wrong(task, record["summary"])
        self.to_delete += [task.artifact, old] if is_wrong else [old]
        if self._freshness.stored(task.artifact):
            return
        read = {one.artifact: own for one in task.reads if (own := self._freshness.stored(one.artifact))}
        with task.artifact.drafting() as draft:
            draft.link(old.folder, list(record["file_bytes"]))
            _make_paths_relative(task, old, draft)
            draft.lacking = _undrawn(task, record)
            draft.commit(
                record["summary"],
                task.origin(read, None if is_wrong else self._reuse_key(task, read, record["summary"])),
                illustrations=task.stage.illustrations,
                seconds=record["seconds"],
                created_at=record["created_at"],
            )
        self._freshness.forget(task)
        self.adopted.append(task)

    def _is_wrong(self, task: Task, summary: Json) -> bool:
        """Format 1 blamed a slide for any crash, ignored mpp under resample = false, and only sampled weights.

        It also refused bags that can be read now.
        """
        if isinstance(task.stage, CohortManifestStage):
            return bool(task.files and summary["statuses"].get("unreadable"))
        if summary.get("reason") == "It crashes the decoder.":
            return True
        if not isinstance(stage := task.stage, PatchBagStage | FeaturesStage):
            return False
        if summary.get("provenance", summary).get("mpp", stage.tiling.mpp) != stage.tiling.mpp:
            return True
        if isinstance(stage, FeaturesStage) and stage.weights:
            used = self._store / "weights" / f"{self._keys.sample_of(stage.weights)}{stage.weights.path.suffix}"
            return used.exists() and cached_full_hash([used]) != stage.weights.fingerprint
        return False

    def _reuse_key(self, task: Task, read: dict[Artifact, Metadata], summary: Json) -> str | None:
        if isinstance(stage := task.stage, FeaturesStage) and "provenance" in summary:
            if (encoder := (stage.encoder, stage.weights_path)) not in self._encoders:
                self._encoders[encoder] = None
                with suppress(WsiAssetsError, OSError):
                    self._encoders[encoder] = resolve(*encoder)[0].as_json()
            if self._encoders[encoder] != summary["provenance"]["encoder"]:
                return None
        with suppress(WsiAssetsError, OSError, KeyError):  # One of its inputs is no longer stored.
            return task.reuse_keys(read)[0]
        return None


def _scans_tasks(study: LiveStudy) -> list[Task]:
    scores = (score for inbox in study.inboxes for score in inbox.known_score_tasks())
    return with_needs(need.task for score in scores for need in score.needs)


def _make_paths_relative(task: Task, old: Artifact, draft: Draft) -> None:
    for file in list(draft.folder.glob("*.parquet")) if task.stage.path_columns else ():
        rows = pl.read_parquet(file, glob=False)
        if paths := [name for name in task.stage.path_columns if name in rows.columns]:
            file.unlink()  # It is a second name of the old file.
            rows.with_columns(pl.col(paths).str.strip_prefix(old.path_in_study(""))).write_parquet(file)


def _undrawn(task: Task, record: Json) -> set[str]:
    """Format 1 stored a report or codebook with no pictures as whole, if the slides were away."""
    has_pictures = any(Path(name).suffix == ".jpg" for name in record["file_bytes"])
    if has_pictures or not isinstance(task.stage, ReportStage | NagcnCodebookStage):
        return set()
    return {file.fingerprint for file in task.files if file.kind == "slide file"}
