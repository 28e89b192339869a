"""`model.json`: what a model's folder holds, and what it asks of a scan. Reading it loads no weights."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Self

import numpy as np
from safetensors.numpy import load_file

from wsi_assets.cohorts.clinical import Value, Values, numbers_among, units_of
from wsi_assets.cohorts.spellings import plain
from wsi_assets.digests import cached_full_hash, digest
from wsi_assets.doubts import MARKING_SCORES, Doubt
from wsi_assets.drafts import replace_bytes
from wsi_assets.errors import DamagedModelError, Status, StudyError, UnusableSlideError, WsiAssetsError, some_of
from wsi_assets.models.catalog import read_description
from wsi_assets.objectives.covariate_head import Coding, CovariateHead
from wsi_assets.recipes import ClamSettings, Training
from wsi_assets.scoring.seen import UNKNOWN, Seen
from wsi_assets.slides.files import CAMERA_SUFFIXES, PHOTO_SUFFIXES, READABLE_SUFFIXES, parts_of
from wsi_assets.slides.presets import PRESETS, Segmentation

MODEL_FORMAT = 3
MANIFEST = "model.json"
TRUST_FILES = ("trust.json", "novelty.safetensors")
_ROUNDING = 1e-5
"""A hundred times that of float32."""


@dataclass(frozen=True)
class FoldModel:
    """One fold. File names are relative to the folder."""

    checkpoint: str
    provenance: dict[str, Any]
    """The only features that it takes."""
    encoder_weights: str | None
    """None if it was trained on bags made elsewhere, by an encoder that we do not have."""
    trained_on: dict[str, Any] | None = None
    """The bags made elsewhere that it also takes, where our encoder was shown to give the same."""
    slide_encoder_weights: str | None = None

    @property
    def files(self) -> list[str]:
        described = Path(self.checkpoint).with_suffix(".json").name
        return [self.checkpoint, described, *filter(None, [self.encoder_weights, self.slide_encoder_weights])]

    @property
    def plugins(self) -> dict[str, dict[str, str]]:
        """Of its `encoder` and its `slide_encoder`, those that are plug-ins."""
        parts = {part: self.provenance.get(part) for part in ("encoder", "slide_encoder")}
        return {part: own["plugin"] for part, own in parts.items() if isinstance(own, dict) and own.get("plugin")}


@dataclass(frozen=True, kw_only=True)
class ModelFolder:
    folder: Path
    identity: str = ""
    """A hash of all that decides its scores, and of nothing else. `save` sets it once, and every copy keeps it."""
    key: str = ""
    """What SQL calls it: its `identity`, or the key that format 1 gave it."""
    experiment: str
    version: int = 1
    task: str
    """As `study.toml` names it."""
    classes: list[str]
    class_of_value: dict[str, str]
    members: list[FoldModel]
    seen: list[str]
    """Hashes of the files and patients that it was trained or calibrated on. An export's are sealed."""
    imported: bool = False
    """Trained elsewhere: whom it saw is unknown, and its features are as its importer said."""
    covariates: list[str] = field(default_factory=list)
    units: dict[str, str] = field(default_factory=dict)
    """Of the covariates that its sheet wrote with one."""
    sees_image: bool = True
    plugin: dict[str, str] | None = None
    """The name and source's hash of its aggregator, where that is a plug-in."""
    best_of: int = 0
    """How many a sweep chose it from."""
    masks: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The rules by which most of its training files' tissue was found, for each kind of file: `slide` or `photo`."""
    encoder_name: str | None = None
    """Which encoder made the bags that it takes from elsewhere, if anything said so."""
    geometry: str | None = None
    """The patches of those bags, where only their folder said so."""
    feature_folder: str | None = None
    """What its cohort called the folder of those bags. Like any name of the study's, it is no part of its identity."""
    unrelated_folders: list[str] = field(default_factory=list)
    """Other encoders that folders above those bags were named like. Such a folder says nothing of a new bag."""
    marks: list[str] = field(default_factory=list)
    """The kinds of doubt that mark its training and its test."""
    held_out: str | None = None
    """What its test shared with no training: `site`, or only `patient`. Formats 1 and 2 do not say."""
    file_hashes: dict[str, str] = field(default_factory=dict)

    @cached_property
    def horizons(self) -> list[str]:
        """The times at which it gives a probability of survival."""
        return list(json.loads((self.folder / TRUST_FILES[0]).read_bytes())["calibration"].get("hazards", ()))

    @property
    def finding(self) -> str | None:
        """The class that it detects, if that is its task."""
        return self.classes[-1] if self.task == "detection" else None

    @property
    def pools_slides(self) -> bool:
        """Whether a slide encoder gives it one row for each slide, which leaves nothing to draw."""
        return any(member.slide_encoder_weights for member in self.members)

    def as_input(self) -> tuple[str, str]:
        return "model", self.identity

    def is_but_rounded_otherwise(self, other: Self) -> bool:
        """Tell whether it is the other, calibrated again on another processor or number of cores."""
        trust = {name: other.file_hashes[name] for name in TRUST_FILES}
        if replace(self, file_hashes=self.file_hashes | trust)._how_it_scores() != other.identity:
            return False
        return _trust_is_alike(self.folder, other.folder, self.identity)

    def _how_it_scores(self) -> str:
        """How it was trained or tested, and on whom, counts only by the numbers that came of it."""
        members = []
        for member in self.members:
            width, recipe = read_description(self.folder / member.checkpoint)
            network = replace(
                recipe, training=Training(), clam=ClamSettings(), unit="slide", site_robust=False, plugin=None
            )
            weights = [self.file_hashes[name] for name in member.files if not name.endswith(".json")]
            members.append((weights, width, network, member.provenance, member.trained_on))
        return digest(
            members,
            [self.file_hashes[name] for name in TRUST_FILES],
            {kind: Segmentation(**rules) for kind, rules in self.masks.items()},
            [mark for mark in self.marks if mark in MARKING_SCORES],
            (self.task, self.classes, self.covariates, self.units, self.sees_image, self.plugin),
            (self.imported, self.encoder_name, self.geometry),
        )

    def _checksum(self) -> str:
        members = [([self.file_hashes[name] for name in one.files], one.provenance) for one in self.members]
        trust = [self.file_hashes[name] for name in TRUST_FILES]
        # What is at its default is left out, so that a model stays sound in later releases.
        later = [
            self.covariates,
            self.units,
            not self.sees_image,
            self.plugin,
            self.best_of,
            *(one.trained_on for one in self.members),
            *(self.masks, self.encoder_name, self.marks, self.held_out, self.identity, self.geometry),
        ]
        return digest(
            members, trust, self.task, self.classes, self.class_of_value, self.seen, self.imported, *filter(None, later)
        )

    def takes(self, member: FoldModel) -> list[dict[str, Any]]:
        """Return the provenances that a member takes. CLAM's own bags state only their width."""
        elsewhere = {"width": member.provenance["width"]} if self.imported else member.trained_on
        return [member.provenance, *filter(None, [elsewhere])]

    @cached_property
    def training_data(self) -> Seen:
        """Its patients are unknown if it was imported or sealed with another secret, or builds on what was."""
        return Seen([UNKNOWN] if self.imported else self.seen)

    def save(self) -> Self:
        """Describe the files that are in the folder now."""
        model = self._hashed()
        identity = self.identity or model._how_it_scores()
        model = replace(model, identity=identity, key=self.key or identity)
        stated = {name: value for name, value in asdict(model).items() if name != "folder"}
        text = json.dumps({"format": MODEL_FORMAT, **stated, "checksum": model._checksum()}, indent=2)
        replace_bytes(self.folder / MANIFEST, text.encode())
        return model

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Refuse a folder in which anything is not as it was saved."""
        if not (folder / MANIFEST).is_file():
            raise DamagedModelError(
                f"{folder} has no {MANIFEST}, so it is not a model. Make one with `wsi-assets export`.",
                f"there is no {MANIFEST}",
            )
        try:
            stated = json.loads((folder / MANIFEST).read_bytes())
            found = stated.pop("format")
            if found > MODEL_FORMAT:
                raise StudyError(
                    f"{folder} has format {found}, and this release reads {MODEL_FORMAT}. Upgrade wsi-assets."
                )
            if found == 2:  # It called its checksum its identity.
                stated |= {"checksum": stated["identity"], "identity": ""}
            sizes, checksum = (stated.pop("file_bytes"), None) if found == 1 else ({}, stated.pop("checksum"))
            saved = cls(**stated | {"folder": folder, "members": [FoldModel(**member) for member in stated["members"]]})
            model = saved._hashed()
            changed = [name for name, size in sizes.items() if (folder / name).stat().st_size != size]
            changed += [name for name, own in saved.file_hashes.items() if model.file_hashes[name] != own]
            if changed or checksum not in {None, model._checksum()}:
                raise _damaged(folder, f"{(changed or [MANIFEST])[0]} is not as it was saved")
        except FileNotFoundError as error:
            raise _damaged(folder, f"there is no {Path(error.filename).name}") from None
        except (AttributeError, KeyError, TypeError, ValueError):
            raise _damaged(folder, f"{MANIFEST} cannot be read") from None
        return replace(model, identity=model.identity or model._checksum())

    def require_unchanged(self) -> None:
        if self.load(self.folder).identity != self.identity:
            raise WsiAssetsError(f"The model in {self.folder} was replaced during the run. Run again.")

    def _hashed(self) -> Self:
        names = sorted({*TRUST_FILES, *(name for member in self.members for name in member.files)})
        return replace(self, file_hashes={name: cached_full_hash([self.folder / name]) for name in names})


@lru_cache(maxsize=64)
def _trust_is_alike(one: Path, other: Path, _identity: str) -> bool:
    def read(folder: Path) -> tuple[object, list[Any]]:
        """Return all but its fractions, and those."""
        fractions: list[str] = []
        rest = json.loads((folder / TRUST_FILES[0]).read_bytes(), parse_float=fractions.append)
        arrays = dict(sorted(load_file(folder / TRUST_FILES[1]).items()))
        shapes = {name: array.shape for name, array in arrays.items()}
        return (rest, shapes, len(fractions)), [*map(float, fractions), *arrays.values()]

    (own_form, own), (their_form, theirs) = read(one), read(other)
    return own_form == their_form and all(
        np.abs(a - b).max() <= _ROUNDING * (np.abs(a).max() + 0.1) for a, b in zip(own, theirs, strict=True)
    )


def _damaged(folder: Path, fault: str) -> DamagedModelError:
    return DamagedModelError(f"The model in {folder} is damaged: {fault}. Copy it again.", fault)


def usual_rules(files: Iterable[tuple[Path, Segmentation]]) -> dict[str, Segmentation]:
    """Return the commonest rules for each kind of file. The files need not be reachable.

    Rules for photographs take the whole field as tissue, and would take a scanned slide's glass too.
    """

    def kind(suffix: str, rules: Segmentation) -> str:
        is_folder_of_photos = rules.whole_field and suffix not in READABLE_SUFFIXES
        return "photo" if suffix in CAMERA_SUFFIXES or is_folder_of_photos else "slide"

    counts = Counter((kind(path.suffix.lower(), rules), rules) for path, rules in files)
    return dict(sorted(counts, key=lambda pair: (counts[pair], repr(pair))))


def rules_for(path: Path, model: ModelFolder) -> Segmentation:
    """Return the model's rules for this kind of file. For a kind that it did not train on, return the default."""
    is_folder = path.is_dir()
    parts = parts_of(path) if is_folder else [path]
    suffixes = {part.suffix.lower() for part in parts}
    is_photo = suffixes <= (PHOTO_SUFFIXES if len(parts) > 1 else CAMERA_SUFFIXES)
    default = PRESETS["photo"] if is_photo else Segmentation()
    if (stated := model.masks.get("photo" if is_photo else "slide")) is None:
        return default
    own = Segmentation(**stated)
    is_unsuited = (own.precut and not is_folder) or (own.whole_field and not suffixes <= PHOTO_SUFFIXES)
    return default if is_unsuited else own


