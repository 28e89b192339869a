"""List every slide of every fold with whether its bag can be used, and check that list before anything trains on it."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import combinations, product
from typing import Annotated, Self

import numpy as np
import polars as pl

from wsi_assets.bags.provenance import conflict, differing_dtypes
from wsi_assets.cohorts.leaks import find_shortcut
from wsi_assets.cohorts.splits import Part, patients_on_both_sides
from wsi_assets.cohorts.targets import Label
from wsi_assets.doubts import Doubt
from wsi_assets.drafts import Json
from wsi_assets.engine.artifacts import Draft
from wsi_assets.engine.stage import AnyOutput, Called, Gate, Output, Stage
from wsi_assets.errors import Status, StudyError, counted, some_of
from wsi_assets.pipeline.experiment.scope import Example, ExperimentScope, Folds, Reference
from wsi_assets.pipeline.slide.cohort_manifest import CohortManifestStage
from wsi_assets.pipeline.slide.feature_check import FeatureCheckStage
from wsi_assets.pipeline.slide.features import Encoded
from wsi_assets.pipeline.slide.slide_map import SlideMapStage
from wsi_assets.scoring.model_card import describe_features
from wsi_assets.scoring.model_folder import ModelFolder

_USABLE = pl.col("status") == Status.OK.value
_TEXT_COLUMNS = (
    *("cohort", "slide_id", "case_id", "label", "part", "status", "reason"),
    *("provenance", "fingerprint", "content", "hash_of_rows"),
)
_UNFIT = {"status": Status.UNFIT, "reason": "A reviewer marked it unfit.", "patches": None, "provenance": None}
_SCHEMA = pl.Schema({"fold": pl.Int64(), **dict.fromkeys(_TEXT_COLUMNS, pl.String()), "patches": pl.Int64()})


# Each check returns what is wrong, or None. Its docstring describes it in Dagster's UI.


def no_patient_overlap(inputs: pl.DataFrame) -> str | None:
    """In each fold, all of a patient's slides are in one part."""
    for (fold,), rows in inputs.group_by("fold", maintain_order=True):
        if shared := patients_on_both_sides(rows.select("case_id", "part").iter_rows()):
            return f"Fold {fold} has patients in more than one part: {some_of(shared)}. Correct the splits."
    return None


def no_shared_content(inputs: pl.DataFrame) -> str | None:
    """In each fold, no file is in two parts under two names."""
    copies = inputs.filter(_USABLE, pl.col("part").n_unique().over("fold", "content") > 1)
    if copies.is_empty():
        return None
    twins = copies.filter(fold=copies["fold"][0], content=copies["content"][0])
    names = (f"{cohort}/{slide_id} ({part})" for cohort, slide_id, part in twins["cohort", "slide_id", "part"].rows())
    return f"These slides have identical content, in different parts: {some_of(names)}. Keep one of them."


def one_feature_space(inputs: pl.DataFrame) -> str | None:
    """All bags of a fold have the same width, encoder and geometry."""
    for _, rows in inputs.filter(_USABLE).group_by("fold", maintain_order=True):
        spaces = sorted(rows.partition_by("provenance"), key=len, reverse=True)
        for many, few in combinations(spaces, 2):
            usual, odd = json.loads(many["provenance"][0]), json.loads(few["provenance"][0])
            if key := conflict(usual, odd):
                return (
                    f"The bags of {some_of(few['slide_id'])} have {key} {odd.get(key, 'unknown')}, but "
                    f"{counted(len(many), 'other has', 'others have')} {usual.get(key, 'unknown')}. "
                    "Make all bags with one encoder."
                )
    return None


def no_empty_bag(inputs: pl.DataFrame) -> str | None:
    """Every bag that will be read holds at least one patch."""
    empty = inputs.filter(_USABLE, pl.col("patches").fill_null(0) == 0)["slide_id"].unique().sort()
    return f"The bags of {some_of(empty)} are empty. Remove their rows from the sheet." if len(empty) else None


def every_class_trains(inputs: pl.DataFrame) -> str | None:
    """Each fold has a usable training slide of every class."""
    classes = set(inputs["label"].drop_nulls())
    for (fold,), rows in inputs.group_by("fold", maintain_order=True):
        training = rows.filter(part="train")
        if absent := sorted(classes - set(training.filter(_USABLE)["label"])):
            causes = training.filter(label=absent[0])["reason"].unique().sort()
            why = f" Its slides are unusable: {some_of(causes, 2)}" if len(causes) else " Correct the splits."
            return f"Fold {fold} has no usable training slide of class '{absent[0]}'.{why}"
    return None


