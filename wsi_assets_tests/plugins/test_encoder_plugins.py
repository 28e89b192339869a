import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import openslide
import pytest
import torch
from safetensors.torch import save_file

import wsi_assets
from wsi_assets.encoders.network import PatchNetwork
from wsi_assets.encoders.running import load_encoder
from wsi_assets.encoders.weights import resolve
from wsi_assets.engine.workers import perform
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.slides.synthetic import draw_patches
from wsi_assets_tests.support.studies import COMMAND, StudyFolder, cli

ROOT = Path(__file__).parents[2]
PLUGINS = """
import cv2
import torch
import wsi_assets

@wsi_assets.register_encoder("small", input_px=32, patch_px=224)
def small():
    return torch.nn.Sequential(torch.nn.Conv2d(3, 8, 5, 4), torch.nn.ReLU(), torch.nn.MaxPool2d(7), torch.nn.Flatten())

@wsi_assets.register_encoder("means", input_px=256, mean=(0, 0, 0), std=(1, 1, 1))
class Means(torch.nn.Module):
    def forward(self, images):
        return torch.tensor([[cv2.mean(plane.numpy())[0] for plane in image] for image in images.view(images.shape)])
"""
ONE = """import torch, wsi_assets
@wsi_assets.register_encoder({arguments})
def mine():
    return {network}
"""
POOLED = "torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 5))"


def with_plugins(study, source, encoder):
    (study / "mine.py").write_text(source)
    study.replace('encoder = "tiny"', f"encoder = {encoder}")
    (study / "study.toml").write_text('plugins = ["mine.py"]\n' + (study / "study.toml").read_text())
    return study


def space_of(folder, name, source, tables=""):
    (folder / "mine.py").write_text(source)
    (folder / "study.toml").write_text(f'plugins = "mine.py"\n{tables}')
    return Plan.of(folder).encoder(name).space


def install(folder, module, source):
    (folder / f"{module}-1.dist-info").mkdir(parents=True)
    (folder / f"{module}-1.dist-info/METADATA").write_text(f"Name: {module}\nVersion: 1\n")
    (folder / f"{module}-1.dist-info/entry_points.txt").write_text(f"[wsi_assets.plugins]\nany = {module}\n")
    (folder / module).mkdir()
    (folder / module / "__init__.py").write_text("from . import networks\n")
    (folder / module / "networks.py").write_text(source)


@pytest.fixture(scope="module")
def finished(finished_slide_study, tmp_path_factory):
    study = finished_slide_study.copy_to(tmp_path_factory.mktemp("plugins") / "study")
    with_plugins(study, PLUGINS, '["small", "means"]')
    study.first_run = study("run")
    return study


def test_plugins_are_swept_and_one_that_will_not_export_runs_in_pytorch_and_says_so(finished):
    assert finished.value("SELECT count(DISTINCT experiment) FROM predictions") == 2
    ((message, slides),) = finished.sql("SELECT message, count(*) FROM warnings WHERE kind = 'runtime' GROUP BY ALL")
    assert (message.startswith("plugin/means ran in PyTorch"), slides) == (True, 12)
    assert message in finished.first_run.err
    bag = wsi_assets.open_study(finished.folder).bag("main", "003", encoder="means")
    patch = openslide.OpenSlide(finished / "slides/003.tiff").read_region(bag.coords[2].tolist(), 0, (256, 256))
    np.testing.assert_allclose(bag.features[2], np.asarray(patch)[..., :3].mean(axis=(0, 1)) / 255, atol=1e-3)


def test_editing_one_of_two_in_a_file_makes_only_its_own_work_stale(finished, tmp_path):
    study = finished.copy_to(tmp_path / "moved")
    before = {task.artifact.key for task in Plan.of(finished.folder).tasks}
    study.replace("[0] for", "[0] * 2 for", "mine.py")
    stale = [task for task in Plan.of(study.folder).tasks if task.artifact.key not in before]
    assert {task.asset for task in stale} >= {"features/means", "fold_checkpoint", "deployed_model"}
    assert all("means" in task.asset + task.subject for task in stale)
    assert "changed: plug-in" in study("run", "--dry-run").out


