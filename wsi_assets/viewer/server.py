"""The viewer's routes, and serving them."""

import socket
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import TypeVar

import uvicorn
from anyio import Semaphore, to_thread
from pydantic import BaseModel, ValidationError
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from xstatic.pkg import leaflet

from wsi_assets.access import Guard, token_of
from wsi_assets.errors import WsiAssetsError, describe
from wsi_assets.store.small_files import Json
from wsi_assets.viewer.answers import Answers, Search, Shown, TileName
from wsi_assets.viewer.reviewing import NewReview, Undoing
from wsi_assets.viewer.specimens import NotFoundError, Place

_Asked = TypeVar("_Asked", bound=BaseModel)
_AT_ONCE = 4
_MOST_POSTED_BYTES = 1 << 16
_STOPPING_S = 5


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
