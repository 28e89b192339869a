"""`wsi-assets doctor --salvage`."""

from pathlib import Path

from wsi_assets.cli.printing import say
from wsi_assets.operations.opening import opened
from wsi_assets.operations.publishing import publish_scores
from wsi_assets.plurals import counted
from wsi_assets.store.layout import STORE_FORMAT, format_of, store_of
from wsi_assets.store.records import RECORDS, Record, audit
from wsi_assets.study.folder import study_folder


def salvage_records(path: Path) -> None:
    store = store_of(folder := study_folder(path))
    names = RECORDS if format_of(store) == STORE_FORMAT else ()
    if not (salvaged := {name: counts for name in names if (counts := Record(store, name).salvage())}):
        say("Every record has a sound copy, so there is nothing to salvage.")
        return
    for name, (kept, lost) in salvaged.items():
        detail = f"Of the record '{name}', {counted(kept, 'entry is', 'entries are')} kept"
        detail += f" and {counted(lost, 'is', 'are')} lost."
        audit(store, "salvage", name, detail)
        say(f"{detail} The damaged files are beside it, in {store / 'records'}.")
    study = opened(folder, catches_up=False)
    for versions in map(study.versions, study.settings.experiments if "deployments" in salvaged else ()):
        if live := versions.history.live:
            say(f"{versions.name} is now at version {live.number}. To change that, use `wsi-assets deploy`.")
        else:
            say(f"{versions.name} now has no live model. The next run deploys its latest training.")
    publish_scores(folder)
