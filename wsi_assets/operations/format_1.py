"""Convert a store of format 1, and adopt its artefacts. This describes files that exist: change nothing."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, fields, replace
from functools import cache
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import polars as pl
from filelock import FileLock

from wsi_assets.digests import cached_full_hash, digest, sample_hash
from wsi_assets.drafts import Json
from wsi_assets.encoders.weights import resolve
from wsi_assets.engine.artifacts import Artifact, Draft, Origin
from wsi_assets.engine.file_index import Entry, FileIndex, KnownFile
from wsi_assets.engine.freshness import Freshness, note_made
from wsi_assets.engine.layout import STORE_FORMAT, stamp
from wsi_assets.engine.records import RECORDS, Record, audit, signed
from wsi_assets.engine.stage import AnyOutput, Output
from wsi_assets.engine.task import Planner, Task
from wsi_assets.errors import DamagedModelError, DamagedRecordError, StudyError, WsiAssetsError, counted
from wsi_assets.operations.publishing import publish_planned, publish_scores
from wsi_assets.pipeline.experiment.annotation_metrics import AnnotationMetricsStage
from wsi_assets.pipeline.experiment.deployed_model import DeployedModelStage
from wsi_assets.pipeline.experiment.experiment_inputs import ExperimentInputsStage
from wsi_assets.pipeline.experiment.fold_checkpoint import FoldCheckpointStage
from wsi_assets.pipeline.experiment.knn_metrics import KnnMetricsStage
from wsi_assets.pipeline.experiment.metrics import MetricsStage
from wsi_assets.pipeline.experiment.nagcn_codebook import NagcnCodebookStage
from wsi_assets.pipeline.experiment.report import ReportStage
from wsi_assets.pipeline.experiment.scope import Example
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.pipeline.registry import with_needs
from wsi_assets.pipeline.scan.scan_score import Prediction
from wsi_assets.pipeline.scan.scope import SampledFeaturesStage
from wsi_assets.pipeline.slide.cohort_manifest import CohortManifestStage
from wsi_assets.pipeline.slide.features import BagFile, FeaturesStage, HidiscEmbeddingsStage
from wsi_assets.pipeline.slide.hidisc_encoder import HidiscEncoderStage
from wsi_assets.pipeline.slide.patch_bag import PatchBagStage
from wsi_assets.pipeline.slide.tissue_mask import TissueMaskStage
from wsi_assets.scoring.model_folder import ModelFolder
from wsi_assets.serving.identities import Identity, Kind, experiments_of, inboxes_of
from wsi_assets.serving.inbox import Inbox, index_source
from wsi_assets.serving.live_study import LiveStudy
from wsi_assets.serving.model_versions import keep
from wsi_assets.serving.score_log import FirstScan, Score, ScoreLog
from wsi_assets.slides.files import BAG_SUFFIXES, parts_of
from wsi_assets.slides.presets import CLAM_TISSUE_MM2
from wsi_assets.study.schema import StudySettings

RECORD = "record.json"
_FOLDERS = ("deployments", "encoded", "fingerprints")
NAMING_SLIDES = ("fingerprints/*", "encoded", "deployments", "arrivals", "failures", "last_made.json")
"""What it wrote beside its artefacts, and a migrated study can do without."""
_UNSIGNED = {"who": "unknown", "reason": "It was deployed under format 1, which kept no log."}
Ingredients = Mapping[str, object]


def has_format_1_files(store: Path) -> bool:
    return (store / "fingerprints").exists()


def _whole_record(folder: Path) -> Json | None:
    """Return an artefact's record, unless a file is absent or has another size."""
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        record: Json = json.loads((folder / RECORD).read_bytes())
        if all((folder / name).stat().st_size == size for name, size in record["file_bytes"].items()):
            return record
    return None


def _read_strictly(path: Path, *keys: str, without_it: str) -> Json:
    with suppress(FileNotFoundError, ValueError):
        if isinstance(content := json.loads(path.read_bytes()), dict) and content.keys() >= set(keys):
            return content
    raise DamagedRecordError(
        f"{path} is damaged, so the study was not migrated. Restore it from a backup, or {without_it}."
    )


