"""Kaplan-Meier curves with their numbers at risk, and predicted against observed numbers."""

from wsi_assets.plurals import counted
from wsi_assets.reports.chart import Axis, Chart
from wsi_assets.reports.experiment import Experiment, Place
from wsi_assets.reports.ticks import round_ticks
from wsi_assets.reports.wording import p_is

_THERE = "experiment = $1 AND cohort = $2 AND part = $3"


def kaplan_meier(experiment: Experiment, place: Place) -> Chart:
    steps = experiment.rows(
        f"""SELECT risk_group || ' risk' AS series, time AS x, survival AS y, at_risk, events, censored
        FROM survival_curves WHERE {_THERE} ORDER BY series, x""",
        *place,
    )
    last = max((step["x"] for step in steps), default=0) or 1
    ticks = round_ticks(last)
    at_risk = {
        group: [
            max((step["at_risk"] for step in steps if step["series"] == group and step["x"] >= time), default=0)
            for time in ticks
        ]
        for group in dict.fromkeys(step["series"] for step in steps)
    }
    starts = [
        {"series": group, "x": 0.0, "y": 1.0, "at_risk": counts[0], "events": 0, "censored": 0}
        for group, counts in at_risk.items()
    ]
    test = experiment.pooled(place, "patient").get("log_rank_p")
    log_rank = f" Log-rank {p_is(test['value'])}." if test else ""
    patients = counted(sum(start["at_risk"] for start in starts), "patient")
    return Chart(
        name=f"kaplan_meier_{place.suffix}",
        title=f"Kaplan\N{EN DASH}Meier: {place}",
        caption=f"{patients} in {place.in_words}, each counted once, cut at the training median.{log_rank}",
        mark="steps",
        x=Axis(f"Time ({experiment.row['target']})", (0, 1.02 * last), ticks=ticks),
        y=Axis("Share without the event", (0, 1.02)),
        rows=sorted(starts + steps, key=lambda step: step["series"]),
        classes=("low risk", "high risk"),
        at_risk=at_risk,
    )


def against_observed(experiment: Experiment, place: Place) -> Chart:
    points = experiment.rows(
        f"""SELECT any_value(observed) AS x, avg(predicted) AS y, coalesce(slide_id, case_id) AS text
        FROM outcome_predictions WHERE {_THERE} AND observed NOT NULL GROUP BY case_id, slide_id ORDER BY x, y""",
        *place,
    )
    values = [point[axis] for point in points for axis in "xy"] or [0]
    margin = 0.03 * (max(values) - min(values)) or 1
    span, target = (min(values) - margin, max(values) + margin), experiment.row["target"]
    return Chart(
        name=f"predicted_against_observed_{place.suffix}",
        title=f"Predicted against observed: {place}",
        caption=f"{counted(len(points), experiment.unit)} in {place.in_words}, each counted once.",
        mark="points",
        x=Axis(f"Observed {target}", span),
        y=Axis(f"Predicted {target}", span),
        rows=points,
        has_diagonal=True,
    )
