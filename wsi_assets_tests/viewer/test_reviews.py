"""What a review does to the study, and what it leaves alone."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from sklearn.metrics import roc_auc_score

from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.reports.pages import page_of
from wsi_assets_tests.support.studies import draw_bag, write_bag_cohort
from wsi_assets_tests.support.viewer import reviewing

SECOND = """
[experiments.site]
cohort = "main"
target = "site"
model = "mean_pool"
splits = { folds = 1 }
training = { max_epochs = 1 }
"""
IN_TRAINING = "SELECT count(*) FROM splits WHERE part = 'train' AND slide_id IN (?, 's1')"
INBOX = '\n[inboxes.incoming]\nfolder = "inbox"\nexperiment = "exp"\nsettle_seconds = 0\n'


@pytest.fixture
def viewer(bag_study):
    with reviewing(bag_study, publishes=False) as viewer:
        yield viewer


def label_of(study, slide_id, cohort="main"):
    return Plan.of(study.folder).cohort(cohort).reviewed_sheet.by_slide[slide_id].get("label")


def is_up_to_date(study):
    return "fold_checkpoint" not in study("run", "--dry-run").out


def warned(study, kind):
    return study.sql("SELECT subject, message FROM warnings WHERE kind = ?", kind)


def folds_of(study):
    """Each fold's part and label for each slide, as planned."""
    folds = Plan.of(study.folder).experiment("exp").folds
    return [{one.slide_id: (one.part, one.label) for one in fold} for fold in folds]


def test_a_correction_trains_again_is_judged_by_the_sheet_and_can_be_undone(bag_study, viewer):
    sheet, before = (bag_study / "labels.csv").read_bytes(), bag_study.sql("FROM pooled_metrics ORDER BY ALL")
    viewer.review("main/s2", "agree", {"label": "A"})
    assert is_up_to_date(bag_study)
    reviews = [viewer.review("main/s0", "correct", {"label": "B"}, who="Zoë", comment="=1+1")]
    viewer.publishes = True
    reviews += [viewer.review("main/s4", "correct", {"label": "B"}, who="Zoë", comment="=1+1")]
    rows = bag_study.sql("SELECT who, cohort, inbox, slide_id, verdict, label, comment, sheet_label FROM reviews")
    assert rows[1] == ("Zoë", "main", None, "s0", "correct", "B", "=1+1", "A")
    assert not is_up_to_date(bag_study)

    splits, ran = bag_study.sql("FROM splits ORDER BY ALL"), bag_study("run")
    assert "flatters the model" in ran.err
    assert bag_study.sql("FROM splits ORDER BY ALL") == splits
    labels = "SELECT DISTINCT part = 'train', label FROM predictions WHERE slide_id IN ('s0', 's4')"
    assert sorted(bag_study.sql(labels)) == [(False, "A"), (True, "B")]
    assert "reviewed_labels" in viewer.slide("main/s2")["marks"]
    assert (bag_study / "labels.csv").read_bytes() == sheet
    tested = bag_study.sql("SELECT slide_id, probability FROM probabilities WHERE part = 'test' AND class = 'B'")
    own = [int(slide_id[1:]) % 2 for slide_id, _ in tested]
    reviewed = [int(slide_id[1:]) % 2 or slide_id in {"s0", "s4"} for slide_id, _ in tested]
    for table, truth in (("pooled_metrics", own), ("sheet_label_metrics", own), ("reviewed_metrics", reviewed)):
        found = bag_study.sql(f"SELECT DISTINCT level, value FROM {table} WHERE part = 'test' AND metric = 'auc'")
        assert dict(found) == pytest.approx(
            dict.fromkeys(["slide", "patient"], roc_auc_score(truth, [p for _, p in tested]))
        )
    assert bag_study.sql("SELECT DISTINCT corrected, patients FROM sheet_label_metrics") == [(2, 48)]
    page = (bag_study / "reports" / page_of("experiment", "exp")).read_text()
    assert "Performance as reviewed" in page
    assert "That is by the sheet. With 2 labels corrected" in page

    viewer.publishes = False
    for review in (*reviews, reviews[0]):
        viewer.undo(review, who="Yan")
    assert is_up_to_date(bag_study)
    bag_study("run")
    assert bag_study.sql("FROM pooled_metrics ORDER BY ALL") == before
    assert bag_study.sql("FROM sheet_label_metrics") == bag_study.sql("FROM reviewed_metrics") == []
    assert "reviewed_labels" not in viewer.slide("main/s2")["marks"]
    assert bag_study.sql(
        "SELECT who, action, subject, reason FROM audit_log WHERE who IN ('Zoë', 'Yan') ORDER BY \"at\""
    ) == [
        *(("Zoë", "review", f"main/s{number}", "=1+1") for number in (0, 4)),
        *(("Yan", "undo_review", f"main/s{number}", None) for number in (0, 4)),
    ]
    assert bag_study.sql("SELECT slides, agreed, corrected, unfit FROM review_counts") == [(1, 1, 0, 0)]