def unneeded_of_format_1(store: Path, archived: Collection[str]) -> Iterator[Path]:
    """Yield what the migration left behind, except what was made from slides that are now unreachable."""
    if not has_format_1_files(store):
        return
    irreplaceable = {one for fingerprint in archived for one in (digest(fingerprint), digest(digest(fingerprint)))}
    any_kept = False
    for record in store.glob(f"*/??/*/{RECORD}"):
        is_of_slide = record.parts[-4] in {"tissue_mask", "patch_bag", "features"}
        if is_of_slide and (_whole_record(record.parent) or {}).get("made_from", {}).get("slide file") in irreplaceable:
            any_kept = True
        else:
            yield record.parent
    yield from (store / name for name in _FOLDERS if (store / name).exists() and not any_kept)


def convert(study: StudySettings, store: Path) -> None:
    """Old files are only read, so a kill loses nothing. The caller then stamps the store."""
    stamp(store, 1)
    for name in RECORDS:
        Record(store, name).begin()
    _migrate_files(study, store)
    _migrate_records(Plan(study))


def publish_converted(study: StudySettings) -> None:
    """The tables show the same results until a run, even where today's rules split otherwise or refuse the study."""
    with suppress(StudyError):
        first = adopt_artifacts(Plan(study))
        trained = (name for name in study.experiments if first.versions(name).history.live)
        if all(first.freshness.current(first.plan.experiment(name).output(MetricsStage.of).task) for name in trained):
            publish_planned(first)
            return
    publish_scores(study.folder)


class _Listed(NamedTuple):
    source: str
    name: str
    path: Path
    stat: str
    sample_hash: str


def _migrate_files(study: StudySettings, store: Path) -> None:
    """Read every reachable file in full, once. It keeps its fingerprint, unless another file had the same."""
    index = FileIndex(store)
    listed = list(_listed(study, store, index))
    paths = defaultdict(set)
    for file in listed:
        paths[file.sample_hash].add(file.path)
    shared = {sample for sample, own in paths.items() if len(own) > 1 and len(set(map(_content, own))) > 1}

    def known(file: _Listed) -> KnownFile:
        # Another scan may take an archived one's name, and there is nothing to compare it with.
        in_doubt = file.sample_hash in shared or (file.source.startswith("inbox:") and not file.path.exists())
        sample, path = "" if in_doubt else file.sample_hash, index.relative(file.path)
        return KnownFile(path=path, stat=file.stat, sample_hash=sample, full_hash=None, fingerprint=file.sample_hash)

    Record(store, "files").begin(Entry(file.source, file.name, known(file)).as_json() for file in listed)
    for source in dict.fromkeys(file.source for file in listed):
        index.identify(source, {file.name: file.path for file in listed if file.source == source})
    index.save()


def _listed(study: StudySettings, store: Path, index: FileIndex) -> Iterator[_Listed]:
    folders = {
        index.folder_source(kind, folder): folder
        for cohort in study.cohorts.values()
        for kind, folder in (("slides", cohort.slides), ("features", next(iter(cohort.features.values()), None)))
        if isinstance(folder, Path)
    }
    for name, path, stat, sample in chain.from_iterable(map(_read, store.glob("fingerprints/cohorts/*.json"))):
        kind = "features" if path.suffix.lower() in BAG_SUFFIXES else "slides"
        places = {source: _within(folder, path, study) for source, folder in folders.items() if source.startswith(kind)}
        found = {source: place for source, place in places.items() if place}
        for source, place in (found or {index.folder_source(kind, path.parent): path}).items():
            yield _Listed(source, name, place, stat, sample)
    for listing in store.glob("fingerprints/inboxes/*.json"):
        inbox = study.inboxes.get(listing.stem)
        for name, path, stat, sample in _read(listing):
            moved = _within(inbox.folder, path, study) if inbox and isinstance(inbox.folder, Path) else None
            yield _Listed(index_source(listing.stem), name, moved or path, stat, sample)


def _read(listing: Path) -> list[tuple[str, Path, str, str]]:
    with suppress(ValueError, AttributeError):  # Format 1 took a damaged one as empty too.
        files = json.loads(listing.read_bytes()).items()
        return [(name, Path(path), stat, sample) for name, (path, stat, sample) in files]
    return []


