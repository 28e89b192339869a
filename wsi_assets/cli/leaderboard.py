"""The results that `wsi-assets run` ends with, in tables narrow enough for a terminal."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from wsi_assets.cli.printing import print_answer, say
from wsi_assets.doubts import Doubt
from wsi_assets.errors import some_of
from wsi_assets.plurals import counted
from wsi_assets.reports.covariate_verdict import AGAINST_COVARIATES, verdict
from wsi_assets.reports.wording import capitalised, metric_name
from wsi_assets.store.queries import ask, open_results
from wsi_assets.store.tables import Row

_CHOSEN = "SELECT DISTINCT experiment, member FROM selections WHERE deployed ORDER BY ALL"
_REVIEWED = """FROM reviewed_metrics SEMI JOIN headline_metrics USING (experiment, cohort, part, level, metric)
    WHERE corrected + unfit > 0 AND value NOT NULL ORDER BY experiment, part DESC, cohort"""
_HELD_OUT = {"site": "That is with whole sites held out.", "patient": "That is with patients held out, and not sites."}
_OF_AUC = ("auc_mean", "auc_sd", "balanced_accuracy", "pooled", "low", "high")
_OF_OTHER_METRICS = ("mean", "sd", "pooled", "low", "high")


def print_leaderboard(study_folder: Path, experiments: Collection[str]) -> None:
    def rows_of(query: str) -> list[Row]:
        columns, answer = ask(study_folder, query)
        rows = (dict(zip(columns, row, strict=True)) for row in answer)
        return [row for row in rows if row["experiment"] in experiments]

    with open_results(study_folder):  # The queries then share one DuckDB, which is slow to start.
        results, reviewed, chosen, compared = map(rows_of, ("leaderboard", _REVIEWED, _CHOSEN, AGAINST_COVARIATES))
    tables = defaultdict(list)
    for row in results:
        tables[row["metric"] or "auc", row["cohort"], row["part"]].append(row)
    for metric, cohort, part in sorted(tables, key=lambda table: table[0]):
        _print_table(metric, f"the {part} set of {cohort}", tables[metric, cohort, part])
    for row in reviewed:
        judged = f"the {row['part']} set of {row['cohort']} is judged by the sheet"
        say(f"{row['experiment']}: {judged}. As reviewed, which flatters, it gives {row['value']:.3f}.")
    for row in chosen:
        say(f"{row['experiment']}: its model is {row['member']}, the best on validation over all folds.")
    for row in compared:
        say(f"{row['experiment']}: {verdict(row)}")


def _print_table(metric: str, whom: str, rows: Sequence[Row]) -> None:
    """What all the rows share goes into the caption."""
    caption, columns = f"{capitalised(metric_name(metric))} on {whom}", ["experiment"]
    (folds, excluded), *others = {(row["folds"], row["excluded"]) for row in rows}
    if others or None in (folds, excluded):
        columns += ["folds", "excluded"]
    else:
        caption += f", over {counted(folds, 'fold')}, with {counted(excluded, 'slide')} excluded"
    held_out, *differing = {row["held_out"] for row in rows}
    columns += ["held_out"] if differing else []
    columns += ["validation"] if any(row["sweep"] for row in rows) else []
    columns += _OF_AUC if metric == "auc" else _OF_OTHER_METRICS
    print(f"\n{caption}:")
    # A heading of two lines takes half the width.
    headings = [name.replace("balanced_", "balanced\n") for name in columns]
    print_answer(headings, [[row[name] for name in columns] for row in rows], decimals=3)
    if not differing:
        print(_HELD_OUT[held_out or "patient"])
    marked = defaultdict(list)
    for row in rows:
        for kind in row["marks"] or ():
            marked[kind].append(row["experiment"])
    for kind, names in marked.items():
        print(f"Marked {kind} ({some_of(names)}): {Doubt.of(kind).message}")
