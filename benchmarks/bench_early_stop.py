"""Scoring 10,000 patches with and without `early_stop`, and how often the two give the same class."""

import cv2
import numpy as np
import torch
from common import COMMAND, call, fresh_study, watch, write_study
from glas_layouts import big_slide, fields, layouts_study

from wsi_assets import open_study
from wsi_assets.models.aggregator import load_model
from wsi_assets.operations.opening import open_live_study
from wsi_assets.pipeline.scan.scope import sample_until_stable
from wsi_assets.slides.patches import PatchBag

SIDE, SLIDES = 100, 200

call(trained := layouts_study(), "run", quietly=True)
call(encoded_fields := write_study("glas"), "run", quietly=True)
model = open_live_study(trained).versions("glas").load(1)


def agreement():
    """Lay held-out patients' real features out in blobs, with the malignant share running from 0 to 1."""
    study = open_study(encoded_fields)
    by_class = [
        [study.bag("glas", row.slide_id).features for row in own] for own in fields(held_out_only=True).values()
    ]
    networks = [load_model(model.folder / member.checkpoint) for member in model.members]
    bag, rng = PatchBag(np.argwhere(np.ones((SIDE, SIDE))) * 256, 256, 0.5), np.random.default_rng(0)

    def classify(features):
        return np.mean([one.prediction(torch.from_numpy(features)) for one in networks], axis=0).argmax()

    same, encoded, classes = [], [], []
    for share in np.linspace(0, 1, SLIDES):
        blobs = cv2.resize(rng.normal(size=(8, 8)), (SIDE, SIDE), interpolation=cv2.INTER_CUBIC).ravel()
        pools = [np.concatenate([own[index] for index in rng.choice(len(own), 6)]) for own in by_class]
        benign, malignant = (pool[rng.integers(len(pool), size=len(bag))] for pool in pools)
        features = np.where((blobs < np.quantile(blobs, share))[:, None], malignant, benign)
        _, sample = sample_until_stable(bag, features.__getitem__, classify)
        classes.append(classify(features))
        same.append(classify(sample) == classes[-1])
        encoded.append(len(sample))
    print(f"The same class on {sum(same)} of {SLIDES} mixed slides, of which {sum(classes)} are called malignant.")
    print(f"Patches encoded: median {np.median(encoded):.0f}, mean {np.mean(encoded):.0f}.", flush=True)


def seconds_to_score(early_stop):
    inbox = f"folder = 'inbox', model_folder = '{model.folder}', settle_seconds = 0, early_stop = {early_stop}"
    study = fresh_study("early_stop", f"inboxes.scans = {{ {inbox} }}")
    (study / "inbox").mkdir()
    (study / "inbox/scan.tiff").symlink_to(big_slide(42, 42, "malignant").resolve())
    seconds, _ = watch([*COMMAND, "run", "--study", study])
    call(study, "sql", "SELECT predicted, confidence, patches, encoded_patches FROM scores")
    return seconds


agreement()
quick, slow = seconds_to_score("true"), seconds_to_score("false")
print(f"A whole `run`: {quick:.0f} s with early_stop, and {slow:.0f} s without. Ratio {slow / quick:.1f}.")
