"""What Dagster's UI shows, on one real `ui`. Each test leaves the study up to date, and the last one kills it."""

import base64
import io
import json
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest
from filelock import FileLock
from PIL import Image
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from wsi_assets.defs.instance import open_instance
from wsi_assets.slides.synthetic import draw_slide, write_pyramid
from wsi_assets.study.loading import load_study
from wsi_assets_tests.defs.test_warm_scoring import definitions_for, recorded_scores
from wsi_assets_tests.support.dagster_ui import DagsterUi, key_of
from wsi_assets_tests.support.host import materialise
from wsi_assets_tests.support.mirax import write_mrxs
from wsi_assets_tests.support.processes import free_port, serving, wait_for
from wsi_assets_tests.support.studies import write_slide

OF_SLIDES = {"tissue_mask", "patch_bag", "features/tiny"}
OF_EXPERIMENTS = {"experiment_inputs", "fold_checkpoint", "metrics", "statistics", "deployed_model", "report"}
OF_LABELS = {"cohort_manifest", *OF_EXPERIMENTS}
IS_LIVE = ("deployed_model", "is_live")
SPLITS = '{ scheme = "kfold", folds = 2, val = 0.2 }'


@pytest.fixture(scope="module")
def study(finished_slide_study, tmp_path_factory):
    study = finished_slide_study.copy_to(tmp_path_factory.mktemp("ui") / "study")
    write_slide(study.add_inbox() / "first.tiff", "sheets", seed=50)
    study.add_inbox("3dhistech")
    study("run")
    study.replace("settle_seconds = 0", "settle_seconds = 3")
    return study


@pytest.fixture(scope="module")
def served(study):
    with serving(study) as client:
        yield DagsterUi(client)


@pytest.fixture
def ui(served):
    served.until(lambda: not (served.unsynced() or served.checks_not_green()))
    return served


@contextmanager
def edited(study, name, *changes):
    before = (study / name).read_text()
    try:
        for old, new in changes:
            study.replace(old, new, name)
        yield
    finally:
        (study / name).write_text(before)


@contextmanager
def beside_ui(study):
    """For a run in this process. One that the daemon launches takes seconds to start."""
    with open_instance(load_study(study.folder)) as instance:
        yield definitions_for(study, is_own_ui=True), instance


def five_labels_corrected(study):
    names = ("glands", "sheets")
    return edited(study, "labels.csv", *((f"00{n},{names[n % 2]}", f"00{n},{names[1 - n % 2]}") for n in range(1, 6)))


def picture_in(markdown):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(markdown.partition("base64,")[2][:-1])))).astype(int)


def log_of(study):
    return (study.folder.parent / "command.log").read_text()


def printed_address(study):
    return re.search(r"http://\S+token=\w+", log_of(study))[0]


def family_of(served):
    """Return the process of `ui`, and then all below it."""
    (ui,) = running(psutil.Process().children(), f"ui --port {served.address.rpartition(':')[2]}")
    return [ui, *ui.children(recursive=True)]


def running(processes, word=""):
    """Return those that have this in their command."""
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE and word in " ".join(process.cmdline()):
                found.append(process)
    return found


def test_nothing_answers_without_the_token(served, study):
    query = {"query": "{ version }"}
    with httpx.Client(base_url=served.address, trust_env=False) as stranger:
        pages = ("/", "/?token=wrong", "/runs", "/server_info", "/viewer", "/graphql?query={version}")
        assert {stranger.get(page).status_code for page in pages} == {403}
        for path in ("/graphql", "/report_asset_materialization/metrics"):
            assert stranger.post(path, json=query).status_code == 403
        assert stranger.get(printed_address(study)).headers["location"] == "/"
        assert stranger.post("/graphql", json=query).json() == {"data": {"version": version("dagster")}}
        assert stranger.post("/graphql", json=query, headers={"Origin": "http://127.0.0.1:1"}).status_code == 403


def test_a_websocket_needs_the_token_too(served, study):
    opened = partial(
        connect, f"ws{served.address.removeprefix('http')}/graphql", subprotocols=["graphql-ws"], proxy=None
    )
    token = {"Authorization": f"token {printed_address(study).partition('=')[2]}"}
    for headers in ({}, token | {"Origin": "https://other.example"}):
        with pytest.raises(InvalidStatus, match="403"), opened(additional_headers=headers):
            pass
    with opened(additional_headers=token) as socket:
        socket.send(json.dumps({"type": "connection_init"}))
        assert json.loads(socket.recv(60))["type"] == "connection_ack"


