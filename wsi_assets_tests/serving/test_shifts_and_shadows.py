"""An inbox notices a change of its scans, and tries a newer training on them unseen."""

import shutil
import time
from unittest.mock import patch

import pytest
import torch
from scipy.stats import kendalltau, pearsonr
from sklearn.metrics import roc_auc_score

from wsi_assets.defs.checks import no_shift
from wsi_assets.errors import WsiAssetsError
from wsi_assets.operations.opening import open_live_study
from wsi_assets.operations.publishing import publish_scans
from wsi_assets.operations.updating import Update
from wsi_assets_tests.cli.test_inboxes import drop_bags, webhook  # noqa: F401
from wsi_assets_tests.serving.test_versions import swap_labels
from wsi_assets_tests.support.studies import draw_bag

BATCHES = "SELECT scans, shifted, against, accepted FROM inbox_shifts ORDER BY batch"
MARKED = "SELECT count(*) FROM scores WHERE shifted AND doubtful AND contains(warning, 'came in a batch')"


def scan_with(stain, folder, numbers):
    """A stain moves one feature, which says nothing of the class."""
    for number in numbers:
        bag = draw_bag(number % 2, number)
        bag[:, stain] += 1
        torch.save(bag, folder / f"n{number}.pt")


def score_what_waits(study):
    """As the warm scorer does, which publishes only the rows that have changed."""
    live = open_live_study(study.folder)
    live.remember()
    list(Update(live).score(live.inbox("incoming"), lambda _: True))
    publish_scans(live, live.inbox("incoming"))


def test_a_shift_is_told_everywhere_until_it_is_accepted_or_ends(bag_study, webhook):  # noqa: F811
    inbox = bag_study.add_inbox(more=f'webhook = "http://127.0.0.1:{webhook.server_port}"')
    scan_with(5, inbox, range(100, 109))
    bag_study("run")
    assert bag_study.sql("SELECT scans, p_value, shifted FROM inbox_shifts") == [(9, None, False)]
    assert "needs usable scans of 20 cases, and 'incoming' has 9" in bag_study("accept", "incoming", code=2).err

    scan_with(5, inbox, range(109, 120))
    score_what_waits(bag_study)
    assert (bag_study.sql(BATCHES), bag_study.value(MARKED)) == ([(20, True, "training", False)], 20)
    (bag_study / "truth.csv").write_text("slide_id,label\nn100,A")
    bag_study.append('labels = "truth.csv"\n')
    assert "incoming: its scans have shifted from the training slides" in bag_study("run").err
    assert "wsi-assets accept incoming" in bag_study("status").err
    assert "have shifted" in no_shift(open_live_study(bag_study.folder), []).text
    (page,) = bag_study.folder.glob("reports/pages/inbox-*")
    assert "have shifted" in page.read_text()
    assert ">shift</mark>" in page.read_text()
    assert [(one["shifted"], one["batch"]) for one in (webhook.accepted[0], webhook.accepted[-1])] == [
        (False, 1),
        (True, 1),
    ]

    bag_study("accept", "incoming", "--reason", "A new hospital")
    assert (bag_study.value(MARKED), "have shifted" in page.read_text()) == (0, False)
    assert bag_study.sql("SELECT subject, reason FROM audit_log WHERE action = 'accept'") == [
        ("incoming", "A new hospital")
    ]
    shutil.rmtree(bag_study / "store/scan_score")  # The baseline is a record, and needs no cache and no file.
    for file in inbox.iterdir():
        file.unlink()
    scan_with(9, inbox, range(140, 160))
    time.sleep(0.02)  # Scans are taken as they came and not by name, and a file's date is coarse.
    scan_with(5, inbox, range(120, 140))
    score_what_waits(bag_study)
    assert bag_study.sql(BATCHES) == [
        (20, True, "training", True),
        (20, True, "baseline", False),
        (20, False, "baseline", False),
    ]
    assert bag_study.value(MARKED) == 20
    assert no_shift(open_live_study(bag_study.folder), []).text == ""


def test_the_scans_that_began_a_shift_are_marked_though_their_batch_was_full(bag_study):
    inbox, tests = bag_study.add_inbox(), iter([0.5] * 11 + [0.05] * 20 + [1e-9] * 9)
    for numbers in (range(100, 140), [140]):
        drop_bags(inbox, numbers)
        with patch("wsi_assets.scoring.shift.Reference._p_value", side_effect=tests):
            score_what_waits(bag_study)
    assert bag_study.sql("SELECT scans, shifted FROM inbox_shifts ORDER BY batch") == [
        (20, False),
        (20, True),
        (1, True),
    ]
    assert bag_study.value(MARKED) == 21
    bag_study("accept", "incoming")
    assert bag_study.value(MARKED) == 0


def test_one_cases_slides_and_scoring_again_are_no_evidence(bag_study):
    inbox = bag_study.add_inbox(more="case_pattern = '^n\\d\\d'")
    scan_with(5, inbox, range(100, 112))
    score_what_waits(bag_study)
    bag_study("run", "--redo", "scan_score", "n100")
    assert bag_study.sql("SELECT scans, p_value FROM inbox_shifts") == [(12, None)]


