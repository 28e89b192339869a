"""From the end of a slow copy to the row in `scores`, with the daemon and default settings."""

import shutil
import sys
import time

from common import HERE, WORK, call
from glas_layouts import big_slide, layouts_study

sys.path.append(str(HERE.parent))
from wsi_assets_tests.support.processes import serving, wait_for
from wsi_assets_tests.support.studies import StudyFolder

call(trained := layouts_study(), "run", quietly=True)
shutil.rmtree(WORK / "arrival", ignore_errors=True)
study = StudyFolder(WORK / "arrival")
call(trained, "export", "--experiment", "glas", study / "model")
(study / "study.toml").write_text('inboxes.scans = { folder = "inbox", model_folder = "model" }')
(study / "inbox").mkdir()

with serving(study):
    wait_for((study / "results.duckdb").exists)
    for count, size in enumerate([(2, 2), (3, 2), (2, 3)], start=1):
        time.sleep(12)  # The last run has ended, so this scan waits for a cold one.
        content = big_slide(*size).read_bytes()
        with (study / f"inbox/{count}.tiff").open("wb", buffering=0) as file:
            for start in range(0, len(content), 300_000):
                time.sleep(1)
                file.write(content[start : start + 300_000])
        copied = time.perf_counter()
        wait_for(lambda count=count: study.value("SELECT count(*) FROM scores WHERE status = 'ok'") == count)
        seconds, patches = time.perf_counter() - copied, study.value("SELECT arg_max(patches, scored_at) FROM scores")
        print(
            f"{patches} patches: a row after {seconds:.1f} s, {seconds / 10:.1f} times the wait for the copy to settle."
        )
