"""Which models may score a scan from a sample of its patches, as an inbox's `early_stop` asks."""

from wsi_assets.errors import StudyError
from wsi_assets.objectives.catalog import quantity_of
from wsi_assets.scoring.model_folder import ModelFolder
from wsi_assets.study.experiment_table import ExperimentSettings


def require_safe_to_sample(model: ModelFolder | None, experiment: ExperimentSettings | None) -> None:
    """Both are checked, since the experiment's next model may differ from the one that is deployed."""
    both = [one for one in (model, experiment) if one]
    if any(one.task == "detection" for one in both):
        raise StudyError("early_stop can miss a small focus, so it is refused for a detection task. Remove it.")
    if any(quantity_of(one.task) for one in both):
        raise StudyError("early_stop waits for a class to settle, and this model predicts a number. Remove it.")
    if any(one.covariates for one in both):
        raise StudyError("early_stop judges by the image alone, and this model has covariates. Remove it.")
    if model and model.plugin:
        raise StudyError("early_stop gives a model parts of a bag, which a plug-in may not expect. Remove it.")
    if model and len({member.encoder_weights for member in model.members}) > 1:
        raise StudyError("early_stop needs one encoder, and this model has one per fold. Remove it.")
