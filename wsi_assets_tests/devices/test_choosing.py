import os
import warnings
from contextlib import closing
from dataclasses import replace

import pytest
import torch

from wsi_assets import machine as devices
from wsi_assets.engine.workers import Workers, perform
from wsi_assets.errors import StudyError, WsiAssetsError
from wsi_assets.machine import Survey, survey
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.study.loading import load_study
from wsi_assets_tests.support.studies import make_bag_study
from wsi_assets_tests.support.telling import Telling, start_without_pytorch

NO_KERNELS = "CUDA error: no kernel image is available for execution on the device"
OLD_DRIVER = "CUDA initialization: The NVIDIA driver on your system is too old (found version 11040)"


@pytest.fixture
def two_cards(monkeypatch):
    """PyTorch lists both, and has kernels only for the second."""
    ones = torch.ones

    def on_card(*shape, device):
        if device == "cuda:0":
            raise RuntimeError(f"{NO_KERNELS}\nCompile with `TORCH_USE_CUDA_DSA`.")
        return ones(*shape)

    monkeypatch.setattr(devices, "_may_have_driver", lambda: True)
    monkeypatch.setattr("torch.backends.cuda.is_built", lambda: True)
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr("torch.cuda.get_device_name", lambda _: "A card")
    monkeypatch.setattr("torch.ones", on_card)


@pytest.mark.parametrize("choice", ["auto", "cuda"])
def test_a_card_without_kernels_is_left_out_with_its_reason(two_cards, choice):
    gpus, account = survey(choice)
    assert gpus == ("cuda:1",)
    assert account.startswith(f"Work runs on cuda:1 (A card). cuda:0 cannot be used: {NO_KERNELS}. ")


@pytest.mark.parametrize(("named", "why"), [("cuda:0", NO_KERNELS), ("cuda:2", "sees only cuda:0, cuda:1")])
def test_a_card_that_is_named_must_work(two_cards, named, why):
    with pytest.raises(StudyError, match=why):
        survey(("cuda:1", named))


def test_an_old_driver_is_named(two_cards, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: bool(warnings.warn(OLD_DRIVER, stacklevel=1)))
    gpus, account = survey("auto")
    assert (gpus, f"Work runs on the CPU. {OLD_DRIVER}." in account) == ((), True)
    with pytest.raises(StudyError, match="too old"):
        survey("cuda")


@pytest.mark.parametrize(
    ("written", "read"),
    [('"CPU"', "cpu"), ('["cuda"]', "cuda"), ('"cuda:1"', ("cuda:1",)), ('["cuda:0", " cuda:0"]', ("cuda:0",) * 2)],
)
def test_the_choice_is_read_as_people_write_it(tmp_path, written, read):
    (tmp_path / "study.toml").write_text(f"compute.device = {written}")
    assert load_study(tmp_path).compute.device == read


@pytest.mark.parametrize("written", ['"gpu"', "[]", "0", '["cpu", "cuda:0"]', '"cuda:-1"', '"cuda:0,cuda:1"'])
def test_another_choice_is_refused(tmp_path, written):
    (tmp_path / "study.toml").write_text(f"compute.device = {written}")
    with pytest.raises(StudyError, match="a list of GPUs such as"):
        load_study(tmp_path)


def test_the_device_makes_nothing_stale_and_an_absent_one_stops_the_run(tmp_path):
    study = make_bag_study(tmp_path)
    before = [task.artifact.key for task in Plan.of(tmp_path).tasks]
    study.append('[compute]\ndevice = ["cuda:99"]')
    assert [task.artifact.key for task in Plan.of(tmp_path).tasks] == before
    assert "cuda:99 cannot be used" in study("run", code=2).err
    assert not study.stored()


def telling(study, count, **more):
    tasks = Plan.of(study.folder).tasks[:count]
    return [replace(task, stage=Telling(**vars(task.stage), **more), device="cuda") for task in tasks]


def test_each_gpu_has_one_process_and_the_others_take_over_from_a_full_one(new_slide_study, monkeypatch):
    monkeypatch.setattr("wsi_assets.machine.cores", lambda: 16)
    monkeypatch.setattr("wsi_assets.engine.pools._follow_parent", start_without_pytorch)
    monkeypatch.setattr(Workers, "survey", lambda *_: Survey(("card:0", "card:full", "card:2"), ""))
    with closing(Workers()) as workers:
        ended = list(workers.run(telling(new_slide_study, 6), on_progress=lambda _: None))
        assert workers.call(os.getenv, "CUDA_VISIBLE_DEVICES") == ""
    assert [error for _, error in ended] == [None] * 6
    places = sorted({tuple(task.output.metadata().warnings["ran"].split()) for task, _ in ended})
    assert [gpu for gpu, _ in places] == ["card:0", "card:2"]


def test_a_gpu_adds_in_a_fixed_order(new_slide_study):
    (task,) = telling(new_slide_study, 1)
    perform(replace(task, device="card:0"))
    assert task.output.metadata().warnings["in_fixed_order"] == "True"


def test_a_full_gpu_is_no_verdict_on_the_slide(new_slide_study):
    (task,) = telling(new_slide_study, 1, fault="CUDA error: out of memory")
    with pytest.raises(WsiAssetsError, match="The GPU card:0 ran out of memory"):
        perform(replace(task, device="card:0"))
    assert not new_slide_study.stored()


def test_a_layer_with_no_repeatable_form_runs_with_a_warning(new_slide_study):
    (task,) = telling(new_slide_study, 1, fault="put_ does not have a deterministic implementation")
    perform(replace(task, device="card:0"))
    assert "cannot give the same numbers twice" in task.output.metadata().warnings["repeatability"]
    assert not torch.are_deterministic_algorithms_enabled()


def test_with_a_scheduler_this_machine_needs_no_gpu(tmp_path):
    make_bag_study(tmp_path).append('[compute]\ndevice = "cuda"\nscheduler = "tcp://127.0.0.1:1"')
    assert {task.device for task in Plan.of(tmp_path).tasks} == {"auto", "cpu"}
