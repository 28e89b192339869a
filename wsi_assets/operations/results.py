"""Find a study's results without planning it, and tell whether they lack something that is in the records."""

import logging
from pathlib import Path

from wsi_assets.engine.layout import DATABASE, STORE_FORMAT, format_of, store_of
from wsi_assets.engine.queries import Stamps, is_of_another_release, read_stamps
from wsi_assets.engine.records import Record
from wsi_assets.errors import WsiAssetsError, describe
from wsi_assets.study import study_folder


def results_folder(path: Path) -> Path:
    """Return the study's folder, once its database has today's tables and all that is in the records."""
    folder = study_folder(path)
    is_old = format_of(store_of(folder)) < STORE_FORMAT
    try:
        if is_old or lacks_records(folder):
            from wsi_assets.operations.opening import open_live_study  # Slow to import.

            open_live_study(folder)
    except (WsiAssetsError, OSError) as error:  # Its tables can be read all the same.
        warn_of_lag(error)
    return folder


def stamps_of_records(store: Path) -> Stamps:
    """Say how long the records are now. That a model has been used is in no table."""
    deployments = sum(entry["action"] != "use" for entry in Record(store, "deployments").entries())
    events = deployments, len(Record(store, "reviews").entries()), len(Record(store, "audit").entries())
    return {"audit_log": " ".join(map(str, events)), "score_log": str(Record(store, "scores").size())}


def lacks_records(folder: Path) -> bool:
    """A database that is absent or cannot be read is left to `run`."""
    stamps = read_stamps(folder)
    return is_of_another_release(folder) or (
        "slides" in stamps and not stamps_of_records(store_of(folder)).items() <= stamps.items()
    )


def warn_of_lag(error: Exception) -> None:
    message = "%s may lack the latest scores, deployments or reviews, and cannot be renewed. %s"
    logging.getLogger(__name__).warning(message, DATABASE, describe(error))
