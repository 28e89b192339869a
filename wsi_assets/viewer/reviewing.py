"""What a model says of a slide, what its label is, and recording or undoing what a reviewer says to both."""

import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from itertools import product
from typing import Annotated

from pydantic import BaseModel, Field, StringConstraints

from wsi_assets.cohorts.clinical import looks_like_a_number, numbers_among, plausible_range, stated, stated_in
from wsi_assets.cohorts.delimited import column_key
from wsi_assets.cohorts.sheet import Correction
from wsi_assets.drafts import Json
from wsi_assets.engine.layout import prepare
from wsi_assets.engine.records import signed
from wsi_assets.errors import Status, StudyError, some_of
from wsi_assets.objectives import quantity_of
from wsi_assets.operations.record_rows import in_words
from wsi_assets.pipeline.plan.designs import Reviewed
from wsi_assets.pipeline.plan.reviews import Review, Reviews, ReviewVerdict, SheetCorrection, Signature, same_value
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.pipeline.scan.scan_score import Prediction
from wsi_assets.serving.inbox import Inbox
from wsi_assets.serving.inbox_labels import InboxLabels
from wsi_assets.serving.score_log import Score
from wsi_assets.study.schema import ExperimentSettings
from wsi_assets.viewer.lookup import NotFoundError, RowRef, SlideQuery, StudyCache, ViewedSlide, find
from wsi_assets.viewer.tiles import require_as_last_read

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
_COLUMNS_WITHOUT_EXPERIMENT = {None: ["label"], "risk": ["time", "event"], "value": ["value"]}
_STAYS_UNFIT = " It stays unfit until that earlier verdict is undone."
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}(?![\d.,])")
_Short = Annotated[str, StringConstraints(strip_whitespace=True, max_length=200)]


@dataclass(kw_only=True)
class ShownPrediction:
    experiment: str
    task: str
    classes: list[str]
    predicted: str | None = None
    """In words."""
    probabilities: dict[str, float] | None = None
    basis: str = "It has no prediction: it is in no fold, is unusable, or has not run since the study changed."
    model_version: int | None = None
    warning: str | None = None
    doubts: list[str] = field(default_factory=list)
    """The kinds that touch the prediction."""


def prediction_of(cache: StudyCache, viewed: ViewedSlide, experiment: str | None) -> ShownPrediction | None:
    """Return what the named experiment says of the slide. If it has none of that name, take its first."""
    if not viewed.experiments:
        return None
    name = experiment if experiment and experiment in viewed.experiments else viewed.experiments[0]
    row = None if viewed.inbox else viewed.row
    return _of_row(cache, row, name) if row else _of_score(name, *viewed.scores[name])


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


def _of_row(cache: StudyCache, own: RowRef, name: str) -> ShownPrediction:
    settings, classes = cache.now.settings.experiments[name], cache.published.plan.design(name).target.classes
    shown = ShownPrediction(experiment=name, task=settings.task, classes=list(classes))
    where = {"experiment": name, "cohorts": own.cohorts_in(cache.now.plan)}
    for row in cache.rows(_POOLED, **where, slide=own.slide_id, patient=own.cells.case_id, parts=list(_PARTS)):
        shown.basis = f"The mean of {row['folds']} folds" if row["folds"] > 1 else "By the fold"
        shown.basis += f" {_PARTS[row['part']]}."
        shown.basis += " It is of all the patient's slides together." if row["level"] == "patient" else ""
        shown.basis += " The class is that of its operating point." if settings.operating_point else ""
        numbers = {"predicted_value": row["value"], "interval_low": row["low"], "interval_high": row["high"]}
        calls = {column: row[column] for column in ("predicted", "risk_group", "risk_percentile")}
        shown.predicted = Prediction(**numbers, **calls).in_words
        shown.probabilities = row["probabilities"] and dict(zip(row["classes"], row["probabilities"], strict=True))
        shown.doubts = [mark["kind"] for mark in cache.rows(_MARKS, **where)]
    return shown


