"""Say in a sentence whether the image adds anything to the covariates."""

from collections.abc import Mapping
from typing import Any

from wsi_assets.plurals import counted
from wsi_assets.reports.wording import metric_name, with_interval

AGAINST_COVARIATES = """FROM model_comparisons WHERE baseline = experiment || '__covariates_only'
    ORDER BY experiment, part DESC, cohort"""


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
