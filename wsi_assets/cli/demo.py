"""`wsi-assets demo`: draw synthetic specimens, make up their patients, and run their study."""

import json
import shlex
import shutil
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

import cv2
import numpy as np
import polars as pl
import shapely
from numpy.typing import ArrayLike, NDArray

from wsi_assets import machine
from wsi_assets.cli.printing import progress_bars, say
from wsi_assets.cli.running import run_study
from wsi_assets.cli.starting import template, write_template
from wsi_assets.drafts import replacing
from wsi_assets.errors import StudyError
from wsi_assets.slides.slide import Pixels
from wsi_assets.slides.synthetic import Pattern, write_pyramid
from wsi_assets.study import STUDY_FILE

Points = NDArray[np.float64]
"""Shaped [..., 2]: x then y, in µm from the slide's corner."""
Rgb = tuple[int, int, int]
GLASS = (244, 243, 245)
_STROMA, _PALE_FIBRE, _DEEP_FIBRE = (236, 178, 207), (246, 214, 230), (224, 146, 189)
_CYTOPLASM, _NUCLEUS, _NUCLEOLUS, _LYMPHOCYTE = (200, 136, 192), (112, 72, 158), (70, 36, 112), (58, 36, 116)
_MARGIN_UM = 90
_MOST_LYMPHOCYTES_PER_MM2 = 5000
_FRACTION_BITS = 4
SHEET = "labels.csv"
MISLABELLED, BLANK = "synthetic_07", "synthetic_blank"
SPARE_BIOPSY = "spare_scans/synthetic_B2_core1.tiff"
_PATIENTS, _EXTERNAL_PATIENTS, _ARCHIVED_PATIENTS = 66, 8, 8
_MPP, _OTHER_SCANNERS_MPP = 0.5, 0.328
_PIECE_UM, _CORE_UM, _LARGE_UM = (840, 640), (1400, 390), (1400, 1050)
_SUBTYPES: tuple[Pattern, ...] = get_args(Pattern)


@dataclass(frozen=True, kw_only=True)
class Specimen:
    """A tumour in stroma, of no real disease. It is the same at every resolution, so it can be scanned twice."""

    seed: int
    subtype: Pattern
    size_um: tuple[float, float]
    lymphocytes: float
    """From 0, for none, to 1."""

    @property
    def tissue(self) -> Points:
        half = np.divide(self.size_um, 2)
        return _lobed(np.random.default_rng([self.seed, 0]), half + _MARGIN_UM, half, 0.03)

    @property
    def tumour(self) -> shapely.Polygon:
        rng, half = np.random.default_rng([self.seed, 1]), np.divide(self.size_um, 2)
        centre = half + _MARGIN_UM + half * (rng.choice([-0.3, 0.3]), rng.uniform(-0.15, 0.15))
        outline = shapely.Polygon(_lobed(rng, centre, half * (0.52, 0.68), 0.07))
        parts: list[shapely.Polygon] = shapely.get_parts(outline & shapely.Polygon(self.tissue)).tolist()
        return max(parts, key=lambda part: part.area)

    def scan(self, mpp: float) -> Pixels:
        canvas = _Canvas(np.add(self.size_um, 2 * _MARGIN_UM), mpp, np.random.default_rng([self.seed, 2]))
        _draw_stroma(canvas)
        canvas.ovals(canvas.scattered(self.lymphocytes * _MOST_LYMPHOCYTES_PER_MM2), (2.8, 2.5), _LYMPHOCYTE)
        for centre, radius_um in _nests(canvas, self.tumour):
            (_draw_gland if self.subtype == "glands" else _draw_sheet)(canvas, centre, radius_um)
        return canvas.stained(self.tissue)


class _Canvas:
    """Takes µm, so that no random draw depends on the resolution."""

    def __init__(self, extent_um: Points, mpp: float, rng: np.random.Generator) -> None:
        self.rng, self._extent_um, self._mpp = rng, extent_um, mpp
        self._size_px = np.round(extent_um / mpp).astype(int).tolist()
        self._pixels = cv2.resize(np.array([[_STROMA]], np.uint8), self._size_px, interpolation=cv2.INTER_NEAREST)

    def scattered(self, per_mm2: float) -> Points:
        return self.rng.uniform(0, self._extent_um, (int(per_mm2 * self._extent_um.prod() / 1e6), 2))

    def fill(self, outline: Points, colour: Rgb) -> None:
        cv2.fillPoly(self._pixels, [self._fixed(outline)], colour, cv2.LINE_AA, _FRACTION_BITS)

    def lines(self, paths: Points, width_um: float, colour: Rgb) -> None:
        width_px = max(1, round(width_um / self._mpp))
        cv2.polylines(self._pixels, list(self._fixed(paths)), False, colour, width_px, cv2.LINE_AA, _FRACTION_BITS)

    def ovals(
        self, centres: Points, radii_um: tuple[float, float], colour: Rgb, angles: ArrayLike | None = None
    ) -> None:
        count = len(centres)
        turns = np.degrees(self.rng.uniform(0, np.pi, count) if angles is None else np.asarray(angles))
        sizes = 2 * self.rng.uniform(0.8, 1.2, (count, 2)) * radii_um / self._mpp
        colours = colour + self.rng.normal(0, 10, (count, 1))
        for *oval, own in zip(*(each.tolist() for each in (centres / self._mpp, sizes, turns, colours)), strict=True):
            cv2.ellipse(self._pixels, tuple(oval), own, cv2.FILLED, cv2.LINE_AA)

    def stained(self, tissue: Points) -> Pixels:
        """Add grain and this slide's own tint, and leave glass outside the tissue."""
        grain = self.rng.normal(128, 5, (self._extent_um[::-1] / 2).astype(int)).astype(np.uint8)
        shade = cv2.cvtColor(cv2.resize(grain, self._size_px), cv2.COLOR_GRAY2RGB)
        tinted = cv2.transform(self._pixels, np.diag(self.rng.normal(1, 0.012, 3)))
        self._pixels = cv2.addWeighted(tinted, 1, shade, 1, -128)
        corners = np.array([(0, 0), (1, 0), (1, 1), (0, 1)]) * self._extent_um
        outside = [self._fixed(corners), self._fixed(tissue)]
        cv2.fillPoly(self._pixels, outside, GLASS, cv2.LINE_AA, _FRACTION_BITS)
        return np.asarray(cv2.GaussianBlur(self._pixels, (0, 0), 0.4 / self._mpp), np.uint8)

    def _fixed(self, points: Points) -> NDArray[np.int32]:
        return np.asarray(points / self._mpp * 2**_FRACTION_BITS, np.int32)


