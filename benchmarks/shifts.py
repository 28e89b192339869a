"""How soon an inbox notices a new site, and how often it gives a false alarm. See docs/results.md.

Each of five folds holds out a fifth of the sites, and a quarter of the other sites' patients. The rest are the
training data. Streams of held-out scans then go through the product's own test, one scan at a time.

`python benchmarks/shifts.py other` runs on the cancers of tcga-other, by which the test was designed.
"""

import sys
from collections import defaultdict

import numpy as np
import polars as pl
import torch
from common import DATA

from wsi_assets.cohorts.likeness import narrowed
from wsi_assets.scoring.shift import WINDOW, Reference

FOLDS, STREAMS, DRAWS = 5, 8, 10
DESIGN = ["COAD READ STAD", "LGG GBM", "HNSC CESC ESCA", "BLCA PRAD UCEC", "LIHC PAAD CHOL", "SKCM SARC THCA"]
random = np.random.default_rng(0)


def read(folder):
    sheet = pl.read_csv(DATA / folder / "labels.csv", infer_schema=False)
    bags = (torch.load(DATA / folder / "pt_files" / f"{name}.pt", weights_only=True) for name in sheet["slide_id"])
    return sheet.with_columns(sketch=narrowed(np.array([bag.double().mean(dim=0).numpy() for bag in bags])))


def shuffled(rows):
    return rows[random.permutation(len(rows))]


def one_each(rows):
    return shuffled(rows).unique("case_id", keep="first", maintain_order=True)


def sketches(*parts):
    return np.vstack([part["sketch"].to_numpy() for part in parts])


def watch(reference, stream, *, knows_cases=False):
    """Return whether the inbox is shifted after each scan. It is slower to say so if cases are unknown."""
    states = [False]
    for end in range(1, len(stream) + 1):
        latest = stream[max(0, end - WINDOW) : end]
        states.append(reference.judge(latest, was_shifted=states[-1], knows_cases=knows_cases).shifted)
    return np.array(states[1:])


def alarms(reference, stream, *, knows_cases=True):
    """Return, for each scan, whether a shift starts with it."""
    return np.diff(watch(reference, stream, knows_cases=knows_cases).astype(int), prepend=0) > 0


def measure(slides, most_patients=None):
    found, sites = defaultdict(list), random.permutation(slides["site"].unique().sort().to_numpy())
    for fold in range(FOLDS):
        is_new = pl.col("site").is_in(sites[fold::FOLDS].tolist())
        patients = one_each(slides.remove(is_new))
        known, training = patients[: len(patients) // 4], patients[len(patients) // 4 :][:most_patients]
        reference = Reference.fit(sketches(training), training["label"].to_list(), training["site"].to_list())
        for _ in range(STREAMS):
            found["mix"] += [*alarms(reference, sketches(shuffled(known)))]
            for own in shuffled(known).partition_by("label"):
                found["one class"] += [*alarms(reference, sketches(own))]
            every_slide = shuffled(known).select("case_id").join(slides, "case_id", maintain_order="left")
            found["every slide, cases unknown"] += [*alarms(reference, sketches(every_slide), knows_cases=False)]
        found["site after site"] += [*alarms(reference, sketches(known.sort("site")))]
        new_sites = slides.filter(is_new).partition_by("site")
        for site in (own for own in new_sites if own["case_id"].n_unique() >= WINDOW for _ in range(DRAWS)):
            new, before = one_each(site), shuffled(known)[:WINDOW]
            found["new site"].append(watch(reference, sketches(new[:WINDOW])).any())
            after_known = watch(reference, sketches(before, new[:WINDOW]))
            found["new site, after known ones"].append(after_known[WINDOW:].any())
            if len(new) >= WINDOW + 10:
                baseline = Reference.fit(reference.without_kinds(sketches(new[:WINDOW])), [None] * WINDOW)
                found["its own baseline"] += [*alarms(baseline, reference.without_kinds(sketches(new[WINDOW:])))]
                for other in (own for own in new_sites if own["site"][0] != site["site"][0]):
                    if len(other := one_each(other)) >= WINDOW:
                        stream = reference.without_kinds(sketches(other[:WINDOW]))
                        found["new site, after a baseline"].append(watch(baseline, stream).any())
    return found


def show(name, *results):
    print(name)
    for what in sorted({what for found in results for what in found}, key=lambda what: ("new" not in what, what)):
        own = [one for found in results for one in found[what]]
        if what.startswith("new"):
            print(f"  {what}: {np.mean(own):.1%} of {len(own)} streams flagged within {WINDOW} scans")
        else:
            print(f"  {what}: {1000 * np.mean(own):.2f} false alarms in 1,000 scans ({sum(own)} in {len(own):,})")


if __name__ == "__main__":
    if sys.argv[1:] == ["other"]:
        other = read("tcga-other")
        cohorts = {"other": [other.filter(pl.col("label").is_in(names.split())) for names in DESIGN]}
    else:
        cohorts = {name: [read(f"tcga-{name}")] for name in ("lung", "kidney")}
    for name, parts in cohorts.items():
        show(name, *map(measure, parts))
        show(f"{name}, with 40 training patients", *(measure(part, 40) for part in parts))
