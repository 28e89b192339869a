"""Encode a slide's patches, and save the features with their coordinates and provenance."""

import json
from collections.abc import Iterable
from contextlib import closing
from functools import lru_cache
from typing import Any

import h5py
import numpy as np

from wsi_assets.digests import digest
from wsi_assets.encoders.catalog import EncoderSpec
from wsi_assets.encoders.encoder import Encoder, Features
from wsi_assets.encoders.loading import load_encoder
from wsi_assets.encoders.streaming import encode_patches
from wsi_assets.encoders.weights import provenance_of
from wsi_assets.errors import Status, WsiAssetsError
from wsi_assets.slides.patch_bag import PatchBag
from wsi_assets.stages import machine
from wsi_assets.stages.orders import FeaturesOrder, PatchOrder, SourceFile
from wsi_assets.stages.sources import open_source, reading
from wsi_assets.stages.task import require_usable
from wsi_assets.store.artifacts import Artifact, Draft, Summary
from wsi_assets.store.ledger import read_ledger, write_ledger
from wsi_assets.store.links import share


def make(order: FeaturesOrder, draft: Draft) -> Summary:
    bag, encoder, provenance = prepare(order)
    # A new preset or source_mpp leaves most slides with the very same patches. Those are not encoded again.
    pixels = digest(
        order.version, order.slide.fingerprint, bag.coords.tolist(), bag.side_px, bag.source_mpp, provenance
    )
    ledger = draft.artifact.store / "encoded" / pixels[:2] / f"{pixels}.json"
    twin = Artifact(draft.artifact.store, order.stage, read_ledger(ledger).get("key", draft.artifact.key))
    if record := twin.record():
        share(twin.folder / order.main_file, draft.folder / order.main_file)
        return record.summary
    with (
        reading(order.slide),
        open_source(order.slide) as slide,
        closing(encode_patches(slide, bag, encoder, cores=draft.cores)) as batches,
    ):
        summary = save(bag, batches, encoder, provenance, draft)
    write_ledger(ledger, {"key": draft.artifact.key})
    return summary


def prepare(order: FeaturesOrder) -> tuple[PatchBag, Encoder, dict[str, Any]]:
    """Return the patches, their encoder, and the provenance that its features will have."""
    require_usable(cut := order.patch_bag.summary())
    encoder = _loaded(order.encoder, order.weights)
    provenance = provenance_of(encoder.blueprint, order.tiling, order.encoder.precision)
    bag = PatchBag.load(order.patch_bag.folder / PatchOrder.main_file)
    return bag, encoder, provenance | ({} if cut["resampled"] else {"resampled": False})


def save(
    bag: PatchBag, batches: Iterable[Features], encoder: Encoder, provenance: dict[str, Any], draft: Draft
) -> Summary:
    with h5py.File(draft.folder / FeaturesOrder.main_file, "w", locking=False) as file:
        bag.write_into(file)
        file.attrs["provenance"] = json.dumps(provenance)
        done = 0
        for batch in batches:
            if not np.isfinite(batch).all():
                raise WsiAssetsError(f"The encoder gave NaN or infinite features on {encoder.runtime}.")
            if done == 0:
                features = file.create_dataset("features", (len(bag), batch.shape[1]), np.float32)
            features[done : done + len(batch)] = batch
            done += len(batch)
            draft.report(done / len(bag))
    return {
        "status": Status.OK,
        "patches": len(bag),
        "runtime": encoder.runtime,
        "fallback": encoder.fallback,
        "provenance": {**provenance, "width": batch.shape[1]},
    }


@lru_cache(maxsize=1)
def _loaded(spec: EncoderSpec, weights: SourceFile | None) -> Encoder:
    return load_encoder(spec, weights.path if weights else None, cores=machine.cores())
