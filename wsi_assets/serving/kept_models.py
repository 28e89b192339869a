"""The folders of deployed versions. They are no cache: only `clean` removes one, once nothing refers to it."""

import json
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from filelock import FileLock

from wsi_assets.digests import stat_signature
from wsi_assets.drafts import put_in_place, replacing
from wsi_assets.errors import DamagedModelError
from wsi_assets.scoring.model_card import CARD
from wsi_assets.scoring.model_folder import MANIFEST, ModelFolder
from wsi_assets.stages.experiment.best_model import BestModelStage
from wsi_assets.stages.experiment.deployed_model import DeployedModelStage
from wsi_assets.store.links import share


def kept_folder(store: Path, identity: str) -> Path:
    return store / "models" / identity


def load_kept(store: Path, identity: str) -> ModelFolder:
    model = ModelFolder.load(folder := kept_folder(store, identity))
    if model.identity != identity:
        raise DamagedModelError(f"The model in {folder} is not the one that was deployed.", "another model is")
    return model


def is_sound(store: Path, identity: str) -> bool:
    """Tell whether the model loads. A run asks several times, so it is loaded again only once a file has changed."""
    with suppress(FileNotFoundError, NotADirectoryError):
        return _loads(store, identity, stat_signature(sorted(kept_folder(store, identity).iterdir())))
    return False


def keep(store: Path, model: ModelFolder) -> None:
    """Give the model a folder of its own, unless it has a sound one. Its large files are not copied."""
    with FileLock(store / "locks" / "models.lock"):
        if not is_sound(store, model.identity):
            _write(store, model)


def mend(store: Path, identity: str) -> None:
    """Restore a damaged folder from whatever else in the store has its files."""
    if is_sound(store, identity):
        return
    others = list(_sound_models(store))
    if same := next((model for model in others if model.identity == identity), None):
        keep(store, same)
        return
    by_hash = {own: model.folder / name for model in others for name, own in model.file_hashes.items()}
    folder = kept_folder(store, identity)
    with FileLock(store / "locks" / "models.lock"), suppress(FileNotFoundError, ValueError, KeyError):
        for name, own in json.loads((folder / MANIFEST).read_bytes())["file_hashes"].items():
            if own in by_hash:
                with replacing(folder / name) as draft:
                    _place(by_hash[own], draft)


def _write(store: Path, model: ModelFolder) -> None:
    target = kept_folder(store, model.identity)
    shutil.rmtree(draft := target.with_suffix(".draft"), ignore_errors=True)
    draft.mkdir(parents=True)
    for name in model.file_hashes:
        _place(model.folder / name, draft / name)
    with suppress(FileNotFoundError):
        _place(model.folder / CARD, draft / CARD)
    replace(model, folder=draft).save()
    put_in_place(draft, target, over_folder=True)


def _place(source: Path, target: Path) -> None:
    (share if source.suffix not in {".json", ".md"} else shutil.copyfile)(source, target)


@lru_cache(maxsize=4096)
def _loads(store: Path, identity: str, _stat: str) -> bool:
    with suppress(DamagedModelError):
        return bool(load_kept(store, identity))
    return False


def _sound_models(store: Path) -> Iterator[ModelFolder]:
    places = (f"{DeployedModelStage.name}/??/*", f"{BestModelStage.name}/??/*", "models/*")
    for folder in (folder for place in places for folder in store.glob(place)):
        with suppress(DamagedModelError):
            yield ModelFolder.load(folder)
