"""What a fold learns from besides its own slides: reference cohorts, an encoder, and the model that it starts from.

None of them may have seen a patient whom it holds out.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache

from wsi_assets.cohorts.sheet import Sheet, SheetRow
from wsi_assets.cohorts.spellings import skeleton
from wsi_assets.doubts import Doubt, RaisedDoubt
from wsi_assets.engine.file_index import Forgotten
from wsi_assets.errors import PatientOverlapError, StudyError, counted, some_of
from wsi_assets.models.catalog import read_description, row_of
from wsi_assets.pipeline.experiment.scope import BagSource, Example, ExperimentScope, Reference
from wsi_assets.pipeline.plan.cohorts import CohortPlan, bag_source
from wsi_assets.pipeline.plan.designs import Design
from wsi_assets.pipeline.slide.features import FeatureSpace, bag_of
from wsi_assets.recipes import ModelRecipe
from wsi_assets.scoring.model_folder import ModelFolder

_OF_THE_NETWORK = ("hidden_width", "standardise")
_START_ELSEWHERE = "Start from a model of other patients. If only the ids are the same, give this cohort an id_prefix."


def with_references(experiment: ExperimentScope, design: Design, named: Callable[[str], CohortPlan]) -> ExperimentScope:
    """`named` gives any of the study's cohorts."""
    cohorts = list(map(named, dict.fromkeys(design.settings.site_reference)))
    first_of = {cohort: named(cohort.settings.rescan_of) for cohort in cohorts if cohort.settings.rescan_of}
    files = {one: design.read_like(one) for one in (*cohorts, *first_of.values())}
    bag_source(design.read_as | files, design.folder)
    for cohort in files:
        cohort.require_clear_ids()
        cohort.require_resampled()
    placed = {cohort: reference_rows(cohort) for cohort in cohorts if cohort not in first_of}
    for cohort, rows in placed.items():
        _require_apart(design, cohort, rows)
    pairs = {again: _training_pairs(design, first, again) for again, first in first_of.items()}

    def example(cohort: CohortPlan, row: SheetRow, space: FeatureSpace | None) -> Example:
        located, label = files[cohort].located.get(row.slide_id), f"{cohort.name}/{skeleton(row.get('label') or '')}"
        file = located.file if located else None
        return Example(cohort.name, row.slide_id, row.case_id, label, "train", bag_of(located, space), file)

    @cache
    def of_sites(space: FeatureSpace | None) -> tuple[tuple[Example, str], ...]:
        slides = ((cohort, row) for cohort, rows in placed.items() for row in rows)
        return tuple((example(of, row, space), f"{of.name}/{of.sheet.sites[row.slide_id]}") for of, row in slides)

    def rescans(fold: int, space: FeatureSpace | None) -> Iterator[tuple[Example, Example]]:
        for cohort, by_fold in pairs.items():
            for first, again in by_fold[fold]:
                yield example(first_of[cohort], first, space), example(cohort, again, space)

    by_fold = tuple(Reference(of_sites(own), tuple(rescans(fold, own))) for fold, own in enumerate(experiment.spaces))
    return replace(experiment, references=by_fold, reference_cohorts=[one.scope for one in files.values()])


def reference_rows(cohort: CohortPlan) -> Sequence[SheetRow]:
    if cohort.settings.rescan_of:
        return cohort.sheet.rows
    if len(set(cohort.sheet.sites.values())) < 2:
        raise StudyError(
            f"site_reference names '{cohort.name}', which has fewer than two sites. Give its sheet a column site, or "
            "the cohort a rescan_of."
        )
    return [row for row in cohort.sheet.rows if row.slide_id in cohort.sheet.sites]


def _sites_of(sheet: Sheet, rows: Sequence[SheetRow]) -> set[str]:
    known = (sites.get(row.slide_id) for sites in (sheet.sites, sheet.barcode_sites) for row in rows)
    return set(map(skeleton, filter(None, known)))


