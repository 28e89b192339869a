"""What a model says of a slide: a scan's recorded score, or the prediction of the folds that saw least of it."""

from dataclasses import dataclass, field
from statistics import fmean

from wsi_assets.doubts import Doubt
from wsi_assets.errors import Status
from wsi_assets.objectives.survival import risk_group
from wsi_assets.serving.inbox import Inbox
from wsi_assets.serving.score_log import Score
from wsi_assets.stages.scan.scan_score import Prediction
from wsi_assets.viewer.desk import Desk
from wsi_assets.viewer.specimens import Specimen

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
