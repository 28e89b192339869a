"""Write the paper's figures and texts, and hand over the rows behind them."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from html import unescape
from pathlib import Path
from typing import NamedTuple

from wsi_assets.doubts import Doubt, Effect
from wsi_assets.reports.charts import Exhibit
from wsi_assets.reports.citations import SOURCES, cite, cited_in
from wsi_assets.reports.disclosure import FEWEST_HOLDERS
from wsi_assets.reports.experiment import Experiment, cautions, result_paragraphs
from wsi_assets.reports.figures import learning_charts, performance_charts
from wsi_assets.reports.methods import paragraphs_of
from wsi_assets.reports.paper_figures import flow_diagram, heatmap_exhibit
from wsi_assets.reports.printing import print_figures
from wsi_assets.reports.tables import FLOW_CAPTION, FLOW_TITLE, patient_table, result_tables
from wsi_assets.reports.wording import Row, filled_columns, number
from wsi_assets.scoring import NOTICE

_MARKUP = re.compile(r"[\\`*\[\]|$~^@]|<(?=[A-Za-z/!?])|&(?=#?\w+;)|(?<!\w)_+|_+(?!\w)")
"""An underscore within a word, as in os_days, is no markup."""


def _escaped(text: str) -> str:
    return _MARKUP.sub(lambda found: "".join(f"\\{sign}" for sign in found[0]), " ".join(text.split()))


def _markdown_table(rows: Sequence[Row]) -> str:
    columns = filled_columns(rows)
    lines = [map(_escaped, columns), ["---"] * len(columns), *([_cell(row[name]) for name in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _cell(value: object) -> str:
    return "" if value is None else number(value) if isinstance(value, float) else _escaped(str(value))


class _Item(NamedTuple):
    number: str
    topic: str
    sources: str = ""
    """Headings of the methods and names of figures and tables, between commas. Those that exist are named."""
    left: str = ""
    """What the author must add, even where they all exist."""


_ITEMS = (
    _Item("1", "Title", left="Name the kind of study, the population and the outcome."),
    _Item("2", "Abstract", left="Write it, by the checklist for abstracts."),
    _Item("3a", "Context", left="Give the clinical setting, the reason for the model, and earlier models."),
    _Item("3b", "Intended use", left="Say for whom it is, who would use it, and at what point of care."),
    _Item("3c", "Inequalities", left="Say what is known of them."),
    _Item("4", "Objectives", left="State them."),
    _Item("5a", "Sources of data", "Patients and slides", "Say where the data came from, and whom they represent."),
    _Item("5b", "Dates", left="Give those of accrual and of follow-up."),
    _Item("6a", "Setting", left="Describe the centres."),
    _Item("6b", "Eligibility", "Patients and slides", "Say how patients came to be in the sheet."),
    _Item("6c", "Treatments", left="Describe any that matter."),
    _Item("7", "Data preparation", "Images", "Add staining, scanning, and all that was done before this study."),
    _Item("8a", "Outcome", "Outcome", "Say what the columns mean, in what unit, and how and when they were assessed."),
    _Item("8b", "Assessors of the outcome", left="Describe them, where it took judgement."),
    _Item("8c", "Blinding of the outcome", left="Say whether there was any."),
    _Item("9a", "Choice of predictors", "Images, Covariates", "Say why these were chosen."),
    _Item("9b", "Predictors", "Images, Covariates", "Say how and when they were measured, and whether blind."),
    _Item("9c", "Assessors of predictors", left="Describe them, where it took judgement."),
    _Item("10", "Sample size", "Patients and slides", "Justify it."),
    _Item("11", "Missing data", "Patients and slides, Covariates, patients"),
    _Item("12a", "Use of the data", "Splits"),
    _Item("12b", "Handling of predictors", "Model, Covariates"),
    _Item(
        "12c", "Building the model", "Model, Training, Selection, Covariates", "Add why, and all else that you tried."
    ),
    _Item("12d", "Differences between centres", left="Say how you measured them, as by subgroups of site."),
    _Item("12e", "Measures of performance", "Statistics", "Add any measure of clinical use."),
    _Item("12f", "Updating the model", left="Say whether you changed anything after seeing test results."),
    _Item("12g", "Making predictions", "Predictions, Software"),
    _Item("13", "Class imbalance", "Training", "Say why it was handled as it was, if at all."),
    _Item("14", "Fairness", "subgroups", "Say what you did about it, and why."),
    _Item("15", "Output and thresholds", "Predictions", "Give the reason for any threshold."),
    _Item("16", "Training against evaluation", "Splits, patients", "Name any difference in setting or definitions."),
    _Item("17", "Ethics", left="Name the approval, and the consent or its waiver."),
    _Item("18a", "Funding", left="Name it, and the funders' role."),
    _Item("18b", "Conflicts of interest", left="Declare them."),
    _Item("18c", "Protocol", left="Say where it is, or that there was none."),
    _Item("18d", "Registration", left="Give it, or say that there was none."),
    _Item("18e", "Sharing data", left="Say who can get them, and how."),
    _Item("18f", "Sharing code", "Software", "Say where study.toml and any plug-in can be found."),
    _Item("19", "Patient and public involvement", left="Describe it, or say that there was none."),
    _Item("20a", "Flow of participants", "flow, patients"),
    _Item("20b", "Characteristics", "patients", "Add what the sheet lacks, such as dates and treatments."),
    _Item("20c", "Characteristics in evaluation", "patients", "Comment on any external cohort's differences."),
    _Item(
        "21",
        "Numbers in each analysis",
        "Splits, Outcome, folds",
        "Add the events in each part, from the table splits.",
    ),
    _Item("22", "The full model", left="Share the folder from `export --experiment`, and give its terms."),
    _Item("23a", "Performance", "performance, subgroups", "Check that every subgroup that matters is there."),
    _Item("23b", "Performance between centres", left="Report it, if you examined it."),
    _Item("24", "Results of updating", left="Report them, if there was any."),
    _Item("25", "Interpretation", left="Give it, with fairness and earlier studies."),
    _Item("26", "Limitations", left="Discuss them, beginning with any cautions in results.md."),
    _Item("27a", "Poor input in use", left="Say how it should be found and handled."),
    _Item("27b", "What users must do", left="Say what they must do and know."),
    _Item("27c", "Next steps", left="Discuss them."),
)


def _checklist(headings: Collection[str], files: Collection[str]) -> list[Row]:
    """Take the headings of the methods, and the paths of the figures and tables."""
    rows = []
    for item in _ITEMS:
        sources = item.sources.split(", ") if item.sources else []
        places = [f"Methods: {name}" for name in headings if name.startswith(tuple(sources))]
        places += [file for name in sources if name.islower() for file in files if f"/{name}" in file]
        status = "left to the author" if not places else "partly covered" if item.left else "covered"
        left = item.left or (None if places else "Describe it.")
        rows.append(
            {"item": item.number, "topic": item.topic, "status": status, "where": "; ".join(places), "to add": left}
        )
    return rows


def write_manuscript(
    experiment: Experiment, folder: Path, *, columns: Mapping[str, bool], pseudonym_of: Callable[[str, str], str]
) -> list[Exhibit]:
    """Write all but the CSV files. `columns` are for the table of patients. `pseudonym_of` takes a cohort and an id."""
    figures = list(_figures(experiment, pseudonym_of))
    tables = [patient_table(experiment, columns), *result_tables(experiment)]
    (folder / "figures").mkdir()
    for one in figures:
        assert one.figure
        footnote = f"Marks: {', '.join(one.marks)}" if one.marks else ""  # It is often passed on without its legend.
        print_figures([one.figure], folder / f"{one.stem}.svg", folder / f"{one.stem}.pdf", footnote=footnote)
    paragraphs = paragraphs_of(experiment.methods)
    items = _checklist(paragraphs, [f"{one.stem}.csv" for one in tables] + [f"{one.stem}.pdf" for one in figures])
    texts = {
        "methods.md": ["# Methods", *(f"**{heading}.** {_escaped(text)}" for heading, text in paragraphs.items())],
        "results.md": list(_results(experiment, figures, tables)),
        "tripod_ai.md": [
            "# TRIPOD+AI",
            f"The numbers are those of the checklist{cite('tripod')}. Read its own words before you submit.",
            _markdown_table(items),
        ],
    }
    cited = {name: cited_in(" ".join(blocks)) for name, blocks in texts.items()}
    for name, blocks in texts.items():
        references = ["## References", "\n".join(f"- {source}" for source in cited[name])] if cited[name] else []
        (folder / name).write_text("\n\n".join([*blocks, *references]) + "\n", encoding="utf-8")
    sources = (source for source in SOURCES.values() if any(source in own for own in cited.values()))
    (folder / "references.bib").write_text("\n".join(source.bibtex() for source in sources), encoding="utf-8")
    return [*figures, *tables]


def csv_rows(exhibit: Exhibit) -> Iterator[list[object]]:
    """Yield a header and the rows, under the axes' own names, with their marks and with nothing that names a slide."""
    layout = exhibit.figure["layout"] if exhibit.figure else {}
    titles = {name: unescape(layout[f"{name}axis"]["title"]["text"]) or "group" for name in "xy" if layout}
    columns = [column for column in exhibit.rows[0] if column != "text"]
    marks = {"marks": " ".join(exhibit.marks)} if exhibit.marks else {}
    yield [*(titles.get(column, column) for column in columns), *marks]
    for row in exhibit.rows:
        yield [*(row[column] for column in columns), *marks.values()]


