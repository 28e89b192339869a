"""List what outside programs may rely on. To record an addition: python -m wsi_assets_tests.released.surface"""

import inspect
import shutil
from dataclasses import fields, is_dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb
import typer

import wsi_assets
from wsi_assets.cli.main import app
from wsi_assets.encoders.catalog import ENCODERS
from wsi_assets.engine.database import schema_scripts
from wsi_assets.engine.queries import ready_queries
from wsi_assets.errors import Status
from wsi_assets.models.catalog import MODELS
from wsi_assets.recipes import Training
from wsi_assets.slides.presets import PRESETS, Segmentation
from wsi_assets.study.schema import StudySettings

RECORDED = Path(__file__).with_name("surface.txt")


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        yield f"command {name}"
        yield from (f"command {name} {flag}" for parameter in command.params for flag in parameter.opts)


def study_keys():
    schema = StudySettings.model_json_schema()

    def keys_below(path, node):
        if node.get("$ref", "").endswith("/Url"):  # It is written as text, and has no keys.
            return
        node = schema["$defs"][node["$ref"].rpartition("/")[2]] if "$ref" in node else node
        yield from (f"{path} = {value}" for value in node.get("enum", ()))
        for choice in node.get("anyOf", ()):
            yield from keys_below(path, choice)
        for named in node.get("patternProperties", {}).values():
            yield from keys_below(f"{path}.*", named)
        for key, inner in node.get("properties", {}).items():
            yield f"{path}.{key}"
            yield from keys_below(f"{path}.{key}", inner)

    yield from (key for key in keys_below("study", schema) if key not in {"study.folder", "study.sweeps"})
    yield from (f"study.experiments.*.training.{field.name}" for field in fields(Training))
    yield from (f"study.cohorts.*.mask.{field.name}" for field in fields(Segmentation) if field.name != "precut")
    named = {"encoder": ENCODERS, "model": MODELS, "preset": PRESETS, "status": Status, "query": ready_queries()}
    yield from (f"{kind} {name}" for kind, names in named.items() for name in names)


def sql_columns():
    with duckdb.connect() as database:
        database.execute("\n".join(schema_scripts()))
        columns = database.sql("SELECT table_name, column_name, data_type FROM information_schema.columns").fetchall()
    return [f"sql {table}.{column} {kind}" for table, column, kind in columns]


def dagster_names():
    with TemporaryDirectory() as folder:
        shutil.copy(RECORDED.with_suffix(".toml"), Path(folder, "study.toml"))
        definitions = wsi_assets.build_definitions(folder)
    yield from (f"asset {key.to_user_string()}" for key in definitions.resolve_all_asset_keys())
    yield from (f"check {spec.name}" for asset in definitions.assets for spec in asset.check_specs)
    yield from (f"job {job.name}" for job in definitions.jobs)
    yield from (f"sensor {sensor.name}" for sensor in definitions.sensors)


def python_names():
    def described(name, thing):
        yield f"python {name}"
        if inspect.isfunction(thing):
            yield from (f"python {name}({parameter})" for parameter in inspect.signature(thing).parameters)
        if is_dataclass(thing):
            yield from (f"python {name}.{field.name}" for field in fields(thing))
            for method in (method for method in vars(thing) if not method.startswith("_")):
                yield from described(f"{name}.{method}", getattr(thing, method))

    for name in wsi_assets.__all__:
        yield from described(name, getattr(wsi_assets, name))


def surface():
    return {*commands(), *study_keys(), *sql_columns(), *dagster_names(), *python_names()}


if __name__ == "__main__":
    earlier = RECORDED.read_text().splitlines() if RECORDED.exists() else []
    RECORDED.write_text("".join(f"{name}\n" for name in sorted(surface().union(earlier))))