def _draw_stroma(canvas: _Canvas) -> None:
    phase = canvas.rng.uniform(0, 2 * np.pi, 2)

    def flow(points: Points) -> Points:
        return np.asarray(0.7 * np.sin(points / (210, 160) + phase).sum(axis=1))

    for colour in (_PALE_FIBRE, _DEEP_FIBRE):
        path = [canvas.scattered(1000)]
        for _ in range(4):
            path.append(path[-1] + 14 * _towards(flow(path[-1]) + canvas.rng.normal(0, 0.2, len(path[-1]))))
        canvas.lines(np.stack(path, axis=1), 2, colour)
    spindles = canvas.scattered(450)
    canvas.ovals(spindles, (5.5, 1.4), _NUCLEUS, flow(spindles))


def _nests(canvas: _Canvas, tumour: shapely.Polygon) -> list[tuple[Points, float]]:
    """Pack the tumour with circles, the largest first."""
    places = canvas.scattered(2500)
    places = places[shapely.contains_xy(tumour.buffer(-15), places)]
    nests: list[tuple[Points, float]] = []
    room_um = np.full(len(places), np.inf)
    for at, radius_um in enumerate(np.geomspace(60, 18, len(places)).tolist()):
        if room_um[at] > radius_um:
            nests.append((places[at], radius_um))
            room_um = np.minimum(room_um, np.linalg.norm(places - places[at], axis=1) - radius_um)
    return nests


def _draw_gland(canvas: _Canvas, centre: Points, radius_um: float) -> None:
    wall = _lobed(canvas.rng, 0, radius_um, 0.06, corners=int(radius_um * 0.8))
    canvas.fill(centre + wall, _CYTOPLASM)
    canvas.fill(centre + wall * max(0.2, 1 - 21 / radius_um), GLASS)
    nuclei = wall * (1 - canvas.rng.uniform(5.5, 8, (len(wall), 1)) / radius_um)
    canvas.ovals(centre + nuclei, (4.8, 2.3), _NUCLEUS, np.arctan2(nuclei[:, 1], nuclei[:, 0]))


def _draw_sheet(canvas: _Canvas, centre: Points, radius_um: float) -> None:
    canvas.fill(centre + _lobed(canvas.rng, 0, radius_um * 1.05, 0.06), _CYTOPLASM)
    order = np.arange(int((radius_um / 7.5) ** 2)) + 0.5  # A sunflower's spiral spreads the cells evenly.
    nuclei = centre + 7 * np.sqrt(order)[:, None] * _towards(2.4 * order) + canvas.rng.normal(0, 1.5, (len(order), 2))
    canvas.ovals(nuclei, (4.6, 3.6), _NUCLEUS)
    canvas.ovals(nuclei, (1.2, 1.2), _NUCLEOLUS)


def _lobed(
    rng: np.random.Generator, centre: ArrayLike, radii_um: ArrayLike, depth: float, *, corners: int = 120
) -> Points:
    angles = np.linspace(0, 2 * np.pi, corners, endpoint=False)
    wobble = 1 + depth * np.sin(np.outer(angles, (2, 3, 5)) + rng.uniform(0, 2 * np.pi, 3)).sum(axis=1, keepdims=True)
    return np.asarray(np.add(centre, np.multiply(_towards(angles) * wobble, radii_um)))


def _towards(angles: Points) -> Points:
    return np.stack([np.cos(angles), np.sin(angles)], axis=1)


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
    archived = [_patient(300 + number) for number in range(_ARCHIVED_PATIENTS)]
    external[0] = rescanned = replace(external[0], specimen=replace(external[0].specimen, size_um=_LARGE_UM))
    scans = {f"slides/{one.slide_id}.tiff": (one.specimen, one.mpp) for one in (*own, *external, *archived)} | {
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
    _write_sheet(folder / "archive.csv", [{key: one.row[key] for key in ("case_id", "slide_id")} for one in archived])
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
    with replacing(path) as draft:
        pl.DataFrame(rows).write_csv(draft)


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
    code = run_study(folder, [])
    if not code:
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
