"""A cohort's sheet, the slide or bag that each of its rows stands for, and which encoder made its bags."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePath

from wsi_assets.bags.provenance import Filing, encoder_called, filing_of
from wsi_assets.cohorts.conditions import slides_where
from wsi_assets.cohorts.leaks import doubts_of_ids, twin_patients
from wsi_assets.cohorts.sheet import Correction, Sheet, SheetRow, combine_sheets, corrected, read_sheet
from wsi_assets.doubts import RaisedDoubt
from wsi_assets.engine.file_index import FileIndex, Forgotten, KnownFile
from wsi_assets.engine.sources import Kind, SourceFile
from wsi_assets.engine.stage import Usability
from wsi_assets.engine.task import Planner
from wsi_assets.errors import StudyError, blaming, some_of, suggest
from wsi_assets.grouping import grouped
from wsi_assets.heatmaps.drawn_classes import canonical
from wsi_assets.pipeline.experiment.scope import BagSource
from wsi_assets.pipeline.plan.cohort_files import (
    FolderSearch,
    drawn_files,
    load_preset,
    search_folder,
    slug,
    source_file,
)
from wsi_assets.pipeline.plan.reviews import Reviews, SheetCorrection, why_unfit
from wsi_assets.pipeline.slide.scope import CohortScope, Located, SlideScope
from wsi_assets.slides.presets import Segmentation, adjusted
from wsi_assets.slides.resolution import GivenMpp
from wsi_assets.study.schema import StudySettings, Url

UNNAMED = ""
"""The name of a cohort's folder of features, where it has only one and gives it none."""


