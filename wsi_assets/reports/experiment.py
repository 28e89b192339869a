"""One experiment's results, as its page and its paper both read them, and its findings in sentences."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from wsi_assets.doubts import Doubt, marks_among
from wsi_assets.errors import agreeing, counted
from wsi_assets.evaluation.colours import OKABE_ITO
from wsi_assets.evaluation.judging import RATES
from wsi_assets.objectives import quantity_of
from wsi_assets.reports.folder import Results
from wsi_assets.reports.wording import Row, listed, metric_name, number, p_is, with_interval

_HELD_OUT: dict[object, str] = {
    "site": "Whole sites were held out.",
    "patient": "Patients were held out, but the model may have seen their sites.",
}
AGAINST_COVARIATES = """FROM model_comparisons WHERE baseline = experiment || '__covariates_only'
    ORDER BY experiment, part DESC, cohort"""
_MOST_IN_A_SENTENCE = 8
_SEVERAL_CHOSEN = "SELECT 1 FROM selections WHERE experiment = $1 AND chosen HAVING count(DISTINCT member) > 1"
_AS_REVIEWED = """FROM reviewed_metrics WHERE value NOT NULL AND corrected + unfit > 0
    AND experiment = $1 AND cohort = $2 AND part = $3 AND level = $4 AND metric = $5"""
_COVERED = """SELECT avg((observed BETWEEN low AND high)::INTEGER) AS share FROM outcome_predictions
    WHERE experiment = $1 AND cohort = $2 AND part = $3 HAVING share NOT NULL"""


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


def verdict(row: Mapping[str, Any]) -> str:
    """`row` is from `AGAINST_COVARIATES`."""
    patients = counted(row["patients"], f"{row['part']} patient")
    where = f"On {patients} of {row['cohort']}"
    if row["difference"] == 0:
        return (
            f"{where}, the image is not shown to add to the covariates: {metric_name(row['metric'])} does not change."
        )
    if row["low"] is None:
        return f"{where}, whether the image adds to the covariates cannot be judged. {row['note']}"
    finding = "adds to" if row["low"] > 0 else "takes from" if row["high"] < 0 else "is not shown to add to"
    change = with_interval(row["difference"], row["low"], row["high"], signed=True)
    return f"{where}, the image {finding} the covariates: {metric_name(row['metric'])} changes by {change}."


def findings(experiment: Experiment) -> list[str]:
    """Return a paragraph for the test sets, and one for each external cohort."""
    return [" ".join(_at(experiment, place)) for place in experiment.places]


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


def _at(experiment: Experiment, place: Place) -> Iterator[str]:
    metrics, unit = experiment.pooled(place), experiment.unit
    headline = metrics[experiment.metric]
    where = f"Among {counted(headline['patients'], 'patient')} in {place.in_words}"
    if headline["value"] is None:
        yield f"{where}, {_the(experiment.metric)} could not be measured. {headline['note']}"
        return
    yield f"{where}, {_the(experiment.metric)} by {unit} was {_estimate(headline)}."
    if headline["low"] is None and headline["note"]:
        yield headline["note"]
    for row in experiment.rows(_AS_REVIEWED, *place, unit, experiment.metric):
        yield (
            f"That is by the sheet. With {counted(row['corrected'], 'label')} corrected and "
            f"{counted(row['unfit'], unit)} ruled out in a review, which flatters, it was {_estimate(row)}."
        )
    if headline["fold_sd"] is not None:
        mean, sd = number(headline["fold_mean"]), number(headline["fold_sd"])
        yield f"Over {headline['folds']} folds its mean was {mean}, with a standard deviation of {sd}."
    if unit == "slide" and (by_patient := experiment.pooled(place, "patient")[experiment.metric])["value"] is not None:
        yield f"By patient it was {_estimate(by_patient)}."
    yield experiment.held_out(place)
    if marks := experiment.marks(place):
        yield f"These results carry {counted(len(marks), 'mark')}. {' '.join(mark.message for mark in marks)}"
    others = {name: row for name, row in metrics.items() if row is not headline and row["value"] is not None}
    if rates := {name: others.pop(name) for name in RATES if name in others}:
        rule = "At the operating point" if experiment.operating_points else "With the likelier class as the prediction"
        yield f"{rule}, and by {unit}, {_all(rates, experiment.classes)}."
    yield from _other_metrics(others, unit)
    for row in experiment.rows(_COVERED, *place):
        yield f"The folds' conformal intervals held the observed value in {row['share']:.0%} of their predictions."
    if test := experiment.pooled(place, "patient").get("log_rank_p"):
        yield f"The log-rank test of high against low risk gave {p_is(test['value'])}."
    yield from _comparisons(experiment, place)


def _other_metrics(metrics: dict[str, Row], unit: str) -> Iterator[str]:
    known = {name: row for name, row in metrics.items() if "log_rank" not in name}
    of_classes = {name.removeprefix("auc:"): known.pop(name) for name in list(known) if name.startswith("auc:")}
    if known:
        yield f"By {unit}, {_all(known)}."
    if len(of_classes) > _MOST_IN_A_SENTENCE:
        values = [row["value"] for row in of_classes.values()]
        yield f"Against the rest, the classes' AUCs ran from {number(min(values))} to {number(max(values))}."
    elif of_classes:
        aucs = listed(f"{_estimate(row)} for {name}" for name, row in of_classes.items())
        yield f"Against the rest, the AUC was {aucs}."


def _comparisons(experiment: Experiment, place: Place) -> Iterator[str]:
    rows = [row for row in experiment.comparisons if (row["cohort"], row["part"]) == place]
    yield from (verdict(row) for row in rows if row["baseline"] == f"{experiment.name}__covariates_only")
    if (made := max((row["comparisons"] or 0 for row in rows), default=0)) > 1:
        yield f"The study tested {made:,} pairs of experiments here, so the table of them adjusts its p-values."


def _all(metrics: dict[str, Row], classes: Sequence[str] = ()) -> str:
    return listed(f"{_the(name, classes)} was {_estimate(row)}" for name, row in metrics.items())


def _the(metric: str, classes: Sequence[str] = ()) -> str:
    name = metric_name(metric, classes)
    return name if name.partition(" ")[0].endswith("'s") or metric == "r2" else f"the {name}"


def _estimate(row: Row) -> str:
    return with_interval(row["value"], row["low"], row["high"])
