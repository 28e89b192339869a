"""The manual's queries run, its studies load, its tables hold every public name, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from wsi_assets.study.loading import load_study
from wsi_assets_tests.released.surface import RECORDED

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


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
    assert (
        matches := {match[1] for name in RECORDED.read_text().splitlines() if (match := re.fullmatch(pattern, name))}
    )
    return matches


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


@pytest.mark.parametrize("table", sorted(names(r"study\.(\w+)\..*")))
def test_each_key_has_an_entry_under_its_own_table(table):
    assert names(rf"study\.{table}\.(?:\*\.)?(\w+)") - entries(text_of("study", table)) == set()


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
