"""Score one file with one model. An unusable scan gets a score too: its status and reason."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Self

import numpy as np

from wsi_assets.bags.provenance import Filing
from wsi_assets.cohorts.likeness import narrowed
from wsi_assets.doubts import MARKING_SCORES, Doubt, Effect, marks_among
from wsi_assets.engine.artifacts import METADATA, Draft
from wsi_assets.engine.stage import Called, MadeBy, Output, Stage, Usability
from wsi_assets.errors import Status, UnusableSlideError
from wsi_assets.pipeline.experiment.deployed_model import DeployedModelStage
from wsi_assets.pipeline.experiment.heatmap import StatedScore
from wsi_assets.pipeline.scan.scope import ScanScope
from wsi_assets.pipeline.slide.features import BagFile, patches_in
from wsi_assets.pipeline.slide.tissue_mask import TissueMaskStage
from wsi_assets.plugins.plugin import Plugin
from wsi_assets.scoring.model_folder import ModelFolder, scan_covariates
from wsi_assets.scoring.shift import SKETCH_TYPE

SKETCH = "sketch.bin"
"""The features as they arrived, in brief, for the inbox's test of a shift."""
_HASH_OF_ROWS = "rows.hash"
_NOT_FINITE = "The model gives it a prediction that is NaN or infinite."


@dataclass(frozen=True, kw_only=True)
class Prediction(Usability):
    """Its fields are columns of `scores`, apart from `probabilities` and `doubts`."""

    predicted: str | None = None
    confidence: float | None = None
    predicted_value: float | None = None
    interval_low: float | None = None
    interval_high: float | None = None
    risk_group: str | None = None
    risk_percentile: float | None = None
    risk: float | None = None
    survival: dict[str, float] | None = None
    """By horizon, the probability of being free of the event."""
    probabilities: dict[str, float] | None = None
    prediction_set: list[str] | None = None
    doubtful: bool | None = None
    warning: str | None = None
    out_of_distribution: bool | None = None
    novelty: float | None = None
    disagreement: float | None = None
    little_tissue: bool | None = None
    scanner: str | None = None
    source_mpp: float | None = None
    tissue_mm2: float | None = None
    patches: int | None = None
    encoded_patches: int | None = None
    stopped_early: bool | None = None
    arithmetic: str | None = None
    covariates: dict[str, str] | None = None
    """As the sheet gave them."""
    doubts: dict[str, str] | None = None
    """What was skipped, removed or assumed on the way, by kind. They become rows of `warnings`."""

    @property
    def number(self) -> float | None:
        return self.predicted_value if self.risk is None else self.risk

    @property
    def in_words(self) -> str | None:
        if self.risk_group:
            return f"{self.risk_group} risk, percentile {self.risk_percentile:.0f}"
        interval = "" if self.interval_low is None else f" ({self.interval_low:.3g} to {self.interval_high:.3g})"
        return self.predicted if self.predicted_value is None else f"{self.predicted_value:.3g}{interval}"

    @property
    def said(self) -> str:
        return (self.in_words or self.status) + (f", with probability {self.confidence:.2f}" if self.confidence else "")

    def repeats(self, other: "Prediction") -> bool:
        """Another machine may round otherwise."""
        own, theirs = (one.confidence or one.number or 0 for one in (self, other))
        is_alike = (self.status, self.predicted) == (other.status, other.predicted)
        return is_alike and math.isclose(own, theirs, rel_tol=1e-4, abs_tol=1e-4)

    @property
    def notes(self) -> tuple[str, ...]:
        """The doubts that its warning does not hold."""
        return tuple(text for text in (self.doubts or {}).values() if text not in (self.warning or ""))

    def with_doubts(self, doubts: Mapping[str, str]) -> "Prediction":
        """Take these beside its own. Any that does more than inform makes it doubtful."""
        doubts = {**doubts, **(self.doubts or {})}
        marking = (text for kind, text in doubts.items() if Doubt.of(kind).effect is not Effect.INFORM)
        return replace(self, doubts=doubts or None).doubted(marking)

    def doubted(self, reasons: Iterable[str]) -> "Prediction":
        new = [text for text in reasons if text not in (self.warning or "")]
        if not new or self.status != Status.OK:
            return self
        return replace(self, doubtful=True, warning=" ".join(filter(None, (self.warning, *new))))

    def if_finite(self) -> "Prediction":
        numbers = (*vars(self).values(), *(self.probabilities or {}).values())
        if all(math.isfinite(number) for number in numbers if isinstance(number, float)):
            return self
        return Prediction(status=Status.UNREADABLE, reason=_NOT_FINITE, doubts=self.doubts)

    def stated(self, *notes: str) -> StatedScore | None:
        if self.status != Status.OK:
            return None
        return StatedScore(
            predicted=str(self.in_words),
            confidence=self.confidence,
            probabilities=self.probabilities or {},
            doubtful=bool(self.doubtful),
            warning=self.warning,
            notes=(*self.notes, *notes),
        )


