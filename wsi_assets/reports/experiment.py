"""One experiment's results, as its page and its paper both read them, and those results in sentences."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import duckdb

from wsi_assets.doubts import marks_among
from wsi_assets.errors import agreeing, counted
from wsi_assets.evaluation.judging import RATES
from wsi_assets.objectives import quantity_of
from wsi_assets.reports.charts import OKABE_ITO, Exhibit
from wsi_assets.reports.disclosure import public_group
from wsi_assets.reports.wording import Row, fetch_rows, interval_of, listed, metric_name, number, p_is

_HELD_OUT: dict[object, str] = {
    "site": "Whole sites were held out.",
    "patient": "Patients were held out, but the model may have seen their sites.",
}
AGAINST_COVARIATES = """FROM model_comparisons WHERE baseline = experiment || '__covariates_only'
    ORDER BY experiment, part DESC, cohort"""
_MOST_IN_A_SENTENCE = 8
_HEADLINES = "FROM headline_metrics WHERE experiment = $1 AND part IN ('test', 'external') ORDER BY part DESC, cohort"
_POOLED = """FROM pooled_metrics LEFT JOIN (
        SELECT cohort, part, level, metric, count(value) AS folds, avg(value) AS fold_mean,
            stddev_samp(value) AS fold_sd
        FROM metric_values WHERE experiment = $1 GROUP BY ALL
    ) USING (cohort, part, level, metric)
    WHERE experiment = $1 AND cohort = $2 AND part = $3
    ORDER BY metric <> $4, NOT starts_with(metric, 'auc'), list_position($5::VARCHAR[], metric[5:]) NULLS FIRST, metric,
        subgroup, starts_with(subgroup_value, '('), NOT starts_with(subgroup_value, 'up to '), subgroup_value"""
_SEVERAL_CHOSEN = "SELECT 1 FROM selections WHERE experiment = $1 AND chosen HAVING count(DISTINCT member) > 1"
_AS_REVIEWED = """FROM reviewed_metrics WHERE value NOT NULL AND corrected + unfit > 0
    AND experiment = $1 AND cohort = $2 AND part = $3 AND level = $4 AND metric = $5"""
_COVERED = """SELECT avg((observed BETWEEN low AND high)::INTEGER) AS share FROM outcome_predictions
    WHERE experiment = $1 AND cohort = $2 AND part = $3 HAVING share NOT NULL"""


@dataclass(frozen=True)
class Results:
    database: duckdb.DuckDBPyConnection
    study_folder: Path

    def rows(self, query: str, *parameters: object) -> list[Row]:
        return fetch_rows(self.database.execute(query, parameters))


class Experiment:
    def __init__(self, results: Results, row: Row, public: Mapping[str, set[str]] | None = None) -> None:
        """`row` is from the table `experiments`. For a paper, `public` has the columns and values that it may print."""
        self.results, self.row, self._public = results, row, public
        self.name: str = row["experiment"]
        self.quantity = quantity_of(row["task"])
        self.unit: str = row["unit"]
        self.metric: str = row["metric"]
        self.classes: list[str] = row["classes"]
        self.test_sets = [TestSet(self, headline) for headline in self.rows(_HEADLINES)]
        self.marks = marks_among(mark for test_set in self.test_sets for mark in test_set.marks)

    def rows(self, query: str, *parameters: object) -> list[Row]:
        """In the query, `$1` is the experiment's name."""
        return self.results.rows(query, self.name, *parameters)

    def printable(self, column: str, value: str) -> str | None:
        """Return what a category or subgroup of the sheet's column is called, or None if it is left out."""
        if self._public is None:
            return value
        return public_group(value, self._public[column]) if column in self._public else None

    @cached_property
    def by_fold(self) -> list[Row]:
        """The headline metric on each fold's held-out patients."""
        return self.rows(
            """FROM metric_values WHERE experiment = $1 AND level = $2 AND metric = $3 AND part IN ('test', 'external')
            ORDER BY part DESC, cohort, fold""",
            *(self.unit, self.metric),
        )

    @cached_property
    def comparisons(self) -> list[Row]:
        return self.rows(
            """FROM model_comparisons
            LEFT JOIN (SELECT experiment AS baseline, cohort, marks FROM experiment_cohorts) USING (baseline, cohort)
            WHERE experiment = $1 ORDER BY part DESC, cohort, baseline"""
        )

    @cached_property
    def operating_points(self) -> list[Row]:
        return self.rows("FROM operating_points WHERE experiment = $1 ORDER BY fold")

    @cached_property
    def scoring_model(self) -> str:
        """Say what scores new scans. For a sweep's best, that is not the folds whose results are reported."""
        members = self.rows("SELECT DISTINCT member FROM selections WHERE experiment = $1 AND deployed")
        return f"all folds of {members[0]['member']} alone, and not each fold's choice" if members else "all its folds"

    @cached_property
    def warnings(self) -> list[Row]:
        return self.rows("FROM warnings WHERE subject = $1 ORDER BY effect = 'inform', kind")

    @cached_property
    def methods(self) -> str:
        return "".join(row["text"] for row in self.rows("FROM methods WHERE experiment = $1"))

    @cached_property
    def flow(self) -> list[Row]:
        return self.rows("SELECT * EXCLUDE (experiment, key) FROM flow_counts WHERE experiment = $1 ORDER BY step")

    @cached_property
    def colour_order(self) -> list[str]:
        """The classes in the order of their colours, which are those of the cohort's page where possible."""
        labels = self.results.rows(
            "SELECT DISTINCT label FROM slides WHERE cohort = ? AND label NOT NULL", self.row["cohort"]
        )
        names = {row["label"] for row in labels}
        return sorted(names if names.issuperset(self.classes) and len(names) <= len(OKABE_ITO) else self.classes)


