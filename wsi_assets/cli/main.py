"""The `wsi-assets` program: how it starts, and how an error ends it."""

import atexit
import gc
import io
import sys

from wsi_assets.cli.commands import app
from wsi_assets.cli.printing import complain
from wsi_assets.errors import StudyError, WsiAssetsError, describe, is_full_disk


def main() -> None:
    gc.set_threshold(500_000)  # A large plan is many small objects, none of them garbage.
    atexit.register(gc.freeze)  # Nor need they be freed one by one at the end.
    if isinstance(sys.stdout, io.TextIOWrapper):  # Under cron it may not take every letter of a slide's id.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="wsi-assets")
    except Exception as error:
        if not (isinstance(error, WsiAssetsError | OSError) or is_full_disk(error)):
            raise
        complain(f"Error: {describe(error)}")
        sys.exit(2 if isinstance(error, StudyError) else 1)