CHECKS: tuple[Callable[[pl.DataFrame], str | None], ...] = (
    no_patient_overlap,
    no_shared_content,
    one_feature_space,
    no_empty_bag,
    every_class_trains,
)


class ExperimentInputsStage(Stage[Json]):
    """Each slide's part in each fold, and its bag. Its checks stop a leak before anything trains."""

    name, per, group, main_file = "experiment_inputs", ExperimentScope, "experiments", "inputs.parquet"
    version = 2
    tables = ("splits",)

    folds: Annotated[Folds, Called("labels or splits")]
    manifests: Annotated[Mapping[str, Output[CohortManifestStage]], Called("cohorts")]
    feature_checks: Annotated[tuple[Output[FeatureCheckStage], ...], Called("made_by")] = ()
    start: Annotated[Output[CohortManifestStage] | ModelFolder | None, Called("init_from")] = None
    """What says which features the model that it starts from takes. Planning has compared the study's own encoders."""
    searches: Annotated[tuple[Output[SlideMapStage], ...], Gate()] = ()
    """What they find has gone into `folds`."""
    divided_look_alikes: Annotated[tuple[str, ...], Called("look-alikes")] = ()
    references: Annotated[Mapping[str, Output[CohortManifestStage]] | None, Called("site_reference")] = None
    taught_by: Annotated[tuple[Reference, ...], Called("site_reference")] = ()
    """For each fold. None of their slides may be a copy of one that it holds out."""

    @classmethod
    def of(cls, experiment: ExperimentScope) -> Self:
        manifests = {cohort.cohort: cohort.output(CohortManifestStage.of) for cohort in experiment.cohorts}
        start: Output[CohortManifestStage] | ModelFolder | None = None
        source = experiment.start
        if isinstance(source, ModelFolder):
            start = source
        elif source and not (source.spaces[0] or experiment.spaces[0]):
            start = source.cohorts[0].output(CohortManifestStage.of)
        return cls(
            folds=experiment.folds,
            manifests=manifests,
            feature_checks=experiment.feature_checks,
            start=start,
            searches=experiment.searches,
            divided_look_alikes=experiment.divided_look_alikes,
            references=reference_manifests(experiment) or None,
            taught_by=experiment.references,
        )

    def read_from_gates(self, gates: Sequence[AnyOutput]) -> object:
        return []

    def make(self, draft: Draft) -> Json:
        listed = {
            (cohort, row["slide_id"]): row
            for cohort, manifest in {**(self.references or {}), **self.manifests}.items()
            for row in pl.read_parquet(manifest.path, glob=False).iter_rows(named=True)
        }
        encoded = cache(_encoded)
        first_with: dict[str, str] = {}

        def content_of(example: Example) -> str | None:
            """Return what is the same for all copies of a slide, even for a bag that was saved again."""
            if not (file := example.file):
                return None
            in_manifest = listed[example.name]
            content = in_manifest.get("hash_of_copy") or file.whole_hash or file.fingerprint
            return first_with.setdefault(in_manifest.get("hash_of_rows") or content, content)

        def row_of(example: Example) -> dict[str, object]:
            row = listed[example.name]
            if isinstance(example.bag, Output) and row["status"] != Status.NO_RESOLUTION:
                row = encoded(example.bag)  # Only the manifest compares a slide's resolution with its cohort's.
            row = row | vars(example) | {"label": example.label if isinstance(example.label, str) else None}
            row |= {"fingerprint": example.file and example.file.fingerprint, "content": content_of(example)}
            return row | (_UNFIT if example.is_unfit and example.part == "train" else {})

        rows = [row_of(example) | {"fold": fold} for fold, examples in enumerate(self.folds) for example in examples]
        inputs = pl.DataFrame({name: [row.get(name) for row in rows] for name in _SCHEMA}, schema=_SCHEMA)
        inputs.write_parquet(draft.folder / self.main_file)
        spaces = _provenances(inputs)
        self._require_suited_to_start(spaces)
        self._require_suited_references(spaces)
        for examples, reference in zip(self.folds, self.taught_by, strict=False):
            held_out = {content_of(one) for one in examples if one.file and one.part != "train"}
            if copies := [one.slide_id for one in reference.slides if content_of(one) in held_out]:
                raise StudyError(f"site_reference has copies of held-out slides: {some_of(copies)}. Remove them.")
        if self.divided_look_alikes and not no_shared_content(inputs):  # Exact copies have the surer word.
            raise Doubt.DIVIDED_LOOK_ALIKES.refusal(
                "These pairs look like one slide under two patients, and are on both sides of a split: "
                f"{some_of(self.divided_look_alikes)}. Compare them in `wsi-assets view`. Then remove one of each "
                "pair, or put both on one side. Otherwise set allow_seen_patients = true, which marks every result."
            )
        for doubt, keys, told, remedy in _mixtures(spaces):
            if cohort := self._cohort_given_away(inputs, keys):
                leak = f"In {cohort} that follows the label, so a model could learn it in place of the tissue."
                raise Doubt.FEATURES_GIVE_LABEL.refusal(f"{told} {leak} {remedy}")
            draft.warnings[doubt] = f"{told} {remedy}"
        slides = inputs.unique(["cohort", "slide_id"])
        return {
            "folds": len(self.folds),
            "slides": len(slides),
            "excluded": int((slides["status"] != Status.OK).sum()),
            "patients": slides["case_id"].n_unique(),
            "patches": int(slides["patches"].sum()),
        }

    def _cohort_given_away(self, inputs: pl.DataFrame, keys: Sequence[str]) -> str | None:
        """Return a cohort whose labels a model could tell by these keys of the provenance."""
        labels = {one.name: one.label for fold in self.folds for one in fold}
        for (cohort,), rows in inputs.drop_nulls("provenance").group_by("cohort", maintain_order=True):
            patients = {
                (patient, str([json.loads(provenance).get(key) for key in keys]), label)
                for slide_id, patient, provenance in rows["slide_id", "case_id", "provenance"].unique().rows()
                if (label := labels[cohort, slide_id]) is not None
            }
            made = [how for _, how, _ in patients]
            for classes in _as_classes([label for *_, label in patients]):
                if len(set(classes)) > 1 and find_shortcut(list(zip(made, classes, strict=True))):
                    return str(cohort)
        return None

    def _require_suited_to_start(self, spaces: list[Json]) -> None:
        if isinstance(self.start, ModelFolder):
            taken = self.start.takes(self.start.members[0])
        else:
            taken = _provenances(pl.read_parquet(self.start.path, glob=False)) if self.start else []
        checked = [check.summary().provenance for check in self.feature_checks]
        for space in spaces if taken else ():
            if all(conflict(own, other) for own in (space, *checked) for other in taken):
                raise StudyError(
                    f"init_from names a model of features that are {describe_features(taken[0])}. "
                    f"This experiment's are {describe_features(space)}."
                )

    def _require_suited_references(self, spaces: list[Json]) -> None:
        for name, manifest in (self.references or {}).items():
            for theirs, ours in product(_provenances(pl.read_parquet(manifest.path, glob=False)), spaces):
                if conflict(ours, theirs):
                    raise StudyError(
                        f"The features of the reference '{name}' are {describe_features(theirs)}. "
                        f"This experiment's are {describe_features(ours)}. Make both with one encoder."
                    )


