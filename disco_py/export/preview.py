"""Serving an export, with the headers that let it use threads."""

import logging
import socket
from contextlib import suppress
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.staticfiles import StaticFiles

from disco_py.errors import DiscoError
from disco_py.export.layout import is_export, is_export_file
from disco_py.files import PathLike
from disco_py.web import PAGE_HEADERS, PortTakenError, listen

log = logging.getLogger(__name__)

DEFAULT_PORT = 8000


def preview(folder: PathLike, host: str = "127.0.0.1", port: int = DEFAULT_PORT) -> None:
    """Serve the export in `folder` until Ctrl-C. If the default port is taken, use the next."""
    app = _app(Path(folder))
    with _listen(host, port) as listener, suppress(KeyboardInterrupt):
        name = {"0.0.0.0": "localhost", "::": "localhost"}.get(host, host)
        name = f"[{name}]" if ":" in name else name
        log.info("Open http://%s:%d/ (Ctrl-C stops)", name, listener.getsockname()[1])
        config = uvicorn.Config(
            app,
            headers=list(PAGE_HEADERS.items()),
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="critical",
            timeout_graceful_shutdown=1,
        )
        uvicorn.Server(config).run([listener])


def _app(folder: Path) -> Starlette:
    if not is_export(folder):
        inside = [*folder.glob("web/model.json"), *folder.glob("*/web/model.json")]
        hint = f"Did you mean {inside[0].parent}?" if inside else "Make one with `disco export`."
        raise DiscoError(f"{folder} is not an export. {hint}")
    static = StaticFiles(directory=folder)

    async def file(request: Request) -> Response:
        name = request.path_params.get("name", "index.html")
        # Whatever else the user keeps in the folder is not ours to publish.
        if not is_export_file(name):
            return PlainTextResponse("Not Found", 404)
        return await static.get_response(name, request.scope)

    return Starlette(routes=[Route("/", file), Route("/{name}", file)])


def _listen(host: str, port: int) -> socket.socket:
    if port == DEFAULT_PORT:
        for candidate in range(port, port + 100):
            with suppress(PortTakenError):
                return listen(host, candidate)
    return listen(host, port)
