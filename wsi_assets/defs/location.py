"""The code location that `wsi-assets ui` serves: the study that WSI_ASSETS_STUDY names."""

import os

from wsi_assets.defs.definitions import build_definitions

defs = build_definitions(os.environ["WSI_ASSETS_STUDY"])
