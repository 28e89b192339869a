"""What only survival has on its page and in its paper: its risk groups, and its probabilities at each horizon."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from wsi_assets.errors import counted
from wsi_assets.grouping import grouped
from wsi_assets.objectives.survival import horizon_name
from wsi_assets.recipes import COVARIATES_ONLY
from wsi_assets.reports.charts import Exhibit, Findings, axis, dotted, figure, series
from wsi_assets.reports.experiment import TestSet
from wsi_assets.reports.figures import kaplan_meier
from wsi_assets.reports.wording import (
    KAPLAN_MEIER,
    Row,
    capitalised,
    estimate_cells,
    interval_of,
    listed,
    p_is,
    ratio_of,
    time_in_words,
    time_scale,
)

_AT_A_HORIZON = {
    "auc": "time-dependent AUC",
    "brier": "Brier score",
    "observed_survival": "observed share without the event",
    "predicted_survival": "mean predicted share without the event",
    "observed_to_expected": "ratio of observed to expected events",
    "calibration_slope": "calibration slope",
}
_BASELINES = {"covariates alone": COVARIATES_ONLY, "image alone": "image_only"}
_FEWEST_TREATED = 10


def survival(test_set: TestSet) -> Findings:
    row, unit = test_set.experiment.row, test_set.experiment.row["time_unit"]
    if test_set.experiment.quantity != "risk":
        return
    groups = _RiskGroups(test_set, listed(["the image"] * (row["model"] != COVARIATES_ONLY) + row["covariates"]))
    yield f"The event happened to {groups.events:,} of the {groups.patients:,} patients."
    if (median := test_set.pooled("patient").get("median_follow_up")) and median["value"] is not None:
        ends = [time_in_words(median[end], unit, like=median["value"]) for end in ("low", "high") if median[end]]
        interval = f" (95% CI {ends[0]} to {ends[1]})" if len(ends) == 2 else ""
        yield f"The median follow-up was {time_in_words(median['value'], unit)}{interval}."
    if comparison := groups.comparison():
        yield f"The patients were put into two groups by their risk from {groups.source}. {comparison}"
    yield test_set.labelled(groups.curves())
    rows = list(groups.rows())
    if image_only := test_set.baselines.get("image_only"):
        alone = _RiskGroups(image_only, "the image alone")
        rows += alone.rows()
        curves = replace(alone.curves(), name="kaplan_meier_image", title="Survival by the image alone")
        yield image_only.labelled(curves)
    caption = f"{KAPLAN_MEIER}'s median time to the event, and share free of it at any horizon."
    yield test_set.labelled(Exhibit("risk_groups", "Risk groups", caption, rows))

    horizons = [_Horizon(test_set, time) for time in row["horizons"] or ()]
    for horizon in horizons:
        yield from horizon.sentences(groups.patients)
        yield from map(test_set.labelled, horizon.charts())
    caption = (
        "By patient, allowing for censoring, with 95% intervals. A lower Brier score is better. The ratio and the "
        "slope are 1 for probabilities that mean what they say."
    )
    rows = [row for horizon in horizons for row in horizon.rows()]
    yield test_set.labelled(Exhibit("horizons", "Probabilities of survival", caption, rows))


class _RiskGroups:
    def __init__(self, test_set: TestSet, source: str) -> None:
        """`source` says what the risk comes from."""
        self.test_set, self.source, self.settings = test_set, source, test_set.experiment.row
        self.steps = test_set.rows_of("survival_curves", "ORDER BY time")
        self.events = sum(step["events"] for step in self.steps)
        self.patients = self.events + sum(step["censored"] for step in self.steps)
        self.folds_differ = any(fold["patients"] < test_set.headline["patients"] for fold in test_set.folds)

    def comparison(self) -> str:
        metrics = self.test_set.pooled("patient")
        ratio, test = metrics.get("hazard_ratio", {}), metrics.get("log_rank_p")
        found = [f"the hazard ratio was {ratio_of(ratio, 'value')}"] if ratio.get("value") else []
        found += [f"the log-rank test gave {p_is(test['value'])}"] if test else []
        return f"For high against low risk{' within folds' * self.folds_differ}, {listed(found)}." if found else ""

    def curves(self) -> Exhibit:
        unit, size = time_scale(max((step["time"] for step in self.steps), default=0), self.settings["time_unit"])
        caption = (
            f"{counted(self.patients, 'patient')} in {self.test_set.in_words}, each counted once, by their risk from "
            f"{self.source}, cut at the training median. {self.comparison()}"
        )
        caption += " The curves pool the folds, and so may lie closer or further apart." * self.folds_differ
        scaled = [step | {"time": step["time"] / size} for step in self.steps]
        return kaplan_meier(scaled, f"Time ({unit or self.settings['target']})", caption)

    def rows(self) -> Iterator[Row]:
        for group, steps in sorted(grouped((step["risk_group"], step) for step in self.steps).items(), reverse=True):
            median = next((step["time"] for step in steps if step["survival"] <= 0.5 + 1e-12), None)
            row: Row = {"risk from": self.source, "group": group, "patients": steps[0]["at_risk"]}
            row["events"] = sum(step["events"] for step in steps)
            row["median time"] = "not reached" if median is None else time_in_words(median, self.settings["time_unit"])
            for horizon in self.settings["horizons"] or ():
                passed = [{"survival": 1.0, "low": None, "high": None}, *(s for s in steps if s["time"] <= horizon)]
                is_known = steps[-1]["time"] >= horizon or not steps[-1]["survival"]
                free = interval_of(passed[-1], "survival") if is_known else None
                row[f"free at {_when(self.test_set, horizon)}"] = free
            yield row


class _Horizon:
    def __init__(self, test_set: TestSet, time: float) -> None:
        self.test_set, self.time, self.when = test_set, time, _when(test_set, time)
        self.found = self._metrics(test_set)

    def sentences(self, everyone: int) -> Iterator[str]:
        found, brier = self.found, self.found.get("brier")
        if not brier or brier["value"] is None:
            why = brier["note"] if brier else "No fold's training patients were followed so long."
            yield f"At {self.when}, the probabilities could not be judged. {why}"
            return
        told = (name for name in _AT_A_HORIZON if "survival" not in name and found[name]["value"] is not None)
        figures = listed(f"the {_AT_A_HORIZON[name]} was {interval_of(found[name])}" for name in told)
        among = f", among the {brier['patients']:,} whose folds trained on so long a follow-up"
        yield f"At {self.when}{among * (brier['patients'] < everyone)}, {figures}."
        free = found["observed_survival"]["value"]
        yield f"Giving everyone the observed share would have had a Brier score of {free * (1 - free):.3f}."

    def rows(self) -> Iterator[Row]:
        others = {name: self._metrics(self.test_set.baselines.get(suffix)) for name, suffix in _BASELINES.items()}
        for name, row in self.found.items():
            beside = {other: found.get(name, {}).get("value") for other, found in others.items()}
            measure = capitalised(_AT_A_HORIZON[name])
            yield {"horizon": self.when, "measure": measure, **estimate_cells(row), **beside, "note": row["note"]}

    def charts(self) -> Iterator[Exhibit]:
        points = self._points(self.test_set)
        yield self._calibration(points["calibration"])
        if last := max((point["x"] for point in points["decision"] if point["patients"] >= _FEWEST_TREATED), default=0):
            yield self._decisions(points["decision"], last)

    def _calibration(self, points: Sequence[Row]) -> Exhibit:
        columns = ("x", "y", "low", "high", "patients")
        rows = [{name: point[name] for name in columns} for point in points]
        span = 0, min(1.0, 1.1 * max((row[name] or 0 for row in rows for name in columns[:4]), default=1))
        x, y = (axis(f"{how} share with the event at {self.when}", range=span) for how in ("Predicted", "Observed"))
        curve = figure([dotted(span, span), *series(rows, "markers")], x, y)
        caption = (
            f"Patients in {self.test_set.in_words}, in groups of about equal size by their predicted probability. The "
            f"observed share is {KAPLAN_MEIER}'s, with its 95% interval. A group that was not followed so long is left "
            "out."
        )
        return Exhibit(f"calibration_at_{horizon_name(self.time)}", f"Calibration at {self.when}", caption, rows, curve)

    def _decisions(self, points: Sequence[Row], last: float) -> Exhibit:
        happened, thresholds = 1 - self.found["observed_survival"]["value"], [point["x"] for point in points]
        curves = {
            "this model": points,
            "covariates alone": self._points(self.test_set.baselines.get(COVARIATES_ONLY))["decision"],
            "treat all": [{"x": x, "y": happened - (1 - happened) * x / (1 - x)} for x in thresholds],
            "treat none": [{"x": x, "y": 0.0} for x in thresholds],
        }
        floor = -0.2 * happened
        rows = [
            {"series": name, "x": point["x"], "y": point["y"]}
            for name, own in curves.items()
            for point in own
            if point["x"] <= last and point["y"] >= floor
        ]
        x, y = axis("Threshold probability", range=(0, last)), axis("Net benefit", range=(floor, 1.1 * happened))
        caption = (
            f"The net benefit of treating those in {self.test_set.in_words} whose probability of the event reaches a "
            f"threshold. It ends where under {_FEWEST_TREATED} would be treated."
        )
        lines = figure(series(rows, "lines", classes=list(curves)), x, y)
        return Exhibit(f"decision_at_{horizon_name(self.time)}", f"Decision curve at {self.when}", caption, rows, lines)

    def _metrics(self, test_set: TestSet | None) -> dict[str, Row]:
        metrics = test_set.pooled("patient") if test_set else {}
        return {name: row for name in _AT_A_HORIZON if (row := metrics.get(f"{name}_at_{horizon_name(self.time)}"))}

    def _points(self, test_set: TestSet | None) -> dict[str, list[Row]]:
        rows = test_set.rows_of("horizon_curves", "ORDER BY x") if test_set else []
        return grouped((row["curve"], row) for row in rows if row["horizon"] == self.time)


def _when(test_set: TestSet, time: float) -> str:
    row = test_set.experiment.row
    return time_in_words(time, row["time_unit"]) if row["time_unit"] else f"{row['target']} {time:g}"
