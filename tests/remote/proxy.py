"""An HTTP proxy on loopback that lets a test lose, hold up or alter requests and replies."""

import http.client
import threading
from contextlib import closing
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


@dataclass
class Reply:
    status: int
    body: bytes = b""
    headers: dict = field(default_factory=dict)


@dataclass
class Request:
    method: str
    path: str
    headers: dict
    body: bytes
    port: int

    @property
    def commits(self):
        return self.path == "/v1/commit" or (self.method == "PUT" and self.path.endswith("/head"))

    @property
    def uploads(self):
        return self.path == "/v1/stage" or (self.method == "PUT" and "/packs/" in self.path)

    @property
    def reads_blocks(self):
        return self.path == "/v1/read" or (self.method == "GET" and "/packs/" in self.path)

    @property
    def reads_root(self):
        return self.method == "GET" and self.path.endswith(("/v1/root", "/head"))

    def forward(self):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request(self.method, self.path, self.body, self.headers)
            response = connection.getresponse()
            return Reply(response.status, response.read(), dict(response.getheaders()))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_any(self):
        proxy = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Request(self.command, self.path, dict(self.headers), body, proxy.target)
        proxy.requests.append((request.method, request.path))
        reply = proxy.rule(request)
        if reply is None:
            self.close_connection = True
            return
        self.send_response_only(reply.status)
        for name, value in reply.headers.items():
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(reply.body)))
        self.end_headers()
        self.wfile.write(reply.body)

    do_GET = do_POST = do_PUT = do_DELETE = handle_any


class Proxy(ThreadingHTTPServer):
    """`rule` takes each request and returns a reply, or None to drop the connection."""

    request_queue_size = 256

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target = urlsplit(target).port
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.rule = Request.forward
        self.requests = []
        self.fired = 0
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def on(self, kind, fault, times=1):
        """Apply `fault` to the next `times` requests that have the property `kind`."""
        self.fired = 0
        lock = threading.Lock()

        def rule(request):
            with lock:
                fires = getattr(request, kind) and self.fired < times
                self.fired += fires
            return fault(request) if fires else request.forward()

        self.rule = rule

    def handle_error(self, request, client_address):
        """A client that gave up, or a server that was killed, is what the tests are about."""

    def close(self):
        self.shutdown()
        self.server_close()
