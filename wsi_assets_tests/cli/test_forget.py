"""A patient withdraws. Each test ends with a search of every byte for their id, their files' hashes and features."""

import hashlib
import io
import json
import os
import re
import shutil

import h5py
import numpy as np
import openpyxl
import polars as pl
import pytest
import torch
from filelock import FileLock

from wsi_assets.engine.layout import in_use
from wsi_assets.scoring.seen import patient_hash
from wsi_assets_tests.cli.test_hidisc import HIDISC
from wsi_assets_tests.cli.test_inboxes import webhook  # noqa: F401
from wsi_assets_tests.cli.test_look_alikes import rescan_of
from wsi_assets_tests.plugins.test_slide_encoders import PLUGIN, TABLE
from wsi_assets_tests.released.test_promises import encode_only, unpacked
from wsi_assets_tests.support.annotations import feature, qupath
from wsi_assets_tests.support.killing import killed_ever_later
from wsi_assets_tests.support.studies import draw_bag, make_bag_study, write_bag_cohort, write_slide
from wsi_assets_tests.support.viewer import reviewing

GONE, STAYS = "Kx-7731", "Kx-7731-B"
FORGET = ("forget", GONE, "--reason", f"{GONE} withdrew, and {STAYS} did not.", "--yes")
SCORES = "FROM scores WHERE scan_id IN (SELECT unnest(?)) ORDER BY ALL"
OF_OTHER_SLIDES = "FROM artifacts WHERE subject LIKE '0%' ORDER BY ALL"


def hash_of(path):
    return hashlib.sha256(path.stat().st_size.to_bytes(8) + path.read_bytes()).hexdigest()[:32].encode()


def holders(study, needles, *more_folders):
    """Return the files with any of these in their name or bytes. Tables are searched as they are, and unpacked too."""
    pattern = re.compile(b"(?:%s)(?!-B)" % b"|".join(map(re.escape, needles)))
    found = set()
    for path in (path for folder in (study.folder, *more_folders) for path in folder.rglob("*")):
        content = b"" if path.is_dir() else path.read_bytes()
        if path.suffix in {".parquet", ".arrow"}:
            content += repr((pl.read_parquet if path.suffix == ".parquet" else pl.read_ipc)(path).rows()).encode()
        elif path.suffix == ".npz":
            content += repr([array.tolist() for array in np.load(path).values()]).encode()
        elif path.suffix == ".duckdb":  # It packs ids end to end, so that none can be told from a longer one.
            tables = study.sql("SELECT table_name FROM duckdb_tables()")
            content = repr([study.sql(f"FROM {table}") for (table,) in tables]).encode()
        if pattern.search(os.fsencode(path.name) + b" " + content):
            found.add(os.path.relpath(path, study.folder))
    return found


def features_of(study, slide_id):
    paths = study.sql("SELECT path FROM artifacts WHERE subject = ? AND path LIKE '%features.h5'", slide_id)
    return [h5py.File(study / path)["features"][0].tobytes() for (path,) in paths]


