"""Judge an experiment's predictions, and return the rows of `all_metrics` and of the tables that only survival has."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import polars as pl

from wsi_assets.engine.database import Row
from wsi_assets.errors import Status
from wsi_assets.evaluation import survival, weighted
from wsi_assets.evaluation.judging import (
    RATES,
    Estimate,
    Labelled,
    Sample,
    class_estimates,
    judge,
    p_above_chance,
    rates,
)
from wsi_assets.evaluation.ratios import Patients
from wsi_assets.evaluation.weighted import Floats, Metric, unweighted
from wsi_assets.objectives.objective import Calibration, Objective
from wsi_assets.objectives.survival import RiskGroups, Survival, horizon_name
from wsi_assets.pipeline.experiment.scope import Subgroups
from wsi_assets.pipeline.shared.predictions import BAG, IS_LABELLED, IS_TESTED, PLACE, each_once, sample_of

SMALL_GROUP = 30
"""A subgroup of fewer patients than this gets a note."""
MOST_VALUES = 12
"""Of a confounder. More would make a long list, and would flatter a prediction that is fitted to each."""
_CHOSEN_HERE = "These patients made the choice, so it flatters."
_MOST_CLASSES_IN_FULL = 8
_OF_TWO_CLASSES = (weighted.calibration_slope, weighted.calibration_intercept)
_NO_FIT = Estimate(note="It is undefined: the probabilities part the classes perfectly, or nothing varies.")
_PATIENT_IN_FOLD = ("fold", "cohort", "part", "case_id")


def estimates(
    sample: Sample, objective: Objective, metrics: Mapping[str, Metric], *, with_intervals: bool = True
) -> dict[str, Estimate]:
    """Estimate each metric, or give each a note if the patients are too few."""
    _, one_each = np.unique(sample.rows.patients, return_index=True)
    if note := objective.cannot_judge(sample.rows.targets[one_each]):
        return dict.fromkeys(metrics, Estimate(note=note))
    return {name: judge(sample, metric, with_interval=with_intervals) for name, metric in metrics.items()}


def of_probabilities(
    rows: pl.DataFrame, objective: Objective, groups: Mapping[str, str], *, in_full: bool
) -> dict[str, Estimate]:
    """Judge labelled rows of one place: their order by the average precision, and their calibrated probabilities."""
    found = {"auprc": judge(sample_of(rows, objective, groups), weighted.auprc)} if in_full else {}
    if rows["calibrated"].has_nulls():
        return found | {"brier": Estimate(note="Too few other patients were held out to calibrate by.")}
    sample = sample_of(rows.with_columns(probabilities="calibrated"), objective, groups).pooled
    found["brier"], classes = judge(sample, weighted.brier), objective.classes
    if not in_full:
        return found
    labels, probabilities = sample.rows.targets, sample.rows.predicted
    shares = np.bincount(labels.astype(int), minlength=len(classes)) / len(labels)
    found["brier_of_prevalence"] = Estimate(unweighted(weighted.brier, labels, np.tile(shares, (len(labels), 1))))
    suffixes = {1: ""} if len(classes) == 2 else {index: f":{name}" for index, name in enumerate(classes)}
    for index, suffix in suffixes.items() if len(classes) <= _MOST_CLASSES_IN_FULL else ():
        two = np.column_stack([np.delete(probabilities, index, axis=1).sum(axis=1), probabilities[:, index]])
        alone = replace(sample, rows=Labelled(sample.rows.patients, (labels == index).astype(float), two))
        for metric in _OF_TWO_CLASSES:
            own = judge(alone, metric)
            found[f"{metric.__name__}{suffix}"] = _NO_FIT if own.value is None else own
    return found


def estimate_rows(sample: Sample, found: Mapping[str, Estimate]) -> Iterator[Row]:
    """A name such as `auc:NAME` is that of a metric and a class."""
    counts = {"judged": len(sample.rows.patients), "patients": len(sample.patients)}
    for name, estimate in found.items():
        metric, _, of_class = name.partition(":")
        yield counts | {"metric": metric, "class": of_class or None} | estimate._asdict()


def _in_subgroups(rows: pl.DataFrame, subgroups: Subgroups, level: str) -> pl.DataFrame:
    """Return the tested rows of this level with their `subgroup_value`. Each slide and each patient has exactly one."""
    value, id_ = pl.col("subgroup_value"), "slide_id" if level == "slide" else "case_id"
    schema = dict.fromkeys(("cohort", "case_id", "slide_id", "subgroup_value"), pl.String)
    slides = pl.DataFrame(subgroups.slides, schema, orient="row")
    if level == "patient":
        known = value.drop_nulls()
        of_patient = pl.when(known.n_unique() > 1).then(pl.lit("(mixed)")).otherwise(known.first())
        slides = slides.with_columns(subgroup_value=of_patient.over("cohort", "case_id"))
    values = slides.select("cohort", id_, value.fill_null("(missing)")).unique()
    return rows.filter(IS_TESTED, level=level).join(values, ["cohort", id_], maintain_order="left")


@dataclass(frozen=True)
class Evaluation:
    objective: Objective
    predictions: pl.DataFrame
    """Of each fold."""
    inputs: pl.DataFrame
    """Every slide of every fold, usable or not. Each group of them gets its rows, even with nothing to judge."""
    chosen_on_validation: bool
    """Whether validation patients chose a threshold or a sweep's member."""
    groups: Mapping[str, str] = field(default_factory=dict)
    """Each patient's site or other group, where the folds hold whole groups out."""

    def by_fold(self) -> list[Row]:
        return list(self._rows("fold", self.predictions, self._by_level, "fold"))

    def pooled(self) -> list[Row]:
        return list(self._rows("pooled", self.predictions, self._by_level.remove(part="train")))

    def of_ensemble(self) -> tuple[pl.DataFrame, list[Row]]:
        """Judge the mean of all folds where they test the same slides. Return those predictions too."""
        folds = self.inputs["fold"].n_unique()
        is_shared = pl.len().over(PLACE) == folds * pl.col("slide_id").n_unique().over(PLACE)
        inputs = self._by_level.filter(IS_TESTED, is_shared, level="slide")
        predictions = self.predictions.filter(pl.len().over(BAG) == folds).join(inputs, PLACE, "semi")
        return predictions, list(self._rows("ensemble", predictions, inputs))

    def of_subgroups(self, subgroups: Subgroups, level: str) -> Iterator[Row]:
        predictions, inputs = (_in_subgroups(rows, subgroups, level) for rows in (self.predictions, self._by_level))
        for row in self._rows("pooled", predictions, inputs.sort("subgroup_value"), "subgroup_value"):
            small = f"A small group: {row['patients']} of the {SMALL_GROUP} patients advised."
            notes = (small if row["patients"] < SMALL_GROUP else None, row["note"])
            yield row | {"subgroup": subgroups.column, "note": " ".join(filter(None, notes)) or None}

    def of_confounder(self, confounder: Subgroups, level: str) -> Iterator[Row]:
        """Yield the headline metric of the column alone, within all its values, and within each."""
        objective, name = self.objective, self.objective.metric
        rows = _in_subgroups(self.predictions.filter(IS_LABELLED), confounder, level)
        if rows.is_empty():
            return
        whole = sample_of(rows, objective, self.groups)
        each = [sample_of(own, objective) for own in rows.partition_by("subgroup_value")]
        by_fold = objective.quantity == "risk"  # Risks of different folds are on different scales.
        strata = [one for own in each for one in (own.folds if by_fold and own.folds else [own.rows])]
        alone = Labelled(
            [patient for own in each for patient in own.rows.patients],
            np.concatenate([own.rows.targets for own in each]),
            np.vstack([np.tile(_usual(objective, own.rows.targets), (len(own.rows.targets), 1)) for own in each]),
        )
        metric, has_few = objective.metrics[name], len(each) <= MOST_VALUES
        found = {
            "confounder": judge(replace(whole, folds=strata), metric, within_folds=True),
            "confounder_alone": judge(Sample(alone), metric, with_interval=False) if has_few else Estimate(),
        }
        where = {"cohort": rows["cohort"][0], "part": "test", "level": level, "subgroup": confounder.column}
        for kind, estimate in found.items():
            yield from (where | row | {"kind": kind} for row in estimate_rows(whole, {name: estimate}))
        for row in self.of_subgroups(confounder, level) if has_few else ():
            if (row["metric"], row["class"]) == (name, None):
                yield row | {"kind": "confounder"}

    @property
    def _by_level(self) -> pl.DataFrame:
        return self.inputs.join(self.predictions.select(pl.col("level").unique().sort()), how="cross")

    def _rows(self, kind: str, predictions: pl.DataFrame, inputs: pl.DataFrame, *also_by: str) -> Iterator[Row]:
        columns, groups = (*also_by, *PLACE), self.groups if kind == "pooled" else {}
        by_place = predictions.filter(IS_LABELLED).partition_by(columns, as_dict=True)
        for place, slides in inputs.group_by(columns, maintain_order=True):
            where: Row = {"kind": kind, **dict(zip(columns, place, strict=True))}
            rows = by_place.get(place, predictions.clear())
            sample = sample_of(rows, self.objective, groups)
            where["excluded"] = slides.remove(status=Status.OK.value)["slide_id"].n_unique()
            if self.objective.classes:
                where["excluded_patients"] = slides.drop_nulls("label")["case_id"].n_unique() - len(sample.patients)
            caution = _CHOSEN_HERE if self.chosen_on_validation and where["part"] == "val" else None
            found = self._estimates(sample, is_pooled=kind == "pooled", with_intervals=where["part"] != "train")
            is_tested, headline = kind == "pooled" and where["part"] != "val", self.objective.metric
            if is_tested and self.objective.classes and len(rows):
                found |= of_probabilities(rows, self.objective, groups, in_full=not also_by)
            for row in estimate_rows(sample, found):
                if is_tested and (row["metric"], row["class"]) == (headline, None):
                    row["chance_p"] = p_above_chance(sample, self.objective.metrics[headline], found[headline])
                yield where | row | {"note": row["note"] or caution}

    def _estimates(self, sample: Sample, *, is_pooled: bool, with_intervals: bool) -> dict[str, Estimate]:
        """DeLong's intervals hold only for one test set, so a pooled AUC is resampled like any other metric."""
        objective, classes = self.objective, self.objective.classes
        found = class_estimates(sample.rows, classes) if classes and not is_pooled else {}
        metrics = {**objective.metrics, **objective.metrics_by_class}
        wanted = {name: metric for name, metric in metrics.items() if name not in found}
        found |= estimates(sample, objective, wanted, with_intervals=with_intervals)
        return found | (_rates(sample) if len(classes) == 2 else {})


