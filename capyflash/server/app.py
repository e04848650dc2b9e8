"""The application: the routes behind the gate."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from capyflash.errors import RequestError
from capyflash.server import routes, slots
from capyflash.server.gate import Gate
from capyflash.server.page import routes as page_routes
from capyflash.server.records import Ledger
from capyflash.server.settings import ServerSettings


def create_app(settings: ServerSettings, ledger: Ledger, on_loopback: bool) -> FastAPI:
    """It answers that the model is loading until `state.service` is set."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        seconds = settings.log_stats_interval_ms / 1000
        stats = asyncio.create_task(ledger.log_throughput(seconds)) if seconds else None
        yield
        if stats is not None:
            stats.cancel()

    app = FastAPI(openapi_url=None, redirect_slashes=False, lifespan=lifespan)
    app.state.service = None
    app.state.ledger = ledger
    app.include_router(routes.router)
    app.include_router(slots.router)
    app.include_router(page_routes.router)
    app.add_exception_handler(HTTPException, _no_such_route)
    origins = settings.cors_origins or (("*",) if settings.cors else ())
    app.add_middleware(Gate, ledger, settings.api_key, on_loopback and "*" not in origins, origins)
    if origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "request-id", "retry-after"],
        )
    return app


async def _no_such_route(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException) and error.status_code == 405:
        raise RequestError("this route does not take that method", "method_not_allowed")
    raise RequestError("there is no such route; check the base URL", "not_found")
