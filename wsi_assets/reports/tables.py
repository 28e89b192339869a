"""The tables of an experiment's results, for its page and its paper."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from wsi_assets.doubts import Doubt
from wsi_assets.evaluation.bootstrap import RESAMPLES
from wsi_assets.reports.citations import cite
from wsi_assets.reports.experiment import Experiment
from wsi_assets.reports.rows import Row
from wsi_assets.reports.wording import capitalised, metric_name

_OF_A_POINT = ("fold", "aim", "target", "threshold", "positives", "negatives")
_TESTS = {"bootstrap": "paired bootstrap", "delong": "paired DeLong"}
_COVERAGE = {
    None: " Coverage is the share of labels in their prediction set.",
    "value": " Coverage is the share of values within their interval.",
    "risk": "",
}
_COEFFICIENTS = {None: "Changes in the logit", "value": "Changes in the outcome", "risk": "Log hazard ratios"}


@dataclass(frozen=True)
class Table:
    name: str
    """Of its file in the paper."""
    title: str
    caption: str
    rows: Sequence[Row]
    marks: Sequence[Doubt] = ()
    """Those of any cohort whose results it holds."""

    def __bool__(self) -> bool:
        return bool(self.rows)


def result_tables(experiment: Experiment) -> list[Table]:
    tables = [*_pooled(experiment), _by_fold(experiment), _subgroups(experiment), _comparisons(experiment)]
    return [_marked(experiment, table) for table in (*tables, *_queried(experiment)) if table]


def flow_table(experiment: Experiment) -> Table:
    words = {"excluded": "left out, {}", "outcome": "analysed: {}"}
    rows = [
        {"cohort": step["cohort"], "step": words.get(step["kind"], "{}").format(step["reason"])}
        | {name: step[name] for name in ("slides", "patients")}
        for step in experiment.flow
    ]
    return Table("flow", "Flow of slides and patients", "A patient is left out with their last slide.", rows)


def _marked(experiment: Experiment, table: Table) -> Table:
    """A table that names no cohort is of the experiment's own. That of an external one is named after it."""
    cohorts = {row.get("cohort", experiment.row["cohort"]) for row in table.rows}
    places = [place for place in experiment.places if table.name == f"performance_{place.suffix}"]
    return replace(
        table, marks=experiment.marks(*places or (one for one in experiment.places if one.cohort in cohorts))
    )


def _estimate(row: Row, value: str = "value") -> Row:
    return {"patients": row["patients"], value: row[value], "CI low": row["low"], "CI high": row["high"]}


def _pooled(experiment: Experiment) -> Iterator[Table]:
    for place in experiment.places:
        rows = [
            {"measure": capitalised(metric_name(metric, experiment.classes)), "by": level}
            | _estimate(row)
            | {"mean of folds": row["fold_mean"], "SD of folds": row["fold_sd"], "note": row["note"]}
            for level in dict.fromkeys((experiment.unit, "patient"))
            for metric, row in experiment.pooled(place, level).items()
            if not metric.startswith("log_rank")
        ]
        excluded = experiment.pooled(place)[experiment.metric]["excluded"]
        unusable = f" Unusable slides, which are left out: {excluded:,}." if excluded else ""
        caption = f"All folds' predictions for {place.in_words}, pooled, with 95% intervals. "
        caption += experiment.held_out(place) + unusable
        yield Table(f"performance_{place.suffix}", f"Performance: {place}", caption, rows)


def _by_fold(experiment: Experiment) -> Table:
    rows = [
        {name: row[name] for name in ("cohort", "part", "fold")} | _estimate(row) | {"note": row["note"]}
        for row in experiment.by_fold
    ]
    title = f"{capitalised(metric_name(experiment.metric))} of each fold"
    return Table("folds", title, f"By {experiment.unit}, with 95% intervals.", rows)


def _subgroups(experiment: Experiment) -> Table:
    rows = [
        place._asdict()
        | {"column": row["subgroup"], "group": row["subgroup_value"]}
        | _estimate(row)
        | {"note": row["note"]}
        for place in experiment.places
        for row in experiment.subgroups(place)
    ]
    caption = f"By {experiment.unit}, with 95% intervals, which do not allow for the number of groups."
    return Table("subgroups", f"{capitalised(metric_name(experiment.metric))} in subgroups", caption, rows)


