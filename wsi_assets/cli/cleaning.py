"""`wsi-assets clean`."""

import shutil
import sys
from collections import defaultdict
from pathlib import Path

import typer
from rich.filesize import decimal

from wsi_assets.cli.printing import print_answer, say
from wsi_assets.plan.leftovers import bytes_freed, leftovers
from wsi_assets.plan.publishing import publish
from wsi_assets.plan.study import Plan
from wsi_assets.store.locks import alone


def clean_study(path: Path, *, yes: bool, dry_run: bool) -> None:
    plan = Plan.of(path)
    plan.check()
    if not (shown := leftovers(plan)):
        say("Nothing to remove.")
        return
    sizes = defaultdict(list)
    for leftover in shown:
        sizes[leftover.relative_to(plan.store).parts[0]].append(bytes_freed(leftover))
    print_answer(("unneeded", "count", "frees"), [(kind, len(own), decimal(sum(own))) for kind, own in sizes.items()])
    if dry_run or not (yes or (sys.stdin.isatty() and typer.confirm("Remove these?", err=True))):
        say("Nothing was removed. To remove these: wsi-assets clean --yes")
        return
    with alone(plan.store):
        # The study may have changed while the question stood, and no published row may point at what goes.
        publish(plan.study.folder)
        removed = set(shown).intersection(leftovers(Plan.of(path)))
        for leftover in removed:
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
    say(f"Removed {len(removed)} of them.")
