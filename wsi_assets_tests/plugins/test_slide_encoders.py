import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import wsi_assets
from wsi_assets.encoders.network import PatchNetwork
from wsi_assets.encoders.plugged_in import pool
from wsi_assets.encoders.weights import resolve
from wsi_assets.errors import StudyError, WsiAssetsError
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.slides.patches import PatchBag
from wsi_assets_tests.support.studies import cli, write_slide

EXAMPLES = Path(__file__).parents[2] / "examples"
PLUGIN = """
import torch
import wsi_assets

@wsi_assets.register_slide_encoder("whole", patch_encoder="tiny")
class Whole(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor(2.0))

    def forward(self, features, coords, patch_size):
        return torch.cat([self.gain * features.mean(dim=0), coords.amax(dim=0) / patch_size / 100])
"""
TABLE = '[encoders.pooled]\nbase = "tiny"\nslide_encoder = "whole"\n'


def space_of(folder, name, source, tables):
    (folder / "mine.py").write_text(source)
    (folder / "study.toml").write_text(f'plugins = "mine.py"\n{tables}')
    return Plan.of(folder).encoder(name).space


def pooled(space, features, bag):
    return pool(space.slide_encoder.plugin, space.slide_encoder.weights_path, features, bag, "cpu")


def row_of(count, side_px):
    return PatchBag(np.round(7.4 + side_px * np.arange(count)[:, None] * [1, 0]).astype(np.int64), side_px, 0.26)


@pytest.fixture(scope="module")
def finished(finished_slide_study, tmp_path_factory):
    study = finished_slide_study.copy_to(tmp_path_factory.mktemp("slide_encoders") / "study")
    (study / "mine.py").write_text(PLUGIN)
    study.replace("[encoders.tiny]", f'plugins = ["mine.py"]\n{TABLE}[encoders.tiny]')
    study.replace('[experiments.exp]\ncohort = "main"\nencoder = "tiny"', '[experiments.exp]\ncohort = "main"')
    study.replace("[experiments.exp]", '[experiments.whole]\nencoder = "pooled"')
    inbox = study.add_inbox()
    study.replace('experiment = "exp"', 'experiment = "whole"')
    write_slide(inbox / "new.tiff", "sheets", seed=40)
    before = study.stored()
    study("run")
    study.made = study.stages_made_since(before)
    return study


def test_a_slides_row_is_the_modules_of_the_patch_features_that_were_stored_already(finished):
    patches, whole = (
        wsi_assets.open_study(finished.folder).bag("main", "003", encoder=one) for one in ("tiny", "pooled")
    )
    expected = [*2 * patches.features.mean(axis=0), *patches.coords.max(axis=0) / 256 / 100]
    np.testing.assert_allclose(whole.features, [expected], atol=1e-5)
    assert whole.coords is None
    assert "encoder,whole," in finished("list", "encoders", "--csv").out
    assert finished.made.count("features") == 1  # Only the scan's.
    assert finished.value("SELECT count(DISTINCT slide_id) FROM predictions WHERE experiment = 'whole'") == 12


def test_an_inbox_scores_by_it_counts_patches_and_draws_nothing(finished):
    rows = finished.sql(
        "SELECT scan_id, status, patches = encoded_patches, patches > 1, stopped_early, little_tissue, heatmap "
        "FROM scores ORDER BY scan_id"
    )
    assert rows == [("new", "ok", True, True, False, False, None)]
    assert "one row" in finished("heatmap", "003", "--experiment", "whole", code=2).err
    assert "lacked" not in "".join(finished("run")[1:])


def test_an_exported_model_holds_its_weights_and_scores_as_the_inbox_did(finished, tmp_path):
    assert "add --plugin mine.py" in finished("export", "--experiment", "whole", model := tmp_path / "model").err
    member = json.loads((model / "model.json").read_text())["members"][0]
    assert torch.load(model / member["slide_encoder_weights"]) == {"gain": 2}
    assert json.loads((model / "trust.json").read_text())["few_patches"] > 1  # Little tissue is still noticed.
    assert "one row for a slide by whole" in (model / "MODEL_CARD.md").read_text()
    scan = ["score", finished / "inbox/incoming/new.tiff", "--model", model, "--csv", "--plugin"]
    header, row = (line.split(",") for line in cli(*scan, finished / "mine.py").out.splitlines())
    expected = finished.value("SELECT confidence FROM scores WHERE scan_id = 'new'")
    assert float(row[header.index("confidence")]) == pytest.approx(expected, abs=1e-3)


