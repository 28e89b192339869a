"""Gather an experiment's folds, or a sweep's best member's, into a folder that needs no study."""

import json
import shutil
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Self

from wsi_assets.bags.provenance import conflict
from wsi_assets.digests import cached_full_hash
from wsi_assets.doubts import Doubt, marks_among
from wsi_assets.drafts import Json
from wsi_assets.encoders.weights import provenance_of, resolve
from wsi_assets.engine.artifacts import Artifact, Draft, keep_once, share
from wsi_assets.engine.stage import Called, Output, Stage, Unkeyed
from wsi_assets.errors import Status, WsiAssetsError
from wsi_assets.pipeline.experiment.experiment_inputs import ExperimentInputsStage, read_inputs
from wsi_assets.pipeline.experiment.fold_checkpoint import FoldCheckpointStage, checkpoints_of
from wsi_assets.pipeline.experiment.metrics import MetricsStage, MetricsSummary
from wsi_assets.pipeline.experiment.scope import ExperimentScope
from wsi_assets.pipeline.experiment.selection import SelectionStage
from wsi_assets.pipeline.slide.feature_check import FeatureCheckStage
from wsi_assets.pipeline.slide.features import FeatureSpace, SlideEncoder
from wsi_assets.pipeline.slide.tissue_mask import TissueMaskStage
from wsi_assets.recipes import ModelRecipe, OperatingPoint
from wsi_assets.scoring.model_folder import MANIFEST, TRUST_FILES, FoldModel, ModelFolder, usual_rules
from wsi_assets.scoring.seen import UNKNOWN, patient_hashes
from wsi_assets.slides.presets import Segmentation


