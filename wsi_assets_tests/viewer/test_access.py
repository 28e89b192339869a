"""Who gets an answer, and what a request can name."""

import socket

import pytest
from starlette.testclient import TestClient

from wsi_assets.access import token_of
from wsi_assets.shipped import cache_folder
from wsi_assets_tests.support.viewer import ORIGIN, reviewing

PATHS = [
    "/",
    "/main.js",
    "/api/queue",
    "/api/slide?cohort=main&slide=001",
    "/tiles/slide/0/0/0.png?cohort=main&slide=001",
]


@pytest.fixture(scope="module")
def study(finished_slide_study, tmp_path_factory):
    return finished_slide_study.copy_to(tmp_path_factory.mktemp("access") / "study")


@pytest.fixture(scope="module")
def viewer(study):
    with reviewing(study) as viewer:
        yield viewer


@pytest.fixture
def stranger(viewer):
    return TestClient(viewer.client.app, base_url=ORIGIN, follow_redirects=False)


def test_nothing_is_served_without_the_token(stranger):
    for headers in ({}, {"Authorization": "token "}, {"Authorization": "token " + "0" * 48}):
        assert {stranger.get(path, headers=headers).status_code for path in PATHS} == {403}
    assert stranger.get("/?token=wröng").status_code == stranger.post("/api/reviews", json={}).status_code == 403


def test_the_printed_address_leaves_a_cookie_and_drops_its_token(stranger, study):
    response = stranger.get(f"/?token={token_of(study.folder)}")
    assert (response.headers["location"], "HttpOnly" in response.headers["set-cookie"]) == ("/", True)
    assert stranger.get("/api/queue").is_success
    assert token_of(study.folder) != token_of(study.folder.parent)
    assert {file.stat().st_mode & 0o777 for file in cache_folder("viewer_tokens").iterdir() if file.stat().st_size} == {
        0o600
    }


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "rebound.example:3001"},
        {"Host": "127.0.0.1.example"},
        {"Origin": "https://other.example"},
        {"Origin": "http://127.0.0.1:3000"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
    ],
    ids=str,
)
def test_another_site_is_refused_although_the_browser_holds_the_token(viewer, study, headers):
    assert {viewer.client.get(path, headers=headers).status_code for path in PATHS[1:]} == {403}
    body = {"cohort": "main", "slide": "001", "verdict": "unfit", "version": viewer.slide("main/001")["version"]}
    assert viewer.client.post("/api/reviews", json=body, headers=headers).status_code == 403
    assert viewer.slide("main/001")["reviews"] == []


def test_a_tunnel_with_another_port_and_a_link_from_dagster_are_let_in(viewer):
    tunnel = {"Host": "localhost:8000", "Origin": "http://localhost:8000"}
    assert viewer.client.get("/api/queue", headers=tunnel).is_success
    page = viewer.client.get("/", headers={"Sec-Fetch-Site": "cross-site"})
    assert page.is_success
    assert "frame-ancestors 'none'" in page.headers["content-security-policy"]


def test_a_slide_is_named_by_its_id_and_never_by_its_path(viewer, study):
    for name in (study / "slides/001.tiff", "../slides/001", "slides/001.tiff", "001.tiff"):
        assert "has no slide" in viewer.get("/api/slide", f"main/{name}", status=404).text
    viewer.get("/%2e%2e/desk.py", status=404)
    version = viewer.slide("main/001")["version"]
    viewer.get("/tiles/label/0/0/0.png", "main/001", version=version, status=400)
    viewer.get("/tiles/slide/0/-1/0.png", "main/001", version=version, status=400)
    viewer.get("/tiles/slide/0/0/0.png", "main/002", version=version, status=404)


def test_a_slide_that_cannot_be_shown_says_why(viewer, study):
    assert viewer.slide("main/corrupt")["image"]["fault"] == study.value(
        "SELECT reason FROM slides WHERE slide_id = 'corrupt'"
    )
    assert "No file has this name" in viewer.get("/api/slide", "main/absent", status=404).text
    assert viewer.slide("main/no_mpp")["image"]["mpp"] is None
    assert viewer.slide("main/no_mpp")["warnings"][0].startswith("Unusable (no_resolution).")


def test_a_bad_review_is_refused_and_leaves_nothing(viewer):
    assert "takes one of glands, sheets" in viewer.review("main/001", "correct", {"label": "other"}, status=409)
    assert "needs a value for label" in viewer.review("main/001", "correct", {"case_id": "p2"}, status=409)
    assert "replaced since" in viewer.review("main/001", "unfit", version="another", status=409)
    assert "2000 characters" in viewer.review("main/001", "unfit", comment="x" * 2001, status=400)
    viewer.review("main/001", "unfit", comment="x" * 100_000, status=413)
    assert viewer.client.post("/api/reviews", data={"verdict": "unfit"}).status_code == 415
    assert viewer.client.post("/api/undo", json={"review": "none"}).status_code == 404
    assert viewer.slide("main/001")["reviews"] == []


def test_a_port_that_is_taken_is_named(study):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another with --port" in study("view", "--port", taken.getsockname()[1], code=2).err
