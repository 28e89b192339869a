"""`wsi-assets status` and `run --dry-run`."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from wsi_assets.cli.printing import print_answer, say
from wsi_assets.errors import some_of
from wsi_assets.plan.cohorts import CohortPlan
from wsi_assets.plan.deploying import awaits_deployment
from wsi_assets.plan.freshness import Finding, assess, assess_scans
from wsi_assets.plan.inboxes import InboxPlan
from wsi_assets.plan.shortcuts import explain, open_shortcuts
from wsi_assets.plan.study import Plan
from wsi_assets.store.layout import DATABASE
from wsi_assets.store.queries import ask

_STATES = ("done", "new", "stale", "failed")


def print_status(path: Path) -> None:
    plan = Plan.of(path)
    plan.check()
    findings = [*assess(plan.store, plan.tasks()), *assess_scans(plan.inboxes)]
    counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for task, state, _ in findings:
        owner = task.partition.partition(".")[0].partition("|")[0]
        counts[owner, task.asset][state] += 1
    rows = [(*group, *(count[state] or None for state in _STATES)) for group, count in counts.items()]
    print_answer(("of", "asset", *_STATES), rows)
    print()
    _print_due(findings)
    if (plan.study.folder / DATABASE).exists():
        print_slide_notes(plan, plan.study.cohorts)
    for note in [*experiment_warnings(plan, plan.study.experiments), *inbox_notes(plan, plan.inboxes)]:
        say(note)


def print_dry_run(path: Path, names: Collection[str]) -> None:
    plan = Plan.of(path)
    plan.check()
    _print_due([*assess(plan.store, plan.tasks(names)), *assess_scans(plan.named_inboxes(names))])
    for warning in experiment_warnings(plan, {task.subject for task in plan.tasks(names)}):
        say(warning)
    for warning in cohort_warnings(plan.cohorts):
        say(warning)
    for cohort in plan.cohorts:
        absent = [row.slide_id for row in cohort.sheet.rows if row.slide_id not in cohort.found]
        if absent and not cohort.sources:
            say(f"{cohort.name}: {len(absent)} slides have no file: {some_of(absent)}.")


def print_slide_notes(plan: Plan, cohorts: Collection[str]) -> int:
    """Name each unusable slide and count the unreachable ones. Return how many are unusable."""
    own = [cohort for cohort in plan.cohorts if cohort.name in cohorts]
    names = {cohort.name for cohort in own if not cohort.sources}
    unusable = [row for row in ask(plan.study.folder, "unusable_slides").rows if row[0] in names]
    for cohort_name, slide_id, status, reason in unusable:
        say(f"Unusable: {cohort_name}/{slide_id} ({status}). {reason}")
    for cohort in (cohort for cohort in own if not cohort.sources):
        if away := [slide_id for slide_id, found in cohort.found.items() if not found.reachable]:
            say(f"{cohort.name}: {len(away)} known slides are unreachable and keep their results: {some_of(away)}.")
    for warning in cohort_warnings(own):
        say(warning)
    return len(unusable)


def cohort_warnings(cohorts: Iterable[CohortPlan]) -> Iterator[str]:
    for cohort in cohorts:
        if twins := [" = ".join(group) for group in cohort.twins()]:
            yield f"Warning: {cohort.name}. These slides have identical content: {some_of(twins)}."
        if unknown := cohort.sheet.unknown_patients:
            yield f"Warning: {cohort.name}. The patient table lacks {len(unknown)} patients: {some_of(unknown)}."


def experiment_warnings(plan: Plan, names: Collection[str]) -> list[str]:
    """Say once per sweep what could make its results look better than they are."""
    warnings = []
    for experiment in (one for one in plan.experiments if one.name in names):
        notes = [explain(shortcut) for shortcut in open_shortcuts(plan.study, experiment.design)]
        if seen := experiment.seen_patients:
            notes.append(f"Encoder '{plan.encoder_of(experiment.name)}' trained on {len(seen)} of the tested patients.")
        warnings += [f"Warning: {experiment.design.sweep or experiment.name}. {note}" for note in notes]
    return list(dict.fromkeys(warnings))


def inbox_notes(plan: Plan, inboxes: Iterable[InboxPlan]) -> Iterator[str]:
    """Say what an inbox is waiting for."""
    for inbox in inboxes:
        settings, look = inbox.settings, inbox.look(patient=False)
        if not settings.folder.is_dir():
            yield f"{inbox.name}: its folder {settings.folder} does not exist yet."
        elif look.pending:
            wait = "are not scored yet" if inbox.model else f"wait for a model of {settings.experiment}"
            yield f"{inbox.name}: {len(look.pending)} scans {wait}: {some_of(scan.scan_id for scan in look.pending)}."
        yield from (f"{inbox.name}: {scan_id} cannot be read. {why}" for scan_id, why in look.unreachable.items())
        if (name := settings.experiment) and inbox.model and awaits_deployment(plan.store, plan.experiment(name)):
            yield f"{inbox.name} stays at version {inbox.model.version}. For the new model: wsi-assets deploy {name}"


def _print_due(findings: Iterable[Finding]) -> None:
    subjects = defaultdict(list)
    for task, state, why in findings:
        if state != "done":
            subjects[task.asset, state, why].append(task.subject)
    if not subjects:
        print("Nothing to do: everything is up to date.")
        return
    rows = [(asset, len(names), state, why, some_of(names, 4)) for (asset, state, why), names in subjects.items()]
    print_answer(("to make", "tasks", "state", "why", "for"), rows)
