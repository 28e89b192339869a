"""Write the paper's figures and texts, and hand over the rows behind them."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path

from wsi_assets.doubts import Doubt, Effect
from wsi_assets.grouping import grouped
from wsi_assets.reports.charts import Exhibit
from wsi_assets.reports.citations import bibtex, cite, cited_in
from wsi_assets.reports.disclosure import FEWEST_HOLDERS
from wsi_assets.reports.experiment import Experiment, cautions, result_paragraphs
from wsi_assets.reports.figures import learning_charts, performance_charts
from wsi_assets.reports.paper_figures import flow_diagram, heatmap_exhibit
from wsi_assets.reports.printing import print_figures
from wsi_assets.reports.tables import patient_table, result_tables
from wsi_assets.reports.wording import Row, filled_columns, number
from wsi_assets.scoring import NOTICE

_MARKUP = re.compile(r"[\\`*\[\]|$~^@]|<(?=[A-Za-z/!?])|&(?=#?\w+;)|(?<!\w)_+|_+(?!\w)")
"""An underscore within a word, as in os_days, is no markup."""
_TRIPOD = (
    ("1", "Title", "", "Name the kind of study, the population and the outcome."),
    ("2", "Abstract", "", "Write it, by the checklist for abstracts."),
    ("3a", "Context", "", "Give the clinical setting, the reason for the model, and earlier models."),
    ("3b", "Intended use", "", "Say for whom it is, who would use it, and at what point of care."),
    ("3c", "Inequalities", "", "Say what is known of them."),
    ("4", "Objectives", "", "State them."),
    ("5a", "Sources of data", "Patients and slides", "Say where the data came from, and whom they represent."),
    ("5b", "Dates", "", "Give those of accrual and of follow-up."),
    ("6a", "Setting", "", "Describe the centres."),
    ("6b", "Eligibility", "Patients and slides", "Say how patients came to be in the sheet."),
    ("6c", "Treatments", "", "Describe any that matter."),
    ("7", "Data preparation", "Images", "Add staining, scanning, and all that was done before this study."),
    ("8a", "Outcome", "Outcome", "Say what the columns mean, in what unit, and how and when they were assessed."),
    ("8b", "Assessors of the outcome", "", "Describe them, where it took judgement."),
    ("8c", "Blinding of the outcome", "", "Say whether there was any."),
    ("9a", "Choice of predictors", "Images, Covariates", "Say why these were chosen."),
    ("9b", "Predictors", "Images, Covariates", "Say how and when they were measured, and whether blind."),
    ("9c", "Assessors of predictors", "", "Describe them, where it took judgement."),
    ("10", "Sample size", "Patients and slides", "Justify it."),
    ("11", "Missing data", "Patients and slides, Covariates, patients", ""),
    ("12a", "Use of the data", "Splits", ""),
    ("12b", "Handling of predictors", "Model, Covariates", ""),
    ("12c", "Building the model", "Model, Training, Selection, Covariates", "Add why, and all else that you tried."),
    ("12d", "Differences between centres", "", "Say how you measured them, as by subgroups of site."),
    ("12e", "Measures of performance", "Statistics", "Add any measure of clinical use."),
    ("12f", "Updating the model", "", "Say whether you changed anything after seeing test results."),
    ("12g", "Making predictions", "Predictions, Software", ""),
    ("13", "Class imbalance", "Training", "Say why it was handled as it was, if at all."),
    ("14", "Fairness", "subgroups", "Say what you did about it, and why."),
    ("15", "Output and thresholds", "Predictions", "Give the reason for any threshold."),
    ("16", "Training against evaluation", "Splits, patients", "Name any difference in setting or definitions."),
    ("17", "Ethics", "", "Name the approval, and the consent or its waiver."),
    ("18a", "Funding", "", "Name it, and the funders' role."),
    ("18b", "Conflicts of interest", "", "Declare them."),
    ("18c", "Protocol", "", "Say where it is, or that there was none."),
    ("18d", "Registration", "", "Give it, or say that there was none."),
    ("18e", "Sharing data", "", "Say who can get them, and how."),
    ("18f", "Sharing code", "Software", "Say where study.toml and any plug-in can be found."),
    ("19", "Patient and public involvement", "", "Describe it, or say that there was none."),
    ("20a", "Flow of participants", "flow, patients", ""),
    ("20b", "Characteristics", "patients", "Add what the sheet lacks, such as dates and treatments."),
    ("20c", "Characteristics in evaluation", "patients", "Comment on any external cohort's differences."),
    ("21", "Numbers in each analysis", "Splits, Outcome, folds", "Add the events in each part, from the table splits."),
    ("22", "The full model", "", "Share the folder from `export --experiment`, and give its terms."),
    ("23a", "Performance", "performance, subgroups", "Check that every subgroup that matters is there."),
    ("23b", "Performance between centres", "", "Report it, if you examined it."),
    ("24", "Results of updating", "", "Report them, if there was any."),
    ("25", "Interpretation", "", "Give it, with fairness and earlier studies."),
    ("26", "Limitations", "", "Discuss them, beginning with any cautions in results.md."),
    ("27a", "Poor input in use", "", "Say how it should be found and handled."),
    ("27b", "What users must do", "", "Say what they must do and know."),
    ("27c", "Next steps", "", "Discuss them."),
)
"""Each item's number and topic, where a paper may cover it, and what the author must add even so.

