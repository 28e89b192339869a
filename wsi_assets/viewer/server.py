"""The viewer's routes, what each request does, and serving them."""

import os
import signal
import socket
import sys
import threading
import time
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
from wsi_assets.engine.records import signed
from wsi_assets.errors import WsiAssetsError, describe
from wsi_assets.operations.publishing import publish_scores
from wsi_assets.operations.results import lacks_records, warn_of_lag
from wsi_assets.operations.similar import MAPS, entries, scan_bags
from wsi_assets.scoring import NOTICE
from wsi_assets.viewer import heat
from wsi_assets.viewer.describing import (
    LOOK_ALIKES,
    describe_image,
    describe_similar,
    describe_slide,
    review_queue,
    search,
)
from wsi_assets.viewer.lookup import NotFoundError, SlideRef, StudyCache, ViewedSlide, find
from wsi_assets.viewer.reviewing import ReviewRequest, UndoRequest, add_review, undo_review
from wsi_assets.viewer.tiles import HeatLayer, MaskLayer, SlideLayer, Tile, cached_slide, drawn_regions

_KEPT_LAYERS = 16
_Query = TypeVar("_Query", bound=BaseModel)
_AT_ONCE = 4
_MOST_POSTED_BYTES = 1 << 16
_STOPPING_S = 5
_POLL_S = 0.5


class SearchQuery(BaseModel):
    text: str = ""


class SlideQuery(SlideRef, frozen=True):
    experiment: str | None = None
    class_name: str | None = None


class LayerQuery(SlideQuery, frozen=True):
    layer: Literal["slide", "mask", "heat"]
    version: str
    """A page never mixes the tiles of two files, masks or models."""


class TileQuery(LayerQuery, frozen=True):
    level: int = Field(ge=0, le=20)
    column: int = Field(ge=0, lt=1 << 20)
    row: int = Field(ge=0, lt=1 << 20)


class Endpoints:
    """What each request does. They run in threads, and hold the study's lock only while they plan."""

    def __init__(self, study_folder: Path) -> None:
        self._cache, self._heatmaps, self._publishing = StudyCache(study_folder), heat.Heatmaps(), threading.Lock()
        self._layer = lru_cache(_KEPT_LAYERS)(self._find_layer)

    def queue(self, _: SearchQuery) -> Json:
        with self._cache.lock:
            groups = review_queue(self._cache)
        return {"study": self._cache.folder.name, "login": signed()["who"], "notice": NOTICE, "groups": groups}

    def search(self, query: SearchQuery) -> Json:
        with self._cache.lock:
            return search(self._cache, query.text)

    def slide(self, query: SlideQuery) -> Json:
        with self._cache.lock:
            viewed = find(self._cache, query)
            described = describe_slide(self._cache, viewed, query.experiment)
        return described | {"image": describe_image(viewed)}

    def similar(self, ref: SlideRef) -> Json:
        with self._cache.lock:
            ref = find(self._cache, ref).ref
            maps, scans = self._cache.rows(MAPS), scan_bags(self._cache.now)
            look_alikes = self._cache.rows(LOOK_ALIKES, cohort=ref.cohort, slide=ref.slide)
        return describe_similar(ref, list(entries(self._cache.folder, maps, scans)), look_alikes)

    def centre(self, ref: SlideRef) -> Json:
        mask = self._find(ref).mask_layer()
        return {"centre": mask and mask.centre()}

    def annotations(self, ref: SlideRef) -> Json:
        viewed = self._find(ref)
        bounds = cached_slide(viewed.slide_layer().file).bounds
        drawn = drawn_regions(viewed.annotations, bounds, viewed.mask_layer())
        return {"type": "FeatureCollection", "features": list(drawn)}

    def heat(self, query: SlideQuery) -> Json:
        return self._heat_layer(query).as_json()

    def tile(self, query: TileQuery) -> bytes:
        """PNG loses nothing, so a reviewer sees the pixels that the model did."""
        layer = self._layer(LayerQuery(**query.model_dump()))
        pixels = layer.tile(Tile(query.level, query.column, query.row))
        order = cv2.COLOR_RGB2BGR if pixels.shape[2] == 3 else cv2.COLOR_RGBA2BGRA
        return cv2.imencode(".png", cv2.cvtColor(pixels, order))[1].tobytes()

    def review(self, new: ReviewRequest) -> Json:
        with self._cache.lock:
            return {"review": add_review(self._cache, new)}

    def undo(self, request: UndoRequest) -> Json:
        undo_review(self._cache, request)
        return {"review": request.review}

    def publish(self) -> None:
        """Bring the reviews in SQL up to date. They are safe already, so a fault is only told."""
        try:
            with self._publishing:
                if lacks_records(self._cache.folder):
                    publish_scores(self._cache.folder)
        except (WsiAssetsError, OSError) as error:
            warn_of_lag(error)

    def close(self) -> None:
        self._heatmaps.close()

    def _find(self, ref: SlideRef) -> ViewedSlide:
        with self._cache.lock:
            return find(self._cache, ref)

    def _heat_layer(self, query: SlideQuery) -> HeatLayer:
        with self._cache.lock:
            wanted = find(self._cache, query), query.experiment or "", query.class_name
            if layer := heat.recorded(*wanted):
                return layer
            heatmap = heat.planned(self._cache, *wanted)
        return self._heatmaps.layer(heatmap)

    def _find_layer(self, name: LayerQuery) -> SlideLayer | MaskLayer | HeatLayer:
        layer: SlideLayer | MaskLayer | HeatLayer | None
        if name.layer == "heat":
            layer = self._heat_layer(name)
        else:
            layer = self._find(name).slide_layer() if name.layer == "slide" else self._find(name).mask_layer()
        if layer is None or layer.version != name.version:
            raise NotFoundError("That layer has changed since the page was loaded. Load it again.")
        return layer