@pytest.mark.history
def test_all_that_was_made_of_a_patient_goes_and_all_else_stays(slide_study, tmp_path):
    study, slide = slide_study, slide_study / f"slides/{GONE}_HE.tiff"
    replaced = [hash_of(study / "slides/003.tiff"), *features_of(study, "003")]
    study.replace("p3,003", f"{GONE},003", "labels.csv")
    study.replace("p4,004", f"{STAYS},004", "labels.csv")
    study.replace("[cohorts.main]", "[cohorts.main]\nids_as_written = true")
    study("run", "main")
    (study / "slides/003.tiff").unlink()  # It was scanned again, under another name.
    write_slide(slide, "sheets", seed=33)
    study.replace(f"{GONE},003", f"{GONE},{GONE}_HE", "labels.csv")
    (outline := study / f"outlines/{slide.stem}.geojson").parent.mkdir()
    outline.write_bytes(qupath(feature((0, 0, 900, 700))))
    study.replace("[cohorts.main]", '[cohorts.main]\noutlines = "outlines"')
    (study / "paper_pseudonyms.csv").write_text(f"pseudonym,cohort,slide_id\na,main,{slide.stem}\nb,main,004\n")
    inbox = study.add_inbox(more='rescan_of = "main"\nlabels = "inbox.csv"')
    (study / "inbox.csv").write_text(f"slide_id,case_id,label\nfirst,{GONE},sheets\nsecond,{STAYS},glands\n")
    scans = [write_slide(inbox / f"{name}.tiff", seed=seed) for seed, name in enumerate((slide.stem, "first"), 40)]
    write_slide(inbox / "second.tiff", seed=42)
    study("run")
    study("heatmap", slide.stem, "--experiment", "exp", "--overlap", "0")
    study("heatmap", shutil.copy(scans[1], tmp_path / "for_the_talk.tiff"), "--experiment", "exp", "--overlap", "0")
    (notes := study / f"reports/heatmaps/{slide.stem}_exp/notes.txt").write_text("Mine.")
    study("export", "--experiment", "exp", tmp_path / "model")
    with reviewing(study) as viewer:
        viewer.undo(viewer.review(f"main/{slide.stem}", "unfit"))
        viewer.review("inbox:incoming/first", "agree", {"label": "sheets"})
        viewer.review("inbox:incoming/second", "agree", {"label": "glands"}, comment=f"Like {GONE}, not {STAYS}.")
    needles = [GONE.encode(), patient_hash(GONE).encode(), *replaced, *features_of(study, slide.stem)]
    needles += map(hash_of, [slide, outline, *scans])
    own = {"labels.csv", "inbox.csv", f"slides/{slide.name}", f"inbox/incoming/{slide.name}"}
    own |= {os.path.relpath(path, study.folder) for path in (notes.parent, outline)}
    assert len(holders(study, needles) - own) > 20
    score, files, of_other_slides = study.sql(SCORES, ["second"]), study.stored(), study.sql(OF_OTHER_SLIDES)

    shown = study(*FORGET[:-1])
    assert "Nothing was erased" in shown.err
    assert study.stored() == files
    assert re.search(r"scores +4\n *reviews +2\n", shown.out)  # Two are in the shadow.
    assert re.search(r"exp, version \d: still deployed", shown.out)
    for path in (slide, *scans, study / "labels.csv", study / "inbox.csv", tmp_path / "model"):
        assert f"  {path}\n" in shown.out
    assert "second" not in shown.out

    study(*FORGET)
    assert holders(study, needles) == own
    assert list(study.folder.glob("reports/heatmaps/*/*")) == [notes]
    assert (study / "paper_pseudonyms.csv").read_text().endswith("slide_id\nb,main,004\n")
    assert study.sql("FROM scores") == score
    assert (study / study.value("SELECT heatmap FROM scores")).exists()
    assert study.sql(OF_OTHER_SLIDES) == of_other_slides
    assert study.sql("SELECT comment FROM reviews") == [(f"Like [forgotten], not {STAYS}.",)]
    assert (
        study.value("SELECT reason FROM audit_log WHERE action = 'forget'")
        == f"[forgotten] withdrew, and {STAYS} did not."
    )
    assert study.value("SELECT effect FROM warnings WHERE kind = 'withdrawn' AND subject = 'exp'") == "mark"

    # Their rows and files are still there. A copy comes under another name, and a new scan with a row.
    shutil.copy(slide, inbox / "copy.tiff")
    study.append(f"third,{GONE},sheets\n", "inbox.csv")
    for seed, name in enumerate(("third", "fourth"), 50):
        write_slide(inbox / f"{name}.tiff", seed=seed)
    files = study.stored("features")
    study("run")
    assert holders(study, needles) == own
    assert len(study.stored("features").items() - files.items()) == 1
    assert study.sql(SCORES, ["second"]) == score
    assert "since withdrawn" in study.value("SELECT warning FROM scores WHERE scan_id <> 'second'")
    assert study.value("SELECT count(*) FROM slides WHERE case_id = ?", STAYS) == 1
    assert "withdrawn" in study("score", slide, "--experiment", "exp", code=2).err
    study("deploy", "exp")
    assert "withdrawn" not in study("status").err
    study.append(f"fourth,{GONE},sheets\n", "inbox.csv")  # That scan came before its row.
    assert "Use `forget` again" in study("status").err
    study(*FORGET)
    assert study.sql("SELECT scan_id FROM scores") == [("second",)]
    assert study.value("SELECT count(*) FROM audit_log WHERE action = 'forget'") == 1


