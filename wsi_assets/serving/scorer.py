"""The one way from a file to its score, for the command line, the inboxes and the notebook."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from wsi_assets.cohorts.clinical import stated
from wsi_assets.cohorts.delimited import AbsentColumnError, read_table
from wsi_assets.engine.database import Row
from wsi_assets.engine.file_index import Forgotten
from wsi_assets.engine.freshness import Freshness
from wsi_assets.engine.layout import store_of
from wsi_assets.engine.runner import Runner
from wsi_assets.engine.sources import SourceFile
from wsi_assets.engine.stage import AnyOutput
from wsi_assets.engine.task import Planner
from wsi_assets.engine.workers import Workers
from wsi_assets.errors import Status, StudyError, WsiAssetsError, describe, some_of
from wsi_assets.machine import AUTO
from wsi_assets.objectives import quantity_of
from wsi_assets.pipeline.plan.cohort_files import WITHDRAWN_FILE, as_text, load_preset
from wsi_assets.pipeline.registry import with_needs
from wsi_assets.pipeline.scan.scan_score import Prediction, ScanScoreStage, was_seen
from wsi_assets.pipeline.scan.scope import ScanScope, kind_of, rules_in, scan_scope
from wsi_assets.plugins.finding import code_of, stated_plugin
from wsi_assets.plugins.plugin import Plugin
from wsi_assets.scoring import RELEASE
from wsi_assets.scoring.model_folder import ModelFolder, rules_for
from wsi_assets.serving.score_log import Score
from wsi_assets.slides.files import (
    ANY_BAG_SUFFIXES,
    NamedBag,
    files_at,
    without_suffix,
)
from wsi_assets.slides.resolution import GivenMpp
from wsi_assets.study.schema import InboxSettings, StudySettings

Progress = Callable[[float], None]
"""Takes how much of one file is done, from 0 to 1."""
Cells = Mapping[str, str]
_COLUMNS_OF_QUANTITY = {
    None: ("predicted", "confidence", "prediction_set"),
    "value": ("predicted_value", "interval_low", "interval_high"),
    "risk": ("risk", "risk_percentile", "risk_group"),
}
_FURTHER_COLUMNS = (
    *("path", "experiment", "model_version", "reason", "warning", "doubtful", "disagreement", "novelty"),
    *("little_tissue", "seen_in_training", "source_mpp", "tissue_mm2", "scanner", "release"),
)
_UNFINISHED = Prediction(status=Status.MISSING, reason="It is still being written: a .lock file lies beside it.")


def predict(
    workers: Workers, scan: ScanScope, on_progress: Progress = lambda _: None, *, redo: bool = False
) -> Prediction:
    """The workers keep their encoder and models loaded from one file to the next."""
    output = scan.output(ScanScoreStage.of)
    make_output(workers, output, on_progress, redo=redo)
    return Prediction(**output.metadata().summary)


def make_output(
    workers: Workers, output: AnyOutput, on_progress: Progress = lambda _: None, *, redo: bool = False
) -> None:
    """Make whatever of the output and its inputs is lacking, or raise the first failure."""
    task, freshness = output.task, Freshness()
    if freshness.is_done(task) and not redo:
        return
    tasks = [*with_needs((need.task for need in task.needs), unless=freshness.is_done), task]
    longest = {one.asset for one in tasks if one.stage.shows_progress}

    def show(asset: str, done: float, total: int) -> None:
        on_progress(done / total if asset in longest else 0)

    for _, error in Runner(workers, freshness, show, redo=[task] if redo else []).make(tasks):
        if error:
            raise error if isinstance(error, WsiAssetsError) else WsiAssetsError(describe(error))
    on_progress(1)


def needed_plugins(model: ModelFolder, *, encodes: bool = True) -> list[Plugin]:
    """Return the plug-ins of the model, and of its encoder unless it is given only bags."""
    members = (member for member in model.members if encodes and member.encoder_weights)
    stated = [model.plugin, *(plugin for member in members for plugin in member.plugins.values())]
    return list(dict.fromkeys(map(stated_plugin, filter(None, stated))))


def read_scan_sheet(
    path: Path, id_column: str, *, required: Collection[str], also: Collection[str] = ()
) -> Mapping[str, Cells]:
    """Return those columns of each row, by scan id. `scan_id` may stand for `id_column`."""
    try:
        table = read_table(path, required=[id_column, *required])
    except AbsentColumnError:
        table = read_table(path, required=required or ["scan_id"])
    if (ids := next((name for name in (id_column, "scan_id") if name in table.columns), None)) is None:
        raise StudyError(f"{path} has no column '{id_column}' or 'scan_id'. Add one.")
    rows: dict[str, Cells] = {}
    for line, cells in table.rows:
        own = {name: cells[name] for name in (*required, *also) if cells.get(name)}
        if rows.setdefault(without_suffix(cells[ids]), own) != own:
            raise StudyError(f"{path}, line {line}: '{cells[ids]}' has an earlier row. Keep one.")
    return rows


def names_of(scan_id: str) -> tuple[str, str]:
    """Return the ids by which a row may name the scan: with its subfolder, and without."""
    return scan_id, scan_id.rpartition("/")[2]


def row_of(rows: Mapping[str, Cells], scan_id: str) -> Cells:
    return next((rows[name] for name in names_of(scan_id) if name in rows), {})


def covariates_among(cells: Cells, columns: Sequence[str]) -> dict[str, str]:
    return {column: text for column in columns if (text := stated(cells.get(column)))}


@dataclass(frozen=True)
class NamedFiles:
    store: Path
    model: ModelFolder
    preset: str | None = None
    source_mpp: float | None = None
    study: StudySettings | None = None
    """A file that lies in one of its inboxes is read as that inbox reads it, and so gets the same score."""
    stale: str | None = None
    """Why the model may not be the one that the study asks for now. It makes every score doubtful."""
    to_repeat: Sequence[Score] = ()
    """The scores by a version that was named. A file that has one is read as it was then, wherever it lies now."""

    @property
    def brief_columns(self) -> list[str]:
        predicted = _COLUMNS_OF_QUANTITY[quantity_of(self.model.task)]
        survival = (f"survival_at_{horizon}" for horizon in self.model.horizons)
        return ["scan_id", "status", *predicted, *survival, "out_of_distribution", "patches"]

    @property
    def columns(self) -> list[str]:
        """The columns of a result. They are the same whatever a file's status, with a probability for each class."""
        return [*self.brief_columns, *_FURTHER_COLUMNS, *(f"p_{name}" for name in self.model.classes)]

    def scope(self, path: Path) -> ScanScope:
        if not os.path.lexists(path):
            raise StudyError(f"{path} does not exist.")
        inbox = self._inbox_holding(path)
        if self.preset:
            segmentation = load_preset(self.preset, Path())
        elif self.study and inbox:
            segmentation = rules_in(inbox, self.study, path, self.model)
        else:
            segmentation = rules_for(path, self.model)
        given_mpp = GivenMpp(fallback=inbox.source_mpp, settles=inbox.trust_source_mpp) if inbox else GivenMpp()
        if self.source_mpp:
            given_mpp = GivenMpp(fallback=self.source_mpp, settles=True)
        file = SourceFile.read(kind_of(path, segmentation), path.absolute())
        # For a read-only study, `store` is only scratch.
        if self.study and Forgotten.of(store_of(self.study.folder)).has("file", file.fingerprint):
            raise StudyError(f"{path}: {WITHDRAWN_FILE}")
        name = as_text(without_suffix(file.path.name))
        planner = Planner(self.store, device=self.study.compute.local_device if self.study else AUTO)
        return scan_scope(planner, file, self.model, segmentation, given_mpp, name=name, study=self.study)

    def score(
        self,
        paths: Sequence[Path],
        covariates: Path | None,
        on_progress: Callable[[float, int], None] = lambda _done, _of: None,
    ) -> tuple[list[Row], list[str]]:
        """Return the rows, and a message for each file that failed. Progress is counted in files."""
        files, sheet = [file for path in paths for file in files_at(path)], self._covariate_rows(covariates)
        encodes = any(file.path.suffix.lower() not in ANY_BAG_SUFFIXES for file in files)
        for plugin in needed_plugins(self.model, encodes=encodes):
            code_of(plugin)  # It raises, before any work, if that is not at hand.
        rows: list[Row] = []
        failures: list[str] = []
        with closing(Workers()) as workers:
            for file in files:
                if not file.is_finished:
                    rows.append(self._row(file, _UNFINISHED, seen=None))
                    continue
                try:
                    scan, earlier = self._as_scored(self.scope(file.path))
                except OSError as error:
                    failures.append(f"Failed: {file.path}. {describe(error)}")
                    continue
                if own := covariates_among(row_of(sheet, as_text(file.scan_id)), self.model.covariates):
                    scan = replace(scan, covariates=own)
                try:
                    prediction = predict(
                        workers, scan, lambda share: on_progress(len(rows) + len(failures) + share, len(files))
                    )
                except WsiAssetsError as error:
                    failures.append(f"Failed: {file.path}. {error}")
                else:
                    rows.append(self._row(file, prediction, seen=was_seen(scan), earlier=earlier))
        return rows, failures

    def _as_scored(self, scan: ScanScope) -> tuple[ScanScope, Score | None]:
        """Return the scan as it was read for its earlier score, unless an option says otherwise, and that score."""
        own = (score for score in self.to_repeat if score.fingerprint in scan.file.hashes)
        earlier = max(own, key=lambda one: (one.path == as_text(scan.file.address), one.scored_at), default=None)
        if earlier and earlier.read_as and not (self.preset or self.source_mpp):
            scan = scan.read_again(earlier.read_as)
        return replace(scan, covariates=(earlier and earlier.prediction.covariates) or {}), earlier

    def _inbox_holding(self, path: Path) -> InboxSettings | None:
        """Return the inbox in whose folder the file lies.

        Of two that share a folder, take the one that this model serves.
        """
        above, inboxes = path.absolute().parent.resolve(), self.study.inboxes.values() if self.study else ()
        holding = (
            one for one in inboxes if isinstance(one.folder, Path) and above.is_relative_to(one.folder.resolve())
        )
        return max(holding, key=lambda inbox: inbox.experiment == self.model.experiment, default=None)

    def _covariate_rows(self, sheet: Path | None) -> Mapping[str, Cells]:
        needed = self.model.covariates
        if needed and not (sheet or self.to_repeat):
            remedy = "Name a sheet with scan_id and those columns: --covariates FILE"
            raise StudyError(f"The model needs {some_of(needed, 24)}. {remedy}")
        if sheet and not needed:
            raise StudyError("The model takes no covariates. Leave --covariates out.")
        return read_scan_sheet(sheet.expanduser(), "slide_id", required=needed) if sheet else {}

    def _row(self, file: NamedBag, prediction: Prediction, *, seen: bool | None, earlier: Score | None = None) -> Row:
        prediction = prediction.doubted(filter(None, [self.stale]))
        notes = [prediction.warning, *prediction.notes]
        if earlier and not prediction.repeats(earlier.prediction):
            by = f"wsi-assets {earlier.release}" if earlier.release else "an earlier release"
            notes.append(
                f"This is not its score of {earlier.scored_at[:10]}, when {by} gave it {earlier.prediction.said}."
            )
        known = {
            **asdict(prediction),
            "warning": " ".join(filter(None, notes)) or None,
            **{f"p_{name}": probability for name, probability in (prediction.probabilities or {}).items()},
            **{f"survival_at_{horizon}": free for horizon, free in (prediction.survival or {}).items()},
            "scan_id": as_text(file.scan_id),
            "path": as_text(file.path),
            "experiment": self.model.experiment,
            "model_version": self.model.version,
            "seen_in_training": seen,
            "release": RELEASE,
        }
        return {name: known.get(name) for name in self.columns}
