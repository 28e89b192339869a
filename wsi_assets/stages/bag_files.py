"""Turn what goes wrong with a bag that was already found usable into a failure that a later run can cure."""

from collections.abc import Iterator
from contextlib import contextmanager

from wsi_assets.errors import UnusableSlideError, WsiAssetsError


@contextmanager
def reading_bags() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise WsiAssetsError(f"A bag is unreachable ({error}). Restore it, or remove its row from the sheet.") from None
    except UnusableSlideError as error:
        raise WsiAssetsError(f"A bag changed during the run. {error} Run again.") from None
