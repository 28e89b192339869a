"""What stain normalisation adds to encoding: the features stage with and without it, taking turns in one process."""

from dataclasses import replace
from statistics import median

from common import DATA, fresh_study, timed
from glas_layouts import big_slide

from wsi_assets.encoders.running import loaded_encoder
from wsi_assets.engine.workers import perform
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.pipeline.slide.features import FeaturesStage

STAINS, ROUNDS = ("none", "macenko", "reinhard"), 5


def compare(title, slides, precision, settings=""):
    tables = "".join(
        f'encoders.{stain} = {{ base = "resnet50_a1", precision = "{precision}", stain = "{stain}" }}\n'
        for stain in STAINS
    )
    cohort = f'[cohorts.one]\nlabels = "labels.csv"\nslides = "."\nencoders = {list(STAINS)}\n{settings}'
    study = fresh_study("stain_cost", tables + cohort)
    (study / "labels.csv").write_text("case_id,slide_id\n" + "".join(f"p,{path.stem}\n" for path in slides))
    for path in slides:
        (study / path.name).symlink_to(path.resolve())
    tasks = Plan.of(study).tasks
    encoding = [replace(task, redo=True) for task in tasks if isinstance(task.stage, FeaturesStage)]
    for task in tasks:
        perform(task)

    def seconds(stain):
        own = [task for task in encoding if task.stage.encoder.stain == stain]
        loaded_encoder(own[0].stage.encoder, None, own[0].cores)  # A run loads it once for all slides.
        return timed(lambda: list(map(perform, own)))[0]

    rounds = [{stain: seconds(stain) for stain in STAINS} for _ in range(ROUNDS)]
    patches = sum(task.output.summary().patches for task in encoding) // len(STAINS)
    print(f"{title}, {patches} patches, {precision}: {median(one['none'] for one in rounds):.2f} s with no stain.")
    for stain in STAINS[1:]:
        ratios = [one[stain] / one["none"] for one in rounds]
        print(f"  {stain}: ratio {median(ratios):.3f} (from {min(ratios):.3f} to {max(ratios):.3f})")


fields = sorted((DATA / "glas/images").glob("*.jpg"))[::20]
for precision in ("exact", "fast"):
    compare("One slide", [big_slide(7, 8)], precision)
    compare("Single fields", fields, precision, 'source_mpp = 0.62\npreset = "photo"')
