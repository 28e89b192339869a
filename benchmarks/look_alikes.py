"""Count the false and the found pairs of look-alikes on public data, and time the search on more and more slides.

`python look_alikes.py tcga glas biopsy scale` runs all four parts. The scanners are synthetic.
"""

import csv
import sys
from collections import Counter

import cv2
import numpy as np
import openslide
from common import DATA, call, fresh_study, timed
from PIL import Image

import wsi_assets
from wsi_assets.cohorts.likeness import Sketch, look_alikes, mapped
from wsi_assets.slides.synthetic import write_pyramid

COHORT = '[cohorts.all]\nlabels = "labels.csv"\nslides = "slides"\nids_as_written = true\nencoders = ["resnet50_a1"]\n'
PIECE_PX, MARGIN_PX = 1792, 256


def moved(pixels, rng, degrees, shift_px):
    height, width = pixels.shape[:2]
    motion = cv2.getRotationMatrix2D((width / 2, height / 2), rng.uniform(-degrees, degrees), 1)
    motion[:, 2] += rng.uniform(-shift_px, shift_px, 2)
    return cv2.warpAffine(pixels, motion, (width, height), flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT)


def on_another_scanner(pixels):
    """It is softer, darker and redder."""
    return (255 * (cv2.GaussianBlur(pixels, (0, 0), 0.7) / 255) ** (1.15 * np.array([1, 1.08, 0.95]))).astype(np.uint8)


def count_pairs(folder):
    """Each file is a patient of its own. A copy is named `kind-original`."""
    names = sorted(path.stem for path in (folder / "slides").iterdir())
    (folder / "labels.csv").write_text("case_id,slide_id\n" + "".join(f"{name},{name}\n" for name in names))
    call(folder, "run", quietly=True)
    pairs = set(
        map(frozenset, wsi_assets.open_study(folder).sql("SELECT slide_id, other_slide_id FROM look_alikes").rows())
    )
    copies = [name.split("-") for name in names if "-" in name]
    found = Counter(kind for kind, original in copies if {original, f"{kind}-{original}"} in pairs)
    false = sum(len({name.rpartition("-")[2] for name in pair}) > 1 for pair in pairs)
    shares = ", ".join(
        f"{kind} {found[kind]} of {count}" for kind, count in Counter(kind for kind, _ in copies).items()
    )
    print(f"{folder.name}: {shares}; {false} false pairs among {len(names)} slides")


def glas():
    folder = fresh_study("look_alikes_glas", f'{COHORT}source_mpp = 0.62\npreset = "photo"\n')
    (slides := folder / "slides").mkdir()
    with (DATA / "glas/labels.csv").open() as sheet:
        names = [row["slide_id"] for row in csv.DictReader(sheet)]
    for name in names:
        (slides / f"{name}.jpg").symlink_to(DATA / f"glas/images/{name}.jpg")
    for seed, name in enumerate(names[::4]):
        rng, pixels = np.random.default_rng(seed), np.asarray(Image.open(slides / f"{name}.jpg"))
        rescan = (moved(pixels, rng, 2, 30) * rng.uniform(0.97, 1.03)).clip(0, 255).astype(np.uint8)
        other = on_another_scanner(moved(pixels, rng, 2, 30))
        for kind, copy, quality in (("exported", pixels, 70), ("rescanned", rescan, 85), ("elsewhere", other, 85)):
            Image.fromarray(copy).save(slides / f"{kind}-{name}.jpg", quality=quality)
    count_pairs(folder)


def biopsy():
    """Pieces of one slide are hard to tell apart. A copy's patches lie up to half a patch from the original's."""
    folder = fresh_study("look_alikes_biopsy", f'{COHORT}preset = "bwh_biopsy"\n')
    slide, side = openslide.OpenSlide(DATA / "biopsy/colon_biopsy.tif"), PIECE_PX // 32
    is_tissue = np.asarray(slide.get_thumbnail([px // 32 for px in slide.dimensions]).convert("HSV"))[..., 1] > 25
    rows, columns = (range(0, length - side, side) for length in is_tissue.shape)
    pieces = sorted((is_tissue[y : y + side, x : x + side].mean(), 32 * x, 32 * y) for y in rows for x in columns)
    for seed, (_, x, y) in enumerate(pieces[:-25:-1]):
        piece = np.asarray(slide.read_region((x, y), 0, (PIECE_PX, PIECE_PX)).convert("RGB"))
        piece = np.pad(piece, ((MARGIN_PX,) * 2, (MARGIN_PX,) * 2, (0, 0)), constant_values=243)
        rescan = moved(piece, np.random.default_rng(seed), 3, 128)
        kind, copy = ("rescanned", rescan) if seed % 2 else ("elsewhere", on_another_scanner(rescan))
        write_pyramid(folder / f"slides/piece{seed}.tiff", piece, mpp=0.526)
        write_pyramid(folder / f"slides/{kind}-piece{seed}.tiff", copy, mpp=0.526)
    count_pairs(folder)


def tcga():
    for name in ("lung", "kidney", "other"):
        cohort = f'labels = "{DATA}/tcga-{name}/labels.csv"\nfeatures = "{DATA}/tcga-{name}/pt_files"\n'
        call(folder := fresh_study(f"look_alikes_{name}", f"[cohorts.all]\n{cohort}"), "run", quietly=True)
        study = wsi_assets.open_study(folder)
        print(f"{name}: {len(study.table('look_alikes'))} pairs among {len(study.table('slide_map'))} slides")


def search(bags):
    sketches = list(map(Sketch.of, bags))
    mapped(np.array([sketch.mean for sketch in sketches]))
    return look_alikes(sketches, bags.__getitem__)


def scale():
    """Random bags of 8 patches, of which one in a hundred has a noisy copy."""
    rng, seconds = np.random.default_rng(0), {}
    for count in (2000, 20_000):
        bags = rng.standard_normal((count, 8, 64), np.float32) + rng.standard_normal((count, 1, 64), np.float32)
        bags[1::100] = bags[::100] + 0.3 * rng.standard_normal(bags[::100].shape, np.float32)
        seconds[count], pairs = timed(lambda bags=bags: search(bags))
        found = sum((at, at + 1) in pairs for at in range(0, count, 100))
        print(f"{count} slides: {seconds[count]:.1f} s, {found} of {count // 100} found, {len(pairs) - found} false")
    print(f"Ten times the slides take {seconds[20_000] / seconds[2000]:.1f} times as long.")


for part in sys.argv[1:] or ("tcga", "glas", "biopsy", "scale"):
    {"tcga": tcga, "glas": glas, "biopsy": biopsy, "scale": scale}[part]()