def test_it_listens_on_no_other_port(served, study):
    ports = set()
    for process in family_of(served):
        with suppress(psutil.NoSuchProcess):
            ports |= {one.laddr for one in process.net_connections() if one.status == psutil.CONN_LISTEN}
    assert {f"http://{ip}:{port}" for ip, port in ports} == set(re.findall(r"http://[\d.]+:\d+", log_of(study)))
    assert len(ports) == 2


def test_it_runs_dagsters_programs_and_its_definitions_need_no_pytorch(served):
    programs = ("dagster code-server start", "dagster-daemon run", "dagster-webserver", "dagster api grpc")
    found = [running(family_of(served), program) for program in programs]
    assert list(map(len, found)) == [1] * 4
    assert not any("libtorch" in loaded.path for loaded in found[-1][0].memory_maps())


def test_a_study_has_one_ui_at_a_time(served, study):
    assert "Another `wsi-assets ui` is serving" in study("ui", "--port", free_port(), code=2).err


def test_nothing_is_missing_from_a_finished_study(served):
    assert served.partitions_not_green() == {}
    slides = served._of_asset("tissue_mask", "partitionKeys")["partitionKeys"]
    assert (len(slides), "main.absent" in slides) == (15, False)


def test_a_cohorts_unusable_slides_are_listed(ui):
    (check,) = ui.checks_not_green(but=None).values()
    listed = {row["slide"]: row["status"] for row in map(json.loads, check.metadata["unusable"]["records"])}
    assert listed == {"blank": "no_tissue", "no_mpp": "no_resolution", "corrupt": "unreadable", "absent": "missing"}


def test_a_scan_shows_its_rounded_result_first(ui, study):
    ((predicted, confidence),) = study.sql("SELECT predicted, confidence FROM scores WHERE scan_id = 'first'")
    _, shown = ui.shown("scan_score", "incoming.first")
    assert list(shown.items())[:2] == [("predicted", predicted), ("confidence", round(confidence, 3))]
    assert None not in shown.values()
    assert picture_in(shown["heatmap"]).shape[1] == 320
    assert (study / shown["heatmap in the study"] / "heatmap.png").exists()


def test_a_slide_and_a_scan_link_to_the_viewer_that_ui_started(ui, study):
    viewer = re.search(r"viewer is at (\S+)\.", log_of(study))[1]
    with httpx.Client(trust_env=False, follow_redirects=True) as browser:
        assert browser.get(printed_address(study)).is_success
        for asset, partition, place in (
            ("tissue_mask", "main.007", {"cohort": "main", "slide": "007"}),
            ("scan_score", "incoming.first", {"inbox": "incoming", "slide": "first"}),
        ):
            path, _, asked = ui.shown(asset, partition)[1]["viewer"].partition("#")
            assert browser.get(ui.address + path).url == f"{viewer}/"
            assert browser.get(f"{viewer}/api/slide?{asked}").json()["ref"] == place


def test_a_mask_shows_a_picture_with_its_legend_and_no_path_of_the_original_study(ui, study):
    _, shown = ui.shown("tissue_mask", "main.007")
    area = study.value("SELECT tissue_mm2 FROM slides WHERE slide_id = '007'")
    assert next(iter(shown.items())) == ("tissue_mm2", pytest.approx(area, rel=0.005))
    picture = picture_in(shown["mask"])
    for part, colour in [(picture[:-24], (0, 158, 115)), (picture[-24:], (0, 158, 115)), (picture[-24:], (0, 90, 255))]:
        assert (np.abs(part - colour).max(axis=2) < 60).sum() > 50
    assert not (folder := Path(shown["folder in the study"])).is_absolute()
    assert (study / folder / "mask.png").exists()


def test_the_preview_of_a_whole_backfill_is_true(ui):
    def preview(slides):
        query = """query($of: AssetBackfillPreviewParams!) {
          assetBackfillPreview(params: $of) { assetKey { path } partitions { partitionKeys } } }"""
        assets = list(map(key_of, OF_SLIDES | OF_LABELS))
        rows = ui.ask(query, of={"assetSelection": assets, "partitionNames": slides})
        return {"/".join(row["assetKey"]["path"]): sorted(row["partitions"]["partitionKeys"]) for row in rows}

    assert preview([]) == {}  # The dialog asks this as it opens.
    assert preview(slides := ["main.001", "main.002"]) == {
        **dict.fromkeys(OF_SLIDES, slides),
        **{asset: ["exp"] for asset in OF_EXPERIMENTS},
        "cohort_manifest": ["main"],
        "fold_checkpoint": ["exp|0", "exp|1"],
    }


