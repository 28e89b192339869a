"""The manual's names exist, it has every public name, its queries run, its studies load and its links hold."""

import inspect
import re
from dataclasses import fields, is_dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import typer

import wsi_assets
from wsi_assets.cli.main import app
from wsi_assets.doubts import Doubt
from wsi_assets.encoders.catalog import ENCODERS
from wsi_assets.engine.database import table_columns
from wsi_assets.engine.queries import ready_queries
from wsi_assets.errors import Status
from wsi_assets.models.catalog import MODELS
from wsi_assets.recipes import Training
from wsi_assets.slides.presets import PRESETS, Segmentation
from wsi_assets.study.loading import load_study
from wsi_assets.study.schema import StudySettings

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
MANUAL = [page for page in PAGES if page.stem not in {"CHANGELOG", "contributing"}]
SQL_FILES = list(ROOT.glob("sql/*/*.sql"))
UNCHECKED = {
    *("--nthreads", "label_dict", "read_region", "test_resnet", "features_uni_v2"),
    *("days_to_death", "vital_status", "event_free", "survival_splits", "heatmap_01", "by_subgroup"),
    *("os_5yr", "patient_id", "site_id", "patient_004_node_0", "patient_004_node_1"),
    *("auc_at_1826", "brier_at_1826", "survival_at_1826", "observed_survival_at_1826", "predicted_survival_at_1826"),
    *("observed_to_expected_at_1826", "calibration_slope_at_1826", "calibration_at_1826", "decision_at_1826"),
    *("wsi_assets_study", "lung_study", "lung_update_study"),
}
"""Names of other programs, examples of a user's own, and names that the program puts together."""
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


def commands():
    program = typer.main.get_command(app)
    for name, command in {"": program, **program.commands}.items():
        yield f"command {name}"
        flags = ["--help", *(flag for option in command.params for flag in (*option.opts, *option.secondary_opts))]
        yield from (f"flag {name} {flag}" for flag in flags)


def study_keys():
    schema = StudySettings.model_json_schema()

    def keys_below(path, node):
        node = schema["$defs"][node["$ref"].rpartition("/")[2]] if "$ref" in node else node
        yield from (f"value {value}" for value in node.get("enum", ()))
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
    named = {"encoder": ENCODERS, "model": MODELS, "preset": PRESETS, "value": [*Status, *Doubt]}
    yield from (f"value {doubt.of_scan}" for doubt in Doubt)
    yield from (f"{kind} {name}" for kind, names in named.items() for name in names)


def sql_names():
    yield from (f"sql {table}.{column}" for table, columns in table_columns().items() for column in columns)
    yield from (f"query {name}" for name in ready_queries())


def dagster_names():
    with TemporaryDirectory() as folder:
        Path(folder, "study.toml").write_text(STUDY_OF_EVERY_ASSET)
        definitions = wsi_assets.build_definitions(folder)
    yield from (f"asset {key.to_user_string()}" for key in definitions.resolve_all_asset_keys())
    yield from (f"check {key.name}" for key in definitions.resolve_asset_graph().asset_check_keys)
    yield from (f"job {job.name}" for job in definitions.jobs)
    yield from (f"sensor {sensor.name}" for sensor in definitions.sensors)


def python_names():
    def described(name, thing):
        yield f"python {name}"
        if inspect.isfunction(thing):
            yield from (f"parameter {name} {parameter}" for parameter in inspect.signature(thing).parameters)
        if is_dataclass(thing):
            yield from (f"python {name}.{field.name}" for field in fields(thing))
            for method in (method for method in vars(thing) if not method.startswith("_")):
                yield from described(f"{name}.{method}", getattr(thing, method))

    for name in wsi_assets.__all__:
        yield from described(name, getattr(wsi_assets, name))


@cache
def public_names():
    """Return what the program offers now, each name after its kind."""
    return {*commands(), *study_keys(), *sql_names(), *dagster_names(), *python_names()}


@cache
def words_of_the_program():
    """A metric or a file's name is in no list, but the program must hold it as a text."""
    source = "".join(path.read_text(encoding="utf-8") for path in (*ROOT.glob("wsi_assets/**/*.py"), *SQL_FILES))
    texts = re.findall(r"""(?<=["'/])\w+?(?=["'/.]|_\{)""", source)
    return {*texts, *re.findall(r"\w+", " ".join(public_names()))}


def found(pattern):
    matches = ((page, re.findall(pattern, page.read_text(encoding="utf-8"), re.DOTALL)) for page in PAGES)
    cases = [pytest.param(text, id=f"{page.stem}-{at}") for page, texts in matches for at, text in enumerate(texts)]
    assert cases, pattern
    return cases


def words_in_code(text):
    return set(re.findall(r"[\w-]+", " ".join(re.findall(r"`([^`\n]+)`", text))))


def entries(text):
    """Return the names that lead a row of a table or a heading, where a reader looks them up."""
    return words_in_code("\n".join(re.findall(r"^(?:\|[^|]*\||#+ .*)", text, re.MULTILINE)))


def text_of(page, section=None):
    text = (ROOT / f"docs/{page}.md").read_text(encoding="utf-8")
    return next(part for part in text.split("\n## ") if part.startswith(f"`[{section}")) if section else text


def names(pattern):
    matches = {match[1] for name in public_names() if (match := re.fullmatch(pattern, name))}
    assert matches, pattern
    return matches


def first_cells(text, header):
    """Return the code that leads each row of the tables whose first column has this header."""
    tables = re.findall(rf"^\| {re.escape(header)} \|.*\n((?:\|.*\n)+)", text, re.MULTILINE)
    cells = re.findall(r"^\|([^|]*)", "".join(tables), re.MULTILINE)
    code = re.findall(r"`([^`]+)`", " ".join(cells))
    assert code, header
    return code