def test_a_challenger_scores_unseen_and_deploy_shows_how_it_compares(bag_study, webhook):  # noqa: F811
    more = f'labels = "truth.csv"\nwebhook = "http://127.0.0.1:{webhook.server_port}"'
    drop_bags(inbox := bag_study.add_inbox(more=more), [99])
    bag_study("run", "incoming")
    assert bag_study.sql("FROM challengers") == []
    swap_labels(bag_study)
    bag_study.replace("p2,", "TCGA-AB-0002,", "labels.csv")
    drop_bags(inbox, range(100, 122))
    rows = [f"n{number},{'AB'[number % 2]},{'p1' if number == 100 else number}" for number in range(100, 122)]
    (bag_study / "truth.csv").write_text("\n".join(["slide_id,label,case_id", *rows]))
    bag_study("run")

    opposed = "FROM scores JOIN shadow_scores AS s USING (inbox, scan_id) WHERE scores.predicted <> s.predicted"
    assert bag_study.sql(f"SELECT count(*), min(scores.model_version), min(s.model_version) {opposed}") == [(22, 1, 2)]
    assert [one["model_version"] for one in webhook.accepted] == [1] * 23
    for table in ("score_log", "inbox_metrics", "inbox_shifts", "model_versions"):
        assert bag_study.sql(f"SELECT DISTINCT model_version FROM {table}") == [(1,)]
    assert bag_study.value("SELECT sum(scans) FROM case_scores") == 22

    def auc(table):
        of_b = "SELECT label = 'B', if(predicted = 'B', confidence, 1 - confidence)"
        rows = bag_study.sql(f"{of_b} FROM {table} WHERE label IS NOT NULL AND NOT seen_in_training")
        return roc_auc_score(*zip(*rows, strict=True))

    compared = bag_study.sql("SELECT scans, agreement, labelled, seen_in_training, difference FROM challengers")
    assert compared == [(22, 0, 21, 1, pytest.approx(auc("shadow_scores") - auc("scores")))]
    assert compared[0][-1] < -0.9

    bag_study.append("shadow = false\n")
    drop_bags(inbox, [122])
    score_what_waits(bag_study)
    assert bag_study.value("SELECT count(*) FROM shadow_scores") == 22
    bag_study.replace("shadow = false", "")
    said = bag_study("deploy", "exp")
    assert f"{compared[0][-1]:.4f}" in said.out
    assert said.err.index("Version 2 in the shadow of version 1") < said.err.index("exp is at version 2")
    assert bag_study.sql("FROM challengers") == []

    for seed, patient in enumerate(("0002", "0003"), start=130):  # A barcode in a scan's name gives its patient.
        torch.save(draw_bag(0, seed), inbox / f"TCGA-AB-{patient}-01Z-00-DX2.pt")
    score_what_waits(bag_study)
    found = bag_study.sql("SELECT case_id, seen_in_training FROM scores WHERE scan_id LIKE 'TCGA%' ORDER BY 1")
    assert found == [("TCGA-AB-0002", True), ("TCGA-AB-0003", False)]


OUTCOMES = """
[experiments.{name}]
cohort = "outcomes"
model = "mean_pool"
splits.folds = 1
training.max_epochs = 3
label_fraction = 1.0
{keys}
[inboxes.{name}]
folder = "inbox/incoming"
experiment = "{name}"
labels = "outcomes.csv"
settle_seconds = 0
"""


def test_challengers_of_numbers_survival_and_chains_are_compared_and_a_lost_shadow_is_made_up(bag_study):
    """Every patient dies, each on another day, so the C-index is the share of pairs that are in order."""
    days = {number: 2000 - 1000 * (number % 2) + 7 * number % 200 for number in (*range(48), *range(100, 112))}
    rows = [f"p{number},{'sn'[number > 99]}{number},{day},1,{int(number < 99)}" for number, day in days.items()]
    (bag_study / "outcomes.csv").write_text("\n".join(["case_id,slide_id,days,dead,old", *rows]))
    (bag_study / "earlier.csv").write_text("\n".join(["case_id,slide_id,days,dead,old", *rows[:48]]))
    bag_study.append('[cohorts.outcomes]\nlabels = "earlier.csv"\nfeatures = "bags"\n')
    bag_study.append(OUTCOMES.format(name="number", keys='task = "regression"\ntarget = "days"'))
    bag_study.append(OUTCOMES.format(name="risk", keys='task = "survival"\ntime = "days"\nevent = "dead"'))
    inbox = bag_study.add_inbox(more='then = { B = "number" }')
    bag_study("run")
    bag_study.replace("label_fraction = 1.0", "label_fraction = 0.6")
    drop_bags(inbox, range(100, 112))
    with patch("wsi_assets.operations.updating.score_in_shadow", side_effect=WsiAssetsError("No memory.")):
        assert bag_study("run").err.count("risk: the training that waits could not score n100.") == 1
    bag_study("run")

    def judged(table):
        of = f"FROM {table} WHERE inbox = ? ORDER BY scan_id"
        values = [value for (value,) in bag_study.sql(f"SELECT predicted_value {of}", "number")]
        risks = [risk for (risk,) in bag_study.sql(f"SELECT risk {of}", "risk")]
        truth = [days[number] for number in range(100, 112)]
        return values, pearsonr(values, truth).statistic, (1 - kendalltau(risks, truth).statistic) / 2

    (values, r, c_index), (shadows, shadow_r, shadow_c_index) = judged("scores"), judged("shadow_scores")
    assert bag_study.sql("SELECT inbox, experiment, scans, labelled, difference FROM challengers ORDER BY 1") == [
        ("incoming", "number", 6, 0, None),
        ("number", "number", 12, 12, pytest.approx(shadow_r - r)),
        ("risk", "risk", 12, 12, pytest.approx(shadow_c_index - c_index)),
    ]
    agreement = bag_study.value("SELECT agreement FROM challengers WHERE inbox = 'number'")
    assert agreement == pytest.approx(pearsonr(values, shadows).statistic)
