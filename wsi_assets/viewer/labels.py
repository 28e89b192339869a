"""What a model says of a slide, what its label is as it stands, and what a reviewer may change that to."""

from dataclasses import dataclass, field
from statistics import fmean

from wsi_assets.cohorts.clinical import looks_like_a_number, stated
from wsi_assets.cohorts.delimited import column_key
from wsi_assets.doubts import Doubt
from wsi_assets.errors import Status, some_of
from wsi_assets.objectives import quantity_of
from wsi_assets.objectives.objective import Quantity
from wsi_assets.objectives.survival import risk_group
from wsi_assets.pipeline.plan.reviews import label_in_words
from wsi_assets.pipeline.scan.scan_score import Prediction
from wsi_assets.serving.inbox import Inbox
from wsi_assets.serving.inbox_labels import InboxLabels
from wsi_assets.serving.score_log import Score
from wsi_assets.study.schema import ExperimentSettings
from wsi_assets.viewer.desk import Desk, SheetPlace, Specimen

_PARTS = {
    "external": "that never saw this cohort",
    "test": "that tested it",
    "val": "that validated on it, so it may flatter the model",
    "train": "that trained on it, so it flatters the model",
}
_OF_SLIDE = "experiment = $experiment AND cohort IN $cohorts"
_CLASSES = f"FROM slide_predictions WHERE {_OF_SLIDE} AND slide_id = $slide"
_MARKS = f"SELECT unnest(marks) AS kind FROM headline_metrics WHERE {_OF_SLIDE}"
_NUMBERS = f"""
    SELECT part, predicted, low, high, risk_percentile, slide_id IS NULL AS is_of_patient FROM outcome_predictions
    WHERE {_OF_SLIDE} AND (slide_id = $slide OR slide_id IS NULL AND case_id = $patient)"""
_Cells = dict[str, str | None]
_Choices = dict[str, list[str] | None]
"""By column. None takes a number."""
_COLUMNS_WITHOUT_EXPERIMENT = {None: ["label"], "risk": ["time", "event"], "value": ["value"]}


@dataclass(frozen=True, kw_only=True)
class Reading:
    experiment: str
    task: str
    classes: list[str] = field(default_factory=list)
    predicted: str | None = None
    """In words."""
    probabilities: dict[str, float] | None = None
    basis: str
    model_version: int | None = None
    warning: str | None = None
    doubts: list[str] = field(default_factory=list)
    """The kinds that touch the prediction."""


def experiments_of(desk: Desk, specimen: Specimen) -> list[str]:
    if specimen.inbox:
        return list(specimen.scores)
    cohorts = set(holders_of(desk, specimen))
    experiments = desk.now.settings.experiments.items()
    return [name for name, own in experiments if cohorts.intersection((own.cohort, *own.external))]


def holders_of(desk: Desk, specimen: Specimen) -> list[str]:
    """Return a slide's cohort, and those that combine it."""
    return [one.name for one in desk.now.plan.cohorts if specimen.place.cohort in [leaf.name for leaf in one.leaves]]


def reading_of(desk: Desk, specimen: Specimen, experiment: str | None) -> Reading | None:
    """Return what the named experiment says of the specimen. If it has none of that name, take its first."""
    if not (names := experiments_of(desk, specimen)):
        return None
    name = experiment if experiment and experiment in names else names[0]
    return _of_score(name, *specimen.scores[name]) if specimen.inbox else _of_slide(desk, specimen, name)


def _of_score(name: str, inbox: Inbox, score: Score) -> Reading:
    own, model = score.prediction, inbox.model_of(score)
    task = "survival" if own.risk is not None else "subtyping" if own.predicted_value is None else "regression"
    notes = {
        f"Scored by version {score.model_version} on {score.scored_at.partition('T')[0]}.": True,
        "That model trained on this slide.": score.seen_in_training,
        "The score is outdated.": inbox.is_outdated(score),
    }
    from_records = {Doubt.OUTDATED: inbox.is_outdated(score), Doubt.UNFIT: inbox.why_unfit(score)}
    return Reading(
        experiment=name,
        task=model.task if model else task,
        classes=list(model.classes if model else own.probabilities or ()),
        predicted=own.in_words,
        probabilities=own.probabilities,
        basis=" ".join(note for note, holds in notes.items() if holds),
        model_version=score.model_version,
        warning=own.warning if own.status == Status.OK else None,
        doubts=[*(own.doubts or ()), *filter(from_records.get, from_records)],
    )


def _of_slide(desk: Desk, specimen: Specimen, name: str) -> Reading:
    assert specimen.row is not None
    settings, slide_id = desk.now.settings.experiments[name], specimen.place.slide
    classes = list(desk.published.plan.design(name).target.classes)
    place = {"experiment": name, "cohorts": holders_of(desk, specimen), "slide": slide_id}
    patient = specimen.row.cohort.sheet.by_slide[slide_id].case_id
    rows = desk.rows(_CLASSES, **place) if classes else desk.rows(_NUMBERS, **place, patient=patient)
    if (part := next((part for part in _PARTS if any(row["part"] == part for row in rows)), None)) is None:
        basis = "It has no prediction: it is in no fold, is unusable, or has not run since the study changed."
        return Reading(experiment=name, task=settings.task, classes=classes, basis=basis)
    rows = [row for row in rows if row["part"] == part]

    def mean(column: str) -> float | None:
        return None if any(row[column] is None for row in rows) else fmean(row[column] for row in rows)

    if classes:
        by_class = rows[0]["probabilities"]
        probabilities = {own: by_class[own] for own in dict.fromkeys([*classes, *by_class]) if own in by_class}
        own = Prediction(predicted=rows[0]["predicted"], probabilities=probabilities)
    elif (percentile := mean("risk_percentile")) is not None:
        own = Prediction(risk_percentile=percentile, risk_group=risk_group(percentile))
    else:
        own = Prediction(predicted_value=mean("predicted"), interval_low=mean("low"), interval_high=mean("high"))
    folds = rows[0].get("folds", len(rows))
    basis = f"{f'The mean of {folds} folds' if folds > 1 else 'By the fold'} {_PARTS[part]}."
    basis += " It is of all the patient's slides together." if rows[0].get("is_of_patient") else ""
    basis += " The class is that of its operating point." if settings.operating_point else ""
    return Reading(
        experiment=name,
        task=settings.task,
        classes=classes,
        predicted=own.in_words,
        probabilities=own.probabilities,
        basis=basis,
        doubts=[row["kind"] for row in desk.rows(_MARKS, experiment=name, cohorts=place["cohorts"])],
    )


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
