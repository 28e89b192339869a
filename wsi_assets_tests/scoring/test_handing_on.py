"""What is handed on lets nobody confirm a patient, and its own lab can still check for leaks."""

import hashlib
import json

import numpy as np
import pytest
import torch

import wsi_assets
from wsi_assets.scoring.trust import Novelty
from wsi_assets_tests.released.test_promises import unpacked
from wsi_assets_tests.support.studies import draw_bag

STARTED = """
[experiments.started]
cohort = "main"
init_from = "model"
"""


def confirmed(folder, patients, files):
    """Return the guesses that an outsider who knows this code could confirm from any file in the folder."""
    guesses = {name: json.dumps(["patient", name]).encode() for name in patients}
    guesses |= {file.name: file.stat().st_size.to_bytes(8) + file.read_bytes() for file in files}
    held = b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())
    return [name for name, text in guesses.items() if hashlib.sha256(text).hexdigest()[:32].encode() in held]


def test_an_export_knows_its_patients_only_under_its_own_secret(bag_study, tmp_path, monkeypatch):
    monkeypatch.setenv("WSI_ASSETS_SECRET_FILE", str(secret := tmp_path / "lab/secret"))
    bag_study("export", "--experiment", "exp", model := bag_study / "model")
    guesses = [f"p{number}" for number in range(48)], list((bag_study / "bags").iterdir())
    assert len(confirmed(bag_study / "store/models", *guesses)) == 96  # The guesses are sound.
    assert confirmed(model, *guesses) == []
    assert secret.stat().st_mode & 0o077 == 0
    assert not any(secret.read_bytes().strip() in file.read_bytes() for file in model.iterdir())

    torch.save(draw_bag(0, 500), new := tmp_path / "new.pt")
    bag_study.append(STARTED)
    bags = [bag_study / "bags/s3.pt", new]
    assert wsi_assets.score(*bags, model=model)["seen_in_training"].to_list() == [True, False]
    assert "trained on 48 of the tested patients" in bag_study("run", "--dry-run", code=2).err

    monkeypatch.setenv("WSI_ASSETS_SECRET_FILE", str(tmp_path / "another"))
    assert wsi_assets.score(*bags, model=model)["seen_in_training"].to_list() == [None, None]
    assert "allow_seen_patients" in bag_study("run", "--dry-run", code=2).err
    # The study's own model needs no secret, so a study can move to another machine.
    assert wsi_assets.Study(bag_study.folder).score(*bags, experiment="exp")["seen_in_training"].to_list() == [
        True,
        False,
    ]


@pytest.mark.parametrize("number", [1, 2])
def test_an_earlier_releases_model_and_its_hidisc_weights_are_sealed_on_export(number, tmp_path):
    study, model = unpacked(number, tmp_path), tmp_path / "words"
    guesses = [f"p{number}" for number in range(8)], list((study / "slides").iterdir())
    assert confirmed(study / "store/hidisc_encoder", *guesses)
    assert "cannot tell a scan that is unlike" in study("export", "--experiment", "words", model).err
    assert confirmed(model, *guesses) == []
    scan, options = study / "slides/001.tiff", {"preset": "bwh_biopsy"}
    own, exported = (
        wsi_assets.Study(study.folder).score(scan, experiment="words", **options),
        wsi_assets.score(scan, model=model, **options),
    )
    assert exported["p_sheets"].item() == pytest.approx(own["p_sheets"].item(), abs=1e-6)
    assert (exported["seen_in_training"].item(), exported["novelty"].item()) == (True, None)


def test_the_novelty_does_not_span_its_training_slides():
    slides = np.random.default_rng(0).normal(size=(120, 256))
    novelty = Novelty.fit(slides[:60], list(map(str, range(60))))
    axes, sizes, _ = np.linalg.svd(novelty.spread)
    beyond_span = np.linalg.norm((slides - novelty.centre) @ axes[:, sizes < sizes[-1] * 1.000001], axis=1)
    assert beyond_span[:60].min() > beyond_span[60:].mean() / 2
