"""The gallery's web server.

It hands out decrypted data, so it listens on loopback only and wants a token with each request. The token is not a
cookie, which a browser would send to every other port too. The Host check stops DNS rebinding.
"""

import json
import secrets
import sys
import threading
import webbrowser
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from socketserver import TCPServer
from typing import Any

from encdb.database import Database
from encdb.errors import AccessError, EncdbError, StorageError
from encdb.gallery.views import Views

MAX_REQUEST_BYTES = 256 << 20

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_STATUSES = {
    AccessError: HTTPStatus.FORBIDDEN,
    KeyError: HTTPStatus.NOT_FOUND,
    ValueError: HTTPStatus.BAD_REQUEST,
    TypeError: HTTPStatus.BAD_REQUEST,
    AttributeError: HTTPStatus.BAD_REQUEST,
    RecursionError: HTTPStatus.BAD_REQUEST,
    EncdbError: HTTPStatus.CONFLICT,
    OSError: HTTPStatus.INTERNAL_SERVER_ERROR,
}


class Gallery(ThreadingHTTPServer):
    """Call `serve_forever`, and open `url`. Only a `writable` gallery offers to delete."""

    request_queue_size = 64

    def __init__(self, db: Database, port: int = 0, *, writable: bool = False) -> None:
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise StorageError(f"cannot listen on port {port}: {error.strerror}") from None
        self.views = Views(db, writable)
        self.token = secrets.token_urlsafe(24)
        self.origin = f"http://127.0.0.1:{self.server_address[1]}"
        self.url = f"{self.origin}/#{self.token}"  # a fragment is never sent in a request
        self.hosts = {f"{name}:{self.server_address[1]}" for name in ("127.0.0.1", "localhost")}
        self.pages = {
            f"/{file.name}": file.read_bytes() for file in files("encdb.gallery").joinpath("static").iterdir()
        }
        self._tickets: set[str] = set()

    def server_bind(self) -> None:
        TCPServer.server_bind(self)  # HTTPServer's also asks DNS for this machine's name, which can take seconds

    def one_time_url(self) -> str:
        """An address that the page trades for the token. Other users can read a browser's command line."""
        ticket = secrets.token_urlsafe(24)
        self._tickets.add(ticket)
        return f"{self.origin}/#{ticket}"

    def open_browser(self) -> None:
        threading.Thread(target=webbrowser.open, args=[self.one_time_url()], daemon=True).start()

    def admits(self, token: str) -> bool:
        try:
            self._tickets.remove(token)
        except KeyError:
            return secrets.compare_digest(token.encode(), self.token.encode())
        return True

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    server: Gallery
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 60

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def _send(self, status: HTTPStatus, body: bytes, kind: str) -> None:
        self.send_response(status)
        for name, value in {**_HEADERS, "Content-Type": f"{kind}; charset=utf-8", "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        if status != HTTPStatus.OK:
            self.send_header("Connection", "close")  # the request's body may be unread
        self.end_headers()
        self.wfile.write(body)

    def _refuse(self, status: HTTPStatus, message: str) -> None:
        self._send(status, json.dumps({"error": message}).encode(), "application/json")

    def _is_foreign(self) -> bool:
        host = self.headers.get("Host")
        foreign = host not in self.server.hosts or self.headers.get("Origin", f"http://{host}") != f"http://{host}"
        if foreign:
            self._refuse(HTTPStatus.FORBIDDEN, "the gallery answers only its own page")
        return foreign

    def do_GET(self) -> None:
        """The page itself, which holds nothing of the database."""
        path = "/index.html" if self.path == "/" else self.path
        if self._is_foreign():
            return
        if path in self.server.pages:
            self._send(HTTPStatus.OK, self.server.pages[path], _TYPES[path.rpartition(".")[2]])
        else:
            self._refuse(HTTPStatus.NOT_FOUND, "there is no such page")

    def do_POST(self) -> None:
        name, length = self.path.removeprefix("/api/"), self.headers.get("Content-Length", "")
        if self._is_foreign():
            return
        if not self.server.admits(self.headers.get("Authorization", "").removeprefix("Bearer ")):
            self._refuse(HTTPStatus.UNAUTHORIZED, "open the address that 'encdb ui' printed")
        elif name.startswith("_") or name not in vars(Views):
            self._refuse(HTTPStatus.NOT_FOUND, "there is no such view")
        elif not length.isdecimal():
            self._refuse(HTTPStatus.LENGTH_REQUIRED, "a request needs its Content-Length")
        elif len(length) > 12 or int(length) > MAX_REQUEST_BYTES:
            self._refuse(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"a request may have {MAX_REQUEST_BYTES:,} bytes")
        else:
            self._answer(name, self.rfile.read(int(length)))

    def _answer(self, name: str, body: bytes) -> None:
        try:
            reply = getattr(self.server.views, name)(**json.loads(body))
        except tuple(_STATUSES) as error:
            status = next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
            self._refuse(status, str(error.args[0] if isinstance(error, KeyError) else error))
            return
        if name == "about":
            reply["token"] = self.server.token
        self._send(HTTPStatus.OK, json.dumps(reply).encode(), "application/json")
