"""Reading, encoding, CLAM and HiDisc on the first GPU that works, against this machine's CPU.

It needs only the science packages: no Dagster, no data and no network. The slide is synthetic, and weights are random.
From the checkout: PYTHONPATH=. python benchmarks/bench_gpu.py
"""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import timm
import torch
from safetensors.torch import save_file

from wsi_assets import machine
from wsi_assets.bags.feature_bag import BagSet
from wsi_assets.encoders.catalog import ENCODERS
from wsi_assets.encoders.encoder import centred_cosine
from wsi_assets.encoders.feeding import encode_patches
from wsi_assets.encoders.network import PatchNetwork
from wsi_assets.encoders.running import load_encoder
from wsi_assets.encoders.weights import untrained
from wsi_assets.hidisc.training import Sampler, SlideEntry, pretrain
from wsi_assets.machine import AUTO, CPU, repeatable, survey
from wsi_assets.models.aggregator import build_model
from wsi_assets.models.training import train
from wsi_assets.recipes import HiDiscSettings, ModelRecipe, Training
from wsi_assets.slides.opening import open_slide
from wsi_assets.slides.patches import PatchBag
from wsi_assets.slides.synthetic import draw_slide, write_pyramid

RESNET = ENCODERS["resnet50_a1"]
GRID = PatchBag(256 * np.argwhere(np.ones((16, 16))), 256, 0.5)
MORE_ON_A_GPU = 32


def timed(work):
    started, result = time.perf_counter(), work()
    return time.perf_counter() - started, result


def reading(slide):
    with ThreadPoolExecutor(machine.cores()) as pool:
        seconds, _ = timed(lambda: list(pool.map(lambda at: GRID.read(slide, at, size_px=256), range(len(GRID)))))
    print(f"Reading: {len(GRID) / seconds:.0f} patches a second, on {machine.cores()} cores.")


def encoding(folder, slide, device, precision="exact"):
    """Like the next two, return its pace and its result."""
    encoder = load_encoder(
        replace(RESNET, precision=precision), folder / "resnet.safetensors", cores=machine.cores(), device=device
    )
    bag = replace(GRID, coords=np.tile(GRID.coords[:64], (1 if device == CPU else 4 * MORE_ON_A_GPU, 1)))
    encoder(np.zeros((encoder.batch_size, 256, 256, 3), np.uint8))
    seconds, batches = timed(lambda: list(encode_patches(slide, bag, encoder, cores=machine.cores())))
    return len(bag) / seconds, np.concatenate(batches)[:64]


def clam(folder, _slide, device):
    torch.manual_seed(0)
    bags = BagSet([[folder / f"{at}.pt"] for at in range(8)], np.arange(8.0) % 2, budget_bytes=1 << 30)
    none, ends = BagSet([], np.empty(0), budget_bytes=0), []
    recipe = ModelRecipe(model="clam_mb", classes=("a", "b"), training=Training(max_epochs=3))
    model = build_model(1024, recipe).to(device)
    train(model, bags, none, rng=np.random.default_rng(0), on_epoch=lambda _: ends.append(time.perf_counter()))
    return len(bags) / np.diff(ends).mean(), model.predict_all(bags).numpy()


def hidisc(folder, slide, device):
    torch.manual_seed(0)
    settings, ends = HiDiscSettings(iterations=3 if device == CPU else 12, batch_images=8 if device == CPU else 128), []
    curve = pretrain(
        PatchNetwork(untrained(replace(RESNET, pooling="default")), None),
        Sampler([SlideEntry(str(at // 2), len(GRID)) for at in range(64)], settings),
        lambda _, at: GRID.read(slide, at, size_px=256),
        settings,
        checkpoint=folder / "unused",
        checkpoint_seconds=np.inf,
        device=device,
        readers=min(machine.cores(), 8),
        on_step=lambda _: ends.append(time.perf_counter()),
    )
    return settings.batch_images / np.diff(ends).mean(), np.array(curve)


def compare(folder, slide, gpu):
    reading(slide)
    for work, unit in ((encoding, "patches"), (clam, "bags of 10,000 x 1,024"), (hidisc, "images")):
        on_cpu, expected = work(folder, slide, CPU)
        print(f"{work.__name__}: {on_cpu:.1f} {unit} a second on the CPU.")
        if not gpu:
            continue
        with repeatable(gpu):
            (_, first), (pace, second) = (work(folder, slide, gpu) for _ in range(2))
            print(f"  {pace:.1f} on {gpu}: ratio {pace / on_cpu:.1f}. The same twice: {np.array_equal(first, second)}.")
            if work is encoding:
                pace, fast = encoding(folder, slide, gpu, "fast")
                cosines = [f"{centred_cosine(own, expected):.5f}" for own in (second, fast)]
                print(f"  {pace:.1f} at fast precision. Centred cosines to the CPU: {' exact, '.join(cosines)} fast.")


if __name__ == "__main__":
    gpus, account = survey(AUTO)
    print(account)
    with TemporaryDirectory() as name:
        folder = Path(name)
        torch.manual_seed(0)
        save_file(timm.create_model("resnet50").state_dict(), folder / "resnet.safetensors")
        for number in range(8):
            torch.save(torch.randn(10_000, 1024), folder / f"{number}.pt")
        write_pyramid(folder / "a.tiff", draw_slide("glands", seed=0, tissue_um=(2048, 2048), margin_um=0), mpp=0.5)
        with open_slide(folder / "a.tiff") as opened:
            compare(folder, opened, next(iter(gpus), None))
