"""The study as a Dagster resource, which names all that is ours in an instance, and the loader of its results."""

import re
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar

import dagster as dg
import polars as pl
from filelock import FileLock
from pydantic import Field

from wsi_assets.engine.layout import is_held, store_of
from wsi_assets.engine.task import Task
from wsi_assets.errors import WsiAssetsError, describe
from wsi_assets.notebook import Bag, Study, bag_in, open_study
from wsi_assets.operations.opening import open_live_study
from wsi_assets.operations.status import present_scores
from wsi_assets.pipeline.scan.scan_score import ScanScoreStage
from wsi_assets.pipeline.slide.features import FeaturesStage, SlideFeaturesStage
from wsi_assets.serving.live_study import LiveStudy

INBOX_TAG = "wsi-assets/inbox"
"""A run of the scoring job takes the inbox of this tag, or else all inboxes."""
UNDER_WAY = [dg.DagsterRunStatus[name] for name in ("NOT_STARTED", "STARTING", "STARTED", "CANCELING")]
KILLED = "Its process was killed. What it had finished is kept."
_DIMENSIONS = {("hidisc_runs", "slides"): ("run", "slide"), ("experiments", "folds"): ("experiment", "fold")}


class StudyResource(dg.ConfigurableResource["StudyResource"]):
    """A wsi-assets study."""

    folder: str = Field(description="The folder that holds its study.toml.")
    prefix: str = Field(default="", description="It begins the name of each of its assets, jobs and sensors.")
    is_own_ui: ClassVar[bool] = False
    """Whether `wsi-assets ui` serves it. Anywhere else it is a guest, whose sensors do no work themselves."""

    def results(self) -> Study:
        """Return the study as `wsi_assets.open_study` does."""
        return open_study(self.folder)

    def asset_key(self, asset: str) -> dg.AssetKey:
        return dg.AssetKey([*filter(None, [self.prefix]), *asset.split("/")])

    def partitions_def(self, *dimensions: str) -> dg.PartitionsDefinition:
        """Those of "slides", "cohorts", "experiments" or "scans", or of "experiments" by "folds"."""
        each = [dg.DynamicPartitionsDefinition(name=self.unique_name(one)) for one in dimensions]
        if len(dimensions) == 1:
            return each[0]
        return dg.MultiPartitionsDefinition(dict(zip(_DIMENSIONS[dimensions[0], dimensions[1]], each, strict=True)))

    def prefixed(self, name: str) -> str:
        return f"{self.prefix}_{name}" if self.prefix else name

    def unique_name(self, name: str) -> str:
        """Name something that nobody types, so that no other team's has that name."""
        return f"wsi_assets_{self.prefixed(name)}"

    @property
    def key(self) -> str:
        """Its name among the resources."""
        return f"{self.prefix or 'wsi_assets'}_study"

    @property
    def path(self) -> Path:
        return Path(self.folder)

    @contextmanager
    def plain_errors(self) -> Iterator[None]:
        try:
            yield
        except WsiAssetsError as error:
            raise self.failure_of(error) from None

    def failure_of(self, error: WsiAssetsError) -> Exception:
        return dg.Failure(describe(error))

    @contextmanager
    def running(self, context: dg.OpExecutionContext | dg.AssetExecutionContext) -> Iterator["StudyResource"]:
        """Yield the run's study. A lock, which the system frees after a kill, shows that the run is under way."""
        study: StudyResource = getattr(context.resources, self.key)
        marker = store_of(study.path) / "running" / f"{context.run.run_id}.run"
        with FileLock(marker.with_suffix(".lock")), study.plain_errors():
            marker.touch()
            try:
                yield study
            finally:
                _forget(marker)

    def is_running(self) -> bool:
        return any(is_held(marker.with_suffix(".lock")) for marker in self._markers())

    def instance_of(self, context: dg.SensorEvaluationContext) -> dg.DagsterInstance:
        return context.instance

    def fail_killed_runs(self, instance: dg.DagsterInstance) -> None:
        """Dagster's default launcher would count them as running for ever. A host watches its own runs."""
        for marker in self._markers() if self.is_own_ui else ():
            if not is_held(marker.with_suffix(".lock")) and marker.exists():
                run = instance.get_run_by_id(marker.stem)
                if run and not run.is_finished:
                    instance.report_run_failed(run, KILLED)
                _forget(marker)

    def _markers(self) -> list[Path]:
        return list((store_of(self.path) / "running").glob("*.run"))


def unused_name(name: str, taken: Container[str]) -> str:
    """Dagster takes no hyphens, so `a-b` and `a_b` would share a name."""
    name = re.sub(r"\W", "_", name)
    while name in taken:
        name += "_"
    return name


def _forget(marker: Path) -> None:
    marker.unlink(missing_ok=True)
    marker.with_suffix(".lock").unlink(missing_ok=True)


class ResultsLoader(dg.IOManager):
    """Gives another team's asset the features or the rows of one of ours. The store has them already."""

    def __init__(self, resource: StudyResource) -> None:
        self._resource = resource

    def handle_output(self, context: dg.OutputContext, obj: object) -> None:
        return

    def load_input(self, context: dg.InputContext) -> object:
        """Rows come as one table. Anything else comes alone for one partition, and by partition for several."""
        asset = "/".join(context.asset_key.path[bool(self._resource.prefix) :])
        partitions = sorted(context.asset_partition_keys)
        with self._resource.plain_errors():
            study = open_live_study(self._resource.path)
            if asset == ScanScoreStage.name:
                return self._scores(study, partitions)
            tasks = [task for one in partitions for task in study.plan.tasks_of_partition(asset, one)]
            if stale := [task.subject for task in tasks if not study.freshness.current(task)]:
                raise WsiAssetsError(f"{asset} of {stale[0]} is not up to date. Materialise it first.")
            upstream = context.upstream_output.definition_metadata if context.upstream_output else {}
            if table := {**upstream, **context.definition_metadata}.get("dagster/table_name"):
                return self._rows(context.definition_metadata.get("table", table), tasks)
            loaded = {task.partition: _features_or_file(task) for task in tasks}
        is_single = context.has_partition_key and partitions == [context.partition_key]
        return loaded.get(partitions[0]) if is_single else loaded

    def _rows(self, table: str, tasks: list[Task]) -> pl.DataFrame:
        rows = self._resource.results().table(table)
        if not tasks:
            return rows.clear()
        places = pl.DataFrame([task.columns for task in tasks])
        shared = [name for name in places.columns if name in rows.columns]
        return rows.join(places.select(shared).cast(rows.select(shared).schema), on=shared, how="semi")

    def _scores(self, study: LiveStudy, partitions: list[str]) -> pl.DataFrame:
        scores = {partition: score for inbox in study.inboxes for partition, score in present_scores(inbox).items()}
        keys = [scores[partition].key for partition in partitions if partition in scores]
        return self._resource.results().table("scores").filter(pl.col("key").is_in(keys))


def _features_or_file(task: Task) -> Bag | Path | None:
    """An unusable slide gives None."""
    if task.output.usability().reason:
        return None
    return bag_in(task.output.path) if isinstance(task.stage, FeaturesStage | SlideFeaturesStage) else task.output.path
