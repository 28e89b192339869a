"""Every input of every stage, found by reflection: a new field or stage is covered as soon as it is planned."""

import random
from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from functools import cache

import pytest

from wsi_assets.engine.keys import Tracer, field_marks
from wsi_assets.engine.sources import SourceFile
from wsi_assets.engine.stage import Gate, Output, Stage, Unkeyed
from wsi_assets.engine.task import Planner
from wsi_assets.operations.opening import open_live_study
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.pipeline.registry import stages, with_needs
from wsi_assets.pipeline.scan.scan_score import ScanScoreStage
from wsi_assets.pipeline.scan.scope import scan_scope
from wsi_assets.recipes import HeatmapSettings
from wsi_assets.scoring.model_folder import ModelFolder
from wsi_assets.slides.resolution import GivenMpp
from wsi_assets.study.loading import load_study
from wsi_assets_tests.support.studies import write_slide

SLIDE_ENCODER = """
import torch, wsi_assets
@wsi_assets.register_slide_encoder("whole")
class Whole(torch.nn.Module): ...
"""
EVERY_STAGE = """
[encoders.pooled]
base = "tiny"
slide_encoder = "whole"

[experiments.pooled]
cohort = "main"
encoder = "pooled"
splits = { folds = 1 }

[encoders.trained]
method = "hidisc"
base = "tiny"
fit_on = "fold"

[experiments.words]
cohort = "main"
encoder = "trained"
model = "nagcn"
splits = { folds = 1 }

[cohorts.joined]
labels = "labels.csv"
slides = "slides"
features = "bags"
made_by = "tiny"

[cohorts.placed]
labels = "placed.csv"
features = "bags"

[experiments.started]
cohort = "joined"
covariates = "case_id"
init_from = "exp"
allow_seen_patients = true
splits = { folds = 1 }

[cohorts.again]
labels = "labels.csv"
slides = "slides"
rescan_of = "main"

[experiments.swept]
site_reference = "again"
cohort = "main"
encoder = "tiny"
model = ["abmil", "mean_pool"]
select = "best"
positive = "sheets"
operating_point = { sensitivity = 0.9 }
subgroups = "label"
splits = { folds = 1 }
"""


@pytest.fixture(scope="module")
def plan_with(finished_slide_study, tmp_path_factory):
    """Return a function that plans a study of every stage with a given planner."""
    study = finished_slide_study.copy_to(tmp_path_factory.mktemp("stages") / "study")
    study.replace('slides = "slides"', 'slides = "slides"\nannotations = "drawn"\noutlines = "drawn"')
    study.append(EVERY_STAGE)
    header, *rows = (study / "labels.csv").read_text().splitlines()
    (study / "labels.csv").write_text("\n".join([header, *rows[:6], rows[-1]]))  # Each test plans every slide again.
    study.replace("[encoders.tiny]", 'plugins = ["whole.py"]\n[encoders.tiny]')
    (study / "whole.py").write_text(SLIDE_ENCODER)
    (study / "drawn").mkdir()
    (study / "bags").mkdir()
    (study / "bags/001.h5").write_bytes(b"Planning only hashes it.")
    (study / "placed.csv").write_text("case_id,slide_id,site" + "".join(f"\nq{at},b{at},{at % 2}" for at in range(20)))
    for at in range(20):
        (study / f"bags/b{at}.h5").write_text(str(at))
    (study / "drawn/001.geojson").write_text("[]")
    live = open_live_study(study.folder)
    model, settings = live.versions("exp").load(1), load_study(study.folder)
    scan_file = SourceFile.read("slide file", write_slide(study / "scan.tiff", seed=50))

    def plan(planner):
        whole = Plan(settings, files=live.plan.files, planner=planner)
        scan = scan_scope(
            planner, scan_file, model, whole.cohort("main").slides[0].segmentation, GivenMpp(), name="scan"
        )
        of_scan = [
            scan.output(ScanScoreStage.of),
            replace(scan, sampled_for=scan.model, subject="sampled").output(ScanScoreStage.of),
            scan.heatmap(HeatmapSettings()),
            scan.bag_map(HeatmapSettings(), None, 0.5),
        ]
        return with_needs([*whole.tasks, *(output.task for output in of_scan)])

    plan.store, plan.tasks = live.store, plan(Planner(live.store))
    return plan


