"""The whole report: its front page, and a page for each cohort, experiment, sweep and inbox."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import duckdb

from wsi_assets.cohorts.leaks import SITE_COLUMNS
from wsi_assets.doubts import Doubt, marks_among
from wsi_assets.reports import charts
from wsi_assets.reports.charts import Axis, Chart, intervals, metric_axis
from wsi_assets.reports.experiment import Experiment, Place, cautions, findings
from wsi_assets.reports.figures import learning_charts, performance_charts
from wsi_assets.reports.folder import ReportFolder, Results, page_of
from wsi_assets.reports.methods import paragraphs_of
from wsi_assets.reports.tables import flow_table, result_tables
from wsi_assets.reports.wording import Row, metric_name

ATTENTION_NOTE = (
    "Attention is relative within this slide: every slide has a highest tenth. It is not a tumour probability."
)
CONTRARY_NOTE = (
    "On this slide the attention for that class goes to the patches that speak against it, "
    "so the map shows what the model would call each patch on its own."
)
_NEWEST = 500
_TABLES = {
    "By week": "SELECT * EXCLUDE (inbox, predicted) FROM inbox_drift WHERE inbox = ? ORDER BY week DESC",
    "Against labels": """SELECT experiment, model_version, slides, excluded, seen_in_training, auc, auc_low, auc_high,
        accuracy, coverage, array_to_string(marks, ', ') AS marks FROM inbox_metrics WHERE inbox = ? ORDER BY ALL""",
    "Against first scans": """SELECT count(*) AS pairs, agreement_rate,
        avg(abs(probability_change)) AS mean_probability_change FROM rescan_agreement WHERE inbox = ? GROUP BY ALL""",
}


def read_about(heatmap_folder: Path) -> Row:
    """Return what its `heatmap.json` says."""
    return dict(json.loads((heatmap_folder / "heatmap.json").read_bytes()))


def note_on(about: Row) -> str:
    """Return what a reader must know so as not to misread this heatmap. It is empty for most that show no attention."""
    of_kind = CONTRARY_NOTE if about.get("contrary_attention") else ATTENTION_NOTE * (about["kind"] == "attention")
    return f"{note_on_sample(about)} {of_kind}".strip()


def note_on_sample(about: Row) -> str:
    if "sample" not in about:
        return ""
    unseen = " Tissue without colour was not seen." if about["method"] == "plain" else ""
    return "The prediction is from a sample of {:,} of its {:,} patches.".format(*about["sample"]) + unseen


def write_slide_page(
    results: Results, picture_in_study: str, *names: str, experiment: str, score: Row | None = None
) -> Row | None:
    """Write the page, and return what a link to it needs. Return None if the heatmap's files are gone."""
    source = (results.study_folder / picture_in_study).parent
    if not (source / "heatmap.json").exists():
        return None
    page = page_of("slide", *names)
    heatmap = _write(
        results.report, page, source, lambda name: results.report.picture(source / name), experiment, score
    )
    return heatmap | {"page": page, "thumbnail": results.report.picture(source / "thumbnail.jpg")}


def write_standalone_page(folder: Path, experiment: str) -> None:
    """Add `index.html` to a heatmap's own folder."""
    report = ReportFolder(folder)
    report.write_static()
    _write(report, "index.html", folder, str, experiment, None)


def _write(
    report: ReportFolder, page: str, source: Path, link: Callable[[str], str], experiment: str, score: Row | None
) -> Row:
    heatmap: Row = read_about(source) | {"experiment": experiment}
    report.write_page(
        page,
        "slide.html",
        title=heatmap["name"],
        heatmap=heatmap,
        score=score,
        note=note_on(heatmap),
        layers={name: link(file) for name, file in (("tissue", "tissue.jpg"), ("overlay", "overlay.png"))},
        patches={
            end: [patch | {"file": link(patch["file"])} for patch in heatmap.get(end, [])] for end in ("top", "bottom")
        },
    )
    return heatmap


