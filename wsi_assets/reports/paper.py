"""Write the paper's texts, and the figures that only it has: the flow of slides, and a slide beside its heatmap."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from textwrap import wrap

import h5py

from wsi_assets.doubts import Doubt, Effect
from wsi_assets.drafts import Json
from wsi_assets.errors import agreeing, counted
from wsi_assets.grouping import grouped
from wsi_assets.reports.charts import Exhibit, annotation, axis, colour_axis, figure, guide, round_step
from wsi_assets.reports.checklists import REMARK, TRIPOD, checklist
from wsi_assets.reports.citations import bibtex, cite, cited_in
from wsi_assets.reports.disclosure import FEWEST_HOLDERS
from wsi_assets.reports.experiment import Experiment
from wsi_assets.reports.findings import findings_of
from wsi_assets.reports.panels import METHODS, Panel
from wsi_assets.reports.patients import patient_table
from wsi_assets.reports.printing import COLUMN_PX, LINE_PX, print_figures
from wsi_assets.reports.wording import (
    Row,
    filled_columns,
    heatmap_note,
    listed,
    number,
    percent,
    read_heatmap,
    slides_of_patients,
)
from wsi_assets.scoring import NOTICE

_MARKUP = re.compile(r"[\\`*\[\]|$~^@]|<(?=[A-Za-z/!?])|&(?=#?\w+;)|(?<!\w)_+|_+(?!\w)")
"""An underscore within a word, as in os_days, is no markup."""
_PADDING_PX, _GAP_PX, _LETTER_PX, _SPINE_PX, _ASIDE_PX = 8, 20, 7, 48, 96
_FLOW = "SELECT * EXCLUDE (experiment, key) FROM flow_counts WHERE experiment = $experiment ORDER BY step"
_KINDS = {
    "attention": "Attention for {}, as a percentile within the slide",
    "probability": "Each patch's own probability of {}",
    "prediction": "Each patch's own {}, as a percentile within the slide",
    "word": "Each patch's visual word",
}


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
    for one in figures:
        yield f"![]({one.stem}.svg)"
        yield f"{_legend(one)} (`{one.stem}.pdf`)"


def _markdown_table(rows: Sequence[Row]) -> str:
    columns = filled_columns(rows)
    lines = [map(_escaped, columns), ["---"] * len(columns), *([_cell(row[name]) for name in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _cell(value: object) -> str:
    return "" if value is None else number(value) if isinstance(value, float) else _escaped(str(value))


def _escaped(text: str) -> str:
    return _MARKUP.sub(lambda found: "".join(f"\\{sign}" for sign in found[0]), " ".join(text.split()))


def flow_diagrams(experiment: Experiment) -> Iterator[Exhibit]:
    steps = experiment.rows(_FLOW)
    for cohort, own in grouped((step["cohort"], step) for step in steps).items():
        name = "flow" if cohort == experiment.row["cohort"] else f"flow_external_{cohort}"
        title, caption = f"Flow of slides and patients: {cohort}", "A patient is left out with their last slide."
        yield Exhibit(name, title, caption, own, _flow(own))


def _flow(steps: Sequence[Row]) -> Json:
    """Exclusions stand to the side of the arrow from the sheet to what was analysed. The axes count pixels."""
    lines, texts, edges, top = [], [], [], 0
    for left, heading, details in _flow_boxes(steps):
        letters, y = int(COLUMN_PX - left - 2 * _PADDING_PX) // _LETTER_PX, top + _PADDING_PX
        body = [line for detail in details for line in wrap(detail, letters)]
        for weight, words in (("bold", wrap(heading, letters * 7 // 8)), ("normal", body)):
            style = {"xanchor": "left", "yanchor": "top", "font": {"weight": weight}}
            texts.append(annotation("\n".join(words), left + _PADDING_PX, y, **style))
            y += LINE_PX * len(words)
        bottom = y + _PADDING_PX
        lines.append(guide((left, COLUMN_PX, COLUMN_PX, left, left), (top, top, bottom, bottom, top)))
        if left:
            lines.append(_arrow((_SPINE_PX, (top + bottom) / 2), (left, (top + bottom) / 2)))
        edges += [top, bottom]
        top = bottom + _GAP_PX
    lines.append(_arrow((_SPINE_PX, edges[1]), (_SPINE_PX, edges[-2])))
    return _drawing(lines, COLUMN_PX, bottom, height=bottom + LINE_PX, annotations=texts)


def _flow_boxes(steps: Sequence[Row]) -> Iterator[tuple[int, str, list[str]]]:
    """Yield each box's left edge, heading and further lines."""

    def both(step: Row) -> str:
        return f"{counted(step['slides'], 'slide')}, {counted(step['patients'], 'patient')}"

    outcomes = [f"{step['reason']}: {both(step)}" for step in steps if step["kind"] == "outcome"]
    for step in steps:
        if step["kind"] == "sheet":
            yield 0, f"Cohort {step['cohort']}", [slides_of_patients(step)]
        elif step["kind"] == "excluded":
            yield _ASIDE_PX, f"Left out: {both(step)}", [step["reason"]]
        elif step["kind"] == "analysed":
            yield 0, f"Analysed: {slides_of_patients(step)}", outcomes