def serve(study_folder: Path, listener: socket.socket) -> None:
    """Serve until stopped. No request is logged, since an address holds a slide's id, and may hold the token."""
    settings = uvicorn.Config(
        build_app(study_folder), log_level="warning", ws="none", timeout_graceful_shutdown=_STOPPING_S
    )
    with suppress(KeyboardInterrupt):
        uvicorn.Server(settings).run([listener])


def build_app(study_folder: Path) -> Starlette:
    endpoints = Endpoints(study_folder)

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        yield
        endpoints.close()

    routes = [
        _get_route("/api/queue", SearchQuery, endpoints.queue),
        _get_route("/api/slides", SearchQuery, endpoints.search),
        _get_route("/api/slide", SlideQuery, endpoints.slide),
        _get_route("/api/similar", SlideRef, endpoints.similar, at_once=1),
        _get_route("/api/centre", SlideRef, endpoints.centre),
        _get_route("/api/annotations", SlideRef, endpoints.annotations),
        _get_route("/api/heat", SlideQuery, endpoints.heat, at_once=1),
        _get_route("/tiles/{layer}/{level}/{column}/{row}.png", TileQuery, endpoints.tile),
        _post_route("/api/reviews", ReviewRequest, endpoints.review, then=endpoints.publish),
        _post_route("/api/undo", UndoRequest, endpoints.undo, then=endpoints.publish),
        Mount("/leaflet", StaticFiles(directory=leaflet.BASE_DIR)),
        Mount("/", StaticFiles(packages=[(__package__, "static")], html=True)),
    ]
    return Starlette(
        routes=routes,
        middleware=[Middleware(Guard, token_of(study_folder))],
        exception_handlers=dict.fromkeys((WsiAssetsError, OSError, ValidationError), _in_plain_words),
        lifespan=lifespan,
    )


def _get_route(
    path: str, kind: type[_Query], answer: Callable[[_Query], Json | bytes], *, at_once: int = _AT_ONCE
) -> Route:
    turns = Semaphore(at_once)

    async def respond(request: Request) -> Response:
        query = kind.model_validate({**request.query_params, **request.path_params})
        async with turns:
            if await request.is_disconnected():  # The reviewer has panned on, or gone to the next slide.
                return Response(status_code=204)
            content = await to_thread.run_sync(answer, query, abandon_on_cancel=True)
        return Response(content, media_type="image/png") if isinstance(content, bytes) else JSONResponse(content)

    return Route(path, respond)


def _post_route(path: str, kind: type[_Query], answer: Callable[[_Query], Json], *, then: Callable[[], None]) -> Route:
    async def respond(request: Request) -> Response:
        if request.headers.get("content-type") != "application/json":  # No form on another site can send that.
            return PlainTextResponse("Send JSON.", 415)
        if int(request.headers.get("content-length", _MOST_POSTED_BYTES)) >= _MOST_POSTED_BYTES:
            return PlainTextResponse(f"State a length, of under {_MOST_POSTED_BYTES} bytes.", 413)
        content = await to_thread.run_sync(answer, kind.model_validate_json(await request.body()))
        return JSONResponse(content, background=BackgroundTask(then))

    return Route(path, respond, methods=["POST"])


def _in_plain_words(_: Request, error: Exception) -> Response:
    if isinstance(error, ValidationError):
        faults = (f"{'.'.join(map(str, one['loc'])) or 'The request'}: {one['msg']}." for one in error.errors())
        return PlainTextResponse(" ".join(faults), 400)
    return PlainTextResponse(describe(error), 404 if isinstance(error, NotFoundError) else 409)


def _follow(parent: int) -> None:
    """End when `ui` does, which starts this module with a study and a listening socket."""
    while os.getppid() == parent:
        time.sleep(_POLL_S)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    folder, descriptor, parent = sys.argv[1:]
    threading.Thread(target=_follow, args=[int(parent)], daemon=True).start()
    serve(Path(folder), socket.socket(fileno=int(descriptor)))