def reference_manifests(experiment: ExperimentScope) -> dict[str, Output[CohortManifestStage]]:
    return {cohort.cohort: cohort.output(CohortManifestStage.of) for cohort in experiment.reference_cohorts}


def _provenances(rows: pl.DataFrame) -> list[Json]:
    return list(map(json.loads, rows["provenance"].drop_nulls().unique()))


def _mixtures(spaces: Sequence[Json]) -> Iterator[tuple[Doubt, tuple[str, ...], str, str]]:
    """Yield each lesser way in which the bags differ: its doubt, its keys of the provenance, what to say and to do."""
    if dtypes := sorted({name for pair in combinations(spaces, 2) for name in differing_dtypes(*pair) or ()}):
        told = f"Its bags were computed in different arithmetic: {' and '.join(dtypes)}."
        remedy = "To make them alike, with one encoder: wsi-assets run --redo features"
        yield Doubt.ARITHMETIC, ("arithmetic", "precision"), told, remedy
    budgets = sorted({str(space.get("max_patches", "unset")) for space in spaces})
    if len(budgets) > 1:
        told = f"Its bags were made with different max_patches: {' and '.join(budgets)}."
        yield Doubt.MAX_PATCHES, ("max_patches",), told, "Make them all with one encoder."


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


def sound_inputs(inputs: Output[ExperimentInputsStage]) -> pl.DataFrame:
    """Read them, and stop at the first check that they fail."""
    rows = read_inputs(inputs)
    for check in CHECKS:
        if fault := check(rows):
            raise StudyError(fault)
    return rows


def bag_sizes(inputs: Output[ExperimentInputsStage], fold: int, part: Part) -> dict[str, int]:
    """Return the patches of each usable slide."""
    return dict(read_inputs(inputs).filter(_USABLE, fold=fold, part=part)["slide_id", "patches"].rows())
