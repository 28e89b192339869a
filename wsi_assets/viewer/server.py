"""The viewer's routes, and serving them."""

import socket
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Literal, TypeVar

import cv2
import uvicorn
from anyio import Semaphore, to_thread
from pydantic import BaseModel, Field, ValidationError
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from xstatic.pkg import leaflet

from wsi_assets.access import Guard, token_of
from wsi_assets.drafts import Json
from wsi_assets.errors import WsiAssetsError, describe
from wsi_assets.operations.publishing import publish_scores
from wsi_assets.operations.results import lacks_records, warn_of_lag
from wsi_assets.viewer import describing
from wsi_assets.viewer.describing import Search
from wsi_assets.viewer.heat import Heatmaps
from wsi_assets.viewer.lookup import NotFoundError, SlideQuery, SlideRef, StudyCache, find
from wsi_assets.viewer.reviewing import ReviewRequest, UndoRequest, add_review, undo_review
from wsi_assets.viewer.tiles import HeatLayer, MaskLayer, SlideLayer, Tile

_Query = TypeVar("_Query", bound=BaseModel)
_Answer = Callable[[StudyCache, _Query], Json | bytes]
"""It runs in a thread, and holds the study's lock only while it plans."""
_KEPT_LAYERS = 16
_MOST_POSTED_BYTES = 1 << 16
_STOPPING_S = 5


class LayerQuery(SlideQuery, frozen=True):
    layer: Literal["slide", "mask", "heat"]
    version: str
    """A page never mixes the tiles of two files, masks or models."""


class TileQuery(LayerQuery, frozen=True):
    level: int = Field(ge=0, le=20)
    column: int = Field(ge=0, lt=1 << 20)
    row: int = Field(ge=0, lt=1 << 20)


def serve(study_folder: Path, listener: socket.socket) -> None:
    """Serve until stopped. No request is logged, since an address holds a slide's id, and may hold the token."""
    settings = uvicorn.Config(
        build_app(study_folder), log_level="warning", ws="none", timeout_graceful_shutdown=_STOPPING_S
    )
    with suppress(KeyboardInterrupt):
        uvicorn.Server(settings).run([listener])


def build_app(study_folder: Path) -> Starlette:
    cache, heatmaps, publishing = StudyCache(study_folder), Heatmaps(), threading.Lock()

    @lru_cache(_KEPT_LAYERS)
    def layer_of(name: LayerQuery) -> SlideLayer | MaskLayer | HeatLayer:
        viewed = find(cache, name)
        own = viewed.slide_layer if name.layer == "slide" else viewed.mask_layer
        layer = heatmaps.layer(cache, name) if name.layer == "heat" else own()
        if layer is None or layer.version != name.version:
            raise NotFoundError("That layer has changed since the page was loaded. Load it again.")
        return layer

    def tile(_: StudyCache, query: TileQuery) -> bytes:
        """PNG loses nothing, so a reviewer sees the pixels that the model did."""
        pixels = layer_of(LayerQuery(**query.model_dump())).tile(Tile(query.level, query.column, query.row))
        order = cv2.COLOR_RGB2BGR if pixels.shape[2] == 3 else cv2.COLOR_RGBA2BGRA
        return cv2.imencode(".png", cv2.cvtColor(pixels, order))[1].tobytes()

    def publish() -> None:
        """Bring the reviews in SQL up to date. They are safe already, so a fault is only told."""
        try:
            with publishing:
                if lacks_records(study_folder):
                    publish_scores(study_folder)
        except (WsiAssetsError, OSError) as error:
            warn_of_lag(error)

    def get(path: str, kind: type[_Query], answer: _Answer[_Query], *, at_once: int = 4) -> Route:
        turns = Semaphore(at_once)

        async def respond(request: Request) -> Response:
            query = kind.model_validate({**request.query_params, **request.path_params})
            async with turns:
                if await request.is_disconnected():  # The reviewer has panned on, or gone to the next slide.
                    return Response(status_code=204)
                content = await to_thread.run_sync(answer, cache, query, abandon_on_cancel=True)
            return Response(content, media_type="image/png") if isinstance(content, bytes) else JSONResponse(content)

        return Route(path, respond)

    def post(path: str, kind: type[_Query], answer: _Answer[_Query]) -> Route:
        async def respond(request: Request) -> Response:
            if request.headers.get("content-type") != "application/json":  # No form on another site can send that.
                return PlainTextResponse("Send JSON.", 415)
            if int(request.headers.get("content-length", _MOST_POSTED_BYTES)) >= _MOST_POSTED_BYTES:
                return PlainTextResponse(f"State a length, of under {_MOST_POSTED_BYTES} bytes.", 413)
            content = await to_thread.run_sync(answer, cache, kind.model_validate_json(await request.body()))
            return JSONResponse(content, background=BackgroundTask(publish))

        return Route(path, respond, methods=["POST"])

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        yield
        heatmaps.close()

    routes = [
        get("/api/queue", Search, describing.queue),
        get("/api/slides", Search, describing.slides),
        get("/api/reviews", Search, describing.reviews),
        get("/api/slide", SlideQuery, describing.slide),
        get("/api/similar", SlideRef, describing.similar, at_once=1),
        get("/api/centre", SlideRef, describing.centre),
        get("/api/annotations", SlideRef, describing.annotations),
        get("/api/heat", SlideQuery, lambda cache, query: heatmaps.layer(cache, query).as_json(), at_once=1),
        get("/tiles/{layer}/{level}/{column}/{row}.png", TileQuery, tile),
        post("/api/reviews", ReviewRequest, add_review),
        post("/api/undo", UndoRequest, undo_review),
        Mount("/leaflet", StaticFiles(directory=leaflet.BASE_DIR)),
        Mount("/", StaticFiles(packages=[(__package__, "static")], html=True)),
    ]
    return Starlette(
        routes=routes,
        middleware=[Middleware(Guard, token_of(study_folder))],
        exception_handlers=dict.fromkeys((WsiAssetsError, OSError, ValidationError), _in_plain_words),
        lifespan=lifespan,
    )


def _in_plain_words(_: Request, error: Exception) -> Response:
    if isinstance(error, ValidationError):
        faults = (f"{'.'.join(map(str, one['loc'])) or 'The request'}: {one['msg']}." for one in error.errors())
        return PlainTextResponse(" ".join(faults), 400)
    return PlainTextResponse(describe(error), 404 if isinstance(error, NotFoundError) else 409)