def _usual(objective: Objective, targets: Floats) -> Floats:
    """Predict from a value's own patients: their shares of the classes, their mean, or their rate of events."""
    if objective.classes:
        return np.bincount(targets.astype(int), minlength=len(objective.classes)) / len(targets)
    return np.array([targets.mean() if targets.ndim == 1 else targets[:, 1].sum() / (targets[:, 0].sum() or 1)])


def _rates(sample: Sample) -> dict[str, Estimate]:
    """Where sites were held out, a site's patients may agree as a patient's slides do. The wider interval stands."""
    rows, units = sample.rows, [sample.rows.patients]
    if len(sample.without_each_group):
        units.append([sample.groups.get(one, one) for one in rows.patients])
    each = [rates(rows.targets == 1, rows.called == 1, own) for own in units]
    return {name: max((own[name] for own in each), key=lambda one: (one.high or 0) - (one.low or 0)) for name in RATES}


def survival_probabilities(predictions: pl.DataFrame, calibrations: Sequence[Calibration]) -> list[Row]:
    """Each fold's risks go through its own baseline hazard."""
    return [
        {name: row[name] for name in _PATIENT_IN_FOLD} | {"horizon": float(horizon), "probability": probability}
        for fold, calibration in enumerate(calibrations)
        if isinstance(calibration, RiskGroups)
        for row in predictions.filter(fold=fold, level="patient").to_dicts()
        for horizon, probability in calibration.survival(row["value"]).items()
    ]