def _within(folder: Path, path: Path, study: StudySettings) -> Path | None:
    """Return where a file of `folder` is now. Its path was absolute, and the study may have moved since."""
    if path.is_relative_to(folder):
        return path
    if not folder.is_relative_to(study.folder) or path.is_relative_to(study.folder):
        return None
    if folder == study.folder:
        return folder / path.name
    before, found, rest = str(path).rpartition(f"/{folder.relative_to(study.folder)}/")
    return folder / rest if before and found else None


def _content(path: Path) -> str:
    try:
        return cached_full_hash(parts_of(path))
    except OSError:  # What cannot be compared is taken to differ.
        return str(path)


def _migrate_records(plan: Plan) -> None:
    """An experiment's or inbox's id is the name that it had."""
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
    detail = f"with {counted(len(versions), 'deployed version')} and {counted(len(scores), 'score')}."
    reason = "A later release opened the study."
    audit(store, "migrate", plan.study.folder.name, f"From format 1 to format {STORE_FORMAT}, {detail}", reason)


def _deployments(store: Path, listing: Path) -> Iterator[Json]:
    stored = _read_strictly(
        listing, "current", "versions", without_it="delete it to make the latest training version 1"
    )
    events: dict[str, Json] = {}
    for number, (key, at) in enumerate(stored["versions"].items(), start=1):
        identity = key  # A damaged version keeps its number, and is reported.
        with suppress(DamagedModelError):
            model = ModelFolder.load(Artifact(store, "deployed_model", key).folder)
            keep(store, model)
            identity = model.identity
        version = {"version": number, "before": number - 1 or None, "model": identity, "key": key}
        events[key] = {"action": "deploy", "experiment": listing.stem, **version, "by_hand": number > 1, "at": at}
        yield events[key] | _UNSIGNED
    live = events[stored["current"]]
    if live["version"] < len(events):
        yield live | {"action": "rollback", "before": len(events), "by_hand": True} | signed() | _UNSIGNED


def _score(plan: Plan, folder: Path, identities: dict[str, str], versions: set[tuple[str, str]]) -> Score | None:
    without_it = f"delete {folder} to give that score up. Its scan is scored again if it is still in its inbox"
    stored = _read_strictly(folder / RECORD, "summary", without_it=without_it)["summary"]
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
    if (record := _whole_record(folder)) is None:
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


def _names(plan: Plan, deployments: list[Json], scores: list[Score]) -> Iterator[Identity]:
    """One that `study.toml` no longer has may have been renamed just now, so it counts as present."""
    now = {(one.kind, one.name): one for one in (*experiments_of(plan.study), *inboxes_of(plan))}
    served = {score.experiment_id for score in scores}
    stored: set[tuple[Kind, str]] = {("experiment", entry["experiment"]) for entry in deployments}
    stored.update(("inbox", score.inbox_id) for score in scores)
    stored.update(("inbox", path.stem) for path in plan.store.glob("fingerprints/inboxes/*.json"))
    for kind, name in sorted(stored):
        gone = Identity(kind=kind, name=name, definition="", has_inbox=kind == "experiment" and name in served)
        yield replace(now.get((kind, name), gone), id=name, formerly=None)


def adopt_artifacts(plan: Plan) -> LiveStudy:
    """Plan the study with each stage's first version, and give the artefacts of format 1 those keys. Return that study.

    A run then reuses what it can. The old folders stay until `clean`, and each is adopted whole, so this can be
    interrupted and begun again.
    """
    first = LiveStudy(Plan(plan.study, files=plan.files, planner=Planner(plan.store, first_versions=True)))
    with FileLock(plan.store / "locks" / "adopting.lock"):
        scores = (score for inbox in first.inboxes for score in inbox.known_score_tasks())
        tasks = [*first.plan.tasks, *with_needs(need.task for score in scores for need in score.needs)]
        keys = _Keys(first.plan)
        note_made(plan.store, [task for task in tasks if _adopt(task, keys, first.freshness)])
    return first


