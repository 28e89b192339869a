"""How often intervals cover the truth and claims are false, in simulations: python benchmarks/intervals.py NAME."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
from wsi_assets_tests.support.simulated_folds import TASKS, trial_of_image
from wsi_assets_tests.support.simulated_predictions import shares, trial_of_auc, trial_of_c_index, true_c_index
from wsi_assets_tests.support.simulated_sites import trial_of_sites


def show(name, trial, *settings, sets):
    found = ", ".join(f"{what} {share:.1%}" for what, share in shares(trial, *settings, sets=sets).items())
    print(f"{name}: {found}", flush=True)


def coverage():
    for auc in (0.7, 0.85, 0.95):
        show(f"AUC {auc}", trial_of_auc, auc, sets=400)
    show(f"C-index {(truth := true_c_index()):.3f}", trial_of_c_index, truth, sets=400)


def rare():
    for positives in (5, 10, 20):
        for auc in (0.5, 0.9):
            show(f"{positives} positives of 430, AUC {auc}", trial_of_auc, auc, 430, positives, sets=200)


def images():
    for task in TASKS:
        for by_site in (False, True) if task in {"survival", "classes"} else (False,):
            name = f"{task}, by {'site' if by_site else 'patient'}"
            show(f"{name}, useless", trial_of_image, task, 0, by_site, sets=200)
            show(f"{name}, useful", trial_of_image, task, 1.5, by_site, sets=40)


def sites():
    for count in (10, 20, 60):
        for kind, one_class_each in (("mixed classes", False), ("one class each", True)):
            show(f"{count} sites of {kind}", trial_of_sites, count, one_class_each, sets=200)


studies = {study.__name__: study for study in (coverage, rare, images, sites)}
if len(sys.argv) != 2 or sys.argv[1] not in studies:
    sys.exit(f"Name one of: {', '.join(studies)}")
studies[sys.argv[1]]()
