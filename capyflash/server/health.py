"""What `/health` answers."""

from fastapi.responses import JSONResponse

from capyflash.server.service import Service


def health_response(service: Service | None) -> JSONResponse:
    """503 if no request could be answered now. Faults that the server has outlived are counted."""
    if service is None or not service.manager.healthy:
        return _unavailable()
    if failure := service.workers.pool.failure:
        return _unavailable(error=failure)
    # An unloaded server is healthy: it answers any request, only later.
    state = {} if service.manager.loaded else {"engine": "unloaded"}
    counts = {
        "internal_errors": service.ledger.internal_errors,
        "worker_crashes": service.workers.pool.crashes,
        "failed_loads": service.manager.failed_loads,
    }
    return JSONResponse({"status": "ok"} | state | {name: n for name, n in counts.items() if n})


def _unavailable(**details: str) -> JSONResponse:
    return JSONResponse({"status": "unavailable"} | details, 503, {"Retry-After": "2"})
