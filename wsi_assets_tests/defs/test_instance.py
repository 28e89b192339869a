import random
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import dagster as dg
import pytest
from sqlalchemy import Engine, event

from wsi_assets.defs import instance as own_instance
from wsi_assets.defs.instance import open_instance, set_aside_damage
from wsi_assets.errors import StudyError, WsiAssetsError
from wsi_assets.study.loading import load_study

STUDY = '[cohorts.main]\nlabels = "labels.csv"\nfeatures = "bags"\n'
CORE = ["history/runs.db", "history/runs/index.db", "schedules/schedules.db"]
DAMAGE = {
    "emptied": lambda whole: b"",
    "halved": lambda whole: whole[: len(whole) // 8192 * 4096],
    "last byte cut": lambda whole: whole[:-1],
    "garbage": lambda whole: random.Random(0).randbytes(len(whole)),
    "garbage after the header": lambda whole: whole[:4096] + random.Random(0).randbytes(len(whole) - 4096),
}


@dg.asset
def one() -> None:
    pass


def record_a_run(home):
    """Return how many runs the history then holds, having read each one's log."""
    with open_instance(load_study(home.parent)) as instance:
        dg.materialize([one], instance=instance)
        instance.all_instigator_state()
        return len([instance.all_logs(run.run_id) for run in instance.get_runs()])


def open_once(study):
    with open_instance(study):
        pass


def run_log(home):
    return next(path for path in home.glob("history/runs/*.db") if path.name not in {"index.db", ".db"})


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.name == own_instance.__name__]


@pytest.fixture(scope="module")
def used(tmp_path_factory):
    folder = tmp_path_factory.mktemp("used")
    (folder / "study.toml").write_text(STUDY)
    record_a_run(folder / "dagster_home")
    return folder


@pytest.fixture
def home(used, tmp_path):
    home = shutil.copytree(used, tmp_path / "study") / "dagster_home"
    set_aside_damage(home)  # Damage must be seen in what was once found sound.
    return home


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", CORE)
def test_a_damaged_history_is_set_aside_with_one_warning(home, caplog, name, damage):
    (home / name).write_bytes(DAMAGE[damage]((home / name).read_bytes()))
    if damage == "garbage":
        assert [record_a_run(home), record_a_run(home)] == [1, 2]
    else:  # What follows is the same for all, as no database is left.
        set_aside_damage(home)
        assert not list(home.glob("[hs]*/**/*.db"))
    (warning,), (aside,) = warnings_in(caplog), home.glob("damaged-*")
    assert name in warning
    assert str(aside) in warning
    assert (aside / name).exists()


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_log_costs_only_that_runs_log(home, caplog, damage):
    log = run_log(home)
    log.write_bytes(DAMAGE[damage](log.read_bytes()))
    assert record_a_run(home) == 2
    assert [log.name in warning for warning in warnings_in(caplog)] == [True] * (damage != "emptied")


def test_damage_too_deep_to_look_for_fails_once_in_plain_words(home, monkeypatch):
    monkeypatch.setattr(own_instance, "_READ_IN_FULL_BYTES", 0)
    with closing(sqlite3.connect(home / CORE[0])) as database:
        ((page,),) = database.execute("SELECT rootpage FROM sqlite_master WHERE name = 'runs'")
    with (home / CORE[0]).open("r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(b"\xff" * 4096)
    with pytest.raises(WsiAssetsError, match=r"dagster_home is damaged\. Run again"):
        record_a_run(home)
    assert record_a_run(home) == 1


def test_ctrl_c_at_any_stage_of_the_first_opening_does_no_lasting_harm(tmp_path):
    def open_with_ctrl_c(folder, at_statement):
        statements = []

        def count(connection, cursor, statement, *rest):
            statements.append(statement)
            if len(statements) == at_statement:
                raise KeyboardInterrupt

        folder.mkdir()
        (folder / "study.toml").write_text(STUDY)
        event.listen(Engine, "before_cursor_execute", count)
        try:
            open_once(load_study(folder))
        finally:
            event.remove(Engine, "before_cursor_execute", count)
        return len(statements)

    total = open_with_ctrl_c(tmp_path / "whole", None)
    for statement in range(1, total, total // 6):
        with pytest.raises(KeyboardInterrupt):
            open_with_ctrl_c(tmp_path / str(statement), statement)
        assert record_a_run(tmp_path / str(statement) / "dagster_home") == 1


def test_a_locked_database_is_not_damaged(home, monkeypatch):
    monkeypatch.setattr(own_instance, "_WAIT_S", 0)
    with closing(sqlite3.connect(home / CORE[0])) as holder:
        holder.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE")
        set_aside_damage(home)
    assert record_a_run(home) == 2


@pytest.mark.parametrize("code", [sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE, sqlite3.SQLITE_READONLY])
def test_a_fault_of_the_disk_is_not_damage(home, monkeypatch, code):
    def refuse(*arguments, **options):
        error = sqlite3.OperationalError("refused")
        error.sqlite_errorcode = code
        raise error

    with monkeypatch.context() as patched:
        patched.setattr(sqlite3, "connect", refuse)
        with pytest.raises(WsiAssetsError, match="Check its disk"):
            record_a_run(home)
    assert record_a_run(home) == 2


def test_an_unchanged_log_is_not_opened_again(home, monkeypatch):
    opened, connect = [], sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", lambda name, **options: opened.append(name) or connect(name, **options))
    set_aside_damage(home)
    assert len(opened) == len(CORE)


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"# A comment\n",
        b"\xff\x00\x9c",
        b"words",
        b"- a list",
        b"telemetry: [",
        b"telemetry: 3",
        b"telemetri: {enabled: false}",
        b"run_monitoring: {enabled: maybe}",
        b"run_coordinator: {module: absent_module, class: Queue}",
        b"run_coordinator: {module: dagster.core.run_coordinator, class: QueuedRunCoordinator, config: {most: 1}}",
        b"compute_logs: {module: dagster, class: NoOp}",
    ],
)
def test_wrong_settings_are_named_and_deleting_them_mends_it(home, content):
    (own := home / "dagster.yaml").write_bytes(content)
    with pytest.raises(StudyError, match="Correct it, or delete it") as refusal:
        record_a_run(home)
    assert str(own) in str(refusal.value)
    own.unlink()
    with open_instance(load_study(home.parent)) as instance:
        assert len(instance.get_runs()) == 1


@pytest.mark.parametrize(
    ("text", "enabled"), [("nux: {enabled: false}", False), ("telemetry:", False), ("telemetry: {enabled: true}", True)]
)
def test_telemetry_is_on_only_when_asked_for(home, text, enabled):
    (home / "dagster.yaml").write_text(text)
    with open_instance(load_study(home.parent)) as instance:
        assert instance.get_settings("telemetry") == {"enabled": enabled}


def test_dagsters_own_commands_read_the_history(home):
    open_once(load_study(home.parent))
    with dg.DagsterInstance.from_config(str(home / "sqlite")) as plain:
        assert plain.all_logs(run_log(home).stem, dg.DagsterEventType.ASSET_MATERIALIZATION)


def test_two_first_runs_make_one_history(tmp_path):
    (tmp_path / "study.toml").write_text(STUDY)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: open_once(load_study(tmp_path)), range(2)))
    assert (record_a_run(tmp_path / "dagster_home"), list(tmp_path.glob("dagster_home/damaged-*"))) == (1, [])
