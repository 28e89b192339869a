"""What `init_from` names, and whether an experiment can start from it."""

from collections.abc import Iterator
from dataclasses import replace

from wsi_assets.doubts import Doubt, Note
from wsi_assets.errors import StudyError, some_of
from wsi_assets.models.catalog import row_of
from wsi_assets.models.descriptions import read_description
from wsi_assets.recipes import ModelRecipe
from wsi_assets.scoring.model_folder import ModelFolder
from wsi_assets.stages.experiment.scope import ExperimentScope

Start = ExperimentScope | ModelFolder
_OF_THE_NETWORK = ("hidden_width", "standardise")


def starting_from(experiment: ExperimentScope, start: Start) -> ExperimentScope:
    """Return the experiment with its start's network, and with the patients that the start has seen."""
    name = experiment.settings.init_from
    if isinstance(start, ModelFolder):
        theirs, seen = read_description(start.folder / start.members[0].checkpoint)[1], frozenset(start.seen)
    else:
        first = (one.hashes for one in start.folds[0] if one.part in {"train", "val"})
        theirs, seen = start.recipe, start.seen_by_encoders[0].union(*first)
        if (start.spaces[0] or experiment.spaces[0]) and {start.space} != {
            *filter(None, experiment.spaces),
            experiment.space,
        }:
            raise StudyError(
                f"init_from needs the same features, and '{name}' has another encoder. Give both the same."
            )
    named = start.encoder_name if isinstance(start, ModelFolder) else start.bag_source.encoder
    if named and (ours := experiment.bag_source.encoder) not in {None, named}:
        raise StudyError(f"init_from needs the same features, and '{name}' takes those by {named}, not {ours}.")
    started = replace(
        experiment,
        start=start,
        recipe=_shaped_like(experiment, theirs),
        seen_by_start=seen,
    )
    if (tested := started.patients_seen_by_start("test", "external")) and not experiment.settings.allow_seen_patients:
        raise Doubt.SEEN_PATIENTS.refusal(
            f"init_from names '{name}', which trained on {len(tested)} of the tested patients: {some_of(tested)}. "
            "It knows them by their id, or by a file's content. Start from a model of other patients. If only the ids "
            "are the same, give this cohort an id_prefix."
        )
    return started


def doubts_of_seen(experiment: ExperimentScope) -> Iterator[Note]:
    """Yield what its start or its encoder has seen, or may have, of the patients that it holds out."""
    start = f"'{experiment.settings.init_from}'"
    if seen := experiment.seen_patients:
        who = start if experiment.patients_seen_by_start("test", "external") else "Its encoder"
        yield Doubt.SEEN_PATIENTS, f"{who} trained on {len(seen)} of the tested patients."
    if experiment.start_has_unknown_patients or experiment.encoder_has_unknown_patients:
        who = start if experiment.start_has_unknown_patients else "its encoder"
        unknown = f"It is not known on which patients {who} trained, and they may be tested here."
        if not experiment.settings.allow_seen_patients:
            raise Doubt.UNKNOWN_START.refusal(
                f"{unknown} If your own lab exported it, set WSI_ASSETS_SECRET_FILE to the secret of that export. "
                "Otherwise set allow_seen_patients = true, which marks every result."
            )
        yield Doubt.UNKNOWN_START, unknown
    held_out = ("val", "train") if experiment.settings.is_cross_fitted else ("val",)
    if seen := experiment.patients_seen_by_start(*held_out):
        what = "validation, intervals, risk groups and covariates' weights" if len(held_out) > 1 else "validation"
        yield (
            Doubt.SEEN_BY_START,
            f"{start} trained on {len(seen)} of its patients, which flatters {what}: {some_of(seen)}.",
        )


def _shaped_like(experiment: ExperimentScope, theirs: ModelRecipe) -> ModelRecipe:
    ours, chosen, name = experiment.recipe, experiment.settings.training, experiment.settings.init_from
    if unsuited := [one.model for one in (ours, theirs) if row_of(one).batching in {"solved", "graphs"}]:
        raise StudyError(
            f"{unsuited[0]} has no layers that carry over to other data, so init_from does not work with it."
        )
    if len({one.plugin or row_of(one).network.partition(":")[0] for one in (ours, theirs)}) > 1:
        raise StudyError(
            f"init_from needs the same network, and '{name}' is {theirs.model}"
            + (
                ", from another version of the plug-in."
                if ours.model == theirs.model
                else f'. Set model = "{theirs.model}".'
            )
        )
    shape = {key: getattr(theirs.training, key) for key in _OF_THE_NETWORK}
    if clashing := [key for key, value in shape.items() if chosen.get(key, value) != value]:
        raise StudyError(f"training.{clashing[0]} follows '{name}', where it is {shape[clashing[0]]}. Remove it.")
    return replace(ours, training=replace(ours.training, **shape), clam=replace(ours.clam, size=theirs.clam.size))
