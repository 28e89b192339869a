"""The GPU's code, run where there is no GPU. It shows that tensors are in the right place, and nothing of CUDA."""

import os
import shutil
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from loky import ProcessPoolExecutor

from wsi_assets.bags.feature_bag import BagSet
from wsi_assets.bags.files import read_bag
from wsi_assets.engine.workers import perform
from wsi_assets.machine import CPU, repeatable
from wsi_assets.models.aggregator import build_model
from wsi_assets.models.catalog import MODELS
from wsi_assets.models.training import train
from wsi_assets.operations import probes
from wsi_assets.pipeline.experiment.heatmap import HeatmapStage
from wsi_assets.pipeline.plan.study import Plan, with_needs
from wsi_assets.recipes import ClamSettings, HeatmapSettings, ModelRecipe, NagcnSettings
from wsi_assets_tests.support import stand_in_gpu
from wsi_assets_tests.support.studies import SLIDE_STUDY, StudyFolder, draw_bag, write_slide

TASKS = {
    "subtyping": ({"classes": ("a", "b")}, [0, 1, 0, 1]),
    "detection": ({"classes": ("a", "b"), "subtyping": False}, [0, 1, 0, 1]),
    "ordinal": ({"classes": ("1", "2", "3"), "outcome": "ordinal"}, [0, 1, 2, 1]),
    "regression": ({"classes": (), "outcome": "regression"}, [0.5, 2, 1, 3]),
    "survival": ({"classes": (), "outcome": "survival"}, [[5, 1], [9, 0], [5, 1], [2, 1]]),
}
DEVICES = [
    "stand-in",
    pytest.param("cuda:0", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no GPU.")),
]


@pytest.fixture(scope="module", params=DEVICES)
def on_gpu(request):
    """Calls a function of this file in another process, with the device as its first argument."""
    is_real = request.param != "stand-in"
    staying = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e15"}  # loky would take the imports for a leak, and start again.
    with ProcessPoolExecutor(1, initializer=None if is_real else stand_in_gpu.register, env=staying) as pool:
        yield lambda work, *more: pool.submit(work, request.param if is_real else stand_in_gpu.GPU, *more).result()
        pool.shutdown(kill_workers=True)  # PyTorch takes seconds to exit.


def mix_devices(gpu):
    torch.ones(2, device=gpu) + torch.ones(2)


def test_the_device_refuses_mixed_tensors(on_gpu):
    with pytest.raises(RuntimeError, match="same device"):
        on_gpu(mix_devices)


def trained_outputs(gpu, folder, name, task, how):
    """Return what the model gives after training on the CPU, and on the device."""
    stated, targets = TASKS[task]
    training = MODELS[name].training({"recipe": how, "max_epochs": 1, "hidden_width": 16, "weighted_sampling": False})
    clam, nagcn = ClamSettings(clustering="outcome" not in stated), NagcnSettings(words=2, slots=3, averaged=True)
    recipe = ModelRecipe(model=name, training=training, clam=clam, nagcn=nagcn, **stated)

    def outputs(device):
        torch.manual_seed(0)
        bags = BagSet(
            [[folder / f"{number}.pt"] for number in range(4)], np.array(targets, float), budget_bytes=1 << 20
        )
        model = build_model(16, recipe)
        if name == "nagcn":
            model.codebook.copy_(torch.eye(16)[:2] * 5)
        with repeatable(device), patch("wsi_assets.models.training._FEWEST_STEPS", 2):
            train(model.to(device), bags, bags, rng=np.random.default_rng(0), on_epoch=lambda _: None)
            return model.scaled(model.predict_all(bags))

    return outputs(CPU), outputs(gpu)


@pytest.mark.parametrize("name", MODELS)
def test_every_model_trains_for_every_task_as_on_the_cpu(on_gpu, tmp_path, name):
    write_bags(tmp_path, long=False)
    for task, how in settings_of(name):
        expected, found = on_gpu(trained_outputs, tmp_path, name, task, how)
        np.testing.assert_allclose(found, expected, atol=0.02, err_msg=f"{task}, {how}")


def test_transmils_landmarks_are_repeatable(on_gpu, tmp_path):
    write_bags(tmp_path, long=True)
    np.testing.assert_allclose(*on_gpu(trained_outputs, tmp_path, "transmil", "subtyping", "paper"), atol=1e-4)


def write_bags(tmp_path, *, long):
    for number in range(4):
        torch.save(
            torch.cat([draw_bag(number % 2, number + 4 * more) for more in range(20 if long and not number else 1)]),
            tmp_path / f"{number}.pt",
        )


def settings_of(name):
    tasks = ["subtyping", "detection"] if MODELS[name].only_classes else TASKS
    return [*((task, "batched") for task in tasks), ("subtyping", "tuned")]


def test_doctors_step_of_training_agrees_with_the_cpu(on_gpu):
    assert on_gpu(probes.training_step_error) < 1e-3


def make_all(gpu, folder, cache):
    os.environ["WSI_ASSETS_CACHE"] = cache
    experiment = Plan.of(folder).experiment("exp")
    heatmap = experiment.plan(HeatmapStage.of(experiment, experiment.slides[0], HeatmapSettings(overlap=0.5, top=1)))
    wanted = [task for task in Plan.of(folder).tasks if task.stage.uses_gpu()]
    with patch("wsi_assets.hidisc.training.has_bfloat16", lambda _: False):  # The stand-in has no autocast.
        for task in (tasks := with_needs([*wanted, heatmap.task])):
            perform(replace(task, device=gpu if task.stage.uses_gpu() else CPU))
    return {task.stage.name: (task.output.path, task.output.metadata()) for task in tasks if task.stage.uses_gpu()}


def test_a_study_encodes_pretrains_votes_and_draws_there(on_gpu, tmp_path, tiny_weights):
    study, patterns = StudyFolder(tmp_path), ["glands", "sheets"] * 2
    shutil.copy(tiny_weights, study / "tiny.safetensors")
    for number, pattern in enumerate(patterns):
        write_slide(study / f"slides/{number}.tiff", pattern, seed=number)
    rows = [f"p{number},{number},{pattern}\n" for number, pattern in enumerate(patterns)]
    (study / "labels.csv").write_text("".join(["case_id,slide_id,label\n", *rows]))
    (study / "study.toml").write_text(
        SLIDE_STUDY.replace("val = 0.2", "val = 0").replace('encoder = "tiny"', 'encoder = "own"')
        + """allow_seen_patients = true
[encoders.own]
base = "tiny"
method = "hidisc"
cohort = "main"
hidisc = { iterations = 1, batch_images = 16, augmentation_probability = 0.9, colour_jitter = 0.2 }
"""
    )
    made = on_gpu(make_all, study.folder, os.environ["WSI_ASSETS_CACHE"])
    assert set(made) == {"hidisc_encoder", "hidisc_embeddings", "fold_checkpoint", "knn_metrics", "heatmap"}
    assert [stored.warnings for _, stored in made.values()] == [{}] * len(made)
    path, stored = made["hidisc_embeddings"]
    assert stored.summary["runtime"] in {"torch standin float32", "torch cuda float32"}
    features = read_bag(path)
    on_cpu = next(task for task in Plan.of(study.folder).tasks if task.output.path == path)
    perform(replace(on_cpu, device=CPU, redo=True))
    assert on_cpu.output.summary().runtime == "onnxruntime cpu float32"
    np.testing.assert_allclose(features, read_bag(path), atol=1e-4)
