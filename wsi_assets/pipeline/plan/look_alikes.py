"""Which bags are searched for look-alikes, and what the pairs that were found mean for an experiment.

Splits are planned before there are features. So a plan goes by the pairs that the last run found, and a run that finds
others plans its splits again before anything trains.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from wsi_assets.cohorts.sheet import SheetRow
from wsi_assets.doubts import Doubt
from wsi_assets.drafts import read_cache, write_cache
from wsi_assets.engine.freshness import Freshness
from wsi_assets.engine.task import Task
from wsi_assets.errors import counted, some_of
from wsi_assets.grouping import linked
from wsi_assets.pipeline.experiment.scope import ExperimentScope
from wsi_assets.pipeline.plan.cohorts import CohortPlan
from wsi_assets.pipeline.plan.designs import Design
from wsi_assets.pipeline.slide.features import BagFile, FeatureSpace
from wsi_assets.pipeline.slide.slide_map import FeaturesScope, Name, SlideMapStage

Pair = tuple[Name, Name]
Beside = Sequence[tuple[CohortPlan, Sequence[SheetRow]]]
"""Further cohorts to compare one with, and the rows of each."""
_FOUND = "look_alikes.json"


class LookAlikes:
    def __init__(self, store: Path) -> None:
        self._file = store / _FOUND
        self._scopes: dict[object, FeaturesScope] = {}
        self.pairs = _as_pairs(read_cache(self._file).get("pairs", ()))

    def scope(
        self, cohort: CohortPlan, space: FeatureSpace | None, where: str | None = None, beside: Beside = ()
    ) -> FeaturesScope:
        """Plan a search of the cohort's bags. `where` keeps it to the slides that are encoded for an experiment."""
        is_encoded = bool(space and cohort.has_slides)
        where = where if is_encoded else None
        name = space.name if space and is_encoded else cohort.subject.removeprefix(cohort.name).removeprefix("/")
        features = f"{name} where {where}" if where else name or next(iter(cohort.folder_names), "")
        key = (cohort, features, *((other, *(row.slide_id for row in rows)) for other, rows in beside))
        if key not in self._scopes:
            bags, origins = _bags(cohort, cohort.rows_where(where), space), cohort.sheet.origins
            self._scopes[key] = FeaturesScope(
                planner=cohort.planner,
                cohort=cohort.name,
                subject="/".join(filter(None, (cohort.name, features, *(other.name for other, _ in beside)))),
                partition=cohort.name,
                features=features,
                bags=bags,
                origins={name: origins[name[1]] for name in bags if name[1] in origins},
                external={name: bag for other, rows in beside for name, bag in _bags(other, rows, space).items()},
            )
        return self._scopes[key]

    def take_found(self, tasks: Iterable[Task], freshness: Freshness) -> bool:
        """Note what the study's searches found, and tell whether that is news.

        An earlier pair stays while some of its bags have yet to be searched, such as those of a second encoder.
        """
        searches = [(task.stage, freshness.current(task)) for task in tasks if isinstance(task.stage, SlideMapStage)]
        found = _as_pairs(pair for _, stored in searches if stored for pair in stored.summary["look_alikes"])
        every, done = [stage for stage, _ in searches], [stage for stage, stored in searches if stored]
        unsettled = {pair for pair in self.pairs if _compared(pair, every) - _compared(pair, done)}
        before, self.pairs = self.pairs, found | unsettled
        if self.pairs != before:
            write_cache(self._file, {"pairs": sorted((*one, *other) for one, other in self.pairs)})
        return self.pairs != before

    def among(self, *cohorts: CohortPlan) -> list[tuple[SheetRow, SheetRow]]:
        """Return the pairs of two patients. Files with the very same content have a refusal of their own."""
        leaves = {leaf.name: leaf for cohort in cohorts for leaf in cohort.leaves}
        found = []
        for pair in sorted(self.pairs):
            if all(cohort in leaves and slide_id in leaves[cohort].sheet.by_slide for cohort, slide_id in pair):
                one, other = (leaves[cohort].sheet.by_slide[slide_id] for cohort, slide_id in pair)
                files = [leaves[cohort].found.get(slide_id) for cohort, slide_id in pair]
                is_copy = all(files) and len({own.file.fingerprint for own in files if own}) == 1
                if one.case_id != other.case_id and not is_copy:
                    found.append((one, other))
        return found

    def patients(self, cohort: CohortPlan) -> list[set[str]]:
        """Return each set of patients who may be one person."""
        return linked({one.case_id, other.case_id} for one, other in self.among(cohort))

    def applied_to(self, scope: ExperimentScope, design: Design, teachers: Beside) -> ExperimentScope:
        """Add an experiment's searches and what they found. `teachers` are its references and its start's cohort."""
        doubts = {}
        if apart := self._divided(scope, design, teachers):
            doubts[Doubt.DIVIDED_LOOK_ALIKES] = f"{_may_be_one(apart)} They are on both sides of a split."
        own = (pair for pair in self.among(design.cohort) if all(row.case_id in design.patients for row in pair))
        if together := [pair for pair in map(_in_words, own) if pair not in apart]:
            sites = " Where they are from two sites, those are held out together." * bool(scope.groups)
            doubts[Doubt.LOOK_ALIKES] = f"{_may_be_one(together)} Each pair is kept on one side of every split.{sites}"
        refused = () if design.settings.allow_seen_patients else tuple(apart)
        scope = replace(scope, doubts=tuple(doubts.items()), divided_look_alikes=refused)
        return self._with_searches(scope, design, teachers)

    def _with_searches(self, scope: ExperimentScope, design: Design, teachers: Beside) -> ExperimentScope:
        """An encoder that is trained in each fold cannot be searched by, since its features follow from the splits."""
        space, where = scope.spaces[0], design.settings.where
        if space and (table := design.study.encoders.get(space.name)) and table.fit_on == "fold":
            return scope
        own, *external = design.read_as.values()
        maps = (self.scope(own, space, where), *(self.scope(other, space) for other in external))
        beside = [*((other, other.sheet.rows) for other in external), *teachers]
        searched = dict.fromkeys([maps[0], self.scope(own, space, where, beside)])
        return replace(scope, maps=maps, searches=tuple(one.output(SlideMapStage.of) for one in searched))

    def _divided(self, scope: ExperimentScope, design: Design, teachers: Beside) -> list[str]:
        """Name the pairs whose patients play different parts in some fold. A teacher counts as training."""
        pairs = self.among(design.cohort, *design.external, *(cohort for cohort, _ in teachers))
        folds = [
            {one.case_id: "train" for one in scope.taught_by(fold)} | {one.case_id: one.part for one in examples}
            for fold, examples in enumerate(scope.folds if pairs else ())
        ]
        return [
            _in_words(pair)
            for pair in pairs
            if any(len({fold[row.case_id] for row in pair if row.case_id in fold}) > 1 for fold in folds)
        ]


