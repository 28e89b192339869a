"""An experiment and one of its folds, as their stages see them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from wsi_assets import machine
from wsi_assets.cohorts.clinical import Values
from wsi_assets.cohorts.sheet import SheetRow
from wsi_assets.cohorts.splits import Part, inner_folds
from wsi_assets.cohorts.targets import Label
from wsi_assets.doubts import RaisedDoubt
from wsi_assets.engine.sources import SourceFile
from wsi_assets.engine.stage import Output
from wsi_assets.engine.task import Scope
from wsi_assets.errors import StudyError, some_of
from wsi_assets.objectives import objective_of
from wsi_assets.pipeline.slide.feature_check import FeatureCheckStage
from wsi_assets.pipeline.slide.features import BagFile, FeatureSpace
from wsi_assets.pipeline.slide.scope import CohortScope, Located, SlideScope
from wsi_assets.pipeline.slide.slide_map import FeaturesScope, SlideMapStage
from wsi_assets.recipes import ModelRecipe
from wsi_assets.scoring.model_folder import ModelFolder
from wsi_assets.scoring.seen import Seen, patient_hashes

if TYPE_CHECKING:
    from wsi_assets.study.schema import ExperimentSettings


_FOLD_MEMORY_BYTES = 4 << 30
"""What a step on a bag of 150,000 patches needs."""
SlideName = tuple[str, str]
"""A cohort and a slide's id."""


@dataclass(frozen=True)
class LabelledBag:
    """All that training knows of a slide."""

    slide_id: str
    label: Label | None
    part: Part
    bag: BagFile | None
    patient: str | None = None
    """Given where all of a patient's slides make one bag."""


@dataclass(frozen=True)
class Example:
    """A slide's role in one fold. One that was never found has no file."""

    cohort: str
    slide_id: str
    case_id: str
    label: Label | None
    part: Part
    bag: BagFile | None
    file: SourceFile | None
    covariates: Values = ()
    is_unfit: bool = False
    """A reviewer has ruled it out, so nothing may learn from it. Where it is held out, it is judged all the same."""
    reviewed_label: Label | None = None
    """A reviewer's correction of a validation slide. It chooses the epoch, but no figure or threshold."""

    @property
    def name(self) -> SlideName:
        return self.cohort, self.slide_id

    @property
    def patient(self) -> tuple[str, str]:
        return self.cohort, self.case_id

    @property
    def path(self) -> Path:
        assert self.bag, "A usable slide has a bag."
        return self.bag.path

    @property
    def hashes(self) -> set[str]:
        """What a model that trains on it remembers its patient and its file by."""
        return patient_hashes([self.case_id]).union(self.file.hashes if self.file else ())

    @cached_property
    def for_training(self) -> LabelledBag:
        label = self.label if self.reviewed_label is None else self.reviewed_label
        return LabelledBag(self.slide_id, label, self.part, self.bag)


Folds = tuple[tuple[Example, ...], ...]


@dataclass(frozen=True)
class Reference:
    """The slides that show one fold what sites and scanners do."""

    of_sites: tuple[tuple[Example, str], ...]
    """Each with its site."""
    rescans: tuple[tuple[Example, Example], ...]
    """Each after its first scan."""

    @property
    def slides(self) -> list[Example]:
        return [*(one for one, _ in self.of_sites), *(one for pair in self.rescans for one in pair)]

    @property
    def hashes(self) -> set[str]:
        return {own for one in self.slides for own in one.hashes}


@dataclass(frozen=True)
class Subgroups:
    column: str
    slides: tuple[tuple[str, str, str, str | None], ...]
    """Each one's cohort, patient, id and group."""


class BagSource(NamedTuple):
    """What the study and the paths say of bags that were made elsewhere."""

    folder: str | None = None
    """Its name among a cohort's `features`."""
    encoder: str | None = None
    geometry: str | None = None
    unrelated: tuple[str, ...] = ()
    """Other encoders that folders above the bags are named like, and so only by chance."""


