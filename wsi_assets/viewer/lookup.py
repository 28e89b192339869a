"""The study as the viewer sees it, and finding a cohort's slide or an inbox's scan in it by id."""

import json
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

import duckdb
from pydantic import BaseModel

from wsi_assets.cohorts.patient_table import visit_files
from wsi_assets.cohorts.sheet import SheetRow
from wsi_assets.digests import stat_signature
from wsi_assets.engine.database import Row
from wsi_assets.engine.file_index import FileIndex
from wsi_assets.engine.layout import DATABASE, store_of
from wsi_assets.engine.queries import open_results
from wsi_assets.engine.sources import SourceFile
from wsi_assets.engine.stage import Output
from wsi_assets.errors import Status, WsiAssetsError
from wsi_assets.grouping import grouped
from wsi_assets.operations.slide_rows import absence
from wsi_assets.pipeline.plan.cohorts import CohortPlan
from wsi_assets.pipeline.plan.reviews import PUBLISHED, Review, Reviews, as_last_published
from wsi_assets.pipeline.plan.study import Plan
from wsi_assets.pipeline.slide.tissue_mask import TissueMaskStage
from wsi_assets.reports.experiment import Results
from wsi_assets.serving.inbox import Inbox
from wsi_assets.serving.inventory import as_it_is_now
from wsi_assets.serving.live_study import LiveStudy
from wsi_assets.serving.score_log import Score, ScoreLog
from wsi_assets.slides.resolution import GivenMpp
from wsi_assets.study import STUDY_FILE
from wsi_assets.study.loading import load_study
from wsi_assets.study.schema import is_url
from wsi_assets.viewer.tiles import MaskLayer, SlideLayer


class NotFoundError(WsiAssetsError):
    """The study has nothing of that name."""


class SlideRef(BaseModel, frozen=True):
    """A slide of a cohort, or a scan of an inbox. Dagster's links name an inbox by its id."""

    slide: str
    cohort: str | None = None
    inbox: str | None = None
    inbox_id: str | None = None

    @property
    def names(self) -> dict[str, str]:
        return self.model_dump(include={"inbox" if self.inbox else "cohort", "slide"})

    @property
    def in_full(self) -> str:
        return f"{self.inbox or self.cohort}/{self.slide}"


class SlideQuery(SlideRef, frozen=True):
    experiment: str | None = None
    class_name: str | None = None


class RowRef(NamedTuple):
    """A row of a cohort's sheet."""

    cohort: CohortPlan
    slide_id: str

    @property
    def cells(self) -> SheetRow:
        return self.cohort.sheet.by_slide[self.slide_id]

    @property
    def reviewed(self) -> SheetRow:
        return self.cohort.reviewed_sheet.by_slide[self.slide_id]

    @property
    def ref(self) -> SlideRef:
        return SlideRef(cohort=self.cohort.name, slide=self.slide_id)

    def cohorts_in(self, plan: Plan) -> list[str]:
        """Return its cohort, and those that combine it."""
        return [one.name for one in plan.cohorts if self.cohort.name in [leaf.name for leaf in one.leaves]]


