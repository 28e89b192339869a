"""The viewer's routes, what each request does, and serving them."""

import logging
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
from wsi_assets.engine.layout import DATABASE
from wsi_assets.engine.records import signed
from wsi_assets.errors import WsiAssetsError, describe
from wsi_assets.operations.publishing import publish_scores
from wsi_assets.pipeline.plan.reviews import Reviews
from wsi_assets.scoring import NOTICE
from wsi_assets.viewer import describing, heat, reviewing
from wsi_assets.viewer.describing import review_queue, search
from wsi_assets.viewer.desk import Desk, NotFoundError, Place, Specimen, find
from wsi_assets.viewer.reviewing import NewReview, Undoing
from wsi_assets.viewer.tiles import HeatLayer, MaskLayer, SlideLayer, Tile, drawn_regions, opened

_KEPT_LAYERS = 16
_Asked = TypeVar("_Asked", bound=BaseModel)
_AT_ONCE = 4
_MOST_POSTED_BYTES = 1 << 16
_STOPPING_S = 5
_POLL_S = 0.5


# What each of the viewer's requests does. They run in threads, and hold the desk only while they plan.


class Search(BaseModel):
    text: str = ""


class Shown(Place, frozen=True):
    experiment: str | None = None
    class_name: str | None = None


class LayerName(Shown, frozen=True):
    layer: Literal["slide", "mask", "heat"]
    version: str
    """A page never mixes the tiles of two files, masks or models."""


class TileName(LayerName, frozen=True):
    level: int = Field(ge=0, le=20)
    column: int = Field(ge=0, lt=1 << 20)
    row: int = Field(ge=0, lt=1 << 20)


class Answers:
    def __init__(self, study_folder: Path) -> None:
        self._desk, self._heatmaps, self._publishing = Desk(study_folder), heat.Heatmaps(), threading.Lock()
        self._layer = lru_cache(_KEPT_LAYERS)(self._find_layer)

    def queue(self, _: Search) -> Json:
        with self._desk.turn:
            groups = review_queue(self._desk)
        return {"study": self._desk.folder.name, "login": signed()["who"], "notice": NOTICE, "groups": groups}

    def search(self, asked: Search) -> Json:
        with self._desk.turn:
            return search(self._desk, asked.text)

    def slide(self, asked: Shown) -> Json:
        with self._desk.turn:
            specimen = find(self._desk, asked)
            described = describing.described(self._desk, specimen, asked.experiment)
        return described | {"image": describing.described_image(specimen)}

    def centre(self, place: Place) -> Json:
        mask = describing.mask_layer(self._find(place))
        return {"centre": mask and mask.centre()}

    def annotations(self, place: Place) -> Json:
        specimen = self._find(place)
        bounds = opened(describing.slide_layer(specimen).file).slide.bounds
        return {"type": "FeatureCollection", "features": list(drawn_regions(specimen.annotations, bounds))}

    def heat(self, asked: Shown) -> Json:
        return describing.described_heat(self._heat_layer(asked))

    def tile(self, asked: TileName) -> bytes:
        """PNG loses nothing, so a reviewer sees the pixels that the model did."""
        layer = self._layer(LayerName(**asked.model_dump()))
        pixels = layer.tile(Tile(asked.level, asked.column, asked.row))
        order = cv2.COLOR_RGB2BGR if pixels.shape[2] == 3 else cv2.COLOR_RGBA2BGRA
        return cv2.imencode(".png", cv2.cvtColor(pixels, order))[1].tobytes()

    def review(self, new: reviewing.NewReview) -> Json:
        with self._desk.turn:
            return {"review": reviewing.add_review(self._desk, new)}

    def undo(self, undoing: reviewing.Undoing) -> Json:
        reviewing.undo_review(self._desk, undoing)
        return {"review": undoing.review}

    def publish(self) -> None:
        """Bring the reviews in SQL up to date. They are safe already, so a fault is only told."""
        try:
            with self._publishing:
                if self._is_unpublished():
                    publish_scores(self._desk.folder)
        except (WsiAssetsError, OSError) as error:
            logging.getLogger(__name__).warning("The latest reviews are not in %s yet. %s", DATABASE, describe(error))

    def close(self) -> None:
        self._heatmaps.close()

    def _is_unpublished(self) -> bool:
        with self._desk.turn:
            counted = self._desk.rows("SELECT count(*) + count(undone_at) AS entries FROM reviews")
        return any(row["entries"] != len(Reviews(self._desk.store).entries) for row in counted)

    def _find(self, place: Place) -> Specimen:
        with self._desk.turn:
            return find(self._desk, place)

    def _heat_layer(self, asked: Shown) -> HeatLayer:
        with self._desk.turn:
            wanted = (specimen := find(self._desk, asked)), asked.experiment or "", asked.class_name
            if layer := heat.recorded(*wanted, describing.mask_layer(specimen)):
                return layer
            heatmap = heat.planned(self._desk, *wanted)
        return self._heatmaps.layer(heatmap)

    def _find_layer(self, name: LayerName) -> SlideLayer | MaskLayer | HeatLayer:
        layer: SlideLayer | MaskLayer | HeatLayer | None
        if name.layer == "heat":
            layer = self._heat_layer(name)
        else:
            layer = (describing.slide_layer if name.layer == "slide" else describing.mask_layer)(self._find(name))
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
    answers = Answers(study_folder)

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        threading.Thread(target=answers.publish, daemon=True).start()  # The last viewer may have been killed first.
        yield
        answers.close()

    routes = [
        _getting("/api/queue", Search, answers.queue),
        _getting("/api/slides", Search, answers.search),
        _getting("/api/slide", Shown, answers.slide),
        _getting("/api/centre", Place, answers.centre),
        _getting("/api/annotations", Place, answers.annotations),
        _getting("/api/heat", Shown, answers.heat, at_once=1),
        _getting("/tiles/{layer}/{level}/{column}/{row}.png", TileName, answers.tile),
        _posting("/api/reviews", NewReview, answers.review, then=answers.publish),
        _posting("/api/undo", Undoing, answers.undo, then=answers.publish),
        Mount("/leaflet", StaticFiles(directory=leaflet.BASE_DIR)),
        Mount("/", StaticFiles(packages=[(__package__, "static")], html=True)),
    ]
    return Starlette(
        routes=routes,
        middleware=[Middleware(Guard, token_of(study_folder))],
        exception_handlers=dict.fromkeys((WsiAssetsError, OSError, ValidationError), _in_plain_words),
        lifespan=lifespan,
    )


def _getting(
    path: str, kind: type[_Asked], answer: Callable[[_Asked], Json | bytes], *, at_once: int = _AT_ONCE
) -> Route:
    turns = Semaphore(at_once)

    async def respond(request: Request) -> Response:
        asked = kind.model_validate({**request.query_params, **request.path_params})
        async with turns:
            if await request.is_disconnected():  # The reviewer has panned on, or gone to the next slide.
                return Response(status_code=204)
            content = await to_thread.run_sync(answer, asked, abandon_on_cancel=True)
        return Response(content, media_type="image/png") if isinstance(content, bytes) else JSONResponse(content)

    return Route(path, respond)


def _posting(path: str, kind: type[_Asked], answer: Callable[[_Asked], Json], *, then: Callable[[], None]) -> Route:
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


# The viewer that `ui` starts. It is given a study and a listening socket, and ends when `ui` does.


def _follow(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_POLL_S)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    folder, descriptor, parent = sys.argv[1:]
    threading.Thread(target=_follow, args=[int(parent)], daemon=True).start()
    serve(Path(folder), socket.socket(fileno=int(descriptor)))
