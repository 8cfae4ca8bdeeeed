"""What the one port answers: the websocket, the registry, files and pages, health and metrics."""

import gzip
from collections.abc import Iterator, Mapping
from functools import cache
from urllib.parse import urlsplit

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Route, WebSocketRoute
from starlette.websockets import WebSocket

from disco_py.aggregator.access import OPERATOR
from disco_py.aggregator.connection import Connection
from disco_py.aggregator.host import TaskHost
from disco_py.aggregator.pages import Pages
from disco_py.export.layout import is_export_file
from disco_py.task.registry import registry_json
from disco_py.web import PUBLIC_FILES, assets

MAX_STRANGERS = 512  # websockets that have not shown a token yet


class App:
    def __init__(self, hosts: Mapping[str, TaskHost], base: str) -> None:
        self.hosts, self.base = hosts, base
        self.connections: set[Connection] = set()
        self.registry = CollectorRegistry()
        self.registry.register(_Gauges(hosts))
        self.starlette = Starlette(
            routes=[
                WebSocketRoute("/ws", self.websocket),
                Route("/health", self.health),
                Route("/metrics", self.metrics),
                Route("/tasks.json", self.tasks),
                Route("/tasks/{task}/tokenizer/{name}", self.tokenizer),
                Route("/tasks/{task}/base/{name}", self.pretrained),
                Route("/tasks/{task}/model/{name}", self.model),
                Route("/tasks/{task}/web/", self.web),
                Route("/tasks/{task}/web/{name}", self.web),
                *Pages(self._host, self._operated).routes,
            ]
        )

    async def websocket(self, socket: WebSocket) -> None:
        origin = socket.headers.get("origin")  # browsers send one, and it must be a page of ours
        ours = (socket.headers.get("host"), urlsplit(self.base).netloc)
        foreign = origin is not None and origin.partition("://")[2] not in ours
        if foreign or sum(c.host is None for c in self.connections) >= MAX_STRANGERS:
            await socket.send_denial_response(Response(status_code=403 if foreign else 503))
            return
        self.connections.add(connection := Connection(socket, self.hosts))
        try:
            await connection.run()
        finally:
            self.connections.remove(connection)

    async def health(self, request: Request) -> Response:
        failed = any(host.error for host in self.hosts.values())
        return JSONResponse({"status": "failed" if failed else "ok"}, 503 if failed else 200)

    async def metrics(self, request: Request) -> Response:
        self._require_operator(request)
        return Response(generate_latest(self.registry), media_type=CONTENT_TYPE_LATEST)

    async def tasks(self, request: Request) -> Response:
        return JSONResponse(registry_json([self.hosts[id].task for id in self._opened(request)]))

    async def tokenizer(self, request: Request) -> Response:
        content = self._host(request).folder.tokenizer.files.get(request.path_params["name"])
        if content is None:
            raise HTTPException(404)
        if "gzip" not in request.headers.get("accept-encoding", ""):
            return Response(content, media_type="application/json")
        return Response(_gzip(content), 200, {"Content-Encoding": "gzip"}, "application/json")

    async def pretrained(self, request: Request) -> Response:
        path = self._host(request).folder.base.get(request.path_params["name"])
        if path is None:
            raise HTTPException(404)
        return FileResponse(path)  # which answers requests for a range

    async def model(self, request: Request) -> Response:
        return _output(self._host(request), "model", request.path_params["name"])

    async def web(self, request: Request) -> Response:
        name = request.path_params.get("name", "index.html")
        if name in PUBLIC_FILES:  # the page itself, which then sends the token in its fragment
            return FileResponse(assets("export") / name)
        if not is_export_file(name):
            raise HTTPException(404)
        return _output(self._host(request), "web", name)

    def _opened(self, request: Request) -> dict[str, str]:
        """The tasks that the request's token opens, each with the name of its invitation."""
        grants = {id: host.access.grant(_token(request)) for id, host in self.hosts.items()}
        names = {id: grant.name for id, grant in grants.items() if grant}
        if not names:
            raise HTTPException(401, "This needs an invitation.", {"WWW-Authenticate": "Bearer"})
        return dict.fromkeys(self.hosts, OPERATOR) if OPERATOR in names.values() else names

    def _host(self, request: Request) -> TaskHost:
        if request.path_params["task"] not in self._opened(request):
            raise HTTPException(404)
        return self.hosts[request.path_params["task"]]

    def _operated(self, request: Request) -> TaskHost:
        self._require_operator(request)
        return self._host(request)

    def _require_operator(self, request: Request) -> None:
        if OPERATOR not in self._opened(request).values():
            raise HTTPException(403, "This needs the operator's token.")


class _Gauges(Collector):
    def __init__(self, hosts: Mapping[str, TaskHost]) -> None:
        self.hosts = hosts

    def collect(self) -> Iterator[Metric]:
        families: dict[str, GaugeMetricFamily | CounterMetricFamily] = {}
        for id, host in self.hosts.items():
            last = host.folder.metrics[-1].model_dump() if host.folder.metrics else {}
            for kind, name, text, value in (
                (GaugeMetricFamily, "round", "Rounds finished", host.status.round),
                (GaugeMetricFamily, "participants", "Participants present", host.status.present),
                (GaugeMetricFamily, "failed", "1 after an error", host.error is not None),
                (CounterMetricFamily, "received_bytes", "From participants", host.bytes_up),
                (CounterMetricFamily, "sent_bytes", "To participants", host.bytes_down),
                *(
                    (GaugeMetricFamily, f"last_{name}", "Of the last round", last.get(name))
                    for name in ("train_loss", "held_out_loss", "tokens_per_second", "seconds")
                ),
            ):
                family = families.setdefault(name, kind(f"disco_{name}", text, labels=["task"]))
                if value is not None:
                    family.add_metric([id], value)
        yield from families.values()


def _output(host: TaskHost, folder: str, name: str) -> Response:
    if host.status.phase != "done":
        raise HTTPException(404, "The run has not finished yet.")
    files = {path.name: path for path in (host.folder.path / folder).glob("*") if path.is_file()}
    if name not in files:
        raise HTTPException(404)
    return FileResponse(files[name])


def _token(request: Request) -> str:
    return request.headers.get("authorization", "").removeprefix("Bearer ")


@cache
def _gzip(content: bytes) -> bytes:
    return gzip.compress(content, 6)