def marked(study):
    """Return the experiments whose deployed model's own folder has the mark."""
    models = study.sql("SELECT experiment, path FROM model_versions WHERE current")
    return {
        name for name, path in models if "withdrawn" in json.loads((study / path / "model.json").read_text())["marks"]
    }


def listed(shown):
    return set(re.findall(r"(\w+), version \d: still deployed", shown))


def test_encoders_and_words_that_learnt_from_them_are_made_again_or_marked(new_slide_study):
    study, early = new_slide_study, "('001', '002', '004', '005')"
    (study / "labels.csv").write_text(re.sub(r"(?m)^p(\d+)", r"Kx-\1-id", (study / "labels.csv").read_text()))
    (study / "mine.py").write_text(PLUGIN)
    study.replace("[encoders.tiny]", f'plugins = ["mine.py"]\n{TABLE}[encoders.tiny]')
    study.replace('encoder = "tiny"', 'encoder = "ours"\nmodel = "nagcn"')
    study.replace('scheme = "kfold", folds = 2', "folds = 1, test_where = \"slide_id IN ('010', '011')\"")
    study.append(HIDISC.format(patients='fit_on = "fold"'))
    study.append(HIDISC.format(patients=f'cohort = "main"\nwhere = "slide_id IN {early}"').replace("ours", "early"))
    quick, rest = 'cohort = "main"\nmodel = "mean_pool"\nsplits.folds = 1\n', f'where = "slide_id NOT IN {early}"\n'
    study.append(f'[experiments.whole]\n{quick}encoder = "pooled"\n')
    study.append(f'[experiments.taught]\n{quick}{rest}encoder = "early"\n')
    study("run", "taught")
    weights = study.value("SELECT path FROM artifacts WHERE asset = 'hidisc_encoder' AND subject = 'early'")
    shutil.copy(study / weights, copy := study / "kept.safetensors")
    study.append(f'[encoders.file]\nbase = "tiny"\nweights = "{copy.name}"\n')
    study.append(f'[experiments.of_file]\n{quick}{rest}encoder = "file"\n')
    study("run")
    names = {"exp", "taught", "whole", "of_file"}
    for name in names:
        study("deploy", name)
    slide = study.value(f"SELECT min(slide_id) FROM word_examples WHERE slide_id IN {early}")
    patient, pictures = f"Kx-{int(slide)}-id", study.sql("SELECT picture FROM word_examples WHERE slide_id = ?", slide)
    needles = [patient.encode(), patient_hash(patient).encode(), hash_of(study / f"slides/{slide}.tiff")]
    needles += [*features_of(study, slide), *((study / path).read_bytes() for (path,) in pictures)]

    shown = study("forget", patient, "--reason", "No consent.", "--yes").out
    assert listed(shown) == marked(study) == names
    assert f"  {copy}\n" in shown
    assert holders(study, needles) == {"labels.csv"}
    study("run")
    assert holders(study, needles) == {"labels.csv"}
    assert study.value("SELECT count(*) FROM encoder_patients WHERE run = 'early'") == 3
    assert study.value("SELECT bool_and(slide_id <> ?) FROM word_examples", slide)
    for name in names:
        study("deploy", name)
    assert marked(study) == {"of_file"}


