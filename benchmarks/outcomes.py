"""Run one of the studies of outcomes in docs/results.md, and print its figures: python benchmarks/outcomes.py NAME."""

import csv
import sys

import numpy as np
from common import DATA, WORK, call

from wsi_assets.cohorts.sheet import read_sheet

COHORTS = {"kirc": "kidney", "kirp": "kidney", "luad": "lung"}
SURVIVAL = "task = 'survival'\ntime = 'os_days'\nevent = 'os_event'\n"
FIVE_FOLDS = "splits = { scheme = 'kfold', folds = 5 }\n"
SEEDS = "training = { seed = [1, 2, 3] }\n"
_WITHOUT_SEED = "regexp_replace({}, '__seed_\\d|_\\d+$', '')"
MEANS = f"""SELECT {_WITHOUT_SEED.format("experiment")} AS name, metric, count(*) AS runs, avg(mean) AS mean_over_folds,
    min(mean) AS lowest_run, max(mean) AS highest_run, avg(pooled) AS pooled, any_value(patients) AS patients
    FROM headline_metrics WHERE part = 'test' GROUP BY ALL ORDER BY ALL"""
PAIRS = """SELECT experiment, baseline, metric, difference, low, high FROM model_comparisons
    WHERE part = 'test' AND ({}) ORDER BY ALL"""
SECONDS = f"""SELECT {_WITHOUT_SEED.format("split_part(subject, '/', 1)")} AS name, avg(seconds) AS seconds_per_fold
    FROM artifacts WHERE asset = 'fold_checkpoint' GROUP BY ALL ORDER BY ALL"""


def cohort(name, organ, sheet=None):
    labels = sheet or f"{DATA}/tcga-{organ}/outcomes.csv"
    return f"[cohorts.{name}]\nlabels = '{labels}'\nfeatures = '{DATA}/tcga-{organ}/pt_files'\n"


def experiment(name, of, *settings, model="abmil"):
    return f"[experiments.{name}]\ncohort = '{of}'\nmodel = '{model}'\nsite_robust = false\n" + "".join(settings)


def in_project(name, more=""):
    return f"where = \"project = '{name.upper()}'{more}\"\n"


def given_splits(name):
    return f"splits = {{ folder = '{DATA}/tcga-{COHORTS[name]}/survival_splits_{name}' }}\n"


def survival():
    tables = []
    for name, organ in COHORTS.items():
        shared = (in_project(name), SURVIVAL, given_splits(name))
        tables += [
            cohort(name, organ),
            experiment(name, name, *shared, "covariates = ['age', 'stage']\n", SEEDS),
            experiment(f"{name}_linear", name, *shared, model="mean_pool"),
        ]
    pairs = """baseline = experiment || '__covariates_only'
        OR baseline = experiment[:4] || '_linear' AND experiment LIKE '%image_only'"""
    return tables, [MEANS, PAIRS.format(pairs)]


def covariates():
    settings = (in_project("kirc"), SURVIVAL, FIVE_FOLDS, "covariates = ['age', 'stage', 'grade']\n")
    tables = [cohort("kirc", "kidney"), experiment("os", "kirc", *settings)]
    return tables, [MEANS, PAIRS.format("baseline LIKE '%covariates_only'")]


def prognosis():
    """With the default splits, which hold sites out. `export --paper` takes its experiment."""
    more = "covariates = ['age', 'stage']\nsubgroups = ['sex', 'stage']\nhorizons = [1096, 1826]\n"
    tables = [cohort("kirc", "kidney"), experiment("os", "kirc", in_project("kirc"), SURVIVAL, more)]
    ratios = """SELECT analysis, covariate, category, ratio, low, high, p_value FROM effect_ratios
        WHERE experiment = 'os' ORDER BY position"""
    metrics = """SELECT experiment, metric, value, low, high FROM pooled_metrics
        WHERE part = 'test' AND subgroup IS NULL ORDER BY metric, experiment"""
    return tables, [ratios, metrics]


def regression():
    tables = []
    for name in ("kirc", "luad"):
        shared = (
            in_project(name, " AND sample_type = '01'"),
            "task = 'regression'\ntarget = 'leukocyte_fraction'\n",
            FIVE_FOLDS,
        )
        tables += [
            cohort(name, COHORTS[name]),
            experiment(name, name, *shared, SEEDS),
            experiment(f"{name}_ridge", name, *shared, model="mean_pool"),
        ]
    covered = """SELECT experiment, avg((observed BETWEEN low AND high)::INT) AS coverage, avg(high - low) AS width
        FROM outcome_predictions WHERE part = 'test' GROUP BY ALL ORDER BY ALL"""
    return tables, [MEANS, PAIRS.format("baseline LIKE '%ridge'"), covered]


def grade():
    shared = (
        in_project("kirc"),
        "target = 'grade'\n",
        FIVE_FOLDS,
        "training = { recipe = 'batched', seed = [1, 2, 3] }\n",
    )
    tables = [experiment(task, "kirc", *shared, f"task = '{task}'\n") for task in ("ordinal", "subtyping")]
    pairs = PAIRS.format("baseline = replace(experiment, 'ordinal', 'subtyping')")
    return [cohort("kirc", "kidney"), *tables], [MEANS, pairs]


def batched():
    tables = []
    for organ in ("lung", "kidney"):
        splits = f"splits = {{ folder = '{DATA}/tcga-{organ}/splits' }}\n"
        tables += [
            cohort(organ, organ, f"{DATA}/tcga-{organ}/labels.csv"),
            experiment(organ, organ, splits, "training = { recipe = 'batched', seed = [1, 2, 3] }\n"),
            experiment(f"{organ}_linear", organ, splits, model="mean_pool"),
        ]
    return tables, [MEANS, PAIRS.format("baseline LIKE '%linear'"), SECONDS]


def shuffled():
    """Give each KIRP patient another's time and event, 20 times."""
    rows = [row for row in read_sheet(DATA / "tcga-kidney/outcomes.csv").rows if row.get("project") == "KIRP"]
    outcomes, tables = {row.case_id: (row.get("os_days"), row.get("os_event")) for row in rows}, []
    for seed in range(20):
        swapped = dict(zip(np.random.default_rng(seed).permutation(list(outcomes)), outcomes.values(), strict=True))
        with (WORK / "shuffled" / f"{seed}.csv").open("w", newline="") as file:
            csv.writer(file).writerows(
                [
                    ("case_id", "slide_id", "os_days", "os_event"),
                    *((row.case_id, row.slide_id, *swapped[row.case_id]) for row in rows),
                ]
            )
        splits = "splits = { scheme = 'kfold', folds = 2 }\n"
        tables += [
            cohort(f"c{seed}", "kidney", f"{seed}.csv"),
            experiment(f"shuffled_{seed}", f"c{seed}", SURVIVAL, splits),
        ]
    return tables, [MEANS]


def run_named(*offered):
    studies = {study.__name__: study for study in offered}
    if len(sys.argv) != 2 or sys.argv[1] not in studies:
        sys.exit(f"Name one of: {', '.join(studies)}")
    (folder := WORK / sys.argv[1]).mkdir(parents=True, exist_ok=True)
    tables, queries = studies[sys.argv[1]]()
    (folder / "study.toml").write_text("\n".join(tables))
    call(folder, "run")
    for query in queries:
        call(folder, "sql", query)


if __name__ == "__main__":
    run_named(survival, covariates, prognosis, regression, grade, batched, shuffled)
