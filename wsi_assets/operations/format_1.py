"""What a store of format 1 holds, and the key that it gave each task. It describes files that exist: change nothing."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from wsi_assets.digests import cached_full_hash, digest, sample_hash
from wsi_assets.drafts import Json
from wsi_assets.encoders.weights import resolve
from wsi_assets.engine.artifacts import Artifact
from wsi_assets.engine.keys import AnyOutput
from wsi_assets.engine.stage import Output
from wsi_assets.engine.task import Task
from wsi_assets.errors import DamagedRecordError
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
from wsi_assets.pipeline.scan.scope import SampledFeaturesStage
from wsi_assets.pipeline.slide.cohort_manifest import CohortManifestStage
from wsi_assets.pipeline.slide.features import BagFile, FeaturesStage, HidiscEmbeddingsStage
from wsi_assets.pipeline.slide.hidisc_encoder import HidiscEncoderStage
from wsi_assets.pipeline.slide.patch_bag import PatchBagStage
from wsi_assets.pipeline.slide.tissue_mask import TissueMaskStage
from wsi_assets.slides.presets import CLAM_TISSUE_MM2

RECORD = "record.json"
_FOLDERS = ("deployments", "encoded", "fingerprints")
NAMING_SLIDES = ("fingerprints/*", "encoded", "deployments", "arrivals", "failures", "last_made.json")
"""What it wrote beside its artefacts, and a migrated study can do without."""
Ingredients = Mapping[str, object]


def has_format_1_files(store: Path) -> bool:
    return (store / "fingerprints").exists()


def whole_record(folder: Path) -> Json | None:
    """Return an artefact's record, unless a file is absent or has another size."""
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        record: Json = json.loads((folder / RECORD).read_bytes())
        if all((folder / name).stat().st_size == size for name, size in record["file_bytes"].items()):
            return record
    return None


def read_strictly(path: Path, *keys: str, without_it: str) -> Json:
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
        if is_of_slide and (whole_record(record.parent) or {}).get("made_from", {}).get("slide file") in irreplaceable:
            any_kept = True
        else:
            yield record.parent
    yield from (store / name for name in _FOLDERS if (store / name).exists() and not any_kept)


class _Keyed(NamedTuple):
    stage: str
    key: str
    hashes: dict[str, str]


class Format1Keys:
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
