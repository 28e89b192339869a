"""Each aggregator's memory on 100,000 patches, and a fold of the batched recipe against the paper's."""

import shutil
import sys

from common import DATA, call, fresh_study, watch

PREDICT = """
import torch
from wsi_assets.bags.feature_bag import FeatureBag
from wsi_assets.models.aggregator import build_model
from wsi_assets.recipes import ModelRecipe
model = build_model(1024, ModelRecipe(model="{}", classes=("a", "b"))).eval()
bag = FeatureBag(torch.randn(100_000, 1024), torch.rand(100_000, 2))
model.prediction(bag.features, bag.coords_um), model.explain(bag.features, bag.coords_um)
"""

for name in ("abmil", "dsmil", "transformer", "transmil"):
    seconds, gigabytes = watch([sys.executable, "-c", PREDICT.format(name)])
    print(f"{name}, 512 wide, on 100,000 x 1,024: {seconds:.0f} s with its start, {gigabytes:.2f} GB.")

tables = (
    f"cohorts.{organ} = {{ labels = '{DATA}/tcga-{organ}/labels.csv', features = '{DATA}/tcga-{organ}/pt_files' }}\n"
    f"experiments.{organ} = {{ cohort = '{organ}', model = 'abmil', site_robust = false, splits.folder = '{organ}', "
    "training.recipe = ['paper', 'batched'] }\n"
    for organ in ("lung", "kidney")
)
study = fresh_study("recipes", "".join(tables))
for organ in ("lung", "kidney"):
    (study / organ).mkdir()
    for fold in range(2):
        shutil.copy(DATA / f"tcga-{organ}/splits/splits_{fold}.csv", study / organ)
call(study, "run", quietly=True)
call(study, "sql", "SELECT subject, seconds FROM artifacts WHERE asset = 'fold_checkpoint' ORDER BY ALL")
