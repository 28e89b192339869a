"""The manual's generated tables are current, its names exist, its queries run, its studies load and its links hold."""

import re
from functools import cache

import pytest

from wsi_assets.doubts import Doubt, Effect
from wsi_assets.engine.database import table_columns
from wsi_assets.study.loading import load_study
from wsi_assets.study.schema import StudySettings
from wsi_assets_tests.reference import DOCS, GENERATED, definitions, renewed, tables

ROOT = DOCS.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(DOCS.glob("*.md"))]
MANUAL = [page for page in PAGES if page.stem not in {"CHANGELOG", "contributing"}]
UNCHECKED = {
    *("label_dict", "other_hospital", "wsi_assets_study", "lung_study", "lung_update_study"),
    *("auc_at_1826", "brier_at_1826", "observed_survival_at_1826", "predicted_survival_at_1826"),
    *("observed_to_expected_at_1826", "calibration_slope_at_1826", "calibration_at_1826", "decision_at_1826"),
    *("heatmap_01", "by_subgroup", "by_site", "calibration_intercept"),
}
"""Names of other programs, examples of a user's own, and names that the program puts together."""
CLAMS_FLAGS = {"--patch_level", "--patch_size", "--label_frac", "--subtyping", "--lr", "--reg", "--bag_weight"}


def text_of(page):
    return page.read_text(encoding="utf-8")


def found(pattern):
    matches = ((page, re.findall(pattern, text_of(page), re.DOTALL)) for page in PAGES)
    cases = [pytest.param(text, id=f"{page.stem}-{at}") for page, texts in matches for at, text in enumerate(texts)]
    assert cases, pattern
    return cases


def flags_in(text):
    return set(re.findall(r"--[a-z][\w-]*", text)) - {"--help", "--study"}


@cache
def words_of_the_program():
    """A metric or a file's name is in no list, but the program must hold it as a text."""
    source = "".join(map(text_of, (*ROOT.glob("wsi_assets/**/*.py"), *ROOT.glob("sql/*/*.sql"))))
    texts = re.findall(r"""(?<=["'/])\w+?(?=["'/.]|_\{)""", source)
    listed = [tables(), table_columns(), [one.name for one in (*definitions().jobs, *definitions().sensors)]]
    return {*texts, *re.findall(r"\w+", str(listed))}


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.stem)
def test_the_generated_tables_are_current_and_explain_every_name(page):
    text = text_of(page)
    assert text == renewed(text), "Run: python -m wsi_assets_tests.reference"
    assert [row for *_, body in GENERATED.findall(text) for row in body.splitlines() if row.endswith("| |")] == []


def test_every_list_of_names_is_in_the_manual_once():
    assert sorted(title for page in MANUAL for _, title, *_ in GENERATED.findall(text_of(page))) == sorted(tables())


def test_a_generated_table_drops_old_names_adds_new_ones_and_corrects_defaults():
    head = "<!-- generated: tiling -->\n| Key | Default | Meaning |\n|---|---|---|\n"
    stale = "| `gone` | | Old. |\n| `patch_px`, `level`, `mpp` | 1, 2, 3 | Kept. |\n"
    assert renewed(head + stale) == f"{head}| `patch_px`, `mpp` | 256, 0.5 | Kept. |\n| `overlap` | 0 | |\n"


def test_the_names_that_are_in_no_table_are_in_the_text():
    keys = StudySettings.model_fields.keys() - {"folder", "sweeps"}
    assert keys - set(re.findall(r"`\[?(\w+)", text_of(DOCS / "study.md"))) == set()
    jobs = {job.name for job in definitions().jobs if not job.name.startswith("encode_")}
    assert jobs - set(re.findall(r"`(\w+)`", text_of(DOCS / "running.md"))) == set()


def test_every_refusal_names_the_key_that_overrides_it():
    assert all(doubt.key for doubt in Doubt if doubt.effect is Effect.REFUSE)


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.stem)
def test_each_command_and_flag_that_is_shown_exists(page):
    text, flags = text_of(page), {name: flags_in(own) for name, (own,) in tables()["commands"].items()}
    lines = re.findall(r"(?:`|\$ |bin/)wsi-assets ([a-z][a-z-]*)([^`\n#]*)", text)
    lines += re.findall(rf"`({'|'.join(flags)}) ([^`\n]*)`", text)
    assert [(name, rest) for name, rest in lines if name not in flags or flags_in(rest) - flags[name]] == []
    assert flags_in(" ".join(re.findall(r"`(--[\w-]+)", text))).difference(CLAMS_FLAGS, *flags.values()) == set()


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.stem)
def test_each_name_with_an_underscore_exists(page):
    """This finds the columns, keys, jobs and values that a page names in passing. `a__b` is a sweep's member."""
    shown = set(re.findall(r"`([a-z][a-z0-9]*(?:_[a-z0-9]+)+)`", text_of(page)))
    assert shown - words_of_the_program() - UNCHECKED == set()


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
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text_of(page)):
        target = page.parent / path if path else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", text_of(target), re.MULTILINE) if anchor else []
        assert anchor in {"", *(re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings)}


def test_the_pages_that_the_code_names_exist():
    folders = ("wsi_assets", "benchmarks", "examples")
    files = [file for folder in folders for kind in ("py", "toml") for file in ROOT.glob(f"{folder}/**/*.{kind}")]
    named = {name for file in files for name in re.findall(r"docs/([\w-]+\.md)", text_of(file))}
    assert named
    assert named - {page.name for page in PAGES} == set()