def _comparisons(experiment: Experiment) -> Table:
    rows = [
        {"against": row["baseline"], "cohort": row["cohort"], "part": row["part"]}
        | _estimate(row, "difference")
        | {"p": row["p_value"], "p, Holm": row["p_holm"], "of comparisons": row["comparisons"]}
        | {
            "test": _TESTS.get(row["method"]),
            "the other's marks": " ".join(row["marks"] or ()) or None,
            "note": row["note"],
        }
        for row in experiment.comparisons
    ]
    caption = (
        f"This experiment's {metric_name(experiment.metric)} minus the other's, by patient and within folds, on the "
        "patients that both tested. The intervals and the plain p allow for one comparison. The other p is "
        f"adjusted by Holm's method{cite('holm')} for all comparisons of this outcome in that cohort. "
        f"A bootstrap's p cannot fall below {2 / RESAMPLES:g}."
    )
    return Table("comparisons", "Against other experiments", caption, rows)


def _queried(experiment: Experiment) -> Iterator[Table]:
    reviewed = experiment.rows(
        """SELECT cohort, part, level AS "by", metric AS measure, patients, corrected, unfit, value,
            low AS "CI low", high AS "CI high", note
        FROM reviewed_metrics WHERE experiment = $1 AND level IN ($2, 'patient')
        ORDER BY part DESC, cohort, level DESC, metric <> $3, metric""",
        experiment.unit,
        experiment.metric,
    )
    yield Table(
        "reviewed",
        "Performance as reviewed",
        "The same predictions, with the labels that reviewers corrected and without the slides that they ruled out. "
        "They saw the predictions, so this flatters the model.",
        [row | {"measure": capitalised(metric_name(row["measure"], experiment.classes))} for row in reviewed],
    )
    yield Table(
        "operating_points",
        "Operating points",
        f"Each fold's threshold on its probability of {''.join(experiment.classes[1:])}, which is the positive class, "
        "and the validation patients that it had for setting it.",
        [{name: point[name] for name in _OF_A_POINT} for point in experiment.operating_points],
    )
    yield Table(
        "selection",
        "Choice within each fold",
        f"Each member's {metric_name(experiment.metric)} and loss on the fold's validation {experiment.unit}s.",
        experiment.rows(
            """SELECT fold, member, validation, validation_loss AS loss, CASE WHEN chosen THEN 'yes' END AS chosen
            FROM selections WHERE experiment = $1 AND validation_loss NOT NULL ORDER BY fold, validation DESC, loss"""
        ),
    )
    yield Table(
        "coefficients",
        "Coefficients of the covariates' model",
        f"{_COEFFICIENTS[experiment.quantity]}, for one unit of a number, or for a category "
        "against the commonest, which has no row. The image's unit is that of its own prediction, and 0 means that a "
        "fold left it out. The figures are over folds, which share patients, and give no interval.",
        experiment.rows(
            """SELECT term, output, count(*) AS folds, avg(coefficient) AS mean, stddev_samp(coefficient) AS "SD",
                min(coefficient) AS lowest, max(coefficient) AS highest
            FROM covariate_effects WHERE experiment = $1 AND NOT list_contains($2, split_part(term, ' = ', 1))
            GROUP BY term, output ORDER BY starts_with(term, 'image'), term, output""",
            experiment.withheld,
        ),
    )
    yield Table(
        "trust",
        f"{'Calibration and novelty' if experiment.classes else 'Novelty'} in external cohorts",
        f"By slide, of the model that scores new scans: {experiment.scoring_model}." + _COVERAGE[experiment.quantity],
        experiment.rows(
            "SELECT * EXCLUDE (experiment, seen_patients, key) FROM trust_metrics WHERE experiment = $1 ORDER BY cohort"
        ),
    )
    yield Table(
        "nearest_neighbours",
        "Nearest neighbours",
        "The features alone, by a vote of training patches. Each figure is a mean over folds.",
        experiment.rows(
            """SELECT cohort, part, level AS "by", avg(accuracy) AS accuracy,
                avg(balanced_accuracy) AS balanced_accuracy, avg(auc) AS "AUC"
            FROM knn_metrics WHERE experiment = $1 AND part <> 'val'
            GROUP BY cohort, part, level ORDER BY cohort, part, level = 'patient', level"""
        ),
    )
    yield Table(
        "annotations",
        "Heatmaps against annotations",
        "Each figure is a mean over slides.",
        experiment.rows(
            """SELECT cohort, part, annotator, count(*) AS slides, avg(threshold) AS threshold,
                avg(dice) AS "Dice", avg(iou) AS "IoU", avg(kappa) AS kappa
            FROM annotation_metrics WHERE experiment = $1 GROUP BY ALL ORDER BY ALL"""
        ),
    )
