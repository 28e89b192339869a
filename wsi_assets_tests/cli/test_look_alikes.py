import csv
import io
import shutil

import pytest
import torch

from wsi_assets_tests.support.studies import draw_bag, make_bag_study, write_bag_cohort

PARTS = "SELECT count(DISTINCT part) FROM splits WHERE slide_id IN (?, ?) GROUP BY fold"


def rescan_of(number):
    bag = draw_bag(number % 2, number).flip(0)
    return bag + 0.1 * torch.randn(bag.shape, generator=torch.Generator().manual_seed(0)) + 0.2


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """s18 is of site3, and s8 of site4. Only the first run's features can tell that they are one slide."""
    study = make_bag_study(tmp_path_factory.mktemp("alike"))
    torch.save(rescan_of(18), study / "bags/s8.pt")
    study.replace('splits = { scheme = "kfold", folds = 2, val = 0.2 }', 'model = "mean_pool"')
    study.first_run = study("run")
    return study


def test_a_rescan_under_another_patient_stays_on_one_side_with_both_sites(study):
    assert study.sql("SELECT slide_id, other_slide_id FROM look_alikes") == [("s18", "s8")]
    assert study.sql(PARTS, "s18", "s8") == study.sql(PARTS, "s6", "s9") == [(1,)] * 5
    assert study.sql("SELECT held_out, marks FROM headline_metrics WHERE part = 'test'") == [("site", None)]
    assert "s18 and s8" in study.value("SELECT message FROM warnings WHERE kind = 'look_alikes'")
    assert len(study.stored("fold_checkpoint")) == 5
    assert "up to date" in study("run").err


def test_similar_names_the_rescan_first(study):
    rows = list(csv.DictReader(io.StringIO(study("similar", "main/s8", "--top", 3, "--csv").out)))
    assert (len(rows), rows[0]["slide_id"], rows[0]["case_id"]) == (3, "s18", "p18")
    assert float(rows[0]["similarity"]) == pytest.approx(study.value("SELECT similarity FROM look_alikes"), abs=1e-4)
    assert "Did you mean 's18'" in study("similar", "s18x", code=2).err


def test_the_cohorts_map_takes_the_colours_of_any_column(study, page):
    page.goto(next(study.folder.glob("reports/pages/cohort-*")).as_uri())
    assert page.locator(".map .scatterlayer .point").count() == 48 + 2 + study.value(
        "SELECT sum(outlier) FROM slide_map"
    )
    assert page.locator(".map .legendtext").all_text_contents()[:2] == ["A", "B"]
    page.select_option(".map select", "site")
    assert page.locator(".map .legendtext").all_text_contents()[:6] == [f"site{at}" for at in range(6)]
    assert "s18" in page.locator("table", has_text="similarity").inner_text()


def test_sides_that_the_user_chose_are_refused_until_they_are_allowed(study, tmp_path):
    study = study.copy_to(tmp_path / "study")
    study.append("splits = { folds = 1, test_where = \"site = 'site4'\" }\n")
    assert "s18 and s8" in study("run", code=2).err
    study.replace("site4", "site0")
    write_bag_cohort(study, sheet="far.csv", bags="far", first=100, patients=4)
    torch.save(rescan_of(17), study / "far/s101.pt")
    study.append('external = ["far"]\n')
    study.replace("[experiments", '[cohorts.far]\nlabels = "far.csv"\nfeatures = "far"\n[experiments')
    assert "s101 and s17" in study("run", code=2).err
    assert study.value("SELECT count(*) FROM look_alikes WHERE cohort <> other_cohort") == 1
    study.append("allow_seen_patients = true\n")
    study("run")
    assert "divided_look_alikes" in study.value("SELECT marks FROM headline_metrics WHERE part = 'external'")


@pytest.mark.parametrize(
    "teaching",
    ['site_reference = ["far"]\n', 'init_from = "start"\n[experiments.start]\ncohort = "far"\nmodel = "abmil"\n'],
)
def test_a_held_out_slide_may_not_teach_under_another_name(study, tmp_path, teaching):
    study = study.copy_to(tmp_path / "study")
    write_bag_cohort(study, sheet="far.csv", bags="far", first=100, patients=24)
    study.replace("site", "hospital", "far.csv")
    torch.save(rescan_of(17), study / "far/s101.pt")
    study.replace("[experiments", '[cohorts.far]\nlabels = "far.csv"\nfeatures = "far"\n[experiments')
    study.replace("mean_pool", "abmil")
    study.append(teaching + "splits = { folds = 1 }\n" * ("start" in teaching))
    assert "s101 and s17" in study("run", code=2).err


def test_a_replaced_slide_is_cleared_although_another_cohort_is_not_searched_yet(study, tmp_path):
    study = study.copy_to(tmp_path / "study")
    write_bag_cohort(study, sheet="far.csv", bags="far", first=100, patients=4)
    study.append("splits = { folds = 1, test_where = \"site = 'site4'\" }\n")
    study.append('[cohorts.far]\nlabels = "far.csv"\nfeatures = "far"\n')
    torch.save(draw_bag(0, 8), study / "bags/s8.pt")
    study("run", "exp")
    assert study.value("SELECT count(*) FROM warnings WHERE kind LIKE '%look_alikes'") == 0


def test_declared_rescans_are_no_look_alikes_whatever_their_prefixes(tmp_path):
    study = make_bag_study(tmp_path, patients=12)
    study.replace('splits = { scheme = "kfold", folds = 2, val = 0.2 }', 'model = "mean_pool"\nsplits = { folds = 1 }')
    write_bag_cohort(study, sheet="far.csv", bags="far", first=100, patients=4)
    shutil.copytree(study / "far", study / "again")
    for number, shown in ((100, 100), (101, 101), (102, 101)):
        torch.save(rescan_of(shown), study / f"again/s{number}.pt")
    study.append(
        'external = ["far", "b", "c"]\n[cohorts.far]\nlabels = "far.csv"\nfeatures = "far"\nid_prefix = "a-"\n'
    )
    for name in "bc":
        study.append(
            f'[cohorts.{name}]\nlabels = "far.csv"\nfeatures = "again"\nid_prefix = "{name}-"\nrescan_of = "far"\n'
        )
    study("run")
    across = "SELECT DISTINCT list_sort([slide_id[3:], other_slide_id[3:]]) FROM look_alikes WHERE cohort <> 'main'"
    assert study.sql(across) == [(["s101", "s102"],)]
    assert study.value("SELECT count(*) FROM rescan_agreement") == 8


def test_a_scan_is_most_like_the_slide_that_it_copies(slide_study):
    shutil.copy(slide_study / "slides/003.tiff", slide_study.add_inbox() / "again.tiff")
    slide_study("run")
    assert slide_study("similar", "again", "--csv").out.splitlines()[1].startswith("003,")
    assert ",incoming," in slide_study("similar", "003", "--csv").out.splitlines()[1]
    assert slide_study.value("SELECT count(*) FROM look_alikes") == 0
