"""Tell Dagster what became of each partition."""

import base64
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import dagster as dg
import polars as pl

from wsi_assets.defs.runner import Outcome
from wsi_assets.digests import digest
from wsi_assets.errors import describe, some_of
from wsi_assets.stages.task import Task
from wsi_assets.store.artifacts import Artifact, Metadata

_PREVIEW_ROWS = 8
DATA_VERSION_TAG = "dagster/data_version"
Event = dg.AssetMaterialization | dg.MaterializeResult[None] | dg.AssetCheckResult


def data_version(tasks: Sequence[Task], read: Callable[[Artifact], Metadata | None] = Artifact.metadata) -> str:
    """It also changes when an artefact is made again under its key, and comes out otherwise."""
    stored = ((task.artifact.key, read(task.artifact)) for task in tasks)
    return digest(sorted((key, metadata.output if metadata else "") for key, metadata in stored))


def report(
    context: dg.AssetExecutionContext, asset: str, outcomes: Iterable[Outcome], failed: list[str]
) -> Iterator[Event]:
    """Yield an event for each good partition, and add the others to `failed`."""
    key = dg.AssetKey.from_user_string(asset)
    for partition, tasks, error in outcomes:
        if error:
            context.log.error("%s of %s: %s", asset, partition, describe(error), exc_info=error)
            failed.append(f"{partition}: {describe(error)}")
        elif context.has_partition_key and context.partition_key == partition:
            yield dg.MaterializeResult(
                asset_key=key, metadata=_metadata(tasks), data_version=dg.DataVersion(data_version(tasks))
            )
        else:
            # An ordinary output would mark the whole range at once, failures included.
            tags = {DATA_VERSION_TAG: data_version(tasks)}
            yield dg.AssetMaterialization(key, partition=partition, metadata=_metadata(tasks), tags=tags)


def raise_if_any(failed: list[str]) -> None:
    if failed:
        raise dg.Failure(f"{len(failed)} failed. {some_of(failed, 3)}")


def _metadata(tasks: Sequence[Task]) -> dict[str, Any]:
    if not tasks:
        return {"note": "Nothing to make: it has no file, is scored already, or the study does not ask for it."}
    folder, stored = tasks[0].artifact.folder, tasks[0].artifact.metadata()
    if stored is None:
        return {}
    metadata: dict[str, Any] = {name: value for name, value in stored.summary.items() if value is not None}
    metadata |= {"seconds": round(stored.seconds, 3), "folder": dg.MetadataValue.path(folder)}
    if "preview.jpg" in stored.files:  # A picture per slide would swell the event log.
        metadata["preview"] = dg.MetadataValue.path(folder / "preview.jpg")
    if (main_file := tasks[0].stage.main_file).endswith(".parquet") and main_file in stored.files:
        rows = pl.read_parquet(folder / main_file, n_rows=_PREVIEW_ROWS, glob=False).iter_rows(named=True)
        metadata["first rows"] = dg.MetadataValue.table([dg.TableRecord(row) for row in rows])
    for title, name, kind in (("plot", "plot.png", "png"), ("picture", "thumbnail.jpg", "jpeg")):
        if name in stored.files:
            picture = base64.b64encode((folder / name).read_bytes()).decode()
            metadata[title] = dg.MetadataValue.md(f"![{title}](data:image/{kind};base64,{picture})")
    return metadata
