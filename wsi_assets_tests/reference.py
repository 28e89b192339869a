"""Renew the manual's generated tables from the code: `python -m wsi_assets_tests.reference`.

The code gives each table's names and the cells after them, such as defaults. Where it gives no last cell, that is the
page's own sentence, and the page also decides the rows' order and which names share one. A new name gets an empty cell.
"""

import inspect
import json
import re
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import typer

import wsi_assets
from wsi_assets import recipes
from wsi_assets.cli.main import app
from wsi_assets.doubts import Doubt, Effect
from wsi_assets.encoders.catalog import ENCODERS
from wsi_assets.engine.database import table_columns
from wsi_assets.engine.queries import ready_queries
from wsi_assets.errors import Status
from wsi_assets.models.catalog import MODELS
from wsi_assets.slides.presets import PRESETS, Segmentation
from wsi_assets.study import schema

DOCS = Path(__file__).parents[1] / "docs"
GENERATED = re.compile(r"(<!-- generated: (.+) -->\n(\|.*)\n\|.*\n)((?:\|.*\n)*)")
STUDY_OF_EVERY_ASSET = """
cohorts.main = { labels = "main.csv", slides = "slides", annotations = "drawn" }
cohorts.bags = { labels = "bags.csv", slides = "slides", features = "bags", made_by = "uni" }
encoders.own = { method = "hidisc", cohort = "main", base = "resnet50_a1" }
encoders.whole = { base = "virchow", slide_encoder = "prism" }
experiments.plain = { cohort = "main", site_reference = "bags" }
experiments.tuned = { cohort = "main", init_from = "plain", covariates = ["age"] }
experiments.sweep = { cohort = "main", encoder = "own", model = ["mean_pool", "nagcn"], select = "best" }
inboxes.incoming = { folder = "inbox", experiment = "plain" }
"""


def as_toml(value):
    if isinstance(value, float):
        return f"{value:.3g}"
    return json.dumps(value) if isinstance(value, str | int) and value != "" else ""


def defaults(*tables):
    """Give each key its value in each of these tables of settings."""
    names = vars(tables[0]) if is_dataclass(tables[0]) else type(tables[0]).model_fields
    return {name: [as_toml(getattr(table, name, None)) for table in tables] for name in names if name != "precut"}


def options():
    commands = typer.main.get_command(app).commands
    flags = {name: [flag for one in command.params for flag in one.opts] for name, command in commands.items()}
    return {name: [", ".join(f"`{one}`" for one in own if re.match("--(?!study)", one))] for name, own in flags.items()}


def python_names():
    found = {name: getattr(wsi_assets, name) for name in wsi_assets.__all__}
    for name, kind in [one for one in found.items() if is_dataclass(one[1])]:
        members = [*(field.name for field in fields(kind)), *(one for one in vars(kind) if not one.startswith("_"))]
        found |= {f"{name}.{member}": getattr(kind, member, None) for member in members}

    def arguments(thing):
        names = inspect.signature(thing).parameters if inspect.isfunction(thing) else ()
        return ", ".join(f"`{name}`" for name in names if name != "self")

    return {name: [arguments(thing)] for name, thing in found.items()}


def encoders_by_patch():
    by_patch = {}
    for name, spec in ENCODERS.items():
        patch = f"{spec.patch_px or recipes.Tiling().patch_px} px at {spec.mpp or recipes.Tiling().mpp:g} µm/px"
        by_patch.setdefault(patch, []).append(f"`{name}`")
    return {patch: [", ".join(sorted(names))] for patch, names in by_patch.items()}


def doubts(effect):
    own = (doubt for doubt in Doubt if doubt.effect is effect)
    return {f"`{one}`": [f"{one.message[:-1]} (`{one.key}`)." if one.key else one.message] for one in own}


@cache
def definitions():
    with TemporaryDirectory() as folder:
        Path(folder, "study.toml").write_text(STUDY_OF_EVERY_ASSET)
        return wsi_assets.build_definitions(folder)


@cache
def tables():
    """Return each generated table's names, with the cells that the code gives for each."""
    settings = {
        "cohorts": schema.CohortSettings.model_construct(),
        "experiments": schema.ExperimentSettings.model_construct(),
        "inboxes": schema.InboxSettings.model_construct(),
        "encoders": schema.EncoderSettings(),
        "compute": schema.ComputeSettings(),
        "slurm": schema.SlurmSettings(),
        "mask": Segmentation(),
        "tiling": recipes.Tiling(),
        "splits": recipes.Splits(),
        "clam": recipes.ClamSettings(),
        "nagcn": recipes.NagcnSettings(),
        "hidisc": recipes.HiDiscSettings(),
    }
    names = {
        "models": MODELS,
        "presets": PRESETS,
        "statuses": map(str, Status),
        "queries": ready_queries(),
        "tables": table_columns(),
        "assets": sorted(key.path[0] for key in definitions().resolve_all_asset_keys()),
        "checks": sorted(key.name for key in definitions().resolve_asset_graph().asset_check_keys),
    }
    return {
        **{title: defaults(table) for title, table in settings.items()},
        **{title: {name: [] for name in own} for title, own in names.items()},
        **{str(effect): doubts(effect) for effect in Effect},
        "training": defaults(recipes.Training(), recipes.TUNED, recipes.BATCHED),
        "commands": options(),
        "python": python_names(),
        "built-in encoders": encoders_by_patch(),
    }


def cells_of(line):
    return [cell.strip() for cell in line.strip("|").split("|")]


def explained(of_code, lines):
    """Yield the page's rows without the names that are gone, and then a row for each new name."""
    written = [(re.findall("`(.+?)`", cells[0]), cells[-1]) for cells in map(cells_of, lines)]
    known = {name for names, _ in written for name in names}
    for names, sentence in [*written, *(([name], "") for name in of_code if name not in known)]:
        if names := [name for name in names if name in of_code]:
            columns = zip(*map(of_code.get, names), strict=True)
            yield [", ".join(f"`{name}`" for name in names), *map(joined, columns), sentence]


def joined(values):
    """A gap before a value would give it to the wrong name."""
    last = max((at + 1 for at, value in enumerate(values) if value), default=0)
    return ", ".join(value or "unset" for value in values[:last])


def renewed(text):
    def table(found):
        above, title, header, body = found.groups()
        of_code = tables()[title]
        rows = [[name, *cells] for name, cells in of_code.items()]
        if len(rows[0]) < len(cells_of(header)):
            rows = explained(of_code, body.splitlines())
        return above + "".join("|" + "".join(f" {cell} |" if cell else " |" for cell in row) + "\n" for row in rows)

    return GENERATED.sub(table, text)


if __name__ == "__main__":
    for page in DOCS.glob("*.md"):
        page.write_text(renewed(page.read_text(encoding="utf-8")), encoding="utf-8")