def scan_covariates(
    heads: Sequence[CovariateHead], texts: Mapping[str, str], units: Mapping[str, str]
) -> tuple[Values, dict[str, str]]:
    """Also return what had to be assumed, by kind. A scan with none of them gets no prediction."""
    by_covariate = list(zip(*(head.codings for head in heads), strict=True))
    columns = [codings[0].column for codings in by_covariate]
    if not texts:
        reason = (
            f"It waits for its covariates: {some_of(columns, 24)}. Give them in its row of the inbox's `labels`, "
            "or of the sheet that --covariates names."
        )
        raise UnusableSlideError(Status.MISSING, reason)
    values = tuple(
        _value(codings, texts.get(name), units.get(name, ""))
        for name, codings in zip(columns, by_covariate, strict=True)
    )
    doubts = [
        f"Its {column} is "
        + ("missing" if value is None else f"'{texts[column]}', which few or no training patients had")
        for column, codings, value in zip(columns, by_covariate, values, strict=True)
        if not any(coding.has_seen(value) for coding in codings)
    ]
    note = "What is missing counts as the training patients' average, and an unknown category as that or as a rare one."
    return values, {Doubt.COVARIATES: f"{'. '.join(doubts)}. {note}"} if doubts else {}


def _value(codings: Sequence[Coding], text: str | None, unit: str) -> Value:
    if text is None or all(coding.mean is None for coding in codings):
        return text and plain(text)
    if units_of([text]).keys() - {unit}:
        trained = f"with the unit '{unit}'" if unit else "as a bare number"
        reason = f"Its {codings[0].column} is '{text}', and the model learnt it {trained}. Write it so in its row."
        raise UnusableSlideError(Status.UNREADABLE, reason)
    try:
        return numbers_among({"": text}, codings[0].column)[text]
    except StudyError:
        reason = f"Its {codings[0].column}, '{text}', is not plainly a number. Correct it in its row."
        raise UnusableSlideError(Status.UNREADABLE, reason) from None
