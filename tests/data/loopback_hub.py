"""A server on loopback that answers as the Hub's documentation says the Hub does."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

ROUTE = re.compile(r"(?:/api)?/datasets/([^/]+/[^/]+)/(revision|tree|resolve)/([^/]+)/?(.*)")


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.heads, self.commits = {}, {}
        self.token = None  # if set, files are gated
        self.faults = []  # for the next requests: a status, "drop", "cut", or None for no fault
        self.page_size = 1000
        self.requests = self.bytes_sent = 0
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, name, files, card=None):
        commit = hashlib.sha1(f"{name} {len(self.commits)}".encode()).hexdigest()
        self.heads[name], self.commits[commit] = commit, (files, card)
        return commit

    def handle_error(self, request, client_address):
        """A client that has what it needs may hang up."""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        hub.requests += 1
        self.fault = hub.faults.pop(0) if hub.faults else None
        if self.fault == "drop":
            self.close_connection = True
        elif isinstance(self.fault, int):
            self.reply(self.fault, headers={"RateLimit": '"api";r=0;t=0'})
        elif url.path.startswith("/cdn/"):
            _, _, commit, path = url.path.split("/", 3)
            self.send_range(hub.commits[commit][0][unquote(path)])
        else:
            self.route(*ROUTE.fullmatch(url.path).groups(), parse_qs(url.query))

    def route(self, name, kind, revision, path, query):
        hub = self.server
        if name not in hub.heads:
            return self.reply(401, headers={"X-Error-Code": "RepoNotFound"})
        commit = hub.heads[name] if revision == "main" else revision
        if commit not in hub.commits:
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        files, card = hub.commits[commit]
        if kind == "revision":
            return self.reply(200, json.dumps({"sha": commit, "cardData": card}).encode())
        if kind == "tree":
            start = int(query.get("cursor", [0])[0])
            end = start + hub.page_size
            listed = [
                {"type": "file", "path": p, "size": len(files[p])} for p in [*files][start:end]
            ]
            link = f'<{hub.url}/api/datasets/{name}/tree/{commit}?cursor={end}>; rel="next"'
            return self.reply(
                200, json.dumps(listed).encode(), {"Link": link} if end < len(files) else {}
            )
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.reply(401, headers={"X-Error-Code": "GatedRepo"})
        return self.reply(302, headers={"Location": f"{hub.url}/cdn/{commit}/{path}"})

    def send_range(self, content):
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        span = {"Content-Range": f"bytes {first}-{last}/{len(content)}"}
        self.reply(206, content[first : last + 1], span)

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.fault == "cut":
            body, self.close_connection = body[: len(body) // 2], True
        self.server.bytes_sent += len(body)
        self.wfile.write(body)