def test_an_unfit_slide_is_tested_but_does_not_train_until_its_file_is_replaced(bag_study, viewer):
    splits = bag_study.sql("FROM splits ORDER BY ALL")
    trains = bag_study.value("SELECT min(slide_id) FROM splits WHERE part = 'train' AND slide_id <> 's1'")
    viewer.review(f"main/{trains}", "unfit")
    viewer.review("main/s1", "unfit", who="Zoë", comment="Folded.")
    bag_study("run")
    assert bag_study.sql("SELECT status, reason FROM slides WHERE slide_id = 's1'") == [
        ("unfit", "Zoë marked it unfit: Folded.")
    ]
    assert bag_study.sql("SELECT part FROM predictions WHERE slide_id = ?", trains) == [("test",)]
    excluded = dict(bag_study.sql("SELECT part, sum(excluded) FROM fold_metrics GROUP BY part"))
    assert excluded == {"train": bag_study.value(IN_TRAINING, trains), "val": 0, "test": 0}
    assert bag_study.sql("SELECT DISTINCT patients, corrected, unfit FROM reviewed_metrics") == [(46, 0, 2)]
    assert bag_study.sql("FROM splits ORDER BY ALL") == splits
    assert "s1" in warned(bag_study, "reviewed_unfit")[0][1]
    assert viewer.slide("main/s1")["reviews"][0]["verdict"] == "unfit"
    torch.save(draw_bag(1, 999), bag_study / "bags/s1.pt")
    assert "s1" in Plan.of(bag_study.folder).cohort("main").located


def test_agreeing_with_the_model_on_an_external_cohort_changes_no_figure_but_the_reviewed_one(bag_study, viewer):
    write_bag_cohort(bag_study, sheet="other.csv", bags="other", first=100, patients=12)
    for number in (100, 102):
        bag_study.replace(f"s{number},A", f"s{number},B", "other.csv")
    bag_study.append('external = ["other"]\n[cohorts.other]\nlabels = "other.csv"\nfeatures = "other"\n')
    bag_study("run")
    figures = ("FROM headline_metrics ORDER BY ALL", "FROM pooled_metrics ORDER BY ALL", "FROM trust_metrics")
    before, stored = list(map(bag_study.sql, figures)), bag_study.stored()
    viewer.review("other/s100", "correct", {"label": "A"})
    viewer.review("other/s102", "unfit")
    said = str(bag_study("run"))
    assert list(map(bag_study.sql, figures)) == before
    assert set(bag_study.stages_made_since(stored)) <= {"report"}
    assert len(warned(bag_study, "reviewed_held_out")) == 1

    rows = "SELECT slide_id, avg(probability) FROM probabilities WHERE cohort = 'other' AND class = 'B' GROUP BY ALL"
    kept = {int(slide_id[1:]): probability for slide_id, probability in bag_study.sql(rows) if slide_id != "s102"}
    auc = roc_auc_score([number % 2 for number in kept], list(kept.values()))
    found = "SELECT value, patients, corrected, unfit FROM reviewed_metrics WHERE cohort = 'other' AND metric = 'auc'"
    assert bag_study.sql(found) == [(pytest.approx(auc), 11, 1, 1)] * 2
    assert f"{auc:.3f}" in next(line for line in said.splitlines() if "As reviewed" in line)


