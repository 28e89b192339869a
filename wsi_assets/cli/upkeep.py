"""`wsi-assets doctor` and `clean`."""

import shutil
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from dataclasses import astuple
from datetime import timedelta
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import fmean
from typing import Any

import typer
from rich.filesize import decimal

from wsi_assets import machine
from wsi_assets.cli.printing import complain, print_answer, progress_bars, say
from wsi_assets.cli.status import print_warnings
from wsi_assets.defs.instance import require_database
from wsi_assets.engine.cluster import Cluster
from wsi_assets.engine.layout import DATABASE, STORE_FORMAT, format_of, store_of
from wsi_assets.engine.records import RECORDS, Record, audit
from wsi_assets.engine.workers import Workers
from wsi_assets.errors import Status, StudyError, WsiAssetsError, agreeing, counted, is_full_disk, some_of
from wsi_assets.operations import probes
from wsi_assets.operations.cleaning import bytes_freed, remove, unneeded
from wsi_assets.operations.forecast import Forecast, sample_remote
from wsi_assets.operations.migration import WAY_BACK
from wsi_assets.operations.opening import open_live_study, open_valid_study
from wsi_assets.operations.probes import EncoderTrial
from wsi_assets.operations.publishing import publish, publish_scores
from wsi_assets.operations.slide_rows import absence
from wsi_assets.operations.warnings import UNUSABLE, study_warnings
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.pipeline.slide.tissue_mask import TissueMaskStage
from wsi_assets.plugins.finding import installed
from wsi_assets.study import study_folder
from wsi_assets.study.schema import ComputeSettings

_LIBRARIES = ("dagster", "duckdb", "torch", "timm", "onnxruntime", "openslide-bin")
_SPARE_BYTES = 200e6
_MOST_STEP_ERROR, _LEAST_COSINE = 1e-2, 0.95


def examine(path: Path) -> int:
    """Return the exit code. Unusable slides are named but are no fault, as in `run`."""
    with closing(Workers()) as workers:
        print(f"Libraries: {', '.join(f'{name} {version(name)}' for name in _LIBRARIES)}.")
        workers.call(probes.import_native_libraries)
        print(f"Machine: {counted(machine.cores(), 'core')}, and {decimal(machine.memory_bytes())} of memory.")
        plan = (live := open_valid_study(path, only_looking=True)).plan
        study = plan.study
        print(
            f"Study: {counted(len(study.cohorts), 'cohort')}, {counted(len(study.experiments), 'experiment')}, "
            f"{counted(len(study.inboxes), 'inbox')}."
        )
        gpus, account = workers.survey(study.compute.local_device, quietly=True)
        print(f"Device: {account}")
        checks = [_trains_as_the_cpu(gpu, workers) for gpu in dict.fromkeys(gpus)]
        _list_plugins(plan)
        _reach_services(study.compute, workers)
        forecast = Forecast(
            plan.tasks, _read_headers(plan, workers.call), partial(workers.call, on_gpu=bool(gpus)), gpus
        )
        print_warnings(warning for warning in study_warnings(live, plan.tasks) if warning.kind != UNUSABLE)
        checks += [_encodes_as_the_cpu(name, trial) for name, trial in forecast.encoders().items()]
        costs = list(forecast.costs())
    if costs:
        rows = [(asset, tasks, _duration(seconds), decimal(int(size))) for asset, tasks, seconds, size in costs]
        print_answer(("to make", "tasks", "time", "space"), rows)
    needed, free = int(sum(cost.bytes for cost in costs)), shutil.disk_usage(study.folder).free
    seconds = sum(cost.seconds for cost in costs)
    print(f"The next run: roughly {_duration(seconds)}, and {decimal(needed)} of the {decimal(free)} that are free.")
    if costs:
        print("That is for masks, encoding and training. Metrics and reports add to it, and reused work is quicker.")
    if short := needed + _SPARE_BYTES > free:
        complain("That is too little room. Free some space, perhaps with `wsi-assets clean`, or move the study.")
    return int(short or not all(checks))


def _trains_as_the_cpu(gpu: str, workers: Workers) -> bool:
    error = workers.call(probes.training_step_error, gpu, on_gpu=True)
    print(f"Training on {gpu}: one step differs from the CPU's by {error:.1e} of its size.")
    if not (agrees := error <= _MOST_STEP_ERROR):
        complain(f"That is more than rounding explains. Check the driver, or leave {gpu} out of compute.device.")
    return agrees