def _may_be_one(pairs: Collection[str]) -> str:
    look = counted(len(pairs), "pair of slides looks", "pairs of slides look")
    return f"{look} like one slide under two patients: {some_of(pairs)}."


def _in_words(pair: tuple[SheetRow, SheetRow]) -> str:
    return " and ".join(row.slide_id for row in pair)


def _compared(pair: Pair, searches: Iterable[SlideMapStage]) -> set[tuple[BagFile | None, ...]]:
    """Return the two bags by which each search that has both slides knows them."""
    bags = (tuple(search.bags.get(name) or search.external.get(name) for name in pair) for search in searches)
    return set(filter(all, bags))


def _as_pairs(rows: Iterable[Sequence[str]]) -> set[Pair]:
    return {((cohort, slide_id), (other_cohort, other_id)) for cohort, slide_id, other_cohort, other_id in rows}


def _bags(cohort: CohortPlan, rows: Iterable[SheetRow], space: FeatureSpace | None) -> Mapping[Name, BagFile]:
    chosen = {row.slide_id for row in rows}
    return {
        (leaf.name, slide_id): space.features(slide) if space and slide else file
        for leaf in cohort.leaves
        for slide_id, (file, slide, _) in leaf.found.items()
        if slide_id in chosen and (space or not slide)
    }
