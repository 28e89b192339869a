"""A run with nothing to do, on ten folds of 958 bags."""

import shutil

from common import COMMAND, WORK, watch, write_study

shutil.rmtree(WORK / "second_run", ignore_errors=True)
study = write_study("second_run")


def artefacts():
    return {path: path.stat().st_mtime_ns for path in study.glob("store/*/??/*/*")}


first, _ = watch([*COMMAND, "run", "--study", study])
before = artefacts()
second, _ = watch([*COMMAND, "run", "--study", study])
print(f"First run, of one epoch: {first:.1f} s. Second: {second:.1f} s, or {second / first:.2f} of it.")
print(f"Files rewritten: {len(artefacts().items() - before.items())} of {len(before)}.")
