"""Follow each recipe of the manual from its own page, on tiny synthetic inputs and with a tiny encoder."""

import contextlib
import csv
import io
import os
import re
import shlex
import shutil
import subprocess
from functools import partial
from pathlib import Path
from unittest.mock import patch

import dagster as dg
import h5py
import numpy as np
import pytest
import torch
import yaml
from PIL import Image

import wsi_assets
from wsi_assets_tests.cli.test_import_model import clam_state
from wsi_assets_tests.support.host import materialise
from wsi_assets_tests.support.outcomes import bag_of
from wsi_assets_tests.support.slurm import one_node
from wsi_assets_tests.support.studies import StudyFolder, cli, draw_bag, write_slide

pytestmark = pytest.mark.slow
DOCS = Path(__file__).parents[1] / "docs"
TINY = """
[encoders.resnet50_a1]
architecture = "test_resnet"
weights = "tiny.safetensors"
pooling = "default"
input_px = 64
"""
"""It stands in for the default encoder."""
BRIEFLY = "max_epochs = 2, hidden_width = 16, learning_rate = 3e-2"
SHORT_TRAINING = ('recipe = "batched"', f'recipe = "batched", {BRIEFLY}')
TWO_FOLDS = ('cohort = "main"', 'cohort = "main"\nsplits = { scheme = "kfold", folds = 2, val = 0.2 }')
NOT_TYPED = ("pip ", "sudo ", "wsi-assets view")
"""These install, or serve until they are stopped. The viewer and the service have tests of their own."""
PATTERNS = {"LUAD": "glands", "LUSC": "sheets"}
SLIDES = {f"{number:03}": ("LUAD", "LUSC")[number % 2] for number in range(1, 11)}
OF_TRIDENT = {"patch_size": 256, "patch_size_level0": 256, "level0_magnification": 20, "target_magnification": 20}


def blocks(page, section="", local=()):
    """Return each block's language and text. `local` holds pairs of the page's words and this machine's."""
    text = (DOCS / f"{page}.md").read_text(encoding="utf-8")
    (text,) = [part for part in text.split("\n## ") if part.startswith(section)] if section else [text]
    for theirs, ours in local:
        assert theirs in text
        text = text.replace(theirs, ours)
    return re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL)


def follow(steps, study, sheets=()):
    """Do as a reader would, and return what each command printed. Each sheet is saved under the page's own header."""
    printed, sheets = {}, iter(sheets)
    with contextlib.chdir(study.folder), patch("wsi_assets.reports.paper.print_figures"):  # Drawing takes seconds.
        for language, text in steps:
            if language == "toml":
                study.append(f"\n{text}")
            elif language == "csv":
                name, rows = next(sheets)
                write_sheet(study / name, rows, text.partition("\n")[0].split(","))
            elif language == "console":
                lines = (line for line in text.split("$ ")[1:] if not line.startswith(NOT_TYPED))
                printed |= {line.strip(): typed(line) for line in lines}
    return printed


def typed(line):
    program, *words = shlex.split(line.partition("| sudo")[0], comments=True)
    if program != "wsi-assets":
        return subprocess.run(line, shell=True, check=True, capture_output=True, text=True).stdout
    files = (sorted(Path().glob(word)) if word.endswith(".pt") else [word] for word in words)
    finished = cli(*(one for own in files for one in own), *["--csv"] * (words[0] in {"sql", "score"}))
    assert finished.code == 0, f"{line}\n{finished.err}"
    return finished.out if words[0] in {"sql", "score"} else finished.out + finished.err


def answer(printed, words):
    """Return the rows that the last command with these words printed."""
    return list(csv.DictReader(io.StringIO([text for line, text in printed.items() if words in line][-1])))


