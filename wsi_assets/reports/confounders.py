"""What is left of a result within the values of each column that predicts the label."""

from collections.abc import Iterator

from wsi_assets.reports.charts import Exhibit
from wsi_assets.reports.experiment import TestSet
from wsi_assets.reports.wording import Row, capitalised, interval_of, listed, metric_name, number

_ROWS = """FROM confounder_metrics WHERE experiment = $experiment AND $part = 'test'
    ORDER BY alone DESC NULLS LAST, "column", within NULLS FIRST"""


def confounder_sentences(test_set: TestSet) -> Iterator[str]:
    rows, metric = _printable(test_set), metric_name(test_set.experiment.metric)
    for row in (row for row in rows if row["within"] is None and row["value"] is not None):
        alone = "" if row["alone"] is None else f": its {metric} alone was {number(row['alone'])}"
        yield f"The column {row['column']} predicted the outcome too{alone}."
        yield f"Between patients with the same {row['column']}, the model's {metric} was {interval_of(row)}."
        values = (own for own in rows if own["column"] == row["column"] and own["within"] and own["low"] is not None)
        if each := listed(f"{interval_of(own)} for {own['within']}" for own in values):
            yield f"It was {each}."


def confounder_table(test_set: TestSet) -> Exhibit:
    rows = [
        {"column": row["column"], "within": row["within"] or "each value, pooled", "patients": row["patients"]}
        | {"value": row["value"], "CI low": row["low"], "CI high": row["high"]}
        | {"the column alone": None if row["within"] else row["alone"], "note": row["note"]}
        for row in _printable(test_set)
    ]
    caption = (
        f"By {test_set.experiment.unit}, with 95% intervals, for each column that predicts the outcome. Recognising "
        "the column cannot raise a result within its values. The column's own figure was fitted on these patients. "
        "A paper gives single values only of a column that is among the experiment's subgroups."
    )
    title = f"{capitalised(metric_name(test_set.experiment.metric))} within confounders"
    return test_set.labelled(Exhibit("confounders", title, caption, rows))


def _printable(test_set: TestSet) -> list[Row]:
    """A paper names no value of a column that the study does not name, since it could be a doctor or a date."""
    rows, printable = test_set.rows(_ROWS), test_set.experiment.printable
    named = ((row, row["within"] and printable(row["column"], row["within"])) for row in rows)
    return [row | {"within": name} for row, name in named if name or row["within"] is None]