class LabelForm:
    """The label that a prediction is of, and what a reviewer may change it to."""

    def __init__(self, cache: StudyCache, viewed: ViewedSlide, prediction: ShownPrediction | None) -> None:
        self._viewed, self._plan, self._prediction = viewed, cache.now.plan, prediction
        quantity = quantity_of(prediction.task) if prediction else None
        settings = self._plan.study.experiments.get(prediction.experiment) if prediction else None
        columns = _columns(settings, viewed.row) if settings else _COLUMNS_WITHOUT_EXPERIMENT[quantity]
        classes, merged = prediction.classes if prediction else [], (settings and settings.classes) or {}
        values = [value for name in classes for value in merged.get(name, [name])]  # A class may merge several.

        self.row = viewed.row if viewed.row and (not viewed.inbox or _labels_by(viewed.row, columns, values)) else None
        """Where a correction will lie."""
        self.choices: dict[str, list[str] | None] = dict.fromkeys(columns)
        """By column. None takes a number."""
        present = _values(self.row, columns[-1]) if self.row else []
        if quantity == "risk":
            self.choices[columns[-1]] = present if len(present) > 1 else list(dict.fromkeys([*present, "1", "0"]))
        elif quantity is None:
            names = (*(values if self.row else classes), *present)
            self.choices[columns[-1]] = list({name.casefold(): name for name in names}.values())
        self.in_sheet, now = self._labels()
        self.now = {column: value for column, value in now.items() if value}
        called = prediction.predicted if prediction and classes else None
        self.agreed = self.now or (dict.fromkeys(columns, called) if called else {})
        """Agreeing confirms the label, or else the predicted class."""
        self.is_of_patient = quantity == "risk" or self._is_predicted_by_patient()

    def fault_of(self, values: dict[str, str]) -> str | None:
        """Say why these are no label of this form."""
        if values.keys() != self.choices.keys():
            return f"A correction needs a value for {' and '.join(self.choices)}."
        for column, own in self.choices.items():
            if own is None and not looks_like_a_number(values[column]):
                return f"{column} takes a number, and '{values[column]}' is none."
            marked = _THOUSANDS.match(values[column])
            if own is None and self.row and marked and marked[1] not in "".join(_values(self.row, column)):
                return f"'{values[column]}' could hold decimals or thousands. Write it as the sheet writes {column}."
            if own is not None and values[column] not in own:
                return f"{column} takes one of {some_of(own, 24)}."
        return None

    def why_implausible(self, values: dict[str, str]) -> str | None:
        """Say which number is far from all of its own sheet, and of the one that the experiment learns from."""
        column, choices = next(iter(self.choices.items()))
        if choices is not None:
            return None
        sheets, columns = [self.row.cohort.sheet.rows] if self.row else [], [column]
        if self._prediction and (settings := self._plan.study.experiments.get(self._prediction.experiment)):
            sheets.append(self._plan.design(self._prediction.experiment).cohort.sheet.rows)
            columns += map(column_key, settings.time)
        cells = [stated_in(rows, name) for rows, name in product(sheets, columns)]
        known = {number for own in cells for number in _numbers(own, column).values()}
        text = values[column]
        readings = (_numbers({**own, "": text}, column) for own in (*cells[:1], {}))  # Its sheet says what a comma is.
        number = next((own[text] for own in readings if own), None)
        if number is None or len(known) < 2:
            return None
        low, high = plausible_range(known)
        if low <= number <= high:
            return None
        fault = f"would be the only negative {column}" if number < low == 0 else f"is far from every other {column}"
        return f"'{text}' {fault}: the cohort has {min(known):g} to {max(known):g}. If it is true, put it in the sheet."

    def as_spelt(self, column: str, typed: str) -> str:
        """Spell a number as the label or the sheet does, if it is the same."""
        known = filter(None, () if self.choices[column] else (self.now.get(column), self.in_sheet[column]))
        return next((value for value in known if same_value(typed, value, column)), typed)

    def laid_over(self, values: dict[str, str], *, first_scan: bool = False) -> SheetCorrection | None:
        """Return the values as a change to its own row, or to that of its first scan."""
        if self.row is None:
            return None
        row = (first_scan and self._viewed.first_scan) or self.row
        ids = {"slide_id": row.slide_id, "case_id": row.cells.case_id}
        change = Correction(**ids, of_patient=self.is_of_patient, values=values, replaces=self.in_sheet)
        return row.cohort.for_the_record(change)

    def _labels(self) -> tuple[Mapping[str, str | None], Mapping[str, str | None]]:
        """Return the label as its sheet has it, and after corrections. An inbox's sheet holds no follow-up."""
        if self.row:
            own, now = ({name: row.get(name) for name in self.choices} for row in (self.row.cells, self.row.reviewed))
            return own, now
        viewed = self._viewed
        inbox = viewed.scores[self._prediction.experiment][0] if self._prediction else viewed.inbox
        label = InboxLabels(inbox).row_of(viewed.ref.slide).label if inbox and len(self.choices) == 1 else None
        own = dict.fromkeys(self.choices, label)
        corrections = [one.values for one in self._plan.reviews.of_file(viewed.file) if one.verdict == "correct"]
        return own, next((values for values in reversed(corrections) if not self.fault_of(values)), own)

    def _is_predicted_by_patient(self) -> bool:
        """Tell whether an experiment with one bag per patient predicts this label. A patient then needs one value."""
        experiments = self._plan.study.experiments.items()
        designs = (self._plan.design(name) for name, own in experiments if own.bag_unit == "patient")
        return self.row is not None and any(
            own.slide_id == self.row.slide_id and self.row.cohort in cohort.leaves
            for design in designs
            if self.choices.keys() & design.target.columns
            for cohort, own in design.slides
        )


def _numbers(cells: Mapping[str, str], column: str) -> dict[str, float]:
    with suppress(StudyError):
        return numbers_among(cells, column)
    return {}


def _columns(settings: ExperimentSettings, row: RowRef | None) -> list[str]:
    if not settings.event:
        return [column_key(settings.target)]
    times = list(map(column_key, settings.time))
    return [next((time for time in times if row and stated(row.cells.get(time))), times[0]), column_key(settings.event)]


