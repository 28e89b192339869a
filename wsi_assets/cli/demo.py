"""`wsi-assets demo`: a small study of synthetic slides, run with the real encoder."""

import shlex
from pathlib import Path
from typing import get_args

import numpy as np

from wsi_assets.cli.printing import progress_bars, say
from wsi_assets.cli.running import run_study
from wsi_assets.cli.starting import template, write_template
from wsi_assets.errors import StudyError
from wsi_assets.slides.synthetic import Pattern, draw_slide, write_pyramid
from wsi_assets.study.folder import STUDY_FILE

_SLIDES = 30
_SCANNER_MPP = (0.5, 0.5, 0.25, 0.5, 0.328)


def run_demo(folder: Path) -> int:
    """Return the exit code."""
    if not _is_demo(folder):
        if folder.exists() and any(folder.iterdir()):
            raise StudyError(f"{folder} holds other files. Give the demo a new folder: wsi-assets demo FOLDER.")
        write_template(folder, "demo")
    if not (folder / "labels.csv").exists():
        _write_cohort(folder)
    code = run_study(folder, [])
    study = f"--study {shlex.quote(str(folder))}"
    print(
        "\nThese results come from synthetic slides, and say nothing about real tissue. Next:\n"
        f"  wsi-assets ui {study}, then copy a slide into {folder / 'inbox/bwh_biopsy'}\n"
        f"  wsi-assets sql where_the_time_went {study}\n"
        f"  edit a label in {folder / 'labels.csv'}, then: wsi-assets status {study}"
    )
    return code


def _is_demo(folder: Path) -> bool:
    first_line = template("demo").splitlines()[0]
    return (folder / STUDY_FILE).is_file() and (folder / STUDY_FILE).read_bytes().startswith(first_line.encode())


def _write_cohort(folder: Path) -> None:
    say(f"Drawing synthetic slides in {folder}, one of them blank.")
    lines = ["case_id,slide_id,label"]
    with progress_bars() as on_progress:
        for number in range(_SLIDES):
            pattern, mpp = get_args(Pattern)[number % 2], _SCANNER_MPP[number % len(_SCANNER_MPP)]
            name = f"synthetic_{number:02}"
            write_pyramid(folder / "slides" / f"{name}.tiff", draw_slide(pattern, seed=number, mpp=mpp), mpp=mpp)
            lines.append(f"patient_{number:02},{name},{pattern}")
            on_progress("synthetic slides", number + 1, _SLIDES)
    write_pyramid(folder / "slides" / "synthetic_blank.tiff", np.full((1024, 1024, 3), 243, np.uint8), mpp=0.5)
    core = draw_slide("sheets", seed=_SLIDES, tissue_um=(2000, 330))
    write_pyramid(folder / "inbox/bwh_biopsy/synthetic_core.tiff", core, mpp=0.5)
    write_pyramid(folder / "inbox/3dhistech/synthetic_00.tiff", draw_slide("glands", seed=0, mpp=0.328), mpp=0.328)
    lines.append("patient_00,synthetic_blank,glands")
    (folder / "labels.csv").write_text("\n".join(lines) + "\n", encoding="utf-8")
