"""How an encoder is described, and a row for each built-in one. It imports no PyTorch."""

from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, Literal, Protocol

from wsi_assets.plugins.plugin import Plugin
from wsi_assets.recipes import Precision, Storage

Pooling = Literal["stage3_mean", "class_and_mean", "default"]
FloatType = Literal["float32", "float16", "bfloat16"]
Stain = Literal["macenko", "reinhard", "none"]
Rgb = tuple[float, float, float]
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_HALF = (0.5, 0.5, 0.5)
_SWIGLU = {"mlp_layer": "swiglu", "act_layer": "silu", "init_values": 1e-5, "mlp_ratio": 5.33334}
_VIRCHOW = _SWIGLU | {"mlp_ratio": 5.3375, "global_pool": "token"}
DEFAULT_ENCODER = "resnet50_a1"
TRANSFORMERS = "transformers/"
"""Goes before the architectures that this library builds, and not timm."""


class Pins(Protocol):
    """A study's record of the revision that it first took of each model on the hub."""

    def revision_of(self, hub_id: str) -> str | None: ...

    def settle(self, hub_id: str, revision: str) -> str: ...


@dataclass(frozen=True, kw_only=True)
class EncoderSpec:
    """How to build an encoder. What is None comes from the model's configuration on the hub, or in timm.

    With no architecture, the configuration also says whether timm or transformers builds it.
    """

    hub_id: str | None = None
    hub_file: str | None = None
    """The weights' name there, where that is not a usual one."""
    revision: str | None = None
    """The commit there, if the study names one."""
    pins: Pins | None = field(default=None, compare=False)
    """They give the commit otherwise. Since that never changes within a study, it need enter no key."""
    plugin: Plugin | None = None
    """It builds the network, in place of timm or transformers."""
    architecture: str | None = None
    arguments: dict[str, Any] | None = field(default=None, hash=False)
    """What `timm.create_model` needs beside the architecture."""
    pooling: Pooling = "default"
    input_px: int | None = None
    crop_px: int | None = None
    """The network sees only this much of the centre."""
    mean: Rgb | None = None
    std: Rgb | None = None
    precision: Precision = "exact"
    gpu_dtype: FloatType = field(default="float32", compare=False)
    """What it is meant to run in there. Like the device, it enters no key: features record what really ran."""
    max_patches: int | None = None
    storage: Storage = "float32"
    colour_profile: bool = False
    """Whether pixels are converted to sRGB by their file's ICC profile."""
    stain: Stain = "none"
    mpp: float | None = None
    patch_px: int | None = None
    """The tiling that it was made for, where that is not the usual one."""
    original_hashes: tuple[str, str] | None = None
    """Of the sample and the whole of its original weights, where a model's folder holds only the layers in use."""


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    """An encoder with nothing left open. Equal blueprints give equal features."""

    architecture: str
    arguments: dict[str, Any] = field(default_factory=dict)
    weights_fingerprint: str
    """Of a sample of the file. Features and models of format 1 state nothing more."""
    weights_hash: str = ""
    pooling: Pooling
    input_px: int
    crop_px: int | None = None
    mean: Rgb
    std: Rgb
    plugin: Plugin | None = None

    def as_json(self) -> dict[str, Any]:
        stated = {name: value for name, value in asdict(self).items() if name not in {"weights_hash", "plugin"}}
        stated |= {"plugin": self.plugin.as_json()} if self.plugin else {}
        return {**stated, "mean": list(self.mean), "std": list(self.std)}


_imagenet = partial(EncoderSpec, mean=IMAGENET_MEAN, std=IMAGENET_STD)
_truncated_resnet50 = partial(_imagenet, architecture="resnet50", pooling="stage3_mean", input_px=256)


def _vit(hub_id: str | None, architecture: str | None = None, arguments: Any = None, **own: Any) -> EncoderSpec:
    sized = {"img_size": 224, **(arguments or {})} if architecture else None
    return replace(_imagenet(hub_id=hub_id, architecture=architecture, arguments=sized, input_px=224), **own)


