"""How `ui` watches over its programs, and its systemd unit. `test_ui.py` has the real programs."""

import getpass
import shutil
import subprocess
import sys
from functools import partial

import psutil
import pytest

from wsi_assets.cli.servers import supervise
from wsi_assets.errors import WsiAssetsError
from wsi_assets_tests.support.processes import wait_for
from wsi_assets_tests.support.studies import StudyFolder


def test_a_program_that_dies_is_started_again_and_one_that_keeps_dying_ends_all(tmp_path, monkeypatch):
    def shell(script):
        return partial(subprocess.Popen, ["sh", "-c", script], cwd=tmp_path)

    def has_ended(pid):
        return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE

    monkeypatch.setattr("wsi_assets.cli.servers._STOPPING_S", 0.1)
    stubborn = shell("trap '' TERM; sleep 600 & echo $! > child; wait")
    with pytest.raises(WsiAssetsError, match="The frail one has ended twice"):
        supervise({"The stubborn one": stubborn, "The frail one": shell("echo started >> starts; kill -9 $$")})
    assert (tmp_path / "starts").read_text() == "started\n" * 2
    wait_for(lambda: has_ended(int((tmp_path / "child").read_text())), seconds=10)


def test_the_unit_runs_this_study_as_this_user_and_keeps_the_token_out(tmp_path):
    study = StudyFolder(tmp_path / '100% "lung" $HOME')
    (study / "study.toml").touch()
    _, unit, said = study("ui", "--systemd", "--port", 3100)
    folder = f'"{tmp_path}/100%% \\"lung\\" $$HOME"'
    assert f"\nExecStart={sys.executable} -P -m wsi_assets ui --study {folder} --port 3100\n" in unit
    assert f"\nUser={getpass.getuser()}\n" in unit
    assert said.split("token=")[1].strip() not in unit
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd is not installed.")
    (tmp_path / "lung.service").write_text(unit)
    verdict = subprocess.run(["systemd-analyze", "verify", tmp_path / "lung.service"], capture_output=True, text=True)
    assert (verdict.returncode, "lung.service" in verdict.stderr) == (0, False), verdict.stderr
