from pathlib import Path

import pytest

from wsi_assets.defs.definitions import build_definitions
from wsi_assets.study.loading import load_study
from wsi_assets_tests.support.studies import StudyFolder, cli, make_bag_study

EXAMPLES = sorted(Path(__file__).parents[2].glob("examples/*/study.toml"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("max_epochs", "max_epoch", "training.max_epoch is not a known key. Did you mean 'max_epochs'?"),
        ("[experiments.", "[experiment.", "Did you mean 'experiments'?"),
        ('features = "bags"', 'features = "bags"\ncolumns.case = "patient"', "Did you mean 'case_id'?"),
        ('cohort = "main"', 'cohort = "main"\noperating_point.sensitive = 0.9', "Did you mean 'sensitivity'?"),
        ("folds = 2", "folds = 0", "splits.folds is 0"),
        ('cohort = "main"', 'cohort = "mian"', "no cohort 'mian'. Did you mean 'main'?"),
        ('cohort = "main"', "cohort = main", "not valid TOML"),
        ("[cohorts.main]", "```toml\n[cohorts.main]", "the fence of a code block"),
        ('cohort = "main"', 'cohort =\N{NO-BREAK SPACE}"main"', "has a no-break space"),
        ('cohort = "main"', 'cohort = "main"\nmodel = "clam"', "no model 'clam'"),
        ('cohort = "main"', 'cohort = "main"\ntarget = "lable"', "no column 'lable'"),
        ('cohort = "main"', 'cohort = "main"\ntask = "detection"', "positive"),
        ('cohort = "main"', 'cohort = "main"\nwhere = "site = \'x\'"', "matches no slide"),
        ('cohort = "main"', 'cohort = "main"\nencoder = "resnet50_a1"', "brings its own features"),
        ('features = "bags"', 'features = "bag"', "does not exist"),
        ("val = 0.2", 'folder = "splits"', "has no effect with folder"),
    ],
)
def test_a_wrong_study_exits_2_before_any_work(tmp_path, old, new, message):
    study = make_bag_study(tmp_path, patients=12)
    study.replace(old, new)
    assert message in study("run", code=2).err
    assert not (study / "store").exists()


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.parent.name)
def test_an_example_loads_in_dagster_without_its_data(example):
    keys = {key.to_user_string() for key in build_definitions(example).resolve_all_asset_keys()}
    assert {"cohort_manifest", "fold_checkpoint", "metrics"} <= keys


def test_init_writes_a_valid_study_and_never_overwrites(tmp_path):
    study = StudyFolder(tmp_path)
    study("init")
    assert list(load_study(tmp_path).experiments) == ["baseline"]
    assert "already exists" in study("init", code=2).err


def test_an_empty_study_says_that_it_is(tmp_path):
    (tmp_path / "study.toml").touch()
    assert "defines no cohort" in "".join(StudyFolder(tmp_path)("run")[1:])


def test_a_folder_without_a_study_says_how_to_start(tmp_path):
    finished = cli("status", "--study", tmp_path)
    assert (finished.code, "wsi-assets init" in finished.err) == (2, True)


@pytest.mark.real_data
def test_the_published_lung_splits_are_refused_for_their_shared_patients(tmp_path, data):
    lung = data / "tcga-lung"
    (tmp_path / "study.toml").write_text(
        f"cohorts.lung = {{ labels = '{lung}/labels.csv', features = '{lung}/pt_files' }}\n"
        f"experiments.leaky = {{ cohort = 'lung', splits.folder = '{lung}/leaky_splits' }}\n"
    )
    assert "patients are in more than one part: TCGA-33-4532" in StudyFolder(tmp_path)("run", code=2).err
