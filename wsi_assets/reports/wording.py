"""How the report and the paper write counts, metrics, intervals, times and heatmaps."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from wsi_assets.doubts import Doubt, marks_among
from wsi_assets.errors import counted
from wsi_assets.evaluation.judging import RATES

Row = dict[str, Any]
_METRICS = {
    "auc": "AUC",
    "auprc": "average precision",
    "brier": "Brier score",
    "brier_of_prevalence": "Brier score of the prevalence alone",
    "c_index": "Harrell's C",
    "uno_c_index": "Uno's C",
    "pearson_r": "Pearson's r",
    "spearman_r": "Spearman's r",
    "mae": "mean absolute error",
    "r2": "R²",
    "weighted_kappa": "quadratically weighted κ",
    "ppv": "positive predictive value",
    "npv": "negative predictive value",
}
MOST_LISTED = 12
KAPLAN_MEIER = "Kaplan\N{EN DASH}Meier"
_DAYS = {"years": 365.25, "months": 365.25 / 12, "weeks": 7, "days": 1}


def marks_of(rows: Iterable[Row]) -> list[Doubt]:
    return marks_among(kind for row in rows for kind in row["marks"] or ())


def estimate_cells(row: Row) -> Row:
    return {"patients": row["patients"], "value": row["value"], "CI low": row["low"], "CI high": row["high"]}


def filled_columns(rows: Sequence[Row]) -> list[str]:
    return [column for column in rows[0] if any(row[column] is not None for row in rows)]


def slides_of_patients(row: Row) -> str:
    return f"{counted(row['slides'], 'slide')} of {counted(row['patients'], 'patient')}"


def ranging(counts: Iterable[int], noun: str) -> str:
    """Write what differs between folds, as in `12 to 15 epochs`."""
    least, *_, most = sorted([*counts] * 2)
    return counted(most, noun) if least == most else f"{least:,} to {counted(most, noun)}"


def listed(names: Iterable[object], last: str = "and", *, most: int = MOST_LISTED) -> str:
    texts = [str(name) for name in names]
    if len(texts) > most + 1:
        texts[most:] = [f"{len(texts) - most} more"]
    return f"{', '.join(texts[:-1])} {last} {texts[-1]}" if len(texts) > 1 else "".join(texts)


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def percent(share: float) -> str:
    return f"{100 * share:g}%"


def metric_name(metric: str, classes: Sequence[str] = ()) -> str:
    """A rate such as the sensitivity is named with the positive one of the two `classes`."""
    if metric in RATES:
        return f"{_METRICS.get(metric, metric)} for {classes[1]}"
    if ":" in metric:
        kind, _, name = metric.partition(":")
        return f"{metric_name(kind)} of {name} against the rest"
    return _METRICS.get(metric, metric.replace("_", " "))


def number(value: float, *, signed: bool = False) -> str:
    """Three decimals, or three digits of what those would show as zero. Rounding error is no such digit."""
    is_tiny = 1e-12 < abs(value) < 0.0005
    return f"{value:{'+' if signed else ''}z.3{'g' if is_tiny else 'f'}}"


def interval_of(row: Row, column: str = "value", *, signed: bool = False) -> str:
    """Write the row's estimate, with its interval if it has a `low` and a `high`."""
    if row["low"] is None or row["high"] is None:
        return number(row[column], signed=signed)
    value, low, high = (number(row[name], signed=signed) for name in (column, "low", "high"))
    return f"{value} (95% CI {low} to {high})"


def p_is(p: float) -> str:
    return "p < 0.001" if p < 0.001 else f"p = {p:.3f}" if p < 0.1 else f"p = {p:.2f}"


def p_cell(p: float | None) -> str | None:
    return None if p is None else p_is(p).removeprefix("p ").removeprefix("= ")


def ratio_of(row: Row, column: str = "ratio") -> str:
    """Two decimals, or as many as tell a ratio near 1 or 0 from its interval's ends."""
    ends = (row[column], row["low"], row["high"])
    decimals = next((count for count in range(2, 6) if len({0, *(round(end, count) for end in ends)}) == 4), 6)
    value, low, high = (f"{end:.{decimals if end < 100 else 0}f}" for end in ends)
    return f"{value} (95% CI {low} to {high})"


def time_scale(longest: float, unit: str | None) -> tuple[str | None, float]:
    """Return the unit in which people count times up to `longest`, and how many of the sheet's units make one."""
    if unit is None:
        return None, 1
    shown = next((name for name in ("years", "months") if longest * _DAYS[unit] >= 1.99 * _DAYS[name]), unit)
    return shown, _DAYS[shown] / _DAYS[unit]


def time_in_words(time: float, unit: str | None, *, like: float | None = None) -> str:
    """With `like`, give the bare number, in the unit that suits that other time."""
    shown, size = time_scale(time if like is None else like, unit)
    count = f"{round(time / size, 1) if time > size else float(f'{time / size:.2g}'):.10g}"
    if shown is None or like is not None:
        return count
    return f"{count} {shown.removesuffix('s') if count == '1' else shown}"


def read_heatmap(folder: Path) -> Row:
    """Return what its `heatmap.json` says."""
    return dict(json.loads((folder / "heatmap.json").read_bytes()))


def heatmap_note(about: Row) -> str:
    """Return what a reader must know so as not to misread this heatmap. It is empty for most that show no attention."""
    notes = []
    if (threshold := about.get("threshold")) is not None:
        least = (
            f"a probability of {threshold:g}" if about["kind"] == "probability" else f"percentile {100 * threshold:g}"
        )
        notes.append(f"Only what reaches the threshold of {threshold:g}, which is {least}, is coloured.")
    if "sample" in about:
        notes.append("The prediction is from a sample of {:,} of its {:,} patches.".format(*about["sample"]))
        if about["method"] == "plain":
            notes.append("Tissue without colour was not seen.")
    if about.get("contrary_attention"):
        notes.append(
            "On this slide the attention for that class goes to the patches that speak against it, "
            "so the map shows what the model would call each patch on its own."
        )
    elif about["kind"] == "attention":
        notes.append(
            "Attention is relative within this slide: every slide has a highest tenth. It is not a tumour probability."
        )
    return " ".join(notes)