@pytest.mark.parametrize(
    ("page", "header", "pattern"),
    [
        ("running", "Command", r"(?:command|flag ) (.+)"),
        ("running", "Asset", r"asset (\w+).*"),
        ("running", "Check", r"check (\w+)"),
        ("sql", "Name", r"query (\w+)"),
        ("sql", "Table", r"sql (\w+)\..*"),
        ("viewer", "Table", r"sql (\w+)\..*"),
        ("scoring", "Column", r"sql scores\.(\w+)"),
        ("masks", "Column", r"sql slides\.(\w+)"),
        ("masks", "`preset`", r"preset (\w+)"),
        ("masks", "Setting", r"study\.cohorts\.\*\.mask\.(\w+)"),
        ("models", "`model`", r"model (\w+)"),
        ("models", "Key", r"study\.experiments\.\*\.training\.(\w+)"),
        ("models", "Key of `clam = { … }`", r"study\.experiments\.\*\.clam\.(\w+)"),
        ("models", "Key of `nagcn = { … }`", r"study\.experiments\.\*\.nagcn\.(\w+)"),
        ("hidisc", "Key of `hidisc = { … }`", r"study\.encoders\.\*\.hidisc\.(\w+)"),
        ("encoders", "Name", r"encoder (\w+)"),
    ],
)
def test_each_name_that_leads_a_row_exists(page, header, pattern):
    shown = {re.match(r"[\w-]+", code)[0] for code in first_cells(text_of(page), header)}
    assert shown - names(pattern) == set()


def test_each_python_name_and_parameter_that_is_shown_exists():
    shown = set()
    for code in first_cells(text_of("python"), "Name"):
        name, _, parameters = code.partition("(")
        shown.add(f"python {name}")
        shown.update(f"parameter {name} {one}" for one in re.findall(r"(?:^|, )\**(\w+)", parameters))
    assert shown - public_names() == set()


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.stem)
def test_each_command_and_flag_that_is_shown_exists(page):
    text = page.read_text(encoding="utf-8")
    lines = re.findall(r"(?:`|\$ |^)wsi-assets ([a-z-]+)([^`\n#]*)", text)
    lines += re.findall(rf"`({'|'.join(names(r'command (.+)'))}) ([^`\n]*)`", text)
    shown = {f"command {command}" for command, _ in lines if not command.startswith("-")}
    shown |= {f"flag {command} {flag}" for command, rest in lines for flag in re.findall(r"--[a-z-]+", rest)}
    assert shown - public_names() == set()
    if page.stem != "from-clam":  # It lists CLAM's own.
        assert set(re.findall(r"`(--[a-z-]+)", text)) - names(r"flag .* (.*)") - UNCHECKED == set()


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.stem)
def test_each_name_with_an_underscore_exists(page):
    """This finds the columns, keys, jobs and values that a page names in passing. `a__b` is a sweep's member."""
    shown = set(re.findall(r"`([a-z][a-z0-9]*(?:_[a-z0-9]+)+)`", page.read_text(encoding="utf-8")))
    assert shown - words_of_the_program() - UNCHECKED == set()


@pytest.mark.parametrize(
    ("page", "pattern"),
    [
        ("running", r"command ([\w-]+)"),
        ("running", r"asset (\w+).*"),
        ("running", r"check (\w+)"),
        ("sql", r"sql (\w+)\..*"),
        ("sql", r"query (\w+)"),
        ("python", r"python (?:\w+\.)?(\w+)"),
        ("models", r"model (\w+)"),
        ("encoders", r"encoder (\w+)"),
        ("masks", r"preset (\w+)"),
        ("masks", r"study\.cohorts\.\*\.mask\.(\w+)"),
        ("models", r"study\.experiments\.\*\.(?:training|clam|nagcn)\.(\w+)"),
        ("hidisc", r"study\.encoders\.\*\.hidisc\.(\w+)"),
        ("study", r"study\.(\w+)"),
    ],
)
def test_each_public_name_has_an_entry_on_its_own_page(page, pattern):
    assert names(pattern) - entries(text_of(page)) == set()


def test_the_keys_under_each_table_of_a_study_are_those_that_it_takes():
    for table in names(r"study\.(\w+)\..*"):
        text, keys = text_of("study", table), names(rf"study\.{table}\.(?:\*\.)?(\w+)")
        assert keys - entries(text) == set()
        shown = {re.match(r"\w+", code)[0] for code in first_cells(text, "Key")}
        assert shown - names(rf"study\.{table}\.(?:.*\.)?(\w+)") == set()


@pytest.mark.parametrize(
    ("page", "pattern"),
    [
        ("running", r"job (?!encode_)(\w+)"),
        ("study", r"study\.\w+\.\*\.(?:splits|columns|operating_point)\.(\w+)"),
    ],
)
def test_each_job_and_inner_key_is_written_as_code_on_its_own_page(page, pattern):
    assert names(pattern) - words_in_code(text_of(page)) == set()


@pytest.mark.parametrize(
    "query", [*found(r"```sql\n(?!-- sql/)(.*?)```"), *found(r'sql[ (]"(.*?)"'), *found(r"wsi-assets sql ([a-z_]+)")]
)
def test_a_documented_query_runs(finished_slide_study, query):
    assert finished_slide_study("sql", query, "--csv").err == ""


@pytest.mark.parametrize("text", found(r"```toml\n(.*?)```"))
def test_a_documented_study_loads(tmp_path, text):
    (tmp_path / "study.toml").write_text(text, encoding="utf-8")
    assert load_study(tmp_path).model_fields_set - {"folder", "sweeps"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE) if anchor else []
        assert anchor in {"", *(re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings)}
