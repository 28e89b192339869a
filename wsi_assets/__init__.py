"""Whole-slide images to cross-validated models and scores, as Dagster assets.

The names in `__all__` are the public ones. Everything in a subpackage may change.
"""

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from wsi_assets.defs.definitions import StudyComponent, build_definitions
    from wsi_assets.defs.resources import StudyResource
    from wsi_assets.encoders.plugged_in import register_encoder, register_slide_encoder
    from wsi_assets.errors import StudyError, WsiAssetsError
    from wsi_assets.models.catalog import register_model
    from wsi_assets.notebook import Bag, Study, open_study, score

__all__ = [
    "Bag",
    "Study",
    "StudyComponent",
    "StudyError",
    "StudyResource",
    "WsiAssetsError",
    "build_definitions",
    "open_study",
    "register_encoder",
    "register_model",
    "register_slide_encoder",
    "score",
]

_HOMES = {
    "build_definitions": "defs.definitions",
    "StudyComponent": "defs.definitions",
    "StudyResource": "defs.resources",
    "StudyError": "errors",
    "WsiAssetsError": "errors",
    "register_encoder": "encoders.plugged_in",
    "register_model": "models.catalog",
    "register_slide_encoder": "encoders.plugged_in",
}

# ONNX Runtime and the Hugging Face hub report to their makers unless told not to. Each reads that once, as it loads,
# and a notebook may have loaded the hub already.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
if os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1") == "1" and "huggingface_hub.constants" in sys.modules:
    vars(sys.modules["huggingface_hub.constants"])["HF_HUB_DISABLE_TELEMETRY"] = True
# OpenVINO reports each import, unless its telemetry package fails to import. This makes it fail.
sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]


def __getattr__(name: str) -> object:
    """Import on first use, so that the command and its workers load only what they need."""
    if name not in __all__:
        raise AttributeError(f"module 'wsi_assets' has no attribute '{name}'")
    return getattr(import_module(f"wsi_assets.{_HOMES.get(name, 'notebook')}"), name)


def __dir__() -> list[str]:
    return __all__