def _adopt(task: Task, keys: "_Keys", freshness: Freshness) -> bool:
    """Return whether the task has gained an artefact."""
    old = keys.artifact(task)
    if freshness.stored(task.artifact) or not (record := _whole_record(old.folder)):
        return False
    read = {one.artifact: own for one in task.reads if (own := freshness.stored(one.artifact))}
    reuse_key = None
    with suppress(WsiAssetsError, OSError, KeyError):  # Its weights, or one of its inputs, may be gone.
        reuse_key = task.reuse_keys(read)[0] if keys.is_reusable(task, record["summary"]) else None
    with task.artifact.drafting() as draft:
        draft.link(old.folder, list(record["file_bytes"]))
        _make_paths_relative(task, old, draft)
        draft.commit(
            record["summary"],
            task.origin(read, reuse_key),
            illustrations=task.stage.illustrations,
            seconds=record["seconds"],
            created_at=record["created_at"],
        )
    freshness.forget(task)
    return True


def _make_paths_relative(task: Task, old: Artifact, draft: Draft) -> None:
    for file in list(draft.folder.glob("*.parquet")) if task.stage.path_columns else ():
        rows = pl.read_parquet(file, glob=False)
        if paths := [name for name in task.stage.path_columns if name in rows.columns]:
            file.unlink()  # It is a second name of the old file.
            rows.with_columns(pl.col(paths).str.strip_prefix(old.path_in_study(""))).write_parquet(file)


class _Keyed(NamedTuple):
    stage: str
    key: str
    hashes: dict[str, str]


