"""A synthetic cohort of bags in which one feature carries a patient's survival, level and grade."""

import csv

import numpy as np
import torch
from lifelines.utils.concordance import _concordance_summary_statistics

from wsi_assets_tests.support.studies import StudyFolder

COHORT = '[cohorts.main]\nlabels = "labels.csv"\nfeatures = "bags"\n'
SURVIVAL = 'task = "survival"\ntime = "days"\nevent = "died"\n'
REGRESSION = 'task = "regression"\ntarget = "level"\n'
ORDINAL = 'task = "ordinal"\ntarget = "grade"\n'


def experiment(
    name, task, more="", *, model="abmil", training="max_epochs = 6, hidden_width = 16, learning_rate = 1e-2"
):
    splits = "" if "splits" in more else 'splits = { scheme = "kfold", folds = 2 }\n'
    head = f'\n[experiments.{name}]\ncohort = "main"\nmodel = "{model}"\n'
    return f"{head}{task}{splits}training = {{ {training} }}\n{more}\n"


def bag_of(severity, seed=0):
    bag = torch.randn(8 + seed % 9, 6, generator=torch.Generator().manual_seed(seed))
    bag[:, 0] += 2 * severity
    return bag


def write_outcome_cohort(study, *, patients=120, first=0, sheet="labels.csv"):
    """Every fifth patient has two slides. Age bears on survival, apart from the image."""
    rng, rows = np.random.default_rng(first), []
    (study / "bags").mkdir(exist_ok=True)
    for number in range(first, first + patients):
        severity, age = rng.normal(), round(rng.uniform(40, 80))
        death, lost = rng.exponential(500 * np.exp(-1.5 * severity - (age - 60) / 15)), rng.exponential(1500)
        patient = {
            "days": round(min(death, lost)),
            "died": int(death < lost),
            "level": round(100 + 10 * severity + rng.normal(0, 3), 2),
            "grade": f"G{np.digitize(severity, [-0.5, 0.5]) + 8}",
            "age": age,
            "sex": "fm"[number % 2],
        }
        for slide in "ab"[: 1 + (number % 5 == 0)]:
            torch.save(bag_of(severity, 2 * number + (slide == "b")), study / f"bags/s{number}{slide}.pt")
            rows.append({"case_id": f"p{number}", "slide_id": f"s{number}{slide}", **patient})
    write_rows(study / sheet, rows)
    return rows


def c_index_within_folds(rows):
    """Sum the pairs that lifelines counts in each fold. A row holds a fold, a time, a risk and an event."""
    folds, times, risks, events = np.array(list(rows), float).T
    each = (folds == fold for fold in set(folds))
    right, tied, pairs = np.sum(
        [_concordance_summary_statistics(times[own], -risks[own], events[own]) for own in each], 0
    )
    return (right + tied / 2) / pairs


def write_rows(path, rows, **dialect):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), **dialect)
        writer.writeheader()
        writer.writerows(rows)


def make_outcome_study(folder, experiments, **cohort):
    study = StudyFolder(folder)
    study.rows = write_outcome_cohort(study, **cohort)
    (study / "study.toml").write_text(COHORT + experiments)
    return study
