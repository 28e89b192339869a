"""What a newcomer types first."""

import csv
import io
import re
import subprocess
import sys
from importlib.metadata import version

import pytest

from wsi_assets.study.loading import load_study
from wsi_assets_tests.support.studies import StudyFolder, cli, write_slide

PLUGIN = """
import wsi_assets

@wsi_assets.register_model("{name}_pool")
def model(feature_dim, outputs): ...

@wsi_assets.register_encoder("{name}_net", patch_px=512, mpp=0.25)
def encoder(): ...
"""


@pytest.fixture(autouse=True)
def _outside_a_study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def listed(*arguments, code=0):
    finished = cli("list", *arguments, "--csv")
    assert finished.code == code, finished.err
    return {(row["kind"], row["name"]): row for row in csv.DictReader(io.StringIO(finished.out))}


def test_the_version_is_the_installed_one():
    assert cli("--version") == (0, f"wsi-assets {version('wsi-assets')}\n", "")


def test_the_study_may_be_named_before_the_command_or_after_it(tmp_path):
    cli("--study", "before", "init")
    cli("--study", "before", "init", "--study", "after")
    assert sorted(path.parent.name for path in tmp_path.rglob("study.toml")) == ["after", "before"]


def test_list_needs_no_study_and_no_slow_library():
    script = (
        "import sys\nfrom wsi_assets.cli.main import app\napp(['list'], standalone_mode=False)\n"
        "assert not {'torch', 'dagster', 'polars'} & sys.modules.keys()"
    )
    out = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert {"clam_mb", "resnet50_a1", "bwh_biopsy", "leaderboard"} <= set(out.split())


def test_list_gives_one_kind_and_says_what_each_is():
    queries = listed("queries")
    assert {kind for kind, _ in queries} == {"query"}
    assert queries["query", "unusable_slides"]["about"] == "Slides that no experiment can use, and why."
    assert all(row["about"].endswith(".") for row in listed().values())


def test_list_has_the_plugins_of_the_study_of_the_command_and_of_installed_packages(tmp_path, monkeypatch):
    for name in ("studys", "named", "packaged"):
        (tmp_path / f"{name}.py").write_text(PLUGIN.format(name=name))
    (tmp_path / "study.toml").write_text('plugins = ["studys.py"]')
    (package := tmp_path / "packaged-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: packaged\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[wsi_assets.plugins]\nmine = packaged\n")
    monkeypatch.syspath_prepend(tmp_path)
    rows = listed("--plugin", "named.py")
    for name in ("studys", "named", "packaged"):
        assert name in rows["model", f"{name}_pool"]["from"]
        assert rows["encoder", f"{name}_net"]["about"] == "512 px at 0.25 µm/px."


def test_a_broken_study_is_named_and_the_rest_is_listed(tmp_path):
    (tmp_path / "study.toml").write_text('plugins = ["gone.py"]')
    assert ("model", "abmil") in listed(code=1)
    assert "gone.py" in cli("list").err


def test_init_writes_one_file_with_no_inbox_and_each_comment_is_a_valid_setting(tmp_path):
    study = StudyFolder(tmp_path)
    study("init")
    assert [path.name for path in tmp_path.iterdir()] == ["study.toml"]
    assert not load_study(tmp_path).inboxes
    assert load_study(tmp_path).experiments["baseline"].training == {"recipe": "batched"}
    (study / "study.toml").write_text(re.sub(r"(?m)^# ", "", (study / "study.toml").read_text()))
    settings = load_study(tmp_path)
    assert (settings.experiments["survival"].task, list(settings.inboxes)) == ("survival", ["new_scans"])


@pytest.mark.parametrize(
    ("after", "setting", "guess", "last"),
    [
        ("[experiments.exp]", 'model = "transmill"', "transmil", "covariates_only"),
        ("[experiments.exp]", 'encoder = "virchov"', "virchow", "digepath"),
        ("[cohorts.main]", 'preset = "tgca"', "tcga", "patches"),
    ],
)
def test_an_unknown_name_gets_a_guess_and_the_whole_list(tmp_path, after, setting, guess, last):
    write_slide(tmp_path / "slides/s0.tiff", mpp=4)
    rows = [f"p{number},s{number},{'AB'[number % 2]}" for number in range(40)]
    (tmp_path / "labels.csv").write_text("\n".join(["case_id,slide_id,label", *rows]))
    tables = "[cohorts.main]\nlabels = 'labels.csv'\nslides = 'slides'\n[experiments.exp]\ncohort = 'main'\n"
    (tmp_path / "study.toml").write_text(tables.replace(after, f"{after}\n{setting}"))
    assert re.search(f"Did you mean '{guess}'\\? Choose from: .*{last}", cli("status").err)


def test_an_unknown_query_gets_a_guess_and_the_whole_list(tmp_path):
    (tmp_path / "study.toml").touch()
    assert re.search(r"Did you mean 'leaderboard'\? Choose from: .*unusable_slides", cli("sql", "leaderbord").err)
