"""Mistakes in a stage's declaration that would leave its table empty, or its place in the graph wrong."""

from dataclasses import fields
from pathlib import Path

import pytest

from wsi_assets.engine.database import table_columns
from wsi_assets.engine.keys import declared_upstream
from wsi_assets.engine.stage import Stage
from wsi_assets.engine.task import Planner, Scope
from wsi_assets.engine.workers import perform
from wsi_assets.errors import Status, UnusableSlideError, WsiAssetsError
from wsi_assets.pipeline.registry import stages

UNPUBLISHED_FILES = {"manifest", "inputs", "cross_fit", "training_curves"}
"""Main files that only later stages read. Any other Parquet file must bear its table's name."""


@pytest.mark.parametrize("stage", stages().values(), ids=stages())
def test_a_stage_declares_what_its_asset_needs(stage):
    assert "__dataclass_fields__" in vars(stage), "Put @dataclass above it."
    assert not any(isinstance(field.type, str) for field in fields(stage)), "Text as a type hides a dependency."
    assert [name for name in ("name", "per", "group", "main_file") if not hasattr(stage, name)] == []
    assert set(stage.tables) <= table_columns().keys(), "`tables` is a tuple of tables in sql/schema."
    if (file := Path(stage.main_file)).suffix == ".parquet":
        assert file.stem in {*stage.tables, *UNPUBLISHED_FILES}, "Name the file after a table in `tables`."


def test_every_asset_is_wanted_or_needed():
    needed = {parent for stage in stages().values() for parent in declared_upstream(stage)}
    asked = {stage for stage in stages().values() if stage.is_wanted or "wanted" in vars(stage)}
    idle = [name for name, stage in stages().items() if stage.is_asset and stage not in needed | asked]
    assert sorted(idle) == ["best_model", "scan_score"], "The plan asks for those. Give another `is_wanted = True`."


def test_one_unusable_slide_is_no_verdict_on_a_cohort(tmp_path):
    class Careless(Stage):
        name, per, group, main_file = "careless", Scope, "cohorts", "careless.txt"

        def make(self, draft):
            raise UnusableSlideError(Status.NO_TISSUE, "It is blank.")

    task = Scope(planner=Planner(tmp_path), cohort="main", subject="main", partition="main").plan(Careless()).task
    with pytest.raises(WsiAssetsError, match=r"careless cannot use one of its slides\. It is blank"):
        perform(task)
    assert task.artifact.metadata() is None
