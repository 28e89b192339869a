import csv
import io

import numpy as np
import pytest
import torch
from scipy import stats

from wsi_assets.engine.queries import ready_queries
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.study.sweeps import expand
from wsi_assets_tests.support.studies import draw_bag, make_bag_study
from wsi_assets_tests.support.viewer import reviewing

SWEEP = """
[cohorts.main]
labels = "labels.csv"
features = "bags"

[experiments.s]
cohort = "main"
model = ["clam_sb", "nagcn"]
label_fraction = [0.5, 1.0]
clam = { clustering = [true, false] }
nagcn = { batch_slides = 8 }
splits = { scheme = "kfold", folds = 3, val = 0.2 }
training = { max_epochs = 2, learning_rate = 1e-4, hidden_width = 32 }
knn = true

[cohorts.lost]
labels = "lost.csv"
features = "bags"

[inboxes.incoming]
folder = "inbox"
experiment = "s__nagcn__f100"
settle_seconds = 0
"""


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    study = make_bag_study(tmp_path_factory.mktemp("sweep"))
    (study / "study.toml").write_text(SWEEP)
    (study / "lost.csv").write_text("case_id,slide_id\np,s0\nq,lost\n")
    (study / "inbox").mkdir()
    torch.save(draw_bag(0, 103) + 8, study / "inbox/odd.pt")
    torch.save(draw_bag(1, 104), study / "inbox/plain.pt")
    study("run", "s", "lost", "incoming")
    with reviewing(study) as viewer:
        viewer.review("inbox:incoming/plain", "correct", {"label": "B"})
    return study


def test_each_listed_value_names_its_experiment():
    names = expand("n", {"model": ["clam_mb", "mil"], "label_fraction": [0.25], "clam": {"clustering": [True, False]}})
    assert list(dict(names)) == ["n__clam_mb__f25__clustering_on", "n__clam_mb__f25__clustering_off", "n__mil__f25"]


def test_a_sweep_shares_its_held_out_patients_and_nests_its_training_ones(sweep):
    assert sweep.value("SELECT count(*) FROM experiment_metrics WHERE sweep = 's' AND part = 'test'") == 6
    assert sweep.sql("SELECT fold, slide_id FROM splits GROUP BY ALL HAVING count(DISTINCT part) > 1") == []
    counts = (
        "SELECT DISTINCT part = 'train', n FROM (SELECT part, count(*) AS n FROM splits GROUP BY fold, slide_id, part)"
    )
    assert sorted(sweep.sql(counts)) == [(False, 6), (True, 3), (True, 6)]


def test_word_counts_add_up_to_each_bag_and_examples_come_from_training(sweep):
    totals = "SELECT sum(patches) AS patches, slide_id FROM word_counts GROUP BY experiment, fold, slide_id"
    assert sweep.sql(f"SELECT DISTINCT a.patches = b.patches FROM ({totals}) a JOIN slides b USING (slide_id)") == [
        (True,)
    ]
    assert sweep.sql("SELECT DISTINCT part FROM word_examples JOIN splits USING (experiment, fold, slide_id)") == [
        ("train",)
    ]


def test_the_paired_interval_has_nadeau_and_bengios_correction(sweep):
    names = ("s__nagcn__f100", "s__clam_sb__f50__clustering_off")
    query = "SELECT auc FROM fold_metrics WHERE part = 'test' AND experiment = ? ORDER BY fold"
    differences = np.subtract(*(np.ravel(sweep.sql(query, name)) for name in names))
    reach = stats.t.ppf(0.975, 2) * differences.std(ddof=1) * np.sqrt(1 / 3 + 16 / 22)  # 16 test, 22 train slides.
    ((low, high),) = sweep.sql(
        "SELECT difference_low, difference_high FROM paired_comparisons WHERE (experiment, baseline) = (?, ?)", *names
    )
    assert reach > 0
    assert (low, high) == pytest.approx((differences.mean() - reach, differences.mean() + reach), abs=1e-4)
    for freedom in (1, 4, 5, 9, 99):
        assert sweep.value("SELECT t_975(?::BIGINT)", freedom) == pytest.approx(stats.t.ppf(0.975, freedom), abs=1e-3)


@pytest.mark.parametrize("query", ready_queries())
def test_every_ready_query_gives_the_rows_that_it_should(sweep, query):
    members = ["s__nagcn__f50", "s__nagcn__f100"]
    members += [f"s__clam_sb__{share}__clustering_{state}" for share in ("f50", "f100") for state in ("on", "off")]
    wrong = [
        slide for (slide,) in sweep.sql("SELECT slide_id FROM predictions WHERE part = 'test' AND predicted <> label")
    ]
    column, expected = {
        "leaderboard": ("experiment", members),
        "knn_by_encoder": ("experiment", members * 3),  # By patch, slide and patient.
        "data_efficiency": ("label_fraction", ["0.5", "1.0"] * 3),
        "confidence_by_label_fraction": ("label_fraction", ["0.5", "1.0"] * 3),
        "clustering_ablation": ("label_fraction", ["0.5", "1.0"]),
        "paired_comparison": ("folds", ["3"] * 15),
        "most_often_wrong": ("slide_id", set(wrong)),
        "unusable_slides": ("slide_id", ["lost"]),
        "latest_scores": ("scan_id", ["odd", "plain"]),
        "reviewed_scans": ("slide_id", ["plain"]),
        "review_queue": ("reason", None),
        "where_the_time_went": ("asset", {path.parts[0] for path in sweep.stored()} - {"scan_score"}),
    }[query]
    found = [row[column] for row in csv.DictReader(io.StringIO(sweep("sql", query, "--csv").out))]
    if expected is None:
        assert {"doubtful", "error"} <= set(found)
    else:
        assert sorted(found) == sorted(expected) != []


def test_a_deployed_nagcn_scores_as_it_was_tested(sweep):
    out = sweep("score", sweep / "bags/s7.pt", "--experiment", "s__nagcn__f100", "--csv").out
    tested = "SELECT stddev_pop(probability) FROM probabilities WHERE (experiment, slide_id, class) = (?, 's7', 'A')"
    assert float(next(csv.DictReader(io.StringIO(out)))["disagreement"]) == pytest.approx(
        sweep.value(tested, "s__nagcn__f100"), abs=1e-5
    )
    assert "is a sweep" in sweep("deploy", "s", code=2).err


def test_nagcn_averages_in_small_bags_and_its_methods_say_so(sweep):
    assert "and averaged over them" in sweep.value("SELECT text FROM methods WHERE experiment = 's__nagcn__f100'")


def test_a_sweep_over_targets_keeps_each_patient_in_one_part(tmp_path):
    study = make_bag_study(tmp_path)
    study.replace('cohort = "main"', 'cohort = "main"\ntarget = ["label", "site"]')
    study.replace("s0,A,", "s0,,", "labels.csv")
    by_label, by_site = (Plan.of(tmp_path).design(f"exp__{target}").parts[0] for target in ("label", "site"))
    assert by_site.keys() - by_label.keys() == {"s0"}
    assert by_label.items() <= by_site.items()


def test_a_site_that_predicts_the_label_is_a_warning_until_the_splits_group_by_it(tmp_path):
    study = make_bag_study(tmp_path)
    study.replace("A,site", "A,other", "labels.csv")
    assert 'group_by = "site"' in study("run").err
    assert study.sql('SELECT "column", balanced_accuracy FROM shortcuts') == [("site", 1.0)]
    study.replace("val = 0.2", 'val = 0.2, group_by = "site"')
    assert "Warning" not in study("run", "--dry-run").err
