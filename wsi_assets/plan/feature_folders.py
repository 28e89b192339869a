"""Which of a cohort's folders of features an experiment reads, if any."""

from wsi_assets.errors import StudyError, some_of, suggest
from wsi_assets.plan.cohorts import UNNAMED, CohortPlan
from wsi_assets.study.schema import CohortSettings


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
    if (wanted := encoder if folder is None else folder) in names or (
        len(names) == 1 and not _is_another(names[0], own)
    ):
        return external.of_folder(wanted if wanted in names else names[0])
    remedy = f"Name its folder '{wanted}'." if names else "It has only slides."
    raise StudyError(f"'{external.name}' needs features made like those of '{own.name}'. {remedy}")


def encoder_that_made(cohort: CohortPlan, folder: str | None) -> str | None:
    """Return the encoder that `made_by` names for this folder of features, if it names one."""
    names = {_made_by(leaf.settings, folder) for leaf in cohort.leaves if folder is not None}
    if len(names) > 1:
        raise StudyError(f"The parts of '{cohort.name}' differ in made_by. Name one encoder in all of them.")
    return next(iter(names), None)


def require_same_folder(own: CohortPlan, folder: str | None, start: CohortPlan, theirs: str | None) -> None:
    """Refuse to start from a model of another folder. Bags often state only their width, so the names must decide."""
    if folder and theirs and folder != theirs and (_is_another(theirs, own) or _is_another(folder, start)):
        raise StudyError(
            f"init_from needs the same features, and it names a model of '{theirs}', where this "
            f"experiment reads '{folder}'. Give both the same encoder."
        )


def _is_another(name: str | None, cohort: CohortPlan) -> bool:
    """Tell whether the cohort has a folder of this name. The caller knows that it reads a different one."""
    return bool(name) and name in cohort.folder_names


def _made_by(settings: CohortSettings, folder: str) -> str | None:
    """Parts that call their only folder by different names are read together as `UNNAMED`."""
    is_the_only = folder == UNNAMED and len(settings.features) == 1
    return settings.made_by.get(next(iter(settings.features)) if is_the_only else folder)
