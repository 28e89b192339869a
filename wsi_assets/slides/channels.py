"""Whether three separate channels are red, green and blue, and in which order, by their names and display colours."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from wsi_assets.doubts import Doubt
from wsi_assets.errors import Status, UnusableSlideError

RGB = ["FF0000", "00FF00", "0000FF"]
_COLOUR = re.compile(r"(?<![a-z])(red|green|blue|[rgb])(?![a-z])", re.IGNORECASE)
_MARKER = re.compile(
    r"(?<![a-z])(dna|draq|syto[x]?|cd ?\d+|(?:cyto)?keratin|pan-?ck|ki-?67|foxp3|pd-?l?1|vimentin|a?sma"
    r"|ha?ematoxylin|eosin|dab|residual)(?![a-z])",
    re.IGNORECASE,
)


class Channel(NamedTuple):
    name: str = ""
    colour: str = ""
    """As RRGGBB."""


def named_order(channels: Sequence[Channel]) -> list[int] | None:
    """Return where red, green and blue are stored, if the names say so."""
    # The last one counts, as a name may begin with that of block B.
    initials = [(_COLOUR.findall(channel.name) or [" "])[-1][0].lower() for channel in channels]
    return [initials.index(initial) for initial in "rgb"] if sorted(initials) == sorted("rgb") else None


def rgb_order(channels: Sequence[Channel]) -> tuple[list[int], dict[str, str]]:
    """Return where red, green and blue are stored, and any doubt that they are those."""
    stored = [0, 1, 2]
    if len(channels) != len(stored):
        return stored, {}
    names, colours = [channel.name for channel in channels], [channel.colour for channel in channels]
    # A brightfield scan may be named after its one antibody or its two stains, but then every channel is.
    if len({found[1].lower() for name in names if (found := _MARKER.search(name))}) > 1:
        reason = f"Its channels, {', '.join(names)}, are markers or separated stains. Only RGB or grey is supported."
        raise UnusableSlideError(Status.UNSUPPORTED, reason)
    if order := named_order(channels):
        return order, {}
    order = [colours.index(colour) for colour in RGB] if sorted(colours) == sorted(RGB) else stored
    if len({re.sub(r"[\W\d_]", "", name).lower() for name in names} - {""}) > 1:
        fault = f"named {', '.join(names)}"
    elif len(set(colours) - {""}) > 1 and colours != RGB:
        fault = f"shown in the colours {', '.join(colours)}"
    else:
        return order, {}
    read_as = ", ".join(("red", "green", "blue")[order.index(at)] for at in stored)
    message = f"Its channels are {fault}, and are read as {read_as}. If it is not brightfield, leave it out."
    return order, {Doubt.CHANNELS_IN_DOUBT: message}