def test_an_added_slide_marks_all_that_it_enters_and_an_inbox_that_is_away_is_marked(ui, study):
    def is_away():
        check = ui.checks_not_green().get(("scan_score", "usable_scans"))
        return check and "does not exist" in (check.description or "")

    write_slide(study / "slides/099.tiff", seed=99)
    (study / "inbox/3dhistech").rename(study / "away")
    try:
        with edited(study, "labels.csv", ("p11,", "p99,099,glands\np11,")):
            ui.until(lambda: ui.unsynced().keys() == OF_SLIDES | OF_LABELS and is_away())
            assert ui.unsynced()["features/tiny"] == ["not made yet (099)"]
            assert ui.partitions_not_green() == dict.fromkeys(OF_SLIDES, (1, 0))
            assert [ui.partition_status("patch_bag", one) for one in ("main.099", "main.007")] == ["MISSING", "FRESH"]
    finally:
        (study / "away").rename(study / "inbox/3dhistech")
    ui.until(lambda: not (ui.unsynced() or ui.checks_not_green()))  # Changing it back clears the marks.
    assert ui.partition_status("metrics", "exp") == "FRESH"


def test_a_mistyped_key_fails_one_sensor_with_no_traceback_and_the_inboxes_go_on(ui, study):
    with edited(study, "study.toml", ("max_epochs", "max_epoch")):
        ui.until(lambda: ui.last_ticks().get("study_partitions", {}).get("status") == "FAILURE")
        message = " ".join(study("status", code=2).err.removeprefix("Error: ").split())
        assert "max_epochs" in message
        errors = {sensor: tick["error"] for sensor, tick in ui.last_ticks().items() if tick["error"]}
        assert errors == {"study_partitions": {"message": message, "stack": [], "causes": []}}
        assert message in ui.checks_not_green()["scan_score", "up_to_date"].description
    ui.until(lambda: {tick["status"] for tick in ui.last_ticks().values()} == {"SKIPPED"})
    assert (log_of(study).count(message), "Traceback" in log_of(study)) == (1, False)


def test_a_patient_on_both_sides_fails_that_check_alone_until_it_is_mended(ui, study):
    def failed_input_checks():
        return {name: check for (_, name), check in ui.checks_not_green().items() if name != "up_to_date"}

    (study / "splits").mkdir()
    (study / "splits/splits_0.csv").write_text(",train,val,test\n0,000,002,blank\n1,001,003,005\n")
    with edited(study, "study.toml", (SPLITS, '{ folder = "splits" }')):
        unprompted = ui.until(failed_input_checks)
        assert ui.end_of(ui.materialise("experiment_inputs", "exp")) == "FAILURE"
        assert unprompted.keys() == {"no_patient_overlap"}
        assert {check.status for check in failed_input_checks().values()} == {"FAILED", None}  # Those that never ran.
        for failed in (unprompted, failed_input_checks()):
            assert [name for name, check in failed.items() if check.status == "FAILED"] == ["no_patient_overlap"]
            assert "more than one part: p0." in failed["no_patient_overlap"].description
        assert ui.partitions_not_green() == {"experiment_inputs": (1, 1)}
    with beside_ui(study) as (definitions, instance):
        assert definitions.resolve_job_def("update_study").execute_in_process(instance=instance).success
    assert (ui.partitions_not_green(), ui.checks_not_green(), ui.unsynced()) == ({}, {}, {})


def test_a_scan_that_is_materialised_again_keeps_its_score(ui, study):
    _, before = ui.shown("scan_score", "incoming.first")
    with beside_ui(study) as (definitions, instance):
        run = materialise(definitions, instance, ["scan_score"], "incoming.first").run_id
    assert ui.end_of(run) == "SUCCESS"
    assert ui.shown("scan_score", "incoming.first") == (run, before)
    assert {"predicted", "heatmap"} <= before.keys()


