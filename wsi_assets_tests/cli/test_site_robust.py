"""The class shows along axes 0 and 2. Axis 1 goes with it in training, but is only what sites do."""

import csv
import io
import shutil

import pytest
import torch

from wsi_assets.pipeline.plan.study import Plan
from wsi_assets_tests.support.studies import StudyFolder

STUDY = """
[cohorts]
main = { labels = "main.csv", features = "main" }
others = { labels = "others.csv", features = "others" }
again = { labels = "again.csv", features = "again", rescan_of = "main" }

[experiments.exp]
cohort = "main"
model = "mean_pool"
splits = { test_where = "site in ('s4', 's5')", folds = 1, val = 0 }
site_reference = ["others", "again"]
site_robust = [true, false]
"""
ROBUST, PLAIN = "exp__site_robust_on", "exp__site_robust_off"
SITE_SHIFTS = {"s0": -6, "s1": 6, "s2": 1, "s3": -1, "s4": 12, "s5": -12}
SCANNER = torch.tensor([0, 0, 30.0, 0, 0, 0])


def write_cohort(study, name, bags):
    (study / name).mkdir()
    for (slide_id, _, _), bag in bags.items():
        torch.save(bag, study / name / f"{slide_id}.pt")
    lines = [f"p{slide_id},{slide_id},{label},{site}\n" for slide_id, label, site in bags]
    (study / f"{name}.csv").write_text("case_id,slide_id,label,site\n" + "".join(lines))


def make_study(folder):
    study, generator = StudyFolder(folder), torch.Generator().manual_seed(0)

    def bag(label, shift):
        return torch.randn(4, 6, generator=generator) + torch.tensor([2.0 * label, shift, label, 0, 0, 0])

    main = {(f"m{at}", "AB"[at % 2], f"s{at % 6}"): bag(at % 2, SITE_SHIFTS[f"s{at % 6}"]) for at in range(48)}
    write_cohort(study, "main", main)
    write_cohort(study, "again", {row: own + SCANNER for row, own in main.items()})
    write_cohort(study, "others", {(f"o{at}", "C", f"t{at % 8}"): bag(0, 3 * (at % 8) - 10) for at in range(32)})
    (study / "study.toml").write_text(STUDY)
    return study


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    study = make_study(tmp_path_factory.mktemp("robust"))
    study("run")
    return study


def keys(study):
    tasks = Plan.of(study.folder).tasks
    return {task.subject: task.artifact.key for task in tasks if task.asset == "fold_checkpoint"}


def test_a_reference_saves_a_model_from_what_its_training_sites_share(finished):
    auc = dict(finished.sql("SELECT experiment, mean FROM headline_metrics WHERE part = 'test'"))
    assert auc[PLAIN] < 0.3
    assert auc[ROBUST] > 0.9
    assert finished.sql("SELECT experiment, sites, reference_sites, rescans FROM site_maps") == [(ROBUST, 4, 8, 32)]


@pytest.mark.parametrize(("experiment", "is_moved"), [(ROBUST, False), (PLAIN, True)])
def test_an_exported_model_scores_a_rescan_as_its_first_scan(finished, tmp_path, experiment, is_moved):
    finished("export", tmp_path / "model", "--experiment", experiment)
    shutil.copy(finished / "again/m0.pt", tmp_path / "rescan.pt")
    printed = finished("score", finished / "main/m0.pt", tmp_path / "rescan.pt", "--model", tmp_path / "model", "--csv")
    first, again = csv.DictReader(io.StringIO(printed.out))
    assert (first["predicted"], again["predicted"]) == ("A", "B" if is_moved else "A")


def test_a_model_can_start_from_one_that_has_a_site_map(tmp_path):
    study = make_study(tmp_path)
    network = 'model = "abmil"\ntraining = { recipe = "batched", max_epochs = 1 }\nsplits = { folds = 1 }\n'
    study.append(f'[experiments.first]\ncohort = "others"\n{network}')
    study.append(f'[experiments.second]\ncohort = "main"\ninit_from = "first"\nsite_robust = true\n{network}')
    study.replace("C,t0", "D,t0", "others.csv")
    study.replace("C,t1", "D,t1", "others.csv")
    study("run", "second")
    assert study.sql("SELECT fold FROM site_maps WHERE experiment = 'second'") == [(0,)]


@pytest.mark.parametrize("file", ["others/o3.pt", "again/m0.pt", "main/m0.pt"])
def test_changing_a_reference_slide_makes_the_robust_model_stale(tmp_path, file):
    study = make_study(tmp_path)
    before = keys(study)
    torch.save(torch.ones(4, 6), study / file)
    after = keys(study)
    assert after[f"{ROBUST}/0"] != before[f"{ROBUST}/0"]
    assert (after[f"{PLAIN}/0"] != before[f"{PLAIN}/0"]) == file.startswith("main")


def test_a_fold_is_given_no_rescan_of_a_patient_whom_it_holds_out(tmp_path):
    study = make_study(tmp_path)
    study.replace("""test_where = "site in ('s4', 's5')", folds = 1, val = 0""", 'scheme = "kfold", folds = 3')
    experiment = Plan.of(study.folder).experiment(ROBUST)
    for examples, reference in zip(experiment.folds, experiment.references, strict=True):
        training = {one.slide_id for one in examples if one.part == "train"}
        assert {again.slide_id for _, again in reference.rescans} == training != {one.slide_id for one in examples}


@pytest.mark.parametrize(
    ("file", "old", "new", "told"),
    [
        ("others.csv", "po3,", "pm4,", "1 patient whom this experiment holds out: pm4"),
        ("others.csv", "po3,", "PM-04,", "1 patient whom this experiment holds out: 'PM-04' and 'pm4'"),
        ("others.csv", "t3", "S5", "1 site that this experiment holds out"),
        ("again.csv", "s0", "s4", "1 site that this experiment holds out"),
        ("others.csv", ",site", ",other", "fewer than two sites"),
        ("study.toml", 'of = "main"', 'of = "others"', "is named like one of 'others'"),
        ("study.toml", '"again"]', '"main"]', "patients whom this experiment holds out"),
        ("study.toml", "[true, false]", "false", "site_reference has no effect"),
    ],
)
def test_a_reference_that_leaks_or_teaches_nothing_is_refused(tmp_path, file, old, new, told):
    study = make_study(tmp_path)
    study.replace(old, new, file)
    assert told in study("run", code=2).err


@pytest.mark.parametrize(
    ("bag", "told"),
    [
        (lambda study: torch.load(study / "main/m4.pt"), "copies of held-out slides: o3"),
        (lambda _: torch.randn(4, 7), "Make both with one encoder"),
    ],
)
def test_a_reference_with_a_held_out_bag_or_other_features_is_refused(finished, tmp_path, bag, told):
    study = finished.copy_to(tmp_path / "study")
    torch.save(bag(study), study / "others/o3.pt")
    assert told in study("run", code=2).err


@pytest.mark.parametrize(("tested", "is_robust"), [("site = 's4'", True), ("site in ('s4', 's5')", False)])
def test_five_training_sites_turn_it_on(tmp_path, tested, is_robust):
    study = make_study(tmp_path)
    study.append(f'[experiments.default]\ncohort = "main"\nsplits = {{ test_where = "{tested}" }}')
    assert Plan.of(study.folder).experiment("default").recipe.site_robust == is_robust