def test_reviews_of_validation_slides_choose_the_epoch_but_no_figure_or_threshold(bag_study, viewer):
    before = folds_of(bag_study)
    corrected, unfit, *_ = (name for name, own in before[0].items() if own == ("val", "A"))
    viewer.review(f"main/{corrected}", "correct", {"label": "B"})
    viewer.review(f"main/{unfit}", "unfit")
    assert folds_of(bag_study)[0] == before[0]
    bags = Plan.of(bag_study.folder).experiment("exp").fold_scopes[0].bags("val")
    assert {one.slide_id: one.label for one in bags if one.slide_id in {corrected, unfit}} == {corrected: "B"}


def test_a_slide_that_only_a_review_labels_is_never_tested_and_trains_apart_from_its_site(bag_study, viewer):
    bag_study.replace("p0,s0,A", "p0,s0,", "labels.csv")
    bag_study.replace("val = 0.2", 'val = 0.2, group_by = "site"')
    before = folds_of(bag_study)
    viewer.review("main/s0", "correct", {"label": "B"})
    after, site_is_tested = folds_of(bag_study), [fold["s1"][0] == "test" for fold in before]
    assert sorted(site_is_tested) == [False, True]
    assert [fold.pop("s0", None) for fold in after] == [None if own else ("train", "B") for own in site_is_tested]
    assert after == before


def test_a_correction_follows_its_row_and_yields_to_the_owners_later_edit(bag_study, viewer):
    viewer.review("main/s0", "correct", {"label": "B"})
    study = (bag_study / "study.toml").read_text()
    bag_study.replace("main", "renamed")
    bag_study.replace('features = "bags"', 'features = "bags"\nid_prefix = "x-"')
    bag_study.append('[cohorts.sites]\nlabels = "labels.csv"\nfeatures = "bags"\ncolumns = { label = "site" }\n')
    assert (label_of(bag_study, "x-s0", "renamed"), label_of(bag_study, "s0", "sites")) == ("B", "site0")

    (bag_study / "study.toml").write_text(study.replace("labels.csv", "moved.csv"))
    shutil.move(bag_study / "labels.csv", bag_study / "moved.csv")
    assert label_of(bag_study, "s0") == "B"
    bag_study.replace("p0,s0,A", "p0,s0,B", "moved.csv")
    assert "has been edited since" not in str(bag_study("status"))
    bag_study.replace("p0,s0,B", "p0,s0,", "moved.csv")
    assert label_of(bag_study, "s0") is None
    assert "has been edited since" in str(bag_study("status"))
    assert "no longer counts" in viewer.slide("main/s0")["reviews"][0]["said"]


def test_two_reviewers_at_once_lose_nothing_and_their_disagreement_is_queued(bag_study, viewer):
    def work(who, reviewer, label):
        return [reviewer.review(f"main/s{number}", "correct", {"label": label}, who=who) for number in range(4)]

    with reviewing(bag_study) as other, ThreadPoolExecutor() as pool:
        first, second = pool.map(work, ["Zoë", "Yan"], [viewer, other], "AB")
    assert {review for (review,) in bag_study.sql("SELECT review_id FROM reviews")} == {*first, *second}
    assert label_of(bag_study, "s0") == bag_study.value(
        "SELECT arg_max(label, \"at\") FROM reviews WHERE slide_id = 's0'"
    )
    viewer.undo(first[0])
    assert sorted(item["ref"]["slide"] for item in viewer.queue()["disputed"]) == ["s1", "s2", "s3"]
    assert "Its reviewers disagree" in str(bag_study("status"))


def test_a_review_that_is_sent_again_is_recorded_once(viewer):
    ids = [viewer.review("main/s0", "unfit", id="0" * 32) for _ in range(2)]
    assert ids == [review["id"] for review in viewer.standing()] * 2


def test_a_cohort_of_rescans_with_its_own_sheet_disputes_only_labels_with_its_first_scans(bag_study, viewer):
    (bag_study / "again").mkdir()
    for number in range(2):
        torch.save(draw_bag(number, 500), bag_study / f"again/s{number}.pt")
    (bag_study / "again.csv").write_text("case_id,slide_id,type\np0,s0,A\np1,s1,B\n")
    bag_study.append('[cohorts.again]\nlabels = "again.csv"\nfeatures = "again"\nrescan_of = "main"\n')
    bag_study.append('columns = { label = "type" }\n')
    for slide, label in (("s0", "A"), ("s1", "B")):
        viewer.review(f"main/{slide}", "agree", {"label": label}, who="Zoë")
    viewer.review("again/s0", "correct", {"label": "B"}, who="Yan")
    viewer.review("again/s1", "unfit", who="Yan")
    assert [item["ref"] for item in viewer.queue()["disputed"]] == [
        {"cohort": cohort, "slide": "s0"} for cohort in ("main", "again")
    ]
    assert "Its reviewers disagree" in str(bag_study("status"))


