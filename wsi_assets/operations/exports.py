"""Models, papers, features and masks, for use elsewhere: in another lab, a journal, CLAM, QuPath or a notebook."""

import csv
import io
import re
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from filelock import FileLock

from wsi_assets.cohorts.leaks import SITE_COLUMNS
from wsi_assets.cohorts.sheet import SheetRow
from wsi_assets.cohorts.spellings import plain
from wsi_assets.drafts import replacing
from wsi_assets.engine.exporting import defused, new_folder, write_csv
from wsi_assets.engine.freshness import Freshness
from wsi_assets.engine.queries import open_results
from wsi_assets.engine.sources import reading
from wsi_assets.engine.stage import AnyOutput
from wsi_assets.errors import Status, StudyError, counted, some_of, suggest
from wsi_assets.objectives.covariate_head import FEWEST_IN_CATEGORY, RARE, common_categories
from wsi_assets.operations.publishing import is_published
from wsi_assets.pipeline.experiment.report import ReportStage
from wsi_assets.pipeline.experiment.statistics import StatisticsStage
from wsi_assets.pipeline.plan.cohort_files import slug
from wsi_assets.pipeline.plan.cohorts import CohortPlan
from wsi_assets.pipeline.plan.designs import Design
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.pipeline.registry import with_needs
from wsi_assets.pipeline.slide.tissue_mask import TissueMaskStage
from wsi_assets.reports.charts import Exhibit
from wsi_assets.reports.disclosure import ID_COLUMNS, public_values
from wsi_assets.reports.experiment import Experiment, Results
from wsi_assets.reports.panels import Panel
from wsi_assets.scoring.model_card import CARD
from wsi_assets.scoring.model_folder import ModelFolder
from wsi_assets.scoring.seen import seal_weights, sealed
from wsi_assets.scoring.trust import Trust
from wsi_assets.serving.live_study import LiveStudy
from wsi_assets.study.sweeps import baselines_of

Progress = Callable[[float, int], None]
_PSEUDONYMS, _HEADER = "paper_pseudonyms.csv", "pseudonym,cohort,slide_id"
_NO_NOVELTY = (
    "This copy cannot tell a scan that is unlike its training slides. An earlier release measured that in a way which "
    "would let anyone confirm those slides. A later training of the experiment can."
)


def require_no_rare_category(model: ModelFolder, rows: Sequence[SheetRow]) -> None:
    """Refuse a model that names a covariate's category which few of its cohort have, as earlier releases' could."""
    codings = [coding for head in Trust.load(model.folder, model.task).heads for coding in head.codings]
    for coding in codings:
        common = common_categories((row.case_id, plain(row.get(coding.column) or "")) for row in rows)
        if rare := set(coding.categories) - common - {RARE}:
            raise StudyError(
                f"The model holds values of {coding.column} that fewer than {FEWEST_IN_CATEGORY} patients of the sheet "
                f"have, and which could name them: {some_of(sorted(rare), 3)}. Run `wsi-assets run`, which pools "
                "those, then deploy and export that model."
            )


def export_model(model: ModelFolder, target: Path) -> list[str]:
    """Write a copy by which nobody can confirm a patient's id or file. Return what it lacks for that."""
    trust, notes = Trust.load(model.folder, model.task), []
    with new_folder(target) as draft:
        for name in model.file_hashes:
            shutil.copyfile(model.folder / name, draft / name)
        for name in {member.encoder_weights for member in model.members if member.encoder_weights}:
            seal_weights(draft / name)
        if not model.held_out and trust.novelty and trust.novelty.spans_its_slides:
            replace(trust, novelty=None).save(draft)
            notes.append(_NO_NOVELTY)
        with suppress(FileNotFoundError):
            card = (model.folder / CARD).read_text(encoding="utf-8")
            (draft / CARD).write_text(card + "".join(f"- {note}\n" for note in notes), encoding="utf-8")
        members = []
        for member in model.members:  # Sealing changes a hash, and format 1 knew its weights by the file alone.
            original = {"weights_hash": model.file_hashes[member.encoder_weights]} if member.encoder_weights else {}
            members.append(replace(member, provenance=original | member.provenance))
        identity = "" if notes else model.identity
        replace(model, folder=draft, members=members, seen=sealed(model.seen), identity=identity).save()
    return notes