def _labels_by(row: RowRef, columns: list[str], class_values: list[str]) -> bool:
    """Tell whether this row holds the label that the model predicts. Another cohort may mean otherwise by a header."""
    present = {value.casefold() for value in _values(row, columns[-1])}
    shares_a_class = not (present and class_values) or not present.isdisjoint(map(str.casefold, class_values))
    return shares_a_class and set(columns) <= set(row.cohort.reviewed_sheet.columns)


def _values(row: RowRef, column: str) -> list[str]:
    rows = (*row.cohort.sheet.rows, *row.cohort.reviewed_sheet.rows)
    return sorted(filter(stated, {one.get(column) or "" for one in rows}))


class ReviewRequest(SlideQuery, frozen=True):
    id: uuid.UUID = Field(default_factory=uuid.uuid4)
    """A page that gets no answer sends the same one again, which records nothing twice."""
    version: str
    """Of the file that the reviewer saw."""
    model_version: int | None = None
    predicted: str | None = None
    """With `model_version`, what the reviewer saw the model say."""
    verdict: ReviewVerdict
    values: dict[str, _Short] = Field(default_factory=dict)
    comment: Annotated[str, StringConstraints(strip_whitespace=True, max_length=2000)] = ""
    who: _Short = ""


class UndoRequest(BaseModel, frozen=True):
    review: str
    who: _Short = ""


def add_review(cache: StudyCache, new: ReviewRequest) -> Json:
    """A correction that the study could not run with is refused."""

    def if_sound(entries: Sequence[Json]) -> Iterator[Json]:
        if review.correction:
            _require_sound(Plan(plan.study, reviews=Reviews(plan.store, [*entries, asdict(review)])))
        yield asdict(review)

    with cache.lock:
        plan = cache.now.plan
        review = plan.reviews.by_id.get(new.id.hex) or _checked(cache, new)
        if review.id not in plan.reviews.by_id:
            prepare(cache.store)
            plan.reviews.record.extend(if_sound)
        earlier = plan.reviews.by_fingerprint.get(review.fingerprint, [])
    stays_unfit = review.verdict != "unfit" and any(one.verdict == "unfit" for one in earlier)
    return {"review": review.id, "said": in_words(review) + (_STAYS_UNFIT if stays_unfit else "")}


def undo_review(cache: StudyCache, request: UndoRequest) -> Json:
    def unless_undone(entries: Sequence[Json]) -> Iterator[Json]:
        review = Reviews(cache.store, entries).by_id.get(request.review)
        if review is None:
            raise NotFoundError("There is no such review.")
        if not review.undone:
            yield {"undoes": review.id, "signed": asdict(_signature(request.who))}

    Reviews(cache.store).record.extend(unless_undone)
    return {"review": request.review}


def _checked(cache: StudyCache, new: ReviewRequest) -> Review:
    viewed = find(cache, new)
    if new.version != viewed.file.fingerprint:
        raise StudyError("Its file has been replaced since you opened it. Open it again.")
    require_as_last_read(viewed.file)
    prediction = prediction_of(cache, viewed, new.experiment)
    version, predicted = (prediction.model_version, prediction.predicted) if prediction else (None, None)
    if new.predicted and (new.model_version, new.predicted) != (version, predicted):
        raise StudyError("Its prediction has changed since you opened it. Open it again.")
    form, verdict = LabelForm(cache, viewed, prediction), new.verdict
    if verdict == "correct" and (fault := form.fault_of(new.values) or form.why_implausible(new.values)):
        raise StudyError(fault)
    given = {} if verdict == "unfit" else new.values
    values = {column: form.as_spelt(column, given[column]) for column in form.choices if column in given}
    if values and values == form.now and None in form.choices.values():  # It was only typed in another way.
        verdict = "agree"
    return Review(
        id=new.id.hex,
        signed=_signature(new.who),
        cohort=viewed.ref.cohort,
        inbox_id=viewed.inbox.id if viewed.inbox else None,
        slide_id=viewed.ref.slide,
        fingerprint=viewed.file.fingerprint,
        verdict=verdict,
        values=values,
        comment=new.comment or None,
        experiment=prediction.experiment if prediction else None,
        model_version=version,
        predicted=predicted,
        correction=form.laid_over(values) if verdict == "correct" else None,
        about=form.laid_over(values, first_scan=True) if values else None,
    )


def _signature(who: str) -> Signature:
    now = signed()
    return Signature(at=now["at"], who=who or now["who"], login=now["who"])


def _require_sound(plan: Plan) -> None:
    """Refuse a correction that an experiment cannot train with. One member of a sweep is tried for each target."""
    study = plan.study
    for name in {(study.sweep_of(name) or name, own.target): name for name, own in study.experiments.items()}.values():
        try:
            Reviewed(plan.design(name))
        except StudyError as error:
            raise StudyError(f"It was not recorded, since the study could not run with it. {error}") from None
