"""Score a made-up scan, so that the first real one finds its libraries, encoder and models loaded."""

from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import h5py
import numpy as np

from wsi_assets.encoders.weights import tiling_of
from wsi_assets.errors import Status, WsiAssetsError
from wsi_assets.recipes import BRIEF_HEATMAP
from wsi_assets.scoring.model_folder import Member, ModelFolder
from wsi_assets.serving.named_files import NamedFiles
from wsi_assets.serving.scorer import Scorer
from wsi_assets.slides.pyramids import write_pyramid
from wsi_assets.slides.synthetic import draw_slide
from wsi_assets.study.schema import StudySettings


def rehearse(scorer: Scorer, model: ModelFolder, study: StudySettings) -> None:
    """Score a synthetic scan and keep nothing. Faults are ignored, since a real scan will meet and report them."""
    with TemporaryDirectory(prefix="wsi-assets-") as folder, suppress(WsiAssetsError):
        member = model.members[0]
        file = (_slide if member.encoder_weights else _bag)(Path(folder), member)
        scan = NamedFiles(Path(folder), model, preset="photo", study=study).scope(file)
        if scorer.predict(scan).status == Status.OK and (heatmap := scan.heatmap(BRIEF_HEATMAP)):
            scorer.make(heatmap)


def _slide(folder: Path, member: Member) -> Path:
    tiling = tiling_of(member.provenance)
    side_um = 1.5 * tiling.patch_px * tiling.mpp
    pixels = draw_slide("glands", seed=0, mpp=tiling.mpp, tissue_um=(side_um, side_um), margin_um=side_um / 8)
    write_pyramid(path := folder / "rehearsal.tiff", pixels, mpp=tiling.mpp)
    return path


def _bag(folder: Path, member: Member) -> Path:
    with h5py.File(path := folder / "rehearsal.h5", "w") as file:
        file["features"] = np.ones((4, member.provenance["width"]), np.float32)
    return path