class DeployedModelStage(Stage[Json]):
    """The folds as one calibrated model. An inbox begins with it, and gets later ones by `wsi-assets deploy`."""

    name, per, group, main_file = "deployed_model", ExperimentScope, "scoring", MANIFEST
    is_wanted = True
    version = 2
    tables = ("model_versions",)

    experiment: Annotated[str, Called("its name")]
    inputs: Annotated[Output[ExperimentInputsStage], Called("experiment_inputs")]
    metrics: Output[MetricsStage]
    checkpoints: Annotated[tuple[Output[FoldCheckpointStage], ...], Called("fold_checkpoint")]
    spaces: Annotated[tuple[FeatureSpace | None, ...], Called("encoder")]
    recipe: Annotated[ModelRecipe, Called("model settings")]
    class_of_value: Annotated[Mapping[str, str], Called("classes")]
    seen_by_encoder: Annotated[tuple[str, ...], Called("encoder")]
    marks: tuple[str, ...]
    held_out: Annotated[str, Called("labels or splits")]
    masks: Annotated[Mapping[str, Segmentation], Called("preset")]
    of_slides: Annotated[tuple[tuple[Artifact, ...], ...], Unkeyed("The key of `inputs` holds theirs.")]
    """Each slide's mask and features, for their warnings."""
    feature_folder: Annotated[str | None, Unkeyed("Names are labels.")] = None
    unrelated_folders: Annotated[tuple[str, ...], Unkeyed("Names are labels.")] = ()
    encoder_name: Annotated[str | None, Called("encoder")] = None
    geometry: Annotated[str | None, Called("encoder")] = None
    covariates: tuple[str, ...] = ()
    units: Annotated[tuple[tuple[str, str], ...], Called("covariates")] = ()
    feature_check: Annotated[Output[FeatureCheckStage] | None, Called("made_by")] = None
    operating_point: OperatingPoint | None = None

    @classmethod
    def of(cls, experiment: ExperimentScope) -> Self:
        examples = [one for fold in experiment.folds for one in fold if one.part != "external"]
        used = {one.slide_id for one in examples}
        encoded = {one.bag.artifact: one.slide_id for one in examples if isinstance(one.bag, Output)}
        own = (one for one in experiment.slides if one.row.slide_id in used and not one.is_external)
        slides = [one.scope for one in own if one.scope]
        seen = experiment.seen_by_start.union(
            *experiment.seen_by_encoders,
            *(reference.hashes for reference in experiment.references),
            [UNKNOWN] if experiment.start_has_unknown_patients else (),
            () if experiment.spaces[0] else (slide.file.fingerprint for slide in slides),  # They lie beside its bags.
        )
        masks = {slide.subject: slide.output(TissueMaskStage.of).artifact for slide in slides if experiment.spaces[0]}
        # An external patient whom its encoder knows marks that cohort's result, and says nothing of the model.
        knows_its_own = not {one.case_id for one in examples}.isdisjoint(experiment.seen_patients)
        return cls(
            experiment=experiment.subject,
            inputs=experiment.output(ExperimentInputsStage.of),
            metrics=experiment.output(MetricsStage.of),
            checkpoints=checkpoints_of(experiment),
            spaces=tuple(space or experiment.space for space in experiment.spaces),
            feature_check=next(iter(experiment.feature_checks), None),
            recipe=experiment.recipe,
            class_of_value=experiment.class_of_value,
            seen_by_encoder=tuple(sorted(seen)),
            marks=tuple(mark for mark in experiment.marks if mark != Doubt.SEEN_PATIENTS or knows_its_own),
            held_out=experiment.held_out,
            masks=usual_rules((slide.file.path, slide.segmentation) for slide in slides if experiment.space),
            of_slides=tuple((masks[slide_id], features) for features, slide_id in encoded.items()),
            feature_folder=experiment.bag_source.folder,
            unrelated_folders=experiment.bag_source.unrelated,
            encoder_name=experiment.bag_source.encoder,
            geometry=experiment.bag_source.geometry,
            covariates=experiment.covariates,
            units=experiment.units,
            operating_point=experiment.settings.operating_point,
        )

    def passed_on(self) -> Mapping[str, str]:
        """An unusable slide trained nothing, and so marks nothing."""
        slides = (list(filter(None, map(Artifact.metadata, slide))) for slide in self.of_slides)
        usable = (one for slide in slides if all(one.status == Status.OK for one in slide) for one in slide)
        stored = (*usable, *(output.metadata() for output in (self.inputs, self.metrics, *self.checkpoints)))
        return {mark: mark.message for mark in marks_among({kind for one in stored for kind in one.warnings})}

    def make(self, draft: Draft) -> Json:
        return self.assemble(draft, self.metrics.summary())

    def assemble(self, draft: Draft, tested: MetricsSummary, *, member: str | None = None, best_of: int = 0) -> Json:
        """Write the model's folder. `member` and `best_of` are given where a sweep chose the model."""
        from wsi_assets.scoring.model_card import write_card
        from wsi_assets.scoring.trust import Trust

        inputs = read_inputs(self.inputs).filter(status=Status.OK.value).remove(part="external")
        slides, members = inputs.unique("slide_id"), []
        for fold, (trained, space) in enumerate(zip(self.checkpoints, self.spaces, strict=True)):
            checkpoint = draft.folder / f"fold_{fold}.safetensors"
            share(trained.path, checkpoint)
            shutil.copyfile(trained.path.with_suffix(".json"), checkpoint.with_suffix(".json"))
            ((commonest, _),) = Counter(inputs.filter(fold=fold)["provenance"]).most_common(1)
            provenance, trained_on = json.loads(commonest), None
            if self.feature_check:
                provenance, trained_on = self.feature_check.summary().provenance, provenance
            weights = _add_weights(space, provenance, draft).name if space else None
            pooler = _add_slide_weights(space.slide_encoder, provenance, draft) if space else None
            members.append(FoldModel(checkpoint.name, provenance, weights, trained_on, pooler))
        for name in TRUST_FILES:
            share(self.metrics.file(name), draft.folder / name)
        hashes = slides.select("^(fingerprint|content|hash_of_rows)$").rows()
        model = ModelFolder(
            folder=draft.folder,
            experiment=self.experiment,
            task=self.recipe.task,
            covariates=list(self.covariates),
            units=dict(self.units),
            plugin=self.recipe.plugin.as_json() if self.recipe.plugin else None,
            sees_image=self.recipe.sees_image,
            classes=list(self.recipe.classes),
            class_of_value=dict(self.class_of_value),
            members=members,
            best_of=best_of,
            seen=sorted(patient_hashes(slides["case_id"]).union(self.seen_by_encoder, filter(None, chain(*hashes)))),
            masks={kind: asdict(rules) for kind, rules in self.masks.items()},
            encoder_name=self.encoder_name,
            geometry=None if "magnification" in (trained_on or provenance) else self.geometry,
            feature_folder=self.feature_folder,
            unrelated_folders=list(self.unrelated_folders),
            marks=list(marks_among([*self.marks, *self.passed_on()])),
            held_out=self.held_out,
        ).save()
        calibration = Trust.load(draft.folder, model.task).calibration
        write_card(
            model,
            self.recipe,
            calibration,
            slides_per_class=Counter(slides["label"]),
            patients=slides["case_id"].n_unique(),
            tested=(tested.metric, tested.test_mean, tested.test_sd),
            member=member,
            operating_point=self.operating_point,
        )
        return {"classes": model.classes, "members": len(members), "calibration_patients": calibration.patients}


