"""Encode only as much of a scan as one model needs to settle on a class."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import torch

from wsi_assets.encoders.encoder import Features
from wsi_assets.encoders.streaming import encode_patches
from wsi_assets.models.checkpoints import cached_model
from wsi_assets.scoring.patch_sampling import Indices, sample_until_stable
from wsi_assets.stages.features import prepare, save
from wsi_assets.stages.orders import SampleOrder
from wsi_assets.stages.sources import open_source, reading
from wsi_assets.store.artifacts import Draft, Summary


def make(order: SampleOrder, draft: Draft) -> Summary:
    torch.set_num_threads(draft.cores)
    bag, encoder, provenance = prepare(order)
    networks = [cached_model(order.model.folder / member.checkpoint, order.model.key) for member in order.model.members]
    encoded = 0

    def encode(indices: Indices) -> Features:
        nonlocal encoded
        features = []
        some = replace(bag, coords=bag.coords[indices])
        with closing(encode_patches(slide, some, encoder, cores=draft.cores)) as batches:
            for batch in batches:
                features.append(batch)
                draft.report((encoded := encoded + len(batch)) / len(bag))
        return np.concatenate(features)

    def classify(features: Features) -> int:
        return int(np.mean([one.probabilities(torch.from_numpy(features)) for one in networks], axis=0).argmax())

    with reading(order.slide), open_source(order.slide) as slide:
        chosen, features = sample_until_stable(bag, encode, classify)
    sample = replace(bag, coords=bag.coords[chosen])
    return save(sample, [features], encoder, provenance, draft) | {"of_patches": len(bag)}
