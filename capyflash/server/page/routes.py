"""Routes that only the page calls. They are no public interface, and change with the page."""

import time
from dataclasses import asdict
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from capyflash.frontend.fields import JsonObject, validate
from capyflash.frontend.prepare import Frontend
from capyflash.server.page.document import file_response
from capyflash.server.service import Service, service_of

router = APIRouter()


class _Markdown(JsonObject):
    text: str


@router.get("/static/{name}")
async def static_file(name: str) -> Response:
    return file_response(name)


@router.get("/page/status")
async def status(request: Request) -> Response:
    """An open page asks every few seconds, so this never fails, logs or loads the model."""
    service: Service | None = request.app.state.service
    facts = {"state": "loading"} if service is None else _status(service)
    return JSONResponse(facts, headers={"Cache-Control": "no-store"})


@router.post("/page/markdown")
async def markdown(request: Request) -> Response:
    """A worker renders it, because in this process it would compete with the engine's thread."""
    service = service_of(request)
    async with service.receiver.receive(request) as body:
        return Response(await service.workers.run(_render, body), media_type="application/json")


def _render(frontend: Frontend, body: Any) -> bytes:
    from capyflash.server.page.rendering import render  # Most servers never show the page.

    return msgspec.json.encode(render(validate(body, _Markdown).text))


def _status(service: Service) -> dict[str, Any]:
    manager, policy = service.manager, service.frontend.policy
    core = manager.core
    facts = {
        "state": "failed" if not manager.healthy else "ready" if manager.loaded else "unloaded",
        "model": service.model_id,
        "context": core.max_context,
        "max_picture_tokens": policy.max_vision_tokens if policy.vision else 0,
    }
    if facts["state"] != "ready":
        return facts
    load = core.load()
    engine = {
        "seconds": time.monotonic(),
        "running": load.running,
        "waiting": load.waiting,
        "cards": [asdict(card) for card in core.monitor.cards],
        "cache": asdict(core.monitor.cache_use()),
    }
    return facts | {"engine": engine | core.monitor.totals()}
