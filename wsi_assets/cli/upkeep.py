"""`wsi-assets doctor` and `clean`."""

import math
import shutil
import sys
from collections import defaultdict
from contextlib import closing
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar

import typer
from rich.filesize import decimal

from wsi_assets import machine
from wsi_assets.cli.printing import complain, print_answer, progress_bars, say
from wsi_assets.cli.running import print_warnings
from wsi_assets.defs.instance import require_database
from wsi_assets.doubts import Doubt
from wsi_assets.engine.cluster import cluster_of
from wsi_assets.engine.layout import DATABASE, STORE_FORMAT, format_of, store_of
from wsi_assets.engine.records import RECORDS, Record, audit
from wsi_assets.engine.workers import Workers
from wsi_assets.errors import (
    StudyError,
    UnusableSlideError,
    WsiAssetsError,
    agreeing,
    counted,
    is_full_disk,
    some_of,
)
from wsi_assets.grouping import grouped
from wsi_assets.operations import probes
from wsi_assets.operations.cleaning import bytes_freed, remove, unneeded
from wsi_assets.operations.opening import WAY_BACK, open_for_scoring, open_valid_study
from wsi_assets.operations.publishing import publish, publish_scores
from wsi_assets.operations.slide_rows import absence
from wsi_assets.operations.warnings import study_warnings
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.pipeline.slide.features import FeaturesStage
from wsi_assets.pipeline.slide.tissue_mask import TissueMaskStage
from wsi_assets.plugins.finding import installed
from wsi_assets.study import study_folder
from wsi_assets.study.schema import ComputeSettings

_LIBRARIES = ("dagster", "duckdb", "torch", "timm", "onnxruntime", "openslide-bin")
_T = TypeVar("_T")
_SAMPLED_SLIDES = 6
_LEAST_FREE_BYTES = 200e6
_MOST_STEP_ERROR, _LEAST_COSINE = 1e-2, 0.95


def examine(path: Path) -> int:
    """Return the exit code. Unusable slides are named but are no fault, as in `run`."""
    with closing(Workers()) as workers:
        print(f"Libraries: {', '.join(f'{name} {version(name)}' for name in _LIBRARIES)}.")
        workers.call(probes.import_native_libraries)
        print(f"Machine: {counted(machine.cores(), 'core')}, and {decimal(machine.memory_bytes())} of memory.")
        live = open_valid_study(path, only_looking=True)
        plan, study = live.plan, live.settings
        print(
            f"Study: {counted(len(study.cohorts), 'cohort')}, {counted(len(study.experiments), 'experiment')}, "
            f"{counted(len(study.inboxes), 'inbox')}."
        )
        gpus, account = workers.survey(study.compute.local_device, quietly=True)
        print(f"Device: {account}")
        checks = [_trains_as_the_cpu(gpu, workers) for gpu in dict.fromkeys(gpus)]
        _list_plugins(plan)
        _reach_services(study.compute, live.store, workers)
        masks = _spread(_read_headers(plan, workers))
        print_warnings(warning for warning in study_warnings(live, plan.tasks) if warning.kind != Doubt.UNUSABLE)
        for name, stage in _encoders(plan).items():
            trial = workers.call(probes.try_encoder, stage, masks, gpus[0] if gpus else machine.CPU, on_gpu=bool(gpus))
            checks.append(_encodes_as_the_cpu(name, trial))
    free = shutil.disk_usage(study.folder).free
    print(f"Disk: {decimal(free)} is free.")
    if free < _LEAST_FREE_BYTES:
        complain("That is too little room. Free some space, perhaps with `wsi-assets clean`, or move the study.")
    return int(free < _LEAST_FREE_BYTES or not all(checks))


def _trains_as_the_cpu(gpu: str, workers: Workers) -> bool:
    error = workers.call(probes.training_step_error, gpu, on_gpu=True)
    print(f"Training on {gpu}: one step differs from the CPU's by {error:.1e} of its size.")
    agrees = error <= _MOST_STEP_ERROR
    if not agrees:
        complain(f"That is more than rounding explains. Check the driver, or leave {gpu} out of compute.device.")
    return agrees


def _encoders(plan: Plan) -> dict[str, FeaturesStage]:
    """Return a stage of each encoder that the study does not train. Only those have an asset of their own."""
    stages = {task.asset.partition("/")[2]: task.stage for task in plan.tasks}
    return {name: stage for name, stage in stages.items() if name and isinstance(stage, FeaturesStage)}


def _encodes_as_the_cpu(name: str, trial: probes.EncoderTrial) -> bool:
    encoded = f"gives {trial.width} features" if trial.width else "had no tissue to be tried on"
    print(f"Encoder {name}: it loads, and {encoded} ({trial.runtime}).")
    if trial.cosine is None:
        return True
    print(f"  On a few patches, they have a centred cosine of {trial.cosine:.4f} to the CPU's exact features.")
    agrees = trial.cosine >= _LEAST_COSINE
    if not agrees:
        remedy = 'Give it precision = "exact".' if " cpu " in trial.runtime else "Check the GPU's driver and PyTorch."
        complain(f"That is under {_LEAST_COSINE}, so {name}'s features here are too far from the exact ones. {remedy}")
    return agrees


