"""A cohort's slides by their features, which its page lets the reader colour by any column of the sheet."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from wsi_assets.cohorts.leaks import names_an_origin
from wsi_assets.drafts import Json
from wsi_assets.grouping import grouped
from wsi_assets.reports.charts import MOST_IN_LEGEND, OKABE_ITO, SYMBOLS, axis, figure, guide
from wsi_assets.reports.experiment import Results
from wsi_assets.reports.wording import Row

_POINTS = """SELECT features, slide_id, case_id, label, x, y, outlier, patches
    FROM slide_map JOIN slides USING (cohort, slide_id) WHERE cohort = ? ORDER BY ALL"""
_PAIRS = """WITH own AS (SELECT slide_id, case_id FROM slides WHERE cohort = ?)
    FROM look_alikes WHERE (slide_id, case_id) IN (FROM own) OR (other_slide_id, other_case_id) IN (FROM own)
    ORDER BY similarity DESC"""
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d\d?)?")


def look_alikes_of(results: Results, cohort: str) -> list[Row]:
    return results.rows(_PAIRS, cohort)


def cohort_maps(results: Results, cohort: str, pairs: Sequence[Row]) -> Iterator[Row]:
    """Yield one for each encoder or folder of features."""
    cells = results.rows("FROM slide_attributes WHERE cohort = ? ORDER BY name", cohort)
    sheet = {
        name: dict(own)
        for name, own in grouped((one["name"], (one["slide_id"], one["value"])) for one in cells).items()
    }
    for features, points in grouped((row["features"], row) for row in results.rows(_POINTS, cohort)).items():
        columns = {"label": [row["label"] for row in points]}
        columns |= {name: [value_of.get(row["slide_id"]) for row in points] for name, value_of in sheet.items()}
        columns |= {"patches": [None if row["patches"] is None else str(row["patches"]) for row in points]}
        colourings = [(name, _colouring(name, values)) for name, values in columns.items() if any(values)]
        x, y = axis("First principal component"), axis("Second principal component")
        drawn = figure(list(_overlays(points, pairs)), x, y, height=620)
        places = {name: [row[name] for row in points] for name in ("slide_id", "x", "y")}
        outliers = [row for row in points if row["outlier"]]
        yield {"features": features, "outliers": outliers, "chart": drawn | places | {"colourings": colourings}}


def _colouring(column: str, values: Sequence[str | None]) -> Json:
    """Give each slide's value, and either its number or the style of each of the commonest values."""
    counts = Counter(filter(None, values))
    numbers = {text: float(text.replace(",", ".")) for text in counts if _NUMBER.fullmatch(text)}
    if len(counts) > MOST_IN_LEGEND and len(numbers) > 0.9 * len(counts) and not names_an_origin(column):
        return {"values": values, "numbers": [numbers.get(value or "") for value in values]}
    commonest = sorted(name for name, _ in counts.most_common(MOST_IN_LEGEND))
    styles = [
        (name, {"color": colour, "symbol": symbol})
        for name, colour, symbol in zip(commonest, OKABE_ITO, SYMBOLS, strict=False)
    ]
    return {"values": values, "styles": styles}


def _overlays(points: Sequence[Row], pairs: Sequence[Row]) -> Iterator[Json]:
    point_of: Mapping[str, Row] = {row["slide_id"]: row for row in points}
    ends = [
        [point_of[pair[side]] for side in ("slide_id", "other_slide_id") if pair[side] in point_of] for pair in pairs
    ]
    yield from (guide([row["x"] for row in own], [row["y"] for row in own], "#C00000", 2) for own in ends)
    for name, rows, symbol, colour in (
        ("outlier", [row for row in points if row["outlier"]], "circle-open", "#000000"),
        ("look-alike", [row for own in ends for row in own], "square-open", "#C00000"),
    ):
        marker = {"symbol": symbol, "color": colour, "size": 15, "line": {"width": 1.5}}
        places = {along: [row[along] for row in rows] for along in "xy"}
        yield {"mode": "markers", "name": name, "marker": marker, "hoverinfo": "skip", **places}
