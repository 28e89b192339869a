"""A paper's folder names no patient, though its study is full of ids, names and dates of birth."""

import re
import zlib

import duckdb
import pytest

from wsi_assets.cohorts.sheet import SheetRow
from wsi_assets.reports.disclosure import condition_in_words
from wsi_assets_tests.support.outcomes import experiment, make_outcome_study, write_rows
from wsi_assets_tests.support.papers import read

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
    study.export_paper_without_drawing(tmp_path / "again", "exp")
    assert pseudonym_in(tmp_path / "again") == pseudonym_in(paper)
    (study / "paper_pseudonyms.csv").unlink()  # All that someone who guesses the ids and has the slides could lack.
    study.export_paper_without_drawing(tmp_path / "guessed", "exp")
    assert pseudonym_in(tmp_path / "guessed") != pseudonym_in(paper)


def test_no_column_that_the_study_names_gives_a_patient_away(tmp_path):
    named = """covariates = ["note"]
    subgroups = ["note", "kin", "mrn"]
    classes = { low = ["G8", "G9"], high = ["G10"] }
    splits = { scheme = "kfold", folds = 2, group_by = "family" }"""
    toml = experiment("exp", 'target = "grade"\n', named, model="mean_pool", training="")
    study = make_outcome_study(tmp_path / "study", toml, patients=60)
    for row in study.rows:
        number = int(row["case_id"][1:])
        row |= {
            "case_id": f"ZqPatient{number}",
            "family": f"ZqName{number // 6}",
            "note": "see Mrs ZqNameC" if number < 2 else ("routine", "urgent")[number % 2],
            "kin": "kin of ZQPATIENT7" if number < 9 else "nobody",
            "mrn": 7700001 + 37 * number,
            "grade": "ask ZqDoctor" if number == 59 else row["grade"],
        }
    write_rows(study / "labels.csv", study.rows)
    study("run")
    study("export", "--paper", tmp_path / "paper", "--experiment", "exp")

    numbers = re.compile("|".join(str(row["mrn"]) for row in study.rows).encode())
    for path in tmp_path.glob("paper/**/*.*"):
        assert not PLANTED.findall(path.read_bytes()), path
        assert path.suffix in {".pdf", ".svg"} or not numbers.findall(path.read_bytes()), path
    notes = [row["value"] for row in read(tmp_path / "paper/tables/patients.csv") if row["characteristic"] == "note"]
    assert notes == ["routine", "urgent", "other values"]
    groups = {row["group"] for row in read(tmp_path / "paper/tables/subgroups.csv")}
    assert {"routine", "nobody", "up to 7700000"} <= groups
    assert {row["term"] for row in read(tmp_path / "paper/tables/coefficients.csv") if "note" in row["term"]} == {
        "note = urgent"
    }
    assert "ZqNameC" in next(study.folder.glob("reports/pages/experiment-exp-*")).read_text()


@pytest.mark.quick
@pytest.mark.parametrize(
    ("condition", "columns"),
    [
        ("sex = 'f' AND age >= 45", None),
        ("age BETWEEN 41 AND 47.5 OR born < DATE '1931-07-01'", None),
        ("born < DATE '1931-07-12'", "born"),
        ("mrn BETWEEN 7700037 AND 8000000", "mrn"),
        ("mrn < 8000000", None),
        ("kin = 'of zqpatienta'", "kin"),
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
    def more(number):
        return {"mrn": str(7700000 + 37 * number), "kin": "of zqpatienta"}

    rows = [
        SheetRow(one["slide_id"], one["case_id"], one | {"age": str(40 + number)} | more(number))
        for number, one in enumerate(PATIENTS)
    ]
    assert condition_in_words(condition, rows) == (
        f"a condition on {columns}" if columns else f"the condition {condition}"
    )