def test_reviews_of_scans_are_counted_apart_and_make_a_sheet(bag_study, viewer):
    bag_study.append(SECOND + INBOX + 'then = { B = "site" }\n' + "rescan_of = \"main\"\ncase_pattern = '^(case\\d)'\n")
    (bag_study / "inbox").mkdir()
    bags = {
        "s0": draw_bag(0, 100),
        "case1_a": draw_bag(0, 101),
        "case1_b": draw_bag(1, 102),
        "odd": draw_bag(0, 103) + 8,
    }
    for name, bag in bags.items():
        torch.save(bag, bag_study / f"inbox/{name}.pt")
    shutil.copy(bag_study / "bags/s3.pt", bag_study / "inbox/copy.pt")
    bag_study("run")
    queue = {reason: {item["ref"]["slide"] for item in items} for reason, items in viewer.queue().items()}
    assert "odd" in queue["doubtful"]
    assert queue["discordant"] == {"case1_a", "case1_b"}
    chained = viewer.slide("inbox:incoming/case1_b", experiment="site")
    assert (chained["experiments"], chained["label"]["fields"][0]["column"]) == (["exp", "site"], "site")
    assert chained["prediction"]["predicted"] == bag_study.value(
        "SELECT predicted FROM chained_scores WHERE scan_id = 'case1_b'"
    )
    metrics = bag_study.sql("FROM inbox_metrics")
    assert metrics

    viewer.review("inbox:incoming/case1_a", "agree", viewer.slide("inbox:incoming/case1_a")["label"]["agreed"])
    viewer.review("inbox:incoming/case1_b", "correct", {"label": "A"})
    viewer.publishes = True
    viewer.review("inbox:incoming/odd", "unfit")
    assert "marked it unfit" in bag_study.value("SELECT warning FROM scores WHERE scan_id = 'odd' AND doubtful")
    assert is_up_to_date(bag_study)
    viewer.review("inbox:incoming/s0", "correct", {"label": "B"})
    viewer.review("inbox:incoming/copy", "correct", {"label": "A"})
    assert (label_of(bag_study, "s0"), label_of(bag_study, "s3")) == ("B", "A")
    assert bag_study.sql("FROM inbox_metrics") == metrics
    assert bag_study.sql("SELECT inbox, model_version, agreed, corrected, unfit FROM review_counts") == [
        ("incoming", 1, 1, 3, 1)
    ]
    assert [subject for subject, _ in warned(bag_study, "scan_unfit")] == ["odd"]
    rows = [line.split(",")[1:3] for line in bag_study("sql", "reviewed_scans", "--csv").out.split()[1:]]
    assert dict(rows) == {"case1_a": "A", "case1_b": "A", "copy": "A", "s0": "B"}


def test_a_damaged_record_of_reviews_is_never_read_as_none(bag_study, viewer):
    viewer.review("main/s0", "correct", {"label": "B"})
    for copy in (bag_study / "store/records").rglob("reviews.jsonl"):
        copy.unlink()
    assert "reviews.jsonl" in bag_study("run", code=1).err
    assert "reviews.jsonl" in viewer.get("/api/queue", status=409).text


def test_a_review_answers_only_what_its_reviewer_saw(bag_study, viewer):
    bag_study.append(SECOND + INBOX + 'then = { A = "site", B = "site" }\n')
    (bag_study / "inbox").mkdir()
    torch.save(draw_bag(0, 103) + 8, bag_study / "inbox/odd.pt")
    bag_study("run")
    scan = "inbox:incoming/odd"
    viewer.review(scan, "agree", experiment="site")
    assert {item["experiment"]: item["verdict"] for item in viewer.queue()["doubtful"]} == {
        "exp": None,
        "site": "agree",
    }
    assert "prediction has changed" in viewer.review(scan, "agree", predicted="A", model_version=7, status=409)
    torch.save(draw_bag(1, 104), bag_study / "inbox/odd.pt")
    assert "file has changed" in viewer.review(scan, "unfit", status=409)