class TestSet:
    """Held-out patients: the test sets of the experiment's own cohort, or an external cohort."""

    def __init__(self, experiment: Experiment, headline: Row) -> None:
        """`headline` is its row of `headline_metrics`."""
        self.experiment, self.cohort, self.part = experiment, headline["cohort"], headline["part"]
        self.marks = marks_among(headline["marks"] or ())
        self.held_out = _HELD_OUT.get(headline["held_out"], "")
        self.in_words = f"the {'test sets of' if self.part == 'test' else 'external cohort'} {self.cohort}"
        self._pooled = self.rows(_POOLED, experiment.metric, experiment.classes)
        self.headline = self.pooled()[experiment.metric]
        self.subgroups = [
            row | {"subgroup_value": name}
            for row in self._pooled
            if row["subgroup"] and (row["level"], row["metric"]) == (experiment.unit, experiment.metric)
            if (name := experiment.printable(row["subgroup"], row["subgroup_value"]))
        ]

    def rows(self, query: str, *parameters: object) -> list[Row]:
        """In the query, `$1`, `$2` and `$3` are the experiment, the cohort and the part."""
        return self.experiment.rows(query, self.cohort, self.part, *parameters)

    def predictions(self, *kinds: str) -> list[Row]:
        """Return those of the bags whose outcome is known, in an order that says nothing of their ids."""
        return self.rows(
            """FROM all_predictions WHERE experiment = $1 AND cohort = $2 AND part = $3 AND level = $4 AND kind IN $5
            AND (label NOT NULL OR observed NOT NULL) ORDER BY observed, value, probabilities, label""",
            *(self.experiment.unit, kinds),
        )

    def among(self, rows: Sequence[Row]) -> list[Row]:
        return [row for row in rows if (row["cohort"], row["part"]) == (self.cohort, self.part)]

    def pooled(self, level: str | None = None) -> dict[str, Row]:
        """Return each metric of everyone there, the headline first. The level is by default that of a bag."""
        level = level or self.experiment.unit
        return {row["metric"]: row for row in self._pooled if row["level"] == level and row["subgroup"] is None}

    def whose(self, count: int, unit: str) -> str:
        return f"{counted(count, unit)} in {self.in_words}, each counted once"

    def labelled(self, exhibit: Exhibit) -> Exhibit:
        """Say which test set the exhibit is of, what was held out, and what marks it."""
        return replace(
            exhibit,
            name=f"{exhibit.name}_{'test' if self.part == 'test' else f'external_{self.cohort}'}",
            title=f"{exhibit.title}: {self.cohort} ({self.part})",
            caption=f"{exhibit.caption} {self.held_out}",
            marks=self.marks,
        )


def against_covariates(row: Row) -> str:
    """Say whether the image adds to the covariates. `row` is from `AGAINST_COVARIATES`."""
    patients = counted(row["patients"], f"{row['part']} patient")
    where, metric = f"On {patients} of {row['cohort']}", metric_name(row["metric"])
    if row["difference"] == 0:
        return f"{where}, the image is not shown to add to the covariates: {metric} does not change."
    if row["low"] is None:
        return f"{where}, whether the image adds to the covariates cannot be judged. {row['note']}"
    effect = "adds to" if row["low"] > 0 else "takes from" if row["high"] < 0 else "is not shown to add to"
    change = interval_of(row, "difference", signed=True)
    return f"{where}, the image {effect} the covariates: {metric} changes by {change}."


