"""What a cohort's page shows: counts of its slides, and their map, which the reader colours by any column."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from wsi_assets.cohorts.leaks import SITE_COLUMNS, names_an_origin
from wsi_assets.drafts import Json
from wsi_assets.grouping import grouped
from wsi_assets.reports.charts import MOST_IN_LEGEND, OKABE_ITO, PRINCIPAL_AXES, SYMBOLS, Exhibit, bars, figure, guide
from wsi_assets.reports.experiment import Results
from wsi_assets.reports.wording import Row

_COUNTS = """SELECT 'class' AS name, coalesce(label, 'no label') AS x, coalesce(status, 'not looked at') AS series,
        count(*) AS y
    FROM slides WHERE cohort = $1 GROUP BY ALL
    UNION ALL SELECT name, value, coalesce(label, 'no label'), count(*)
    FROM slide_attributes JOIN slides USING (cohort, slide_id)
    WHERE cohort = $1 AND name <> 'source_mpp' AND regexp_matches(name, $2) GROUP BY ALL ORDER BY ALL"""
_SIGNAL = """SELECT nullif(features, '') AS features, sites, patients, balanced_accuracy, low AS "CI low",
    high AS "CI high", chance, auc FROM site_signal WHERE cohort = ? ORDER BY balanced_accuracy, features"""
_POINTS = """SELECT features, slide_id, case_id, label, x, y, outlier, patches
    FROM slide_map JOIN slides USING (cohort, slide_id) WHERE cohort = ? ORDER BY ALL"""
_PAIRS = """WITH own AS (SELECT slide_id, case_id FROM slides WHERE cohort = ?)
    FROM look_alikes WHERE (slide_id, case_id) IN (FROM own) OR (other_slide_id, other_case_id) IN (FROM own)
    ORDER BY similarity DESC"""
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d\d?)?")


def cohort_content(results: Results, cohort: str) -> Row:
    counts = grouped((row["name"], row) for row in results.rows(_COUNTS, cohort, SITE_COLUMNS))
    by_column, pairs = {"class": counts["class"]} | counts, results.rows(_PAIRS, cohort)
    caption = (
        "By a cross-validated linear model, with no label. The most robust features come first. Sites that differ in "
        "their diseases raise the figure for all of them."
    )
    signal = Exhibit("site_signal", "How well the features predict the site", caption, results.rows(_SIGNAL, cohort))
    return {
        "slides": results.rows("FROM slides WHERE cohort = ? ORDER BY slide_id", cohort),
        "figures": [Exhibit(name, f"Slides by {name}", "", rows, bars(rows, name)) for name, rows in by_column.items()],
        "site_signal": signal,
        "maps": list(_maps(results, cohort, pairs)),
        "look_alikes": pairs,
    }


def _maps(results: Results, cohort: str, pairs: Sequence[Row]) -> Iterator[Row]:
    """Yield one for each encoder or folder of features."""
    cells = results.rows("FROM slide_attributes WHERE cohort = ? ORDER BY name", cohort)
    by_name = grouped((one["name"], (one["slide_id"], one["value"])) for one in cells)
    sheet = {name: dict(own) for name, own in by_name.items()}
    for features, points in grouped((row["features"], row) for row in results.rows(_POINTS, cohort)).items():
        columns = {"label": [row["label"] for row in points]}
        columns |= {name: [value_of.get(row["slide_id"]) for row in points] for name, value_of in sheet.items()}
        columns |= {"patches": [None if row["patches"] is None else str(row["patches"]) for row in points]}
        colourings = [(name, _colouring(name, values)) for name, values in columns.items() if any(values)]
        drawn = figure(list(_overlays(points, pairs)), *PRINCIPAL_AXES, height=620)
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
    styles = [(name, {"color": OKABE_ITO[at], "symbol": SYMBOLS[at]}) for at, name in enumerate(commonest)]
    return {"values": values, "styles": styles}


def _overlays(points: Sequence[Row], pairs: Sequence[Row]) -> Iterator[Json]:
    point_of = {row["slide_id"]: row for row in points}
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