def _held_out_sites(design: Design, fold: int) -> set[str]:
    """Those that it meets only in validation, in testing or in an external cohort."""
    sheet, parts = design.cohort.sheet, design.parts[fold]
    external = (_sites_of(one.sheet, one.sheet.rows) for one in design.external)
    held_out = _sites_of(sheet, design.rows_in(parts, "val", "test")).union(*external)
    return held_out - _sites_of(sheet, design.rows_in(parts, "train"))


def _require_apart(design: Design, cohort: CohortPlan, rows: Sequence[SheetRow]) -> None:
    held_out = [row for _, row in design.external_slides]
    held_out += (row for parts in design.parts for row in design.rows_in(parts, "val", "test"))
    if shared := design.shared_patients(held_out, cohort, rows):
        raise PatientOverlapError(
            f"The reference '{cohort.name}' has {counted(len(shared), 'patient')} whom this experiment holds out: "
            f"{some_of(shared)}. Remove them from it; or, if these are other people, give it an id_prefix."
        )
    sites = {site for fold in range(len(design.parts)) for site in _held_out_sites(design, fold)}
    _refuse_sites(cohort, _sites_of(cohort.sheet, rows) & sites)


def _training_pairs(design: Design, first: CohortPlan, again: CohortPlan) -> list[list[tuple[SheetRow, SheetRow]]]:
    """Return each fold's first scans with their rescans. One of its own patients teaches only where they train."""
    first_rows, prefix = first.sheet.by_slide, again.settings.id_prefix
    names = ((first.settings.id_prefix + row.slide_id.removeprefix(prefix), row) for row in again.sheet.rows)
    pairs = [(first_rows[name], row) for name, row in names if name in first_rows]
    if not pairs:
        raise StudyError(f"No slide of '{again.name}' is named like one of '{first.name}'. Give both one slide_id.")
    patients = {row.case_id for _, row in design.slides}
    _require_apart(design, first, [row for row, _ in pairs if row.case_id not in patients])
    by_fold = []
    for fold, parts in enumerate(design.parts):
        untrained = patients - {row.case_id for row in design.rows_in(parts, "train")}
        own = [pair for pair in pairs if pair[0].case_id not in untrained]
        if not own:
            raise StudyError(
                f"Fold {fold} trains on no patient who is rescanned in '{again.name}'. Rescan more slides, or "
                "remove it from site_reference."
            )
        _refuse_sites(again, _sites_of(again.sheet, [row for _, row in own]) & _held_out_sites(design, fold))
        by_fold.append(own)
    return by_fold


def _refuse_sites(cohort: CohortPlan, shared: set[str]) -> None:
    if shared:
        raise StudyError(
            f"The reference '{cohort.name}' has {counted(len(shared), 'site')} that this experiment holds out: "
            f"{some_of(sorted(shared))}. Remove those rows from it; or, if these are other hospitals, rename them."
        )


def starting_from(experiment: ExperimentScope, start: ExperimentScope | ModelFolder) -> ExperimentScope:
    """Return the experiment with its start's network, and with the patients that the start has seen."""
    other_features = f"init_from needs the same features, and '{experiment.settings.init_from}'"
    if isinstance(start, ModelFolder):
        recipe, seen = read_description(start.folder / start.members[0].checkpoint)[1], frozenset(start.seen)
        theirs = BagSource(encoder=start.encoder_name, geometry=start.geometry)
    else:
        first = (one.hashes for one in start.learnt_from(0))
        recipe, seen, theirs = start.recipe, start.seen_by_encoders[0].union(*first), start.bag_source
        spaces = {*filter(None, experiment.spaces), experiment.space}
        if (start.spaces[0] or experiment.spaces[0]) and spaces != {start.space}:
            raise StudyError(f"{other_features} has another encoder. Give both the same.")
    ours = experiment.bag_source
    for taken, given in ((theirs.encoder, ours.encoder), (theirs.geometry, ours.geometry)):
        if taken and given and taken != given:
            raise StudyError(f"{other_features} takes those of {taken}, not {given}.")
    return replace(experiment, start=start, recipe=_shaped_like(experiment, recipe), seen_by_start=seen)


