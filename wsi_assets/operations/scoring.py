"""Score files that a user names."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from wsi_assets.operations.opening import chosen_model, opened
from wsi_assets.serving.named_files import NamedFiles


@contextmanager
def named_files(
    study: Path, experiment: str | None, model_folder: Path | None, preset: str | None, source_mpp: float | None
) -> Iterator[NamedFiles]:
    with chosen_model(study, experiment, model_folder) as (model, store):
        yield NamedFiles(store, model, preset, source_mpp)
        if experiment:  # `clean` keeps a model that has scored.
            live = opened(study)
            live.deployments.note_use(live.versions(experiment).id)
