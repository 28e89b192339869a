"""A study's results, bags and models from Python."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from wsi_assets.engine.queries import answering, ask
from wsi_assets.errors import StudyError, WsiAssetsError, suggest
from wsi_assets.operations.exports import stored_bag
from wsi_assets.operations.named_files import chosen_model
from wsi_assets.operations.results import results_folder
from wsi_assets.operations.updating import Update
from wsi_assets.operations.watching import look_up
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.plugins.finding import Plugins
from wsi_assets.serving.scorer import NamedFiles
from wsi_assets.study import study_folder

AnyPath = str | PathLike[str]


@dataclass(frozen=True)
class Bag:
    features: NDArray[np.float32]
    """Shaped [patches, width]."""
    coords: NDArray[np.int64] | None
    """Each patch's top-left corner in level-0 pixels, x then y. None if a bag made elsewhere does not say."""


def bag_in(path: Path, source_mpp: float | None = None) -> Bag:
    from wsi_assets.bags.files import read_bag, read_placement  # PyTorch takes seconds to import.

    placed = read_placement(path, source_mpp=source_mpp)
    return Bag(read_bag(path).numpy(), placed.coords if placed else None)


@dataclass(frozen=True)
class Study:
    """It holds nothing open, and each call sees the latest results."""

    folder: Path

    def run(self, *names: str) -> None:
        """Bring the study up to date, or only what is named, as `wsi-assets run` does."""
        update = Update.of(self.folder, names, redo=None)
        deque(update.run(), maxlen=0)
        if update.failures:
            raise WsiAssetsError("\n".join(update.failures))

    def tables(self) -> list[str]:
        return [name for (name,) in ask(results_folder(self.folder), "SHOW TABLES").rows]

    def table(self, name: str) -> pl.DataFrame:
        if name not in (known := self.tables()):
            raise StudyError(f"There is no table '{name}'. {suggest(name, known)}")
        return self.sql(f"FROM {name}")

    def sql(self, query: str, *parameters: object) -> pl.DataFrame:
        """Run SQL, with one parameter for each `?`, or a ready query by name."""
        with answering(results_folder(self.folder), query, parameters) as answer:
            return pl.DataFrame(answer)

    def bag(self, cohort: str, slide_id: str, encoder: str | None = None) -> Bag:
        """`encoder` is needed only where the cohort has several."""

        def read(plan: Plan) -> Bag:
            with stored_bag(plan, cohort, slide_id, encoder) as (path, source_mpp):
                return bag_in(path, source_mpp)

        return look_up(self.folder, cohort, read)

    def score(
        self,
        *files: AnyPath,
        experiment: str,
        version: int | None = None,
        preset: str | None = None,
        source_mpp: float | None = None,
        covariates: AnyPath | None = None,
    ) -> pl.DataFrame:
        """Score files as `wsi-assets score` does: with the model that someone deployed, or else the latest training."""
        with chosen_model(self.folder, experiment, None, preset, source_mpp, version) as (named, _):
            return _scores(named, files, covariates)


def open_study(path: AnyPath = ".") -> Study:
    return Study(study_folder(Path(path).expanduser()))


def score(
    *files: AnyPath,
    model: AnyPath,
    preset: str | None = None,
    source_mpp: float | None = None,
    plugins: AnyPath | Sequence[AnyPath] = (),
    covariates: AnyPath | None = None,
) -> pl.DataFrame:
    """Score files with an exported or imported model, which needs no study. `plugins` are files or modules."""
    Plugins([plugins] if isinstance(plugins, str | PathLike) else plugins)
    with chosen_model(Path(), None, Path(model).expanduser(), preset, source_mpp) as (named, _):
        return _scores(named, files, covariates)


def _scores(named: NamedFiles, files: Sequence[AnyPath], covariates: AnyPath | None) -> pl.DataFrame:
    rows, failures = named.score([Path(file).expanduser() for file in files], Path(covariates) if covariates else None)
    if failures:
        raise WsiAssetsError("\n".join(failures))
    return pl.DataFrame(rows, infer_schema_length=None)
