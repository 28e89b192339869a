"""Run one of the studies behind docs/results.md and print its figures: python benchmarks/accuracy.py NAME."""

import hashlib
import shutil
import sys

import numpy as np
from common import DATA, call, write_study
from glas_layouts import layouts_study

from wsi_assets.bags.files import read_bag
from wsi_assets.cohorts.sheet import read_sheet
from wsi_assets.encoders.encoder import centred_cosine
from wsi_assets.engine.queries import ask
from wsi_assets.models.aggregator import load_model

_SECONDS_PER_FOLD = """SELECT split_part(subject, '/', 1) AS experiment, avg(seconds) AS seconds_per_fold
    FROM artifacts WHERE asset = 'fold_checkpoint' GROUP BY ALL ORDER BY ALL"""
_SMALL_BACKBONE = """method = 'hidisc'
fit_on = 'fold'
architecture = 'test_resnet'
mpp = 2
patch_px = 32
input_px = 32"""
_SHORT_HIDISC = (
    "iterations = 500, batch_images = 128, augmentation = 'histology', temperature = 0.2, learning_rate = 5e-3"
)
_CHEAPER_ENCODERS = """[encoders]
int8 = { base = 'resnet50_a1', precision = 'fast' }
half = { base = 'resnet50_a1', storage = 'float16' }"""
_PATHS = "SELECT subject, path FROM artifacts WHERE asset = '{}'"
_COMPARED_ASSETS = ("features/resnet50_a1", "features/int8", "features/half", "fold_checkpoint")
_TUNED = "FROM paired_comparisons WHERE experiment LIKE '%tuned' AND replace(experiment, 'tuned', 'paper') = baseline"


def glas():
    return write_study("glas"), []


def lung():
    return write_study("lung"), [_TUNED, _SECONDS_PER_FOLD]


def kidney():
    return write_study("kidney"), [_TUNED, _SECONDS_PER_FOLD]


def sweep():
    folder = write_study("sweep")
    (folder / "splits").mkdir(exist_ok=True)
    for fold in range(2):
        shutil.copy(DATA / f"tcga-lung/splits/splits_{fold}.csv", folder / "splits")
    table = """PIVOT (SELECT model, label_fraction, format('{:.3f} ± {:.3f}', auc_mean, auc_sd) AS auc
        FROM experiment_metrics WHERE part = 'test') ON label_fraction USING first(auc) ORDER BY ALL"""
    return folder, [table]


def hidisc():
    variants = {name: f"variant = '{name}', {_SHORT_HIDISC}" for name in ("patch", "slide", "patient")}
    encoders = [
        f"[encoders.{name}]\n{_SMALL_BACKBONE}\nhidisc = {{ {settings} }}"
        for name, settings in {"random": "iterations = 0", **variants}.items()
    ]
    gain = """SELECT level, a.experiment, avg(a.accuracy - b.accuracy) AS gain,
            count(*) FILTER (a.accuracy > b.accuracy) AS folds_up
        FROM knn_metrics a JOIN knn_metrics b USING (fold, part, level)
        WHERE part = 'test' AND b.experiment = 'hidisc__random' AND a.experiment <> b.experiment
        GROUP BY ALL ORDER BY ALL"""
    return write_study("hidisc", "\n".join(encoders)), ["knn_by_encoder", gain]


