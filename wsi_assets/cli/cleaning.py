"""`wsi-assets clean`."""

import sys
from collections import defaultdict
from pathlib import Path

import typer
from rich.filesize import decimal

from wsi_assets.cli.printing import print_answer, say
from wsi_assets.errors import is_full_disk
from wsi_assets.operations.cleaning import bytes_freed, remove, unneeded
from wsi_assets.operations.migration.way_back import WAY_BACK
from wsi_assets.operations.opening import checked
from wsi_assets.operations.publishing import publish
from wsi_assets.store.layout import DATABASE


def clean_study(path: Path, *, yes: bool, dry_run: bool, reason: str | None) -> None:
    study = checked(path, only_looking=True)
    if not (shown := unneeded(study)):
        say("Nothing to remove.")
        return
    sizes = defaultdict(list)
    for stored, size in bytes_freed(shown).items():
        sizes[stored.relative_to(study.store).parts[0]].append(size)
    print_answer(("unneeded", "count", "frees"), [(kind, len(own), decimal(sum(own))) for kind, own in sizes.items()])
    if WAY_BACK in sizes:
        say(f"Without {WAY_BACK}, the study cannot go back to the earlier release.")
    if dry_run or not (yes or (sys.stdin.isatty() and typer.confirm("Remove these?", err=True))):
        say("Nothing was removed. To remove these: wsi-assets clean --yes")
        return
    say(f"Removed {remove(study.settings.folder, shown, reason)} of them.")
    try:
        publish(study.settings.folder)
    except Exception as error:
        if not is_full_disk(error):
            raise
        say(f"There is still no room to renew {DATABASE}, which may name removed files until the next run.")
