"""How a backfill from Dagster's UI grows from 200 to 2,000 one-patch slides, or between two sizes that are given.

The slides are synthetic and the encoder is tiny, so that nearly all of the time is bookkeeping.
"""

import sys
from functools import partial

import timm
from common import HERE, call, fresh_study, timed
from PIL import Image
from safetensors.torch import save_file

from wsi_assets.slides.synthetic import draw_slide

sys.path.append(str(HERE.parent))
from wsi_assets_tests.support.dagster_ui import DagsterUi
from wsi_assets_tests.support.processes import serving
from wsi_assets_tests.support.studies import TINY_ENCODER, StudyFolder

COHORT = """
[cohorts.all]
labels = "labels.csv"
slides = "slides"
preset = "photo"
source_mpp = 0.5
encoders = ["tiny"]
"""
TISSUE = draw_slide("sheets", seed=0, tissue_um=(600, 600), margin_um=0)
WEIGHTS = timm.create_model("test_resnet").state_dict()


def make_study(count):
    study = StudyFolder(fresh_study("backfill", TINY_ENCODER + COHORT))
    save_file(WEIGHTS, study / "tiny.safetensors")
    (study / "slides").mkdir()
    for number in range(count):
        top, left = (350 + 4 * at for at in divmod(number, 64))
        Image.fromarray(TISSUE[top : top + 256, left : left + 256]).save(study / f"slides/s{number}.jpg")
    (study / "labels.csv").write_text("case_id,slide_id\n" + "".join(f"p{n},s{n}\n" for n in range(count)))
    return study


def backfill_seconds(count):
    study = make_study(count)
    call(study.folder, "doctor", quietly=True)  # It exports the encoder, which happens once per user.
    with serving(study) as client:
        ui = DagsterUi(client)
        seconds, status = timed(partial(ui.end_of_backfill, ui.backfill_all(), seconds=3600))
        runs = len(ui.runs())
    assert status == "COMPLETED_SUCCESS", status
    assert study.value("SELECT count(*) FROM artifacts WHERE asset = 'features/tiny'") == count
    assert study.value("SELECT count(*) FROM slides WHERE patches = 1") == count
    print(f"{count} slides: {seconds:.0f} s in {runs} runs, or {1000 * seconds / count:.0f} ms a slide.", flush=True)
    return seconds


few, many = map(int, sys.argv[1:] or (200, 2000))
short, long = backfill_seconds(few), backfill_seconds(many)
print(f"{many / few:.0f} times the slides took {long / short:.1f} times as long.")
