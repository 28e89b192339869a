"""What `dagster dev` loads in this checkout: WSI_ASSETS_STUDY, or else the demo, or else an example."""

import os
from pathlib import Path

from wsi_assets import build_definitions

_CHECKOUT = Path(__file__).parent
_DEFAULT = _CHECKOUT / "demo" if (_CHECKOUT / "demo/study.toml").exists() else _CHECKOUT / "examples/nsclc"

defs = build_definitions(os.environ.get("WSI_ASSETS_STUDY", _DEFAULT))
