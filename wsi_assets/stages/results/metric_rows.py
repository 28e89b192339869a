"""Lay an objective's metrics out as the rows of `metric_values` and `pooled_metrics`."""

from collections.abc import Iterator, Mapping

import polars as pl

from wsi_assets.errors import Status
from wsi_assets.evaluation.bootstrap import Estimate
from wsi_assets.evaluation.judging import Sample
from wsi_assets.evaluation.proportions import RATES, rates
from wsi_assets.evaluation.weighted import Metric
from wsi_assets.objectives.objective import Objective
from wsi_assets.stages.experiment.scope import Subgroups
from wsi_assets.stages.results.stored_predictions import PLACE, judged, sample_of
from wsi_assets.store.tables import Row

Place = tuple[object, ...]
"""The values of the columns that a table is grouped by, such as a fold, a cohort, a part and a level."""
SMALL_GROUP = 30
"""A subgroup of fewer patients than this gets a note."""


def fold_rows(
    objective: Objective,
    predictions: pl.DataFrame,
    inputs: pl.DataFrame,
    stored: Mapping[Place, Mapping[str, Estimate]],
) -> Iterator[Row]:
    """Yield the rows of `metric_values`. Estimates in `stored` are copied, and not worked out again."""
    return _rows(objective, predictions, inputs, ("fold", *PLACE), objective.metrics, stored)


def pooled_rows(objective: Objective, pooled: pl.DataFrame, inputs: pl.DataFrame, *also_by: str) -> Iterator[Row]:
    """Yield rows of `pooled_metrics`, which has each class's AUC too."""
    return _rows(objective, pooled, inputs, (*PLACE, *also_by), {**objective.metrics, **objective.metrics_by_class}, {})


def subgroup_rows(objective: Objective, pooled: pl.DataFrame, inputs: pl.DataFrame, groups: Subgroups) -> Iterator[Row]:
    """Yield the rows of `pooled_metrics` for one column's subgroups, each slide and patient being in exactly one."""
    value = pl.col("subgroup_value")
    schema = dict.fromkeys(("cohort", "case_id", "slide_id", "subgroup_value"), pl.String)
    slides = pl.DataFrame(groups.slides, schema, orient="row")
    of_patient = (
        pl.when(value.drop_nulls().n_unique() > 1).then(pl.lit("(mixed)")).otherwise(value.drop_nulls().first())
    )
    by_level = {
        "slide": slides,
        "patient": slides.with_columns(of_patient.over("cohort", "case_id").alias("subgroup_value")),
    }
    for level, own in by_level.items():
        id_ = ["cohort", "slide_id" if level == "slide" else "case_id"]
        own = own.select(*id_, value.fill_null("(missing)")).unique(id_)
        predictions, tested = (
            rows.filter(pl.col("part").is_in(["test", "external"]), level=level).join(own, id_, maintain_order="left")
            for rows in (pooled, inputs)
        )
        for row in pooled_rows(objective, predictions, tested.sort(value), "subgroup_value"):
            small = f"A small group: {row['patients']} of the {SMALL_GROUP} patients advised."
            notes = (small if row["patients"] < SMALL_GROUP else None, row["note"])
            yield row | {"subgroup": groups.column, "note": " ".join(filter(None, notes)) or None}


def _rows(
    objective: Objective,
    predictions: pl.DataFrame,
    inputs: pl.DataFrame,
    columns: tuple[str, ...],
    metrics: Mapping[str, Metric],
    stored: Mapping[Place, Mapping[str, Estimate]],
) -> Iterator[Row]:
    """Every group of the inputs gets its rows, even one with nothing to judge."""
    groups = predictions.partition_by(columns, as_dict=True)
    for place, slides in inputs.group_by(columns, maintain_order=True):
        where, rows = dict(zip(columns, place, strict=True)), groups.get(place, predictions.clear())
        known = stored.get(place, {})
        wanted = {name: metric for name, metric in metrics.items() if name not in known}
        found = {**known, **judged(rows, objective, wanted, with_intervals=where["part"] != "train")}
        if len(objective.classes) == 2:
            found |= _rates(sample_of(rows, of_calls=True))
        where["patients"] = rows["case_id"].n_unique()
        where["excluded"] = slides.remove(status=Status.OK.value)["slide_id"].n_unique()
        yield from (where | {"metric": name} | own._asdict() for name, own in found.items())


def _rates(sample: Sample) -> dict[str, Estimate]:
    """Where sites were held out, a site's patients may agree as a patient's slides do. The wider interval stands."""
    patients, targets, called = sample.rows
    units = [patients, [sample.groups.get(one, one) for one in patients]][: 1 + bool(len(sample.without_each_group))]
    each = [rates(targets == 1, called.argmax(axis=1) == 1, own) for own in units]
    return {name: max((own[name] for own in each), key=lambda one: (one.high or 0) - (one.low or 0)) for name in RATES}
