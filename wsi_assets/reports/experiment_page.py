"""An experiment: how well it does, where it fails, and how it was made."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from wsi_assets.reports.experiment import Experiment
from wsi_assets.reports.figures import learning_charts, performance_charts
from wsi_assets.reports.findings import cautions, findings
from wsi_assets.reports.folder import page_of
from wsi_assets.reports.methods import paragraphs_of
from wsi_assets.reports.rows import Row
from wsi_assets.reports.slide_page import write_slide_page
from wsi_assets.reports.tables import flow_table, result_tables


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
