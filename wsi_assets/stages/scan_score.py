"""Score one scan with one version of a model. An unusable scan gets a score too: its status and reason."""

from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch

from wsi_assets.bags.files import mean_feature, read_bag, read_checked_bag
from wsi_assets.bags.origins import read_provenance
from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.models.aggregator import Aggregator
from wsi_assets.models.checkpoints import cached_model
from wsi_assets.scoring.calibration import Floats
from wsi_assets.scoring.model_card import describe_features
from wsi_assets.scoring.model_folder import Member, ModelFolder
from wsi_assets.scoring.trust import Trust
from wsi_assets.stages.heatmap import draw
from wsi_assets.stages.orders import Bag, ScanInput, ScoreOrder
from wsi_assets.stages.sources import reading
from wsi_assets.stages.task import require_usable, unusable
from wsi_assets.store.artifacts import Draft, Summary


def make(order: ScoreOrder, draft: Draft) -> Summary:
    torch.set_num_threads(draft.cores)
    score = _score(order.scan, order.model)
    if order.heatmap and score["status"] == Status.OK:
        with suppress(UnusableSlideError):  # Damage to a coarse level must not cost the score.
            draw(order.heatmap, draft.folder, cores=draft.cores)
            score["heatmap"] = draft.artifact.path_in_study(order.heatmap.main_file)
    if order.first_scan and score["status"] == Status.OK:
        first = _score(order.first_scan, order.model)
        if first["status"] == Status.OK:
            score |= {
                "first_predicted": first["predicted"],
                "first_confidence": first["confidence"],
                "probability_change": score["probabilities"][first["predicted"]] - first["confidence"],
            }
    return {
        **order.columns,
        "experiment": order.model.experiment,
        "model_version": order.model.version,
        "model_key": order.model.key,
        "fingerprint": order.scan.file.fingerprint,
        "seen_in_training": order.model.has_seen(fingerprint=order.scan.file.fingerprint),
        "scored_at": datetime.now(UTC).isoformat(),
        **score,
    }


def _score(scan: ScanInput, model: ModelFolder) -> Summary:
    masked = scan.mask.summary() if scan.mask else {}
    measured = {name: masked.get(name) for name in ("source_mpp", "tissue_mm2")}
    networks, trust = _loaded(model.folder, model.key)
    try:
        if not scan.bags:
            reason = "The model was trained on features made elsewhere. Give it a bag made in the same way."
            raise UnusableSlideError(Status.UNSUPPORTED, reason)
        by_fold: list[Floats] = []
        last = None
        for network, member, bag in zip(networks, model.members, scan.bags, strict=True):
            if bag != last:
                features, last = _features(scan, bag), bag
                doubt = require_suited(bag.path, features.shape[1], member, model)
            if not by_fold:
                mean = mean_feature(features)
            by_fold.append(network.probabilities(features))
    except UnusableSlideError as error:
        return measured | unusable(error)
    patches = bag.features.summary().get("of_patches", len(features)) if bag.features else len(features)
    measured |= {"encoded_patches": len(features), "stopped_early": len(features) < patches}
    score = trust.score(model.classes, np.array(by_fold), mean, patches, doubt=doubt)
    return {"status": Status.OK, **measured, **score}


def _features(scan: ScanInput, bag: Bag) -> torch.Tensor:
    if bag.features:
        require_usable(bag.features.summary())
        return read_bag(bag.path)
    with reading(scan.file):
        return read_checked_bag(bag.path)


def require_suited(bag: Path, width: int, member: Member, model: ModelFolder) -> str | None:
    """Refuse features of another kind. Return a doubt where that cannot be told."""
    if (provenance := read_provenance(bag, width)) == member.provenance:
        return None
    if model.imported and provenance == {"width": member.provenance["width"]}:  # As it was trained on, by CLAM.
        return "The bag does not say which encoder made it."
    reason = (
        f"Its features are {describe_features(provenance)}. "
        f"The model takes only those that are {describe_features(member.provenance)}."
    )
    raise UnusableSlideError(Status.UNSUPPORTED, reason)


@lru_cache(maxsize=1)
def _loaded(folder: Path, key: str) -> tuple[list[Aggregator], Trust]:
    networks = [cached_model(folder / member.checkpoint, key) for member in ModelFolder.load(folder).members]
    return networks, Trust.load(folder)
