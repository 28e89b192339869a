import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch

from wsi_assets.slides.synthetic import draw_slide
from wsi_assets_tests.support.mirax import write_mrxs
from wsi_assets_tests.support.studies import draw_bag, write_slide


def drop_bags(folder, numbers):
    for number in numbers:
        torch.save(draw_bag(number % 2, number), folder / f"n{number}.pt")


@pytest.mark.history
def test_every_file_gets_one_row_whatever_its_name_or_fault(slide_study):
    inbox = slide_study.add_inbox(more='rescan_of = "main"')
    odd_names = ["a|b ü'; --", "day 2/<b>x", os.fsdecode(b"caf\xe9")]
    for seed, name in enumerate(odd_names):
        shutil.move(write_slide(inbox / "day 2/draft.tiff", seed=50 + seed), inbox / f"{name}.tiff")
    write_mrxs(inbox / "002.mrxs", draw_slide("glands", seed=2, mpp=0.328, tissue_um=(400, 300), margin_um=60))
    shutil.copy(slide_study / "slides/001.tiff", inbox / "copy.tiff")
    (inbox / "broken.svs").write_bytes(b"cut")
    torch.save(torch.ones(3, 5), inbox / "foreign.pt")
    slide_study("run")

    assert slide_study.sql("SELECT scan_id, status, seen_in_training FROM scores ORDER BY 1") == [
        ("002", "ok", True),
        ("a|b ü'; --", "ok", False),
        ("broken", "unreadable", False),
        ("caf\\xe9", "ok", False),
        ("copy", "ok", True),
        ("day 2/<b>x", "ok", False),
        ("foreign", "unsupported", False),
    ]
    assert slide_study.sql("SELECT source_mpp, label FROM scores WHERE scan_id = '002'") == [(0.328, "glands")]
    ((scan_id, change),) = slide_study.sql("SELECT scan_id, probability_change FROM rescan_agreement")
    assert (scan_id, abs(change) < 0.05) == ("002", True)
    assert slide_study.sql("SELECT scans, unusable FROM inbox_drift") == [(7, 2)]
    before = slide_study.stored()
    slide_study("run")
    assert slide_study.stored() == before


def test_a_replaced_scan_is_scored_again_and_a_deleted_one_keeps_its_score(bag_study):
    inbox = bag_study.add_inbox()
    drop_bags(inbox, [100, 102])
    first = (inbox / "n100.pt").read_bytes()
    bag_study("run")
    torch.save(draw_bag(1, 101), inbox / "n100.pt")
    (inbox / "n102.pt").unlink()
    bag_study("run")
    assert bag_study.sql("SELECT scan_id, predicted FROM scores ORDER BY 1") == [("n100", "B"), ("n102", "A")]
    assert bag_study.value("SELECT count(*) FROM score_history") == 2
    (inbox / "n100.pt").write_bytes(first)
    bag_study("run")
    assert bag_study.value("SELECT predicted FROM scores WHERE scan_id = 'n100'") == "A"
    assert len(bag_study.stored("scan_score")) == 3


def test_retraining_swaps_nothing_until_deploy_and_deploy_can_go_back(bag_study):
    inbox = bag_study.add_inbox()
    versions = "SELECT scan_id, model_version FROM scores ORDER BY 1"
    bag_study.replace("max_epochs = 4", "max_epochs = 1")
    assert "not up to date" in bag_study("deploy", "exp", code=2).err
    drop_bags(inbox, [100])
    assert "wsi-assets deploy exp" in bag_study("run").err
    bag_study("deploy", "exp")
    drop_bags(inbox, [101])
    bag_study("run")
    assert bag_study.sql(versions) == [("n100", 1), ("n101", 2)]
    bag_study.append("rescore = true\n")
    bag_study("run")
    assert bag_study.sql(versions) == [("n100", 2), ("n101", 2)]
    assert bag_study.value("SELECT count(*) FROM score_history") == 3
    bag_study("deploy", "exp", "--version", "1")
    assert bag_study.sql(versions) == [("n100", 1), ("n101", 2)]
    assert "no version 3" in bag_study("deploy", "exp", "--version", "3", code=2).err


def test_late_labels_give_metrics_without_rescoring(bag_study):
    drop_bags(bag_study.add_inbox(more='labels = "truth.csv"'), range(100, 106))
    bag_study("run")
    assert bag_study.sql("FROM inbox_metrics") == []
    before = bag_study.stored()
    rows = ["Slide ID;Label;case_id", "n100.pt;a;", "n101;B;", "n102;A;", "n103;A;", "n104;C;", "n105;B;p3"]
    (bag_study / "truth.csv").write_text("\n".join(rows))
    bag_study("run")
    assert bag_study.stored() == before
    assert bag_study.sql("SELECT slides, other_labels, seen_in_training, accuracy FROM inbox_metrics") == [
        (4, 1, 1, 0.75)
    ]


def test_a_passing_fault_stores_no_verdict_and_is_retried(bag_study):
    inbox = bag_study.add_inbox()
    drop_bags(inbox, [100])
    (blocked := bag_study / "store/scan_score").symlink_to("a share that is away")
    assert "Failed: scan_score of n100" in bag_study("run", code=1).err
    assert bag_study.sql("FROM scores") == []
    blocked.unlink()
    bag_study("run")
    assert bag_study.sql("SELECT status FROM scores") == [("ok",)]


@pytest.fixture
def webhook():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            message = json.loads(body := self.rfile.read(int(self.headers["Content-Length"])))
            server.posts.append((body, dict(self.headers)))
            code = server.codes.get(message["scan_id"], server.code)
            server.accepted += [message] if code == 200 else []
            self.send_response_only(code)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.code, server.codes, server.accepted, server.posts = 200, {}, [], []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()
