"""Make up the demo's patients, and write their slides and sheets."""

import csv
import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

import numpy as np
import shapely

from wsi_assets import machine
from wsi_assets.cli.demo.specimens import GLASS, Specimen
from wsi_assets.drafts import replacing
from wsi_assets.slides.pyramids import write_pyramid
from wsi_assets.slides.synthetic import Pattern

SHEET = "labels.csv"
MISLABELLED, BLANK = "synthetic_07", "synthetic_blank"
SPARE_BIOPSY = "spare_scans/synthetic_B2_core1.tiff"
_PATIENTS, _EXTERNAL_PATIENTS = 66, 8
_MPP, _OTHER_SCANNERS_MPP = 0.5, 0.328
_PIECE_UM, _CORE_UM, _LARGE_UM = (840, 640), (1400, 390), (1400, 1050)
_SUBTYPES: tuple[Pattern, ...] = get_args(Pattern)


@dataclass(frozen=True)
class _Patient:
    slide_id: str
    specimen: Specimen
    mpp: float
    row: dict[str, object]


def write_cohorts(folder: Path, on_progress: Callable[[str, float, int], None]) -> None:
    """`SHEET` is written last, so it shows that all is there."""
    own = [_patient(number) for number in range(_PATIENTS)]
    external = [_patient(100 + number) for number in range(_EXTERNAL_PATIENTS)]
    external[0] = rescanned = replace(external[0], specimen=replace(external[0].specimen, size_um=_LARGE_UM))
    scans = {f"slides/{one.slide_id}.tiff": (one.specimen, one.mpp) for one in (*own, *external)} | {
        f"inbox/3dhistech/{rescanned.slide_id}.tiff": (rescanned.specimen, _OTHER_SCANNERS_MPP),
        "inbox/bwh_biopsy/synthetic_B1_core1.tiff": (_core(200, "sheets"), _MPP),
        "inbox/bwh_biopsy/synthetic_B1_core2.tiff": (_core(201, "sheets"), _MPP),
        SPARE_BIOPSY: (_core(202, "glands"), _MPP),
    }

    def write_scan(name: str) -> None:
        specimen, mpp = scans[name]
        write_pyramid(folder / name, specimen.scan(mpp), mpp=mpp)

    with ThreadPoolExecutor(min(4, machine.cores())) as threads:
        for done, _ in enumerate(threads.map(write_scan, scans), start=1):
            on_progress("synthetic slides", done, len(scans))
    write_pyramid(folder / f"slides/{BLANK}.tiff", np.full((1024, 1024, 3), GLASS, np.uint8), mpp=_MPP)
    _write_outline(folder / "annotations", external[1])
    _write_sheet(folder / "external.csv", [one.row for one in external])
    _write_sheet(folder / SHEET, [*(one.row for one in own), own[0].row | {"slide_id": BLANK}])


def _patient(number: int) -> _Patient:
    rng, slide_id = np.random.default_rng(number), f"synthetic_{number:02}"
    width_um, height_um = np.multiply(_CORE_UM if number % 3 == 0 else _PIECE_UM, rng.uniform(0.9, 1.15, 2))
    lymphocytes, age = rng.uniform(), int(rng.uniform(45, 85))
    specimen = Specimen(
        seed=number, subtype=_SUBTYPES[number % 2], size_um=(width_um, height_um), lymphocytes=lymphocytes
    )
    hazard = np.exp(0.09 * (age - 65) - 6 * (lymphocytes - 0.5))
    lived, followed = 40 * (rng.exponential() / hazard) ** 0.5, rng.uniform(40, 100)
    row = {
        "case_id": f"patient_{number:02}",
        "slide_id": slide_id,
        "label": _SUBTYPES[(number + (slide_id == MISLABELLED)) % 2],
        "age": age,
        "months": f"{min(lived, followed):.1f}",
        "death": int(lived < followed),
    }
    return _Patient(slide_id, specimen, _OTHER_SCANNERS_MPP if number % 5 == 4 else _MPP, row)


def _core(seed: int, subtype: Pattern) -> Specimen:
    return Specimen(seed=seed, subtype=subtype, size_um=_CORE_UM, lymphocytes=0.4)


def _write_outline(folder: Path, patient: _Patient) -> None:
    outline = shapely.transform(patient.specimen.tumour, lambda points_um: (points_um / patient.mpp).round())
    feature = {"type": "Feature", "geometry": outline.__geo_interface__}
    folder.mkdir(exist_ok=True)
    (folder / f"{patient.slide_id}.geojson").write_text(json.dumps(feature), encoding="utf-8")


def _write_sheet(path: Path, rows: Sequence[dict[str, object]]) -> None:
    with replacing(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        sheet = csv.DictWriter(file, rows[0], lineterminator="\n")
        sheet.writeheader()
        sheet.writerows(rows)
