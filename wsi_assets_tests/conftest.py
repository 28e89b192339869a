import gc
import os
import pickle
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from hypothesis import settings
from safetensors.torch import save_file

from wsi_assets.engine.workers import Workers
from wsi_assets_tests.support.studies import make_bag_study, make_slide_study

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)
os.environ |= {"LOKY_MAX_CPU_COUNT": "1", "OMP_NUM_THREADS": "1"}  # The tests already run side by side.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
gc.set_threshold(500_000)  # As the command line does. PyTorch and Dagster are millions of objects to look through.

_STARTING_WORKERS = ("operations.updating", "cli.exporting", "cli.upkeep", "serving.scorer", "viewer.heat")
_SLOW_FOLDERS = (
    "defs",
    "cli",
    "reports",
    "viewer",
    "plugins",
    "remote",
    "released",
    "serving",
    "encoders",
    "devices",
    "engine",
)
_SLOW_FIXTURES = {"made_once", "data", "browser"}
_SHARED_STUDIES = ("finished_slide_study", "finished_bag_study")
_OFFLINE_CHROMIUM = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the slow tests and start with them, so that no process is left with a long file at the end."""
    first = (*_SLOW_FOLDERS, "wsi_assets_tests", "scoring", "evaluation")

    def turn(item):
        folder = item.path.parent.name
        return first.index(folder) if folder in first else len(first)

    items.sort(key=turn)
    for item in items:
        is_slow = item.path.parent.name in _SLOW_FOLDERS or _SLOW_FIXTURES.intersection(item.fixturenames)
        if is_slow and not item.get_closest_marker("quick"):
            item.add_marker("slow")


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory, worker_id):
    """One for all of pytest's processes."""
    return tmp_path_factory.getbasetemp() if worker_id == "master" else tmp_path_factory.getbasetemp().parent


@pytest.fixture(scope="session")
def made_once(shared_folder):
    """Give what `make(folder)` returns. The first of pytest's processes to ask for the name makes it for all."""

    def made(name, make):
        folder, result = shared_folder / name, shared_folder / f"{name}.pickle"
        with FileLock(shared_folder / f"{name}.lock"):
            if not result.exists():
                folder.mkdir()
                result.write_bytes(pickle.dumps(make(folder)))
        return pickle.loads(result.read_bytes())

    return made


@pytest.fixture(scope="session", autouse=True)
def _own_cache(shared_folder):
    os.environ["WSI_ASSETS_CACHE"] = str(shared_folder / "cache")
    os.environ["WSI_ASSETS_SECRET_FILE"] = str(shared_folder / "secret")


@pytest.fixture(scope="session", autouse=True)
def _warm_workers():
    """Let the commands in this process share their worker processes, which take seconds to import PyTorch."""
    workers = Workers()
    workers.close = lambda: workers._running and Workers.close(workers)
    with pytest.MonkeyPatch.context() as patch:
        for module in _STARTING_WORKERS:
            patch.setattr(f"wsi_assets.{module}.Workers", lambda: workers)
        patch.setattr("wsi_assets.engine.pools.start_ahead", nullcontext)
        yield
    Workers.close(workers)


@pytest.fixture(autouse=True)
def _dagsters_history(request):
    """Writing it is half of a small run, and no result depends on it. Shared studies are made earlier, and with it."""
    is_kept = request.path.parent.name == "defs" or bool(request.node.get_closest_marker("history"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("wsi_assets.cli.running.keeps_history", lambda _: is_kept)
        yield


@pytest.fixture(autouse=True)
def _no_receipt_for_patched_code(request):
    """A receipt notices a new release by its files, so it would miss one that a test patches in."""
    with pytest.MonkeyPatch.context() as patch:
        if "monkeypatch" in request.fixturenames and request.path.stem != "test_idling":
            patch.setattr("wsi_assets.cli.idling.Receipt.save", lambda *_, **__: None)
        yield


@pytest.fixture(autouse=True)
def _shared_studies_stay_as_they_are(request):
    """Even an export is recorded, which would fail some later test in place of this one."""
    shared = [request.getfixturevalue(name) for name in _SHARED_STUDIES if name in request.fixturenames]

    def records():
        return [path.read_bytes() for study in shared for path in sorted(study.folder.glob("store/records/*.jsonl"))]

    before = records()
    yield
    assert records() == before, "Use a copy of the shared study."


@pytest.fixture(scope="session")
def data():
    folder = Path(os.environ.get("WSI_ASSETS_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("The public data sets are absent. Set WSI_ASSETS_TEST_DATA to their folder.")
    return folder.resolve()


@pytest.fixture(scope="session")
def tiny_weights(made_once):
    """A real timm network with random weights: small enough to export in seconds."""

    def make(folder):
        import timm

        torch.manual_seed(0)
        save_file(timm.create_model("test_resnet", zero_init_last=False).state_dict(), folder / "tiny.safetensors")
        return folder / "tiny.safetensors"

    return made_once("weights", make)


def _finished(study):
    (study / "dagster_home").mkdir()
    study.first_run = study("run")
    return study


@pytest.fixture(scope="session")
def _drawn_slide_study(made_once, tiny_weights):
    return made_once("slides", lambda folder: make_slide_study(folder, tiny_weights))


@pytest.fixture
def new_slide_study(_drawn_slide_study, tmp_path):
    """It has never run."""
    return _drawn_slide_study.copy_to(tmp_path / "study")


@pytest.fixture(scope="session")
def finished_slide_study(made_once, _drawn_slide_study):
    """Shared between tests, which must leave it as it is."""
    return made_once("slide_study", lambda folder: _finished(_drawn_slide_study.copy_to(folder / "study")))


@pytest.fixture
def slide_study(finished_slide_study, tmp_path):
    return finished_slide_study.copy_to(tmp_path / "study")


@pytest.fixture(scope="session")
def finished_bag_study(made_once):
    return made_once("bag_study", lambda folder: _finished(make_bag_study(folder)))


@pytest.fixture
def bag_study(finished_bag_study, tmp_path):
    return finished_bag_study.copy_to(tmp_path / "study")


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not on the PATH.")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=_OFFLINE_CHROMIUM)
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    with browser.new_page(viewport={"width": 1400, "height": 1000}) as page:
        page.set_default_timeout(90_000)
        yield page
