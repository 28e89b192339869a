"""Write the demo's study, run it, and say what to open next."""

import shlex
import shutil
import sys
from pathlib import Path

from wsi_assets.cli.demo.cohorts import BLANK, MISLABELLED, SHEET, SPARE_BIOPSY, write_cohorts
from wsi_assets.cli.printing import progress_bars, say
from wsi_assets.cli.running import run_study
from wsi_assets.cli.starting import template, write_template
from wsi_assets.errors import StudyError
from wsi_assets.study.folder import STUDY_FILE


def run_demo(folder: Path) -> int:
    """Return the exit code. A demo that is already there is brought up to date, with its edits."""
    if not _is_demo(folder):
        if folder.exists() and any(folder.iterdir()):
            raise StudyError(f"{folder} holds other files. Give the demo a new folder: wsi-assets demo FOLDER.")
        write_template(folder, "demo")
    if not (folder / SHEET).exists():
        say(f"Drawing synthetic slides in {folder}, then running their study. That takes a few minutes.")
        with progress_bars() as on_progress:
            write_cohorts(folder, on_progress)
    if not (code := run_study(folder, [])):
        print(_next_steps(folder))
    return code


def _is_demo(folder: Path) -> bool:
    first_line = template("demo").splitlines()[0]
    return (folder / STUDY_FILE).is_file() and (folder / STUDY_FILE).read_bytes().startswith(first_line.encode())


def _next_steps(folder: Path) -> str:
    def command(*words: str) -> str:
        return shlex.join([*_program(), *words, "--study", str(folder)])

    return f"""
The demo is done. Its slides and patients are synthetic, so these results say nothing about real tissue.
On purpose, {BLANK} has no tissue and {MISLABELLED} has the wrong label.

1. See the slides under their heatmaps. Look for the wrong label in the viewer's queue, and correct it.
     {command("view")}
2. Read the report, with its ROC and survival curves, in your browser.
     {(folder / "reports/index.html").resolve().as_uri()}
3. Start Dagster's UI. From another terminal, drop a biopsy into an inbox, and see it scored.
     {command("ui")}
     {shlex.join(["cp", str(folder / SPARE_BIOPSY), str(folder / "inbox/bwh_biopsy")])}
4. Ask the results a question, in SQL or by a ready query.
     {command("sql", "latest_scores")}

{folder / STUDY_FILE} describes all of this. To start on your own slides: {shlex.join([*_program(), "init"])}"""


def _program() -> list[str]:
    """Return what the user must type, since `make demo` activates no environment."""
    called = Path(sys.argv[0])
    if called.name == "__main__.py":
        return [sys.executable, "-m", "wsi_assets"]
    on_path = shutil.which(called.name)
    return [called.name if on_path and Path(on_path).resolve() == called.resolve() else str(called)]
