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

from wsi_assets.engine.layout import STORE_FORMAT
from wsi_assets.scoring.model_folder import MODEL_FORMAT
from wsi_assets_tests.support.outcomes import write_outcome_cohort
from wsi_assets_tests.support.studies import TINY_ENCODER, StudyFolder, write_slide
from wsi_assets_tests.support.viewer import reviewing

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
training = {{ recipe = "tuned", max_epochs = 3, hidden_width = 32 }}

[experiments.words]
cohort = "synthetic"
encoder = "trained"
model = "nagcn"
splits = {{ folds = 1 }}
training = {{ max_epochs = 1, hidden_width = 16 }}

[encoders.small]
base = "tiny"
max_patches = 4
storage = "float16"

[experiments.small]
cohort = "synthetic"
encoder = "small"
model = "mean_pool"
splits = {{ folds = 1 }}

[cohorts.outcomes]
labels = "outcomes.csv"
features = {{ drawn = "bags" }}

[experiments.survival]
cohort = "outcomes"
task = "survival"
time = "days"
event = "died"
covariates = ["age"]
model = "abmil"
splits = {{ folds = 1, val = 0.2, test = 0.3 }}
training = {{ max_epochs = 2, hidden_width = 16 }}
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
    write_outcome_cohort(study, patients=40, sheet="outcomes.csv")
    study("run")
    with reviewing(study) as viewer:
        viewer.review("inbox:incoming/core", "agree", {"label": "sheets"}, comment="Model-labelled, and synthetic.")
        viewer.undo(viewer.review("synthetic/000", "unfit"))
    study.replace("max_epochs = 3", "max_epochs = 3, learning_rate = 1e-3")
    study("run")
    study("deploy", "exp", "--reason", "It learnt at another rate.")
    study("run", "--redo", "scan_score")
    study("forget", "p39", "--reason", "A synthetic withdrawal.", "--yes")
    study("run")
    study("export", "--experiment", "survival", folder / "survival_model")
    study("export", "--experiment", "exp", folder / "model")
    shutil.rmtree(study / "reports")


def anonymous(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


if __name__ == "__main__":
    target = Path(__file__).with_name(f"format_{max(STORE_FORMAT, MODEL_FORMAT)}.tar.xz")
    with TemporaryDirectory() as scratch:
        freeze(Path(scratch))
        with tarfile.open(target, "x:xz", preset=9) as archive:
            archive.add(scratch, ".", filter=anonymous)