class ViewedStudy(LiveStudy):
    """A study that knows where each of its files and reviews is."""

    def row(self, cohort: str | None, slide_id: str) -> RowRef | None:
        """Find a slide's row. That of a combined cohort is in the part whose sheet has it."""
        leaves = self.plan.cohort(cohort).leaves if cohort in self.settings.cohorts else []
        return next((RowRef(leaf, slide_id) for leaf in leaves if slide_id in leaf.sheet.by_slide), None)

    def first_scan(self, inbox: Inbox, scan_id: str) -> RowRef | None:
        first = inbox.first_row(scan_id)
        return self.row(inbox.settings.rescan_of, first.slide_id) if first else None

    def row_of_scan(self, inbox: Inbox, scan_id: str) -> RowRef | None:
        """Return the row of its first scan, or that of a cohort's slide with the same content."""
        alike = self._by_content.get(inbox.known_files[scan_id].fingerprint, [])
        return self.first_scan(inbox, scan_id) or (self.row(alike[0].cohort, alike[0].slide) if alike else None)

    def today(self, ref: SlideRef) -> SlideRef | None:
        """Return what a slide or scan is called now, or None if it or its cohort or inbox has left the study."""
        inbox = self.identities.name_of("inbox", ref.inbox_id) if ref.inbox_id else ref.inbox
        if inbox in self.settings.inboxes and ref.slide in self.inbox(inbox).known_files:
            return SlideRef(inbox=inbox, slide=ref.slide)
        row = self.row(ref.cohort, ref.slide)
        return row.ref if row else None

    def place_of(self, review: Review) -> SlideRef | None:
        """Return where it was given, or else wherever its file is now."""
        named = self.today(SlideRef(cohort=review.cohort, inbox_id=review.inbox_id, slide=review.slide_id))
        return named or next(iter(self._by_content.get(review.fingerprint, [])), None)

    @cached_property
    def disputes(self) -> list[list[Review]]:
        return self.plan.reviews.disputes()

    @cached_property
    def reviews_by_slide(self) -> dict[SlideRef, list[Review]]:
        reviewed = self.plan.reviews.by_fingerprint.items()
        return {ref: own for fingerprint, own in reviewed for ref in self._by_content.get(fingerprint, [])}

    @cached_property
    def _by_content(self) -> dict[str, list[SlideRef]]:
        """A cohort's slides come before scans."""
        holders = [
            *(({"cohort": cohort.name}, cohort.known_files) for cohort in self.plan.cohorts),
            *(({"inbox": inbox.name}, inbox.known_files) for inbox in self.inboxes),
        ]
        files = ((holder, *file) for holder, own in holders for file in own.items())
        return grouped((file.fingerprint, SlideRef(**holder, slide=name)) for holder, name, file in files)


