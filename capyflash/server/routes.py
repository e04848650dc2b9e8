"""The routes."""

import time
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, TypeVar

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from capyflash.errors import RequestError
from capyflash.frontend.fields import invalid, quoted
from capyflash.frontend.prepare import Frontend
from capyflash.server import jobs
from capyflash.server.body import Body
from capyflash.server.exchange import Exchange
from capyflash.server.health import health_response
from capyflash.server.page.document import page_response
from capyflash.server.protocols.base import Context, Json, Protocol
from capyflash.server.protocols.chat import CHAT
from capyflash.server.protocols.completions import COMPLETIONS, UNVERSIONED_COMPLETIONS
from capyflash.server.protocols.llama_server import COMPLETION, INFILL
from capyflash.server.protocols.messages import MESSAGES
from capyflash.server.protocols.responses import RESPONSES, MissingHistoryError
from capyflash.server.service import Service, service_of
from capyflash.server.store import StoredResponse

T = TypeVar("T")

router = APIRouter()


@router.post("/v1/chat/completions")
async def chat_completions(request: Request) -> Response:
    return await _generate(request, CHAT)


@router.post("/v1/completions")
async def completions(request: Request) -> Response:
    return await _generate(request, COMPLETIONS)


@router.post("/completions")
async def unversioned_completions(request: Request) -> Response:
    return await _generate(request, UNVERSIONED_COMPLETIONS)


@router.post("/completion")
async def completion(request: Request) -> Response:
    return await _generate(request, COMPLETION)


@router.post("/infill")
async def infill(request: Request) -> Response:
    return await _generate(request, INFILL)


@router.post("/v1/responses")
async def responses(request: Request) -> Response:
    return await _generate(request, RESPONSES)


@router.post("/v1/messages")
async def messages(request: Request) -> Response:
    return await _generate(request, MESSAGES)


@router.post("/v1/messages/count_tokens")
async def count_message_tokens(request: Request) -> Response:
    return JSONResponse({"input_tokens": await _translate(request, MESSAGES, jobs.count_tokens)})


@router.post("/v1/responses/input_tokens")
async def count_response_tokens(request: Request) -> Response:
    count = await _translate(request, RESPONSES, jobs.count_tokens)
    return JSONResponse({"object": "response.input_tokens", "input_tokens": count})


@router.post("/v1/responses/compact")
async def compact_response() -> Response:
    problem = "compaction is not supported; ask for a summary in an ordinary request"
    raise RequestError(problem, "compaction_not_supported")


@router.post("/v1/responses/{response_id}/cancel")
async def cancel_response(request: Request, response_id: str) -> Response:
    _stored(request, response_id)
    problem = "only background responses can be cancelled; to stop another, close its connection"
    raise RequestError(problem, "background_not_supported")


@router.get("/v1/responses/{response_id}")
async def get_response(request: Request, response_id: str) -> Response:
    if request.query_params.get("stream") == "true":
        raise invalid("stream", "is not supported for a stored response")
    return _encoded(_stored(request, response_id).response)


@router.delete("/v1/responses/{response_id}")
async def delete_response(request: Request, response_id: str) -> Response:
    _stored(request, response_id)
    service_of(request).store.delete(response_id)
    return JSONResponse({"id": response_id, "object": "response.deleted", "deleted": True})


@router.get("/v1/responses/{response_id}/input_items")
async def list_input_items(request: Request, response_id: str) -> Response:
    items = _stored(request, response_id).items
    body = Body([b'{"items":', items, b"}"], len(items))
    query = dict(request.query_params)
    return _encoded(await service_of(request).workers.run(jobs.list_items, body, query))


@router.post("/apply-template")
async def apply_template(request: Request) -> Response:
    return _encoded(await _translate(request, CHAT, jobs.apply_template))


@router.post("/tokenize")
async def tokenize(request: Request) -> Response:
    return await _convert(request, jobs.tokenize)


@router.post("/detokenize")
async def detokenize(request: Request) -> Response:
    return await _convert(request, jobs.detokenize)


@router.get("/v1/models")
async def list_models(request: Request) -> Response:
    model = _model(service_of(request))
    paging = {"has_more": False, "first_id": model["id"], "last_id": model["id"]}
    return JSONResponse({"object": "list", "data": [model], **paging})


