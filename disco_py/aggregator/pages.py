"""What the participant's page and the dashboard ask for."""

import asyncio
import gzip
import zipfile
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.staticfiles import StaticFiles

from disco_py.aggregator.host import TaskHost
from disco_py.aggregator.worker import Worker
from disco_py.errors import DiscoError
from disco_py.export.layout import MODEL_FILE
from disco_py.files import write_atomic
from disco_py.protocol.frames import CHUNK
from disco_py.web import assets

DOWNLOADS = ("model", "adapter", "web")
MAX_NAMES = 200  # of participants on the dashboard
MAX_ROUNDS = 2000  # of metrics in one answer


class Pages:
    def __init__(
        self, host: Callable[[Request], TaskHost], operated: Callable[[Request], TaskHost]
    ) -> None:
        """Each gives the task that a request names, if its token opens it; or is the operator's."""
        self.host, self.operated = host, operated
        self.jobs: dict[Path, asyncio.Task[None]] = {}
        self.routes = [
            Route("/tasks/{task}/status.json", self.status),
            Route("/tasks/{task}/dashboard.json", self.dashboard),
            Route("/tasks/{task}/weights.bin", self.weights),
            Route("/tasks/{task}/metrics.jsonl", self.metrics),
            Route("/tasks/{task}/{name}.zip", self.archive),
            Route("/tasks/{task}/tab/{name}", self.training_graph),
            Route("/{name:path}", self.static),
        ]

    async def status(self, request: Request) -> Response:
        return JSONResponse(_status(self.host(request)))

    async def dashboard(self, request: Request) -> Response:
        """With the metrics of the rounds after `?after=`."""
        host, after = self.operated(request), request.query_params.get("after", "0")
        if not (after.isdecimal() and len(after) < 10):
            raise HTTPException(400, "after must be the number of a round.")
        rounds = [line for line in host.folder.metrics if line.round > int(after)][:MAX_ROUNDS]
        awaited, invitation = set(host.awaited), host.access.invitation
        members = list(host.coordinator.members.values())  # in one step: another thread changes it
        members.sort(key=lambda member: (member.name not in awaited, member.name))
        return JSONResponse(
            {
                **_status(host),
                "run": host.welcome.run,
                "metrics": [line.model_dump() for line in rounds],
                "members": [
                    {"name": m.name, "synced": m.synced, "awaited": m.name in awaited}
                    for m in members[:MAX_NAMES]
                ],
                "invitation": invitation.url if host.access.grant(invitation.token) else None,
            }
        )

    async def weights(self, request: Request) -> Response:
        """The current global model, as the protocol's vector. Participants hold their own copy."""
        content = self.operated(request).coordinator.model.checkpoint.weights.data.cast("B")

        def chunks() -> Iterator[bytes]:
            return (bytes(content[at : at + CHUNK]) for at in range(0, len(content), CHUNK))

        return StreamingResponse(chunks(), media_type="application/octet-stream")

    async def metrics(self, request: Request) -> Response:
        lines = (f"{line.model_dump_json()}\n" for line in self.operated(request).folder.metrics)
        return Response("".join(lines), media_type="application/jsonl")

    async def archive(self, request: Request) -> Response:
        host, name = self.host(request), request.path_params["name"]
        if name not in _downloads(host):
            raise HTTPException(404, "The run has not finished yet, or has no such folder.")
        source, path = host.folder.path / name, host.folder.state / f"{name}.zip"
        await self._once(
            path, lambda: asyncio.to_thread(_zip, source, path, f"{host.task.id}-{name}")
        )
        return FileResponse(path)

    async def training_graph(self, request: Request) -> Response:
        host = self.host(request)
        folder = host.folder.state / "tab"
        await self._once(folder, lambda: _trace(host, folder))
        return await _file(folder, request.path_params["name"], request)

    async def static(self, request: Request) -> Response:
        name = request.path_params["name"] or "index.html"
        return await _file(assets("aggregator"), name, request)

    async def _once(self, path: Path, make: Callable[[], Awaitable[None]]) -> None:
        """Make `path` when it is first asked for after a start, and again only if that failed."""

        async def job() -> None:
            try:
                await make()
            except (DiscoError, OSError) as error:
                del self.jobs[path]
                reason = error.strerror if isinstance(error, OSError) else str(error)
                raise HTTPException(422, f"The aggregator could not prepare it: {reason}") from None

        if path not in self.jobs:
            self.jobs[path] = asyncio.create_task(job())
        await asyncio.shield(self.jobs[path])


def _status(host: TaskHost) -> dict[str, object]:
    rounds = host.task.federation.rounds
    return {**host.status.model_dump(), "rounds": rounds, "downloads": _downloads(host)}


def _downloads(host: TaskHost) -> list[str]:
    done = host.status.phase == "done"
    return [name for name in DOWNLOADS if done and (host.folder.path / name).is_dir()]


async def _file(folder: Path, name: str, request: Request) -> Response:
    """Compressed, if it lies there in that form too."""
    files = StaticFiles(directory=folder)
    packed = {path.stem for path in folder.glob("*.gz")}
    if name not in packed or "gzip" not in request.headers.get("accept-encoding", ""):
        return await files.get_response(name, request.scope)
    response = await files.get_response(f"{name}.gz", request.scope)
    response.headers.update({"Content-Encoding": "gzip", "Vary": "Accept-Encoding"})
    return response


async def _trace(host: TaskHost, folder: Path) -> None:
    worker = Worker(host.task)  # not the host's own, which a round may be waiting for
    worker.start()
    try:
        await asyncio.to_thread(worker.trace, host.folder.path, folder)
    finally:
        worker.stop()
    write_atomic(folder / f"{MODEL_FILE}.gz", gzip.compress((folder / MODEL_FILE).read_bytes(), 6))


def _zip(folder: Path, path: Path, name: str) -> None:
    with zipfile.ZipFile(path, "w", strict_timestamps=False) as archive:  # weights do not compress
        for file in sorted(filter(Path.is_file, folder.iterdir())):
            archive.write(file, f"{name}/{file.name}")
