"""List every slide of every fold, with whether its bag can be used."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations
from typing import Annotated, Any, Self

import numpy as np
import polars as pl

from wsi_assets.bags.provenance import conflict, other_arithmetic
from wsi_assets.cohorts.shortcuts import find_shortcut
from wsi_assets.cohorts.splits import Part
from wsi_assets.doubts import Doubt
from wsi_assets.errors import Status, StudyError
from wsi_assets.objectives.objective import Label
from wsi_assets.scoring.model_card import describe_features
from wsi_assets.scoring.model_folder import ModelFolder
from wsi_assets.stages.common.feature_space import Encoded
from wsi_assets.stages.experiment.scope import Example, ExperimentScope, Folds
from wsi_assets.stages.inputs import Called
from wsi_assets.stages.slide.cohort_manifest import CohortManifestStage
from wsi_assets.stages.slide.feature_check import FeatureCheckStage
from wsi_assets.stages.stage import Output, Stage
from wsi_assets.store.artifacts import Draft

_TEXT_COLUMNS = (
    *("cohort", "slide_id", "case_id", "label", "part", "status", "reason"),
    *("provenance", "fingerprint", "content"),
)
_UNFIT = {"status": Status.UNFIT, "reason": "A reviewer marked it unfit.", "patches": None, "provenance": None}
_SCHEMA = pl.Schema({"fold": pl.Int64(), **dict.fromkeys(_TEXT_COLUMNS, pl.String()), "patches": pl.Int64()})


@dataclass(frozen=True, kw_only=True)
class InputsSummary:
    folds: int
    slides: int
    excluded: int
    patients: int
    patches: int


@dataclass(frozen=True, kw_only=True)
class ExperimentInputsStage(Stage[InputsSummary]):
    """Each slide's part in each fold, and its bag. Its checks stop a leak before anything trains."""

    name, per, group, main_file = "experiment_inputs", ExperimentScope, "experiments", "inputs.parquet"
    version = 2
    tables = ("splits",)

    folds: Annotated[Folds, Called("labels or splits")]
    manifests: Annotated[Mapping[str, Output[CohortManifestStage]], Called("cohorts")]
    feature_checks: Annotated[tuple[Output[FeatureCheckStage], ...], Called("made_by")] = ()
    start: Annotated[Output[CohortManifestStage] | ModelFolder | None, Called("init_from")] = None
    """What says which features the model that it starts from takes. Planning has compared the study's own encoders."""

    @classmethod
    def of(cls, experiment: ExperimentScope) -> Self:
        manifests = {cohort.cohort: cohort.output(CohortManifestStage.of) for cohort in experiment.cohorts}
        start: Output[CohortManifestStage] | ModelFolder | None = None
        if isinstance(source := experiment.start, ModelFolder):
            start = source
        elif source and not (source.spaces[0] or experiment.spaces[0]):
            start = source.cohorts[0].output(CohortManifestStage.of)
        return cls(folds=experiment.folds, manifests=manifests, feature_checks=experiment.feature_checks, start=start)

    def make(self, draft: Draft) -> InputsSummary:
        listed = {
            (cohort, row["slide_id"]): row
            for cohort, manifest in self.manifests.items()
            for row in pl.read_parquet(manifest.path, glob=False).iter_rows(named=True)
        }
        encoded = cache(_encoded)

        def row_of(example: Example) -> dict[str, object]:
            row = in_manifest = listed[example.cohort, example.slide_id]
            if isinstance(example.bag, Output) and in_manifest["status"] != Status.NO_RESOLUTION:
                row = encoded(example.bag)  # Only the manifest compares a slide's resolution with its cohort's.
            row = row | vars(example) | {"label": example.label if isinstance(example.label, str) else None}
            if file := example.file:
                content = in_manifest.get("hash_of_copy") or file.whole_hash or file.fingerprint
                row |= {"fingerprint": file.fingerprint, "content": content}
            return row | (_UNFIT if example.is_unfit and example.part == "train" else {})

        rows = [row_of(example) | {"fold": fold} for fold, examples in enumerate(self.folds) for example in examples]
        inputs = pl.DataFrame({name: [row.get(name) for row in rows] for name in _SCHEMA}, schema=_SCHEMA)
        inputs.write_parquet(draft.folder / self.main_file)
        spaces = list(map(json.loads, inputs["provenance"].drop_nulls().unique()))
        self._require_suited_to_start(spaces)
        if mixed := sorted({name for pair in combinations(spaces, 2) for name in other_arithmetic(*pair) or ()}):
            told = f"Its bags were computed in different arithmetic: {' and '.join(mixed)}."
            remedy = "To make them alike, with one encoder: wsi-assets run --redo features"
            draft.warnings[Doubt.ARITHMETIC] = self._unless_it_follows_the_label(
                inputs, ("arithmetic", "precision"), told, remedy
            )
        if len(budgets := {str(space.get("max_patches", "unset")) for space in spaces}) > 1:
            told = f"Its bags were made with different max_patches: {' and '.join(sorted(budgets))}."
            remedy = "Make them all with one encoder."
            draft.warnings[Doubt.MAX_PATCHES] = self._unless_it_follows_the_label(
                inputs, ("max_patches",), told, remedy
            )
        slides = inputs.unique(["cohort", "slide_id"])
        return InputsSummary(
            folds=len(self.folds),
            slides=len(slides),
            excluded=int((slides["status"] != Status.OK).sum()),
            patients=slides["case_id"].n_unique(),
            patches=int(slides["patches"].sum()),
        )

    def _unless_it_follows_the_label(self, inputs: pl.DataFrame, keys: Sequence[str], told: str, remedy: str) -> str:
        """Return the warning, or stop if a model could tell any cohort's labels by these keys of the provenance."""
        labels = {(one.cohort, one.slide_id): one.label for fold in self.folds for one in fold}
        for (cohort,), rows in inputs.drop_nulls("provenance").group_by("cohort", maintain_order=True):
            patients = {
                (patient, str([json.loads(provenance).get(key) for key in keys]), label)
                for slide_id, patient, provenance in rows["slide_id", "case_id", "provenance"].unique().rows()
                if (label := labels[cohort, slide_id]) is not None
            }
            made = [how for _, how, _ in patients]
            for classes in _as_classes([label for *_, label in patients]):
                if len(set(classes)) > 1 and find_shortcut("", list(zip(made, classes, strict=True))):
                    leak = f"In {cohort} that follows the label, so a model could learn it in place of the tissue."
                    raise Doubt.FEATURES_GIVE_LABEL.refusal(f"{told} {leak} {remedy}")
        return f"{told} {remedy}"

    def _require_suited_to_start(self, spaces: list[dict[str, Any]]) -> None:
        if self.start is None:
            return
        if isinstance(self.start, ModelFolder):
            taken = self.start.takes(self.start.members[0])
        else:
            taken = list(
                map(json.loads, pl.read_parquet(self.start.path, glob=False)["provenance"].drop_nulls().unique())
            )
        checked = [check.summary().provenance for check in self.feature_checks]
        for space in spaces if taken else ():
            if all(conflict(own, other) for own in (space, *checked) for other in taken):
                raise StudyError(
                    f"init_from names a model of features that are {describe_features(taken[0])}. "
                    f"This experiment's are {describe_features(space)}."
                )


