"""What a slide's label is as it stands, and what a reviewer may change it to: a class, a number or a follow-up."""

from dataclasses import dataclass

from wsi_assets.cohorts.delimited import column_key
from wsi_assets.cohorts.numbers import looks_like_a_number, stated
from wsi_assets.errors import some_of
from wsi_assets.objectives.catalog import quantity_of
from wsi_assets.objectives.objective import Quantity
from wsi_assets.plan.reviews import label_in_words
from wsi_assets.serving.inbox_labels import InboxLabels
from wsi_assets.study.experiment_table import ExperimentSettings
from wsi_assets.viewer.desk import Desk
from wsi_assets.viewer.readings import Reading
from wsi_assets.viewer.specimens import SheetPlace, Specimen

_Cells = dict[str, str | None]
_Choices = dict[str, list[str] | None]
"""By column. None takes a number."""
_COLUMNS_WITHOUT_EXPERIMENT = {None: ["label"], "risk": ["time", "event"], "value": ["value"]}


@dataclass(frozen=True, kw_only=True)
class LabelForm:
    choices: _Choices
    now: dict[str, str]
    own: _Cells
    """As the sheet has it."""
    row: SheetPlace | None
    """Where a correction will lie."""
    is_of_patient: bool
    predicted_class: str | None

    @property
    def agreed(self) -> dict[str, str]:
        """What agreeing confirms: the label, or else the predicted class."""
        return self.now or (dict.fromkeys(self.choices, self.predicted_class) if self.predicted_class else {})

    @property
    def own_label(self) -> str | None:
        return label_in_words({column: value for column, value in self.own.items() if value})


def label_form(desk: Desk, specimen: Specimen, reading: Reading | None) -> LabelForm:
    quantity = quantity_of(reading.task) if reading else None
    settings = desk.now.settings.experiments.get(reading.experiment) if reading else None
    columns, row = _columns(settings, quantity, specimen.row), specimen.row
    values = _class_values(reading, settings)
    if row and specimen.inbox and not _labels_by(row, columns, values):
        row = None

    present, choices = _values(row, columns[-1]), _Choices.fromkeys(columns)
    if quantity == "risk":
        choices[columns[-1]] = present if len(present) > 1 else list(dict.fromkeys([*present, "1", "0"]))
    elif quantity is None:
        names = values if row or not reading else reading.classes
        choices[columns[-1]] = list({value.casefold(): value for value in (*names, *present)}.values())
    own, now = _of_row(row, columns) if row else _of_scan(desk, specimen, reading, choices)
    return LabelForm(
        choices=choices,
        now={column: value for column, value in now.items() if value},
        own=own,
        row=row,
        is_of_patient=quantity == "risk" or bool(row and _is_predicted_by_patient(desk, row, columns)),
        predicted_class=reading.predicted if reading and reading.classes else None,
    )


def fault_of(values: dict[str, str], choices: _Choices) -> str | None:
    """Say why these are no label of that form."""
    if values.keys() != choices.keys():
        return f"A correction needs a value for {' and '.join(choices)}."
    for column, own in choices.items():
        if own is None and not looks_like_a_number(values[column]):
            return f"{column} takes a number, and '{values[column]}' is none."
        if own is not None and values[column] not in own:
            return f"{column} takes one of {some_of(own, 24)}."
    return None


def _columns(settings: ExperimentSettings | None, quantity: Quantity | None, row: SheetPlace | None) -> list[str]:
    if settings is None:
        return _COLUMNS_WITHOUT_EXPERIMENT[quantity]
    if not settings.event:
        return [column_key(settings.target)]
    times = list(map(column_key, settings.time))
    values = row.cohort.sheet.by_slide[row.slide_id].values if row else {}
    return [next((time for time in times if stated(values.get(time))), times[0]), column_key(settings.event)]


def _class_values(reading: Reading | None, settings: ExperimentSettings | None) -> list[str]:
    """Return the values that a sheet's cell may take. An experiment may merge several of them into one class."""
    merged = settings.classes if settings and settings.classes else {}
    return [value for name in (reading.classes if reading else ()) for value in merged.get(name, [name])]


def _labels_by(row: SheetPlace, columns: list[str], class_values: list[str]) -> bool:
    """Tell whether this row holds the label that the model predicts.

    In another cohort a header may mean something else.
    """
    present = {value.casefold() for value in _values(row, columns[-1])}
    shares_a_class = not (present and class_values) or not present.isdisjoint(map(str.casefold, class_values))
    return shares_a_class and set(columns) <= set(row.cohort.reviewed_sheet.columns)


def _values(row: SheetPlace | None, column: str) -> list[str]:
    rows = (*row.cohort.sheet.rows, *row.cohort.reviewed_sheet.rows) if row else ()
    return sorted(filter(stated, {one.get(column) or "" for one in rows}))


def _of_row(row: SheetPlace, columns: list[str]) -> tuple[_Cells, _Cells]:
    """Return the label as the sheet has it, and as it stands after corrections."""
    own, now = (sheet.by_slide[row.slide_id] for sheet in (row.cohort.sheet, row.cohort.reviewed_sheet))
    return {column: own.get(column) for column in columns}, {column: now.get(column) for column in columns}


def _of_scan(desk: Desk, specimen: Specimen, reading: Reading | None, choices: _Choices) -> tuple[_Cells, _Cells]:
    """Return the label as the inbox's sheet has it, and as it stands after corrections.

    That sheet holds no follow-up.
    """
    inbox, own = specimen.scores[reading.experiment].inbox if reading else specimen.inbox, _Cells.fromkeys(choices)
    if inbox and len(choices) == 1:
        own = dict.fromkeys(choices, InboxLabels(inbox).despite_faults().row_of(specimen.place.slide).label)
    for review in reversed(desk.now.plan.reviews.of_file(specimen.file)):
        if review.verdict == "correct" and not fault_of(review.values, choices):
            return own, {**review.values}
    return own, own


def _is_predicted_by_patient(desk: Desk, row: SheetPlace, columns: list[str]) -> bool:
    """Tell whether an experiment with one bag per patient predicts these columns of this row.

    A patient then needs one value.
    """
    experiments = desk.now.settings.experiments.items()
    designs = (desk.now.plan.design(name) for name, own in experiments if own.bag_unit == "patient")
    return any(
        own.slide_id == row.slide_id and row.cohort in cohort.leaves
        for design in designs
        if not set(columns).isdisjoint(design.target.columns)
        for cohort, own in design.slides
    )
