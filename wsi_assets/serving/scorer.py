"""The one way from a file to its score, for the command line, the sensors and the notebook."""

from collections.abc import Callable
from dataclasses import replace

from wsi_assets.errors import WsiAssetsError, describe
from wsi_assets.execution.workers import Workers
from wsi_assets.plan.freshness import Freshness
from wsi_assets.plan.task_graph import with_needs
from wsi_assets.stages.inputs import AnyOutput
from wsi_assets.stages.scan.scan_score import Prediction, ScanScoreStage
from wsi_assets.stages.scan.scope import ScanScope

Progress = Callable[[float], None]
"""Takes how much of one file is done, from 0 to 1."""


class Scorer:
    """Runs a scan's tasks on workers, which keep their encoder and models loaded from one file to the next."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers

    def predict(self, scan: ScanScope, on_progress: Progress = lambda _: None, *, redo: bool = False) -> Prediction:
        self.make(output := scan.output(ScanScoreStage.of), on_progress, redo=redo)
        return Prediction(**output.metadata().summary)

    def make(self, output: AnyOutput, on_progress: Progress = lambda _: None, *, redo: bool = False) -> None:
        """Make whatever of the output and its inputs is lacking, or raise the first failure."""
        task, is_done = output.task, Freshness().is_done
        if is_done(task) and not redo:
            return
        lacking = with_needs((need.task for need in task.needs), unless=is_done)
        if error := self._workers.run_in_turn([*lacking, replace(task, redo=redo)], on_progress):
            raise error if isinstance(error, WsiAssetsError) else WsiAssetsError(describe(error))
