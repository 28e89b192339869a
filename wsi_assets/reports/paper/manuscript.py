"""Write the paper's figures and texts, and hand over the rows behind them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from wsi_assets.doubts import Doubt, Effect
from wsi_assets.reports.citations import SOURCES, cite, cited_in
from wsi_assets.reports.experiment import Experiment
from wsi_assets.reports.figures import learning_charts, performance_charts
from wsi_assets.reports.findings import cautions, findings
from wsi_assets.reports.methods import paragraphs_of
from wsi_assets.reports.paper import markdown
from wsi_assets.reports.paper.drawing import save_chart
from wsi_assets.reports.paper.flow_diagram import save_flow_diagram
from wsi_assets.reports.paper.heatmap_figure import HeatmapFigure
from wsi_assets.reports.paper.markdown import escaped
from wsi_assets.reports.paper.patient_table import patient_table
from wsi_assets.reports.paper.tripod import checklist
from wsi_assets.reports.rows import Row
from wsi_assets.reports.tables import Table, result_tables
from wsi_assets.scoring import NOTICE


class Exhibit(NamedTuple):
    """A figure or a table."""

    stem: str
    """The path of its files in the paper, without their suffix."""
    title: str
    caption: str
    rows: Sequence[Row]
    marks: Sequence[Doubt] = ()

    @property
    def legend(self) -> str:
        text = " ".join([self.caption, *(f"Mark {mark}: {mark.message}" for mark in self.marks)])
        return f"**{escaped(self.title)}.** {escaped(text)}"

    @property
    def data(self) -> list[Row]:
        """Its rows with their marks, for a file that has no legend."""
        return [row | ({"marks": " ".join(self.marks)} if self.marks else {}) for row in self.rows]


def write_manuscript(
    experiment: Experiment, folder: Path, *, columns: Mapping[str, bool], pseudonym_of: Callable[[str, str], str]
) -> list[Exhibit]:
    """`columns` are those of the table of patients. `pseudonym_of` takes a cohort and a slide's id."""
    (folder / "figures").mkdir()
    figures = list(_saved_figures(experiment, folder, pseudonym_of))
    tables = list(map(_exhibit, [patient_table(experiment, columns), *result_tables(experiment)]))
    paragraphs = paragraphs_of(experiment.methods)
    items = checklist(paragraphs, [f"{one.stem}.csv" for one in tables] + [f"{one.stem}.pdf" for one in figures])
    texts = {
        "methods.md": ["# Methods", *(f"**{heading}.** {escaped(text)}" for heading, text in paragraphs.items())],
        "results.md": list(_results(experiment, figures, tables)),
        "tripod_ai.md": [
            "# TRIPOD+AI",
            f"The numbers are those of the checklist{cite('tripod')}. Read its own words before you submit.",
            markdown.table(items),
        ],
    }
    cited = {name: cited_in(" ".join(blocks)) for name, blocks in texts.items()}
    for name, blocks in texts.items():
        references = ["## References", "\n".join(f"- {source}" for source in cited[name])] if cited[name] else []
        (folder / name).write_text(markdown.document([*blocks, *references]), encoding="utf-8")
    sources = (source for source in SOURCES.values() if any(source in own for own in cited.values()))
    (folder / "references.bib").write_text("\n".join(source.bibtex() for source in sources), encoding="utf-8")
    return [*figures, *tables]


def _exhibit(table: Table) -> Exhibit:
    return Exhibit(f"tables/{table.name}", table.title, table.caption, table.rows, table.marks)


def _saved_figures(experiment: Experiment, folder: Path, pseudonym_of: Callable[[str, str], str]) -> Iterator[Exhibit]:
    for cohort in dict.fromkeys(step["cohort"] for step in experiment.flow):
        stem = "figures/flow" if cohort == experiment.row["cohort"] else f"figures/flow_external_{cohort}"
        steps = [step for step in experiment.flow if step["cohort"] == cohort]
        save_flow_diagram(steps, folder / stem)
        yield Exhibit(
            stem, f"Flow of slides and patients: {cohort}", "A patient is left out with their last slide.", steps
        )
    for chart in (*performance_charts(experiment), *learning_charts(experiment)):
        save_chart(chart, folder / (stem := f"figures/{chart.name}"))
        ticks = " Ticks mark censoring." if chart.at_risk else ""
        yield Exhibit(stem, chart.title, chart.caption + ticks, chart.data(), chart.marks)
    for number, row in enumerate(experiment.rows("FROM heatmaps WHERE experiment = $1"), start=1):
        heatmap = HeatmapFigure((experiment.results.study_folder / row["path"]).parent)
        heatmap.save(folder / (stem := f"figures/heatmap_{number:02}"))
        slide = pseudonym_of(row["cohort"], row["slide_id"])
        title = f"Heatmap of {slide} of {row['cohort']}" + (f", by {row['member']}" if row["member"] else "")
        yield Exhibit(stem, title, heatmap.caption, list(heatmap.data(slide)))


def _results(experiment: Experiment, figures: Sequence[Exhibit], tables: Sequence[Exhibit]) -> Iterator[str]:
    yield from ("# Results", f"Of the experiment {escaped(experiment.name)}. {NOTICE}")
    yield from map(escaped, findings(experiment))
    # A warning's own message names slides and patients.
    doubts = dict.fromkeys(
        [*experiment.marks(*experiment.places), *(Doubt.of(row["kind"]) for row in experiment.warnings)]
    )
    if warnings := [*(one.message for one in doubts if one.outcome is not Effect.INFORM), *cautions(experiment)]:
        yield "## Cautions"
        yield "Settle each, or report it as a limitation. The study's report gives the particulars."
        yield "\n".join(f"- {escaped(warning)}" for warning in warnings)
    yield "## Tables"
    for table in tables:
        yield f"{table.legend} (`{table.stem}.csv`)"
        yield markdown.table(table.rows)
    yield "## Figures"
    for figure in figures:
        yield f"![]({figure.stem}.svg)"
        yield f"{figure.legend} (`{figure.stem}.pdf`)"