def test_models_that_rest_on_them_through_others_are_listed_and_marked(tmp_path, monkeypatch):
    study, patient = make_bag_study(tmp_path / "study", patients=12), "Kö-7731"
    write_bag_cohort(study, sheet="other.csv", bags="bags", first=100, patients=24)
    torch.save(rescan_of(103), study / "bags/s105.pt")
    book = openpyxl.Workbook()
    for line in (study / "other.csv").read_text().replace("p103", patient).replace(",site", ",far").splitlines():
        book.active.append(line.replace("label,far", "label,site").split(","))
    book.save(study / "other.xlsx")
    (study / "other.csv").unlink()
    quick = 'model = "abmil"\ntraining = { recipe = "batched", max_epochs = 1 }\nsplits = { folds = 1, val = 0.2 }\n'

    def add(name, more):
        study.append(f"[experiments.{name}]\n{quick}{more}\n")

    (study / "study.toml").write_text('[cohorts.main]\nlabels = "labels.csv"\nfeatures = "bags"\n')
    study.append('[cohorts.other]\nlabels = "other.xlsx"\nfeatures = "bags"\n')
    add("source", 'cohort = "other"')
    study.replace("val = 0.2", "val = 0.2, test_where = \"site = 'far0'\"")
    add("started", 'cohort = "main"\ninit_from = "source"')
    add("robust", 'cohort = "main"\nsite_reference = "other"')
    add("apart", 'cohort = "main"')
    study("run")
    study("export", "--experiment", "source", tmp_path / "model")
    add("of_export", f'cohort = "main"\ninit_from = "{tmp_path}/model"')
    study("run")
    for name in (names := {"source", "started", "robust", "of_export"}) | {"apart"}:
        study("deploy", name, "--reason", f"Checked on:\n{patient}")
    for record in study.folder.glob("store/records/**/deployments.jsonl"):
        record.write_bytes(record.read_bytes() + b"torn\n")
    study("doctor", "--salvage")
    needles = [patient.encode(), json.dumps(patient)[1:-1].encode(), hash_of(study / "bags/s103.pt"), b"s103"]
    assert any(name.endswith(".damaged") for name in holders(study, needles))

    def answer(text):
        monkeypatch.setattr("sys.stdin", keys := io.StringIO(text))
        keys.isatty = lambda: True
        return study("forget", patient, "--reason", "No consent.")

    files = study.stored()
    assert "Nothing was erased" in answer("\n").err
    assert study.stored() == files
    shown = answer("y\n").out
    assert listed(shown) == marked(study) == names
    assert f"  {study / 'other.xlsx'}\n" in shown
    assert "looks like one of theirs:\n  s105\n" in shown
    assert holders(study, needles) == {"bags/s103.pt"}  # The workbook is packed.
    study("run")
    assert holders(study, needles) == {"bags/s103.pt"}
    for name in names:
        study("deploy", name)
    assert marked(study) == {"of_export"}
    assert "Start from a model that did not" in study("status").err


@pytest.fixture(scope="module")
def _pilot(made_once):
    """Their row, bag and scan have been deleted, the study run and cleaned. Only the store remembers them."""

    def make(folder):
        study = make_bag_study(folder, patients=16)
        study.replace("[experiments.exp]", '[experiments.exp]\nmodel = "mean_pool"')
        study.replace("p3,s3", f"{GONE},s3", "labels.csv")
        inbox = study.add_inbox(more='labels = "inbox.csv"')
        rows = [f"scan{number},case{number},A\n" for number in range(22)]
        for number in range(23):
            torch.save(draw_bag(number % 2, 100 + number), inbox / f"scan{number}.pt")
        (study / "inbox.csv").write_text("".join(["slide_id,case_id,label\n", *rows, f"scan22,{GONE},A\n"]))
        study("run")
        study("accept", "incoming")
        study.replace("max_epochs = 4", "max_epochs = 3")
        study("run")
        torch.save(draw_bag(0, 200), inbox / "scan22.pt")  # This one is scored in the shadow too.
        study("run")
        theirs = [study / "bags/s3.pt", inbox / "scan22.pt"]
        study.needles = [GONE.encode(), patient_hash(GONE).encode(), b"scan22", *map(hash_of, theirs)]
        for path in theirs:
            path.unlink()
        study.replace(f"{GONE},s3,B,site1\n", "", "labels.csv")
        study.replace(f"scan22,{GONE},A\n", "", "inbox.csv")
        study("run")
        study("clean", "--yes")
        return study

    return made_once("pilot", make)


@pytest.fixture
def pilot(_pilot, tmp_path):
    study = _pilot.copy_to(tmp_path / "study")
    study.needles = _pilot.needles
    return study


def test_a_patient_whose_rows_and_files_are_gone_is_erased_however_often_it_is_killed(pilot):
    others = [f"scan{number}" for number in range(22)]
    scores, checkpoints = pilot.sql(SCORES, others), pilot.stored("fold_checkpoint")
    assert {"store/records/scores.jsonl", "store/records/audit.jsonl"} <= holders(pilot, pilot.needles)
    for kills in killed_ever_later(lambda: pilot(*FORGET), "replace", "rmdir", stride=2):
        if kills == 5:
            assert "cut short" in pilot("status").err
    assert kills >= 10
    assert not holders(pilot, pilot.needles)
    assert pilot.sql("FROM scores ORDER BY ALL") == scores
    assert pilot.stored("fold_checkpoint") == checkpoints  # They were trained after the row went.
    assert pilot.value("SELECT detail FROM audit_log WHERE action = 'forget'").endswith(
        "3 files, 2 scores and 0 reviews."
    )
    assert "forgotten already" in pilot(*FORGET).err


