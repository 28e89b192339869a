"""Settings that `study.toml` fills in and the science reads.

They are plain dataclasses, so that the science needs no pydantic; the study checks their bounds.
Content keys leave default values out: a changed default needs a new stage version.
"""

from dataclasses import dataclass, field
from typing import Literal, TypeVar

from wsi_assets.plugins.plugin import Plugin

Precision = Literal["exact", "fast"]
Storage = Literal["float32", "float16"]
COVARIATES_ONLY = "covariates_only"
"""The model that sees no image."""
FEWEST_SITES = 3
"""With fewer, leaving one out leaves no two to compare."""
_T = TypeVar("_T")


def _bounded(default: _T, **bounds: float) -> _T:
    return field(default=default, metadata=bounds)


@dataclass(frozen=True, kw_only=True)
class Tiling:
    """The field of view of a patch: `patch_px` pixels of `mpp` µm each."""

    mpp: float = _bounded(0.5, ge=0.05, le=50)
    patch_px: int = _bounded(256, ge=32, le=4096)
    overlap: float = _bounded(0.0, ge=0, le=0.9)
    """The share of its side that a patch has in common with the next."""


@dataclass(frozen=True, kw_only=True)
class Splits:
    """How patients are divided. `val` and `test` are shares of each class's patients."""

    scheme: Literal["auto", "monte_carlo", "kfold", "leave_one_out"] = "monte_carlo"
    folds: int = _bounded(10, ge=1, le=100)
    val: float = _bounded(0.1, ge=0, lt=1)
    test: float = _bounded(0.1, ge=0, lt=1)
    group_by: str | None = None
    test_where: str | None = None
    folder: str | None = None
    seed: int = 1


@dataclass(frozen=True, kw_only=True)
class OperatingPoint:
    """What the threshold between two classes is chosen to reach on validation. Exactly one is given."""

    sensitivity: float | None = _bounded(None, gt=0, le=1)
    specificity: float | None = _bounded(None, gt=0, le=1)

    @property
    def aim(self) -> str:
        return "sensitivity" if self.sensitivity else "specificity"

    @property
    def target(self) -> float:
        return self.sensitivity or self.specificity or 0.0

    @property
    def set_by(self) -> str:
        return "positives" if self.sensitivity else "negatives"


@dataclass(frozen=True, kw_only=True)
class Training:
    """The optimiser and when to stop. The defaults are the CLAM authors' recipe."""

    recipe: Literal["paper", "tuned", "batched"] = "paper"
    learning_rate: float = _bounded(2e-4, gt=0, le=1)
    weight_decay: float = _bounded(1e-5, ge=0, le=1)
    dropout: float = _bounded(0.25, ge=0, lt=1)
    max_epochs: int = _bounded(200, ge=1)
    min_epochs: int = _bounded(50, ge=0)
    patience: int = _bounded(20, ge=1)
    early_stopping: bool = True
    weighted_sampling: bool = True
    schedule: Literal["constant", "cosine", "steps", "one_cycle"] = "constant"
    standardise: bool = False
    average_weights: bool = False
    mean_mixing: float = _bounded(0.0, ge=0, le=1)
    hidden_width: int = _bounded(512, ge=8, le=4096, multiple_of=8)
    batch_bags: int = _bounded(32, ge=2, le=4096)
    """This and `sampled_patches` are for the batched recipe alone."""
    sampled_patches: int | None = _bounded(None, ge=1)
    """None follows the size of the bags."""
    seed: int = 1


TUNED = Training(
    recipe="tuned",
    learning_rate=3e-4,
    weight_decay=1e-2,
    max_epochs=15,
    schedule="cosine",
    standardise=True,
    average_weights=True,
    mean_mixing=1.0,
)
BATCHED = Training(
    recipe="batched",
    learning_rate=1e-3,
    weight_decay=1e-2,
    max_epochs=15,
    schedule="one_cycle",
    early_stopping=False,
    standardise=True,
    hidden_width=256,
)