def _as_classes(labels: Sequence[Label]) -> list[list[str]]:
    """Return the classes, or else the halves of a number, or of a time and of its event."""
    if all(isinstance(label, str) for label in labels):
        return [list(map(str, labels))]
    columns = np.array(labels, float).reshape(len(labels), -1).T
    return [list(map(str, own > min(np.median(own), np.nextafter(own.max(), -np.inf)))) for own in columns]


def _encoded(features: Encoded) -> dict[str, object]:
    summary = features.metadata().summary
    if provenance := summary.get("provenance"):
        provenance.pop("resampled", None)  # Only an external cohort can ask for this mismatch.
    return summary | {"provenance": provenance and json.dumps(provenance, sort_keys=True)}


def read_inputs(inputs: Output[ExperimentInputsStage]) -> pl.DataFrame:
    return pl.read_parquet(inputs.path, glob=False)


def bag_sizes(inputs: pl.DataFrame, fold: int, part: Part) -> dict[str, int]:
    """Return the patches of each usable slide."""
    return dict(inputs.filter(fold=fold, part=part, status=Status.OK.value)["slide_id", "patches"].rows())


def usable_slides(inputs: pl.DataFrame) -> set[tuple[int, str, str]]:
    """Return the fold, cohort and slide id of each usable row."""
    return set(inputs.filter(status=Status.OK.value).select("fold", "cohort", "slide_id").iter_rows())