def result_paragraphs(experiment: Experiment) -> list[str]:
    return [" ".join(_results(test_set)) for test_set in experiment.test_sets]


def cautions(experiment: Experiment) -> Iterator[str]:
    if not experiment.by_fold:
        yield "It has no test results: it has not run since the study changed, or has no test set."
    if notes := [row["note"] for row in experiment.by_fold if row["value"] is None]:
        share = f"{len(notes)} of {counted(len(experiment.by_fold), 'test set')}"
        yield f"{share} {agreeing(len(notes), 'has', 'have')} no result. {' '.join(dict.fromkeys(notes))}"
    if experiment.row["selection"] == "best" and experiment.rows(_SEVERAL_CHOSEN):
        yield (
            "The folds chose different members, whose predictions may be on different scales. That can lower a pooled "
            "figure, so read the mean over folds beside it."
        )


def _results(test_set: TestSet) -> Iterator[str]:
    experiment, headline, unit = test_set.experiment, test_set.headline, test_set.experiment.unit
    where = f"Among {counted(headline['patients'], 'patient')} in {test_set.in_words}"
    if headline["value"] is None:
        yield f"{where}, {_the(experiment.metric)} could not be measured. {headline['note']}"
        return
    yield f"{where}, {_the(experiment.metric)} by {unit} was {interval_of(headline)}."
    if headline["low"] is None and headline["note"]:
        yield headline["note"]
    for row in test_set.rows(_AS_REVIEWED, unit, experiment.metric):
        yield (
            f"That is by the sheet. With {counted(row['corrected'], 'label')} corrected and "
            f"{counted(row['unfit'], unit)} ruled out in a review, which flatters, it was {interval_of(row)}."
        )
    if headline["fold_sd"] is not None:
        mean, sd = number(headline["fold_mean"]), number(headline["fold_sd"])
        yield f"Over {headline['folds']} folds its mean was {mean}, with a standard deviation of {sd}."
    by_patient = test_set.pooled("patient")
    if unit == "slide" and by_patient[experiment.metric]["value"] is not None:
        yield f"By patient it was {interval_of(by_patient[experiment.metric])}."
    yield test_set.held_out
    if marks := test_set.marks:
        yield f"These results carry {counted(len(marks), 'mark')}. {' '.join(mark.message for mark in marks)}"
    others = {name: row for name, row in test_set.pooled().items() if row is not headline and row["value"] is not None}
    if rates := {name: others.pop(name) for name in RATES if name in others}:
        rule = "At the operating point" if experiment.operating_points else "With the likelier class as the prediction"
        yield f"{rule}, and by {unit}, {_all(rates, experiment.classes)}."
    yield from _other_metrics(others, unit)
    for row in test_set.rows(_COVERED):
        yield f"The folds' conformal intervals held the observed value in {row['share']:.0%} of their predictions."
    if test := by_patient.get("log_rank_p"):
        yield f"The log-rank test of high against low risk gave {p_is(test['value'])}."
    compared = test_set.among(experiment.comparisons)
    yield from (against_covariates(row) for row in compared if row["baseline"] == f"{experiment.name}__covariates_only")
    pairs = max((row["comparisons"] or 0 for row in compared), default=0)
    if pairs > 1:
        yield f"The study tested {pairs:,} pairs of experiments here, so the table of them adjusts its p-values."


def _other_metrics(metrics: dict[str, Row], unit: str) -> Iterator[str]:
    known = {name: row for name, row in metrics.items() if "log_rank" not in name}
    of_classes = {name.removeprefix("auc:"): known.pop(name) for name in list(known) if name.startswith("auc:")}
    if known:
        yield f"By {unit}, {_all(known)}."
    if len(of_classes) > _MOST_IN_A_SENTENCE:
        values = [row["value"] for row in of_classes.values()]
        yield f"Against the rest, the classes' AUCs ran from {number(min(values))} to {number(max(values))}."
    elif of_classes:
        aucs = listed(f"{interval_of(row)} for {name}" for name, row in of_classes.items())
        yield f"Against the rest, the AUC was {aucs}."


def _all(metrics: dict[str, Row], classes: Sequence[str] = ()) -> str:
    return listed(f"{_the(name, classes)} was {interval_of(row)}" for name, row in metrics.items())


def _the(metric: str, classes: Sequence[str] = ()) -> str:
    name = metric_name(metric, classes)
    return name if name.partition(" ")[0].endswith("'s") or metric == "r2" else f"the {name}"
