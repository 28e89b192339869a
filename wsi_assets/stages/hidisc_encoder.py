"""Train a HiDisc encoder on stored patch bags, and save it with its curve and the patients that it saw."""

import polars as pl
import torch
from safetensors.torch import save_file

from wsi_assets.encoders.network import PatchNetwork
from wsi_assets.encoders.weights import resolve, untrained
from wsi_assets.errors import Status, StudyError, WsiAssetsError
from wsi_assets.hidisc.patch_reader import DamagedSlideError, PatchReader
from wsi_assets.hidisc.sampling import Sampler, SlideEntry
from wsi_assets.hidisc.training import pretrain
from wsi_assets.slides.patch_bag import PatchBag
from wsi_assets.stages import machine
from wsi_assets.stages.orders import HiDiscOrder, PatchOrder
from wsi_assets.stages.sources import open_source, require_reachable
from wsi_assets.store.artifacts import Draft, Summary

_MEMORY_SHARE_FOR_PATCHES = 0.25
_LEVELS = ("patch_loss", "slide_loss", "patient_loss")


def make(order: HiDiscOrder, draft: Draft) -> Summary:
    slides = [slide for slide in order.slides if slide.patch_bag.summary()["status"] == Status.OK]
    if len(patients := sorted({slide.case_id for slide in slides})) < 2:
        raise StudyError(f"HiDisc needs usable slides of two patients or more, and has {len(patients)}.")
    for slide in slides:
        require_reachable(slide.file)
    bags = [PatchBag.load(slide.patch_bag.folder / PatchOrder.main_file) for slide in slides]
    entries = [SlideEntry(slide.case_id, len(bag), slide.group) for slide, bag in zip(slides, bags, strict=True)]

    torch.set_num_threads(draft.cores)
    torch.manual_seed(order.settings.seed)
    if order.encoder.hub_id or order.start:
        network = PatchNetwork(*resolve(order.encoder, order.start.path if order.start else None))
    else:
        network = PatchNetwork(untrained(order.encoder), None)
    reader = PatchReader(
        lambda index: open_source(slides[index].file),
        bags,
        size_px=network.input_px,
        budget_bytes=int(machine.memory_bytes() * _MEMORY_SHARE_FOR_PATCHES),
    )
    try:
        curve = pretrain(
            network,
            Sampler(entries, order.settings),
            reader.read,
            order.settings,
            checkpoint=draft.checkpoint,
            readers=min(draft.cores, 8),
            on_step=lambda step: draft.report(step / order.settings.iterations),
        )
    except DamagedSlideError as error:
        raise WsiAssetsError(
            f"No patch of {slides[error.slide].file.path} can be read. Restore or remove it."
        ) from None

    state = {name: value.contiguous() for name, value in network.backbone.state_dict().items()}
    save_file(state, draft.folder / order.main_file, metadata={"seen": " ".join(order.seen)})
    steps = pl.DataFrame(curve, schema=dict.fromkeys(_LEVELS, pl.Float64), orient="row").with_row_index("step")
    steps.write_parquet(draft.folder / "hidisc_curves.parquet")
    pl.DataFrame({"case_id": patients}).write_parquet(draft.folder / "encoder_patients.parquet")
    return {
        "patients": len(patients),
        "slides": len(slides),
        "excluded": len(order.slides) - len(slides),
        "damaged_patches": len(reader.damaged),
        "iterations": len(curve),
        **dict(zip(_LEVELS, curve[-1] if curve else (), strict=False)),
    }
