"""Keep the `reports` folder in step with `results.duckdb`."""

from pathlib import Path

from filelock import FileLock

from wsi_assets.errors import StudyError
from wsi_assets.plan.study import Plan
from wsi_assets.reports.site import write_site
from wsi_assets.store.queries import open_results

_SIGNATURE = b"<span>wsi-assets</span>"
"""In the front page of every release."""


def write_report(plan: Plan) -> Path:
    """Return the front page. Files that would not change are left alone."""
    folder = front_page(plan).parent
    with FileLock(plan.store / "locks" / "reports.lock"), open_results(plan.study.folder) as database:
        write_site(database, plan.study.folder, folder, inboxes=list(plan.study.inboxes))
    return folder / "index.html"


def front_page(plan: Plan) -> Path:
    """Return where the front page goes, after checking that no page of the user's lies there."""
    page = plan.study.folder / "reports" / "index.html"
    if page.exists() and (text := page.read_bytes()).strip(b"\0") and _SIGNATURE not in text:
        raise StudyError(f"The report would replace {page}, which wsi-assets did not write. Move it.")
    return page
