"""The aggregators by name. A new one is one file and one row here."""

from dataclasses import dataclass

from wsi_assets.recipes import Training


@dataclass(frozen=True)
class ModelRow:
    network: str
    """`module:Class`, imported on first use so that planning needs no PyTorch."""
    family: str | None = None
    """The table of settings in `study.toml` that it reads."""
    training: Training = Training()


MODELS = {
    "clam_mb": ModelRow("wsi_assets.models.clam:MultiBranchClam", family="clam"),
    "clam_sb": ModelRow("wsi_assets.models.clam:SingleBranchClam", family="clam"),
}
