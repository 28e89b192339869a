"""What only survival has on its page and in its paper: its risk groups, and its probabilities at each horizon."""

from collections.abc import Iterator, Sequence

from wsi_assets.drafts import Json
from wsi_assets.errors import counted
from wsi_assets.grouping import grouped
from wsi_assets.objectives.survival import horizon_name
from wsi_assets.recipes import COVARIATES_ONLY
from wsi_assets.reports.charts import Exhibit, annotation, axis, figure, guide, series
from wsi_assets.reports.experiment import OF_TEST_SET, TestSet
from wsi_assets.reports.times import ticks_to, time_in_words, time_scale
from wsi_assets.reports.wording import Row, capitalised, interval_of, listed, p_is, ratio_of

_GROUPS = ("low risk", "high risk")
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


def kaplan_meier(steps: Sequence[Row], time_title: str, caption: str, name: str = "kaplan_meier") -> Exhibit:
    """`steps` are rows of `survival_curves`, in the order of time."""
    last = max((step["time"] for step in steps), default=0) or 1
    ticks, rows = ticks_to(last), []
    for group, own in sorted(grouped((step["risk_group"], step) for step in steps).items()):
        start = {"time": 0.0, "survival": 1.0, "at_risk": own[0]["at_risk"], "events": 0, "censored": 0}
        rows += [
            {"series": f"{group} risk", "x": step["time"], "y": step["survival"]}
            | {name: step[name] for name in ("at_risk", "events", "censored")}
            for step in (start, *own)
        ]
    lines = series(rows, "lines", classes=_GROUPS)
    censored = series([row for row in rows if row["censored"]], "markers", classes=_GROUPS)
    for trace in lines:
        trace["line"]["shape"] = "hv"
    for trace in censored:
        trace |= {"showlegend": False, "marker": trace["marker"] | {"symbol": "line-ns-open", "size": 6}}
    x, y = axis(time_title, range=(0, 1.02 * last), tickvals=ticks), axis("Share without the event", range=(0, 1.02))
    numbers = list(_numbers_at_risk(lines, ticks, rows))
    curves = figure(lines + censored, x, y, annotations=numbers, margin={"r": 20, "b": 100, "l": 80})
    title = "Kaplan\N{EN DASH}Meier" if name == "kaplan_meier" else "Survival by the image alone"
    return Exhibit(name, title, f"{caption} Ticks mark censoring.", rows, curves)


def survival_charts(test_set: TestSet) -> Iterator[Exhibit]:
    experiment = test_set.experiment
    if experiment.quantity != "risk":
        return
    for name, (source, own) in zip(("kaplan_meier", "kaplan_meier_image"), _risks(test_set).items(), strict=False):
        steps = _steps(own)
        unit, size = time_scale(max((step["time"] for step in steps), default=0), experiment.row["time_unit"])
        caption = (
            f"{counted(_total(steps, 'events', 'censored'), 'patient')} in {test_set.in_words}, each counted once, by "
            f"their risk from {source}, cut at the training median. {_high_against_low(own)}"
        )
        caption += " The curves pool the folds, and so may lie closer or further apart." * _folds_differ(own)
        scaled = [step | {"time": step["time"] / size} for step in steps]
        yield own.labelled(kaplan_meier(scaled, f"Time ({unit or experiment.row['target']})", caption, name))
    for horizon in experiment.row["horizons"] or ():
        yield from map(test_set.labelled, (_calibration(test_set, horizon), _decisions(test_set, horizon)))


def survival_tables(test_set: TestSet) -> list[Exhibit]:
    return [_risk_groups(test_set), _at_horizons(test_set)] if test_set.experiment.quantity == "risk" else []


