"""Keep the `reports` folder in step with `results.duckdb`."""

from pathlib import Path

from filelock import FileLock

from wsi_assets.plan.study import Plan
from wsi_assets.reports.site import write_site
from wsi_assets.store.queries import open_results


def write_report(plan: Plan) -> Path:
    """Return the front page. Files that would not change are left alone."""
    folder = plan.study.folder / "reports"
    with FileLock(plan.store / "locks" / "reports.lock"), open_results(plan.study.folder) as database:
        write_site(database, plan.study.folder, folder, inboxes=list(plan.study.inboxes))
    return folder / "index.html"
