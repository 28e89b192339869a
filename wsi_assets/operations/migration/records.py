"""Turn format 1's deployments and scores into records."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, fields, replace
from pathlib import Path

from wsi_assets.errors import DamagedModelError, StudyError
from wsi_assets.operations.migration.format_1 import RECORD, read_strictly, whole_record
from wsi_assets.plan.study import Plan
from wsi_assets.scoring.model_folder import ModelFolder
from wsi_assets.serving.deployments import deployment
from wsi_assets.serving.identities import named_in
from wsi_assets.serving.inbox import Inbox
from wsi_assets.serving.kept_models import keep
from wsi_assets.serving.renames import Kind, Known, Named
from wsi_assets.serving.score_log import FirstScan, Score, ScoreLog
from wsi_assets.slides.files import BAG_SUFFIXES
from wsi_assets.stages.scan.scan_score import Prediction
from wsi_assets.store.artifacts import Artifact, Origin
from wsi_assets.store.records import Record, signed
from wsi_assets.store.small_files import Json

_UNSIGNED = {"who": "unknown", "reason": "It was deployed under format 1, which kept no log."}


def migrate_records(plan: Plan) -> tuple[int, int]:
    """An experiment's or inbox's id is the name that it had. Return how many versions and scores there are."""
    store = plan.store
    deployments = [
        entry for listing in sorted(store.glob("deployments/*.json")) for entry in _deployments(store, listing)
    ]
    identities = {entry["key"]: entry["model"] for entry in deployments}
    for inbox in plan.study.inboxes.values():
        with suppress(StudyError):
            model = inbox.model_folder and ModelFolder.load(inbox.model_folder)
            identities |= {model.key: model.identity} if model else {}
    versions = {(entry["experiment"], entry["key"]) for entry in deployments}
    found = (_score(plan, folder, identities, versions) for folder in store.glob("scan_score/??/*"))
    scores = sorted(filter(None, found), key=lambda score: score.scored_at)
    Record(store, "deployments").begin(deployments)
    Record(store, "scores").begin(map(asdict, scores))
    Record(store, "names").begin(map(asdict, _names(plan, deployments, scores)))
    return len(versions), len(scores)


def _deployments(store: Path, listing: Path) -> Iterator[Json]:
    stored = read_strictly(listing, "current", "versions", without_it="delete it to make the latest training version 1")
    events: dict[str, Json] = {}
    for number, (key, at) in enumerate(stored["versions"].items(), start=1):
        identity = key  # A damaged version keeps its number, and is reported.
        with suppress(DamagedModelError):
            keep(store, model := ModelFolder.load(Artifact(store, "deployed_model", key).folder))
            identity = model.identity
        event = deployment("deploy", listing.stem, identity, key, number, number - 1 or None, by_hand=number > 1)
        yield events.setdefault(key, event | {"at": at} | _UNSIGNED)
    if (live := events[stored["current"]])["version"] < len(events):
        yield live | {"action": "rollback", "before": len(events), "by_hand": True} | signed() | _UNSIGNED


def _score(plan: Plan, folder: Path, identities: dict[str, str], versions: set[tuple[str, str]]) -> Score | None:
    without_it = f"delete {folder} to give that score up. Its scan is scored again if it is still in its inbox"
    stored = read_strictly(folder / RECORD, "summary", without_it=without_it)["summary"]
    if not stored["inbox"]:  # It was a file that someone had named.
        return None
    has_pixels = Path(stored["path"]).suffix.lower() not in BAG_SUFFIXES
    copied = ("scan_id", "path", "fingerprint", "settings", "experiment", "model_key", "model_version", "scored_at")
    return Score(
        **{name: stored[name] for name in (*copied, "seen_in_training")},
        key=folder.name,
        inbox_id=stored["inbox"],
        experiment_id=stored["experiment"] if (stored["experiment"], stored["model_key"]) in versions else None,
        model=identities.get(stored["model_key"], stored["model_key"]),
        stage_versions=dict.fromkeys(
            ["scan_score", *(("tissue_mask", "patch_bag", "features") if has_pixels else ())], 1
        ),
        prediction=Prediction(**{one.name: stored[one.name] for one in fields(Prediction) if one.name in stored}),
        heatmap_key=_heatmap(plan.store, folder) if stored.get("heatmap") else None,
        first_scan=_first_scan(plan, stored),
    )


def _heatmap(store: Path, folder: Path) -> str | None:
    if (record := whole_record(folder)) is None:
        return None
    with Artifact(store, "heatmap", folder.name).drafting() as draft:
        draft.link(folder, list(record["file_bytes"]))
        origin = Origin(inputs={}, upstream=None, reuse_key=None)
        draft.commit({}, origin, seconds=record["seconds"], created_at=record["created_at"])
    return folder.name


def _first_scan(plan: Plan, stored: Json) -> FirstScan | None:
    """Format 1 did not say which file it was, so it is taken to be the present one."""
    if "first_predicted" not in stored:
        return None
    first, name = None, stored["inbox"]
    if name in plan.study.inboxes:
        first = Inbox(plan, name, name, None, ScoreLog(plan.store)).first_scan(stored["scan_id"])
    return FirstScan(
        fingerprint=first.file.fingerprint if first else None,
        predicted=stored["first_predicted"],
        confidence=stored["first_confidence"],
        probability_change=stored["probability_change"],
    )


def _names(plan: Plan, deployments: list[Json], scores: list[Score]) -> Iterator[Known]:
    """One that `study.toml` no longer has may have been renamed just now, so it counts as present."""
    inboxes = {score.inbox_id for score in scores} | {
        path.stem for path in plan.store.glob("fingerprints/inboxes/*.json")
    }
    stored: dict[Kind, set[str]] = {"experiment": {entry["experiment"] for entry in deployments}, "inbox": inboxes}
    served = {score.experiment_id for score in scores}
    for kind, now in named_in(plan).items():
        by_name = {one.name: one for one in now}
        for name in sorted(stored[kind]):
            named = by_name.get(name, Named(name=name, definition="", has_inbox=name in served))
            yield Known(**asdict(replace(named, formerly=None)), kind=kind, id=name)