class StudyCache:
    """Holds the study's plans between requests, until something behind them changes, and queries its results."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.store = folder, store_of(folder)
        self.lock = threading.RLock()
        """Held by whoever uses it. A plan is for one thread, and DuckDB reopens a file only once all have closed it."""
        self._scores = ScoreLog(self.store)
        self._kept_rows = lru_cache(256)(self._rows)
        """Opening the database is most of what a request costs, and an open page asks the same every few seconds."""
        self._sheets: list[Path] = []
        self._plans: dict[str, tuple[str, ViewedStudy]] = {}

    @property
    def now(self) -> ViewedStudy:
        """The study with every review, scan and score so far."""
        return self._planned("now", sorted(self.store.glob("records/*.jsonl")), Reviews)

    @property
    def published(self) -> ViewedStudy:
        """The study without the reviews since the last run, since a correction would make its trained models stale."""
        return self._planned("published", [self.store / PUBLISHED], as_last_published)

    def rows(self, query: str, **parameters: object) -> list[Row]:
        """Query the results. A study that has not run yet gives no rows."""
        path = self.folder / DATABASE
        return self._kept_rows(query, json.dumps(parameters), stat_signature([path])) if path.exists() else []

    def _rows(self, query: str, parameters: str, _stat: str) -> list[Row]:
        with open_results(self.folder) as database:
            try:
                return Results(database, self.folder).rows(query, **json.loads(parameters))
            except duckdb.Error as error:
                raise WsiAssetsError(f"`wsi-assets run` rebuilds {DATABASE}, which fails: {error}") from None

    def _planned(self, name: str, watched: list[Path], reviews: Callable[[Path], Reviews]) -> ViewedStudy:
        def state() -> str:
            return stat_signature(filter(Path.exists, (self.folder / STUDY_FILE, *self._sheets, *watched)))

        if name not in self._plans or self._plans[name][0] != state():
            settings = load_study(self.folder)
            self._sheets = [path for own in settings.cohorts.values() for path in (own.labels, own.patients) if path]
            self._sheets += [file for path in self._sheets for file in visit_files(path)]
            before, files = state(), FileIndex(self.store, provisional=True)
            plan = Plan(settings, files=files, reviews=reviews(self.store))
            self._plans[name] = before, ViewedStudy(plan, self._scores)
        return self._plans[name][1]


@dataclass(frozen=True, kw_only=True)
class ViewedSlide:
    """A slide or a scan, with all that the study knows of it."""

    ref: SlideRef
    file: SourceFile
    given_mpp: GivenMpp
    mask: Output[TissueMaskStage] | None
    row: RowRef | None
    """The row that labels it."""
    first_scan: RowRef | None
    experiments: list[str]
    annotations: Mapping[str, SourceFile] = field(default_factory=dict)
    inbox: Inbox | None = None
    scores: Mapping[str, tuple[Inbox, Score]] = field(default_factory=dict)
    """A scan's present ones, by the experiment's name, each with the inbox or the chain that gave it."""

    def slide_layer(self) -> SlideLayer:
        """Refuse a file that was found unreadable, without opening it: it may be one that crashes its decoder."""
        if self.file.kind == "bag file":
            raise NotFoundError("It has features made elsewhere, and no pixels to show.")
        if self.mask and self.mask.artifact.metadata() and self.mask.usability().status == Status.UNREADABLE:
            self.mask.usability().require_usable()
        return SlideLayer(self.file)

    def mask_layer(self) -> MaskLayer | None:
        stored = self.mask and self.mask.artifact.metadata()
        if self.mask and stored and self.mask.path.name in stored.files:
            return MaskLayer(self.mask.path, stored.output)
        return None


def find(cache: StudyCache, asked: SlideRef) -> ViewedSlide:
    """Nothing else leads from a request to a file."""
    with cache.lock:
        study = cache.now
        if (ref := study.today(asked)) is None:
            holder = asked.inbox or asked.inbox_id or asked.cohort
            raise NotFoundError(f"The study has no slide or scan '{asked.slide}' in '{holder}'.")
        row = study.row(ref.cohort, ref.slide)
        return _slide(study, cache.published, row) if row else _scan(study, study.inbox(ref.inbox or ""), ref.slide)


def _slide(study: ViewedStudy, published: ViewedStudy, row: RowRef) -> ViewedSlide:
    cohort, slide_id = published.plan.cohort(row.cohort.name), row.slide_id
    found = cohort.found.get(slide_id)
    if found is None:
        raise NotFoundError(f"'{slide_id}' of {cohort.name} has no file. {absence(cohort, slide_id).reason}")
    cohorts, experiments = set(row.cohorts_in(study.plan)), study.settings.experiments.items()
    return ViewedSlide(
        ref=row.ref,
        file=found.file,
        given_mpp=found.slide.given_mpp if found.slide else GivenMpp(),
        mask=found.slide.output(TissueMaskStage.of) if found.slide else None,
        row=row,
        first_scan=study.row(cohort.settings.rescan_of, slide_id),
        experiments=[name for name, own in experiments if cohorts.intersection((own.cohort, *own.external))],
        annotations=cohort.annotations.get(slide_id, {}),
    )


def _scan(study: ViewedStudy, inbox: Inbox, scan_id: str) -> ViewedSlide:
    known = as_it_is_now(inbox, scan_id) if is_url(inbox.known_files[scan_id].path) else inbox.known_files[scan_id]
    scan = inbox.arrived(scan_id, known)
    scores = {
        study.identities.name_of("experiment", score.experiment_id or score.experiment): (one, score)
        for one in inbox.with_chains
        if (score := one.present_score(scan_id)) and score.fingerprint == known.fingerprint
    }
    slide = inbox.scope(scan, inbox.model).slide if inbox.can_score and inbox.model else None
    return ViewedSlide(
        ref=SlideRef(inbox=inbox.name, slide=scan_id),
        file=scan.file,
        given_mpp=GivenMpp(fallback=inbox.settings.source_mpp, settles=inbox.settings.trust_source_mpp),
        mask=slide.output(TissueMaskStage.of) if slide else None,
        row=study.row_of_scan(inbox, scan_id),
        first_scan=study.first_scan(inbox, scan_id),
        experiments=list(scores),
        inbox=inbox,
        scores=scores,
    )