def _add_weights(space: FeatureSpace, provenance: dict[str, Any], draft: Draft) -> Path:
    """Put the encoder's weights into the model's folder, and return their path there."""
    blueprint, weights = resolve(space.encoder, space.weights_path)
    if conflict(provenance | provenance_of(blueprint, space.tiling), provenance):
        raise WsiAssetsError(f"{weights} is no longer what made the features. Give the encoder its earlier weights.")
    # Only provenance with the full hash can vouch for a file that holds part of the original.
    in_part = blueprint.pooling == "stage3_mean" and "weights_hash" in provenance
    target = draft.folder / f"encoder_{blueprint.weights_hash}{'.safetensors' if in_part else weights.suffix}"
    if target.exists():
        return target
    if isinstance(space.weights, Output):
        share(weights, target)
        return target
    if in_part:
        from wsi_assets.encoders.network import save_used_layers

        save_used_layers(blueprint, weights, target)
    else:
        shutil.copyfile(weights, target)
    keep_once(draft.artifact.store, target)
    return target


def _add_slide_weights(encoder: SlideEncoder | None, provenance: dict[str, Any], draft: Draft) -> str | None:
    """Put any slide encoder's weights into the model's folder, and return their name there."""
    if encoder is None:
        return None
    target = draft.folder / "slide_encoder.safetensors"
    if not target.exists():
        keep_once(draft.artifact.store, shutil.copyfile(encoder.weights_path, target))
    if cached_full_hash([target]) != provenance["slide_encoder"]["weights_hash"]:
        raise WsiAssetsError(f"The {encoder.plugin} has other weights now. Run `wsi-assets run --redo slide_features`.")
    return target.name


class BestModelStage(Stage[Json]):
    """The model of the sweep's member that is best on validation. It is deployed as `deployed_model` is."""

    name, per, group, main_file = "best_model", ExperimentScope, "scoring", MANIFEST
    tables = DeployedModelStage.tables

    experiment: Annotated[str, Called("its name")]
    selection: Output[SelectionStage]
    candidates: Annotated[Mapping[str, DeployedModelStage], Called("members")]

    @classmethod
    def of(cls, experiment: ExperimentScope) -> Self:
        candidates = {member.subject: DeployedModelStage.of(member) for member in experiment.members}
        return cls(experiment=experiment.subject, selection=experiment.output(SelectionStage.of), candidates=candidates)

    def passed_on(self) -> Mapping[str, str]:
        return self._winner().passed_on()

    def make(self, draft: Draft) -> Json:
        chosen = self.selection.summary()
        return self._winner().assemble(draft, chosen, member=chosen.deployed, best_of=len(self.candidates))

    def _winner(self) -> DeployedModelStage:
        return replace(self.candidates[str(self.selection.summary().deployed)], experiment=self.experiment)


def model_of(experiment: ExperimentScope) -> Output[DeployedModelStage] | Output[BestModelStage] | None:
    """Return what can be deployed under the experiment's name. An ensemble is only reported."""
    if not experiment.members:
        return experiment.output(DeployedModelStage.of)
    return experiment.output(BestModelStage.of) if experiment.settings.select == "best" else None
