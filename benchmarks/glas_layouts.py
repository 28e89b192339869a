"""Slides laid out from GlaS fields: real tissue pixels, in arrangements whose truth is known."""

import json
import shutil

import cv2
import numpy as np
from common import DATA, WORK, write_study
from PIL import Image

from wsi_assets.cohorts.sheet import read_sheet
from wsi_assets.cohorts.split_files import read_split_folder
from wsi_assets.slides.synthetic import write_pyramid

GLAS_MPP = 0.62
FIELD_PX = (560, 430)
_GLASS_PX = 160


def fields(*, held_out_only):
    """Return the slide ids by label. The held-out patients are those that the first two given folds test."""
    rows = read_sheet(DATA / "glas/labels.csv").rows
    folds = read_split_folder(DATA / "glas/splits", {row.slide_id: row.case_id for row in rows})[:2]
    held_out = [row for row in rows if any(fold[row.slide_id] == "test" for fold in folds)]
    chosen = held_out if held_out_only else rows
    return {label: [row for row in chosen if row.get("label") == label] for label in ("benign", "malignant")}


def lay_out(rows, across, *, mpp):
    """Return the fields edge to edge on glass, resampled to `mpp`."""
    cut = [np.asarray(Image.open(DATA / f"glas/images/{row.slide_id}.jpg").crop((0, 0, *FIELD_PX))) for row in rows]
    tissue = np.vstack([np.hstack(cut[start : start + across]) for start in range(0, len(cut), across)])
    on_glass = np.pad(tissue, [(_GLASS_PX,) * 2] * 2 + [(0, 0)], constant_values=243)
    return cv2.resize(on_glass, None, fx=GLAS_MPP / mpp, fy=GLAS_MPP / mpp, interpolation=cv2.INTER_CUBIC)


def big_slide(across, down, label=None):
    """Return the path of a slide of fields in a random order, at 0.5 µm/px. With `label`, of held-out patients."""
    if not (path := WORK / f"glas_{across}x{down}{label or ''}.tiff").exists():
        rows = [row for own in fields(held_out_only=False).values() for row in own]
        rows = fields(held_out_only=True)[label] if label else rows
        chosen = [rows[index] for index in np.random.default_rng(0).integers(len(rows), size=across * down)]
        write_pyramid(path, lay_out(chosen, across, mpp=0.5), mpp=0.5)
    return path


def layouts_study():
    """Write a study that trains on the other patients, and tests on rescans and on slides of mixed fields."""
    held_out, rng = fields(held_out_only=True), np.random.default_rng(0)
    patients = ", ".join(sorted({f"'{row.case_id}'" for own in held_out.values() for row in own}))
    training = f"""cohort = "glas"
        where = "case_id NOT IN ({patients})"
        splits = {{ scheme = "kfold", folds = 3, val = 0.2 }}"""
    experiments = f"""[experiments.glas]
        {training}
        external = ["at_50", "at_25", "at_33", "native_25", "native_33", "mixed"]
        [experiments.raw_attention]
        {training}
        external = ["mixed"]
        attention_map = "attention"
    """
    folder = write_study("layouts", experiments)
    if (folder / "mixed.csv").exists():
        return folder

    def draw(count, malignant):
        labels = rng.permutation(["malignant"] * malignant + ["benign"] * (count - malignant))
        return [held_out[label][rng.integers(len(held_out[label]))] for label in labels]

    for number in range(10):
        rows = draw(4, number % 5)
        for mpp in (0.25, 0.328, 0.5):
            write_pyramid(folder / f"at_{mpp}/r{number}.tiff", lay_out(rows, 2, mpp=mpp), mpp=mpp)
    (folder / "rescans.csv").write_text(
        "case_id,slide_id\n" + "".join(f"r{number},r{number}\n" for number in range(10))
    )

    shutil.rmtree(folder / "truth", ignore_errors=True)
    (folder / "truth").mkdir()
    for number in range(6):
        rows = draw(12, 6)
        write_pyramid(folder / f"mixed/m{number}.tiff", lay_out(rows, 4, mpp=0.5), mpp=0.5)
        square = np.array([[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]])
        places = [(index % 4, index // 4) for index, row in enumerate(rows) if row.get("label") == "malignant"]
        outlines = [(((square + place) * FIELD_PX + _GLASS_PX) * GLAS_MPP / 0.5).tolist() for place in places]
        features = [{"geometry": {"type": "Polygon", "coordinates": [outline]}} for outline in outlines]
        (folder / f"truth/m{number}.geojson").write_text(json.dumps(features))
    (folder / "mixed.csv").write_text("case_id,slide_id,label\n" + "".join(f"m{n},m{n},malignant\n" for n in range(6)))
    return folder