class SelectedSlide(NamedTuple):
    """A row that the experiment selects, labelled or not."""

    cohort: str
    row: SheetRow
    label: Label | None
    is_external: bool
    located: Located | None
    annotations: Mapping[str, SourceFile]
    """By annotator."""
    annotation_classes: tuple[str, ...] = ()
    bag: SourceFile | None = None
    """Its features, where they were made elsewhere."""

    @property
    def scope(self) -> SlideScope | None:
        """None unless it has pixels."""
        return self.located.slide if self.located else None


@dataclass(frozen=True, kw_only=True, eq=False)
class ExperimentScope(Scope):
    partitioned_by = ("experiments",)

    settings: "ExperimentSettings"
    recipe: ModelRecipe
    class_of_value: Mapping[str, str]
    covariates: tuple[str, ...]
    units: tuple[tuple[str, str], ...]
    """Each covariate that the sheet writes with a unit, and that unit."""
    cohorts: Sequence[CohortScope]
    """Its own, and then the external ones."""
    slides: Sequence[SelectedSlide]
    folds: Folds
    spaces: tuple[FeatureSpace | None, ...]
    """For each fold. None where the cohort brings its features."""
    seen_by_encoders: Sequence[frozenset[str]]
    """For each fold, hashes of the patients and files that trained its encoder."""
    facts: Mapping[str, Any]
    """What its methods paragraph says of the study."""
    feature_checks: tuple[Output[FeatureCheckStage], ...] = ()
    start: "ExperimentScope | ModelFolder | None" = None
    seen_by_start: frozenset[str] = frozenset()
    doubts: tuple[RaisedDoubt, ...] = ()
    marks: tuple[str, ...] = ()
    """The kinds of doubt that mark its results, as far as the plan knows them."""
    held_out: str = "patient"
    """What its test folds share with no training fold: `site`, or only `patient`."""
    groups: Mapping[str, str] = field(default_factory=dict)
    """Each patient's site or other group, where the folds hold whole groups out."""
    origins: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    """The patient and the site of each of its own slides whose site is known."""
    references: tuple[Reference, ...] = ()
    """For each fold, if it has any."""
    reference_cohorts: Sequence[CohortScope] = ()
    maps: tuple[FeaturesScope, ...] = ()
    """The bags of each of its cohorts."""
    searches: tuple[Output[SlideMapStage], ...] = ()
    """For look-alikes: among its own bags, and between those and all others that it is taught or tested by."""
    alike: Sequence[set[str]] = ()
    """Each set of patients whose slides look like one person's."""
    divided_look_alikes: tuple[str, ...] = ()
    """The pairs that its splits cannot keep together, unless the study allows that."""
    bag_source: BagSource = field(default_factory=BagSource)
    subgroups: tuple[Subgroups, ...] = ()
    sites: Subgroups | None = None
    """Given where its slides are of several, whether or not the folds hold them out."""
    confounders: tuple[Subgroups, ...] = ()
    """The columns that predict its label, and within whose values it can still be judged."""
    members: tuple["ExperimentScope", ...] = ()
    """Given for a sweep's best or ensemble, which trains nothing. Its other fields are those of its first member."""
    image_only: "ExperimentScope | None" = None
    """The same without its covariates, if it has both those and an image."""

    @property
    def space(self) -> FeatureSpace | None:
        """The encoder of its first fold, or the one that `made_by` names."""
        return self.feature_checks[0].inputs.space if self.feature_checks else self.spaces[0]

    def taught_by(self, fold: int) -> list[Example]:
        """Return the slides that a fold learns from by way of its references or its start."""
        of_start = self.start.learnt_from(0) if isinstance(self.start, ExperimentScope) else ()
        return [*(self.references[fold].slides if self.references else ()), *of_start]

    def learnt_from(self, fold: int) -> list[Example]:
        return [*(one for one in self.folds[fold] if one.part in {"train", "val"}), *self.taught_by(fold)]

    def patients_seen_by_start(self, *parts: str) -> list[str]:
        examples = {one for fold in self.folds if self.seen_by_start for one in fold if one.part in parts}
        return sorted(_patients_among(self.seen_by_start, examples))

    @cached_property
    def start_has_unknown_patients(self) -> bool:
        if isinstance(self.start, ExperimentScope):
            return self.start.encoder_has_unknown_patients
        return self.start is not None and self.start.training_data.has_unknown_patients

    @cached_property
    def encoder_has_unknown_patients(self) -> bool:
        """Whether its encoder's weights list their patients under another secret."""
        return any(Seen(seen).has_unknown_patients for seen in set(self.seen_by_encoders))

    @property
    def columns(self) -> Mapping[str, object]:
        return {"experiment": self.subject, "seen_patients": bool(self.seen_patients)}

    @cached_property
    def seen_patients(self) -> list[str]:
        """The tested patients that their fold's encoder or its start trained on, by id or by a file's content."""
        by_encoders = (
            _patients_among(seen, (one for one in fold if one.part in {"test", "external"}))
            for seen, fold in zip(self.seen_by_encoders, self.folds, strict=True)
        )
        of_members = (one.seen_patients for one in self.members)
        return sorted(set(self.patients_seen_by_start("test", "external")).union(*by_encoders, *of_members))

    @cached_property
    def fold_scopes(self) -> list["FoldScope"]:
        if self.members:
            names = some_of(member.subject for member in self.members)
            raise StudyError(f"'{self.subject}' has no folds of its own. Name one of its members: {names}.")
        return [
            FoldScope(
                planner=self.planner,
                cohort=self.cohort,
                subject=f"{self.subject}/{number}",
                partition=f"{self.partition}|{number}",
                experiment=self,
                number=number,
            )
            for number in range(len(self.folds))
        ]

    def parts_of(self, slide: SelectedSlide) -> list[str]:
        """Return the part that the slide's patient has in each fold."""
        case_id = slide.row.case_id
        return ["external" if slide.is_external else fold.get(case_id, "unused") for fold in self._patient_parts]

    @cached_property
    def _patient_parts(self) -> list[dict[str, Part]]:
        return [{one.case_id: one.part for one in fold if one.part != "external"} for fold in self.folds]