def _lunit(architecture: str) -> EncoderSpec:
    mean, std = (0.70322989, 0.53606487, 0.66096631), (0.21716536, 0.26081574, 0.20723464)
    return _vit(f"1aurent/{architecture}.lunit_dino", architecture, mean=mean, std=std, patch_px=224)


def _kaiko(architecture: str) -> EncoderSpec:
    return _vit(f"1aurent/{architecture}.kaiko_ai_towards_large_pathology_fms", architecture, mean=_HALF, std=_HALF)


_fp16_vit = partial(_vit, gpu_dtype="float16")
_virchow = partial(_fp16_vit, pooling="class_and_mean", patch_px=224)
_gigapath = partial(_fp16_vit, input_px=256, crop_px=224)
_bioptimus = partial(_fp16_vit, mean=(0.707223, 0.578729, 0.703617), std=(0.211883, 0.230117, 0.177517), patch_px=224)

ENCODERS = {
    "resnet50_a1": _truncated_resnet50(hub_id="timm/resnet50.a1_in1k"),
    "resnet50_clam": _truncated_resnet50(hub_id="timm/resnet50.tv_in1k"),
    "dinov2_small": _vit("facebook/dinov2-small"),
    "uni": _fp16_vit("MahmoodLab/UNI", "vit_large_patch16_224", {"init_values": 1e-5}),
    "uni2_h": _vit(
        "MahmoodLab/UNI2-h",
        "vit_giant_patch14_224",
        _SWIGLU | {"depth": 24, "num_heads": 24, "embed_dim": 1536, "reg_tokens": 8, "no_embed_class": True},
        gpu_dtype="bfloat16",
    ),
    "virchow2": _virchow("paige-ai/Virchow2", "vit_huge_patch14_224", _VIRCHOW | {"reg_tokens": 4}),
    "prov_gigapath": _gigapath(
        "prov-gigapath/prov-gigapath", "vit_giant_patch14_dinov2", {"patch_size": 16, "mlp_ratio": 5.33334}
    ),
    "h_optimus_0": _bioptimus("bioptimus/H-optimus-0", "vit_giant_patch14_reg4_dinov2"),
    "phikon": _vit("owkin/phikon", patch_px=224),
    "phikon_v2": _vit("owkin/phikon-v2", patch_px=224),
    "midnight_12k": _fp16_vit("kaiko-ai/midnight", pooling="class_and_mean", mean=_HALF, std=_HALF, patch_px=224),
    "kaiko_s8": _kaiko("vit_small_patch8_224"),
    "kaiko_s16": _kaiko("vit_small_patch16_224"),
    "kaiko_b8": _kaiko("vit_base_patch8_224"),
    "kaiko_b16": _kaiko("vit_base_patch16_224"),
    "kaiko_l14": _kaiko("vit_large_patch14_reg4_dinov2"),
    "lunit_s8": _lunit("vit_small_patch8_224"),
    "lunit_s16": _lunit("vit_small_patch16_224"),
    "ctranspath": _vit(None, "swin_tiny_patch4_window7_224", {"embed_layer": "convolutional_stem"}, mpp=1.0),
    "virchow": _virchow("paige-ai/Virchow", "vit_huge_patch14_224", _VIRCHOW),
    "h_optimus_1": _bioptimus("bioptimus/H-optimus-1", "vit_giant_patch14_reg4_dinov2"),
    "h0_mini": _bioptimus("bioptimus/H0-mini", "vit_base_patch14_reg4_dinov2", _SWIGLU),
    "openmidnight": _fp16_vit(
        "SophontAI/OpenMidnight", "vit_giant_patch14_reg4_dinov2", hub_file="teacher_checkpoint_load.pt", patch_px=224
    ),
    "gpfm": _fp16_vit("majiabo/GPFM", "vit_large_patch14_dinov2", hub_file="GPFM.pth"),
    "prov_gigapath_flash": _gigapath("prov-gigapath/prov-gigapath-flash", "vit_small_patch16_224", _SWIGLU),
    "digepath": _fp16_vit("xtxx/Digepath", "vit_large_patch16_224", {"init_values": 1e-5}),
}