def test_a_patient_of_the_inbox_alone_and_what_forget_refuses(pilot):
    asked = ("--reason", "No consent.", "--yes")
    assert "Did you mean 'case1'?" in pilot("forget", "cse1", *asked, code=2).err
    assert "--reason" in pilot("forget", "case1", "--reason", " ", code=2).err
    with in_use(pilot / "store"):
        assert "nothing was erased" in pilot("forget", "case1", *asked, code=1).err
    with FileLock(pilot / "store/locks/ui.lock"):
        assert "Stop it" in pilot("forget", "case1", *asked, code=1).err
    weights = next(pilot.folder.glob("store/models/*/fold_0.safetensors"))
    weights.rename(away := pilot / "away")
    assert "is damaged" in pilot("forget", "p1", *asked, code=2).err
    away.rename(weights)
    (pilot / "store/outbox/incoming").mkdir(parents=True)
    keys = dict(pilot.sql("SELECT scan_id, key FROM scores"))
    for scan_id in ("scan1", "scan10"):
        (pilot / "store/outbox/incoming" / keys[scan_id]).touch()
    models = pilot.stored("deployed_model")
    assert "Models" not in pilot("forget", "CASE1", *asked).out
    assert [path.name for path in pilot.folder.glob("store/outbox/*/*")] == [keys["scan10"]]
    assert {scan_id for (scan_id,) in pilot.sql("SELECT scan_id FROM scores")} == keys.keys() - {"scan1"}
    assert not holders(pilot, [hash_of(pilot / "inbox/incoming/scan1.pt")])
    assert pilot.stored("deployed_model") == models


def test_a_name_that_is_used_again_gives_no_patient_the_scan_of_another(pilot, webhook):  # noqa: F811
    def forget(patient):
        return pilot("forget", patient, "--reason", "No consent.", "--yes").out

    def cases():
        return pilot.sql("SELECT case_id, label FROM score_log WHERE scan_id = 'scan1' ORDER BY scored_at")

    pilot.append(f'webhook = "http://127.0.0.1:{webhook.server_port}"\n')
    (outbox := pilot / "store/outbox/incoming").mkdir(parents=True)
    for (key,) in pilot.sql("SELECT key FROM scores WHERE scan_id IN ('scan1', 'scan2')"):
        (outbox / key).touch()
    forget("case3")
    pilot.replace("scan2,case2", "scan2,case3", "inbox.csv")  # Its message waits, and it turns out to be theirs.
    earlier = hash_of(scan := pilot / "inbox/incoming/scan1.pt")
    for seed, before, after in ((300, "case1,A", "second,B"), (301, "second,B", "third,A")):
        torch.save(draw_bag(1, seed), scan)
        pilot.replace(f"scan1,{before}", f"scan1,{after}", "inbox.csv")
        assert "no score of a patient who has withdrawn" in pilot("run", "incoming").err
    assert sorted(message["case_id"] for message in webhook.accepted) == ["case1", "second", "third"]
    assert cases() == [("case1", None), ("second", None), ("third", "A")]
    assert str(scan) not in forget("case1")
    assert not holders(pilot, [earlier])
    scan.unlink()
    forget("third")
    assert cases() == [("second", None)]
    assert pilot.sql("SELECT subject FROM warnings WHERE kind = 'scan_not_erased'") == [("scan2",)]


def test_a_shift_outlasts_the_scan_that_showed_it_and_a_model_folder_is_marked(pilot, tmp_path):
    pilot("export", "--experiment", "exp", tmp_path / "model")
    inbox = pilot.add_inbox("second", more='case_pattern = ".+"')
    pilot.replace('second"\nexperiment = "exp"', f'second"\nmodel_folder = "{tmp_path}/model"')
    for number in range(10):  # The tenth is the first to be tested.
        torch.save(draw_bag(number % 2, 300 + number) + 3, inbox / f"far{number}.pt")
    pilot("run", "second")
    last = pilot.value("SELECT scan_id FROM scores ORDER BY scored_at DESC LIMIT 1")
    scores = pilot.sql(query := "FROM scores WHERE shifted AND inbox = 'second' AND scan_id <> ? ORDER BY ALL", last)
    assert len(scores) == 9
    pilot.replace("p5,", "five,", "labels.csv")  # No cause to put the model's hash of p5 under this user's secret.
    for patient in (last, "p1"):
        pilot("forget", patient, "--reason", "No consent.", "--yes")
    assert pilot.sql(query, last) == scores
    assert patient_hash("p5") in (pilot / pilot.value("SELECT path FROM model_versions") / "model.json").read_text()
    torch.save(draw_bag(0, 400), inbox / "new.pt")
    pilot("run", "second")
    assert "since withdrawn" in pilot.value("SELECT warning FROM scores WHERE scan_id = 'new'")


