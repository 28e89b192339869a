"""Hazard and odds ratios as sentences, tables and forest plots."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from textwrap import wrap

from wsi_assets.doubts import Doubt
from wsi_assets.drafts import Json
from wsi_assets.errors import counted
from wsi_assets.grouping import grouped
from wsi_assets.objectives.covariate_head import RARE
from wsi_assets.reports.charts import Exhibit, Findings, annotation, axis, dotted, figure, guide, series
from wsi_assets.reports.experiment import TestSet
from wsi_assets.reports.wording import Row, capitalised, listed, p_cell, p_is, ratio_of

_IN_CSV = ("analysis", "term", "patients", "events", "ratio", "low", "high", "p_value", "p_interaction")
_ROW_PX, _MARGINS_PX, _LONGEST_LINE, _MOST_TICKS = 18, 60, 26, 5


def ratios(test_set: TestSet) -> Findings:
    outcomes = grouped((row["outcome"], row) for row in test_set.rows_of("effect_ratios", "ORDER BY position"))
    # These models leave out a patient who lacks a value, and give nobody the average.
    marks = [mark for mark in test_set.marks if mark is not Doubt.MISSING_COVARIATE]
    for number, (outcome, rows) in enumerate(outcomes.items(), start=1):
        found = _Ratios(test_set, outcome, rows)
        yield from found.sentences()
        suffix = f"_{number}" * (len(outcomes) > 1)  # Not the outcome's name, since a class may be called anything.
        for exhibit in found.exhibits():
            yield replace(test_set.labelled(replace(exhibit, name=exhibit.name + suffix)), marks=marks)


class _Ratios:
    """Those of one outcome among one set of tested patients."""

    def __init__(self, test_set: TestSet, outcome: str | None, rows: Sequence[Row]) -> None:
        self.test_set, self.experiment = test_set, test_set.experiment
        self.kind = "odds ratio" if outcome else "hazard ratio"
        self.of = f" for {outcome}" if outcome else ""
        self.events = f"of {outcome}" if outcome else "with the event"
        termed: list[Row] = [row | {"term": self._term(row)} for row in rows]
        self.all = grouped((row["analysis"], row) for row in termed)
        self.named = grouped((row["analysis"], row) for row in termed if row["term"])

    def _term(self, row: Row) -> str | None:
        """Return None for what a paper may not name."""
        column, category = row["covariate"], row["category"]
        if column is None:
            return "image: high against low" if category else "image, per SD"
        if row["analysis"] == "stratified":
            return f"image, per SD, stratified by {column}"
        if category is None:
            return f"{column}, per {row['per']:g}" if row["per"] else str(column)
        names = [self._category(column, own) for own in (category, row["reference"]) if own is not None]
        return f"{column}: {' against '.join(map(str, names))}" if all(names) else None

    def _category(self, column: str, value: str) -> str | None:
        return "rare values" if value == RARE else self.experiment.printable(column, value)

    def sentences(self) -> Iterator[str]:
        alone, adjusted = ([row for row in self.all[name] if not row["covariate"]] for name in ("alone", "adjusted"))
        covariates = listed(self.experiment.row["covariates"])
        for row in alone[:1]:
            yield f"For one standard deviation (SD) of the image's own score, the {self.kind}{self.of} {_was(row)}"
        for row in adjusted[:1]:
            among = f"{counted(row['patients'], 'patient')} with no missing value, {row['events']:,} {self.events}"
            yield f"Adjusted for {covariates}, among {among}, it {_was(row)}"
        for row in adjusted[1:]:
            yield f"For the image's high against its low risk group, the adjusted ratio {_was(row)}"
        is_no_better = any(row["low"] is not None and row["low"] <= 0 for row in self.test_set.gains)
        if is_no_better and adjusted and (adjusted[0]["low"] or 0) > 1:
            yield "The image is thus associated with the outcome beyond those, but is not shown to predict it better."
        yield from self._proportionality()
        for row in self.all["stratified"]:
            yield f"Stratified by {row['covariate']}, the image's {'adjusted ' * bool(adjusted)}ratio {_was(row)}"
        tests = {row["covariate"]: row["p_interaction"] for row in self.named["subgroup"]}
        if told := [f"{p_is(p)} for {column}" for column, p in tests.items() if p is not None]:
            yield f"The test of whether the image's ratio differs between subgroups gave {listed(told)}."

    def _proportionality(self) -> Iterator[str]:
        model = self.named["adjusted"] or self.named["alone"]
        if not model or (overall := model[0]["p_all_proportional"]) is None:
            return
        which = " in the adjusted model" if self.named["adjusted"] else ""
        yield f"The test of proportional hazards{which} gave {p_is(overall)}."
        if changing := [row for row in model if (row["p_proportional"] or 1) < 0.05]:
            terms = listed(f"{row['term']} ({p_is(row['p_proportional'])})" for row in changing)
            yield f"Read the ratio as an average over follow-up, since it may change with time, for {terms}."

    def exhibits(self) -> Iterator[Exhibit]:
        title, caption = f"{capitalised(self.kind)}s{self.of}", self._caption()
        yield Exhibit("ratios", title, caption, list(self._rows()))
        sections = {name.capitalize(): self.named[name] for name in ("alone", "adjusted") if self.named[name]}
        yield from self._forest("forest", title, caption, sections)
        if not (subgroups := grouped((row["covariate"], row) for row in self.named["subgroup"])):
            return
        caption = (
            f"For one SD of the image's own score, unadjusted, in {self.test_set.in_words}. The 95% intervals and the "
            "p-values do not allow for the number of groups. A group without a ratio has no part in the test."
        )
        rows = [
            {"subgroup": row["term"], f"patients ({self.events})": f"{row['patients']:,} ({row['events']:,})"}
            | _cells(row, self.kind, "p")
            | {"p, interaction": p_cell(row["p_interaction"]) if row is own[0] else None, "note": row["note"]}
            for own in subgroups.values()
            for row in own
        ]
        yield Exhibit("subgroup_ratios", f"{title} in subgroups", caption, rows)
        sections = {"Everyone": self.named["alone"][:1]}
        for column, own in subgroups.items():
            sections[column] = [row | {"label": row["term"].removeprefix(f"{column}: ")} for row in own]
        yield from self._forest("forest_subgroups", f"{title} in subgroups", caption, sections)

    def _rows(self) -> Iterator[Row]:
        adjusted = {row["term"]: row for row in self.named["adjusted"]}
        for row in (*self.named["alone"], *self.named["stratified"]):
            alone, other = (row, adjusted.get(row["term"], {})) if row["analysis"] == "alone" else ({}, row)
            yield {
                "term": row["term"],
                f"patients ({self.events})": self._counts(row),
                **_cells(alone, "alone", "p"),
                **_cells(other, "adjusted", "p, adjusted"),
                "p, proportional hazards": p_cell((other or row)["p_proportional"]),
                "note": " ".join(dict.fromkeys(filter(None, (row["note"], other.get("note"))))) or None,
            }

    def _counts(self, row: Row) -> str:
        """A category's are followed by its reference's."""
        if row["category"] is None:
            return f"{row['patients']:,} ({row['events']:,})"
        others = [one for one in self.all["alone"] if one["covariate"] == row["covariate"] and one["category"]]
        patients, events = (row[n] - sum(one[f"category_{n}"] for one in others) for n in ("patients", "events"))
        return f"{row['category_patients']:,} ({row['category_events']:,}) against {patients:,} ({events:,})"

    def _caption(self) -> str:
        text = f"Among the patients in {self.test_set.in_words}, with 95% intervals."
        if any(row["covariate"] is None for row in self.all["alone"]):
            text += " The image's score is that of the model without covariates, and its SD that of training patients."
        for row in self.all["adjusted"][:1]:
            text += (
                f" The adjusted ratios are from one model of all terms, on the {counted(row['patients'], 'patient')} "
                f"with no missing value, {row['events']:,} {self.events}."
            )
        if any(row["covariate"] is None and row["category"] for row in self.all["adjusted"]):
            text += " The image's risk group took its score's place in a second such model."
        return text

    def _forest(self, name: str, title: str, caption: str, sections: Mapping[str, Sequence[Row]]) -> Iterator[Exhibit]:
        rows = [{column: row[column] for column in _IN_CSV} for own in sections.values() for row in own]
        if sum(bool(row["ratio"]) for row in rows) > 1:
            yield Exhibit(name, title, caption, rows, _forest(sections, capitalised(self.kind)))


def _was(row: Row) -> str:
    if row["ratio"] is None:
        return f"could not be estimated. {row['note']}"
    return f"was {ratio_of(row).removesuffix(')')}; {p_is(row['p_value'])})."


def _cells(row: Row, ratio: str, p: str) -> Row:
    return {f"{ratio} (95% CI)": _brief(row) if row.get("ratio") else None, p: p_cell(row.get("p_value"))}


def _brief(row: Row) -> str:
    return ratio_of(row).replace("95% CI ", "")


def _forest(sections: Mapping[str, Sequence[Row]], title: str) -> Json:
    """The x axis counts in logarithms, and the y axis in lines from the top."""
    texts: list[Json] = []
    points, bars, line = [], [], 0
    left, right = ({"xref": "paper", "yanchor": "middle", "xanchor": side} for side in ("right", "left"))

    def label(text: str, at: int, **style: object) -> int:
        """Wrap it, so that the plot keeps its width, and return the next free line."""
        parts = wrap(text, _LONGEST_LINE)
        texts.extend(annotation(part, 0, at + 0.8 * row, xshift=-6, **style, **left) for row, part in enumerate(parts))
        return at + len(parts)

    for heading, rows in sections.items():
        if rows[0]["p_interaction"] is not None:
            texts.append(annotation(f"interaction {p_is(rows[0]['p_interaction'])}", 1, line, xshift=6, **right))
        line = label(heading, line, font={"weight": "bold"})
        for row in rows:
            at, term = line, row["term"]
            line = label(row.get("label") or term, at)
            texts.append(annotation(_brief(row) if row["ratio"] else "no estimate", 1, at, xshift=6, **right))
            if row["ratio"]:
                points.append({"x": math.log(row["ratio"]), "y": at, "text": f"{term}: {ratio_of(row)}"})
                bars.append(guide((math.log(row["low"]), math.log(row["high"])), (at, at), width=1.2))
    ends = [0, *(end for bar in bars for end in bar["x"])]
    span = min(ends) - 0.15, max(ends) + 0.15
    step = math.ceil((span[1] - span[0]) / math.log(2) / _MOST_TICKS)
    powers = [power for power in range(-60 * step, 60 * step, step) if span[0] <= power * math.log(2) <= span[1]]
    ticks = [2.0**power for power in powers] if len(powers) > 2 or step > 1 else [0.5, 0.7, 1, 1.4, 2]
    ticks = [tick for tick in ticks if span[0] <= math.log(tick) <= span[1]]
    x = axis(title, range=span, tickvals=list(map(math.log, ticks)), ticktext=[f"{tick:.3g}" for tick in ticks])
    y = axis("", range=(line - 0.5, -0.5), tickvals=[], showgrid=False)
    markers = [trace | {"hoverinfo": "text"} for trace in series(points, "markers")]
    traces = [dotted((0, 0), (-0.5, line - 0.5)), *bars, *markers]
    return figure(traces, x, y, annotations=texts, height=_MARGINS_PX + _ROW_PX * line, margin={"l": 180, "r": 130})