def survival_sentences(test_set: TestSet) -> Iterator[str]:
    experiment, metrics = test_set.experiment, test_set.pooled("patient")
    if experiment.quantity != "risk":
        return
    steps, unit = _steps(test_set), experiment.row["time_unit"]
    yield f"The event happened to {_total(steps, 'events'):,} of the {_total(steps, 'events', 'censored'):,} patients."
    if (median := metrics.get("median_follow_up")) and median["value"] is not None:
        ends = [time_in_words(median[end], unit, like=median["value"]) for end in ("low", "high") if median[end]]
        interval = f" (95% CI {ends[0]} to {ends[1]})" if len(ends) == 2 else ""
        yield f"The median follow-up was {time_in_words(median['value'], unit)}{interval}."
    if comparison := _high_against_low(test_set):
        yield f"The patients were put into two groups by their risk from {next(iter(_risks(test_set)))}. {comparison}"
    for horizon in experiment.row["horizons"] or ():
        found, at = _of_horizon(test_set, horizon), _at(test_set, horizon)
        if not found or found["brier"]["value"] is None:
            why = found["brier"]["note"] if found else "No fold's training patients were followed so long."
            yield f"{capitalised(at)}, the probabilities could not be judged. {why}"
            continue
        told = (name for name in _AT_A_HORIZON if "survival" not in name and found[name]["value"] is not None)
        figures = listed(f"the {_AT_A_HORIZON[name]} was {interval_of(found[name])}" for name in told)
        judged = found["brier"]["patients"]
        among = f", among the {judged:,} whose folds trained on so long a follow-up"
        yield f"{capitalised(at)}{among * (judged < _total(steps, 'events', 'censored'))}, {figures}."
        yield f"Giving everyone the observed share would have had a Brier score of {_null_brier(found):.3f}."


def _risks(test_set: TestSet) -> dict[str, TestSet]:
    """Return it by what its risk comes from, and then the image alone, where covariates are part of that."""
    row, image_only = test_set.experiment.row, test_set.of_baseline("image_only")
    source = listed(["the image"] * (row["model"] != COVARIATES_ONLY) + row["covariates"])
    return {source: test_set} | ({"the image alone": image_only} if image_only else {})


def _steps(test_set: TestSet) -> list[Row]:
    return test_set.rows(f"FROM survival_curves WHERE {OF_TEST_SET} ORDER BY time")


def _total(steps: Sequence[Row], *counts: str) -> int:
    return sum(step[name] for step in steps for name in counts)


def _high_against_low(test_set: TestSet) -> str:
    metrics = test_set.pooled("patient")
    ratio, test = metrics.get("hazard_ratio", {}), metrics.get("log_rank_p")
    found = [f"the hazard ratio was {ratio_of(ratio, 'value')}"] if ratio.get("value") else []
    found += [f"the log-rank test gave {p_is(test['value'])}"] if test else []
    return f"For high against low risk{' within folds' * _folds_differ(test_set)}, {listed(found)}." if found else ""


def _folds_differ(test_set: TestSet) -> bool:
    return any(fold["patients"] < test_set.headline["patients"] for fold in test_set.folds)


def _risk_groups(test_set: TestSet) -> Exhibit:
    experiment, rows = test_set.experiment, []
    for source, own in _risks(test_set).items():
        for group, steps in sorted(grouped((step["risk_group"], step) for step in _steps(own)).items(), reverse=True):
            median = next((step["time"] for step in steps if step["survival"] <= 0.5 + 1e-12), None)
            row: Row = {"risk from": source, "group": group, "patients": steps[0]["at_risk"]}
            row["events"] = _total(steps, "events")
            row["median time"] = "not reached" if median is None else time_in_words(median, experiment.row["time_unit"])
            for horizon in experiment.row["horizons"] or ():
                passed = [{"survival": 1.0, "low": None, "high": None}, *(s for s in steps if s["time"] <= horizon)]
                is_known = steps[-1]["time"] >= horizon or not steps[-1]["survival"]
                row[f"free {_at(test_set, horizon)}"] = interval_of(passed[-1], "survival") if is_known else None
            rows.append(row)
    caption = "Kaplan\N{EN DASH}Meier's median time to the event, and share free of it at any horizon."
    return test_set.labelled(Exhibit("risk_groups", "Risk groups", caption, rows))


def _at(test_set: TestSet, horizon: float) -> str:
    row = test_set.experiment.row
    return f"at {time_in_words(horizon, row['time_unit'])}" if row["time_unit"] else f"at {row['target']} {horizon:g}"


def _of_horizon(test_set: TestSet | None, horizon: float) -> dict[str, Row]:
    metrics = test_set.pooled("patient") if test_set else {}
    return {name: row for name in _AT_A_HORIZON if (row := metrics.get(f"{name}_at_{horizon_name(horizon)}"))}


def _null_brier(found: dict[str, Row]) -> float:
    return float(found["observed_survival"]["value"] * (1 - found["observed_survival"]["value"]))


