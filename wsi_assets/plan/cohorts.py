"""A cohort's sheet, the files that its rows name, and its manifest."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from wsi_assets.cohorts.conditions import slides_where
from wsi_assets.cohorts.sheet import Sheet, SheetRow, combine_sheets, read_sheet
from wsi_assets.errors import StudyError, some_of
from wsi_assets.plan.drawings import drawn_files
from wsi_assets.plan.keys import Place, blaming, slug
from wsi_assets.plan.slides import SlidePlan, load_segmentation
from wsi_assets.slides.files import BAG_SUFFIXES, SLIDE_SUFFIXES, finished_bags, index_by_name
from wsi_assets.slides.presets import Segmentation
from wsi_assets.slides.resolution import GivenMpp
from wsi_assets.stages.orders import FeatureSpace, ManifestOrder, ManifestRow, SourceFile
from wsi_assets.stages.task import Task
from wsi_assets.store.fingerprints import Fingerprints
from wsi_assets.study.schema import StudySettings


@dataclass(frozen=True)
class Found:
    """A row's file: a slide with its plan, or a bag made elsewhere."""

    file: SourceFile
    slide: SlidePlan | None
    reachable: bool


class CohortPlan:
    """Everything is worked out on first use, so that reading the sheet touches no slide."""

    def __init__(self, study: StudySettings, store: Path, name: str, sources: Mapping[str, "CohortPlan"]) -> None:
        self.name = name
        self.settings = study.cohorts[name]
        self.sources = sources
        self.fingerprints = Fingerprints(store / "fingerprints" / "cohorts" / f"{name}.json")
        self._study = study
        self._store = store
        self._encodings: dict[tuple[str, FeatureSpace], tuple[Task, ...]] = {}

    @cached_property
    def sheet(self) -> Sheet:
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
            )

    @cached_property
    def found(self) -> dict[str, Found]:
        """The rows that have a file, or once had one, by slide id."""
        folder = self.settings.slides or self.settings.features
        if folder is None:
            return {slide_id: found for source in self.sources.values() for slide_id, found in source.found.items()}
        with blaming(f"cohorts.{self.name}"):
            return self._find_in(folder)

    @cached_property
    def patch_bags(self) -> dict[str, Task]:
        """At the study's default geometry."""
        return {name: found.slide.patch_bag(self._study.tiling) for name, found in self.found.items() if found.slide}

    @cached_property
    def manifest(self) -> Task:
        rows = tuple(self._listed(row) for row in self.sheet.rows)
        made_from = {
            "label sheet": [(row.slide_id, row.case_id, row.label) for row in rows],
            "slide files": sorted(found.file.fingerprint for found in self.found.values()),
            "patch bags": [row.patch_bag.key if row.patch_bag else row.file and row.file.fingerprint for row in rows],
        }
        place = Place(store=self._store, cohort=self.name, subject=self.name, partition=self.name)
        return place.task(ManifestOrder(rows=rows), made_from, needs=self.patch_bags.values())

    def tasks(self) -> Iterator[Task]:
        for source in self.sources.values():
            yield from source.tasks()
        yield from (found.slide.mask for found in self.found.values() if found.slide)
        yield from (*self.patch_bags.values(), self.manifest)

    def encoding(self, slide_id: str, space: FeatureSpace) -> tuple[Task, ...]:
        """Return a slide's patch bag and features, or nothing if there is no slide to encode."""
        if (slide_id, space) not in self._encodings:
            slide = found.slide if (found := self.found.get(slide_id)) else None
            self._encodings[slide_id, space] = (slide.patch_bag(space.tiling), slide.features(space)) if slide else ()
        return self._encodings[slide_id, space]

    @property
    def leaves(self) -> list["CohortPlan"]:
        """The cohorts with a sheet of their own that this one is made of."""
        return [leaf for source in self.sources.values() for leaf in source.leaves] or [self]

    @property
    def has_slides(self) -> bool:
        return any(leaf.settings.slides for leaf in self.leaves)

    def twins(self) -> list[list[str]]:
        """Return the groups of slides whose files are identical."""
        by_content = defaultdict(list)
        for slide_id, found in self.found.items():
            by_content[found.file.fingerprint].append(slide_id)
        return [group for group in by_content.values() if len(group) > 1]

    def rows_where(self, condition: str | None) -> list[SheetRow]:
        selected = slides_where(self.sheet, condition) if condition else None
        if not (rows := [row for row in self.sheet.rows if selected is None or row.slide_id in selected]):
            raise StudyError(f'where = "{condition}" matches no slide. Values are compared with their case.')
        return rows

    def partition_of(self, slide_id: str) -> str:
        return f"{self.name}.{slug(slide_id)}"

    def _listed(self, row: SheetRow) -> ManifestRow:
        found, patch_bag = self.found.get(row.slide_id), self.patch_bags.get(row.slide_id)
        file, bag = found.file if found else None, patch_bag.artifact if patch_bag else None
        return ManifestRow(row.slide_id, row.case_id, row.get("label"), file, bag)

    def _find_in(self, folder: Path) -> dict[str, Found]:
        segmentation = self._segmentation({})
        outlines = drawn_files(self.settings.outlines) if self.settings.outlines else {}
        suffixes = SLIDE_SUFFIXES if self.settings.slides else BAG_SUFFIXES
        index = index_by_name(folder, suffixes, photos=segmentation.whole_field)
        # Patches that were cut elsewhere are taken to be of the study's geometry.
        fallback_mpp = self.settings.source_mpp or (self._study.tiling.mpp if segmentation.precut else None)
        found = {}
        for row in self.sheet.rows:
            name = row.slide_id.removeprefix(self.settings.id_prefix)
            paths = index.get(name, []) if self.settings.slides else finished_bags(index.get(name, []))
            if not (located := self._locate(name, paths, suffixes)):
                continue
            file, reachable = located
            if not self.settings.slides:
                found[row.slide_id] = Found(file, None, reachable)
                continue
            place = Place(
                store=self._store, cohort=self.name, subject=row.slide_id, partition=self.partition_of(row.slide_id)
            )
            given_mpp = GivenMpp(override=row.source_mpp) if row.source_mpp else GivenMpp(fallback=fallback_mpp)
            slide = SlidePlan(
                place=place,
                file=file,
                given_mpp=given_mpp,
                segmentation=self._segmentation_of(row) if row.mask_settings else segmentation,
                resample=self.settings.resample,
                outline=outlines.get(name),
            )
            found[row.slide_id] = Found(file, slide, reachable)
        if not found and not folder.is_dir():
            raise StudyError(f"The folder {folder} does not exist. Correct its path.")
        if not found:
            raise StudyError(
                f"No file in {folder} is named after a slide of the sheet, such as '{self.sheet.rows[0].slide_id}'. "
                f"It holds {some_of(index, 3) or 'none that can be read'}. Correct the folder or the ids."
            )
        return found

    def _segmentation(self, own: Mapping[str, str]) -> Segmentation:
        settings = {**self.settings.mask, **own}
        return load_segmentation(str(settings.pop("preset", self.settings.preset)), settings, self._study.folder)

    def _segmentation_of(self, row: SheetRow) -> Segmentation:
        try:
            return self._segmentation(row.mask_settings)
        except StudyError as error:
            raise StudyError(f"Slide '{row.slide_id}': {error}") from None

    def _locate(self, name: str, paths: list[Path], suffixes: frozenset[str]) -> tuple[SourceFile, bool] | None:
        """Return a slide's file and whether it can be reached now. A known slide keeps its fingerprint."""
        if len(paths) > 1:
            raise StudyError(f"Slide '{name}' is both {paths[0]} and {paths[1]}. Move or rename one.")
        last = self.fingerprints.known.get(name)
        if paths:
            try:
                return SourceFile(paths[0], self.fingerprints.see(name, paths[0]).fingerprint), True
            except OSError:
                pass  # As good as absent: the next run looks again.
        was_bag = last is not None and Path(last.path).suffix.lower() in BAG_SUFFIXES
        if last is None or was_bag != (suffixes == BAG_SUFFIXES):
            return None
        return SourceFile(Path(last.path), last.fingerprint), False
