"""The way from a partition in Dagster's UI to its slide in the viewer.

A link is stored for good, in a history that others may read. So it holds neither a port nor the token: it leads to
Dagster's own server, which sends it on to the viewer that `ui` has started this time.
"""

import os
from typing import Any
from urllib.parse import urlencode

import dagster as dg

from wsi_assets.access import HOST

VIEWER_PORT = "WSI_ASSETS_VIEWER_PORT"
_PATH = "/viewer"


def viewer_link(**place: str) -> dg.MetadataValue[str]:
    return dg.MetadataValue.url(f"{_PATH}#{urlencode(place)}")


def leading_to_the_viewer(web_server: Any) -> type:
    from starlette.responses import PlainTextResponse, RedirectResponse
    from starlette.routing import Route

    port = os.environ.get(VIEWER_PORT)
    absent = PlainTextResponse("No viewer runs beside this UI. Start one with `wsi-assets view`.", 404)

    class WithViewer(web_server):  # type: ignore[misc]
        def build_routes(self) -> list[Any]:
            onwards = RedirectResponse(f"http://{HOST}:{port}/") if port else absent  # The browser keeps the fragment.
            return [Route(_PATH, onwards), *super().build_routes()]

    return WithViewer