def write_sheet(path, rows, header=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, header or list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def write_bags(folder, bags):
    folder.mkdir(parents=True)
    for name, bag in bags.items():
        torch.save(bag, folder / f"{name}.pt")


def write_hdf5(path, holder, attributes, **datasets):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.update(datasets)
        file[holder].attrs.update(attributes)


@pytest.fixture(scope="module")
def first_study(tmp_path_factory, tiny_weights):
    study = StudyFolder(tmp_path_factory.mktemp("first"))
    shutil.copy(tiny_weights, study / "tiny.safetensors")
    study.append(TINY)
    for name, label in SLIDES.items():
        write_slide(study / f"slides/{name}.svs", PATTERNS[label], seed=int(name))
    write_slide(study / "new.svs", "sheets", seed=77)
    rows = [{"case_id": f"p{name}", "slide_id": name, "label": label} for name, label in SLIDES.items()]
    study.printed = follow(blocks("first-study", local=[SHORT_TRAINING]), study, [("labels.csv", rows)])
    return study


@pytest.fixture
def study(first_study, tmp_path):
    return first_study.copy_to(tmp_path / "study")


def test_a_first_study(first_study):
    printed = first_study.printed
    results = {row["experiment"]: row for row in answer(printed, "leaderboard")}
    assert {(row["folds"], row["patients"]) for row in results.values()} == {("5", "10")}
    assert results.keys() == {"baseline", "simple"}
    (again,) = (text for line, text in printed.items() if "encodes no slide again" in line)
    assert "5 fold_checkpoint" in again
    assert "features" not in again
    assert (first_study / "reports/index.html").exists()
    assert list(first_study.folder.glob("reports/heatmaps/007*/heatmap.png"))
    (own,), (colleagues,) = answer(printed, "new.svs --experiment"), answer(printed, "new.svs --model")
    assert (own["status"], own["p_LUSC"]) == ("ok", colleagues["p_LUSC"])


def test_a_biomarker_paper(tmp_path):
    """The image shows TP53, which is commoner in one subtype, and nothing of EGFR."""
    study, rng, rows = StudyFolder(tmp_path), np.random.default_rng(0), []
    for number in range(84):
        mutant = number % 2
        rows.append(
            {
                "case_id": f"p{number}",
                "slide_id": f"s{number}",
                "site": f"site{number // 12}",
                "TP53": ("wildtype", "mutant")[mutant],
                "EGFR": ("wildtype", "mutant")[number // 2 % 2],
                "subtype": ("LUAD", "LUSC")[mutant ^ (number % 7 == 0)],
                "sex": rng.choice(["f", "m"]),
            }
        )
    for folder, numbers in (("features", range(60)), ("other_features", range(60, 84))):
        write_bags(study / folder, {f"s{number}": draw_bag(number % 2, number) for number in numbers})
    write_sheet(study / "other_labels.csv", rows[60:])
    by_site = 'select = "best"', 'select = "best"\nsplits = { scheme = "kfold", folds = 2, group_by = "site" }'
    printed = follow(blocks("biomarker-paper", local=[SHORT_TRAINING, by_site]), study, [("labels.csv", rows[:60])])

    found = {(row["target"], row["cohort"]): float(row["q_value"]) < 0.05 for row in answer(printed, "panel_metrics")}
    assert found == {
        (gene, cohort): gene == "tp53" for gene in ("tp53", "egfr") for cohort in ("main", "other_hospital")
    }
    assert {row["held_out"] for row in answer(printed, "headline_metrics")} == {"site"}
    assert {row["cohort"]: float(row["chance"]) for row in answer(printed, "site_signal")}["main"] == 0.2
    assert {row["column"] for row in answer(printed, "confounder_metrics")} == {"subtype"}
    paper = {path.name for path in (study / "manuscript/experiments/genes__TP53__best").iterdir()}
    assert paper == {"methods.md", "results.md", "references.bib", "figures", "tables", "tripod_ai.md"}


def test_a_prognostic_paper(tmp_path):
    """The image shows a severity that shortens life, and age and stage mean nothing."""
    study, rng, rows, bags = StudyFolder(tmp_path), np.random.default_rng(0), [], {}
    for number in range(80):
        severity = rng.normal()
        death, lost = rng.exponential(1500 * np.exp(-2.5 * severity)), rng.uniform(1500, 4000)
        bags[f"s{number}"] = bag_of(2 * severity, number)
        outcome = {"os_days": round(min(death, lost)), "os_event": int(death < lost)}
        clinical = {"age": rng.integers(40, 80), "stage": rng.choice(["I", "III"]), "sex": "fm"[number % 2]}
        rows.append({"case_id": f"p{number}", "slide_id": f"s{number}", "site": "north"} | outcome | clinical)
    write_bags(study / "features", bags)
    local = [TWO_FOLDS, ('"abmil"', f'"abmil"\ntraining = {{ {BRIEFLY} }}')]
    printed = follow(blocks("prognostic-paper", local=local), study, [("labels.csv", rows)])

    assert all(name in printed["wsi-assets run"] for name in ("survival__image_only", "survival__covariates_only"))
    ratios = {(row["analysis"], row["term"], row["category"]): row for row in answer(printed, "effect_ratios")}
    image, age = ratios["adjusted", "image", ""], ratios["adjusted", "age", ""]
    assert float(age["low"]) < 1 < min(float(age["high"]), float(image["low"]))
    assert ("alone", "image", "high") in ratios
    metrics = {row["metric"] for row in answer(printed, "pooled_metrics")}
    assert {"c_index", "observed_to_expected_at_1826", "calibration_slope_at_1826"} <= metrics
    assert (study / "manuscript/remark.md").exists()
    figures = " ".join(path.name for path in (study / "manuscript/figures").iterdir())
    assert all(name in figures for name in ("kaplan_meier", "forest", "calibration_at_1096", "decision_at_1826"))


def test_a_silent_pilot(study, tmp_path, request):
    request.addfinalizer(partial(os.umask, os.umask(0o022)))  # `ui --systemd` can read it only by setting it.
    diagnoses = {"P0412_A1": "LUAD", "P0412_B1": "LUAD", "P0413_A1": "LUSC", "P0414_A1": "LUAD"}
    for seed, (name, label) in enumerate(diagnoses.items(), start=100):
        write_slide(tmp_path / f"scanner/{name}.svs", PATTERNS[label], seed=seed)
    local = [("/scanner/", f"{tmp_path}/scanner/"), ("[inboxes.pilot]", "[inboxes.pilot]\nsettle_seconds = 0")]
    rows = [{"slide_id": name, "label": label} for name, label in diagnoses.items()]
    printed = follow(blocks("silent-pilot", local=local), study, [("diagnoses.csv", rows)])

    assert {row["scan_id"]: row["status"] for row in answer(printed, "latest_scores")} == dict.fromkeys(diagnoses, "ok")
    assert [(row["model_version"], row["slides"]) for row in answer(printed, "inbox_metrics")] == [("1", "4")]
    cases = {row["case_id"]: row["scans"] for row in answer(printed, "case_scores")}
    assert cases == {"P0412": "2", "P0413": "1", "P0414": "1"}
    assert any(f"ui --study {study.folder}" in text for line, text in printed.items() if "--systemd" in line)

    (receipt,) = (row for row in answer(printed, "audit_log") if row["action"] == "forget")
    assert "P0413" not in str(receipt)
    assert {case for (case,) in study.sql("SELECT case_id FROM score_log")} == {"P0412", "P0414"}
    (listed,) = (text for line, text in printed.items() if "forget" in line)
    assert all(str(study / own) in listed for own in ("inbox/P0413_A1.svs", "diagnoses.csv"))


def test_moving_from_clam(first_study, tmp_path):
    study, names = StudyFolder(tmp_path), [f"s{number}" for number in range(12)]
    write_bags(study / "features/pt_files", {name: draw_bag(at % 2, at) for at, name in enumerate(names)})
    rows = [{"case_id": f"p{at}", "slide_id": name, "label": "AB"[at % 2]} for at, name in enumerate(names)]
    write_sheet(study / "dataset_csv/lung.csv", rows)
    parts = [{"": at, "train": names[at], "val": names[4 + at], "test": names[8 + at]} for at in range(4)]
    write_sheet(study / "splits/lung_100/splits_0.csv", parts)
    torch.save(clam_state(classes=2, branches=1, width=512), study / "s_0_checkpoint.pt")
    shutil.copy(first_study / "new.svs", study.folder)
    local = [("--encoder resnet50_clam", "--encoder timm/resnet18.a1_in1k"), ("--input-px 256", "--input-px 64")]
    printed = follow(blocks("from-clam-or-trident", "From CLAM", [*local, SHORT_TRAINING]), study)

    assert [(row["fold"], row["auc"]) for row in answer(printed, "fold_metrics")] == [("0", "1.0")]
    assert {name for (name,) in study.sql("SELECT slide_id FROM predictions WHERE part = 'test'")} == {*names[8:]}
    assert [row["warning"] for row in answer(printed, "score")] == ["The model is not calibrated."]


def test_moving_from_trident(first_study, tmp_path):
    """The tiny encoder stands in for UNI, and the mean of its features for TITAN, which lacks one slide."""
    study = StudyFolder(tmp_path)
    ours = shutil.ignore_patterns("store", "reports", "results.duckdb")
    shutil.copytree(first_study.folder, tmp_path, ignore=ours, dirs_exist_ok=True)
    patches, slides = "20x_256px_0px_overlap/features_uni_v1", "20x_512px_0px_overlap/slide_features_titan"
    for name in SLIDES:
        bag = wsi_assets.open_study(first_study.folder).bag("main", name)
        for folder, features in ((patches, bag.features.astype(np.float16)), (slides, bag.features.mean(axis=0))):
            write_hdf5(
                study / f"trident/{folder}/{name}.h5", "coords", OF_TRIDENT, features=features, coords=bag.coords
            )
    (study / f"trident/{slides}/010.h5").unlink()
    (study / "study.toml").write_text(TINY)
    local = [('{ uni = "uni" }', '{ uni = "resnet50_a1" }'), SHORT_TRAINING, TWO_FOLDS]
    printed = follow(blocks("from-clam-or-trident", "From TRIDENT", local), study)

    assert len(study.stored("features")) == 1  # The new slide's.
    assert len(answer(printed, "model_comparisons")) == 3 * 2
    pair = "SELECT patients FROM model_comparisons WHERE experiment = 'linear__uni' AND baseline = 'linear__titan'"
    assert study.value(pair) == 9
    assert "main/titan" in study.value("SELECT message FROM warnings WHERE subject = '010' AND kind = 'unusable'")
    voted = (
        "SELECT sum(count) FROM knn_metrics WHERE experiment = 'linear__titan' AND part = 'test' AND level = 'slide'"
    )
    assert study.value(voted) == 9
    drawn = study.value("SELECT min(path) FROM heatmaps WHERE experiment = 'patches'")
    assert np.asarray(Image.open((study / drawn).with_name("tissue.jpg"))).min() < 150
    assert [(row["status"], row["seen_in_training"].lower()) for row in answer(printed, "score")] == [("ok", "false")]
    files = study / "slides/001.svs", study / f"trident/{patches}/001.h5"
    scores = wsi_assets.open_study(study.folder).score(*files, experiment="patches")
    assert scores["p_LUSC"][0] == pytest.approx(scores["p_LUSC"][1], abs=0.01)
    assert scores["seen_in_training"].to_list() == [True, True]

    trained = study.stored("fold_checkpoint")
    for path in (study / "trident" / patches).iterdir():
        with h5py.File(path, "r+") as file:
            file["features"][:] = file["features"][:][:, ::-1]
    assert "gives other features" in study("run", "patches", code=2).err
    study.replace("input_px = 64", "input_px = 64\nmpp = 0.25")
    assert "cuts patches of 64 µm" in study("run", "patches", code=2).err
    assert study.stored("fold_checkpoint") == trained


def test_moving_from_stamp(tmp_path):
    study, stated = (
        StudyFolder(tmp_path),
        {"extractor": "uni", "unit": "um", "tile_size_um": 256.0, "feat_type": "tile"},
    )
    for number in range(40):
        features = draw_bag(number // 2 % 2, number).half().numpy()
        coords = np.stack([np.arange(len(features)) * 256.0, np.zeros(len(features))], axis=1)
        write_hdf5(study / f"stamp/uni/s{number}.h5", "/", stated, feats=features, coords=coords)
    write_sheet(study / "slide_table.csv", [{"PATIENT": f"P{at // 2}", "FILENAME": f"s{at}.h5"} for at in range(40)])
    write_sheet(study / "clini_table.csv", [{"PATIENT": f"P{at}", "isMSIH": ("no", "yes")[at % 2]} for at in range(20)])
    small = "[experiments.msi]\ntraining = { max_epochs = 3, hidden_width = 32, learning_rate = 1e-2 }"
    follow(blocks("from-clam-or-trident", "From STAMP", [("[experiments.msi]", small), TWO_FOLDS]), study)
    assert study.sql("SELECT patients, pooled > 0.9 FROM headline_metrics WHERE part = 'test'") == [(20, True)]


def test_a_cluster(study, first_study, caplog):
    pytest.importorskip("dask_jobqueue")
    (lost, *_) = study.stored("features")
    shutil.rmtree(study / "store" / lost)
    with one_node():
        printed = follow(blocks("cluster", local=[('"gpu"', '"work"'), ('"ib0"', '"lo"')]), study)
    assert "Slurm: it would accept" in printed["wsi-assets doctor"]
    assert "Work runs on" in caplog.text  # The job says so, since its GPU is only declared.
    made, local = (one / "store" / lost / "features.h5" for one in (study, first_study))
    assert made.read_bytes() == local.read_bytes()


def test_your_own_dagster(study):
    written = dict(blocks("own-dagster", local=[("/data/lung", str(study.folder))]))
    exec(written["python"], names := {})
    with dg.DagsterInstance.ephemeral() as instance:
        assert names["defs"].resolve_job_def("lung_update_study").execute_in_process(instance=instance).success
        rows = materialise(names["defs"], instance, ["lung/metrics", "mistakes"], "baseline").output_for_node(
            "mistakes"
        )
    assert len(rows) == study.value(
        "SELECT count(*) FROM predictions WHERE label <> predicted AND experiment = 'baseline'"
    )
    assert "slide_id" in rows.columns
    component = yaml.safe_load(written["yaml"])
    kind = getattr(wsi_assets, component["type"].removeprefix("wsi_assets."))
    assert kind(**component["attributes"]).prefix == "lung"
