"""The demo as it is, and a small one whose untrained encoder cannot be expected to be right."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest

from wsi_assets.cli import demo as cohorts
from wsi_assets.cli.demo import Specimen
from wsi_assets.cli.starting import write_template
from wsi_assets_tests.support.studies import COMMAND, StudyFolder, cli

SMALL = {
    "_PATIENTS": 14,
    "_EXTERNAL_PATIENTS": 2,
    "_ARCHIVED_PATIENTS": 2,
    "_MPP": 1.0,
    "_OTHER_SCANNERS_MPP": 0.8,
    "_LARGE_UM": (900, 700),
}


@pytest.mark.history
def test_a_small_demo_shows_subtypes_survival_and_both_inboxes(tmp_path, tiny_weights, monkeypatch):
    for name, value in SMALL.items():
        monkeypatch.setattr(cohorts, name, value)
    study = StudyFolder(write_template(tmp_path / "my demo", "demo").parent)
    tiny = f"architecture = 'test_resnet'\nweights = '{tiny_weights}'\n"
    study.replace('base = "timm/resnet18.a1_in1k"\npooling = "stage3_mean"\n', tiny)
    study.replace("patch_px = 64", "patch_px = 128")
    study.replace("folds = 3", "folds = 2")
    whole = (study / "study.toml").read_text()
    (study / "study.toml").write_text(
        re.sub(r"(?s)\[(\w+.rivals|\w+.hidisc|\w+.synthetic_archive).*?\n\n|covariates = .*?\n", "", whole)
    )

    code, out, err = cli("demo", study.folder)
    assert code == 0, err
    assert "Its slides and patients are synthetic" in out
    assert "AUC on the test set of synthetic, over 2 folds, with 1 slide excluded:" in out
    c_index = study.value("SELECT pooled FROM headline_metrics WHERE experiment = 'survival' AND part = 'test'")
    assert re.search(rf"(?m)^survival .* {c_index:.3f} ", out)
    scored = study.sql("SELECT inbox, count(*) FROM scores WHERE status = 'ok' GROUP BY ALL ORDER BY ALL")
    assert scored == [("3dhistech", 1), ("bwh_biopsy", 2)]
    assert study.value("SELECT label FROM rescan_agreement") == "glands"
    assert study.value("SELECT slide_id FROM annotation_metrics") == "synthetic_101"
    assert study.value("SELECT scans FROM case_scores WHERE case_id = 'synthetic_B1'") == 2
    assert re.search(r"synthetic_blank +no tissue", study("sql", "review_queue").out)
    assert "patient_07,synthetic_07,glands" in (study / "labels.csv").read_text()  # Odd patients have sheets.

    (report,) = re.findall(r"file://(\S+)", out)
    assert Path(unquote(report)).is_file()
    view, ui, copy, query = (shlex.split(line) for line in re.findall(r"(?m)^ +((?!file:)\S.*--study .*|cp .*)", out))
    assert (view[1:], ui[1:]) == (["view", "--study", str(study.folder)], ["ui", "--study", str(study.folder)])
    assert Path(shutil.copy(*copy[1:])).parent == study / "inbox/bwh_biopsy"
    assert "synthetic_B1_core1" in cli(*query[1:]).out

    (study / "study.toml").write_text(whole)
    planned = study("run", "--dry-run").out
    assert all(name in planned for name in ("rivals__nagcn", "hidisc_encoder", "survival__covariates_only"))


@pytest.mark.real_demo
def test_the_real_demo_learns_its_synthetic_subtypes_and_scores_its_scans(tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "LOKY_"))}
    subprocess.run([*COMMAND, "demo", tmp_path / "demo"], env=environment, check=True)
    study = StudyFolder(tmp_path / "demo")
    aucs = dict(study.sql("SELECT experiment, pooled FROM headline_metrics WHERE part = 'test' AND metric = 'auc'"))
    assert aucs.keys() == {"subtype", "rivals__nagcn", "rivals__mean_pool", "hidisc"}
    assert min(aucs.values()) > 0.8
    assert study.sql("SELECT status, count(*) FROM scores GROUP BY ALL") == [("ok", 3)]
    assert "Nothing to do" in study("status").out


def test_the_demo_leaves_a_folder_of_other_files_alone(tmp_path):
    (tmp_path / "study.toml").write_text("# Mine")
    finished = cli("demo", tmp_path)
    assert (finished.code, "holds other files" in finished.err) == (2, True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["# Mine"]


@pytest.mark.parametrize("subtype", ["glands", "sheets"])
def test_a_second_scan_shows_the_same_specimen(subtype):
    def red(seed, mpp):
        pixels = Specimen(seed=seed, subtype=subtype, size_um=(300, 220), lymphocytes=0.5).scan(mpp)
        return pixels[:: int(2 / mpp), :: int(2 / mpp), 0].ravel()

    same, other = (np.corrcoef(red(1, 0.5), red(seed, 0.25))[0, 1] for seed in (1, 2))
    assert other < 0.5 < 0.9 < same