@dataclass(frozen=True, kw_only=True)
class ClamSettings:
    size: Literal["small", "big"] = "small"
    clustering: bool = True
    instance_loss: Literal["svm", "cross_entropy"] = "svm"
    cluster_patches: int = _bounded(8, ge=1)
    bag_weight: float = _bounded(0.7, gt=0, le=1)


@dataclass(frozen=True, kw_only=True)
class NagcnSettings:
    words: int | None = _bounded(None, ge=2, le=1000)
    """None follows the size of the bags."""
    sampling: Literal["fixed", "random"] = "fixed"
    slots: int = _bounded(15, ge=1, le=100)
    neighbours: int = _bounded(5, ge=0, le=100)
    averaged: bool | None = None
    """Whether a node takes the mean of its neighbours, or their sum. None follows how much their number varies."""
    batch_slides: int = _bounded(64, ge=2)


@dataclass(frozen=True, kw_only=True)
class HiDiscSettings:
    variant: Literal["patch", "slide", "patient"] = "patient"
    loss_weights: tuple[float, float, float] | None = None
    """For the patch, slide and patient level. None follows the variant."""
    iterations: int = _bounded(60_000, ge=0)
    batch_images: int = _bounded(512, ge=4)
    augmentation: Literal["weak", "strong", "histology"] = "strong"
    augmentation_probability: float = _bounded(0.3, ge=0, le=1)
    colour_jitter: float | None = _bounded(None, ge=0, le=1)
    """None follows the augmentation."""
    temperature: float = _bounded(0.07, gt=0)
    learning_rate: float = _bounded(1e-3, gt=0, le=1)
    weight_decay: float = _bounded(1e-2, ge=0, le=1)
    balance_by: str | None = None
    seed: int = _bounded(1000, ge=0, le=2**31)

    @property
    def shape(self) -> tuple[int, int, int]:
        """Slides per patient, patches per slide and views per patch."""
        return {"patch": (1, 1, 2), "slide": (1, 2, 2), "patient": (2, 2, 2)}[self.variant]

    @property
    def level_weights(self) -> tuple[float, float, float]:
        return self.loss_weights or (1.0, float(self.variant != "patch"), float(self.variant == "patient"))


@dataclass(frozen=True, kw_only=True)
class HeatmapSettings:
    overlap: float = 0.0
    class_name: str | None = None
    """None is the predicted class."""
    roi: tuple[int, int, int, int] | None = None
    """x, y, width and height, in level-0 pixels."""
    method: str = "auto"
    show: str = "auto"
    smooth: bool = False
    least_shown: float | None = None
    """A lower value gets no colour."""
    threshold: float | None = None
    """For a comparison with annotations: half of the windows over a place must reach it."""
    opacity: float = 0.5
    top: int = 15
    max_px: int = 4096
    for_viewers: bool = True


BRIEF_HEATMAP = HeatmapSettings(top=6, max_px=2048, for_viewers=False)
"""What every scan and a report's examples get, at no cost in encoding."""


@dataclass(frozen=True, kw_only=True)
class ModelRecipe:
    """Everything that shapes a trained model, apart from its data."""

    model: str
    classes: tuple[str, ...]
    subtyping: bool = True
    outcome: str | None = None
    """The task, where that is neither subtyping nor detection."""
    unit: Literal["slide", "patient"] = "slide"
    plugin: Plugin | None = None
    without_coords: bool = False
    """Set in training, where a bag has no coordinates in µm. The model is then never given any."""
    site_robust: bool = False
    training: Training = Training()
    clam: ClamSettings = ClamSettings()
    nagcn: NagcnSettings = NagcnSettings()

    @property
    def task(self) -> str:
        return self.outcome or ("subtyping" if self.subtyping else "detection")

    @property
    def sees_image(self) -> bool:
        return self.model != COVARIATES_ONLY