def fast():
    """Give the models that were trained on exact features the fast ones of their test slides, and the float16 ones."""
    folder = write_study("glas", _CHEAPER_ENCODERS)
    study = folder / "study.toml"
    study.write_text(study.read_text().replace("preset =", "encoders = ['int8', 'resnet50_a1', 'half']\npreset ="))
    call(folder, "run")
    paths = {asset: dict(ask(folder, _PATHS.format(asset)).rows) for asset in _COMPARED_ASSETS}
    exact, folds = paths["features/resnet50_a1"], paths["fold_checkpoint"]
    for asset in ("features/int8", "features/half"):
        bags = {name: [read_bag(folder / own[name]) for own in (paths[asset], exact)] for name in exact}
        changes = [
            abs(np.subtract(*map(load_model(folder / folds[f"clam/{fold}"]).probabilities, bags[name]))[0])
            for fold, name in ask(folder, "SELECT fold, slide_id FROM splits WHERE part = 'test'").rows
        ]
        cosine = centred_cosine(*map(np.concatenate, zip(*bags.values(), strict=True)))
        ours, whole = (sum((folder / path).stat().st_size for path in own.values()) for own in (paths[asset], exact))
        print(
            f"{asset}: probabilities change by {np.mean(changes):.1e}, at most {max(changes):.1e}. "
            f"Centred cosine {cosine:.7f}. The files have {ours / whole:.3f} of the bytes."
        )
    return folder, []


def trust():
    """Hold out each fifth of the lung patients in turn."""
    rows = read_sheet(DATA / "tcga-lung/labels.csv").rows
    patients = sorted({row.case_id for row in rows}, key=lambda name: hashlib.sha256(name.encode()).hexdigest())
    tables, sheets = [], {}
    for fifth in range(5):
        for name, held in ((f"rest{fifth}", False), (f"held{fifth}", True)):
            sheets[name] = [row for row in rows if (row.case_id in patients[fifth::5]) == held]
            tables.append(f"[cohorts.{name}]\nlabels = '{name}.csv'\nfeatures = '{DATA}/tcga-lung/pt_files'")
        tables.append(
            f"[experiments.e{fifth}]\ncohort = 'rest{fifth}'\nexternal = ['held{fifth}', 'kidney']\n"
            "site_robust = false\nsplits = { scheme = 'kfold', folds = 3 }\ntraining = { min_epochs = 0, patience = 5 }"
        )
    folder = write_study("trust", "\n".join(tables))
    for name, own in sheets.items():
        lines = [f"{row.case_id},{row.slide_id},{row.get('label')}\n" for row in own]
        (folder / f"{name}.csv").write_text("case_id,slide_id,label\n" + "".join(lines))
    means = """SELECT cohort = 'kidney' AS kidney, avg(COLUMNS('out_of|coverage|set_size|calibration|log_loss'))
        FROM trust_metrics GROUP BY ALL"""
    return folder, ["SELECT * EXCLUDE (key, seen_patients) FROM trust_metrics ORDER BY cohort, experiment", means]


def layouts():
    rescans = """SELECT a.cohort, avg(abs(a.patches / b.patches - 1)) AS mean_patch_count_change,
            max(abs(a.patches / b.patches - 1)) AS worst_patch_count_change,
            avg(abs(probability_change)) AS mean_probability_change, any_value(agreement_rate) AS agreement
        FROM rescan_agreement r
        JOIN external_scores a ON (a.cohort, a.slide_id) = (r.cohort, scan_id)
        JOIN external_scores b ON (b.cohort, b.slide_id) = (rescan_of, scan_id) GROUP BY ALL ORDER BY ALL"""
    dice = """SELECT experiment, kind, count(*) AS slides, avg(COLUMNS('dice|iou|kappa|share|threshold')), min(dice)
        FROM annotation_metrics GROUP BY ALL"""
    call(folder := layouts_study(), "run")
    call(folder, "score", DATA / "slides/test3-TRITC 2 (560).ndpi", "--experiment", "glas")
    return folder, [rescans, dice]


if __name__ == "__main__":
    studies = {study.__name__: study for study in (glas, fast, lung, kidney, sweep, hidisc, trust, layouts)}
    if len(sys.argv) != 2 or sys.argv[1] not in studies:
        sys.exit(f"Name one of: {', '.join(studies)}")
    folder, queries = studies[sys.argv[1]]()
    call(folder, "run")
    for query in queries:
        call(folder, "sql", query)
