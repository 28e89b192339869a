"""A paper's folder names no patient, though its study is full of ids, names and dates of birth."""

import csv
import re
import zlib

import duckdb
import pytest

from wsi_assets.cohorts.sheet import SheetRow
from wsi_assets.reports.wording import condition_in_words
from wsi_assets_tests.support.outcomes import write_rows

PATIENTS = [
    {
        "case_id": f"ZqPatient{letter}",
        "slide_id": f"ZqSlide{letter}",
        "label": ("glands", "sheets")[number % 2],
        "surname": f"ZqName{letter}",
        "born": f"1931-07-{number + 10}",
        "doctor": f"ZqDoctor{number % 2}",
        "ward": f"ZqWard{letter}",
        "sex": "fm"[number // 2 % 2],
    }
    for number, letter in enumerate("ABCDEFGHIJKLMNO")
]
"""The last three have no file."""
PLANTED = re.compile(rb"zq(patient|slide|name|doctor|ward|folder)|1931-07", re.IGNORECASE)


@pytest.fixture(scope="module")
def study(finished_slide_study, tmp_path_factory):
    study = finished_slide_study.copy_to(tmp_path_factory.mktemp("ZqFolder") / "study")
    for number, patient in enumerate(PATIENTS[:12]):
        (study / f"slides/{number:03}.tiff").rename(study / f"slides/{patient['slide_id']}.tiff")
    write_rows(study / "labels.csv", [*PATIENTS[:-1], PATIENTS[-1] | {"label": ""}])
    study.append("""where = "surname <> 'ZqNameM'"\nsubgroups = ["sex", "case_id", "ward"]\n""")
    study("run")
    with duckdb.connect(study / "results.duckdb") as database:  # A figure at 600 dpi takes seconds.
        database.execute("DELETE FROM heatmaps WHERE path NOT LIKE '%/heatmap_0/%'")
    return study


@pytest.fixture(scope="module")
def paper(study):
    study("export", "--paper", folder := study.folder.parent / "paper", "--experiment", "exp")
    return folder


def read(path):
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_no_byte_of_a_paper_holds_an_id_a_name_a_date_or_a_path(paper):
    files = [path for path in paper.rglob("*") if path.is_file()]
    assert {"heatmap_01.csv", "flow.pdf", "patients.csv", "subgroups.csv"} <= {path.name for path in files}
    for path in files:
        content = path.read_bytes()
        streams = re.findall(rb"/FlateDecode.*?stream\n(.*?)endstream", content, re.DOTALL)
        unpacked = b"".join(zlib.decompressobj().decompress(stream) for stream in streams).replace(b"\0", b"")
        assert not PLANTED.findall(str(path.relative_to(paper)).encode() + content + unpacked), path
    assert {row["characteristic"] for row in read(paper / "tables/patients.csv")} == {
        "Patients",
        "Slides",
        "label",
        "sex",
    }
    assert "1 slide not meeting a condition on surname" in (paper / "methods.md").read_text()


def test_only_the_study_tells_which_slide_a_pseudonym_is(study, paper, tmp_path):
    def pseudonym_in(folder):
        (pseudonym,) = {row["slide"] for row in read(folder / "figures/heatmap_01.csv")}
        assert pseudonym in (folder / "results.md").read_text()
        return pseudonym

    drawn = {"cohort": "main", "slide_id": study.value("SELECT slide_id FROM heatmaps")}
    assert read(study / "paper_pseudonyms.csv") == [{"pseudonym": pseudonym_in(paper), **drawn}]
    study("export", "--paper", tmp_path / "again", "--experiment", "exp")
    assert pseudonym_in(tmp_path / "again") == pseudonym_in(paper)
    (study / "paper_pseudonyms.csv").unlink()  # All that someone who guesses the ids and has the slides could lack.
    study("export", "--paper", tmp_path / "guessed", "--experiment", "exp")
    assert pseudonym_in(tmp_path / "guessed") != pseudonym_in(paper)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("condition", "columns"),
    [
        ("sex = 'f' AND age >= 45", None),
        ("age BETWEEN 41 AND 47.5 OR born < DATE '1931-07-12'", None),
        ("sex IS NOT NULL AND surname <> ''", None),
        ("case_id > 7", "case_id"),
        ("\"Slide ID\" LIKE 'Zq%' AND sex = 'f'", "sex and slide_id"),
        ("age NOT IN (41, 42)", "age"),
        ("age <> 41", "age"),
        ("born = '1931-07-12'", "born"),
        ("surname < 'ZqNameB'", "surname"),
        ("surname <> $$ZqNameB$$", "surname"),
        ("sex = 'f' -- for ZqNameB", "sex"),
    ],
)
def test_a_condition_is_quoted_only_if_it_singles_nobody_out(condition, columns):
    rows = [
        SheetRow(one["slide_id"], one["case_id"], one | {"age": str(40 + number)})
        for number, one in enumerate(PATIENTS)
    ]
    assert condition_in_words(condition, rows) == (
        f"a condition on {columns}" if columns else f"the condition {condition}"
    )
