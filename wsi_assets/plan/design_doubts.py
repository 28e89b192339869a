"""What is in doubt about an experiment before any file is read. A refusal that nothing overrides is raised here."""

from collections.abc import Iterable, Iterator

from wsi_assets.cohorts.shortcuts import gives_label_away
from wsi_assets.cohorts.spellings import skeleton
from wsi_assets.doubts import Doubt, Note
from wsi_assets.errors import some_of
from wsi_assets.plan.cohorts import CohortPlan
from wsi_assets.plan.covariate_doubts import covariate_doubts
from wsi_assets.plan.designs import Design
from wsi_assets.plan.reviewed import Reviewed
from wsi_assets.plan.shortcuts import OpenShortcut, explain
from wsi_assets.plan.sites import sites_of
from wsi_assets.plurals import counted

_DISOWN = 'If it does not say which hospital made a slide, set columns = { site = "" } in the cohort.'


def design_doubts(design: Design, shortcuts: Iterable[OpenShortcut]) -> list[Note]:
    return [
        *_of_sites(design),
        *((Doubt.SHORTCUT, explain(shortcut)) for shortcut in shortcuts),
        *covariate_doubts(design),
        *_of_left_out(design),
    ]


def marks_of_files(design: Design) -> Iterator[Doubt]:
    """Yield what the warnings of its cohort, and of the slides that it uses, say of its results."""
    cohort, used = design.read_as[design.cohort], {row.slide_id for row in design.labelled_rows}
    yield from (doubt for part in (cohort, *cohort.leaves) for doubt, _ in part.id_doubts)
    if any(not used.isdisjoint(group) for group in cohort.twins()):
        yield Doubt.IDENTICAL_CONTENT
    if any(used & leaf.file_doubts.keys() & leaf.found.keys() for leaf in cohort.leaves):
        yield Doubt.DOUBTFUL_FILE


def shared_with_training(design: Design, cohort: CohortPlan) -> Iterator[Note]:
    """An external cohort rewards recognising the site, too, if it is from the training sites."""
    own = set(map(skeleton, sites_of(design.cohort.sheet, design.labelled_rows)))
    shared = sorted(site for site in {*cohort.sheet.sites.values()} if skeleton(site) in own)
    if cohort is not design.cohort and shared and _site_gives_label_away(design):
        message = f"The external cohort '{cohort.name}' shares sites with training, where the site predicts the label"
        yield Doubt.SHARED_EXTERNAL_SITES, f"{message}: {some_of(shared)}."


def _of_sites(design: Design) -> Iterator[Note]:
    sheet, rows = design.cohort.sheet, design.labelled_rows
    sites = f"{counted(len(sites_of(sheet, rows)), 'site')} in '{sheet.site_column}'"
    if design.why_shared:
        why = f"The {sites} cannot be held out: {design.why_shared}."
        if _site_gives_label_away(design):
            raise Doubt.SITE_GIVES_LABEL.refusal(
                f"{why} The site alone predicts the label, so a model could pass by recognising it. To accept a marked "
                'result, write splits = { scheme = "kfold", folds = 5 }, and test on an external cohort. '
                f"With two sites or more of each class, group_by in those splits and fewer folds will do. {_DISOWN}"
            )
        yield Doubt.SHARED_SITES, f"{why} The folds divide patients, so it may do worse at a new site. {_DISOWN}"
    elif design.has_default_splits and design.settings.splits.group_by:
        yield Doubt.SITES_HELD_OUT, f"Its five folds hold out whole sites, of the {sites}. {_DISOWN}"
        if unplaced := sorted(row.slide_id for row in rows if row.slide_id not in sheet.sites):
            slides_have = counted(len(unplaced), "slide has", "slides have")
            yield Doubt.UNKNOWN_SITE, f"{slides_have} no site, and may be of any: {some_of(unplaced, 3)}. Fill it in."


def _site_gives_label_away(design: Design) -> bool:
    sheet = design.cohort.sheet
    if design.is_no_shortcut(str(sheet.site_column)) or sheet.site_column in design.target.columns:
        return False
    site_of = {row.case_id: sheet.sites.get(row.slide_id) for row in design.labelled_rows}
    return gives_label_away([(site_of[patient], stratum) for patient, stratum in design.strata.items()])


def _of_left_out(design: Design) -> Iterator[Note]:
    target, reviewed = design.target, Reviewed(design)
    unlabelled = (row for row in design.rows if target.label(row) is None)
    if left_out := [row.slide_id for row in unlabelled if reviewed.label(design.cohort, row) is None]:
        lack = "no class" if target.classes else f"no {' or no '.join(target.columns[-2:])}"
        yield (
            Doubt.LEFT_OUT,
            f"{counted(len(left_out), 'slide')} had {lack}, and so no part in any figure: {some_of(left_out)}.",
        )
    external = (row for cohort in design.external for row in cohort.sheet.rows if target.classes)
    if strange := sorted(
        {value for row in external if (value := row.get(target.columns[0])) and not target.label(row)}
    ):
        yield Doubt.LEFT_OUT, f"External slides with these labels have no class, and are left out: {some_of(strange)}."
    if unnamed := design.unsplit_slides:
        slides_are = counted(len(unnamed), "labelled slide is", "labelled slides are")
        yield Doubt.NOT_IN_SPLITS, f"{slides_are} in no split file, and left out: {some_of(unnamed, 3)}."
