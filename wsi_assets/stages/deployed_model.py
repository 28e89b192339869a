"""Gather an experiment's folds, encoder and calibration into a folder that needs nothing else."""

import json
import shutil
from collections import Counter

from wsi_assets.encoders.weights import resolve
from wsi_assets.errors import Status, WsiAssetsError
from wsi_assets.scoring.model_card import write_card
from wsi_assets.scoring.model_folder import Member, ModelFolder, patient_hash
from wsi_assets.scoring.trust import TRUST_FILES, Trust
from wsi_assets.stages.experiment_inputs import read_inputs
from wsi_assets.stages.orders import FoldOrder, ModelOrder
from wsi_assets.store.artifacts import Draft, Summary
from wsi_assets.store.links import keep_weights, share


def make(order: ModelOrder, draft: Draft) -> Summary:
    inputs = read_inputs(order.inputs).filter(status=Status.OK.value).remove(part="external")
    members = [
        _add_member(order, fold, inputs.filter(fold=fold)["provenance"][0], draft)
        for fold in range(len(order.checkpoints))
    ]
    for name in TRUST_FILES:
        share(order.metrics.folder / name, draft.folder / name)
    model = ModelFolder(
        folder=draft.folder,
        key=draft.artifact.key,
        experiment=order.experiment,
        task="subtyping" if order.recipe.subtyping else "detection",
        classes=list(order.recipe.classes),
        class_of_value=dict(order.class_of_value),
        members=members,
        seen=sorted({*inputs["fingerprint"], *map(patient_hash, inputs["case_id"].unique()), *order.seen_by_encoder}),
    )
    model.save()
    calibration = Trust.load(draft.folder).calibration
    slides_per_class = Counter(inputs.unique("slide_id")["label"])
    tested = order.metrics.summary() | {"seen_patients": order.seen_patients}
    write_card(model, order.recipe, calibration, slides_per_class=slides_per_class, tested=tested)
    return {
        "classes": model.classes,
        "members": len(members),
        "temperature": calibration.temperature,
        "calibration_patients": calibration.patients,
    }


def _add_member(order: ModelOrder, fold: int, provenance_json: str, draft: Draft) -> Member:
    trained, checkpoint = (
        order.checkpoints[fold].folder / FoldOrder.main_file,
        draft.folder / f"fold_{fold}.safetensors",
    )
    shutil.copyfile(trained, checkpoint)
    shutil.copyfile(trained.with_suffix(".json"), checkpoint.with_suffix(".json"))
    provenance = json.loads(provenance_json)
    if (space := order.spaces[fold]) is None:
        return Member(checkpoint.name, provenance, None)
    blueprint, weights = resolve(space.encoder, space.weights_path)
    if blueprint.as_json() != provenance["encoder"]:
        raise WsiAssetsError(f"{weights} is no longer what made the features. Give the encoder its earlier weights.")
    kept = keep_weights(draft.artifact.store, weights, blueprint.weights_fingerprint)
    if not (own := draft.folder / f"encoder_{kept.name}").exists():
        share(kept, own)
    return Member(checkpoint.name, provenance, own.name)