def test_an_exported_model_names_its_plugin_and_needs_it_handed_over(finished, tmp_path, monkeypatch):
    assert "add --plugin mine.py" in finished("export", "--experiment", "exp__small", tmp_path / "model").err
    manifest = (tmp_path / "model/model.json").read_text()
    assert json.loads(manifest)["members"][0]["provenance"]["encoder"]["plugin"]["name"] == "small"
    assert "mine" not in manifest
    assert "`--plugin FILE`, with the encoder `small`" in (tmp_path / "model/MODEL_CARD.md").read_text()
    (tmp_path / "mine.py").write_text(f"{PLUGINS}\nif True: open('imported', 'w')")
    shutil.copy(tmp_path / "mine.py", tmp_path / "model")
    scan = ["score", finished / "slides/003.tiff", "--model", tmp_path / "model", "--preset", "bwh_biopsy", "--csv"]
    refused = subprocess.run([*COMMAND, *scan], cwd=tmp_path, capture_output=True, text=True)
    assert (refused.returncode, refused.stdout, refused.stderr.count("\n")) == (2, "", 1)
    assert "needs the encoder plug-in 'small'" in refused.stderr
    assert not (tmp_path / "imported").exists()

    (tmp_path / "theirs.py").write_text(PLUGINS.replace("[0] for", "[0] * 2 for"))
    monkeypatch.setattr("wsi_assets.plugins.finding._IMPORTED", {})  # As a new process would start.
    assert (
        cli(*scan, "--plugin", tmp_path / "theirs.py").out
        == finished(*scan[:2], "--experiment", "exp__small", *scan[4:]).out
        != ""
    )


def test_a_deployed_model_refuses_an_edited_plugin_and_draws_with_its_own(finished, tmp_path, monkeypatch):
    monkeypatch.setattr("wsi_assets.plugins.finding._IMPORTED", {})  # As a new process would start.
    study = finished.copy_to(tmp_path / "study")
    assert "by the exact method" in study("heatmap", "003", "--experiment", "exp__small").err
    study.replace("ReLU", "Tanh", "mine.py")
    assert "has changed" in study("score", study / "slides/003.tiff", "--experiment", "exp__small", code=2).err


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import torch\nimport absent_library\n", "No module named 'absent_library' (mine.py, line 2)"),
        ("def broken(:\n", "(mine.py, line 1)"),
        ("raise SystemExit(3)\n", "SystemExit"),
        ("import torch\n", "it registers nothing"),
        (ONE.format(arguments='"uni"', network=POOLED), "'uni' is a built-in encoder"),
        (ONE.format(arguments='"mine", std=(1, 0, 1)', network=POOLED), "three numbers above 0"),
        (ONE.format(arguments='"mine", reads="w.pt"', network=POOLED), "w.pt, which is not a file"),
        (ONE.format(arguments='"mien"', network=POOLED), "Did you mean 'mien'?"),
        (ONE.format(arguments='"mine"', network=POOLED) + ONE.format(arguments='"mine"', network=1), "Two plug-ins"),
        (ONE.format(arguments='"mine"', network="1 / 0"), "cannot be built: ZeroDivisionError"),
        (ONE.format(arguments='"mine"', network="None"), "should give a torch.nn.Module"),
        (ONE.format(arguments='"mine"', network="torch.nn.Linear(5, 5)"), "fails on images shaped [1, 3, 224, 224]"),
        (ONE.format(arguments='"mine"', network="torch.nn.AdaptiveAvgPool2d(1)"), "gives the shape [1, 3, 1, 1]"),
        (ONE.format(arguments='"mine"', network="torch.nn.Flatten(0, 2)"), "gives the shape [672, 224]"),
    ],
    ids=range(14),
)
def test_a_faulty_plugin_gets_one_message_before_any_work(tmp_path, source, message):
    (study := StudyFolder(tmp_path)).append('plugins = ["mine.py"]\n')
    study.append('cohorts.a = { labels = "labels.csv", slides = ".", encoders = ["mine"] }')
    (study / "labels.csv").write_text("case_id,slide_id\np,s\n")
    (study / "s.tiff").write_bytes(b"never read")
    (study / "mine.py").write_text(source)
    (line,) = study("run", code=2).err.splitlines()
    assert message in line
    assert not study.stored()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('plugins = ["absent.py"]', "absent.py is not a Python file that exists"),
        ('plugins = ["absent"]', "No module named 'absent'"),
        ('[compute]\nplugins = ["mine.py"]', "Move plugins to the top"),
    ],
)
def test_a_wrong_list_of_plugins_is_refused(tmp_path, text, message):
    (tmp_path / "study.toml").write_text(text)
    assert message in cli("status", "--study", tmp_path).err


def test_a_table_gives_a_plugin_other_weights_but_no_other_architecture(tmp_path):
    save_file({"2.weight": torch.ones(5, 3), "2.bias": torch.zeros(5)}, tmp_path / "good.safetensors")
    save_file({"2.weight": torch.ones(5, 3)}, tmp_path / "short.safetensors")
    source = ONE.format(arguments='"mine", mean=(0, 0, 0), std=(1, 1, 1)', network=POOLED)
    space = space_of(tmp_path, "mine", source, 'encoders.mine.weights = "good.safetensors"')
    features = PatchNetwork(*resolve(space.encoder, space.weights_path))(torch.full((1, 224, 224, 3), 51))
    np.testing.assert_allclose(features.detach(), np.full((1, 5), 0.6), atol=1e-4)
    for table, message in {'weights = "short.safetensors"': "has 2.bias", 'pooling = "default"': "no effect"}.items():
        with pytest.raises(wsi_assets.StudyError, match=message):
            space_of(tmp_path, "mine", source, f"encoders.mine.{table}")