The places are headings of the methods, and names of figures and tables.
"""


def write_manuscript(
    experiment: Experiment, folder: Path, *, columns: Mapping[str, bool], pseudonym_of: Callable[[str, str], str]
) -> list[Exhibit]:
    """Write all but the CSV files. `columns` are for the table of patients. `pseudonym_of` takes a cohort and an id."""
    figures = list(_figures(experiment, pseudonym_of))
    tables, methods = [patient_table(experiment, columns), *result_tables(experiment)], experiment.methods
    (folder / "figures").mkdir()
    for one in figures:
        assert one.figure
        footnote = f"Marks: {', '.join(one.marks)}" if one.marks else ""  # It is often passed on without its legend.
        print_figures([one.figure], folder / f"{one.stem}.svg", folder / f"{one.stem}.pdf", footnote=footnote)
    files = [f"{one.stem}.csv" for one in tables] + [f"{one.stem}.pdf" for one in figures]
    texts = {
        "methods.md": ["# Methods", *(f"**{heading}.** {_escaped(text)}" for heading, text in methods.items())],
        "results.md": list(_results(experiment, figures, tables)),
        "tripod_ai.md": [
            "# TRIPOD+AI",
            f"The numbers are those of the checklist{cite('tripod')}. Read its own words before you submit.",
            _markdown_table(list(_checklist(methods, files))),
        ],
    }
    cited = set()
    for name, blocks in texts.items():
        if sources := cited_in(" ".join(blocks)):
            blocks += ["## References", "\n".join(f"- {source}" for source in sources)]
            cited.update(sources)
        (folder / name).write_text("\n\n".join(blocks) + "\n", encoding="utf-8")
    (folder / "references.bib").write_text("\n".join(map(bibtex, sorted(cited))), encoding="utf-8")
    return [*figures, *tables]


def csv_rows(exhibit: Exhibit) -> Iterator[list[object]]:
    """Yield a header and the rows, under the axes' own names, with their marks and with nothing that names a slide."""
    layout = exhibit.figure["layout"] if exhibit.figure else {}
    titles = {name: layout[f"{name}axis"]["title"]["text"] or "group" for name in "xy" if layout}
    columns = [column for column in exhibit.rows[0] if column != "text"]
    marks = {"marks": " ".join(exhibit.marks)} if exhibit.marks else {}
    yield [*(titles.get(column, column) for column in columns), *marks]
    for row in exhibit.rows:
        yield [*(row[column] for column in columns), *marks.values()]


def _figures(experiment: Experiment, pseudonym_of: Callable[[str, str], str]) -> Iterator[Exhibit]:
    for cohort, steps in grouped((step["cohort"], step) for step in experiment.flow).items():
        name = "flow" if cohort == experiment.row["cohort"] else f"flow_external_{cohort}"
        title, caption = f"Flow of slides and patients: {cohort}", "A patient is left out with their last slide."
        yield Exhibit(name, title, caption, steps, flow_diagram(steps))
    yield from (*performance_charts(experiment), *learning_charts(experiment))
    for position, row in enumerate(experiment.rows_of("heatmaps"), start=1):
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


def _checklist(headings: Collection[str], files: Collection[str]) -> Iterator[Row]:
    for item, topic, sources, left in _TRIPOD:
        names = tuple(filter(None, sources.split(", ")))
        places = [f"Methods: {heading}" for heading in headings if heading.startswith(names)]
        places += [file for name in names for file in files if f"/{name}" in file]
        status = "left to the author" if not places else "partly covered" if left else "covered"
        to_add = left or (None if places else "Describe it.")
        yield {"item": item, "topic": topic, "status": status, "where": "; ".join(places), "to add": to_add}


def _markdown_table(rows: Sequence[Row]) -> str:
    columns = filled_columns(rows)
    lines = [map(_escaped, columns), ["---"] * len(columns), *([_cell(row[name]) for name in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _cell(value: object) -> str:
    return "" if value is None else number(value) if isinstance(value, float) else _escaped(str(value))


def _escaped(text: str) -> str:
    return _MARKUP.sub(lambda found: "".join(f"\\{sign}" for sign in found[0]), " ".join(text.split()))
