"""Store a tiny synthetic study in today's format: python -m wsi_assets_tests.released.freeze

Do this once for each new format. An archive that was released is never written again.
"""

import shutil
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

import timm
import torch
from safetensors.torch import save_file

from wsi_assets.store.layout import STORE_FORMAT
from wsi_assets_tests.support.studies import TINY_ENCODER, StudyFolder, write_slide

STUDY = f"""{TINY_ENCODER}
[encoders.trained]
method = "hidisc"
base = "tiny"
fit_on = "fold"
hidisc = {{ iterations = 0 }}

[cohorts.synthetic]
labels = "labels.csv"
slides = "slides"
preset = "bwh_biopsy"

[experiments.exp]
cohort = "synthetic"
encoder = "tiny"
splits = {{ folds = 1 }}
training = {{ recipe = "tuned", max_epochs = 3 }}

[experiments.words]
cohort = "synthetic"
encoder = "trained"
model = "nagcn"
splits = {{ folds = 1 }}
training = {{ max_epochs = 1 }}
"""


def freeze(folder):
    study = StudyFolder(folder / "study")
    torch.manual_seed(0)
    weights = timm.create_model("test_resnet", zero_init_last=False).state_dict()
    signs = {name: value.sign() * value.abs().mean() for name, value in weights.items() if value.ndim > 1}
    save_file(weights | signs, study / "tiny.safetensors")  # Signs alone compress well.
    patterns = ["glands", "sheets"] * 4
    for number, pattern in enumerate(patterns):
        write_slide(study / f"slides/{number:03}.tiff", pattern, seed=number, mpp=1.0)
    rows = [f"p{number},{number:03},{pattern}\n" for number, pattern in enumerate(patterns)]
    (study / "labels.csv").write_text("".join(["case_id,slide_id,label\n", *rows]))
    (study / "study.toml").write_text(STUDY)
    write_slide(study.add_inbox() / "core.tiff", "sheets", seed=99, mpp=1.0)
    study("run")
    study("export", "--experiment", "exp", folder / "model")
    shutil.rmtree(study / "reports")


def anonymous(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


if __name__ == "__main__":
    target = Path(__file__).with_name(f"format_{STORE_FORMAT}.tar.xz")
    with TemporaryDirectory() as scratch:
        freeze(Path(scratch))
        with tarfile.open(target, "x:xz", preset=9) as archive:
            archive.add(scratch, ".", filter=anonymous)