def write_cohort_page(results: Results, cohort: str) -> None:
    slides = results.rows("FROM slides WHERE cohort = ? ORDER BY slide_id", cohort)
    by_class = results.rows(
        """SELECT coalesce(label, 'no label') AS x, coalesce(status, 'not looked at') AS series, count(*) AS y
        FROM slides WHERE cohort = ? GROUP BY ALL ORDER BY ALL""",
        cohort,
    )
    by_site = results.rows(
        """SELECT name, value AS x, coalesce(label, 'no label') AS series, count(*) AS y
        FROM slide_attributes JOIN slides USING (cohort, slide_id)
        WHERE cohort = ? AND name <> 'source_mpp' AND regexp_matches(name, ?) GROUP BY ALL ORDER BY ALL""",
        cohort,
        SITE_COLUMNS,
    )
    figures = [charts.bars("Slides by class", "", by_class)] + [
        charts.bars(f"Slides by {name}", name, [row for row in by_site if row["name"] == name])
        for name in sorted({row["name"] for row in by_site})
    ]
    results.report.write_page(
        page_of("cohort", cohort),
        "cohort.html",
        title=cohort,
        slides=len(slides),
        patients=len({slide["case_id"] for slide in slides}),
        figures=figures,
        unusable=[{key: slide[key] for key in ("slide_id", "status", "reason")} for slide in slides if slide["reason"]],
        gallery=[slide | {"picture": results.picture(slide["preview"])} for slide in slides if slide["preview"]],
    )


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


def ranked(results: Results) -> list[Row]:
    """Return the rows of `experiments`, by name, and within a sweep by validation. Each has its headline results."""
    return results.rows(
        """SELECT experiments.*, validation, pooled, low, high, mean, sd, patients, note, held_out, marks
        FROM experiments LEFT JOIN (FROM headline_metrics WHERE part = 'test') USING (experiment)
        ORDER BY coalesce(experiments.sweep, experiment), target, experiments.selection NULLS LAST,
            validation DESC NULLS LAST, experiment"""
    )


def marks_of(headlines: Sequence[Row]) -> list[Doubt]:
    return marks_among(kind for row in headlines for kind in row["marks"] or ())


def ranking_rows(experiments: Sequence[Row]) -> list[Row]:
    return [
        {
            "experiment": one["experiment"],
            "model": one["model"],
            "encoder": one["encoder"],
            "measure": f"{metric_name(one['metric'])} by {one['unit']}",
            "validation": one["validation"],
            "test": one["pooled"],
            "CI low": one["low"],
            "CI high": one["high"],
            "SD of folds": one["sd"],
            "test patients": one["patients"],
            "held out": one["held_out"],
            "marks": marks_of([one]) or None,
            "note": one["note"],
        }
        for one in experiments
    ]


def write_sweep_page(results: Results, sweep: str, members: Sequence[Row]) -> None:
    """`members` are from `ranked`."""
    results.report.write_page(
        page_of("sweep", sweep),
        "sweep.html",
        title=sweep,
        figures=[*_data_efficiency(results, sweep, members), _side_by_side(sweep, members)],
        rows=ranking_rows(members),
        marks=marks_of(members),
    )


def _side_by_side(sweep: str, members: Sequence[Row]) -> Chart:
    rows = [
        {"y": one["experiment"].removeprefix(f"{sweep}__")} | point
        for one in members
        for point in (
            {"series": "validation set", "x": one["validation"], "low": None, "high": None},
            {"series": "test set", "x": one["pooled"], "low": one["low"], "high": one["high"]},
        )
    ]
    caption = f"By {members[0]['unit']}. Validation is a mean over folds. Test is pooled, with its 95% interval."
    measure = metric_axis(members[0]["metric"], rows)
    return intervals(rows, measure, title="Validation and test", caption=caption, marks=marks_of(members))


def _data_efficiency(results: Results, sweep: str, members: Sequence[Row]) -> Iterator[Chart]:
    fractions = sorted({100 * one["label_fraction"] for one in members})
    points = results.rows(
        """SELECT experiment, model, cohort, part, 100 * label_fraction AS x, pooled AS y, low, high, marks
        FROM headline_metrics JOIN (SELECT experiment, sweep, model, label_fraction FROM experiments) USING (experiment)
        WHERE sweep = ? AND part IN ('test', 'external') AND pooled NOT NULL ORDER BY part DESC, cohort, x""",
        sweep,
    )
    for place in dict.fromkeys(Place(point["cohort"], point["part"]) for point in points) if fractions[1:] else ():
        there = [point for point in points if (point["cohort"], point["part"]) == place]
        rows = [
            {"series": re.sub(r"__f[\d_]*\d", "", point["experiment"].removeprefix(sweep))[2:] or point["model"]}
            | {name: point[name] for name in ("x", "y", "low", "high")}
            for point in there
        ]
        yield Chart(
            title=f"Data efficiency: {place}",
            caption=f"By {members[0]['unit']}, pooled over folds, with 95% intervals.",
            marks=marks_of(there),
            mark="lines+points",
            x=Axis("Training labels, %", (0, 102), ticks=fractions),
            y=metric_axis(members[0]["metric"], rows, "y"),
            rows=rows,
        )