class _Keys:
    """Gives each task the key that format 1 gave it."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._keyed: dict[str, _Keyed] = {}
        self._sample_of = cache(lambda weights: sample_hash([weights.path]))
        self._encoder_of = cache(lambda spec, weights: resolve(spec, weights)[0].as_json())

    def artifact(self, task: Task) -> Artifact:
        keyed = self._of(task.output)
        return Artifact(self._plan.store, keyed.stage, keyed.key)

    def is_reusable(self, task: Task, summary: Json) -> bool:
        """Format 1 blamed a slide for any crash, ignored mpp under resample = false, and only sampled weights."""
        stage, made = task.stage, summary.get("provenance", summary)
        if not isinstance(stage, PatchBagStage | FeaturesStage):
            return True
        if summary.get("reason") == "It crashes the decoder." or made.get("mpp", stage.tiling.mpp) != stage.tiling.mpp:
            return False
        if isinstance(stage, PatchBagStage) or "encoder" not in made:
            return True
        if stage.weights:
            used = self._plan.store / "weights" / f"{self._sample_of(stage.weights)}{stage.weights.path.suffix}"
            if used.exists() and cached_full_hash([used]) != stage.weights.fingerprint:
                return False
        return bool(made["encoder"] == self._encoder_of(stage.encoder, stage.weights_path))

    def _of(self, output: AnyOutput) -> _Keyed:
        if output.artifact.key not in self._keyed:
            name = FeaturesStage.name if output.stage is HidiscEmbeddingsStage else output.stage.name
            ingredients = self._of_slide(output.task) or self._of_experiment(output.task)
            self._keyed[output.artifact.key] = _key(name, ingredients)
        return self._keyed[output.artifact.key]

    def _of_slide(self, task: Task) -> Ingredients:
        match stage := task.stage:
            case TissueMaskStage():
                return _of_mask(stage)
            case PatchBagStage():
                tiling = stage.tiling if stage.resample else stage.tiling.patch_px
                return {**_of_mask(stage.mask.inputs), "tiling": tiling, "mask version": 1}
            case SampledFeaturesStage():
                return {"bags": _key(FeaturesStage.name, self._of_features(stage)).key, "model": stage.model.key}
            case FeaturesStage():
                return self._of_features(stage)
            case CohortManifestStage():
                located = self._plan.cohort(task.subject).located
                return {
                    "label sheet": [(row.slide_id, row.case_id, row.label) for row in stage.rows],
                    "slide files": sorted(one.file.fingerprint for one in located.values()),
                    "patch bags": [self._bag(row.source) for row in stage.rows],
                }
            case HidiscEncoderStage():
                return {
                    "patients or patches": [(one.case_id, self._bag(one.patch_bag), one.group) for one in stage.slides],
                    "backbone": (stage.encoder, stage.start and self._sample_of(stage.start)),
                    "hidisc settings": stage.settings,
                }
        return {}

    def _of_features(self, stage: FeaturesStage) -> Ingredients:
        trained = self._of(stage.trained).key if isinstance(stage, HidiscEmbeddingsStage) else None
        weights = self._sample_of(stage.weights) if stage.weights else trained
        return {**self._of(stage.patch_bag).hashes, "patch version": 1, "encoder": (stage.encoder, weights)}

    def _of_experiment(self, task: Task) -> Ingredients:
        if (name := task.columns.get("experiment")) is None:
            return {}
        folds = self._plan.experiment(str(name)).folds
        match stage := task.stage:
            case ExperimentInputsStage():
                return {
                    **self._data(folds),
                    "cohorts": [[one.cohort for one in fold] for fold in folds],
                    **_unknown(stage.start or stage.feature_checks),
                }
            case KnnMetricsStage():
                return {**self._of(stage.inputs).hashes, "classes": (stage.classes, stage.subtyping)}
            case NagcnCodebookStage():
                data = self._data([folds[stage.fold]], "train")
                return {**data, "model settings": (stage.words, stage.seed), "fold": stage.fold}
            case FoldCheckpointStage():
                data = self._data([folds[stage.fold]], "train", "val")
                codebook = {"codebook": self._of(stage.codebook).key} if stage.codebook else {}
                return {**data, "model settings": stage.recipe, "fold": stage.fold, **codebook, **_unknown(stage.start)}
            case MetricsStage():
                return {**self._of(stage.inputs).hashes, **self._of_training(stage)}
            case DeployedModelStage():
                data, names = self._data(folds, "train", "val", "test"), (name, stage.class_of_value)
                return {
                    **data,
                    **self._of_training(stage.metrics.inputs),
                    "names": names,
                    "metrics version": 1,
                    **_unknown(stage.feature_check),
                }
            case ReportStage():
                return {**self._of(stage.metrics).hashes, "description": (name, stage.facts)}
            case AnnotationMetricsStage(heatmap=heatmap):
                columns = {"cohort": task.cohort, "slide_id": task.subject, "part": heatmap.subject.part}
                return {
                    "checkpoints": [self._bag(reader.checkpoint) for reader in heatmap.readers],
                    "bags": [self._bag(reader.features) for reader in heatmap.readers],
                    "annotations": {annotator: file.fingerprint for annotator, file in stage.annotations.items()},
                    "threshold or class": (heatmap.settings, stage.class_of_value, columns),
                    **({"annotation_classes": stage.annotation_classes} if stage.annotation_classes else {}),
                }
        return {}

    def _of_training(self, stage: MetricsStage) -> Ingredients:
        return {
            "checkpoints": [self._of(one).key for one in stage.checkpoints],
            "coverage": stage.coverage,
            **_unknown(stage.cross_fits or stage.operating_point),
        }

    def _data(self, folds: Iterable[Sequence[Example]], *parts: str) -> Ingredients:
        chosen = [[one for one in fold if not parts or one.part in parts] for fold in folds]
        return {
            "labels or splits": [[(one.slide_id, one.case_id, one.label, one.part) for one in fold] for fold in chosen],
            "bags": [[self._bag(one.bag) for one in fold] for fold in chosen],
        }

    def _bag(self, bag: AnyOutput | BagFile | None) -> str | None:
        return self._of(bag).key if isinstance(bag, Output) else bag.fingerprint if bag else None


def _unknown(later_input: object) -> Ingredients:
    """Format 1 made nothing with such an input, so its task must match no stored key."""
    return {"later input": True} if later_input else {}


def _of_mask(stage: TissueMaskStage) -> Ingredients:
    preset = stage.segmentation
    if preset.min_tissue_mm2 == CLAM_TISSUE_MM2:  # It was the default, which a key leaves out.
        preset = replace(preset, min_tissue_mm2=None)
    return {
        "slide file": stage.slide.fingerprint,
        "source_mpp": stage.given_mpp,
        "preset": preset,
        "outline": stage.outline and stage.outline.fingerprint,
        **({"outline_classes": stage.outline_classes} if stage.outline_classes else {}),
    }


def _key(stage: str, ingredients: Ingredients) -> _Keyed:
    hashes = {name: digest(value) for name, value in {**ingredients, "stage version": 1}.items()}
    return _Keyed(stage, digest(stage, hashes), hashes)
