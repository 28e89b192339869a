"""Choose the slides that an experiment's report lists and draws."""

from pathlib import Path

import polars as pl

from wsi_assets.objectives.objective import Objective
from wsi_assets.stages.results.stored_predictions import pooled_over_folds, read_predictions, with_calls
from wsi_assets.store.tables import Row

_ERRORS, _AT_EACH_END, _MOST_SUCCESSES = 12, 3, 12
_IS_HELD_OUT = pl.col("part").is_in(["test", "external"])
_PATIENT = ["cohort", "case_id"]


def most_confident(metrics: Path, objective: Objective, unit: str) -> tuple[list[Row], list[Row]]:
    """Return the most confident errors, one for each patient, and each class's most confident success.

    A patient's bag is shown by the slide that speaks most for what was predicted of them.
    """
    pooled = pooled_over_folds(read_predictions(metrics, objective).filter(_IS_HELD_OUT))
    calls = pl.Series(with_calls(pooled).predicted.argmax(axis=1))
    pooled = pooled.with_columns(probabilities=pl.concat_list("^predicted_.*$"), call=calls)
    by_class, names = pl.col("probabilities").list, dict(enumerate(objective.classes))
    bags = pooled.filter(level=unit).select(
        *(*_PATIENT, "slide_id", "part"),
        label=pl.col("target_0").cast(pl.Int64),
        predicted="call",
        confidence=by_class.get(pl.col("call")),
    )
    if unit == "patient":
        slides = pooled.filter(level="slide").select(*_PATIENT, "slide_id", "probabilities")
        bags = bags.drop("slide_id").join(slides, on=_PATIENT, maintain_order="left")
        bags = bags.sort(by_class.get(pl.col("predicted")), descending=True, maintain_order=True).drop("probabilities")
    bags = bags.sort("confidence", descending=True, maintain_order=True)
    bags = bags.with_columns(pl.col("label", "predicted").replace_strict(names, return_dtype=pl.String))
    is_right = pl.col("predicted") == pl.col("label")
    errors = bags.remove(is_right).unique(_PATIENT, keep="first", maintain_order=True).head(_ERRORS)
    successes = bags.filter(is_right).unique("label", keep="first", maintain_order=True).head(_MOST_SUCCESSES)
    return errors.with_row_index("rank", 1).to_dicts(), successes.to_dicts()


def extremes(metrics: Path, usable: pl.DataFrame) -> list[tuple[str, str]]:
    """Return the cohort and a slide of each of the patients with the highest and the lowest predictions."""
    tested = pl.read_parquet(metrics / "outcome_predictions.parquet", glob=False).filter(_IS_HELD_OUT)
    bags = tested.group_by(*_PATIENT, "slide_id", maintain_order=True).agg(pl.col("predicted").mean())
    ranked = bags.sort("predicted", descending=True, maintain_order=True)[*_PATIENT, "slide_id"].rows()
    slide_of = {(cohort, patient): slide_id for cohort, patient, slide_id in usable[*_PATIENT, "slide_id"].rows()}

    def first_patients(in_order: list[tuple[str, str, str | None]]) -> list[tuple[str, str]]:
        slides: dict[tuple[str, str], str] = {}
        for cohort, patient, slide_id in in_order:
            slides.setdefault((cohort, patient), slide_id or slide_of[cohort, patient])
        return [(cohort, slide_id) for (cohort, _), slide_id in slides.items()][:_AT_EACH_END]

    return [*first_patients(ranked), *reversed(first_patients(ranked[::-1]))]