def test_files_that_name_them_stop_nothing_and_a_slide_named_like_them_is_left_alone(tmp_path):
    study = make_bag_study(tmp_path, patients=12)
    study.replace("p3,", "s2,", "labels.csv")  # As where patients and slides are both numbered from 1.
    (study / "splits").mkdir()
    rows = (f"s{number},s{number + 4},s{number + 8}\n" for number in range(4))
    (study / "splits/splits_0.csv").write_text("".join(["train,val,test\n", *rows]))
    study.replace('{ scheme = "kfold", folds = 2, val = 0.2 }', '{ folder = "splits" }')
    study.append(where := "where = \"slide_id <> 's3'\"\n")
    study("run", "main")
    study.replace(where, "")
    study.replace("s2,s3,B,site1\n", "", "labels.csv")
    (study / "paper_pseudonyms.csv").write_text("pseudonym,cohort,slide_id\na,main,s2\nb,main,s3\n")
    shown = study("forget", "s2", "--reason", "No consent.", "--yes").out
    assert [name in shown for name in ("bags/s3.pt", "splits_0.csv", "bags/s2.pt")] == [True, True, False]
    assert (study / "paper_pseudonyms.csv").read_text() == "pseudonym,cohort,slide_id\na,main,s2\n"
    assert not holders(study, [b"'s3'"])
    assert "forgotten already" in study("forget", "s2", "--reason", "No consent.").err


def test_a_namesake_in_another_cohort_and_a_twin_keep_what_is_theirs(tmp_path):
    study = make_bag_study(tmp_path, patients=3)
    write_bag_cohort(study, sheet="other.csv", bags="other", patients=3)
    torch.save(draw_bag(1, 99), study / "other/s1.pt")
    study.replace("p2,", "q2,", "other.csv")  # Their bag is a copy of p2's.
    other = '[cohorts.other]\nlabels = "other.csv"\nfeatures = "other"\nid_prefix = "o_"\n'
    (study / "study.toml").write_text('[cohorts.main]\nlabels = "labels.csv"\nfeatures = "bags"\n' + other)
    study("forget", "p1", "--reason", "No consent.", "--yes")
    assert "same file as one of theirs:\n  s2" in study("forget", "p2", "--reason", "No consent.", "--yes").out
    study("run")
    usable = study.sql("SELECT case_id FROM slides WHERE status = 'ok' ORDER BY 1")
    assert usable == [("o_p0",), ("o_p1",), ("o_q2",), ("p0",)]


@pytest.mark.parametrize("number", [1, 2])
def test_a_study_of_an_earlier_format_can_forget(number, tmp_path):
    study = unpacked(number, tmp_path)
    needles = [hash_of(study / "slides/004.tiff"), patient_hash("p4").encode(), b'"004"', b"'004'", b"synthetic.004"]
    needles += features_of(study, "004")
    scores = study.sql(query := "SELECT scan_id, key, confidence, model_version FROM score_log ORDER BY ALL")
    encoded = "SELECT subject, created_at FROM artifacts WHERE asset = 'features/tiny' AND subject <> '004' ORDER BY 1"
    features = study.sql(encoded)
    assert any(name.endswith(".safetensors") for name in holders(study, needles))
    study.replace("p4,004,glands\n", "", "labels.csv")
    (study / "slides/004.tiff").unlink()
    study("forget", "p4", "--reason", "No consent.", "--yes")
    assert holders(study, needles) == {"reports/static/plotly.min.js"}  # 004 is a country's code.
    assert study.sql(query) == scores
    encode_only(study)
    assert study.sql(encoded) == features
    scan = study / "inbox/incoming/core.tiff"
    assert " ok " in study("score", scan, "--experiment", "words", "--version", "1", "--preset", "bwh_biopsy").out
