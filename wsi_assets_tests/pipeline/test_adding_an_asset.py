import os
import re
import shutil
import subprocess
from pathlib import Path

from wsi_assets_tests.support.studies import COMMAND

ROOT = Path(__file__).parents[2]


def test_the_contributing_pages_example_is_a_whole_asset(bag_study, tmp_path):
    checkout = tmp_path / "checkout"
    for folder in ("wsi_assets", "sql", "dagster_home"):
        shutil.copytree(ROOT / folder, checkout / folder)
    page = (ROOT / "docs/contributing.md").read_text()
    files = re.findall(r"```\w+\n(?:#|--) (\S+\.(?:py|sql))\n(.*?)```", page, re.DOTALL)
    assert len(files) == 2
    for name, text in files:
        (checkout / name).write_text(text)

    shutil.rmtree(bag_study / "dagster_home")  # Without a history, the run need not import Dagster.
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    ran = subprocess.run([*COMMAND, "run"], cwd=bag_study.folder, env=environment, capture_output=True, text=True)
    assert "Made 1 bag_sizes." in ran.stderr
    patches = sorted(6 + seed % 20 for seed in range(0, 48, 2))  # As the bags of class A were drawn.
    median = (patches[11] + patches[12]) / 2
    assert bag_study.sql("SELECT experiment, median_patches FROM bag_sizes WHERE label = 'A'") == [("exp", median)]
