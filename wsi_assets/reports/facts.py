"""What the methods are written from, and the account of every row of an experiment's sheets."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from wsi_assets.cohorts.targets import Label
from wsi_assets.errors import Status
from wsi_assets.objectives.objective import Objective, Quantity
from wsi_assets.recipes import ModelRecipe, OperatingPoint
from wsi_assets.reports.wording import Row
from wsi_assets.slides.presets import Segmentation

_UNUSABLE: dict[str, str] = {
    Status.MISSING: "with no file",
    Status.UNREADABLE: "with an unreadable file",
    Status.NO_RESOLUTION: "with no known resolution",
    Status.UNSUPPORTED: "whose file or features could not be used",
    Status.NO_TISSUE: "with no tissue",
    Status.UNFIT: "that a reviewer marked unfit",
}


@dataclass(frozen=True)
class FlowSlide:
    """A row of a sheet, and whether the experiment left it out."""

    cohort: str
    slide_id: str
    case_id: str
    label: Label | None = None
    excluded: str | None = None
    """Why, in words that follow `3 slides`."""


@dataclass(frozen=True)
class Flow:
    """Every row of an experiment's sheets: its own cohort's first, and exclusions in the order in which they apply."""

    slides: Sequence[FlowSlide]
    objective: Objective

    def without(self, unusable: Mapping[tuple[str, str], str]) -> "Flow":
        """Return the flow with these slides left out. `unusable` gives the status of each, by cohort and id."""
        kept, lost = [], []
        for one in self.slides:
            if not one.excluded and (status := unusable.get((one.cohort, one.slide_id))):
                lost.append(replace(one, excluded=_UNUSABLE.get(status, f"with the status {status}")))
            else:
                kept.append(one)
        return replace(self, slides=kept + lost)

    @property
    def cohorts(self) -> list[str]:
        return list(dict.fromkeys(one.cohort for one in self.slides))

    def analysed(self, cohort: str) -> list[FlowSlide]:
        return [one for one in self.slides if one.cohort == cohort and not one.excluded]

    def counts(self) -> list[Row]:
        """Return the rows of `flow_counts`."""
        steps = ({"cohort": cohort} | step for cohort in self.cohorts for step in self.steps(cohort))
        return [{"step": number} | step for number, step in enumerate(steps)]

    def by_slide(self) -> list[Row]:
        """Return the rows of `flow_slides`."""
        outcomes = {cohort: self._outcomes(self.analysed(cohort)) for cohort in self.cohorts}
        return [
            {name: getattr(one, name) for name in ("cohort", "slide_id", "case_id", "excluded")}
            | {"outcome": None if one.excluded else outcomes[one.cohort].get(one.case_id)}
            for one in self.slides
        ]

    def steps(self, cohort: str) -> Iterator[Row]:
        """Yield one cohort's steps.

        A patient is left out at the step that takes their last slide, so the counts add up.
        """
        left = [one for one in self.slides if one.cohort == cohort]
        yield _step("sheet", "in the sheet", len(left), _patients(left))
        for reason in dict.fromkeys(one.excluded for one in left if one.excluded):
            before, left = left, [one for one in left if one.excluded != reason]
            yield _step("excluded", reason, len(before) - len(left), _patients(before) - _patients(left))
        yield _step("analysed", "analysed", len(left), _patients(left))
        if patients := Counter(self._outcomes(left).values()):
            slides = Counter(self.objective.strata({one.slide_id: one.label for one in left}).values())
            for outcome in self.objective.classes or ("event", "censored"):
                yield _step("outcome", outcome, slides[outcome], patients[outcome])

    def _outcomes(self, slides: Sequence[FlowSlide]) -> dict[str, str]:
        """Return each patient's class, or whether they had the event. A number puts them in no group."""
        is_grouped = self.objective.quantity != "value"
        return self.objective.strata_of((one.case_id, one.label) for one in slides) if is_grouped else {}


def _step(kind: str, reason: str, slides: int, patients: int) -> Row:
    return {"kind": kind, "slides": slides, "patients": patients, "reason": reason}


def _patients(slides: Sequence[FlowSlide]) -> int:
    return len({one.case_id for one in slides})


@dataclass(frozen=True, kw_only=True)
class Protocol:
    """What the study asks of an experiment, beside its model's recipe."""

    target: tuple[str, ...]
    """The columns. For survival, the last is the event's."""
    values_of_class: Mapping[str, tuple[str, ...]]
    event_value: str | None
    horizons: tuple[float, ...]
    time_unit: str | None
    has_ratios: bool
    coverage: float
    operating_point: OperatingPoint | None
    subgroups: tuple[str, ...]
    encoder: str | None
    """The name of the encoder or of the folder of features."""
    made_elsewhere: tuple[str, ...]
    """The cohorts whose features were."""
    masks: tuple[Segmentation, ...]
    """Each that the other cohorts' slides use, the commonest first."""
    unresampled_slides: int
    outlined_slides: int
    encoder_per_fold: bool
    seen_patients: int
    test_where: str | None
    """In words that name nobody."""
    holds_sites_out: bool
    held_out_groups: int
    has_sites: bool
    has_confounders: bool
    has_barcodes: bool


@dataclass(frozen=True, kw_only=True)
class FoldRun:
    """What training one fold came to."""

    recipe: ModelRecipe
    """As its checkpoint states it, which leaves nothing to the data."""
    patients: Mapping[str, frozenset[str]]
    """Those with a usable slide, by part."""
    epochs: int
    passes: int
    """Over its training bags, in each epoch."""
    could_choose: bool
    """Whether its validation patients were enough to choose an epoch or a penalty."""
    sampled_patches: int | None


@dataclass(frozen=True, kw_only=True)
class Facts:
    protocol: Protocol
    planned: Mapping[str, Any]
    """The experiment's splits, label fraction, covariates, start and encoder."""
    flow: Flow
    folds: Sequence[FoldRun]
    provenances: Sequence[Mapping[str, Any]]
    """Of each analysed slide's features."""

    @property
    def recipe(self) -> ModelRecipe:
        return self.folds[0].recipe

    @property
    def quantity(self) -> Quantity | None:
        return self.flow.objective.quantity

    @property
    def folds_differ(self) -> bool:
        """Whether they test different patients."""
        return len(set(self.patients_in("test"))) > 1

    def patients_in(self, part: str) -> list[frozenset[str]]:
        return [fold.patients.get(part, frozenset()) for fold in self.folds]


@dataclass(frozen=True, kw_only=True)
class Selection:
    """How a sweep's best or ensemble came about."""

    members: Mapping[str, Facts]
    chosen: Sequence[Sequence[str]]
    """The members that made each fold's predictions."""
    deployed: str | None
    """The best over all folds. An ensemble has none."""