@dataclass(eq=False, repr=False)
class CohortPlan:
    """Everything is worked out on first use, so that reading the sheet touches no slide."""

    study: StudySettings
    name: str
    sources: Mapping[str, "CohortPlan"]
    """The cohorts that it combines, by name."""
    planner: Planner
    _files: FileIndex
    _reviews: Reviews

    def __post_init__(self) -> None:
        self.subject, self.settings = self.name, self.study.cohorts[self.name]
        self.folders_in_use: dict[str, CohortPlan] = {}
        """What `of_folder` has given so far, by the folder's name."""
        self._whole = self
        """The cohort itself, where this is one of its folders of features."""

    @cached_property
    def reviewed_sheet(self) -> Sheet:
        """The sheet with the reviewers' corrections laid over it."""
        if self.settings.labels is None:
            with blaming(f"cohorts.{self.name}"):
                return combine_sheets({name: source.reviewed_sheet for name, source in self.sources.items()})
        return corrected(self.sheet, self.corrections.values())

    @cached_property
    def sheet(self) -> Sheet:
        """The sheet as its owner wrote it, less the patients who have withdrawn. Reviews change only what trains."""
        with blaming(f"cohorts.{self.name}"):
            if self.settings.labels is None:
                return combine_sheets({name: source.sheet for name, source in self.sources.items()})
            return read_sheet(
                self.settings.labels,
                columns=self.settings.columns.model_dump(exclude_none=True),
                missing=self.settings.missing,
                id_prefix=self.settings.id_prefix,
                patients=self.settings.patients,
                patient_column=self.settings.patient_column,
                patient_rows=self.settings.patient_rows,
            ).without(self._is_forgotten)

    @property
    def forgotten(self) -> Forgotten:
        return self._files.forgotten

    def _is_forgotten(self, row: SheetRow) -> bool:
        has = self.forgotten.has
        return has("patient", row.case_id) or bool(self.settings.rescan_of and has("slide", row.slide_id))

    @cached_property
    def id_doubts(self) -> list[RaisedDoubt]:
        """Those of its own sheet, or of joining the sheets that it combines."""
        parts = [source.sheet.patients for source in self.sources.values()]
        twins = twin_patients(self.sheet.rows, of_one_register=len(self.id_prefixes) == 1)
        twins = [group for group in twins if not any(one >= {*group} for one in parts)]
        as_typed = {patient.removeprefix(self.settings.id_prefix) for patient in self.sheet.patients if not parts}
        return list(doubts_of_ids(twins, as_typed))

    def require_clear_ids(self) -> None:
        for source in self.sources.values():
            source.require_clear_ids()
        for doubt, particulars in () if self.settings.ids_as_written else self.id_doubts:
            with blaming(f"cohorts.{self.name}"):
                raise doubt.refusal(f"{particulars} If the ids are right, set ids_as_written = true.")

    def require_resampled(self) -> None:
        if not all(leaf.settings.resample for leaf in self.leaves):
            raise StudyError(f"Cohort '{self.name}' has resample = false, which is for external cohorts only.")

    @cached_property
    def corrections(self) -> dict[str, Correction]:
        """The standing corrections of its own sheet, by the id of their review."""
        return {
            review.id: own.change.respelt(self.settings.columns.label, new_prefix=self.settings.id_prefix)
            for review in self._reviews.standing
            if (own := review.correction) and (own.cohort == self.name or own.sheet == self._sheet_file)
        }

    def for_the_record(self, change: Correction) -> SheetCorrection:
        """Spell a correction as the sheet's file does, so that it outlasts a change of `columns` or `id_prefix`."""
        as_in_file = change.respelt(self.settings.columns.label, old_prefix=self.settings.id_prefix)
        return SheetCorrection(cohort=self.name, sheet=self._sheet_file, change=as_in_file)

    @cached_property
    def found(self) -> dict[str, Located]:
        """The rows that have a file, or once had one in the same folder, by slide id."""
        if self._folder is None:
            return {slide_id: own for source in self.sources.values() for slide_id, own in source.found.items()}
        reachable, known = self._search.reachable, self.known_files
        with blaming(f"cohorts.{self.name}"):
            return {
                row.slide_id: self._located(row, known[row.slide_id], reachable)
                for row in self.sheet.rows
                if row.slide_id in known
            }

    @cached_property
    def file_doubts(self) -> dict[str, Usability]:
        """By slide id, what was assumed to find its file, or why a file that is there was not taken."""
        return {self.settings.id_prefix + name: doubt for name, doubt in self._search.doubts.items()}

    @property
    def listing_fault(self) -> str | None:
        return self._search.fault

    @cached_property
    def unfit(self) -> dict[str, str]:
        """The slides that a reviewer has ruled out, each with why."""
        found = self._whole.found if self._reviews.standing else {}
        return {slide_id: why for slide_id, own in found.items() if (why := why_unfit(self._reviews.of_file(own.file)))}

    @cached_property
    def located(self) -> dict[str, Located]:
        """The rows of `found`, less those that a reviewer has ruled out."""
        return {slide_id: own for slide_id, own in self.found.items() if slide_id not in self.unfit}

    @property
    def known_files(self) -> dict[str, KnownFile]:
        """Its own files as the study last saw them, by slide id. It takes no look at their folder."""
        known = self._files.sources[self._source(self._folder)] if self._folder else {}
        named = ((self.settings.id_prefix + name, file) for name, file in known.items())
        return {slide_id: file for slide_id, file in named if slide_id in self.sheet.by_slide}

    @cached_property
    def scope(self) -> CohortScope:
        return CohortScope(
            planner=self.planner,
            cohort=self.name,
            subject=self.subject,
            partition=self.name,
            rows=self.sheet.rows,
            located=self.found,
        )

    @cached_property
    def outlines(self) -> dict[str, SourceFile]:
        return drawn_files("outline", self.settings.outlines, self._files) if self.settings.outlines else {}

    @cached_property
    def annotations(self) -> dict[str, dict[str, SourceFile]]:
        """Each slide's file from each annotator."""
        files: dict[str, dict[str, SourceFile]] = defaultdict(dict)
        for source in self.sources.values():
            files |= source.annotations
        with blaming(f"cohorts.{self.name}"):
            for annotator, folder in self.settings.annotations.items():
                for name, file in drawn_files("annotations", folder, self._files).items():
                    files[self.settings.id_prefix + name][annotator] = file
        return dict(files)

    @property
    def slides(self) -> list[SlideScope]:
        return [located.slide for located in self.located.values() if located.slide]

    @property
    def leaves(self) -> list["CohortPlan"]:
        """The cohorts with a sheet of their own that this one is made of."""
        return [leaf for source in self.sources.values() for leaf in source.leaves] or [self]

    @property
    def id_prefixes(self) -> set[str]:
        return {leaf.settings.id_prefix for leaf in self.leaves}

    @property
    def has_slides(self) -> bool:
        return any(leaf.settings.slides for leaf in self.leaves)

    @property
    def folder_names(self) -> list[str]:
        """The names of the folders of features that every part of it has."""
        first, *others = (leaf.settings.features for leaf in self.leaves)
        shared = [name for name in first if all(name in other for other in others)]
        return shared or ([UNNAMED] if all(len(own) == 1 for own in (first, *others)) else [])

    def _own_name_of(self, folder: str) -> str:
        """Parts that call their only folder by different names are read together as `UNNAMED`."""
        return folder or next(iter(self.settings.features), folder)

    def of_folder(self, name: str) -> "CohortPlan":
        """Return the cohort with the same rows, whose files are the bags in that folder of features."""
        if name not in self.folders_in_use:
            sources = {part: source.of_folder(name) for part, source in self.sources.items()}
            folder = self.settings.features.get(self._own_name_of(name))
            if sources == self.sources and not self.settings.slides and folder == self._folder:
                return self
            other = replace(self, sources=sources)
            other.sheet, other.subject, other._whole = self.sheet, f"{self.name}/{name or 'features'}", self
            other.settings = self.settings.model_copy(
                update={"slides": None, "features": {name: folder} if folder else {}}
            )
            self.folders_in_use[name] = other
        return self.folders_in_use[name]

    def chosen_folder(self, encoder: str | None) -> str | None:
        """Return the folder of features that `encoder` means, or None if slides are to be encoded.

        Where a folder and an encoder have the same name, the folder is meant.
        """
        names, subject = self.folder_names, f"Cohort '{self.name}'"
        if encoder in names:
            return encoder
        if self.has_slides and (encoder or not names):
            return None
        if encoder and names == [UNNAMED]:
            raise StudyError(f"{subject} brings its own features. Remove encoder.")
        if encoder:
            raise StudyError(f"{subject} has no slides, and no features '{encoder}'. {suggest(encoder, names)}")
        if len(names) != 1:
            choice = f"Name one with encoder: {some_of(names)}" if names else "Its parts share no folder's name"
            raise StudyError(f"{subject} has several folders of features. {choice}.")
        return names[0]

    def encoder_that_made(self, folder: str | None) -> str | None:
        """Return the encoder that `made_by` names for this folder of features, if it names one."""
        names = {leaf.settings.made_by.get(leaf._own_name_of(folder)) for leaf in self.leaves if folder is not None}
        if len(names) > 1:
            raise StudyError(f"The parts of '{self.name}' differ in made_by. Name one encoder in all of them.")
        return next(iter(names), None)

    def twins(self) -> list[list[str]]:
        """Return the groups of slides whose files are identical."""
        by_content = grouped((located.file.fingerprint, slide_id) for slide_id, located in self.located.items())
        return [group for group in by_content.values() if len(group) > 1]

    def rows_where(self, condition: str | None) -> list[SheetRow]:
        selected = slides_where(self.sheet, condition) if condition else None
        rows = [row for row in self.sheet.rows if selected is None or row.slide_id in selected]
        if not rows:
            raise StudyError(f'where = "{condition}" matches no slide. Values are compared with their case.')
        return rows

    def partition_of(self, slide_id: str) -> str:
        return f"{self.name}.{slug(slide_id)}"

    @property
    def _folder(self) -> Path | Url | None:
        return self.settings.slides or next(iter(self.settings.features.values()), None)

    @property
    def _sheet_file(self) -> str:
        return self._files.relative(self.settings.labels) if self.settings.labels else ""

    def _source(self, folder: Path | Url) -> str:
        return self._files.folder_source("slides" if self.settings.slides else "features", folder)

    @cached_property
    def _search(self) -> FolderSearch:
        if (folder := self._folder) is None:
            return FolderSearch()
        with blaming(f"cohorts.{self.name}"):
            photos, for_slides = self._usual_segmentation.whole_field, bool(self.settings.slides)
            names = [slide_id.removeprefix(self.settings.id_prefix) for slide_id in self.sheet.by_slide]
            return search_folder(folder, names, self._files, self._source(folder), for_slides=for_slides, photos=photos)

    @cached_property
    def _usual_segmentation(self) -> Segmentation:
        return self._segmentation({})

    def _located(self, row: SheetRow, known: KnownFile, reachable: Collection[str]) -> Located:
        name = row.slide_id.removeprefix(self.settings.id_prefix)
        if not self.settings.slides:
            return Located(source_file("bag file", known, self._files, self.study.compute), None, name in reachable)
        usual = self._usual_segmentation
        try:
            segmentation = self._segmentation(row.mask_settings) if row.mask_settings else usual
        except StudyError as error:
            raise StudyError(f"Slide '{row.slide_id}': {error}") from None
        kind: Kind = "patch folder" if segmentation.precut else "slide file"
        file = source_file(kind, known, self._files, self.study.compute)
        # Patches that were cut elsewhere are taken to be of the study's geometry.
        fallback_mpp = self.settings.source_mpp or (self.study.tiling.mpp if usual.precut else None)
        slide = SlideScope(
            planner=self.planner,
            cohort=self.name,
            subject=row.slide_id,
            partition=self.partition_of(row.slide_id),
            file=file,
            given_mpp=GivenMpp(override=row.source_mpp) if row.source_mpp else GivenMpp(fallback=fallback_mpp),
            segmentation=segmentation,
            tiling=self.study.tiling,
            resample=self.settings.resample,
            outline=self.outlines.get(name),
            outline_classes=canonical(self.settings.outline_classes),
        )
        return Located(file, slide, name in reachable)

    def _segmentation(self, own: Mapping[str, str]) -> Segmentation:
        settings = {**self.settings.mask, **own}
        preset = str(settings.pop("preset", self.settings.preset))
        return adjusted(load_preset(preset, self.study.folder), settings)