def _at_horizons(test_set: TestSet) -> Exhibit:
    rows = []
    for horizon in test_set.experiment.row["horizons"] or ():
        others = {name: _of_horizon(test_set.of_baseline(suffix), horizon) for name, suffix in _BASELINES.items()}
        rows += [
            {"horizon": _at(test_set, horizon).removeprefix("at "), "measure": capitalised(_AT_A_HORIZON[name])}
            | {"patients": row["patients"], "value": row["value"], "CI low": row["low"], "CI high": row["high"]}
            | {other: found.get(name, {}).get("value") for other, found in others.items()}
            | {"note": row["note"]}
            for name, row in _of_horizon(test_set, horizon).items()
        ]
    caption = (
        "By patient, allowing for censoring, with 95% intervals. A lower Brier score is better. The ratio and the "
        "slope are 1 for probabilities that mean what they say."
    )
    return test_set.labelled(Exhibit("horizons", "Probabilities of survival", caption, rows))


def _points(test_set: TestSet | None, horizon: float, curve: str) -> list[Row]:
    rows = test_set.rows(f"FROM horizon_curves WHERE {OF_TEST_SET} ORDER BY x") if test_set else []
    return [row for row in rows if (row["horizon"], row["curve"]) == (horizon, curve)]


def _calibration(test_set: TestSet, horizon: float) -> Exhibit:
    columns, at = ("x", "y", "low", "high", "patients"), _at(test_set, horizon)
    rows = [{name: point[name] for name in columns} for point in _points(test_set, horizon, "calibration")]
    top = min(1.0, 1.1 * max((row[name] or 0 for row in rows for name in columns[:4]), default=1))
    x, y = (axis(f"{how} share with the event {at}", range=(0, top)) for how in ("Predicted", "Observed"))
    curve = figure([guide((0, top), (0, top), "#999", dash="dot"), *series(rows, "markers")], x, y)
    caption = (
        f"Patients in {test_set.in_words}, in groups of about equal size by their predicted probability. The observed "
        "share is Kaplan\N{EN DASH}Meier's, with its 95% interval. A group that was not followed so long is left out."
    )
    return Exhibit(f"calibration_at_{horizon_name(horizon)}", f"Calibration {at}", caption, rows, curve)


def _decisions(test_set: TestSet, horizon: float) -> Exhibit:
    name, title = f"decision_at_{horizon_name(horizon)}", f"Decision curve {_at(test_set, horizon)}"
    models = {"this model": test_set, "covariates alone": test_set.of_baseline(COVARIATES_ONLY)}
    points = {model: _points(own, horizon, "decision") for model, own in models.items()}
    last = max((point["x"] for point in points["this model"] if point["patients"] >= _FEWEST_TREATED), default=0)
    if not last:
        return Exhibit(name, title, "", [])
    happened = 1 - _of_horizon(test_set, horizon)["observed_survival"]["value"]
    thresholds = [point["x"] for point in points["this model"]]
    points["treat all"] = [{"x": x, "y": happened - (1 - happened) * x / (1 - x)} for x in thresholds]
    points["treat none"] = [{"x": x, "y": 0.0} for x in thresholds]
    floor = -0.2 * happened
    rows = [
        {"series": model, "x": point["x"], "y": point["y"]}
        for model, own in points.items()
        for point in own
        if point["x"] <= last and point["y"] >= floor
    ]
    x, y = axis("Threshold probability", range=(0, last)), axis("Net benefit", range=(floor, 1.1 * happened))
    caption = (
        f"The net benefit of treating those in {test_set.in_words} whose probability of the event reaches a threshold. "
        f"It ends where under {_FEWEST_TREATED} would be treated."
    )
    return Exhibit(name, title, caption, rows, figure(series(rows, "lines", classes=list(points)), x, y))


def _numbers_at_risk(lines: Sequence[Json], ticks: Sequence[float], rows: Sequence[Row]) -> Iterator[Json]:
    below, aside = {"yref": "paper", "yanchor": "top"}, {"xref": "paper", "xanchor": "right", "xshift": -18}
    yield annotation("At risk", 0, 0, yshift=-38, **below, **aside)
    for number, line in enumerate(lines):
        own = below | {"yshift": -54 - 16 * number, "font": {"color": line["line"]["color"]}}
        yield annotation(line["name"], 0, 0, **own, **aside)
        for tick in ticks:
            count = next((row["at_risk"] for row in rows if row["series"] == line["name"] and row["x"] >= tick), 0)
            yield annotation(str(count), tick, 0, **own)
