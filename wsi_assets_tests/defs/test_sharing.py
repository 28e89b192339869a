import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from wsi_assets.study.loading import load_study
from wsi_assets_tests.defs.test_instance import STUDY, open_once

ANN, BEN, GROUP = 61001, 61002, 61000
RUN = """
import os, signal, sqlite3, sys
from pathlib import Path
import dagster as dg
from wsi_assets.defs.instance import open_instance
from wsi_assets.errors import WsiAssetsError
from wsi_assets.study.loading import load_study

try:
    with open_instance(load_study(Path.cwd())) as instance:
        for run in instance.get_runs():
            instance.report_engine_event("Writes to the other member's log.", run)
        dg.materialize([dg.asset(name="one")(lambda: 1)], instance=instance)
        print(len(instance.get_runs()), flush=True)
except WsiAssetsError as error:
    sys.exit(str(error))
if "killed" in sys.argv:
    databases = [sqlite3.connect(path) for path in Path.cwd().rglob("*.db")]
    for database in databases:
        database.execute("PRAGMA user_version = 1")
    os.kill(os.getpid(), signal.SIGKILL)
"""


def run_as(user, python, folder, *arguments, umask=0o002):
    return subprocess.run(
        [python, "-c", *arguments],
        cwd=folder,
        env={"PYTHONPATH": os.pathsep.join(sys.path), "HOME": str(folder)},
        user=user,
        group=user,
        extra_groups=[GROUP],
        umask=umask,
        capture_output=True,
        text=True,
    )


@pytest.fixture(scope="module")
def python():
    if os.geteuid():
        pytest.skip("Only root can act as two users.")
    # The running one may lie in root's home.
    for candidate in filter(None, [sys.executable, shutil.which(f"python3.{sys.version_info[1]}", path=os.defpath)]):
        with suppress(PermissionError):
            if not run_as(ANN, candidate, "/", "import sqlite3, filelock, wsi_assets").returncode:
                return candidate
    return pytest.skip("Other users cannot run this environment.")


@pytest.fixture
def folder(python):
    with TemporaryDirectory() as name:  # Only their owner may enter pytest's folders.
        os.chown(name, ANN, GROUP)
        Path(name).chmod(0o2775)
        Path(name, "study.toml").write_text(STUDY)
        os.chown(Path(name, "study.toml"), ANN, GROUP)
        yield Path(name)


def test_two_members_take_turns_even_after_a_kill(python, folder):
    assert run_as(ANN, python, folder, RUN, "killed").returncode == -signal.SIGKILL
    assert len(list(folder.rglob("*.db-wal"))) == len(list(folder.rglob("*.db-shm"))) == 4
    for user, arguments, runs in [(BEN, ["killed"], "2\n"), (ANN, [], "3\n")]:
        finished = run_as(user, python, folder, RUN, *arguments)
        assert finished.stdout == runs, finished.stderr


def test_a_study_made_under_umask_022_names_the_chmod_that_shares_it(python, folder):
    run_as(ANN, python, folder, RUN, umask=0o022)
    refusal = run_as(BEN, python, folder, RUN).stderr
    assert refusal.startswith("You may not write")
    assert f"run: chmod -R ug+rwX {folder}\n" in refusal
    subprocess.run(["chmod", "-R", "ug+rwX", folder], user=ANN, group=GROUP, check=True)
    assert run_as(BEN, python, folder, RUN).stdout == "2\n"


@pytest.fixture
def study(tmp_path):
    (tmp_path / "study.toml").write_text(STUDY)
    before = os.umask(0o002)
    open_once(load_study(tmp_path))
    yield load_study(tmp_path)
    os.umask(before)


def test_databases_that_sqlite_made_alone_are_shared_when_their_owner_next_runs(study):
    (database := study.folder / "dagster_home/history/runs.db").chmod(0o644)
    open_once(study)
    assert database.stat().st_mode & 0o777 == 0o664
