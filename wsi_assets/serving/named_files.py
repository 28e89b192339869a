"""Files that a user names outside any cohort or inbox."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from wsi_assets.devices import AUTO
from wsi_assets.errors import Status, StudyError, WsiAssetsError, describe, some_of
from wsi_assets.execution.workers import Workers
from wsi_assets.objectives.catalog import quantity_of
from wsi_assets.plan.names import as_text
from wsi_assets.plan.presets import load_preset
from wsi_assets.plan.scans import kind_of, rules_in, scan_scope
from wsi_assets.scoring.mask_rules import rules_for
from wsi_assets.scoring.model_folder import ModelFolder
from wsi_assets.serving.bag_folders import NamedBag, files_at
from wsi_assets.serving.scan_sheet import Cells, covariates_among, read_scan_sheet, row_of
from wsi_assets.serving.scorer import Scorer
from wsi_assets.slides.files import without_suffix
from wsi_assets.slides.resolution import GivenMpp
from wsi_assets.stages.scan.scan_score import Prediction
from wsi_assets.stages.scan.scope import ScanScope
from wsi_assets.stages.sources import SourceFile
from wsi_assets.stages.task import Planner
from wsi_assets.store.tables import Row
from wsi_assets.study.schema import InboxSettings, StudySettings

_COLUMNS_OF_QUANTITY = {
    None: ("predicted", "confidence", "prediction_set"),
    "value": ("predicted_value", "interval_low", "interval_high"),
    "risk": ("risk", "risk_percentile", "risk_group"),
}
_FURTHER_COLUMNS = (
    *("path", "experiment", "model_version", "reason", "warning", "doubtful", "disagreement", "novelty"),
    *("little_tissue", "seen_in_training", "source_mpp", "tissue_mm2"),
)
_UNFINISHED = Prediction(status=Status.MISSING, reason="It is still being written: a .lock file lies beside it.")


@dataclass(frozen=True)
class NamedFiles:
    store: Path
    model: ModelFolder
    preset: str | None = None
    source_mpp: float | None = None
    covariates: Path | None = None
    study: StudySettings | None = None
    """A file that lies in one of its inboxes is read as that inbox reads it, and so gets the same score."""
    stale: str | None = None
    """Why the model may not be the one that the study asks for now. It makes every score doubtful."""

    @property
    def brief_columns(self) -> list[str]:
        predicted = _COLUMNS_OF_QUANTITY[quantity_of(self.model.task)]
        return ["scan_id", "status", *predicted, "out_of_distribution", "patches"]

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
        name = as_text(without_suffix(file.path.name))
        planner = Planner(self.store, device=self.study.compute.local_device if self.study else AUTO)
        return scan_scope(planner, file, self.model, segmentation, given_mpp, name=name, study=self.study)

    def score(
        self, paths: Sequence[Path], on_progress: Callable[[float, int], None] = lambda _done, _of: None
    ) -> tuple[list[Row], list[str]]:
        """Return the rows, and a message for each file that failed. Progress is counted in files."""
        files, sheet = [file for path in paths for file in files_at(path)], self._covariate_rows()
        rows: list[Row] = []
        failures: list[str] = []
        with closing(Workers()) as workers:
            for file in files:
                if not file.is_finished:
                    rows.append(self._row(file, _UNFINISHED, seen=None))
                    continue
                try:
                    covariates = covariates_among(row_of(sheet, as_text(file.scan_id)), self.model.covariates)
                    scan = replace(self.scope(file.path), covariates=covariates)
                except OSError as error:
                    failures.append(f"Failed: {file.path}. {describe(error)}")
                    continue
                try:
                    prediction = Scorer(workers).predict(
                        scan, lambda share: on_progress(len(rows) + len(failures) + share, len(files))
                    )
                except WsiAssetsError as error:
                    failures.append(f"Failed: {file.path}. {error}")
                else:
                    rows.append(self._row(file, prediction, seen=scan.is_seen_by_model))
        return rows, failures

    def _inbox_holding(self, path: Path) -> InboxSettings | None:
        """Return the inbox in whose folder the file lies.

        Of two that share a folder, take the one that this model serves.
        """
        above, inboxes = path.absolute().parent.resolve(), self.study.inboxes.values() if self.study else ()
        holding = (
            one for one in inboxes if isinstance(one.folder, Path) and above.is_relative_to(one.folder.resolve())
        )
        return max(holding, key=lambda inbox: inbox.experiment == self.model.experiment, default=None)

    def _covariate_rows(self) -> Mapping[str, Cells]:
        if self.model.covariates and not self.covariates:
            needed = some_of(self.model.covariates, 24)
            raise StudyError(
                f"The model needs {needed}. Name a sheet with scan_id and those columns: --covariates FILE"
            )
        if self.covariates and not self.model.covariates:
            raise StudyError("The model takes no covariates. Leave --covariates out.")
        return read_scan_sheet(self.covariates, "slide_id", required=self.model.covariates) if self.covariates else {}

    def _row(self, file: NamedBag, prediction: Prediction, *, seen: bool | None) -> Row:
        prediction = prediction.doubted(filter(None, [self.stale]))
        known = {
            **asdict(prediction),
            "warning": " ".join(filter(None, (prediction.warning, *prediction.notes))) or None,
            **{f"p_{name}": probability for name, probability in (prediction.probabilities or {}).items()},
            "scan_id": as_text(file.scan_id),
            "path": as_text(file.path),
            "experiment": self.model.experiment,
            "model_version": self.model.version,
            "seen_in_training": seen,
        }
        return {name: known.get(name) for name in self.columns}
