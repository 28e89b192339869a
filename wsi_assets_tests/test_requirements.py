"""What the package promises of Python and of DuckDB's clients."""

import os
import subprocess
import sys
import tomllib
from importlib.metadata import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

READ_EVERY_TABLE = """
import duckdb, sys
database = duckdb.connect(sys.argv[1], read_only=True)
for (name,) in database.sql("SHOW TABLES").fetchall():
    print(name, len(database.sql(f"FROM {name}").fetchall()))
print(database.sql("SELECT slide_id, map_keys(probabilities) FROM slide_predictions ORDER BY ALL").fetchall())
print(duckdb.__version__)
"""


def test_every_dependency_supports_every_python_that_we_claim():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    versions = [f"3.{minor}.{patch}" for minor in range(8, 20) for patch in range(20)]
    claimed = set(SpecifierSet(project["requires-python"]).filter(versions))
    assert claimed
    for name in (Requirement(line).name for line in project["dependencies"]):
        assert claimed <= set(SpecifierSet(metadata(name).get("Requires-Python", "")).filter(versions)), name


@pytest.mark.skipif(not os.environ.get("WSI_ASSETS_OLD_DUCKDB"), reason="WSI_ASSETS_OLD_DUCKDB names no older client.")
def test_an_older_client_reads_every_table_and_view(finished_bag_study):
    def read(folder):
        command = [sys.executable, "-c", READ_EVERY_TABLE, finished_bag_study / "results.duckdb"]
        return subprocess.check_output(command, env=os.environ | {"PYTHONPATH": folder}, text=True).splitlines()

    *expected, ours = read("")
    for folder in os.environ["WSI_ASSETS_OLD_DUCKDB"].split(os.pathsep):
        *found, theirs = read(folder)
        assert (found, theirs != ours) == (expected, True)