def write_paper(study: LiveStudy, name: str, folder: Path) -> list[Exhibit]:
    """Write an experiment's or a sweep's figures, tables and methods for a manuscript, which names no patient."""
    plan = study.plan
    if name not in plan.study.sweeps:
        plan.design(name)  # It says what is wrong with the name.
    tasks = plan.tasks_of([name, *baselines_of(plan.study.experiments, name)])
    last = (task for task in tasks if isinstance(task.stage, ReportStage | StatisticsStage))
    if not (all(map(study.freshness.current, last)) and is_published(study)):
        raise StudyError(f"The results of '{name}' are not up to date. Run `wsi-assets run` first.")
    with open_results(plan.study.folder) as database:
        write = _write_sweep if name in plan.study.sweeps else _write_experiment
        return write(plan, Results(database, plan.study.folder), name, folder)


def _write_sweep(plan: Plan, results: Results, name: str, folder: Path) -> list[Exhibit]:
    from wsi_assets.reports.paper import write_panel  # Matplotlib is slow to import.

    panel = Panel(results, name)
    if not panel.members:
        raise StudyError(f"No member of '{name}' has test patients. Give its splits some, or name one member.")
    exhibits = _with_data(write_panel(panel, folder), folder)
    for member in panel.members:
        (folder / "experiments" / member).mkdir(parents=True)
        exhibits += _write_experiment(plan, results, member, folder / "experiments" / member)
    return exhibits


def _write_experiment(plan: Plan, results: Results, name: str, folder: Path) -> list[Exhibit]:
    from wsi_assets.reports.paper import write_manuscript

    design = plan.design(name)
    columns = _named_columns(design)
    rows = [row for cohort in (design.cohort, *design.external) for row in cohort.sheet.rows]
    public = {column: public_values(rows, column) for column in columns}
    public |= {column: {plain(row.get(column) or "") for row in rows} for column in design.target.columns[-1:]}
    experiment, pseudonym_of = Experiment(results, name, public), partial(_pseudonym, plan)
    return _with_data(write_manuscript(experiment, folder, columns=columns, pseudonym_of=pseudonym_of), folder)


def _with_data(exhibits: list[Exhibit], folder: Path) -> list[Exhibit]:
    from wsi_assets.reports.paper import csv_rows

    (folder / "tables").mkdir()
    for exhibit in exhibits:
        write_csv(folder / f"{exhibit.stem}.csv", csv_rows(exhibit))
    return exhibits


def _named_columns(design: Design) -> dict[str, bool]:
    """Return the only columns that the paper may tell of, and whether each holds codes even if they are numbers."""
    settings, sheet = design.settings, design.cohort.sheet
    sites = [sheet.column(sheet.site_column)] if sheet.site_column else []
    outcome = design.target.columns[-1]  # A median of times that were partly censored would mislead.
    demographics = [name for name in sheet.columns if name in {"age", "sex", "gender"}]
    named = [outcome, *demographics, *design.covariates.columns, *map(sheet.column, settings.subgroups), *sites]
    codes = {*map(sheet.column, settings.categorical), *sites}
    unnamed = {*ID_COLUMNS, settings.splits.group_by and sheet.column(settings.splits.group_by)} - {*sites}
    return {name: name in codes or bool(re.search(SITE_COLUMNS, name)) for name in named if name not in unnamed}


def _pseudonym(plan: Plan, cohort: str, slide_id: str) -> str:
    """It is drawn at random, so no guess at an id can be confirmed. The study alone keeps it, for every later paper."""
    path, slide = plan.study.folder / _PSEUDONYMS, [cohort, defused(slide_id)]
    with FileLock(plan.store / "locks" / "pseudonyms.lock"):
        text = path.read_text(encoding="utf-8-sig", errors="replace") if path.exists() else _HEADER
        if text.partition("\n")[0] != _HEADER:
            raise StudyError(f"{path} should begin with the line {_HEADER}. Restore it, or move it away.")
        rows = list(csv.reader(text.splitlines(keepends=True)))
        if known := [row[0] for row in rows[1:] if row[1:] == slide]:
            return known[0]
        pseudonym = f"slide-{secrets.token_hex(5)}"
        with replacing(path) as draft:
            write_csv(draft, [*rows, [pseudonym, *slide]])
    return pseudonym


