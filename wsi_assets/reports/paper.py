"""Write the paper's figures and texts, and hand over the rows behind them."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from wsi_assets.doubts import Doubt, Effect
from wsi_assets.reports.charts import Exhibit
from wsi_assets.reports.checklists import REMARK, TRIPOD, checklist
from wsi_assets.reports.citations import bibtex, cite, cited_in
from wsi_assets.reports.disclosure import FEWEST_HOLDERS
from wsi_assets.reports.experiment import Experiment
from wsi_assets.reports.findings import findings_of
from wsi_assets.reports.panels import METHODS, Panel
from wsi_assets.reports.paper_figures import flow_diagrams, heatmaps
from wsi_assets.reports.patients import patient_table
from wsi_assets.reports.printing import print_figures
from wsi_assets.reports.wording import Row, filled_columns, number
from wsi_assets.scoring import NOTICE

_MARKUP = re.compile(r"[\\`*\[\]|$~^@]|<(?=[A-Za-z/!?])|&(?=#?\w+;)|(?<!\w)_+|_+(?!\w)")
"""An underscore within a word, as in os_days, is no markup."""


def write_manuscript(
    experiment: Experiment, folder: Path, *, columns: Mapping[str, bool], pseudonym_of: Callable[[str, str], str]
) -> list[Exhibit]:
    """Write all but the CSV files. `columns` are for the table of patients. `pseudonym_of` takes a cohort and an id."""
    paragraphs, tables, charts = findings_of(experiment)
    figures = [*flow_diagrams(experiment), *charts, *heatmaps(experiment, pseudonym_of)]
    tables, methods = [patient_table(experiment, columns), *tables], experiment.methods
    _print(figures, folder)
    files = {one.name: f"{one.stem}.{'pdf' if one.figure else 'csv'}" for one in (*tables, *figures)}
    files |= {f"adjusted_{one.name}": files[one.name] for one in tables if one.rows[0].get("p, adjusted")}
    texts = {
        "methods.md": ["# Methods", *(f"**{heading}.** {_escaped(text)}" for heading, text in methods.items())],
        "results.md": [*_results(experiment, paragraphs), *_exhibits(figures, tables)],
    }
    checklists = {"tripod_ai.md": ("TRIPOD+AI", "tripod", TRIPOD)}
    checklists |= {"remark.md": ("REMARK", "remark", REMARK)} if experiment.quantity == "risk" else {}
    for name, (title, source, items) in checklists.items():
        advice = f"The numbers are those of the checklist{cite(source)}. Read its own words before you submit."
        rows = checklist(items, methods, files | {"results.md": "results.md"})
        texts[name] = [f"# {title}", advice, _markdown_table(list(rows))]
    _write(texts, folder)
    return [*figures, *tables]


def write_panel(panel: Panel, folder: Path) -> list[Exhibit]:
    """Write what a sweep's members have in common, but for the CSV files."""
    figures, table = list(panel.charts), panel.table
    _print(figures, folder)
    each = "Each member's own methods, results and cautions are in the folder `experiments`."
    results = [f"Of the sweep {_escaped(panel.sweep)}. {NOTICE}", _escaped(" ".join(panel.sentences)), each]
    methods = ["# Methods", f"**Panel.** {_escaped(METHODS)}", each]
    _write({"methods.md": methods, "results.md": ["# Results", *results, *_exhibits(figures, [table])]}, folder)
    return [*figures, table]


def _print(figures: Sequence[Exhibit], folder: Path) -> None:
    (folder / "figures").mkdir()
    for one in figures:
        assert one.figure
        footnote = f"Marks: {', '.join(one.marks)}" if one.marks else ""  # It is often passed on without its legend.
        print_figures([one.figure], folder / f"{one.stem}.svg", folder / f"{one.stem}.pdf", footnote=footnote)


def _write(texts: Mapping[str, list[str]], folder: Path) -> None:
    """Write each file's blocks of Markdown, with the references that they cite."""
    cited = set()
    for name, blocks in texts.items():
        if sources := cited_in(" ".join(blocks)):
            blocks += ["## References", "\n".join(f"- {source}" for source in sources)]
            cited.update(sources)
        (folder / name).write_text("\n\n".join(blocks) + "\n", encoding="utf-8")
    (folder / "references.bib").write_text("\n".join(map(bibtex, sorted(cited))), encoding="utf-8")


def csv_rows(exhibit: Exhibit) -> Iterator[list[object]]:
    """Yield a header and the rows, under the axes' own names, with their marks and with nothing that names a slide."""
    layout = exhibit.figure["layout"] if exhibit.figure else {}
    titles = {name: layout[f"{name}axis"]["title"]["text"] or "group" for name in "xy" if layout}
    columns = [column for column in exhibit.rows[0] if column != "text"]
    marks = {"marks": " ".join(exhibit.marks)} if exhibit.marks else {}
    yield [*(titles.get(column, column) for column in columns), *marks]
    for row in exhibit.rows:
        yield [*(row[column] for column in columns), *marks.values()]


def _legend(exhibit: Exhibit) -> str:
    text = " ".join([exhibit.caption, *(f"Mark {mark}: {mark.message}" for mark in exhibit.marks)])
    return f"**{_escaped(exhibit.title)}.** {_escaped(text)}"


def _results(experiment: Experiment, paragraphs: Sequence[str]) -> Iterator[str]:
    yield from ("# Results", f"Of the experiment {_escaped(experiment.name)}. {NOTICE}")
    yield from map(_escaped, paragraphs)
    # A warning's own message names slides and patients.
    doubts = dict.fromkeys([*experiment.marks, *(Doubt.of(row["kind"]) for row in experiment.warnings)])
    if warnings := [*(one.message for one in doubts if one.outcome is not Effect.INFORM), *experiment.cautions()]:
        yield "## Cautions"
        yield "Settle each, or report it as a limitation. The study's report gives the particulars."
        yield "\n".join(f"- {_escaped(warning)}" for warning in warnings)


def _exhibits(figures: Sequence[Exhibit], tables: Sequence[Exhibit]) -> Iterator[str]:
    yield "## Tables"
    yield f"Tables and figures name no category that under {FEWEST_HOLDERS} patients have, apart from the outcome's."
    for table in tables:
        yield f"{_legend(table)} (`{table.stem}.csv`)"
        yield _markdown_table(table.rows)
    yield "## Figures"
    for figure in figures:
        yield f"![]({figure.stem}.svg)"
        yield f"{_legend(figure)} (`{figure.stem}.pdf`)"


def _markdown_table(rows: Sequence[Row]) -> str:
    columns = filled_columns(rows)
    lines = [map(_escaped, columns), ["---"] * len(columns), *([_cell(row[name]) for name in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _cell(value: object) -> str:
    return "" if value is None else number(value) if isinstance(value, float) else _escaped(str(value))


def _escaped(text: str) -> str:
    return _MARKUP.sub(lambda found: "".join(f"\\{sign}" for sign in found[0]), " ".join(text.split()))
