"""One experiment's results, as its page and its paper both read them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import duckdb

from wsi_assets.errors import agreeing, counted
from wsi_assets.objectives import quantity_of
from wsi_assets.reports.charts import OKABE_ITO, Exhibit
from wsi_assets.reports.citations import cite
from wsi_assets.reports.disclosure import public_group
from wsi_assets.reports.wording import Row, interval_of, listed, marks_of, metric_name

AGAINST_COVARIATES = """FROM model_comparisons WHERE baseline = experiment || '__covariates_only'
    ORDER BY experiment, part DESC, cohort"""
_HELD_OUT = {
    "site": "Whole sites were held out.",
    "patient": "Patients were held out, but the model may have seen their sites.",
}
_WITH_FOLDS = """pooled_metrics LEFT JOIN (
        SELECT experiment, cohort, part, level, metric,
            count(value) AS folds, avg(value) AS fold_mean, stddev_samp(value) AS fold_sd
        FROM metric_values GROUP BY ALL
    ) USING (experiment, cohort, part, level, metric)"""
_HEADLINE_FIRST = """ORDER BY metric <> $metric, NOT starts_with(metric, 'auc'),
    list_position($classes::VARCHAR[], metric[5:]) NULLS FIRST, metric,
    subgroup, starts_with(subgroup_value, '('), NOT starts_with(subgroup_value, 'up to '), subgroup_value"""
_BASELINES = """SELECT experiment, experiment[length($experiment) + 3:] AS suffix FROM experiments
    WHERE experiment IN ($experiment || '__image_only', $experiment || '__covariates_only') ORDER BY suffix DESC"""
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
        # The patients are NULL while the statistics are stale.
        tested = "AND part IN ('test', 'external') AND patients NOT NULL ORDER BY part DESC, cohort"
        headlines = self.rows_of("headline_metrics", tested)
        self.test_sets, self.marks = [TestSet(self, headline) for headline in headlines], marks_of(headlines)
        self.warnings = self.rows("FROM warnings WHERE subject = $experiment ORDER BY effect = 'inform', kind")
        self.selections = self.rows_of("selections") if self.row["selection"] else []
        self.has_operating_point = bool(self.rows_of("operating_points"))

    def rows(self, query: str, **more: object) -> list[Row]:
        """The query may name any column of its row in `experiments`, as in `$experiment` or `$unit`."""
        return self.results.rows(query, **self.row | more)

    def rows_of(self, table: str, rest: str = "", **more: object) -> list[Row]:
        """Return its own rows. The `rest` of the query may add conditions and an order."""
        return self.rows(f"FROM {table} WHERE experiment = $experiment {rest}", **more)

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

    @cached_property
    def methods(self) -> dict[str, str]:
        """Each paragraph, by its heading."""
        paragraphs = [one.partition(". ") for row in self.rows_of("methods") for one in row["text"].split("\n\n")]
        texts = {heading: text for heading, _, text in paragraphs}
        # What it is compared with depends on the rest of the study, of which its own report knows nothing.
        tests = sorted({row["method"] for row in self.rows_of("model_comparisons", "AND p_value NOT NULL")})
        if tests and "Statistics" in texts:
            texts["Statistics"] += (
                " The model was compared with others on the patients that both tested, by "
                f"{listed(map(_TESTS.get, tests), 'or')}. "
                f"Those p-values are also given adjusted by Holm's method{cite('holm')}."
            )
        return texts

    @cached_property
    def colour_order(self) -> list[str]:
        """The classes in the order of their colours, which are those of the cohort's page where possible."""
        labels = self.rows("SELECT DISTINCT label FROM slides WHERE cohort = $cohort AND label NOT NULL")
        names = {row["label"] for row in labels}
        return sorted(names if names.issuperset(self.classes) and len(names) <= len(OKABE_ITO) else self.classes)

    def cautions(self) -> Iterator[str]:
        folds = [row for test_set in self.test_sets for row in test_set.folds]
        if not folds:
            yield "It has no test results: it has not run since the study changed, or has no test set."
        if notes := [row["note"] for row in folds if row["value"] is None]:
            share = f"{len(notes)} of {counted(len(folds), 'test set')}"
            yield f"{share} {agreeing(len(notes), 'has', 'have')} no result. {' '.join(dict.fromkeys(notes))}"
        if self.row["selection"] == "best" and len({row["member"] for row in self.selections if row["chosen"]}) > 1:
            yield (
                "The folds chose different members, whose predictions may be on different scales. That can lower a "
                "pooled figure, so read the mean over folds beside it."
            )


class TestSet:
    """Held-out patients: the test sets of the experiment's own cohort, or an external cohort."""

    def __init__(self, experiment: Experiment, headline: Row) -> None:
        """`headline` is its row of `headline_metrics`."""
        self.experiment, self.cohort, self.part = experiment, headline["cohort"], headline["part"]
        self.marks, self.held_out = marks_of([headline]), _HELD_OUT.get(headline["held_out"], "")
        self.in_words = f"the {'test sets of' if self.part == 'test' else 'external cohort'} {self.cohort}"
        self._pooled = self.rows_of(_WITH_FOLDS, _HEADLINE_FIRST)
        self.folds = self.rows_of("metric_values", "AND level = $unit AND metric = $metric ORDER BY fold")
        self.headline = self.pooled()[experiment.metric]
        self.subgroups = [
            row | {"subgroup_value": name}
            for row in self._pooled
            if row["subgroup"] and (row["level"], row["metric"]) == (experiment.unit, experiment.metric)
            if (name := experiment.printable(row["subgroup"], row["subgroup_value"]))
        ]

    def rows_of(self, table: str, rest: str = "") -> list[Row]:
        own = f"AND cohort = $cohort AND part = $part {rest}"
        return self.experiment.rows_of(table, own, cohort=self.cohort, part=self.part)

    def pooled(self, level: str | None = None) -> dict[str, Row]:
        """Return each metric of everyone there, the headline first. The level is by default that of a bag."""
        level = level or self.experiment.unit
        return {row["metric"]: row for row in self._pooled if row["level"] == level and row["subgroup"] is None}

    @cached_property
    def baselines(self) -> dict[str, "TestSet"]:
        """The same patients, as each baseline of the experiment's covariates predicts them."""
        of_each = ((suffix, own) for suffix, one in self.experiment.baselines.items() for own in one.test_sets)
        return {suffix: own for suffix, own in of_each if own.in_words == self.in_words}

    @cached_property
    def gains(self) -> list[Row]:
        """Its comparison with the covariates alone, if there is one."""
        return self.rows_of(f"({AGAINST_COVARIATES})") if self.experiment.baselines else []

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
