"""Turn what parsers and codecs raise for a damaged file into a status. A disk's or network's error is never one."""

import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from wsi_assets.errors import Status, UnusableSlideError

MALFORMED = (ValueError, TypeError, AttributeError, LookupError, ArithmeticError, SyntaxError, EOFError, struct.error)
"""What follows from metadata that holds a null, a zero or text where something else belongs."""


@contextmanager
def parsing() -> Iterator[None]:
    try:
        yield
    except MALFORMED as error:
        raise _damaged(error) from error


@contextmanager
def decoding() -> Iterator[None]:
    """As `parsing`, and for what tifffile, Zarr and their codecs raise besides."""
    try:
        yield
    except (*MALFORMED, RuntimeError, zlib.error) as error:
        raise _damaged(error) from error
    except OSError as error:
        if error.errno:  # That of gzip has no number.
            raise
        raise _damaged(error) from error


def _damaged(error: Exception) -> UnusableSlideError:
    return UnusableSlideError(Status.UNREADABLE, f"The image or its metadata is damaged: {error}")
