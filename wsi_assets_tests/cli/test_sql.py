import csv
import io

import pytest


def test_the_leaderboard_and_the_unusable_slides(finished_slide_study):
    (best,) = csv.DictReader(io.StringIO(finished_slide_study("sql", "leaderboard", "--csv").out))
    assert (best["experiment"], best["folds"], best["excluded"]) == ("exp", "2", "4")
    assert "no_resolution" in finished_slide_study("sql", "unusable_slides").out


def test_ids_stay_text(finished_slide_study):
    assert finished_slide_study("sql", "SELECT min(slide_id) AS id FROM predictions", "--csv").out == "id\n000\n"
    small = finished_slide_study("sql", "SELECT 0e0 AS a, 5e-1 AS b, 1.4e-11 AS p").out
    assert small.split()[-3:] == ["0.0000", "0.5000", "1.4e-11"]


@pytest.mark.parametrize(
    ("query", "message"),
    [("leaderbord", "Did you mean 'leaderboard'"), ("FROM slide", "slides"), ("DELETE FROM slides", "read-only")],
)
def test_a_wrong_query_exits_2(finished_slide_study, query, message):
    assert message in finished_slide_study("sql", query, code=2).err