def _figures(experiment: Experiment, pseudonym_of: Callable[[str, str], str]) -> Iterator[Exhibit]:
    for cohort in dict.fromkeys(step["cohort"] for step in experiment.flow):
        name = "flow" if cohort == experiment.row["cohort"] else f"flow_external_{cohort}"
        steps = [step for step in experiment.flow if step["cohort"] == cohort]
        yield Exhibit(name, f"{FLOW_TITLE}: {cohort}", FLOW_CAPTION, steps, flow_diagram(steps))
    yield from (*performance_charts(experiment), *learning_charts(experiment))
    for position, row in enumerate(experiment.rows("FROM heatmaps WHERE experiment = $1"), start=1):
        slide = pseudonym_of(row["cohort"], row["slide_id"])
        title = f"Heatmap of {slide} of {row['cohort']}" + (f", by {row['member']}" if row["member"] else "")
        source = (experiment.results.study_folder / row["path"]).parent
        yield heatmap_exhibit(f"heatmap_{position:02}", title, source, slide)


def _legend(exhibit: Exhibit) -> str:
    text = " ".join([exhibit.caption, *(f"Mark {mark}: {mark.message}" for mark in exhibit.marks)])
    return f"**{_escaped(exhibit.title)}.** {_escaped(text)}"


def _results(experiment: Experiment, figures: Sequence[Exhibit], tables: Sequence[Exhibit]) -> Iterator[str]:
    yield from ("# Results", f"Of the experiment {_escaped(experiment.name)}. {NOTICE}")
    yield from map(_escaped, result_paragraphs(experiment))
    # A warning's own message names slides and patients.
    doubts = dict.fromkeys([*experiment.marks, *(Doubt.of(row["kind"]) for row in experiment.warnings)])
    if warnings := [*(one.message for one in doubts if one.outcome is not Effect.INFORM), *cautions(experiment)]:
        yield "## Cautions"
        yield "Settle each, or report it as a limitation. The study's report gives the particulars."
        yield "\n".join(f"- {_escaped(warning)}" for warning in warnings)
    yield "## Tables"
    yield f"Tables and figures name no category that under {FEWEST_HOLDERS} patients have, apart from the outcome's."
    for table in tables:
        yield f"{_legend(table)} (`{table.stem}.csv`)"
        yield _markdown_table(table.rows)
    yield "## Figures"
    for figure in figures:
        yield f"![]({figure.stem}.svg)"
        yield f"{_legend(figure)} (`{figure.stem}.pdf`)"