def test_corrected_labels_are_marked_as_status_says_and_the_browser_mends_the_study(ui, study, page, monkeypatch):
    def sheets():
        return study.value("SELECT count(DISTINCT slide_id) FROM slides WHERE label = 'sheets'")

    monkeypatch.setenv("COLUMNS", "400")
    with five_labels_corrected(study):
        ui.until(lambda: set(ui.checks_not_green()) == {(asset, "up_to_date") for asset in OF_LABELS})
        status, unsynced = " ".join(study("status").out.split()), ui.unsynced()
        assert unsynced.keys() == OF_LABELS
        for (asset, _), check in ui.checks_not_green().items():
            assert (records := check.metadata["to make"]["records"])
            for row in map(json.loads, records):
                assert f"{asset} {row['tasks']} stale {row['why']} {row['for']}" in status
                assert f"{row['why']} ({row['for']})" in unsynced[asset]
        assert "labels or splits" in unsynced["fold_checkpoint"][0]
        assert ui.partition_status("metrics", "exp") == "STALE"

        page.request.get(printed_address(study))  # For its cookie.
        page.goto(f"{ui.address}/asset-groups")
        page.locator("button:right-of(:text('Materialize all'))").first.click()
        page.get_by_text("Materialize unsynced").click()
        page.get_by_role("button", name="Materialize 7 assets").click()
        page.get_by_role("button", name="All", exact=True).click()
        page.get_by_role("button", name="Launch backfill").click()
        page.get_by_text("Created backfill").wait_for()
        page.goto("about:blank")  # The graph's polling would take the cores from the runs.
        assert ui.end_of_backfill(*ui.backfills()) == "COMPLETED_SUCCESS"
        runs = [(run.status, run.assets) for run in ui.runs() if "dagster/backfill" in run.tags]
        levels = [
            {"metrics", "statistics", "deployed_model", "report"},
            {"fold_checkpoint"},
            {"experiment_inputs"},
            {"cohort_manifest"},
        ]
        assert runs == [("SUCCESS", assets) for assets in levels]
        assert (ui.unsynced(), list(waiting := ui.checks_not_green()), sheets()) == ({}, [IS_LIVE], 5)
        assert "incoming stays at version 1" in waiting[IS_LIVE].description
        assert "Nothing to do" in study("status").out
        assert "DEBUG" not in log_of(study)
        page.goto(f"{ui.address}/assets/metrics?view=partitions&partition=exp")
        page.get_by_text("[Show Markdown]").click()
        assert page.locator("img[alt=plot]").evaluate("image => image.decode().then(() => image.naturalWidth)") > 300
        page.goto("about:blank")
        corrected = ui.shown("metrics", "exp")[1]
    ui.until(lambda: sheets() == 6)  # The earlier results return, with no run.
    assert ui.shown("metrics", "exp")[1]["folder in the study"] != corrected["folder in the study"]


def test_broken_scans_are_listed_in_one_place_until_they_are_taken_away(ui, study, tmp_path):
    def all_listed():
        check = ui.checks_not_green().get(("scan_score", "usable_scans"))
        return check and (check.description or "").startswith("4 of 6 scans") and check

    write_slide(tmp_path / "batch/good.tiff", seed=51)
    write_pyramid(tmp_path / "batch/blank.tiff", np.full((600, 600, 3), 243, np.uint8), mpp=0.5)
    write_pyramid(tmp_path / "batch/no_mpp.tiff", draw_slide("glands", seed=1, mpp=2), mpp=None)
    (tmp_path / "batch/text.svs").write_bytes(b"no slide")
    (tmp_path / "batch/zeros.ndpi").write_bytes(bytes(5000))
    broken = {"blank": "no_tissue", "no_mpp": "no_resolution", "text": "unreadable", "zeros": "unreadable"}
    batch = shutil.move(tmp_path / "batch", study / "inbox/incoming")
    try:
        said = "2 scans are scored. Unusable: batch/blank, batch/no_mpp, batch/text, batch/zeros."
        ui.until(lambda: ui.last_ticks()["incoming"]["skipReason"] == said)
        assert ui.end_of((run := ui.runs()[0]).id) == "SUCCESS"
        assert (run.job, run.tags["wsi-assets/inbox"]) == ("score_inbox", "incoming")
        assert "dagster/partition" not in run.tags
        rows = list(map(json.loads, ui.until(all_listed).metadata["unusable"]["records"]))
        assert {row["scan"].removeprefix("batch/"): row["status"] for row in rows} == broken
        assert rows[0]["reason"] == "It is blank."
    finally:
        shutil.rmtree(batch)
    ui.until(lambda: not ui.checks_not_green())