def variants(value, rng):
    """Yield the value with one thing in it changed, for each thing in turn. One item stands for a collection."""
    if isinstance(value, Output):
        yield replace(value, artifact=replace(value.artifact, key="0" * 32))
    elif isinstance(value, SourceFile):
        yield replace(value, fingerprint="other")
    elif isinstance(value, ModelFolder):
        yield replace(value, identity="other")  # test_versions.py tries what changes that.
    elif is_dataclass(value):
        for name in keyed_fields(value):
            yield from (replace(value, **{name: other}) for other in variants(getattr(value, name), rng))
    elif isinstance(value, Mapping) and value:
        name = rng.choice(sorted(value))
        yield {key: own for key, own in value.items() if key != name}
        yield from ({**value, name: other} for other in variants(value[name], rng))
    elif isinstance(value, tuple | list) and value:
        at = rng.randrange(len(value))
        yield (*value[:at], *value[at + 1 :])
        yield from ((*value[:at], other, *value[at + 1 :]) for other in variants(value[at], rng))
    else:
        yield not value if isinstance(value, bool) else value + 1 if isinstance(value, int | float) else f"{value}x"


def keyed_fields(value):
    return _keyed_fields(type(value))


@cache
def _keyed_fields(owner):
    exempt = {name for name, own in field_marks(owner).items() if any(isinstance(one, Unkeyed | Gate) for one in own)}
    return [field.name for field in fields(owner) if field.compare and field.name not in exempt]


def held_in(value, *, gates):
    """Yield every output and stage within a value, by a walk of this test's own."""
    if isinstance(value, Output | Stage):
        yield value
    if is_dataclass(value) and not isinstance(value, Output):
        value = [getattr(value, name) for name in (vars(value) if gates else keyed_fields(value))]
    for inner in value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple | list) else ():
        yield from held_in(inner, gates=gates)


def dependants(tasks, changed, *, gates):
    keys = {task.artifact.key for task in changed}
    for task in tasks:
        if any(isinstance(one, Output) and one.artifact.key in keys for one in held_in(task.stage, gates=gates)):
            keys.add(task.artifact.key)
    return keys


def gone_stale(before, after):
    return {task.artifact.key for task in before} - {task.artifact.key for task in after}


@pytest.mark.parametrize("name", stages())
def test_changing_any_input_makes_exactly_its_dependants_stale(plan_with, name):
    tasks, rng = plan_with.tasks, random.Random(0)
    chosen = rng.choice([task for task in tasks if task.stage.name == name])
    before = Tracer().inputs(chosen.stage).hash()
    for variant in variants(chosen.stage, rng):
        assert Tracer().inputs(variant).hash() != before

    others = {field.name: [*variants(getattr(chosen.stage, field.name), rng)][-1] for field in fields(chosen.stage)}
    moved = {}

    class Changing(Planner):
        def task(self, stage, **place):
            task = super().task(stage, **place)
            if task.artifact != chosen.artifact:
                return task
            for field, other in others.items():
                changed = super().task(replace(stage, **{field: other}), **place).artifact
                moved.update({field: changed} if changed != task.artifact else {})
            return replace(task, artifact=next(iter(moved.values())))  # Later stages see only the key.

    assert gone_stale(tasks, plan_with(Changing(plan_with.store))) == dependants(tasks, [chosen], gates=False)
    assert moved.keys() == set(keyed_fields(chosen.stage))


@pytest.mark.parametrize("name", stages())
def test_raising_a_version_makes_all_that_depends_on_it_stale(plan_with, monkeypatch, name):
    tasks, stage = plan_with.tasks, stages()[name]
    versions = {other: other.version for other in stages().values()}
    monkeypatch.setattr(stage, "version", stage.version + 1)
    raised = {other for other, version in versions.items() if other.version != version}
    changed = [task for task in tasks if raised & set(map(type, held_in(task.stage, gates=True)))]
    assert changed
    assert gone_stale(tasks, plan_with(Planner(plan_with.store))) == dependants(tasks, changed, gates=True)


def test_a_path_cannot_stand_for_a_file(plan_with, tmp_path):
    mask = plan_with.tasks[0].stage
    with pytest.raises(TypeError, match="cannot enter a key"):
        Tracer().inputs(replace(mask, outline=tmp_path))
