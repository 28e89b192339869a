import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from wsi_assets.shipped import PACKAGE
from wsi_assets.study.loading import load_study
from wsi_assets_tests.defs.test_instance import STUDY, open_once

ANN, BEN, GROUP = 61001, 61002, 61000
ENVIRONMENT = {"PYTHONPATH": os.pathsep.join([str(PACKAGE.parent), sysconfig.get_path("purelib")])}
MEMBERS = """
import json, os, signal, sqlite3, sys
from pathlib import Path
import dagster as dg
from wsi_assets.defs.instance import open_instance
from wsi_assets.errors import WsiAssetsError
from wsi_assets.study.loading import load_study

def run(folder, user, group, umask, killed):
    os.chdir(folder)
    os.environ["HOME"] = folder
    os.setgroups([group]), os.setgid(user), os.setuid(user), os.umask(umask)
    try:
        with open_instance(load_study(Path.cwd())) as instance:
            for run in instance.get_runs():
                instance.report_engine_event("Writes to the other member's log.", run)
            dg.materialize([dg.asset(name="one")(lambda: 1)], instance=instance)
            print(json.dumps(len(instance.get_runs())), flush=True)
    except WsiAssetsError as error:
        print(json.dumps(str(error)), flush=True)
    if killed:
        databases = [sqlite3.connect(path) for path in Path.cwd().rglob("*.db")]
        for database in databases:
            database.execute("PRAGMA user_version = 1")
        os.kill(os.getpid(), signal.SIGKILL)

for line in sys.stdin:
    if not os.fork():
        run(*json.loads(line))
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


@pytest.fixture(scope="module")
def run_as():
    """Record a run as a member, and return what that said and its exit code. Dagster is imported once for all."""

    def run_as(user, folder, *, umask=0o002, killed=False):
        print(json.dumps([str(folder), user, GROUP, umask, killed]), file=members.stdin, flush=True)
        return json.loads(members.stdout.readline()), int(members.stdout.readline())

    command, pipe = [python_for_others(), "-c", MEMBERS], subprocess.PIPE
    with subprocess.Popen(command, env=ENVIRONMENT, stdin=pipe, stdout=pipe, text=True) as members:
        yield run_as


def python_for_others():
    if os.geteuid():
        pytest.skip("Only root can act as two users.")
    # The running one may lie in root's home.
    for candidate in filter(None, [sys.executable, shutil.which(f"python3.{sys.version_info[1]}", path=os.defpath)]):
        with suppress(PermissionError):
            command = [candidate, "-c", "import sqlite3, filelock, wsi_assets"]
            if not subprocess.run(command, cwd="/", env=ENVIRONMENT, user=ANN, capture_output=True).returncode:
                return candidate
    return pytest.skip("Other users cannot run this environment.")


@pytest.fixture
def folder(run_as):
    with TemporaryDirectory() as name:  # Only their owner may enter pytest's folders.
        os.chown(name, ANN, GROUP)
        Path(name).chmod(0o2775)
        Path(name, "study.toml").write_text(STUDY)
        os.chown(Path(name, "study.toml"), ANN, GROUP)
        yield Path(name)


def test_two_members_take_turns_even_after_a_kill(run_as, folder):
    assert run_as(ANN, folder, killed=True) == (1, -signal.SIGKILL)
    assert len(list(folder.rglob("*.db-wal"))) == len(list(folder.rglob("*.db-shm"))) == 4
    assert run_as(BEN, folder, killed=True) == (2, -signal.SIGKILL)
    assert run_as(ANN, folder) == (3, 0)


def test_a_study_made_under_umask_022_names_the_chmod_that_shares_it(run_as, folder):
    run_as(ANN, folder, umask=0o022)
    refusal, _ = run_as(BEN, folder)
    assert refusal.startswith("You may not write")
    assert f"run: chmod -R ug+rwX {folder}\n" in refusal
    subprocess.run(["chmod", "-R", "ug+rwX", folder], user=ANN, group=GROUP, check=True)
    assert run_as(BEN, folder) == (2, 0)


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