@router.get("/v1/models/{model_id:path}")
async def get_model(request: Request, model_id: str) -> Response:
    service = service_of(request)
    if service.settings.model_id is not None and model_id != service.model_id:
        problem = f"{quoted(model_id)} is not served here; use {service.model_id!r}"
        raise invalid("model", problem, "model_not_found")
    return JSONResponse(_model(service))


@router.api_route("/health", methods=["GET", "HEAD"])
async def health(request: Request) -> Response:
    return health_response(request.app.state.service)


@router.post("/unload")
async def unload(request: Request) -> Response:
    started = time.monotonic()
    await service_of(request).manager.unload()
    return JSONResponse({"engine": "unloaded", "seconds": time.monotonic() - started})


@router.post("/load")
async def load(request: Request) -> Response:
    started = time.monotonic()
    async with service_of(request).manager.using():
        return JSONResponse({"engine": "loaded", "seconds": time.monotonic() - started})


@router.get("/props")
async def props(request: Request) -> Response:
    service = service_of(request)
    core, policy = service.manager.core, service.frontend.policy
    defaults = policy.defaults
    params = msgspec.structs.asdict(service.frontend.default_sampling())
    params |= {"seed": -1 if defaults.seed is None else defaults.seed}
    params |= {"max_tokens": defaults.max_new or -1, "n_predict": defaults.max_new or -1}
    return JSONResponse(
        {
            "default_generation_settings": {"n_ctx": core.max_context, "params": params},
            "total_slots": core.settings.max_concurrency,
            "model_alias": service.model_id,
            "model_path": core.settings.model,
            "chat_template": service.frontend.files.template,
            "modalities": {"vision": policy.vision, "audio": False},
            "is_sleeping": not service.manager.loaded,
            "build_info": f"capyflash {service.settings.version}",
        }
    )


@router.get("/version")
async def version(request: Request) -> Response:
    return JSONResponse({"version": service_of(request).settings.version})


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    return Response(generate_latest(request.app.state.ledger), media_type=CONTENT_TYPE_LATEST)


@router.api_route("/", methods=["GET", "HEAD"])
async def chat_page() -> Response:
    return page_response()


async def _generate(request: Request, protocol: Protocol) -> Response:
    request.scope["record"].generates = True
    batch = await _translate(request, protocol, jobs.prepare)
    for notice in batch.notices:
        request.scope["notice_once"](notice)
    return Exchange(service_of(request), protocol, batch)


async def _translate(
    request: Request, protocol: Protocol, job: Callable[[Frontend, Any, Protocol, Context], T]
) -> T:
    service = service_of(request)
    context, store = _context(service), service.store
    try:
        async with service.receiver.receive(request) as body:
            try:
                return await service.workers.run(job, body, protocol, context)
            except MissingHistoryError as missing:
                previous, lists = (
                    store.get(missing.response_id),
                    store.lists_holding(missing.item_ids),
                )
            context = replace(context, previous=previous, item_lists=lists)
            return await service.workers.run(job, body, protocol, context)
    except RequestError as error:
        raise protocol.respelled(error) from None


async def _convert(request: Request, job: Callable[[Frontend, Any, Context], bytes]) -> Response:
    service = service_of(request)
    async with service.receiver.receive(request) as body:
        return _encoded(await service.workers.run(job, body, _context(service)))


def _context(service: Service) -> Context:
    is_named = service.settings.model_id is not None
    return Context(service.model_id, service.manager.core.max_context, demands_model_id=is_named)


def _stored(request: Request, response_id: str) -> StoredResponse:
    stored = service_of(request).store.get(response_id)
    if stored is None:
        raise invalid("response_id", f"{quoted(response_id)} is not stored", "response_not_found")
    return stored


def _encoded(json: bytes) -> Response:
    return Response(json, media_type="application/json")


def _model(service: Service) -> Json:
    """With the fields of both OpenAI and Anthropic, and each client's name for the context."""
    context = service.manager.core.max_context
    return {
        "id": service.model_id,
        "object": "model",
        "type": "model",
        "display_name": service.model_id,
        "created": service.started,
        "created_at": datetime.fromtimestamp(service.started, UTC).isoformat(),
        "owned_by": "capyflash",
        "max_model_len": context,
        "context_window": context,
        "context_length": context,
        "meta": {"n_ctx": context},
    }
