"""A slide of 15,000 patches from its file to its features: with max_patches = 1000, against every patch."""

from common import WORK, fresh_study, timed
from glas_layouts import big_slide

from wsi_assets.engine.workers import perform
from wsi_assets.pipeline.plan.study import Plan


def encode(slide, more):
    """Return the seconds of each stage, in a study that has nothing stored."""
    study = fresh_study(
        "budget",
        'cohorts.one = { labels = "labels.csv", slides = ".", encoders = ["resnet50_a1"] }\n'
        f'[encoders.resnet50_a1]\nprecision = "fast"\n{more}',
    )
    (study / "labels.csv").write_text("case_id,slide_id\np,timed\n")
    (study / "timed.tiff").symlink_to(slide.resolve())
    planning, tasks = timed(lambda: Plan.of(WORK / "budget").tasks)
    seconds = {"planning": planning} | {task.stage.name: timed(lambda task=task: perform(task))[0] for task in tasks}
    parts = ", ".join(f"{name} {own:.1f}" for name, own in seconds.items())
    (features,) = (task.output for task in tasks if task.stage.name == "features")
    print(f"{features.summary().patches} patches in {sum(seconds.values()):.1f} s: {parts}.")
    return sum(seconds.values())


encode(big_slide(2, 2), "")  # An encoder is exported once per user.
sampled, whole = (encode(big_slide(50, 53), more) for more in ("max_patches = 1000", ""))
print(f"Ratio {whole / sampled:.1f}.")
