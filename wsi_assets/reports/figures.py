"""The charts of an experiment, for its page and its paper."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from wsi_assets.evaluation.colours import MOST_IN_LEGEND
from wsi_assets.reports.chart import Axis, Chart, intervals, metric_axis
from wsi_assets.reports.class_charts import class_charts
from wsi_assets.reports.experiment import Experiment, Place
from wsi_assets.reports.outcome_charts import against_observed, kaplan_meier
from wsi_assets.reports.rows import Row
from wsi_assets.reports.ticks import round_ticks
from wsi_assets.reports.wording import capitalised, metric_name

_MOST_CURVE_POINTS = 100


def performance_charts(experiment: Experiment) -> list[Chart]:
    return [
        replace(chart, caption=f"{chart.caption} {experiment.held_out(place)}", marks=experiment.marks(place))
        for place in experiment.places
        for chart in (*_of_the_task(experiment, place), _by_fold(experiment, place), _by_subgroup(experiment, place))
        if chart
    ]


def learning_charts(experiment: Experiment) -> list[Chart]:
    return list(filter(None, [_losses(experiment), *_principal_components(experiment), _hidisc_losses(experiment)]))


def _of_the_task(experiment: Experiment, place: Place) -> Iterable[Chart]:
    if experiment.classes:
        return class_charts(experiment, place)
    return [(kaplan_meier if experiment.quantity == "risk" else against_observed)(experiment, place)]


def _by_fold(experiment: Experiment, place: Place) -> Chart:
    folds = [row for row in experiment.by_fold if (row["cohort"], row["part"]) == place]
    rows = [_estimate(row, f"Fold {row['fold']}") for row in folds]
    rows = [*rows, _estimate(experiment.pooled(place)[experiment.metric], "Pooled")] if folds[1:] else []
    return _estimates(experiment, place, rows, "fold", "")


def _by_subgroup(experiment: Experiment, place: Place) -> Chart:
    groups = [row for row in experiment.subgroups(place) if row["value"] is not None]
    rows = [
        _estimate(row, f"{row['subgroup']}: {row['subgroup_value']}{' *' if row['note'] else ''}") for row in groups
    ]
    rows = [_estimate(experiment.pooled(place)[experiment.metric], "Everyone"), *rows] if groups else []
    mark = " A star marks a group whose note in the table urges caution." if any(row["note"] for row in groups) else ""
    lack = " Groups without a result are left out." * (len(groups) < len(experiment.subgroups(place)))
    return _estimates(experiment, place, rows, "subgroup", mark + lack)


def _estimate(row: Row, name: str) -> Row:
    return {"y": f"{name} ({row['patients']:,})", "x": row["value"], "low": row["low"], "high": row["high"]}


def _estimates(experiment: Experiment, place: Place, rows: list[Row], kind: str, more: str) -> Chart:
    measure = capitalised(metric_name(experiment.metric))
    return intervals(
        rows,
        metric_axis(experiment.metric, rows),
        name=f"by_{kind}_{place.suffix}",
        title=f"{measure} by {kind}: {place}",
        caption=f"By {experiment.unit}, in {place.in_words}. Bars are 95% intervals where one can be given, and "
        f"brackets count patients.{more}",
    )


def _losses(experiment: Experiment) -> Chart:
    rows = experiment.rows(
        """UNPIVOT (SELECT fold, epoch + 1 AS x, train_loss AS training, val_loss AS validation
        FROM training_curves WHERE experiment = $1) ON training, validation INTO NAME series VALUE y ORDER BY ALL"""
    )
    last = max((row["x"] for row in rows), default=1)
    return Chart(
        name="loss",
        title="Loss by epoch",
        caption="One line for each fold.",
        mark="lines",
        x=Axis("Epoch", ticks=[tick for tick in round_ticks(last, whole=True) if tick]),
        y=Axis("Loss"),
        rows=rows if last > 1 else [],
    )


def _principal_components(experiment: Experiment) -> Iterator[Chart]:
    is_called = experiment.rows("FROM pca_patches WHERE experiment = $1 AND called NOT NULL LIMIT 1")
    of_patches = "as the model calls them" if is_called else "by their slide's label"
    many = " The classes are too many for a legend." * (len(experiment.classes) > MOST_IN_LEGEND)
    for name, series, which, colours in (
        ("slides", "coalesce(label, 'no label')", "The slides", "by their label"),
        ("patches", "coalesce(called, label, 'no label')", "A sample of the patches", of_patches),
    ):
        rows = experiment.rows(
            f"""SELECT {series} AS series, CASE part WHEN 'external' THEN cohort END AS cohort, x, y, slide_id AS text
            FROM pca_{name} WHERE experiment = $1 ORDER BY x, y"""  # The stored order is that of the ids.
        )
        yield Chart(
            name=f"pca_{name}",
            title=f"Held-out {name}",
            caption=f"{which} that fold 0 did not train on, in its model's own space, coloured {colours}.{many}",
            mark="points",
            x=Axis("First principal component"),
            y=Axis("Second principal component"),
            rows=rows,
            classes=experiment.colour_order,
        )


def _hidisc_losses(experiment: Experiment) -> Chart:
    rows = experiment.results.rows(
        """UNPIVOT (
            SELECT run AS fold, avg(step) AS x, avg(patch_loss) AS patch, avg(slide_loss) AS slide,
                avg(patient_loss) AS patient
            FROM (SELECT *, step // (max(step) OVER (PARTITION BY run) // $3 + 1) AS bin FROM hidisc_curves
                WHERE run = $1 OR starts_with(run, $1 || '.' || $2 || '.'))
            GROUP BY run, bin
        ) ON patch, slide, patient INTO NAME series VALUE y ORDER BY ALL""",
        *(experiment.row["encoder"] or "", experiment.row["sweep"] or experiment.name, _MOST_CURVE_POINTS),
    )
    return Chart(
        name="hidisc_loss",
        title="HiDisc loss by level",
        caption="One line for each training of the encoder.",
        mark="lines",
        x=Axis("Step"),
        y=Axis("Loss"),
        rows=rows,
    )
