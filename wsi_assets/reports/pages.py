"""The whole report: its front page, and a page for each cohort, experiment, sweep and inbox."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import duckdb
import jinja2

from wsi_assets.drafts import replace_bytes
from wsi_assets.errors import counted
from wsi_assets.reports.charts import MOST_IN_LEGEND, PRINCIPAL_AXES, Exhibit, axis, figure, series
from wsi_assets.reports.cohort import cohort_content
from wsi_assets.reports.experiment import Experiment, Results
from wsi_assets.reports.figures import losses
from wsi_assets.reports.findings import findings_of
from wsi_assets.reports.panels import Panel, data_efficiency, side_by_side
from wsi_assets.reports.wording import Row, filled_columns, heatmap_note, marks_of, metric_name, number, read_heatmap
from wsi_assets.scoring import NOTICE

OUR_NAMES = re.compile(r"pages/\w+-[\w-]*-[0-9a-f]{8}\.html|pictures/[0-9a-f]{24}\.\w+")
_NEWEST = 500
_RANKED = """SELECT experiments.*, validation, pooled AS test, low AS "CI low", high AS "CI high", sd AS "SD of folds",
        patients AS "test patients", note, held_out, marks
    FROM experiments LEFT JOIN (FROM headline_metrics WHERE part = 'test') USING (experiment)
    ORDER BY coalesce(experiments.sweep, experiment), target, experiments.selection NULLS LAST,
        validation DESC NULLS LAST, experiment"""
"""The experiments with their headline results: by name, and within a sweep by validation."""
_PCA = """SELECT {} AS called, coalesce(called, label, 'no label') AS series, x, y, slide_id AS text,
        CASE part WHEN 'external' THEN cohort END AS cohort
    FROM pca_{} WHERE experiment = $experiment ORDER BY x, y"""
"""The stored order is that of the ids."""
_HIDISC_LOSSES = """UNPIVOT (
    SELECT run AS fold, avg(step) AS x, avg(patch_loss) AS patch, avg(slide_loss) AS slide, avg(patient_loss) AS patient
    FROM (SELECT *, ntile(100) OVER (PARTITION BY run ORDER BY step) AS bin FROM hidisc_curves
        WHERE run = $encoder OR starts_with(run, $encoder || '.' || coalesce($sweep, $experiment) || '.'))
    GROUP BY run, bin
) ON patch, slide, patient INTO NAME series VALUE y ORDER BY ALL"""
_INBOX_TABLES = {
    "Shifts": """SELECT batch, model_version, strftime(last_at, '%Y-%m-%d %H:%M') AS "until (UTC)", scans, against,
        format('{:.1g}', p_value) AS "p value", CASE WHEN accepted THEN 'accepted' WHEN shifted THEN '⚠ shifted'
        WHEN p_value IS NULL THEN 'not tested' ELSE 'no shift' END AS verdict
        FROM inbox_shifts WHERE inbox = ? ORDER BY batch DESC LIMIT 25""",
    "In the shadow": "SELECT * EXCLUDE (inbox) FROM challengers WHERE inbox = ? ORDER BY experiment",
    "By week": "SELECT * EXCLUDE (inbox, predicted) FROM inbox_drift WHERE inbox = ? ORDER BY week DESC",
    "Against labels": """SELECT experiment, model_version, slides, excluded, seen_in_training, auc, auc_low, auc_high,
        accuracy, coverage, marks FROM inbox_metrics WHERE inbox = ? ORDER BY ALL""",
    "Against first scans": """SELECT count(*) AS pairs, agreement_rate,
        avg(abs(probability_change)) AS mean_probability_change FROM rescan_agreement WHERE inbox = ? GROUP BY ALL""",
}


class ReportFolder:
    """Opening it writes the scripts and styles that its pages share."""

    def __init__(self, folder: Path, study_folder: Path) -> None:
        self.folder, self.study_folder = folder, study_folder
        self._wanted: set[Path] = set()
        plotly = files("plotly") / "package_data" / "plotly.min.js"
        for script in (*(files("wsi_assets.reports") / "static").iterdir(), plotly):
            self._write(f"static/{script.name}", script.read_bytes())

    def write_page(self, kind: str, title: str, path: str | None = None, **content: Any) -> None:
        """`kind` names its template."""
        path = path or page_of(kind, title)
        content |= {"title": title, "root": "../" * path.count("/"), "notice": NOTICE, "picture": self.picture}
        self._write(path, _templates().get_template(f"{kind}.html").render(content).encode())

    def picture(self, path: Path | str) -> str:
        """Take a picture's path in the study, and return its copy's. It is copied once, unless it is made again."""
        source = self.study_folder / path
        if source.is_relative_to(self.folder):
            return source.relative_to(self.folder).as_posix()
        stored = source.parts[-4:], source.exists() and source.stat().st_mtime_ns
        name = f"pictures/{hashlib.sha256(repr(stored).encode()).hexdigest()[:24]}{source.suffix}"
        target = self.folder / name
        self._wanted.add(target)
        if not target.exists() and source.exists():
            replace_bytes(target, source.read_bytes())
        return name

    def remove_the_rest(self) -> None:
        """Remove our pages and pictures that are no longer wanted, and nothing that someone else put there."""
        for path in set(self.folder.glob("p*/*")) - self._wanted:
            if OUR_NAMES.fullmatch(path.relative_to(self.folder).as_posix()):
                path.unlink()

    def _write(self, name: str, content: bytes) -> None:
        target = self.folder / name
        self._wanted.add(target)
        if not (target.exists() and target.read_bytes() == content):
            replace_bytes(target, content)


def page_of(kind: str, *names: str) -> str:
    """Return a page's path. Any text can name it, and no two names share one, even where case is ignored."""
    readable = re.sub(r"[^A-Za-z0-9_-]+", "_", "-".join(names))[:80]
    return f"pages/{kind}-{readable}-{hashlib.sha256(repr(names).encode()).hexdigest()[:8]}.html"


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("wsi_assets.reports"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.globals["page_of"] = page_of
    environment.filters |= {
        "counted": counted,
        "figures": number,
        "filled_columns": filled_columns,
        "loads": json.loads,
    }
    return environment


def write_standalone_page(folder: Path, experiment: str) -> None:
    """Add `index.html` to a heatmap's own folder."""
    _write_slide_page(ReportFolder(folder, folder), "index.html", "heatmap.png", experiment)


def _write_slide_page(
    report: ReportFolder, page: str, picture: str, experiment: str, score: Row | None = None
) -> Row | None:
    """Write the page of this picture's heatmap, and return what a link to it needs, or None if its files are gone."""
    source = (report.study_folder / picture).parent
    if not (source / "heatmap.json").exists():
        return None
    heatmap: Row = read_heatmap(source) | {"experiment": experiment, "page": page, "source": source}
    report.write_page("slide", heatmap["name"], page, heatmap=heatmap, score=score, note=heatmap_note(heatmap))
    return heatmap | {"thumbnail": report.picture(source / "thumbnail.jpg")}


def _write_inbox_page(report: ReportFolder, results: Results, inbox: str) -> Row:
    """Write the page, and return the inbox's counts for the front page."""
    (counts,) = results.rows(
        """SELECT $1 AS inbox, count(*) AS scans, count(*) FILTER (doubtful) AS doubtful,
        count(*) FILTER (status <> 'ok') AS unusable,
        (SELECT arg_max(if(shifted AND NOT accepted, 'from the ' || against || ' scans', ''), batch) FROM inbox_shifts
            WHERE inbox = $1).nullif('') AS shift
        FROM scores WHERE inbox = $1""",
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
        if score["heatmap"]:
            page = page_of("slide", inbox, score["scan_id"], *([score["experiment"]] if score["chained"] else []))
            score["drawn"] = _write_slide_page(report, page, score["heatmap"], score["experiment"], score)
    report.write_page(
        "inbox",
        inbox,
        scans=scans,
        sent_on={score["scan_id"]: score for score in sent_on},
        total=counts["scans"],
        shift=counts["shift"],
        cases=results.rows("FROM case_scores WHERE inbox = ? ORDER BY scored_at DESC LIMIT ?", inbox, _NEWEST),
        tables={title: results.rows(query, inbox) for title, query in _INBOX_TABLES.items()},
    )
    return counts


def _write_experiment_page(report: ReportFolder, experiment: Experiment) -> None:
    name, drawn = experiment.name, {}
    for row in experiment.rows_of("heatmaps"):
        slide = row["cohort"], row["slide_id"]
        if heatmap := _write_slide_page(report, page_of("slide", name, *slide), row["path"], row["member"] or name):
            drawn[slide] = heatmap
    errors = experiment.rows(
        """SELECT cohort, case_id AS patient, slide_id, label, predicted, confidence
        FROM confident_errors WHERE experiment = $experiment ORDER BY rank"""
    )
    paragraphs, tables, charts = findings_of(experiment)
    report.write_page(
        "experiment",
        name,
        experiment=experiment,
        paragraphs=paragraphs,
        tables=tables,
        performance=charts,
        learning=list(filter(None, _learning_charts(experiment))),
        errors=[error | {"page": drawn.get((error["cohort"], error["slide_id"]), {}).get("page")} for error in errors],
        heatmaps=list(drawn.values()),
        codebooks=list(_codebooks(experiment, list(drawn.values()))),
    )


def _learning_charts(experiment: Experiment) -> Iterator[Exhibit]:
    yield losses(experiment.rows_of("training_curves", "ORDER BY fold, epoch"))
    slides, patches = (experiment.rows(_PCA.format(*source)) for source in (("NULL", "slides"), ("called", "patches")))
    many = " The classes are too many for a legend." * (len(experiment.classes) > MOST_IN_LEGEND)
    calls = "as the model calls them" if any(row["called"] for row in patches) else "by their slide's label"
    for name, rows, which, colours in (
        ("slides", slides, "The slides", "by their label"),
        ("patches", patches, "A sample of the patches", calls),
    ):
        caption = f"{which} that fold 0 did not train on, in its model's own space, coloured {colours}.{many}"
        points = figure(series(rows, "markers", classes=experiment.colour_order), *PRINCIPAL_AXES)
        yield Exhibit(f"pca_{name}", f"Held-out {name}", caption, rows, points)
    rows = experiment.rows(_HIDISC_LOSSES)
    lines = figure(series(rows, "lines"), axis("Step"), axis("Loss"))
    yield Exhibit("hidisc_loss", "HiDisc loss by level", "One line for each training of the encoder.", rows, lines)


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
                "examples": examples,
            }


def _asked_heatmaps(folder: Path) -> Iterator[Row]:
    """Yield those that `wsi-assets heatmap` has written into the report's folder."""
    for page in sorted(folder.glob("heatmaps/*/index.html")):
        with suppress(OSError, ValueError):  # The folder is the user's to change.
            yield read_heatmap(page.parent) | {"folder": page.parent.name}


def write_site(
    database: duckdb.DuckDBPyConnection, study_folder: Path, folder: Path, *, inboxes: Sequence[str]
) -> None:
    results, report = Results(database, study_folder), ReportFolder(folder, study_folder)
    cohorts = results.rows(
        """SELECT cohort, count(*) AS slides, count(DISTINCT case_id) AS patients,
        count(*) FILTER (status <> 'ok') AS unusable
        FROM slides GROUP BY ALL ORDER BY ALL"""
    )
    for cohort in cohorts:
        report.write_page("cohort", cohort["cohort"], cohort=cohort, **cohort_content(results, cohort["cohort"]))
    experiments = results.rows(_RANKED)
    for experiment in experiments:
        experiment["measure"] = f"{metric_name(experiment['metric'])} by {experiment['unit']}"
        experiment["marks"] = marks_of([experiment]) or None
        _write_experiment_page(report, Experiment(results, experiment["experiment"]))
    sweeps = sorted({experiment["sweep"] for experiment in experiments} - {None})
    for sweep in sweeps:
        members = [one for one in experiments if one["sweep"] == sweep]
        figures = [*data_efficiency(results, sweep, members), side_by_side(sweep, members)]
        panel = Panel(results, sweep)
        report.write_page("sweep", sweep, members=members, figures=figures, marks=marks_of(members), panel=panel)
    report.write_page(
        "index",
        study_folder.name,
        "index.html",
        cohorts=cohorts,
        experiments=experiments,
        marks=marks_of(experiments),
        sweeps=sweeps,
        heatmaps=list(_asked_heatmaps(folder)),
        inboxes=[_write_inbox_page(report, results, inbox) for inbox in inboxes],
        warnings=results.rows("SELECT kind, effect, subject, cohort, message FROM warnings ORDER BY ALL"),
    )
    report.remove_the_rest()
