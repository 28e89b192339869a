"""What the store holds that nothing needs any more."""

from collections.abc import Iterator
from pathlib import Path

from wsi_assets.plan.inboxes import Arrived
from wsi_assets.plan.study import Plan
from wsi_assets.stages.orders import ScoreOrder, SourceFile
from wsi_assets.store.artifacts import Artifact
from wsi_assets.store.deployments import Deployments
from wsi_assets.store.ledger import read_ledger


def leftovers(plan: Plan) -> list[Path]:
    """Return files and folders, each in the store's folder for its kind."""
    store, needed = plan.store, set(_needed(plan))
    keys = {artifact.key for artifact in needed}
    stored = (Artifact(store, record.parts[-4], record.parts[-2]) for record in store.glob("*/??/*/record.json"))
    unneeded = [artifact.folder for artifact in stored if artifact not in needed and not _is_inbox_score(artifact)]
    unfinished = [path for path in store.glob("drafts/*") if not (path.suffix == ".resume" and path.stem in keys)]
    # A model has its own link to its encoder's weights.
    held = {path.name.removeprefix("encoder_") for one in needed for path in _encoders_in(one)}
    weights = [path for path in store.glob("weights/*") if path.name not in held and path.suffix != ".lock"]
    return sorted([*unneeded, *unfinished, *weights])


def bytes_freed(path: Path) -> int:
    """A file with a second name frees nothing."""
    stats = (file.stat() for file in (path.rglob("*") if path.is_dir() else [path]) if file.is_file())
    return sum(stat.st_size for stat in stats if stat.st_nlink == 1)


def _needed(plan: Plan) -> Iterator[Artifact]:
    yield from (task.artifact for task in plan.tasks())
    for ledger in plan.store.glob("deployments/*.json"):  # Also of experiments that have left the study.
        yield from (version.artifact for version in Deployments(plan.store, ledger.stem).versions())
    for inbox in (inbox for inbox in plan.inboxes if inbox.model):
        for scan_id, seen in inbox.fingerprints().known.items():  # Rescoring and finer heatmaps reuse their features.
            yield from (
                task.artifact for task in inbox.tasks(Arrived(scan_id, SourceFile(Path(seen.path), seen.fingerprint)))
            )


def _is_inbox_score(artifact: Artifact) -> bool:
    """A score outlives its file, so it could never be made again."""
    if artifact.stage != ScoreOrder.stage:
        return False
    return bool(read_ledger(artifact.folder / ScoreOrder.main_file).get("summary", {}).get("inbox") != "")


def _encoders_in(artifact: Artifact) -> list[Path]:
    return list(artifact.folder.glob("encoder_*")) if artifact.stage == "deployed_model" else []
