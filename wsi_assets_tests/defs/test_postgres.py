"""Against a real PostgreSQL server, which asks for a password."""

import os
import shutil
import subprocess
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from wsi_assets.engine.layout import is_held
from wsi_assets_tests.support.processes import free_port, serving, wait_for

psycopg2 = pytest.importorskip("psycopg2")
PASSWORD = "p@ss/word:%41"


@pytest.fixture
def url():
    if not (initdb := shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)):
        pytest.skip("PostgreSQL is not installed.")
    port, user = free_port(), "postgres" if os.geteuid() == 0 else None  # It refuses to run as root.
    with TemporaryDirectory() as folder:
        Path(folder, "password").write_text(PASSWORD)
        if user:
            shutil.chown(folder, user)

        def call(program, *arguments):
            command = [Path(initdb).with_name(program), "--pgdata", "data", *arguments]
            subprocess.run(command, check=True, user=user, cwd=folder, stdout=subprocess.DEVNULL)

        call("initdb", "--username=lab", "--pwfile=password", "--auth=scram-sha-256", "--encoding=UTF8", "--no-sync")
        call("pg_ctl", "start", "--log=log", f"--options=-h 127.0.0.1 -p {port} -k {folder} -F")
        yield f"postgresql://lab@127.0.0.1:{port}/postgres"
        call("pg_ctl", "stop", "--mode=immediate")


def test_run_and_the_daemon_share_an_instance_in_postgres(bag_study, url, monkeypatch, caplog):
    def column(query):
        with closing(psycopg2.connect(url)) as connection, connection.cursor() as cursor:
            cursor.execute(query)
            return [value for (value,) in cursor]

    before = bag_study.stored()
    bag_study.append(f'[compute]\npostgres = "{url}"\n')
    monkeypatch.setenv("PGPASSWORD", "wrong")
    bag_study("run")
    assert "password authentication failed" in caplog.text
    assert "password authentication failed" in bag_study("ui", "--port", free_port(), code=1).err
    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    bag_study("run")
    assert bag_study.stored() == before
    made = "SELECT partition FROM event_logs WHERE dagster_event_type LIKE '%ZATION' AND asset_key LIKE '%fold%'"
    assert sorted(column(made)) == ["exp|0", "exp|1"]
    assert not any(PASSWORD in path.read_text() for path in bag_study.folder.rglob("*.yaml"))
    with serving(bag_study, stop=True):
        wait_for(lambda: "SKIPPED" in column("SELECT status FROM job_ticks"))
    wait_for(lambda: not is_held(bag_study / "store/locks/ui.lock"))
    bag_study("forget", "p1", "--reason", "No consent.", "--yes")
    assert not any(column(f"SELECT id FROM {table}") for table in ("event_logs", "dynamic_partitions", "job_ticks"))


def test_a_password_in_the_study_is_refused_and_not_repeated(bag_study):
    bag_study.append('[compute]\npostgres = "postgresql://lab:secret@127.0.0.1/dagster"\n')
    message = bag_study("run", code=2).err
    assert ("PGPASSWORD" in message, "secret" in message) == (True, False)
