"""The figures that only a paper has: the flow of slides, and a slide beside its heatmap."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from textwrap import wrap

import h5py

from wsi_assets.drafts import Json
from wsi_assets.errors import agreeing, counted
from wsi_assets.grouping import grouped
from wsi_assets.reports.charts import Exhibit, annotation, axis, colour_axis, figure, guide, round_step
from wsi_assets.reports.experiment import Experiment
from wsi_assets.reports.printing import COLUMN_PX, LINE_PX
from wsi_assets.reports.wording import Row, heatmap_note, listed, number, percent, read_heatmap, slides_of_patients

_PADDING_PX, _GAP_PX, _LETTER_PX, _SPINE_PX, _ASIDE_PX = 8, 20, 7, 48, 96
_FLOW = "SELECT * EXCLUDE (experiment, key) FROM flow_counts WHERE experiment = $experiment ORDER BY step"
_KINDS = {
    "attention": "Attention for {}, as a percentile within the slide",
    "probability": "Each patch's own probability of {}",
    "prediction": "Each patch's own {}, as a percentile within the slide",
    "word": "Each patch's visual word",
}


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
