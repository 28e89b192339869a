"""Choose among ten quick models, on 300 lung patients whose labels are shuffled, 20 times."""

from statistics import fmean, stdev

import numpy as np
from common import DATA, WORK
from outcomes import cohort, experiment

from wsi_assets.cohorts.sheet import read_sheet
from wsi_assets.engine.freshness import Freshness
from wsi_assets.engine.workers import perform
from wsi_assets.pipeline.experiment.selection import SelectionStage
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.pipeline.registry import with_needs

QUICK = f"recipe = 'batched', max_epochs = 1, hidden_width = 16, learning_rate = 1e-2, seed = {list(range(10))}"
SETTINGS = f"splits = {{ scheme = 'kfold', folds = 2, val = 0.15 }}\ntraining = {{ {QUICK} }}\nselect = 'best'\n"

(folder := WORK / "choosing").mkdir(parents=True, exist_ok=True)
rows, tables = (
    list({row.case_id: row for row in read_sheet(DATA / "tcga-lung/labels.csv").rows}.values())[::2][:300],
    [],
)
for seed in range(20):
    labels = np.random.default_rng(seed).permutation([row.get("label") for row in rows])
    lines = [f"{row.case_id},{row.slide_id},{label}\n" for row, label in zip(rows, labels, strict=True)]
    (folder / f"{seed}.csv").write_text("case_id,slide_id,label\n" + "".join(lines))
    tables += [cohort(f"c{seed}", "lung", f"{seed}.csv"), experiment(f"e{seed}", f"c{seed}", SETTINGS)]
(folder / "study.toml").write_text("\n".join(tables))

# A whole run would also draw 220 reports, which say nothing here.
selections = [task for task in Plan.of(folder).tasks if isinstance(task.stage, SelectionStage)]
for task in with_needs(selections, unless=Freshness().is_done):
    perform(task)
chosen = [task.output.summary().test_mean for task in selections]
luckiest = [max(one.metrics.summary().test_mean for one in task.stage.members.values()) for task in selections]
print(f"Mean test AUC: {fmean(chosen):.3f} (s.d. {stdev(chosen):.3f}) by validation, {fmean(luckiest):.3f} by test.")
