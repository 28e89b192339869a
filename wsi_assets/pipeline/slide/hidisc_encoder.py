"""Train a HiDisc encoder on stored patch bags."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Self

import polars as pl

from wsi_assets import machine
from wsi_assets.doubts import Doubt
from wsi_assets.drafts import Json
from wsi_assets.encoders.catalog import EncoderSpec
from wsi_assets.encoders.running import unload_encoder
from wsi_assets.encoders.weights import resolve, untrained
from wsi_assets.engine.artifacts import Draft
from wsi_assets.engine.sources import SourceFile, staged
from wsi_assets.engine.stage import Called, Output, Stage, Unkeyed
from wsi_assets.errors import Status, StudyError, UnusableSlideError, WsiAssetsError, counted, some_of
from wsi_assets.pipeline.slide.patch_bag import PatchBagStage
from wsi_assets.pipeline.slide.scope import PretrainingScope
from wsi_assets.recipes import HiDiscSettings
from wsi_assets.scoring.seen import patient_hash, patient_hashes, sealed
from wsi_assets.slides.slide import Slide

if TYPE_CHECKING:
    from wsi_assets.encoders.network import PatchNetwork
    from wsi_assets.slides.colour import StainFit
    from wsi_assets.slides.patches import PatchBag

_MEMORY_SHARE_FOR_PATCHES = 0.25
_LEVELS = ("patch_loss", "slide_loss", "patient_loss")


@dataclass(frozen=True)
class PretrainingSlide:
    case_id: str
    file: SourceFile
    patch_bag: Output[PatchBagStage]
    group: str | None


class HidiscEncoderStage(Stage[Json]):
    """An encoder trained without labels, on a cohort or on one fold's training patients."""

    name, per, group, main_file = "hidisc_encoder", PretrainingScope, "hidisc", "encoder.safetensors"
    is_wanted = True
    takes_every_core = takes_gpu = True
    tables = ("hidisc_curves", "encoder_patients")
    runs_on_cluster = True

    slides: Annotated[tuple[PretrainingSlide, ...], Called("patients")]
    encoder: Annotated[EncoderSpec, Called("backbone")]
    start: Annotated[SourceFile | None, Called("backbone")]
    settings: Annotated[HiDiscSettings, Called("hidisc settings")]
    seen: Annotated[tuple[str, ...], Called("patients")]
    """Hashes of the patients and files that trained it, or its starting weights."""
    sealed: Annotated[str, Unkeyed("Whose secret seals them must not retrain it.")]
    """The same, as its weights carry them. They are sealed in planning, so that no worker needs the secret."""

    @classmethod
    def of(cls, run: PretrainingScope) -> Self:
        slides = tuple(
            PretrainingSlide(
                row.case_id,
                slide.file,
                slide.output(PatchBagStage.of, run.tiling),
                row.get(run.balance_column) if run.balance_column else None,
            )
            for row, slide in run.slides
        )
        seen = run.seen_by_start.union(*((patient_hash(slide.case_id), slide.file.fingerprint) for slide in slides))
        # These concern encoding, and must not retrain it.
        backbone = replace(run.encoder, precision="exact", max_patches=None, storage="float32")
        return cls(
            slides=slides,
            encoder=backbone,
            start=run.start,
            settings=run.settings,
            seen=tuple(sorted(seen)),
            sealed=" ".join(sealed(_in_every_form(seen, slides))),
        )

    @property
    def hashes(self) -> frozenset[str]:
        return _in_every_form(self.seen, self.slides)

    def make(self, draft: Draft) -> Json:
        from safetensors.torch import save_file

        slides = [slide for slide in self.slides if slide.patch_bag.usability().status == Status.OK]
        patients = sorted({slide.case_id for slide in slides})
        if len(patients) < 2:
            raise StudyError(f"HiDisc needs usable slides of two patients or more, and has {len(patients)}.")
        for slide in slides:
            slide.file.require_reachable()
        unload_encoder()
        network = self._starting_network(draft.cores)
        with staged(slide.file for slide in slides):
            curve, damaged = self._train(network, slides, draft)
        if damaged:
            draft.warnings[Doubt.DAMAGED_PATCHES] = f"It left out {counted(damaged, 'patch')} that could not be read."

        state = {name: value.contiguous() for name, value in network.backbone.state_dict().items()}
        save_file(state, draft.folder / self.main_file, metadata={"seen": self.sealed})
        steps = pl.DataFrame(curve, schema=dict.fromkeys(_LEVELS, pl.Float64), orient="row").with_row_index("step")
        steps.write_parquet(draft.folder / "hidisc_curves.parquet")
        pl.DataFrame({"case_id": patients}).write_parquet(draft.folder / "encoder_patients.parquet")
        return {
            "patients": len(patients),
            "slides": len(slides),
            "excluded": len(self.slides) - len(slides),
            "damaged_patches": damaged,
            "iterations": len(curve),
            **dict(zip(_LEVELS, curve[-1] if curve else (), strict=False)),
        }

    def _starting_network(self, cores: int) -> "PatchNetwork":
        import torch

        from wsi_assets.encoders.network import PatchNetwork

        torch.set_num_threads(cores)
        torch.manual_seed(self.settings.seed)
        if self.encoder.hub_id or self.start:
            return PatchNetwork(*resolve(self.encoder, self.start.path if self.start else None))
        return PatchNetwork(untrained(self.encoder), None)

    def _train(
        self, network: "PatchNetwork", slides: Sequence[PretrainingSlide], draft: Draft
    ) -> tuple[Sequence[Sequence[float]], int]:
        """Return the losses at each step, and how many patches could not be read."""
        from wsi_assets.hidisc.training import DamagedSlideError, PatchReader, Sampler, SlideEntry, pretrain
        from wsi_assets.slides.colour import normalised
        from wsi_assets.slides.patches import PatchBag

        bags = [PatchBag.load(slide.patch_bag.path) for slide in slides]
        entries = [SlideEntry(slide.case_id, len(bag), slide.group) for slide, bag in zip(slides, bags, strict=True)]
        fits = self._stain_fits(slides, bags, draft)
        reader = PatchReader(
            lambda index: normalised(self._open(slides[index]), fits[index]),
            bags,
            size_px=network.input_px,
            budget_bytes=int(machine.memory_bytes() * _MEMORY_SHARE_FOR_PATCHES),
        )
        try:
            curve = pretrain(
                network,
                Sampler(entries, self.settings),
                reader.read,
                self.settings,
                checkpoint=draft.artifact.checkpoint,
                device=draft.device,
                readers=min(draft.cores, 8),
                on_step=lambda step: draft.report(step / self.settings.iterations),
            )
        except DamagedSlideError as error:
            damaged = slides[error.slide].file.address
            raise WsiAssetsError(f"No patch of {damaged} can be read. Restore or remove it.") from None
        return curve, len(reader.damaged)

    def _stain_fits(
        self, slides: Sequence[PretrainingSlide], bags: Sequence["PatchBag"], draft: Draft
    ) -> list["StainFit | None"]:
        """The encoder must learn from the colours that it will be given."""
        from wsi_assets.slides.colour import NoFitError, fit_stain

        fits: list[StainFit | None] = [None] * len(slides)
        if self.encoder.stain == "none":
            return fits
        for index, slide in enumerate(slides):
            patch_px = slide.patch_bag.summary().patch_px
            with suppress(NoFitError, UnusableSlideError), self._open(slide) as pixels:
                fits[index] = fit_stain(self.encoder.stain, pixels, bags[index], patch_px=patch_px, threads=draft.cores)
        if unfitted := [slide.file.path.name for slide, fit in zip(slides, fits, strict=True) if fit is None]:
            draft.warnings[Doubt.STAIN] = f"No stain could be fitted to {some_of(unfitted)}, which it took as is."
        return fits

    def _open(self, slide: PretrainingSlide) -> Slide:
        return slide.file.open(colour_profile=self.encoder.colour_profile)


def _in_every_form(seen: Iterable[str], slides: Sequence[PretrainingSlide]) -> frozenset[str]:
    """The further spellings and hashes follow from the stage's inputs, and so need not enter its key."""
    return frozenset(seen).union(patient_hashes(one.case_id for one in slides), *(one.file.hashes for one in slides))