def require_same_folder(design: Design, start: Design) -> None:
    """Refuse to start from a model of another folder. Bags often state only their width, so the names must decide."""
    ours, theirs = design.folder, start.folder
    are_comparable = theirs in design.cohort.folder_names or ours in start.cohort.folder_names
    if ours and theirs and ours != theirs and are_comparable:
        raise StudyError(
            f"init_from needs the same features, and it names a model of '{theirs}', where this "
            f"experiment reads '{ours}'. Give both the same encoder."
        )


def doubts_of_seen(experiment: ExperimentScope) -> Iterator[RaisedDoubt]:
    """Yield what its start or its encoder has seen, or may have, of the patients that it holds out."""

    def if_allowed(doubt: Doubt, told: str, remedy: str) -> RaisedDoubt:
        if not experiment.settings.allow_seen_patients:
            raise doubt.refusal(f"{told}{remedy} Otherwise set allow_seen_patients = true, which marks every result.")
        return doubt, f"{told}."

    start = f"'{experiment.settings.init_from}'"
    if seen := experiment.seen_patients:
        who, remedy = "Its encoder", 'Train it on another cohort, or with fit_on = "fold".'
        if experiment.patients_seen_by_start("test", "external"):
            who, remedy = start, _START_ELSEWHERE
        told = f"{who} trained on {len(seen)} of the tested patients"
        yield if_allowed(Doubt.SEEN_PATIENTS, told, f": {some_of(seen)}. {remedy}")
    if experiment.start_has_unknown_patients or experiment.encoder_has_unknown_patients:
        who = start if experiment.start_has_unknown_patients else "its encoder"
        told = f"It is not known on which patients {who} trained, and they may be tested here"
        remedy = ". If your own lab exported it, set WSI_ASSETS_SECRET_FILE to the secret of that export."
        yield if_allowed(Doubt.UNKNOWN_START, told, remedy)
    held_out = ("val", "train") if experiment.settings.is_cross_fitted else ("val",)
    if seen := experiment.patients_seen_by_start(*held_out):
        what = "validation, intervals, risk groups and covariates' weights" if len(held_out) > 1 else "validation"
        yield (
            Doubt.SEEN_BY_START,
            f"{start} trained on {len(seen)} of its patients, which flatters {what}: {some_of(seen)}.",
        )


def doubts_of_withdrawn(experiment: ExperimentScope, forgotten: Forgotten) -> Iterator[RaisedDoubt]:
    """The study trains its own teachers again without a patient who has withdrawn, but not the user's files."""
    start, told = experiment.start, "trained on a patient who has since withdrawn"
    is_marked = isinstance(start, ModelFolder) and Doubt.WITHDRAWN in start.marks
    if is_marked or forgotten.are_among(experiment.seen_by_start):
        yield Doubt.WITHDRAWN, f"'{experiment.settings.init_from}' {told}. Start from a model that did not."
    if any(map(forgotten.are_among, set(experiment.seen_by_encoders))):
        yield Doubt.WITHDRAWN, f"Its encoder's weights {told}. Give it weights that did not."


def _shaped_like(experiment: ExperimentScope, theirs: ModelRecipe) -> ModelRecipe:
    ours, chosen, name = experiment.recipe, experiment.settings.training, experiment.settings.init_from
    if unsuited := [one.model for one in (ours, theirs) if row_of(one).batching in {"solved", "graphs"}]:
        raise StudyError(
            f"{unsuited[0]} has no layers that carry over to other data, so init_from does not work with it."
        )
    if len({one.plugin or row_of(one).network.partition(":")[0] for one in (ours, theirs)}) > 1:
        is_other_version = ours.model == theirs.model
        remedy = ", from another version of the plug-in." if is_other_version else f'. Set model = "{theirs.model}".'
        raise StudyError(f"init_from needs the same network, and '{name}' is {theirs.model}{remedy}")
    shape = {key: getattr(theirs.training, key) for key in _OF_THE_NETWORK}
    if clashing := [key for key, value in shape.items() if chosen.get(key, value) != value]:
        raise StudyError(f"training.{clashing[0]} follows '{name}', where it is {shape[clashing[0]]}. Remove it.")
    return replace(ours, training=replace(ours.training, **shape), clam=replace(ours.clam, size=theirs.clam.size))
