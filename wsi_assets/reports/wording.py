"""How the report and the paper write counts, lists, metrics and intervals."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from wsi_assets.evaluation.proportions import RATES
from wsi_assets.plurals import counted

_METRICS = {
    "auc": "AUC",
    "auprc": "area under the precision-recall curve",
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


def slides_of_patients(row: Mapping[str, Any]) -> str:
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
    if metric.startswith("auc:"):
        return f"AUC of {metric.removeprefix('auc:')} against the rest"
    return _METRICS.get(metric, metric.replace("_", " "))


def number(value: float, *, signed: bool = False) -> str:
    """Three decimals, or three digits of what those would show as zero. Rounding error is no such digit."""
    is_tiny = 1e-12 < abs(value) < 0.0005
    return f"{value:{'+' if signed else ''}z.3{'g' if is_tiny else 'f'}}"


def with_interval(value: float, low: float | None, high: float | None, *, signed: bool = False) -> str:
    if low is None or high is None:
        return number(value, signed=signed)
    value_text, low_text, high_text = (number(one, signed=signed) for one in (value, low, high))
    return f"{value_text} (95% CI {low_text} to {high_text})"


def p_is(p: float) -> str:
    return "p < 0.001" if p < 0.001 else f"p = {p:.3f}" if p < 0.1 else f"p = {p:.2f}"
