"""The manual's queries run, its studies load, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from wsi_assets.study.loading import load_study

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def found(pattern):
    matches = ((page, re.findall(pattern, page.read_text(encoding="utf-8"), re.DOTALL)) for page in PAGES)
    return [pytest.param(text, id=f"{page.stem}-{at}") for page, texts in matches for at, text in enumerate(texts)]


@pytest.mark.parametrize(
    "query", [*found(r"```sql\n(?!-- sql/)(.*?)```"), *found(r'sql[ (]"(.*?)"'), *found(r"wsi-assets sql ([a-z_]+)")]
)
def test_a_documented_query_runs(finished_slide_study, query):
    assert finished_slide_study("sql", query, "--csv").out.strip()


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
