"""Turn what a sheet says of one scan into the covariates that a model takes."""

from collections.abc import Mapping, Sequence

from wsi_assets.cohorts.covariates import Value, Values
from wsi_assets.cohorts.numbers import numbers_among
from wsi_assets.cohorts.spellings import plain
from wsi_assets.doubts import Doubt
from wsi_assets.errors import Status, StudyError, UnusableSlideError, some_of
from wsi_assets.objectives.covariate_head import Coding, CovariateHead


def scan_covariates(heads: Sequence[CovariateHead], texts: Mapping[str, str]) -> tuple[Values, dict[str, str]]:
    """Also return what had to be assumed, by kind. A scan with none of them gets no prediction."""
    by_covariate = list(zip(*(head.codings for head in heads), strict=True))
    columns = [codings[0].column for codings in by_covariate]
    if not texts:
        reason = (
            f"It waits for its covariates: {some_of(columns, 24)}. Give them in its row of the inbox's `labels`, "
            "or of the sheet that --covariates names."
        )
        raise UnusableSlideError(Status.MISSING, reason)
    values = tuple(_value(codings, texts.get(codings[0].column)) for codings in by_covariate)
    doubts = [
        f"Its {column} is " + ("missing" if value is None else f"'{texts[column]}', unlike any training patient's")
        for column, codings, value in zip(columns, by_covariate, values, strict=True)
        if not any(coding.has_seen(value) for coding in codings)
    ]
    note = "What is missing or of an unknown category counts as the training patients' average."
    return values, {Doubt.COVARIATES: f"{'. '.join(doubts)}. {note}"} if doubts else {}


def _value(codings: Sequence[Coding], text: str | None) -> Value:
    if text is None or all(coding.mean is None for coding in codings):
        return text and plain(text)
    try:
        return numbers_among({"": text}, codings[0].column)[text]
    except StudyError:
        reason = f"Its {codings[0].column}, '{text}', is not plainly a number. Correct it in its row."
        raise UnusableSlideError(Status.UNREADABLE, reason) from None