def test_terminating_update_study_cancels_it_quietly_and_fails_no_partition(ui, study):
    key = study.value("SELECT key FROM artifacts WHERE asset = 'tissue_mask' AND subject = '007'")
    with FileLock(study / f"store/drafts/{key}.lock"):  # The redo waits here.
        run = ui.update_study(redo="tissue_mask", names=["main/007"])
        ui.until(lambda: any((study / "store/locks/users").iterdir()))
        assert [one.id for one in ui.runs() if one.status == "STARTED"] == [run]
        ui.ask("mutation($run: String!) { terminateRun(runId: $run) { __typename } }", run=run)
        assert ui.end_of(run) == "CANCELED"
    events = "query($run: ID!) { logsForRun(runId: $run) { ... on EventConnection { events { __typename } } } }"
    assert {"__typename": "RunCanceledEvent"} in ui.ask(events, run=run)["events"]
    assert (ui.partitions_not_green(), "Traceback" in log_of(study), "Stack Trace" in log_of(study)) == (
        {},
        False,
        False,
    )


def copy_slowly(source, target):
    for file in sorted(path for path in source.rglob("*") if path.is_file()):
        (copy := target / file.relative_to(source)).parent.mkdir(exist_ok=True)
        content = file.read_bytes()
        with copy.open("wb", buffering=0) as writer:
            for start in range(0, len(content), 150_000):
                writer.write(content[start : start + 150_000])
                time.sleep(0.5)


def test_slow_copies_are_scored_exactly_once(ui, study, tmp_path):
    inboxes = {"incoming": "2 scans are scored.", "3dhistech": "1 scan is scored."}
    earlier = {run.id for run in ui.runs()}
    write_pyramid(tmp_path / "incoming/core.tiff", draw_slide("sheets", seed=70, tissue_um=(2000, 330)), mpp=0.5)
    write_mrxs(tmp_path / "3dhistech/rescan.mrxs", draw_slide("glands", seed=71, mpp=0.328))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda name: copy_slowly(tmp_path / name, study / "inbox" / name), inboxes))
    ui.until(lambda: inboxes.items() <= {name: tick["skipReason"] for name, tick in ui.last_ticks().items()}.items())
    runs = [run for run in ui.runs() if run.id not in earlier]
    assert [ui.end_of(run.id) for run in runs] == ["SUCCESS"] * 2
    assert {run.tags["dagster/sensor_name"] for run in runs} == set(inboxes)
    scored = "SELECT inbox, scan_id, status FROM score_log WHERE scan_id !~ 'first|batch/.*' ORDER BY 1"
    assert study.sql(scored) == [("3dhistech", "rescan", "ok"), ("incoming", "core", "ok")]


def test_each_inbox_has_one_process_which_ends_when_its_sensor_is_stopped(ui):
    def scorers():
        return running(family_of(ui), "warm_scoring")

    ui.until(lambda: len(scorers()) == 2)
    # Dagster's daemon reads a sensor's state and writes it back at each tick, which can undo a stop.
    ui.until(lambda: ui.switch_sensor("3dhistech", on=False) and len(scorers()) == 1)
    assert not running(scorers(), "3dhistech")


def test_a_kill_in_a_burst_leaves_no_process_and_the_next_ui_loses_and_repeats_nothing(served, study, tmp_path):
    def scored():
        return study.value("SELECT count(*) FROM score_log WHERE scan_id LIKE 'burst/%'")

    for number in range(6):
        write_slide(tmp_path / f"burst/{number}.tiff", seed=200 + number)
    before, earlier = study.stored("scan_score"), {run.id for run in served.runs()}
    wait_for(lambda: running(family_of(served), "incoming incoming"))
    family = family_of(served)
    (scorer,) = running(family, "incoming incoming")
    shutil.move(tmp_path / "burst", study / "inbox/incoming")
    wait_for(lambda: len(study.stored("scan_score")) >= len(before) + 2, every=0.02)
    scorer.suspend()  # It cannot end by itself now.
    family[0].kill()
    wait_for(lambda: not running(family), seconds=20)
    kept = study.stored("scan_score")
    assert len(kept) < len(before) + 6

    with serving(study, stop=True) as client:
        ui = DagsterUi(client)
        ui.until(lambda: scored() == 6)
        ends = [ui.end_of(run.id) for run in ui.runs() if run.id not in earlier]
        wait_for(lambda: any("burst/5" in page.read_text() for page in study.folder.glob("reports/*/inbox-*")))
        assert len(running(family := family_of(ui), "incoming incoming")) == 1
    assert not running(family)
    assert (ends, scored()) == (["SUCCESS", "FAILURE"], 6)
    assert kept.items() <= study.stored("scan_score").items()
    keys = [key for (key,) in study.sql("SELECT key FROM score_log WHERE scan_id LIKE 'burst/%'")]
    assert sorted(key for key in recorded_scores(study) if key in keys) == sorted(keys)
