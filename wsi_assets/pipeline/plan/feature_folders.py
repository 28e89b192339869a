"""Which of a cohort's folders of features an experiment reads, and which encoder made them."""

from collections.abc import Iterator, Mapping
from pathlib import PurePath

from wsi_assets.bags.provenance import Filing, encoder_called, filing_of
from wsi_assets.errors import StudyError, some_of, suggest
from wsi_assets.pipeline.experiment.scope import BagSource
from wsi_assets.pipeline.plan.cohorts import UNNAMED, CohortPlan


def chosen_folder(cohort: CohortPlan, encoder: str | None) -> str | None:
    """Return the folder of features that `encoder` means, or None if slides are to be encoded.

    Where a folder and an encoder have the same name, the folder is meant.
    """
    names = cohort.folder_names
    if encoder in names:
        return encoder
    if cohort.has_slides and (encoder or not names):
        return None
    if encoder and names == [UNNAMED]:
        raise StudyError(f"Cohort '{cohort.name}' brings its own features. Remove encoder.")
    if encoder:
        raise StudyError(
            f"Cohort '{cohort.name}' has no slides, and no features '{encoder}'. {suggest(encoder, names)}"
        )
    if len(names) != 1:
        choice = f"Name one with encoder: {some_of(names)}" if names else "Its parts share no folder's name"
        raise StudyError(f"Cohort '{cohort.name}' has several folders of features. {choice}.")
    return names[0]


def read_as(external: CohortPlan, own: CohortPlan, folder: str | None, encoder: str | None) -> CohortPlan:
    """Return the external cohort as the experiment reads it: its slides, or its matching folder."""
    names = external.folder_names
    if folder is None and external.has_slides:
        return external
    wanted = encoder if folder is None else folder
    if wanted in names:
        return external.of_folder(wanted)
    if len(names) == 1 and (names == [UNNAMED] or names[0] not in own.folder_names):
        return external.of_folder(names[0])
    remedy = f"Name its folder '{wanted}'." if names else "It has only slides."
    raise StudyError(f"'{external.name}' needs features made like those of '{own.name}'. {remedy}")


def encoder_that_made(cohort: CohortPlan, folder: str | None) -> str | None:
    """Return the encoder that `made_by` names for this folder of features, if it names one."""
    names = {leaf.settings.made_by.get(leaf.own_name_of(folder)) for leaf in cohort.leaves if folder is not None}
    if len(names) > 1:
        raise StudyError(f"The parts of '{cohort.name}' differ in made_by. Name one encoder in all of them.")
    return next(iter(names), None)


def require_same_folder(own: CohortPlan, folder: str | None, start: CohortPlan, theirs: str | None) -> None:
    """Refuse to start from a model of another folder. Bags often state only their width, so the names must decide."""
    if folder and theirs and folder != theirs and (theirs in own.folder_names or folder in start.folder_names):
        raise StudyError(
            f"init_from needs the same features, and it names a model of '{theirs}', where this "
            f"experiment reads '{folder}'. Give both the same encoder."
        )


def bag_source(read: Mapping[CohortPlan, CohortPlan], folder: str | None) -> BagSource:
    """Refuse bags whose folders name different encoders or geometries. `read` is as a design's `read_as`."""
    own, *external = read.values()
    filed = list(_filings(own))
    encoder = next((filing.encoder for _, _, filing in filed if filing.encoder), None)
    geometry = next((filing.geometry for _, _, filing in filed if filing.geometry), None)
    on_the_way = {encoder_called(name) for _, place, _ in filed for name in place.parts}
    unrelated = tuple(sorted(filter(None, on_the_way - {encoder})))
    filed += (one for cohort in external for one in _filings(cohort, unrelated))
    if several := _several({filing.encoder: cohort for cohort, _, filing in filed}):
        raise StudyError(
            f"Going by their folders, its bags are by {several}. Make all with one encoder. If they are, say which in "
            'each cohort, as in features = { uni = "FOLDER" }.'
        )
    if several := _several({filing.geometry: cohort for cohort, _, filing in filed}):
        raise StudyError(f"Going by their folders, its bags are of patches of {several}. Make all with one geometry.")
    return BagSource(folder or None, encoder, geometry, unrelated)


def _filings(cohort: CohortPlan, unrelated: tuple[str, ...] = ()) -> Iterator[tuple[str, PurePath, Filing]]:
    """Yield each folder that holds bags, after its cohort's name. The study's name for it outranks its path."""
    for leaf in (leaf for leaf in cohort.leaves if not leaf.settings.slides):
        name = next(iter(leaf.settings.features))
        stated = encoder_called(name) or encoder_called(leaf.settings.made_by.get(name, ""))
        for place in map(PurePath, {one.file.address.rpartition("/")[0] for one in leaf.found.values()}):
            filing = filing_of(place, cohort.study.folder, unrelated)
            yield leaf.name, place, filing._replace(encoder=stated or filing.encoder)


def _several(cohort_of: Mapping[str | None, str]) -> str | None:
    named = sorted(f"{name} ({cohort})" for name, cohort in cohort_of.items() if name)
    return " and ".join(named) if len(named) > 1 else None
