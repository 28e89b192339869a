import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from wsi_assets.cohorts.conditions import as_table, slides_or_fault, slides_where
from wsi_assets.cohorts.sheet import read_sheet
from wsi_assets.errors import StudyError

SHEET = """case_id,slide_id,label,age,random,localtime,seen
1,a,random(),9,1,am,2020-03-01
2,b,now,70,2,pm,2023-05-01
"""


@pytest.fixture
def sheet(tmp_path):
    (tmp_path / "labels.csv").write_text(SHEET)
    return read_sheet(tmp_path / "labels.csv")


@pytest.fixture(scope="module")
def answer():
    """What the process of its own would say of a condition."""
    header, *rows = (line.split(",") for line in SHEET.splitlines())
    with as_table(dict(zip(header, zip(*rows, strict=True), strict=True))) as table:
        yield partial(slides_or_fault, table)


@pytest.mark.parametrize(
    "condition",
    [
        "age IN (WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n)",
        "age < (SELECT sum(range) FROM range(1000000000000000))",
        "age IN (SELECT md5(range::VARCHAR).len() FROM range(100000000000) ORDER BY md5(range::VARCHAR) OFFSET 9)",
        "len(range(2000000000)) > 0",
        "len(lpad(label, 2000000000, 'x')) > 0",
        "age IN (FROM range(len(repeat('x', 4000000000))))",  # Folded while binding.
    ],
)
@pytest.mark.slow
def test_an_endless_or_huge_condition_is_refused(sheet, condition, monkeypatch):
    monkeypatch.setattr("wsi_assets.cohorts.conditions._MOST_SECONDS", 0.2)
    with pytest.raises(StudyError, match=r"needs more than 0\.2 s or 1 GB"):
        slides_where(sheet, condition)


@pytest.mark.slow
def test_after_a_refusal_the_next_condition_is_answered(sheet):
    with pytest.raises(StudyError, match="needs more than 2 s or 1 GB"):
        slides_where(sheet, "len(repeat('x', 4000000000)) > 0")
    with pytest.raises(StudyError, match=r"uses random.*other slides each time"):
        slides_where(sheet, "random() < 0.5")
    assert slides_where(sheet, "age > 10") == {"b"}


@pytest.mark.parametrize(
    ("condition", "part"),
    [
        ("random() < 0.5", "random"),
        ('main."RaNdOm"() < 0.5', "random"),
        ("uuid()::VARCHAR < '8'", "uuid"),
        ("seen::DATE < NOW()", "now"),
        ("seen::DATE < today()", "today"),
        ("seen::DATE < Current_Date", "current_date"),
        ("seen::DATE < current_timestamp", "current_timestamp"),
        ("seen::DATE < localtimestamp", "localtimestamp"),
        ("seen::DATE < ago(INTERVAL 1 YEAR)", "ago"),
        ("age(seen::TIMESTAMP) > INTERVAL 1 YEAR", "age"),
        ("(seen::TIMESTAMP).age() > INTERVAL 1 YEAR", "age"),
        ("nextval('s') > 1", "nextval"),
        ("sleep_ms(100000) IS NULL", "sleep_ms"),
        ("pg_sleep(100) IS NULL", "pg_sleep"),
        ("age IN (SELECT (SELECT random()))", "random"),
        ("age IN (WITH t AS (SELECT 1 ORDER BY random()) FROM t)", "random"),
        ("list_transform([1], lambda x: x * random())[1] < 0.5", "random"),
        ("[x * random() FOR x IN [1]][1] < 0.5", "random"),
        ("age IN (FROM range(100) USING SAMPLE 3)", "a sample"),
        ("age IN (FROM range(100) tablesample 10%)", "a sample"),
        ("age IN (FROM query('SELECT random()'))", "query"),
        ("age < (SELECT count(*) FROM pg_settings)", "pg_settings"),
    ],
)
def test_an_unrepeatable_condition_is_refused_by_name(answer, condition, part):
    assert re.match(f"uses {part}.*other slides each time", answer(condition))


@pytest.mark.parametrize(
    "condition",
    [
        "random = 1",
        "label = 'random()'",
        "label <> 'now' -- and not random()",
        "localtime = 'am'",
        "age + 1 - 2 < 10",
        "year(seen::DATE) = 2020",
        "hour(timezone('Asia/Tokyo', seen::TIMESTAMPTZ)) = 9 AND age = 9",
        "age(DATE '2024-01-01', seen::DATE) > INTERVAL 2 YEAR",
        "nullif(split_part(seen, '-', 2), '05') IS NOT NULL",
        "list_sum([age, 1]) = 10",
        "age IN (FROM range(10))",
        "age IN (WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 9) FROM n)",
        f"slide_id IN ('a', {', '.join(repr(f'é{number}') for number in range(2000))})",
    ],
    ids=lambda condition: condition[:40],
)
def test_a_condition_that_only_looks_doubtful_works(answer, condition):
    assert answer(condition) == ["a"]


@pytest.mark.parametrize("condition", ["age >", "true; DROP TABLE sheet", "seen::DATE < 'today'::DATE", "age = ?", " "])
def test_a_broken_condition_is_explained(answer, condition):
    assert re.match("fails: .* the columns are", answer(condition))


@pytest.mark.parametrize("table", ["'{}'", "read_csv('{}')"])
def test_a_condition_reads_no_file(answer, tmp_path, table):
    (tmp_path / "labels.csv").write_text(SHEET)
    assert re.search(
        "disabled|uses read_csv", answer(f"age IN (SELECT age FROM {table.format(tmp_path / 'labels.csv')})")
    )


def test_a_condition_may_look_at_other_rows(answer):
    assert answer("age = (SELECT max(age) FROM sheet)") == ["b"]


def test_the_same_condition_follows_an_edit_of_the_sheet(sheet, tmp_path):
    assert slides_where(sheet, "age > 10") == {"b"}
    (tmp_path / "labels.csv").write_text(SHEET.replace(",9,", ",19,"))
    assert slides_where(read_sheet(tmp_path / "labels.csv"), "age > 10") == {"a", "b"}


def test_threads_get_their_own_answers(sheet):
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda age: slides_where(sheet, f"age = {age}"), [9, 70] * 10))
    assert answers == [{"a"}, {"b"}] * 10