def survival_rows(predictions: pl.DataFrame, folder: Path, groups: Mapping[str, str]) -> Iterator[tuple[str, Row]]:
    """Yield each row with its table. `folder` is the artefact that holds these predictions."""
    path = folder / "survival_probabilities.parquet"
    held_out = predictions.filter(IS_LABELLED, level="patient").remove(part="train")
    for (cohort, part), rows in held_out.group_by("cohort", "part", maintain_order=True):
        found = list(_of_risk_groups(rows, groups))
        if path.exists():
            tested = rows.filter(IS_TESTED).join(pl.read_parquet(path, glob=False), _PATIENT_IN_FOLD)
            for (horizon,), own in tested.sort(*_PATIENT_IN_FOLD, "horizon").group_by("horizon", maintain_order=True):
                found += _of_horizon(sample_of(own.with_columns(value="probability"), Survival(), groups), horizon)
        yield from ((table, {"cohort": cohort, "part": part} | row) for table, row in found)


def _of_risk_groups(rows: pl.DataFrame, groups: Mapping[str, str]) -> Iterator[tuple[str, Row]]:
    sample, once = sample_of(rows, Survival(), groups), each_once(rows, Survival())
    follow_up, names = sample.rows.targets, once["risk_group"].to_numpy()
    for name in np.unique(names):
        for step in survival.survival_curve(follow_up[names == name]):
            yield "survival_curves", {"risk_group": name} | step
    found = Patients.of(follow_up, once["fold"], once["case_id"], sample.groups).high_against_low(names == "high")
    yield from _metric_rows(sample, {"median_follow_up": survival.median_follow_up(follow_up)} | found)


def _of_horizon(sample: Sample, horizon: float) -> Iterator[tuple[str, Row]]:
    found = survival.horizon_estimates(sample, horizon)
    yield from _metric_rows(sample, {f"{name}_at_{horizon_name(horizon)}": own for name, own in found.items()})
    if survival.cannot_judge_at(sample.rows.targets, horizon):
        return
    for name, curve in (("calibration", survival.calibration_curve), ("decision", survival.decision_curve)):
        for point in curve(sample.rows.targets, sample.rows.predicted[:, 0], horizon):
            yield "horizon_curves", {"horizon": horizon, "curve": name} | point


def _metric_rows(sample: Sample, found: Mapping[str, Estimate]) -> Iterator[tuple[str, Row]]:
    return (("all_metrics", {"kind": "pooled", "level": "patient"} | row) for row in estimate_rows(sample, found))