def test_an_edit_makes_its_rows_stale_and_not_the_patches_features(finished, tmp_path):
    study = finished.copy_to(tmp_path / "moved")
    before = {task.artifact.key for task in Plan.of(study.folder).tasks}
    study.replace("/ 100", "/ 10", "mine.py")
    stale = {task.stage.name for task in Plan.of(study.folder).tasks if task.artifact.key not in before}
    assert stale >= {"slide_features", "fold_checkpoint", "deployed_model"}
    assert "features" not in stale
    study.replace("settle_seconds", "early_stop = true\nsettle_seconds")
    assert "slide encoder" in study("run", code=2).err


@pytest.mark.parametrize(
    ("name", "table", "told"),
    [
        ("pooled", 'base = "uni"\nslide_encoder = "whole"', 'Set base = "virchow"'),
        ("pooled", 'slide_encoder = "hole"', "no slide encoder 'hole'.*whole"),
        ("pooled", 'slide_encoder = "whole"\noverlap = 0.5', "do not overlap"),
        ("pooled", 'slide_encoder = "whole"\nmethod = "hidisc"\nfit_on = "fold"', "this study trains"),
        ("whole", 'base = "uni"', "Give it a table"),
    ],
)
def test_features_that_it_has_not_learnt_are_refused(tmp_path, name, table, told):
    with pytest.raises(StudyError, match=told):
        space_of(tmp_path, name, PLUGIN.replace('"tiny"', '"virchow"'), f"[encoders.pooled]\n{table}")


@pytest.mark.parametrize(
    ("result", "told", "stops_the_run"),
    [("features", r"shaped \[3, 4\]", True), ("{}", "a dict", True), ("features[9]", r"mine.py, line 12", False)],
)
def test_a_wrong_result_is_told_in_plain_words(tmp_path, result, told, stops_the_run):
    source = PLUGIN.replace('"tiny"', '"virchow"').replace("return torch", f"return {result}  # ")
    space = space_of(tmp_path, "pooled", source, '[encoders.pooled]\nslide_encoder = "whole"')
    with pytest.raises(WsiAssetsError, match=told) as raised:
        pooled(space, torch.ones(3, 4), row_of(3, 256))
    assert isinstance(raised.value, StudyError) == stops_the_run


class StandIn(torch.nn.Module):
    """It has the methods that TITAN's README and PRISM's card call."""

    def return_conch(self):
        return torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()), None

    def encode_slide_from_patch_features(self, features, coords, patch_size_lv0):
        return ((coords - coords.amin(dim=1)) // patch_size_lv0)[..., 0].float()

    def slide_representations(self, tile_embeddings):
        return {"image_embedding": tile_embeddings.sum(dim=1)}


def test_the_examples_run_on_stand_ins_and_titan_gets_a_cell_for_each_patch(tmp_path, monkeypatch):
    hub = SimpleNamespace(from_pretrained=lambda *_, **__: StandIn())
    monkeypatch.setitem(sys.modules, "transformers", SimpleNamespace(AutoModel=hub))
    tables = "encoders.titan.slide_encoder = 'titan'\nencoders.prism.slide_encoder = 'prism'"
    (tmp_path / "study.toml").write_text(f"plugins = {[str(path) for path in EXAMPLES.glob('*_plugin.py')]}\n{tables}")
    titan, prism = (Plan.of(tmp_path).encoder(name).space for name in ("titan", "prism"))
    assert (prism.encoder.hub_id, prism.tiling.patch_px, titan.tiling.patch_px) == ("paige-ai/Virchow", 224, 512)
    assert pooled(prism, torch.ones(3, 2), row_of(3, 224)).tolist() == [[3, 3]]
    assert PatchNetwork(*resolve(titan.encoder)).width() == 3
    assert pooled(titan, torch.ones(200, 3), row_of(200, 973.6)).tolist() == [list(range(200))]
