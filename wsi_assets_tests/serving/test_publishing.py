"""`results.duckdb` never lags in silence, and an edit takes no finished result away."""

import errno
from unittest.mock import patch

import duckdb
import pytest

from wsi_assets.engine.runner import Runner
from wsi_assets_tests.serving.test_versions import retrained, retrained_once, swap_labels  # noqa: F401
from wsi_assets_tests.support.viewer import reviewing

LIVE = "SELECT model_version FROM model_versions WHERE current"
RESULTS = "SELECT (SELECT count(*) FROM predictions), (SELECT count(*) FROM pooled_metrics)"


def test_a_deployment_that_was_not_published_is_told_and_the_next_command_mends_it(retrained):  # noqa: F811
    retrained("deploy", "exp", "--version", "1")
    with patch("shutil.copyfile", wraps=_filling_the_disk):
        assert "not published yet" in retrained("deploy", "exp", code=1).err
    assert retrained.value(LIVE) == 1
    said = retrained("status").out
    assert ("results.duckdb is behind" in said, "up to date" in said) == (True, False)
    assert retrained("sql", LIVE, "--csv").out.split() == ["model_version", "2"]
    assert "everything is up to date" in retrained("status").out

    swap_labels(retrained)  # Every result is stored, and the database shows the others.
    assert "results.duckdb is behind the study" in retrained("status").out


def _filling_the_disk(source, target):
    if target.name == "results.duckdb":
        raise OSError(errno.ENOSPC, "No space left on device")
    target.write_bytes(source.read_bytes())


def correct_in_viewer(study):
    with reviewing(study) as viewer:
        viewer.review("main/s0", "correct", {"label": "B"})
    study("sql", "FROM reviews")  # The database is replaced during the run.


@pytest.mark.parametrize(
    "edit", [correct_in_viewer, swap_labels, lambda study: study.append("[broken")], ids=["review", "sheet", "settings"]
)
def test_an_edit_during_a_run_takes_none_of_its_results_and_is_told(bag_study, edit):
    results, edits, close = bag_study.sql(RESULTS), [edit], Runner.close

    def edit_at_the_end(runner):
        while edits:
            edits.pop()(bag_study)
        close(runner)

    with patch.object(Runner, "close", edit_at_the_end):
        said = bag_study("run").err
    assert ("changed during the run" in said, "up to date" in said) == (True, False)
    assert bag_study.sql(RESULTS) == results != [(0, 0)]
    assert bag_study.value("SELECT count(*) FROM reviews") == (edit is correct_in_viewer)


def test_no_page_database_or_backup_of_the_users_is_replaced_or_cleaned(bag_study):
    bag_study("deploy", "exp")
    (backup := bag_study / "store/models/backup.tar").write_text("Mine")
    bag_study("clean", "--yes")
    assert backup.exists()
    (page := bag_study / "reports/index.html").write_text("My page")
    assert "index.html" in bag_study("run", code=2).err
    assert page.read_text() == "My page"
    page.unlink()
    (bag_study / "results.duckdb").unlink()
    duckdb.connect(bag_study / "results.duckdb").execute("CREATE TABLE mine AS SELECT 1").close()
    assert "results.duckdb" in bag_study("run", code=2).err
    assert bag_study.value("FROM mine") == 1
