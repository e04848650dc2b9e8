"""What the routes work with, once the model has loaded."""

from dataclasses import dataclass

from starlette.requests import Request

from capyflash.errors import RequestError
from capyflash.frontend.prepare import Frontend
from capyflash.server.body import Receiver
from capyflash.server.model_manager import ModelManager
from capyflash.server.records import Ledger
from capyflash.server.settings import ServerSettings
from capyflash.server.store import ResponseStore
from capyflash.server.workers import Workers


@dataclass(frozen=True)
class Service:
    settings: ServerSettings
    model_id: str
    started: int
    manager: ModelManager
    frontend: Frontend
    receiver: Receiver
    workers: Workers
    store: ResponseStore
    ledger: Ledger


def service_of(request: Request) -> Service:
    service: Service | None = request.app.state.service
    if service is None:
        raise RequestError("the model is still loading; try again", "model_loading")
    return service
