"""Each score reaches the webhook, with its patient, and the reference library of Standard Webhooks accepts it."""

import math
from base64 import b64decode, b64encode
from dataclasses import replace
from importlib.metadata import version

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from wsi_assets.operations.opening import open_live_study
from wsi_assets.serving.webhook import Outbox, signed_headers, tell_webhook, undelivered
from wsi_assets_tests.cli.test_inboxes import drop_bags, webhook  # noqa: F401

VARIABLE = "WSI_ASSETS_WEBHOOK_SECRET"
OLD, NEW, OTHER = (f"whsec_{b64encode(bytes(range(start, start + 32))).decode()}" for start in (65, 70, 75))
BESIDE_THE_ROW = {"type", "timestamp", "probabilities"}


def offer_again(study):
    tell_webhook(inbox := open_live_study(study.folder).inbox("incoming"))
    return undelivered(inbox)


@pytest.mark.quick
def test_the_signature_is_that_of_the_published_example():
    key, message_id = b64decode("MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw"), "msg_p5jXN8AQM9LWM0D4loKWxJek"
    headers = signed_headers([key], message_id, 1614265330, b'{"test": 2432232314}')
    assert headers["webhook-signature"] == "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE="


@pytest.mark.history
def test_a_message_is_its_row_signed_with_a_secret_that_is_written_nowhere(bag_study, webhook, monkeypatch):  # noqa: F811
    more = f'webhook = "http://127.0.0.1:{webhook.server_port}"\nlabels = "cases.csv"\ncase_pattern = "^n10"'
    drop_bags(bag_study.add_inbox(more=more), [100, 101])
    (bag_study / "cases.csv").write_text("scan_id,case_id\nn101,p3\n")
    monkeypatch.setenv(VARIABLE, f"{NEW} {OLD}")
    webhook.codes = {"n101": 401}
    said = "".join(bag_study("run")[1:])
    body, headers = webhook.posts[0]
    message = Webhook(NEW).verify(body, headers)
    assert message == Webhook(OLD).verify(body, headers)
    with pytest.raises(WebhookVerificationError):
        Webhook(OTHER).verify(body, headers)
    assert (message["type"], message["case_id"], message["release"]) == ("score.created", "n10", version("wsi-assets"))
    assert (headers["webhook-id"], message["timestamp"]) == (message["key"], message["scored_at"])
    columns = sorted(message.keys() - BESIDE_THE_ROW - {"scored_at"})
    (row,) = bag_study.sql(f"SELECT {', '.join(columns)} FROM score_log WHERE scan_id = 'n100'")
    assert [message[name] for name in columns] == list(row)

    webhook.codes, tried = {}, len(webhook.posts)
    for wrong in ("", "hunter2", f"{NEW} whsec_c2hvcnQ=", f"{NEW}é"):
        monkeypatch.setenv(f"{VARIABLE}_INCOMING", wrong)
        said += (note := offer_again(bag_study))
        assert f"{VARIABLE}_INCOMING is not 24 to 64 bytes" in note
    monkeypatch.setenv(f"{VARIABLE}_INCOMING", OTHER)
    bag_study.append("n101,p4\n", "cases.csv")
    assert "until the sheet in `labels` is mended" in offer_again(bag_study)
    assert len(webhook.posts) == tried
    bag_study.replace("n101,p4\n", "", "cases.csv")
    assert offer_again(bag_study) is None
    message = Webhook(OTHER).verify(*webhook.posts[-1])
    assert (message["case_id"], message["seen_in_training"]) == ("p3", True)
    assert webhook.posts[-1][1]["webhook-id"] == webhook.posts[1][1]["webhook-id"]

    written = said.encode() + b"".join(path.read_bytes() for path in bag_study.folder.rglob("*") if path.is_file())
    texts = [secret.removeprefix("whsec_") for secret in (OLD, NEW, OTHER)]
    assert not any(one in written for one in (b"hunter2", *map(str.encode, texts), *map(b64decode, texts)))


def test_a_refusing_webhook_loses_no_message_and_a_bad_one_blocks_no_other(bag_study, webhook):  # noqa: F811
    webhook.codes = {"n101": 401, "n102": 403, "n103": 404, "n104": 302, "n105": 500, "n106": 503}
    drop_bags(bag_study.add_inbox(more=f'webhook = "http://127.0.0.1:{webhook.server_port}/secret"'), range(100, 107))
    for said in (bag_study("run").err, bag_study("status").err):
        assert "its webhook at 127.0.0.1 answered 503. 6 scores are kept" in said
        assert "secret" not in said
    assert bag_study.value("SELECT count(*) FROM scores") == 7
    assert not any(b"secret" in path.read_bytes() for path in bag_study.folder.glob("store/outbox/*/*"))
    assert not any("webhook-signature" in headers for _, headers in webhook.posts)
    webhook.codes = {"n101": 401}
    assert f"not signed, since {VARIABLE} was not set. 1 score is kept" in offer_again(bag_study)
    bag_study.replace("webhook =", "# webhook =")
    assert "its webhook was removed, and 1 score is kept" in offer_again(bag_study)
    bag_study.replace("# webhook =", "webhook =")
    webhook.codes = {}
    assert "its webhook" not in bag_study("run").err
    assert [message["scan_id"] for message in webhook.accepted] == [f"n{one}" for one in (100, *range(102, 107), 101)]
    assert webhook.accepted[-1]["predicted"] == "B"

    inbox = open_live_study(bag_study.folder).inbox("incoming")
    score = inbox.present_score("n100")
    inbox.log.add(replace(score, prediction=replace(score.prediction, novelty=math.nan)))  # As format 2 could hold.
    Outbox(inbox.plan.store, inbox.id).expect(score.key)
    offer_again(bag_study)
    assert (webhook.accepted[-1]["scan_id"], webhook.accepted[-1]["novelty"]) == ("n100", None)


@pytest.mark.quick
def test_any_number_of_refused_messages_only_delays_the_rest(tmp_path):
    outbox, keys = Outbox(tmp_path, "inbox"), [f"{number:02}" for number in range(26)]
    for key in keys:
        outbox.expect(key)
    for _ in range(3):
        outbox.deliver(keys, lambda key: None if key == "25" else "answered 400")
    assert sorted(outbox.waiting(keys)) == keys[:-1]