def _patients_among(hashes: frozenset[str], examples: Iterable[Example]) -> set[str]:
    seen = Seen(hashes)
    return {
        one.case_id for one in examples if hashes and seen.includes(one.case_id, one.file.hashes if one.file else ())
    }


@dataclass(frozen=True, kw_only=True, eq=False)
class FoldScope(Scope):
    partitioned_by = ("experiments", "folds")

    experiment: ExperimentScope
    number: int

    @property
    def columns(self) -> Mapping[str, object]:
        return {**self.experiment.columns, "fold": self.number}

    @property
    def threads(self) -> int:
        """How many threads train one fold.

        That depends on the study and the machine, and not on how much work is left, so that a resumed run gives the
        same numbers.
        """
        fit_in_memory = max(1, machine.memory_bytes() // _FOLD_MEMORY_BYTES)
        return max(machine.cores() // len(self.experiment.folds), math.ceil(machine.cores() / fit_in_memory))

    def bags(self, *parts: Part) -> tuple[LabelledBag, ...]:
        examples = [one for one in self.experiment.folds[self.number] if one.part in parts and not one.is_unfit]
        if self.experiment.recipe.unit == "patient":
            return tuple(replace(one.for_training, patient=one.case_id) for one in examples)
        return tuple(one.for_training for one in examples)

    @property
    def inner_folds(self) -> dict[str, int]:
        """The inner fold that holds each training slide out."""
        training = [one for one in self.experiment.folds[self.number] if one.part == "train"]
        strata = objective_of(self.experiment.recipe).strata_of((one.case_id, one.label) for one in training)
        by_patient = inner_folds(strata, self.experiment.groups, self.experiment.alike)
        return {one.slide_id: by_patient[one.case_id] for one in training if one.case_id in by_patient}