def _arrow(start: tuple[float, float], tip: tuple[float, float]) -> Json:
    """It points down, or to the right."""
    x, y = tip
    barbs = ((x - 4, y - 8), (x + 4, y - 8)) if start[0] == x else ((x - 8, y - 4), (x - 8, y + 4))
    xs, ys = zip(start, tip, barbs[0], tip, barbs[1], strict=True)
    return guide(xs, ys)


def heatmaps(experiment: Experiment, pseudonym_of: Callable[[str, str], str]) -> Iterator[Exhibit]:
    """Their rows hold each patch's centre, in level-0 pixels, and its value."""
    for position, row in enumerate(experiment.rows_of("heatmaps"), start=1):
        folder = (experiment.results.study_folder / row["path"]).parent
        slide, about = pseudonym_of(row["cohort"], row["slide_id"]), read_heatmap(folder)
        shows = _KINDS[about["kind"]].format(about["class"])
        top_of_scale = 100 if about["kind"] in {"attention", "prediction"} else 1
        with h5py.File(folder / "scores.h5", locking=False) as file:
            centres = (file["coords"][:] + about["patch_side_px"] / 2).round().astype(int).tolist()
            values = (file["attention_scores"][:, 0] * top_of_scale).tolist()
        rows = [
            {"slide": slide, "x_px": x, "y_px": y, shows: f"word {value:.0f}" if about["kind"] == "word" else value}
            for (x, y), value in zip(centres, values, strict=True)
        ]
        title = f"Heatmap of {slide} of {row['cohort']}" + (f", by {row['member']}" if row["member"] else "")
        drawing = _heatmap(folder, about, shows, top_of_scale)
        yield Exhibit(f"heatmap_{position:02}", title, _heatmap_caption(about, shows), rows, drawing)


def _heatmap_caption(about: Row, shows: str) -> str:
    folds = f"{agreeing(len(about['folds']), 'fold', 'folds')} {listed(about['folds'])}"
    chance = about["probabilities"].get(about["predicted"])
    sentences = (
        f"A slide with the outcome {about['label']}, bare and under a map of {percent(about['opacity'])} opacity.",
        f"{shows}, from {folds}, which {'trained' if about['seen_in_training'] else 'did not train'} on it.",
        f"From this image alone the model predicted {about['predicted']}"
        f"{' at its operating point' if about.get('at_operating_point') else ''}"
        f"{f', with uncalibrated probability {number(chance)}' if chance else ''}.",
        "It was chosen as one of the most extreme predictions, and is not a typical slide.",
        heatmap_note(about),
    )
    return " ".join(filter(None, sentences))


def _heatmap(folder: Path, about: Row, shows: str, top_of_scale: int) -> Json:
    """The axes count micrometres. A wide slide's pictures lie one above the other."""
    width, height = (px * about["source_mpp"] for px in about["box"][2:])
    left, top = (0, height + 0.03 * width) if height < 0.6 * width else (1.03 * width, 0)
    images = [
        {"source": str(folder / name), "x": x, "y": y, "sizex": width, "sizey": height, "xref": "x", "yref": "y"}
        for name, x, y in (("tissue.jpg", 0, 0), ("heatmap.png", left, top))
    ]
    length, bar_x, bar_y = round_step(width / 7.5), 0.04 * width, height - 0.04 * width
    bar = [guide((bar_x, bar_x + length), (bar_y, bar_y), *pen) for pen in (("white", 7), ("black", 5))]
    label = f"{length / 1000:g} mm" if length >= 1000 else f"{length:g} µm"
    plate = annotation(label, bar_x, bar_y, xanchor="left", yanchor="bottom", yshift=6, bgcolor="#ffffffd9")
    height_px = COLUMN_PX * min((top + height) / (left + width), 1.5) + 6 * LINE_PX
    layout = {"images": images, "annotations": [plate], "height": height_px}
    if about["kind"] == "word":
        words = [_legend_entry(name, rgb) for name, rgb in about["colours"]]
        legend = axis(f"{shows}, in fold {about['folds'][0]}")
        return _drawing(bar + words, left + width, top + height, legend=legend, **layout)
    scale = colour_axis([_hex(rgb) for rgb in about["colours"]], top_of_scale, shows, orientation="h")
    return _drawing(bar, left + width, top + height, coloraxis=scale, **layout)


def _legend_entry(name: str, rgb: Sequence[int]) -> Json:
    marker = {"color": _hex(rgb), "symbol": "square", "size": 12}
    return {"mode": "markers", "name": name, "showlegend": True, "marker": marker, "x": [None], "y": [None]}


def _drawing(traces: Sequence[Json], right: float, bottom: float, **layout: object) -> Json:
    return figure(
        traces, axis("", visible=False, range=(0, right)), axis("", visible=False, range=(bottom, 0)), **layout
    )


def _hex(rgb: Sequence[int]) -> str:
    return f"#{bytes(rgb).hex()}"
