"""An inbox: its newest scans with their own pages, its cases, and how it has done."""

from wsi_assets.reports.folder import page_of
from wsi_assets.reports.results import Results, Row
from wsi_assets.reports.slide_page import write_slide_page

_NEWEST = 500
_TABLES = {
    "By week": "SELECT * EXCLUDE (inbox, predicted) FROM inbox_drift WHERE inbox = ? ORDER BY week DESC",
    "Against labels": """SELECT experiment, model_version, slides, excluded, seen_in_training, auc, auc_low, auc_high,
        accuracy, coverage, array_to_string(marks, ', ') AS marks FROM inbox_metrics WHERE inbox = ? ORDER BY ALL""",
    "Against first scans": """SELECT count(*) AS pairs, agreement_rate,
        avg(abs(probability_change)) AS mean_probability_change FROM rescan_agreement WHERE inbox = ? GROUP BY ALL""",
}


def write_inbox_page(results: Results, inbox: str) -> Row:
    """Write the page, and return the inbox's counts for the front page."""
    (counts,) = results.rows(
        """SELECT $1 AS inbox, count(*) AS scans, count(*) FILTER (doubtful) AS doubtful,
        count(*) FILTER (status <> 'ok') AS unusable FROM scores WHERE inbox = $1""",
        inbox,
    )
    scans = results.rows("FROM scores WHERE inbox = ? ORDER BY scored_at DESC LIMIT ?", inbox, _NEWEST)
    names = [scan["scan_id"] for scan in scans]
    sent_on = results.rows("FROM chained_scores WHERE inbox = ? AND scan_id IN (SELECT unnest(?))", inbox, names)
    notes = results.rows(
        """SELECT subject, list(message ORDER BY kind) AS texts FROM warnings
        WHERE cohort = ? AND starts_with(kind, 'scan_') GROUP BY ALL""",
        inbox,
    )
    notes_of = {row["subject"].removeprefix(f"{inbox}/"): row["texts"] for row in notes}
    for score in (*scans, *sent_on):
        score["notes"] = [text for text in notes_of.get(score["scan_id"], ()) if text not in (score["warning"] or "")]
        page = (inbox, score["scan_id"], *([score["experiment"]] if score["chained"] else []))
        score["drawn"] = score["heatmap"] and write_slide_page(
            results, score["heatmap"], *page, experiment=score["experiment"], score=score
        )
    results.report.write_page(
        page_of("inbox", inbox),
        "inbox.html",
        title=inbox,
        scans=scans,
        sent_on={score["scan_id"]: score for score in sent_on},
        total=counts["scans"],
        cases=results.rows("FROM case_scores WHERE inbox = ? ORDER BY scored_at DESC LIMIT ?", inbox, _NEWEST),
        tables={title: results.rows(query, inbox) for title, query in _TABLES.items()},
    )
    return counts