def write_experiment_page(experiment: Experiment) -> None:
    results, name = experiment.results, experiment.name
    drawn = {
        slide: heatmap
        for row in experiment.rows("FROM heatmaps WHERE experiment = $1")
        if (slide := (row["cohort"], row["slide_id"]))
        if (heatmap := write_slide_page(results, row["path"], name, *slide, experiment=row["member"] or name))
    }
    errors = experiment.rows(
        """SELECT cohort, case_id AS patient, slide_id, label, predicted, confidence
        FROM confident_errors WHERE experiment = $1 ORDER BY rank"""
    )
    results.report.write_page(
        page_of("experiment", name),
        "experiment.html",
        title=name,
        experiment=experiment.row,
        cautions=list(cautions(experiment)),
        marks=experiment.marks(*experiment.places),
        warnings=experiment.warnings,
        findings=findings(experiment),
        tables=result_tables(experiment),
        performance=performance_charts(experiment),
        learning=learning_charts(experiment),
        errors=[error | {"page": drawn.get((error["cohort"], error["slide_id"]), {}).get("page")} for error in errors],
        heatmaps=list(drawn.values()),
        codebooks=list(_codebooks(experiment, list(drawn.values()))),
        flow=flow_table(experiment),
        methods=paragraphs_of(experiment.methods) if experiment.methods else {},
    )


def _codebooks(experiment: Experiment, heatmaps: Sequence[Row]) -> Iterator[Row]:
    """Yield the example patches of each fold that drew a map of words, and of fold 0, which draws those of scans."""
    slides: dict[tuple[str, int], list[str]] = defaultdict(list, {(experiment.name, 0): []})
    for heatmap in (heatmap for heatmap in heatmaps if heatmap["kind"] == "word"):
        slides[heatmap["experiment"], heatmap["folds"][0]].append(heatmap["name"])
    for name, fold in sorted(slides):
        query = "FROM word_examples WHERE experiment = ? AND fold = ? AND picture NOT NULL ORDER BY word, rank"
        if examples := experiment.results.rows(query, name, fold):
            yield {
                "name": f"Fold {fold}" if name == experiment.name else f"Fold {fold} of {name}",
                "slides": slides[name, fold],
                "examples": [one | {"picture": experiment.results.picture(one["picture"])} for one in examples],
            }


def write_site(
    database: duckdb.DuckDBPyConnection, study_folder: Path, folder: Path, *, inboxes: Sequence[str]
) -> None:
    results = Results(database, study_folder, report := ReportFolder(folder))
    report.write_static()
    cohorts = results.rows(
        """SELECT cohort, count(*) AS slides, count(DISTINCT case_id) AS patients,
        count(*) FILTER (status <> 'ok') AS unusable
        FROM slides GROUP BY ALL ORDER BY ALL"""
    )
    for cohort in cohorts:
        write_cohort_page(results, cohort["cohort"])
    experiments = ranked(results)
    for experiment in experiments:
        write_experiment_page(Experiment(results, experiment))
    sweeps = sorted({experiment["sweep"] for experiment in experiments} - {None})
    for sweep in sweeps:
        write_sweep_page(results, sweep, [one for one in experiments if one["sweep"] == sweep])
    counts = [write_inbox_page(results, inbox) for inbox in inboxes]
    report.write_page(
        "index.html",
        "index.html",
        title=study_folder.name,
        cohorts=cohorts,
        experiments=ranking_rows(experiments),
        marks=marks_of(experiments),
        sweeps=sweeps,
        inboxes=counts,
        warnings=results.rows("SELECT kind, effect, subject, cohort, message FROM warnings ORDER BY ALL"),
    )
    report.remove_the_rest()
