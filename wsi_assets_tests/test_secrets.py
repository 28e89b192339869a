"""No secret that stands in a URL is printed or stored, and the hub is told nothing that it need not know."""

import os
import subprocess
import sys

import pytest

from wsi_assets_tests.cli.test_inboxes import drop_bags
from wsi_assets_tests.support.processes import free_port
from wsi_assets_tests.support.studies import make_bag_study

COHORT = '[cohorts.more]\nlabels = "labels.csv"\n'
INBOX = '[inboxes.new]\nfolder = "."\nexperiment = "exp"\n'


@pytest.fixture
def study(tmp_path):
    return make_bag_study(tmp_path, patients=4)


@pytest.mark.parametrize(
    "text",
    [
        COHORT + 'slides = "https://hunter2@127.0.0.1/slides"',
        COHORT + 'slides = "s3://key:hu/nter2@bucket/slides"',
        COHORT + 'slides = "s3://bucket/slides?signature=hunter2"',
        COHORT + 'combine = "https://127.0.0.1/hunter2"',
        INBOX + 'webhook = "127.0.0.1/hooks/hunter2"',
        INBOX + 'webhook = ["http://127.0.0.1/hooks/hunter2"]',
        '[compute]\nscheduler = "tcp://lab:hunter2@127.0.0.1"',
        '[compute]\nscheduler = "tcp://lab:hunter2/1@127.0.0.1:1"',
        '[compute]\npostgres = "postgresql://lab:hunter2/1@127.0.0.1/dagster"',
        '[compute]\npostgres = "postgresql://127.0.0.1/dagster?pass%77ord=hunter2"',
    ],
)
def test_a_refusal_does_not_repeat_a_url(study, text):
    study.append(text)
    said = study("status", code=2).err
    assert ("study.toml" in said, "nter2" in said) == (True, False)


@pytest.mark.history
def test_a_servers_error_does_not_repeat_the_password_of_its_endpoint(study, monkeypatch):
    pytest.importorskip("s3fs")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://lab:hunter2@127.0.0.1:{(port := free_port())}")
    for left_by_minio in ("AWS_ENDPOINT_URL_S3", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(left_by_minio, raising=False)
    study.replace('"bags"', '"s3://bucket/bags"')
    said = study("run", code=1).err
    assert (f"127.0.0.1:{port}" in said, "hunter2" in said) == (True, False)
    assert not any(b"hunter2" in path.read_bytes() for path in study.folder.rglob("*") if path.is_file())


@pytest.mark.history
def test_a_webhooks_url_is_stored_nowhere_but_in_the_study_file(bag_study):
    url = f"http://lab:hunter2@127.0.0.1:{free_port()}/hunter2?key=hunter2"
    drop_bags(bag_study.add_inbox(more=f'webhook = "{url}"'), [101])
    said = "".join(text for command in ("run", "status") for text in bag_study(command)[1:])
    assert ("webhook" in said, "hunter2" in said) == (True, False)
    files = (path for path in bag_study.folder.rglob("*") if path.is_file())
    assert [path.name for path in files if b"hunter2" in path.read_bytes()] == ["study.toml"]


def test_a_url_given_for_a_file_is_not_repeated(bag_study):
    _, out, err = bag_study("score", "https://lab:hunter2@127.0.0.1/a.pt?sig=hunter2", "--experiment", "exp", code=2)
    assert ("127.0.0.1" in err, "hunter2" in out + err) == (True, False)


@pytest.mark.parametrize("order", ["wsi_assets, huggingface_hub.utils", "huggingface_hub.utils, wsi_assets"])
def test_the_hubs_telemetry_is_off(order):
    program = f"import {order}; print(huggingface_hub.utils.build_hf_headers(token=False)['user-agent'])"
    environment = {name: value for name, value in os.environ.items() if not name.endswith(("TELEMETRY", "TRACK"))}
    agent = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert ("hf_hub/" in agent, "torch/" in agent) == (True, False)