def _list_plugins(plan: Plan) -> None:
    offered, faults = installed()
    for plugin, _ in (*plan.plugins.named, *offered):
        print(f"Plug-in: the {plugin.kind} {plugin.name}, from {plugin.origin} (source {plugin.fingerprint[:8]}).")
    for fault in faults:
        complain(str(fault))


def _reach_services(compute: ComputeSettings, store: Path, workers: Workers) -> None:
    if compute.postgres:
        require_database(compute.postgres)
        print("PostgreSQL: it answers.")
    cluster = cluster_of(compute, store, workers)
    if cluster:
        with closing(cluster):
            print(cluster.describe())


def _read_headers(plan: Plan, workers: Workers) -> list[TissueMaskStage]:
    """Name each slide that cannot be used, and return the masks of the others."""
    for cohort in plan.cohorts:
        if cohort.located and cohort.listing_fault:
            complain(f"{cohort.name}: {cohort.listing_fault}")
    rows = [(cohort, row.slide_id) for cohort in plan.cohorts if not cohort.sources for row in cohort.sheet.rows]
    files = {(cohort, name): cohort.located[name].file for cohort, name in rows if name in cohort.located}
    remote = [row for row, file in files.items() if file.remote and file.is_reachable()]
    unopened = set(remote).difference(_spread(remote))  # A remote header costs a whole download.
    rows = [row for row in rows if row not in unopened]
    masks, faults = [], defaultdict(list)
    with progress_bars() as show:
        for done, (cohort, slide_id) in enumerate(rows, start=1):
            found = cohort.located.get(slide_id)
            mask = TissueMaskStage.of(found.slide) if found and found.slide else None
            try:
                if found:
                    workers.call(probes.read_header, found.file, mask, plan.study.tiling)
                else:
                    absence(cohort, slide_id).require_usable()
            except (WsiAssetsError, OSError) as error:
                status = error.status if isinstance(error, UnusableSlideError) else "cannot be read now"
                faults[f"({status}). {error}"].append(f"{cohort.name}/{slide_id}")
            else:
                masks.append(mask)
            show("headers", done, len(rows))
    print(f"Slides: {len(masks)} of {len(rows)} {agreeing(len(masks), 'has', 'have')} a sound header.")
    for fault, names in faults.items():
        print(f"  {some_of(names)} {fault}")
    if unopened:
        print(f"  {counted(len(unopened), 'more is', 'more are')} listed in object storage, and not downloaded.")
    elif rows and not masks:
        raise StudyError("No slide can be used. Correct what is said of them above.")
    return [mask for mask in masks if mask]


def _spread(items: list[_T]) -> list[_T]:
    return items[:: math.ceil(len(items) / _SAMPLED_SLIDES) or 1]


def salvage_records(path: Path) -> None:
    folder = study_folder(path)
    store = store_of(folder)
    names = RECORDS if format_of(store) == STORE_FORMAT else ()
    salvaged = {name: counts for name in names if (counts := Record(store, name).salvage())}
    if not salvaged:
        say("Every record has a sound copy, so there is nothing to salvage.")
        return
    for name, (kept, lost) in salvaged.items():
        detail = f"Of the record '{name}', {counted(kept, 'entry is', 'entries are')} kept"
        detail += f" and {counted(lost, 'is', 'are')} lost."
        audit(store, "salvage", name, detail)
        say(f"{detail} The damaged files are beside it, in {store / 'records'}.")
    study = open_for_scoring(folder)
    for versions in map(study.versions, study.settings.experiments if "deployments" in salvaged else ()):
        if live := versions.history.live:
            say(f"{versions.name} is now at version {live.number}. To change that, use `wsi-assets deploy`.")
        else:
            say(f"{versions.name} now has no live model. An inbox gets its latest training at the next run.")
    publish_scores(folder)


def clean_study(path: Path, *, yes: bool, dry_run: bool, reason: str | None) -> None:
    study = open_valid_study(path, only_looking=True)
    if not (shown := unneeded(study)):
        say("Nothing to remove.")
        return
    sizes = grouped((stored.relative_to(study.store).parts[0], size) for stored, size in bytes_freed(shown).items())
    print_answer(("unneeded", "count", "frees"), [(kind, len(own), decimal(sum(own))) for kind, own in sizes.items()])
    if WAY_BACK in sizes:
        say(f"Without {WAY_BACK}, the study cannot go back to the earlier release.")
    if dry_run or not (yes or (sys.stdin.isatty() and typer.confirm("Remove these?", err=True))):
        say("Nothing was removed. To remove these: wsi-assets clean --yes")
        return
    say(f"Removed {remove(study.settings.folder, shown, reason)} of them.")
    try:
        publish(study.settings.folder)
    except Exception as error:
        if not is_full_disk(error):
            raise
        say(f"There is still no room to renew {DATABASE}, which may name removed files until the next run.")
