"""A whole `run` that has one small slide to encode, against that slide's encoding alone."""

import shutil
from statistics import median

from common import call, fresh_study, timed
from glas_layouts import big_slide

from wsi_assets.engine.workers import perform
from wsi_assets.pipeline.plan.study import Plan

ROUNDS = 3


def new_study():
    study = fresh_study("start", 'cohorts.one = { labels = "labels.csv", slides = ".", encoders = ["resnet50_a1"] }')
    (study / "labels.csv").write_text("case_id,slide_id\np,small\n")
    shutil.copy(big_slide(2, 2), study / "small.tiff")
    return study


def encoding_alone():
    """The encoder stays loaded in this process."""
    return [timed(lambda task=task: perform(task))[0] for task in Plan.of(new_study()).tasks][-1]


def whole_run():
    study = new_study()
    return timed(lambda: call(study, "run", quietly=True))[0]


encoding_alone()
alone, whole = (median(work() for _ in range(ROUNDS)) for work in (encoding_alone, whole_run))
print(f"Encoding alone: {alone:.1f} s. The whole run of a new study: {whole:.1f} s, or {whole - alone:.1f} s more.")
