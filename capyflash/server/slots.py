"""The routes that list, save, restore and erase kept chats."""

import asyncio
import os
from contextlib import AbstractAsyncContextManager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from capyflash.errors import EngineError, RequestError, SettingsError
from capyflash.frontend.fields import invalid
from capyflash.server import jobs
from capyflash.server.protocols.base import Json
from capyflash.server.service import service_of

if TYPE_CHECKING:
    from capyflash.engine.core import Core

router = APIRouter()


@router.get("/slots")
async def list_slots(request: Request) -> Response:
    """Dashboards poll this, so it neither loads the model nor keeps it loaded."""
    manager = service_of(request).manager
    try:
        slots = await asyncio.to_thread(manager.core.slots) if manager.loaded else []
    except EngineError:
        if manager.loaded:
            raise
        slots = []
    return JSONResponse([asdict(slot) for slot in slots])


@router.post("/slots/{slot_id}")
async def act_on_slot(request: Request, slot_id: str) -> Response:
    if not (slot_id.isdecimal() and len(slot_id) < 10):
        raise invalid("id_slot", "must be a number from GET /slots", "invalid_slot")
    slot, action = int(slot_id), request.query_params.get("action")
    if action == "erase":
        async with _engine(request, action) as core:
            result = {"n_erased": await asyncio.to_thread(core.erase_slot, slot)}
    elif action in ("save", "restore"):
        result = await _transfer(request, slot, action)
    else:
        raise invalid("action", "must be save, restore or erase", "invalid_action")
    return JSONResponse({"id_slot": slot} | result)


def make_slot_folder(folder: str) -> None:
    try:
        os.makedirs(folder, mode=0o700, exist_ok=True)
    except OSError as error:
        problem = f"cannot use --slot-save-path {folder}: {error.strerror}"
        raise SettingsError(f"{problem}; choose another folder") from None


def _engine(request: Request, action: str) -> AbstractAsyncContextManager["Core"]:
    manager = service_of(request).manager
    if not manager.loaded and action != "restore":
        raise invalid("id_slot", "names no chat while the model is unloaded", "invalid_slot")
    return manager.using()


async def _transfer(request: Request, slot: int, action: str) -> Json:
    service = service_of(request)
    folder = service.manager.core.settings.slot_save_path
    if folder is None:
        problem = "slots cannot be saved or restored; start the server with --slot-save-path"
        raise RequestError(problem, "slot_persistence_disabled")
    async with service.receiver.receive(request) as body:
        name, digest = await service.workers.run(jobs.slot_file, body)
    path = Path(folder, name)
    if action == "save":  # It renames its file into place, so a link is replaced, not followed.
        async with _engine(request, action) as core:
            done = await asyncio.to_thread(core.save_slot, slot, path, digest)
        counts = {"n_saved": done.tokens, "n_written": done.bytes}
    elif os.path.islink(path) or not os.path.isfile(path):
        raise invalid(
            "filename", "names no ordinary file in the slot folder", "slot_restore_failed"
        )
    else:
        async with _engine(request, action) as core:
            done = await asyncio.to_thread(core.restore_slot, slot, path)
        counts = {"n_restored": done.tokens, "n_read": done.bytes}
    timings = {f"{action}_ms": 1000 * done.seconds}
    return {"filename": name, **counts, "session_digest": done.session_digest, "timings": timings}
