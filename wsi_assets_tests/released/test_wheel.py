import os
import subprocess
import sys
from pathlib import Path

from wsi_assets_tests.support.studies import make_bag_study


def test_the_wheel_runs_a_study_outside_the_checkout(tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, Path(__file__).parents[2]], check=True)
    subprocess.run([*pip, "install", "--no-deps", "--target", tmp_path / "site", *tmp_path.glob("*.whl")], check=True)
    study = make_bag_study(tmp_path / "study", patients=12)

    def output(*command):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        return subprocess.check_output(command, cwd=study.folder, env=environment, text=True)

    assert str(tmp_path / "site") in output(sys.executable, "-c", "import wsi_assets; print(wsi_assets.__file__)")
    output(command := tmp_path / "site/bin/wsi-assets", "init", "--study", tmp_path / "new")
    assert "auc_mean" in output(command, "run")
    assert list(study.folder.glob("reports/**/viewer.js"))