def _encodes_as_the_cpu(name: str, trial: EncoderTrial) -> bool:
    print(
        f"Encoder {name}: it loads, and gives {trial.width} features at {1 / trial.seconds:.1f} patches a second, "
        f"reading included ({trial.runtime})."
    )
    if trial.cosine is None:
        return True
    print(f"  On a few patches, they have a centred cosine of {trial.cosine:.4f} to the CPU's exact features.")
    if not (agrees := trial.cosine >= _LEAST_COSINE):
        remedy = 'Give it precision = "exact".' if " cpu " in trial.runtime else "Check the GPU's driver and PyTorch."
        complain(f"That is under {_LEAST_COSINE}, so {name}'s features here are too far from the exact ones. {remedy}")
    return agrees


def _list_plugins(plan: Plan) -> None:
    offered, faults = installed()
    for plugin, _ in (*plan.plugins.named, *offered):
        print(f"Plug-in: the {plugin.kind} {plugin.name}, from {plugin.origin} (source {plugin.fingerprint[:8]}).")
    for fault in faults:
        complain(str(fault))


def _reach_services(compute: ComputeSettings, workers: Workers) -> None:
    if compute.postgres:
        require_database(compute.postgres)
        print("PostgreSQL: it answers.")
    if compute.scheduler:
        with closing(Cluster(compute.scheduler, workers)) as cluster:
            print(f"Dask: {counted(cluster.workers(), 'worker')}. The times below are for this machine alone.")


def _read_headers(plan: Plan, call: Callable[..., Any]) -> dict[str, float]:
    """Name each slide that cannot be used. Return the others' scanned areas, by fingerprint."""
    areas_mm2, faults = {}, defaultdict(list)
    rows = [(cohort, row.slide_id) for cohort in plan.cohorts if not cohort.sources for row in cohort.sheet.rows]
    for cohort in plan.cohorts:
        if cohort.located and cohort.listing_fault:
            complain(f"{cohort.name}: {cohort.listing_fault}")
    rows, unopened = sample_remote(rows)
    with progress_bars() as show:
        for done, (cohort, slide_id) in enumerate(rows, start=1):
            header = probes.Header(*astuple(absence(cohort, slide_id)))
            if found := cohort.located.get(slide_id):
                try:
                    source = TissueMaskStage.of(found.slide) if found.slide else found.file
                    header = call(probes.read_header, source, plan.study.tiling)
                except (WsiAssetsError, OSError) as error:
                    header = probes.Header("cannot be read now", str(error))
            if found and header.status == Status.OK:
                areas_mm2[found.file.fingerprint] = header.area_mm2
            else:
                faults[f"({header.status}). {header.reason}"].append(f"{cohort.name}/{slide_id}")
            show("headers", done, len(rows))
    sound = len(rows) - sum(map(len, faults.values()))
    print(f"Slides: {sound} of {len(rows)} {agreeing(sound, 'has', 'have')} a sound header.")
    for fault, names in faults.items():
        print(f"  {some_of(names)} {fault}")
    if unopened:
        print(f"  {counted(len(unopened), 'more is', 'more are')} listed in object storage, and not downloaded.")
        areas_mm2 |= dict.fromkeys(unopened, fmean(areas_mm2.values() or [0]))
    if rows and not areas_mm2:
        raise StudyError("No slide can be used. Correct what is said of them above.")
    return areas_mm2


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def salvage_records(path: Path) -> None:
    store = store_of(folder := study_folder(path))
    names = RECORDS if format_of(store) == STORE_FORMAT else ()
    if not (salvaged := {name: counts for name in names if (counts := Record(store, name).salvage())}):
        say("Every record has a sound copy, so there is nothing to salvage.")
        return
    for name, (kept, lost) in salvaged.items():
        detail = f"Of the record '{name}', {counted(kept, 'entry is', 'entries are')} kept"
        detail += f" and {counted(lost, 'is', 'are')} lost."
        audit(store, "salvage", name, detail)
        say(f"{detail} The damaged files are beside it, in {store / 'records'}.")
    study = open_live_study(folder, catches_up=False)
    for versions in map(study.versions, study.settings.experiments if "deployments" in salvaged else ()):
        if live := versions.history.live:
            say(f"{versions.name} is now at version {live.number}. To change that, use `wsi-assets deploy`.")
        else:
            say(f"{versions.name} now has no live model. The next run deploys its latest training.")
    publish_scores(folder)


def clean_study(path: Path, *, yes: bool, dry_run: bool, reason: str | None) -> None:
    study = open_valid_study(path, only_looking=True)
    if not (shown := unneeded(study)):
        say("Nothing to remove.")
        return
    sizes = defaultdict(list)
    for stored, size in bytes_freed(shown).items():
        sizes[stored.relative_to(study.store).parts[0]].append(size)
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
