"""One experiment's results, as its page and its paper both read them."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from wsi_assets.doubts import Doubt, marks_among
from wsi_assets.evaluation.colours import OKABE_ITO
from wsi_assets.objectives.catalog import quantity_of
from wsi_assets.reports.results import Results, Row

_HELD_OUT: dict[object, str] = {
    "site": "Whole sites were held out.",
    "patient": "Patients were held out, but the model may have seen their sites.",
}


class Place(NamedTuple):
    """Held-out patients: the test sets of the experiment's own cohort, or an external cohort."""

    cohort: str
    part: str

    def __str__(self) -> str:
        return f"{self.cohort} ({self.part})"

    @property
    def in_words(self) -> str:
        return f"the test sets of {self.cohort}" if self.part == "test" else f"the external cohort {self.cohort}"

    @property
    def suffix(self) -> str:
        """For the names of files."""
        return "test" if self.part == "test" else f"external_{self.cohort}"


class Experiment:
    def __init__(self, results: Results, row: Row, withheld: Sequence[str] = ()) -> None:
        """`row` is from the table `experiments`. No value of the `withheld` columns is shown."""
        self.results, self.row, self.withheld = results, row, withheld
        self.name: str = row["experiment"]
        self.quantity = quantity_of(row["task"])
        self.unit: str = row["unit"]
        self.metric: str = row["metric"]
        self.classes: list[str] = row["classes"]

    def rows(self, query: str, *parameters: object) -> list[Row]:
        """In the query, `$1` is the experiment's name."""
        return self.results.rows(query, self.name, *parameters)

    @cached_property
    def places(self) -> list[Place]:
        return list(dict.fromkeys(Place(row["cohort"], row["part"]) for row in self._pooled))

    def marks(self, *places: Place) -> list[Doubt]:
        """Return the doubts that touch the results of any of these places."""
        return marks_among(kind for place in places for kind in self._headlines.get(place, {}).get("marks") or ())

    def held_out(self, place: Place) -> str:
        """Say what its patients shared with those who trained."""
        return _HELD_OUT.get(self._headlines.get(place, {}).get("held_out"), "")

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

    def pooled(self, place: Place, level: str | None = None) -> dict[str, Row]:
        """Return each metric of everyone there, the headline first. The level is by default that of a bag."""
        own = self._at(place, level or self.unit)
        return {row["metric"]: row for row in own if row["subgroup"] is None}

    def subgroups(self, place: Place) -> list[Row]:
        """Return the headline metric in each subgroup."""
        shown = (row for row in self._at(place, self.unit) if row["subgroup"] not in {None, *self.withheld})
        return [row for row in shown if row["metric"] == self.metric]

    def _at(self, place: Place, level: str) -> list[Row]:
        return [row for row in self._pooled if (row["cohort"], row["part"], row["level"]) == (*place, level)]

    @cached_property
    def _headlines(self) -> dict[Place, Row]:
        return {
            Place(row["cohort"], row["part"]): row for row in self.rows("FROM headline_metrics WHERE experiment = $1")
        }

    @cached_property
    def _pooled(self) -> list[Row]:
        return self.rows(
            """FROM pooled_metrics LEFT JOIN (
                SELECT cohort, part, level, metric, count(value) AS folds, avg(value) AS fold_mean,
                    stddev_samp(value) AS fold_sd
                FROM metric_values WHERE experiment = $1 GROUP BY ALL
            ) USING (cohort, part, level, metric)
            WHERE experiment = $1 AND part IN ('test', 'external')
            ORDER BY part DESC, cohort, metric <> $2, NOT starts_with(metric, 'auc'),
                list_position($3::VARCHAR[], metric[5:]) NULLS FIRST, metric,
                subgroup, starts_with(subgroup_value, '('),
                NOT starts_with(subgroup_value, 'up to '), subgroup_value""",
            *(self.metric, self.classes),
        )