def test_an_export_that_gives_other_features_is_not_used(tmp_path):
    source = """import torch, wsi_assets
@wsi_assets.register_encoder("mine", input_px=32, mean=(0, 0, 0), std=(1, 1, 1))
class Mine(torch.nn.Module):
    def forward(self, images):
        return images.mean((2, 3)) * (2 if torch.onnx.is_in_onnx_export() else 1)
"""
    encoder, pixels = load_encoder(space_of(tmp_path, "mine", source).encoder, None, cores=1), draw_patches(2, 32)
    assert "gives other features" in encoder.doubts["runtime"]
    np.testing.assert_allclose(encoder(pixels), pixels.mean(axis=(1, 2)) / 255, atol=1e-5)


def test_hidisc_trains_a_plugin(slide_study):
    with_plugins(slide_study, PLUGINS, '"tiny"')
    slide_study.append(
        '[encoders.ours]\nbase = "small"\nmethod = "hidisc"\ncohort = "main"\nhidisc.iterations = 2\n'
        "hidisc.batch_images = 32"
    )
    plan = Plan.of(slide_study.folder)
    for task in plan.tasks_of(["ours"]):
        perform(task)
    spaces, pixels = (plan.encoder(name).space for name in ("small", "ours")), torch.from_numpy(draw_patches(2, 32))
    start, trained = (PatchNetwork(*resolve(space.encoder, space.weights_path))(pixels) for space in spaces)
    assert 0 < (start - trained).norm() < start.norm() / 2


def test_an_installed_package_offers_encoders_and_a_broken_one_spoils_no_other(tmp_path, monkeypatch):
    install(tmp_path / "site", "lab_encoders", ONE.format(arguments='"labs", mpp=1', network=POOLED))
    install(tmp_path / "site", "broken_encoders", "import absent_library")
    monkeypatch.syspath_prepend(tmp_path / "site")
    (tmp_path / "study.toml").write_text("encoders.labs.overlap = 0.5")
    before = Plan.of(tmp_path).encoder("labs").space
    assert (before.tiling.mpp, before.tiling.overlap, PatchNetwork(*resolve(before.encoder)).width()) == (1, 0.5, 5)
    StudyFolder(tmp_path).replace("(3, 5)", "(3, 6)", "site/lab_encoders/networks.py")
    after = Plan.of(tmp_path).encoder("labs").space
    assert (after != before, PatchNetwork(*resolve(after.encoder)).width()) == (True, 6)
    with pytest.raises(wsi_assets.StudyError, match=r"no encoder 'lost'.* broken_encoders .*absent_library"):
        Plan.of(tmp_path).encoder("lost")


def test_status_imports_no_runtime_and_no_installed_plugin_that_the_study_does_not_use(slide_study, tmp_path):
    install(tmp_path / "site", "lab_encoders", PLUGINS)
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "status", "--study", slide_study.folder]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (ROOT, tmp_path / "site")))}
    timings = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in timings.splitlines()}
    assert "wsi_assets.pipeline.slide.features" in imported
    assert imported & {"torch", "cv2", "h5py", "onnxruntime", "lab_encoders"} == set()


def test_the_documented_conch_plugin_calls_its_package_as_the_authors_say(tmp_path, monkeypatch):
    """Their package and weights cannot be had in a test, so this stands in for the two calls of their README."""
    (tmp_path / "site/conch").mkdir(parents=True)
    (tmp_path / "site/conch/open_clip_custom.py").write_text("""import torch
class Model(torch.nn.Module):
    def encode_image(self, images, normalize=True, proj_contrast=True):
        assert (images.shape[1:], normalize, proj_contrast) == ((3, 448, 448), False, False)
        return images.mean((2, 3))
def create_model_from_pretrained(model_cfg, checkpoint_path):
    return Model(), None
""")
    monkeypatch.syspath_prepend(tmp_path / "site")
    source = (ROOT / "examples/conch_plugin.py").read_text()
    space = space_of(tmp_path, "conch", source)
    white = PatchNetwork(*resolve(space.encoder))(torch.full((1, 448, 448, 3), 255))
    np.testing.assert_allclose(white, [[1.9303, 2.0749, 2.1459]], atol=1e-3)  # White, as OpenAI's CLIP normalises it.
