"""What a model says of a slide, what its label is as it stands, and what a reviewer may change that to."""

from dataclasses import dataclass, field

from wsi_assets.cohorts.clinical import looks_like_a_number, stated
from wsi_assets.cohorts.delimited import column_key
from wsi_assets.drafts import Json
from wsi_assets.errors import Status, some_of
from wsi_assets.objectives import quantity_of
from wsi_assets.objectives.objective import Quantity
from wsi_assets.pipeline.plan.reviews import label_in_words
from wsi_assets.pipeline.scan.scan_score import Prediction
from wsi_assets.serving.inbox import Inbox
from wsi_assets.serving.inbox_labels import InboxLabels
from wsi_assets.serving.score_log import Score
from wsi_assets.study.schema import ExperimentSettings
from wsi_assets.viewer.lookup import RowRef, StudyCache, ViewedSlide

_PARTS = {
    "external": "that never saw this cohort",
    "test": "that tested it",
    "val": "that validated on it, so it may flatter the model",
    "train": "that trained on it, so it flatters the model",
}
_POOLED = """
    FROM all_predictions JOIN (SELECT experiment, classes, unit FROM experiments) USING (experiment)
    WHERE experiment = $experiment AND cohort IN $cohorts AND kind = 'pooled'
        AND (slide_id = $slide OR level = 'patient' AND unit = 'patient' AND predicted IS NULL AND case_id = $patient)
    ORDER BY list_position($parts, part) LIMIT 1"""
"""A slide has a class of its own, and a number or a risk only if it is a bag."""
_MARKS = "SELECT unnest(marks) AS kind FROM headline_metrics WHERE experiment = $experiment AND cohort IN $cohorts"
_Cells = dict[str, str | None]
_Choices = dict[str, list[str] | None]
"""By column. None takes a number."""
_COLUMNS_WITHOUT_EXPERIMENT = {None: ["label"], "risk": ["time", "event"], "value": ["value"]}


@dataclass(frozen=True, kw_only=True)
class ShownPrediction:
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


def prediction_of(cache: StudyCache, viewed: ViewedSlide, experiment: str | None) -> ShownPrediction | None:
    """Return what the named experiment says of the slide. If it has none of that name, take its first."""
    if not viewed.experiments:
        return None
    name = experiment if experiment and experiment in viewed.experiments else viewed.experiments[0]
    return _of_score(name, *viewed.scores[name]) if viewed.inbox else _of_slide(cache, viewed, name)


def _of_score(name: str, inbox: Inbox, score: Score) -> ShownPrediction:
    own, model = score.prediction, inbox.model_of(score)
    task = "survival" if own.risk is not None else "subtyping" if own.predicted_value is None else "regression"
    notes = {
        f"Scored by version {score.model_version} on {score.scored_at.partition('T')[0]}.": True,
        "That model trained on this slide.": score.seen_in_training,
        "The score is outdated.": inbox.is_outdated(score),
    }
    return ShownPrediction(
        experiment=name,
        task=model.task if model else task,
        classes=list(model.classes if model else own.probabilities or ()),
        predicted=own.in_words,
        probabilities=own.probabilities,
        basis=" ".join(note for note, holds in notes.items() if holds),
        model_version=score.model_version,
        warning=own.warning if own.status == Status.OK else None,
        doubts=[*(own.doubts or ()), *inbox.later_doubts(score)],
    )


def _of_slide(cache: StudyCache, viewed: ViewedSlide, name: str) -> ShownPrediction:
    assert viewed.row is not None
    settings, slide_id = cache.now.settings.experiments[name], viewed.ref.slide
    classes = list(cache.published.plan.design(name).target.classes)
    where = {"experiment": name, "cohorts": viewed.row.cohorts_in(cache.now.plan)}
    rows = cache.rows(_POOLED, **where, slide=slide_id, patient=viewed.row.cells.case_id, parts=list(_PARTS))
    if not rows:
        basis = "It has no prediction: it is in no fold, is unusable, or has not run since the study changed."
        return ShownPrediction(experiment=name, task=settings.task, classes=classes, basis=basis)
    (row,) = rows
    basis = f"The mean of {row['folds']} folds" if row["folds"] > 1 else "By the fold"
    basis += f" {_PARTS[row['part']]}."
    basis += " It is of all the patient's slides together." if row["level"] == "patient" else ""
    basis += " The class is that of its operating point." if settings.operating_point else ""
    numbers = {"predicted_value": row["value"], "interval_low": row["low"], "interval_high": row["high"]}
    own = Prediction(**numbers, **{column: row[column] for column in ("predicted", "risk_group", "risk_percentile")})
    return ShownPrediction(
        experiment=name,
        task=settings.task,
        classes=classes,
        predicted=own.in_words,
        probabilities=row["probabilities"] and dict(zip(row["classes"], row["probabilities"], strict=True)),
        basis=basis,
        doubts=[mark["kind"] for mark in cache.rows(_MARKS, **where)],
    )