class ScanScoreStage(Stage[Prediction]):
    """A scan's prediction and whether to believe it, as in `scores`. Its inbox's sensor asks for it."""

    name, per, group, main_file = "scan_score", ScanScope, "scoring", METADATA
    version = 2
    takes_every_core = True
    tables = ("scores",)

    mask: Output[TissueMaskStage] | None
    bags: tuple[BagFile, ...]
    model: Annotated[ModelFolder, MadeBy(DeployedModelStage)]
    plugin: Plugin | None = None
    covariates: tuple[tuple[str, str], ...] = ()
    filed_as: Annotated[Filing | None, Called("its folder")] = None

    @classmethod
    def of(cls, scan: ScanScope) -> Self:
        return cls(
            mask=scan.slide.output(TissueMaskStage.of) if scan.slide and scan.bags else None,
            bags=scan.bags,
            model=scan.model,
            plugin=scan.plugin,
            covariates=tuple(scan.covariates.items()),
            filed_as=scan.filed_as,
        )

    def passed_on(self) -> Mapping[str, str]:
        made = (output for output in (self.mask, *dict.fromkeys(self.bags)) if isinstance(output, Output))
        return {kind: text for output in made for kind, text in output.metadata().warnings.items()}

    def make(self, draft: Draft) -> Prediction:
        try:
            prediction = self._predict(draft).if_finite()
        except UnusableSlideError as error:
            prediction = Prediction(status=error.status, reason=error.reason)
        marks = (mark for mark in marks_among(self.model.marks) if mark in MARKING_SCORES)
        prediction = replace(prediction, covariates=dict(self.covariates) or None).with_doubts(self.passed_on())
        prediction = prediction.doubted(mark.of_model for mark in marks)
        if masked := self.mask and self.mask.measured():
            return replace(
                prediction, scanner=masked.scanner, source_mpp=masked.source_mpp, tissue_mm2=masked.tissue_mm2
            )
        return prediction

    def _predict(self, draft: Draft) -> Prediction:
        import torch

        from wsi_assets.bags.files import hash_of_rows, mean_feature, read_provenance
        from wsi_assets.models.aggregator import cached_model
        from wsi_assets.pipeline.shared.applying import read_features, require_suited, trust_of

        if not self.bags:
            reason = "The model was trained on features made elsewhere. Give it a bag made in the same way."
            raise UnusableSlideError(Status.UNSUPPORTED, reason)
        torch.set_num_threads(draft.cores)
        model, by_fold, means, last = self.model, [], [], None
        for member, bag in zip(model.members, self.bags, strict=True):
            network = cached_model(model.folder / member.checkpoint, self.plugin)
            if bag != last:
                read, last = read_features(bag, with_coords=network.reads_coords), bag
                doubts = require_suited(bag, read.features, member, model, self.filed_as)
                means.append(mean_feature(read.features))
            by_fold.append(network.scaled(network.predict(read)))
            if network.misses_coords(read):
                doubts[Doubt.NO_COORDINATES] = "The model trained with coordinates, and this bag gives none in µm."
        trust = trust_of(model.folder, model.task, model.identity)
        if trust.heads:
            values, assumed = scan_covariates(trust.heads, dict(self.covariates), self.model.units)
            by_fold = [head([values], own[None])[0] for head, own in zip(trust.heads, by_fold, strict=True)]
            doubts |= assumed
        encoded = patches_in(bag, len(read))
        patches = (bag.summary().of_patches if isinstance(bag, Output) else None) or encoded
        provenance = read_provenance(bag.path, read.features.shape[1])
        if not np.isfinite(by_fold).all():  # A class or a risk group would be chosen from NaN without complaint.
            raise UnusableSlideError(Status.UNREADABLE, _NOT_FINITE)
        if not isinstance(bag, Output):
            (draft.folder / _HASH_OF_ROWS).write_text(hash_of_rows(read.features))
        (draft.folder / SKETCH).write_bytes(narrowed(means[0]).astype(SKETCH_TYPE).tobytes())
        return Prediction(
            **trust.score(model.classes, network.objective.decode(np.array(by_fold)), means[0], patches),
            encoded_patches=encoded,
            doubts=doubts,
            stopped_early=encoded < min(patches, provenance.get("max_patches", patches)),
            arithmetic=provenance.get("arithmetic"),
        )


def was_seen(scored: ScanScope) -> bool | None:
    """A training bag that was saved again, as another kind of file, is known by its rows once they have been read."""
    rows = scored.output(ScanScoreStage.of).file(_HASH_OF_ROWS)
    return (rows.exists() and scored.model.training_data.includes(files=[rows.read_text()])) or scored.is_seen_by_model
