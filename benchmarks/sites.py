"""Measure what site-robust training gains at new sites, and costs at known ones: python benchmarks/sites.py NAME."""

import polars as pl
from common import DATA, WORK
from outcomes import FIVE_FOLDS, SURVIVAL, cohort, in_project, run_named

ORGANS = ("lung", "kidney")
BATCHED = "model = 'abmil'\ntraining = { recipe = 'batched' }\n"
WAYS = {"plain": "site_robust = false\n", "default": "", "reference": "site_reference = 'other'\n"}
FIGURES = [
    """SELECT experiment, held_out, metric, pooled, low, high, mean, sd FROM headline_metrics
        WHERE part = 'test' ORDER BY ALL""",
    "SELECT experiment, list(strength ORDER BY fold) AS strengths FROM site_maps GROUP BY ALL ORDER BY ALL",
]


def cohorts(*names):
    return [cohort(name, name, f"{DATA}/tcga-{name}/labels.csv") for name in (*names, "other")]


def each_way(name, of, settings, ways=WAYS):
    return [f"[experiments.{name}_{way}]\ncohort = '{of}'\n{settings}{own}" for way, own in ways.items()]


def unseen():
    """In the control, the reference's patients swap sites within their cancer."""
    sheet = pl.read_csv(DATA / "tcga-other/labels.csv", infer_schema=False)
    shuffled = sheet.with_columns(pl.col("site").shuffle(seed=0).over("label"))
    shuffled.rename({"site": "drawn"}).write_csv(WORK / "unseen/shuffled.csv")
    control = cohort("shuffled", "other", "shuffled.csv") + "columns = { site = 'drawn' }\n"
    ways = WAYS | {"shuffled": "site_reference = 'shuffled'\n"}
    return [*cohorts(*ORGANS), control, *(one for of in ORGANS for one in each_way(of, of, BATCHED, ways))], FIGURES


def shared():
    return [*cohorts(*ORGANS), *(one for of in ORGANS for one in each_way(of, of, BATCHED + FIVE_FOLDS))], FIGURES


def tenth():
    tenth = BATCHED + "label_fraction = 0.1\n"
    return [*cohorts(*ORGANS), *(one for of in ORGANS for one in each_way(of, of, tenth))], FIGURES


def clam():
    return [*cohorts("lung"), *each_way("lung", "lung", "", {way: WAYS[way] for way in ("plain", "default")})], FIGURES


def tasks():
    in_kirc = BATCHED + in_project("kirc")
    survival = each_way("survival", "kirc", in_kirc + SURVIVAL)
    number = each_way("leukocytes", "kirc", in_kirc + "task = 'regression'\ntarget = 'leukocyte_fraction'\n")
    return [*cohorts(), cohort("kirc", "kidney"), *survival, *number], FIGURES


if __name__ == "__main__":
    run_named(unseen, shared, tenth, clam, tasks)