@dataclass(frozen=True, kw_only=True)
class LabelForm:
    choices: _Choices
    now: dict[str, str]
    own: _Cells
    """As the sheet has it."""
    row: RowRef | None
    """Where a correction will lie."""
    is_of_patient: bool
    predicted_class: str | None

    def as_json(self) -> Json:
        """Agreeing confirms the label, or else the predicted class."""
        return {
            "fields": [{"column": column, "choices": choices} for column, choices in self.choices.items()],
            "now": self.now,
            "in_words": label_in_words(self.now),
            "in_sheet": label_in_words({column: value for column, value in self.own.items() if value}),
            "agreed": self.now or (dict.fromkeys(self.choices, self.predicted_class) if self.predicted_class else {}),
            "row": self.row and self.row.ref.names,
            "is_of_patient": self.is_of_patient,
        }


def label_form(cache: StudyCache, viewed: ViewedSlide, prediction: ShownPrediction | None) -> LabelForm:
    quantity = quantity_of(prediction.task) if prediction else None
    settings = cache.now.settings.experiments.get(prediction.experiment) if prediction else None
    columns, row = _columns(settings, quantity, viewed.row), viewed.row
    values = _class_values(prediction, settings)
    if row and viewed.inbox and not _labels_by(row, columns, values):
        row = None

    present, choices = _values(row, columns[-1]), _Choices.fromkeys(columns)
    if quantity == "risk":
        choices[columns[-1]] = present if len(present) > 1 else list(dict.fromkeys([*present, "1", "0"]))
    elif quantity is None:
        names = values if row or not prediction else prediction.classes
        choices[columns[-1]] = list({value.casefold(): value for value in (*names, *present)}.values())
    own, now = _of_row(row, columns) if row else _of_scan(cache, viewed, prediction, choices)
    return LabelForm(
        choices=choices,
        now={column: value for column, value in now.items() if value},
        own=own,
        row=row,
        is_of_patient=quantity == "risk" or bool(row and _is_predicted_by_patient(cache, row, columns)),
        predicted_class=prediction.predicted if prediction and prediction.classes else None,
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


def _columns(settings: ExperimentSettings | None, quantity: Quantity | None, row: RowRef | None) -> list[str]:
    if settings is None:
        return _COLUMNS_WITHOUT_EXPERIMENT[quantity]
    if not settings.event:
        return [column_key(settings.target)]
    times = list(map(column_key, settings.time))
    values = row.cells.values if row else {}
    return [next((time for time in times if stated(values.get(time))), times[0]), column_key(settings.event)]


def _class_values(prediction: ShownPrediction | None, settings: ExperimentSettings | None) -> list[str]:
    """Return the values that a sheet's cell may take. An experiment may merge several of them into one class."""
    merged = settings.classes if settings and settings.classes else {}
    return [value for name in (prediction.classes if prediction else ()) for value in merged.get(name, [name])]


def _labels_by(row: RowRef, columns: list[str], class_values: list[str]) -> bool:
    """Tell whether this row holds the label that the model predicts.

    In another cohort a header may mean something else.
    """
    present = {value.casefold() for value in _values(row, columns[-1])}
    shares_a_class = not (present and class_values) or not present.isdisjoint(map(str.casefold, class_values))
    return shares_a_class and set(columns) <= set(row.cohort.reviewed_sheet.columns)


def _values(row: RowRef | None, column: str) -> list[str]:
    rows = (*row.cohort.sheet.rows, *row.cohort.reviewed_sheet.rows) if row else ()
    return sorted(filter(stated, {one.get(column) or "" for one in rows}))


def _of_row(row: RowRef, columns: list[str]) -> tuple[_Cells, _Cells]:
    """Return the label as the sheet has it, and as it stands after corrections."""
    own, now = (sheet.by_slide[row.slide_id] for sheet in (row.cohort.sheet, row.cohort.reviewed_sheet))
    return {column: own.get(column) for column in columns}, {column: now.get(column) for column in columns}


def _of_scan(
    cache: StudyCache, viewed: ViewedSlide, prediction: ShownPrediction | None, choices: _Choices
) -> tuple[_Cells, _Cells]:
    """Return the label as the inbox's sheet has it, and as it stands after corrections.

    That sheet holds no follow-up.
    """
    inbox, own = viewed.scores[prediction.experiment][0] if prediction else viewed.inbox, _Cells.fromkeys(choices)
    if inbox and len(choices) == 1:
        own = dict.fromkeys(choices, InboxLabels(inbox).row_of(viewed.ref.slide).label)
    for review in reversed(cache.now.plan.reviews.of_file(viewed.file)):
        if review.verdict == "correct" and not fault_of(review.values, choices):
            return own, {**review.values}
    return own, own


def _is_predicted_by_patient(cache: StudyCache, row: RowRef, columns: list[str]) -> bool:
    """Tell whether an experiment with one bag per patient predicts these columns of this row.

    A patient then needs one value.
    """
    experiments = cache.now.settings.experiments.items()
    designs = (cache.now.plan.design(name) for name, own in experiments if own.bag_unit == "patient")
    return any(
        own.slide_id == row.slide_id and row.cohort in cohort.leaves
        for design in designs
        if not set(columns).isdisjoint(design.target.columns)
        for cohort, own in design.slides
    )