def write_clam_folders(plan: Plan, name: str, encoder: str | None, folder: Path, on_progress: Progress) -> int:
    """Write `h5_files`, `pt_files` and `labels.csv`. Return the number of bags."""
    import torch  # Slow to import, and other exports do not need it.

    from wsi_assets.bags.files import read_bag
    from wsi_assets.slides.patches import add_magnifications

    cohort = plan.cohort(name)
    if not cohort.has_slides:
        raise StudyError(f"Cohort '{name}' brings its own features, so there are none to export.")
    space = plan.encoder(encoder or only_encoder(plan, cohort)).space
    features = {slide.subject: space.features(slide) for slide in cohort.slides}
    (folder / "h5_files").mkdir()
    (folder / "pt_files").mkdir()
    rows, sheet = [], cohort.reviewed_sheet
    for slide_id, stem, stored in _usable(features, on_progress):
        add_magnifications(shutil.copyfile(stored, folder / "h5_files" / f"{stem}.h5"))
        saved = io.BytesIO()  # PyTorch would not say why a write has failed.
        torch.save(read_bag(stored), saved)
        (folder / "pt_files" / f"{stem}.pt").write_bytes(saved.getbuffer())
        rows.append({column: sheet.by_slide[slide_id].get(column) for column in sheet.columns})
        rows[-1]["slide_id"] = stem
    write_csv(folder / "labels.csv", [sheet.columns, *map(dict.values, rows)], encoding="utf-8")
    return len(rows)


def write_outlines(cohort: CohortPlan, folder: Path, on_progress: Progress) -> int:
    """Write one GeoJSON file per slide, as a cohort's `outlines` takes them back."""
    from wsi_assets.heatmaps.annotations import tissue_outlines, write_features  # Slow to import.
    from wsi_assets.slides.mask import TissueMask

    count = 0
    for leaf in cohort.leaves:
        masks = {slide.subject: slide.output(TissueMaskStage.of) for slide in leaf.slides}
        for _, stem, stored in _usable(masks, on_progress):
            outlines = tissue_outlines(TissueMask.load(stored))
            write_features(folder / f"{stem.removeprefix(leaf.settings.id_prefix)}.geojson", outlines)
            count += 1
    return count


@contextmanager
def stored_bag(plan: Plan, name: str, slide_id: str, encoder: str | None) -> Iterator[tuple[Path, float | None]]:
    """Yield the file of one slide's features, and the resolution that the study gives it."""
    cohort = plan.cohort(name)
    folder = cohort.chosen_folder(encoder if cohort.has_slides or encoder in cohort.folder_names else None)
    if folder is not None:
        cohort = cohort.of_folder(folder)
    if slide_id not in cohort.located:
        raise StudyError(f"Cohort '{name}' has no file for '{slide_id}'. {suggest(slide_id, cohort.located)}")
    source_mpp = cohort.sheet.by_slide[slide_id].source_mpp or cohort.settings.source_mpp
    found = cohort.located[slide_id]
    if found.slide is None:
        with reading(found.file):
            yield found.file.path, source_mpp
        return
    features = plan.encoder(encoder or only_encoder(plan, cohort)).space.features(found.slide)
    for source in (source for task in with_needs([features.task]) for source in task.changeable):
        source.require_unchanged()  # The plan may be an old one.
    if not Freshness().current(features.task):
        raise StudyError(f"'{slide_id}' is not encoded yet. Run `wsi-assets run` first.")
    features.usability().require_usable()
    yield features.path, source_mpp


def only_encoder(plan: Plan, cohort: CohortPlan) -> str:
    names = {*cohort.settings.encoders}
    for design in map(plan.design, plan.study.experiments):
        if any(set(cohort.leaves) & set(used.leaves) for used in (design.cohort, *design.external)):
            names.update(filter(None, [plan.encoder_of(design.name)]))
    if len(names) != 1:
        raise StudyError(f"Name the encoder, one of {cohort.name}'s: {some_of(sorted(names)) or 'it has none'}.")
    return names.pop()


def _usable(outputs: Mapping[str, AnyOutput], on_progress: Progress) -> Iterator[tuple[str, str, Path]]:
    """Yield each usable slide's id, a safe file name for it, and its stored file."""
    current = Freshness().current
    if absent := [slide_id for slide_id, output in outputs.items() if not current(output.task)]:
        slides_are = counted(len(absent), "slide is", "slides are")
        raise StudyError(f"{slides_are} not done yet: {some_of(absent)}. Run `wsi-assets run` first.")
    for done, (slide_id, output) in enumerate(outputs.items(), start=1):
        if output.usability().status == Status.OK:
            is_safe = "/" not in slide_id and defused(slide_id) == slide_id
            yield slide_id, slide_id if is_safe else slug(slide_id), output.path
        on_progress(done, len(outputs))
