"""One experiment's results, as its page and its paper both read them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import duckdb

from wsi_assets.doubts import marks_among
from wsi_assets.errors import agreeing, counted
from wsi_assets.objectives import quantity_of
from wsi_assets.reports.charts import OKABE_ITO, Exhibit
from wsi_assets.reports.citations import cite
from wsi_assets.reports.disclosure import public_group
from wsi_assets.reports.wording import Row, interval_of, listed, metric_name

_HELD_OUT: dict[object, str] = {
    "site": "Whole sites were held out.",
    "patient": "Patients were held out, but the model may have seen their sites.",
}
OF_SURVIVAL = re.compile(r"log_rank|hazard_ratio|median_follow_up|\w+_at_\d")
"""The metrics that have sentences and tables of their own."""
AGAINST_COVARIATES = """FROM model_comparisons WHERE baseline = experiment || '__covariates_only'
    ORDER BY experiment, part DESC, cohort"""
_HEADLINES = """FROM headline_metrics WHERE experiment = $experiment AND part IN ('test', 'external')
    AND patients NOT NULL  -- It is NULL while the statistics are stale.
    ORDER BY part DESC, cohort"""
OF_TEST_SET = "experiment = $experiment AND cohort = $cohort AND part = $part"
_POOLED = f"""FROM pooled_metrics LEFT JOIN (
        SELECT level, metric, count(value) AS folds, avg(value) AS fold_mean, stddev_samp(value) AS fold_sd
        FROM metric_values WHERE {OF_TEST_SET} GROUP BY ALL
    ) USING (level, metric)
    WHERE {OF_TEST_SET}
    ORDER BY metric <> $metric, NOT starts_with(metric, 'auc'),
        list_position($classes::VARCHAR[], metric[5:]) NULLS FIRST, metric,
        subgroup, starts_with(subgroup_value, '('), NOT starts_with(subgroup_value, 'up to '), subgroup_value"""
_BY_FOLD = f"FROM metric_values WHERE {OF_TEST_SET} AND level = $unit AND metric = $metric ORDER BY fold"
_BASELINES = """SELECT experiment, experiment[length($experiment) + 3:] AS suffix FROM experiments
    WHERE experiment IN ($experiment || '__image_only', $experiment || '__covariates_only')"""
_COMPARED_BY = """SELECT DISTINCT method FROM model_comparisons
    WHERE experiment = $experiment AND p_value NOT NULL ORDER BY 1"""
_TESTS = {
    "bootstrap": "a paired bootstrap within each fold",
    "delong": f"DeLong's test{cite('delong')} on a single test set",
}


@dataclass(frozen=True)
class Results:
    database: duckdb.DuckDBPyConnection
    study_folder: Path

    def rows(self, query: str, *parameters: object, **named: object) -> list[Row]:
        """Fill in each `?` or each `$name`. Names that the query does not use are ignored."""
        answer = self.database.execute(query, parameters or {key: named[key] for key in re.findall(r"\$(\w+)", query)})
        columns = [column[0] for column in answer.description]
        return [dict(zip(columns, row, strict=True)) for row in answer.fetchall()]


class Experiment:
    def __init__(self, results: Results, name: str, public: Mapping[str, set[str]] | None = None) -> None:
        """For a paper, `public` has the sheet's columns and values that may be printed."""
        self.results, self.name, self._public = results, name, public
        (self.row,) = results.rows("FROM experiments WHERE experiment = ?", name)
        self.quantity = quantity_of(self.row["task"])
        self.unit: str = self.row["unit"]
        self.metric: str = self.row["metric"]
        self.classes: list[str] = self.row["classes"]
        self.test_sets = [TestSet(self, headline) for headline in self.rows(_HEADLINES)]
        self.marks = marks_among(mark for test_set in self.test_sets for mark in test_set.marks)
        self.warnings = self.rows("FROM warnings WHERE subject = $experiment ORDER BY effect = 'inform', kind")
        self.flow = self.rows(
            "SELECT * EXCLUDE (experiment, key) FROM flow_counts WHERE experiment = $experiment ORDER BY step"
        )
        self.has_operating_point = bool(self.rows_of("operating_points"))

    def rows(self, query: str, **more: object) -> list[Row]:
        """The query may name any column of its row in `experiments`, as in `$experiment` or `$unit`."""
        return self.results.rows(query, **self.row | more)

    def rows_of(self, table: str) -> list[Row]:
        return self.rows(f"FROM {table} WHERE experiment = $experiment")

    def printable(self, column: str, value: str) -> str | None:
        """Return what a category or subgroup of the sheet's column is called, or None if it is left out."""
        if self._public is None:
            return value
        return public_group(value, self._public[column]) if column in self._public else None

    @cached_property
    def baselines(self) -> dict[str, "Experiment"]:
        """Those that its covariates add, by the end of their names."""
        names = self.rows(_BASELINES) if self.row["covariates"] else []
        return {row["suffix"]: Experiment(self.results, row["experiment"], self._public) for row in names}

    @property
    def methods(self) -> dict[str, str]:
        """Each paragraph, by its heading."""
        paragraphs = [one.partition(". ") for row in self.rows_of("methods") for one in row["text"].split("\n\n")]
        texts = {heading: text for heading, _, text in paragraphs}
        # What it is compared with depends on the rest of the study, of which its own report knows nothing.
        if tests := [_TESTS[row["method"]] for row in self.rows(_COMPARED_BY) if "Statistics" in texts]:
            texts["Statistics"] += (
                f" The model was compared with others on the patients that both tested, by {listed(tests, 'or')}. "
                f"Those p-values are also given adjusted by Holm's method{cite('holm')}."
            )
        return texts

    @property
    def scoring_model(self) -> str:
        """Say what scores new scans. For a sweep's best, that is not the folds whose results are reported."""
        members = [row["member"] for row in self.rows_of("selections") if row["deployed"]]
        return f"all folds of {members[0]} alone, and not each fold's choice" if members else "all its folds"

    @property
    def colour_order(self) -> list[str]:
        """The classes in the order of their colours, which are those of the cohort's page where possible."""
        labels = self.rows("SELECT DISTINCT label FROM slides WHERE cohort = $cohort AND label NOT NULL")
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
        self._pooled = self.rows(_POOLED)
        self.folds = self.rows(_BY_FOLD)
        self.headline = self.pooled()[experiment.metric]
        self.subgroups = [
            row | {"subgroup_value": name}
            for row in self._pooled
            if row["subgroup"] and (row["level"], row["metric"]) == (experiment.unit, experiment.metric)
            if (name := experiment.printable(row["subgroup"], row["subgroup_value"]))
        ]

    def rows(self, query: str) -> list[Row]:
        """Its own `$cohort` and `$part` join the experiment's parameters."""
        return self.experiment.rows(query, cohort=self.cohort, part=self.part)

    def pooled(self, level: str | None = None) -> dict[str, Row]:
        """Return each metric of everyone there, the headline first. The level is by default that of a bag."""
        level = level or self.experiment.unit
        return {row["metric"]: row for row in self._pooled if row["level"] == level and row["subgroup"] is None}

    def of_baseline(self, suffix: str) -> "TestSet | None":
        """Return the same patients as a baseline of the experiment's covariates predicts them, if it has one."""
        baseline = self.experiment.baselines.get(suffix)
        return next((own for own in baseline.test_sets if own.in_words == self.in_words), None) if baseline else None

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


def cautions(experiment: Experiment) -> Iterator[str]:
    folds = [row for test_set in experiment.test_sets for row in test_set.folds]
    if not folds:
        yield "It has no test results: it has not run since the study changed, or has no test set."
    if notes := [row["note"] for row in folds if row["value"] is None]:
        share = f"{len(notes)} of {counted(len(folds), 'test set')}"
        yield f"{share} {agreeing(len(notes), 'has', 'have')} no result. {' '.join(dict.fromkeys(notes))}"
    chosen = {row["member"] for row in experiment.rows_of("selections") if row["chosen"]}
    if experiment.row["selection"] == "best" and len(chosen) > 1:
        yield (
            "The folds chose different members, whose predictions may be on different scales. That can lower a pooled "
            "figure, so read the mean over folds beside it."
        )