def bag_source(read: Mapping[CohortPlan, CohortPlan], folder: str | None) -> BagSource:
    """Refuse bags whose folders name different encoders or geometries. `read` is as a design's `read_as`."""
    own, *external = read.values()
    filed = list(_filings(own))
    encoder = next((filing.encoder for _, _, filing in filed if filing.encoder), None)
    geometry = next((filing.geometry for _, _, filing in filed if filing.geometry), None)
    on_the_way = {encoder_called(name) for _, place, _ in filed for name in place.parts}
    unrelated = tuple(sorted(filter(None, on_the_way - {encoder})))
    filed += (one for cohort in external for one in _filings(cohort, unrelated))
    if several := _several({filing.encoder: cohort for cohort, _, filing in filed}):
        raise StudyError(
            f"Going by their folders, its bags are by {several}. Make all with one encoder. If they are, say which in "
            'each cohort, as in features = { uni = "FOLDER" }.'
        )
    if several := _several({filing.geometry: cohort for cohort, _, filing in filed}):
        raise StudyError(f"Going by their folders, its bags are of patches of {several}. Make all with one geometry.")
    return BagSource(folder or None, encoder, geometry, unrelated)


def _filings(cohort: CohortPlan, unrelated: tuple[str, ...] = ()) -> Iterator[tuple[str, PurePath, Filing]]:
    """Yield each folder that holds bags, after its cohort's name. The study's name for it outranks its path."""
    for leaf in (leaf for leaf in cohort.leaves if not leaf.settings.slides):
        name = next(iter(leaf.settings.features))
        stated = encoder_called(name) or encoder_called(leaf.settings.made_by.get(name, ""))
        for place in map(PurePath, {one.file.address.rpartition("/")[0] for one in leaf.found.values()}):
            filing = filing_of(place, cohort.study.folder, unrelated)
            yield leaf.name, place, filing._replace(encoder=stated or filing.encoder)


def _several(cohort_of: Mapping[str | None, str]) -> str | None:
    named = sorted(f"{name} ({cohort})" for name, cohort in cohort_of.items() if name)
    return " and ".join(named) if len(named) > 1 else None
