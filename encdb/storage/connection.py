"""Requests to `encdb serve`: tokens, TLS, kept-alive connections, retries, and the server's errors as ours."""

import http.client
import os
import re
import select
import ssl
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple
from urllib.parse import quote, urlsplit

from encdb import errors
from encdb.errors import AccessError, DatabaseClosedError, IntegrityError, StorageError
from encdb.storage import wire
from encdb.storage.remote import backoff, check_channel, check_patience, printable

TOKEN = re.compile(r"[!-~]+")
BUSY_STATUSES = {408, 429, 502, 503, 504}
IDLE_CONNECTIONS = 64
# The errors that a server may pass on. ConflictError makes the caller write again, so it is not among them.
_RELAYED: dict[str, type[Exception]] = {
    kind.__name__: kind
    for kind in (
        ValueError,
        TypeError,
        errors.AccessError,
        errors.BusyError,
        errors.DatabaseNotFoundError,
        errors.ExtractorError,
        errors.FormatVersionError,
        errors.ImageError,
        errors.IntegrityError,
        errors.RollbackError,
        errors.StaleTrapdoorError,
        errors.TrapdoorError,
    )
}


class Response(NamedTuple):
    status: int
    body: bytes


class Attempts:
    """How many sendings of one request the server may have acted on."""

    delivered = 0


class Connection:
    """Safe across threads and forks. It follows no redirect and uses no proxy, so a token goes only to `url`."""

    def __init__(
        self,
        url: str,
        *,
        token: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        allow_http: bool | None = None,
        timeout: float = 60.0,
        retries: int = 5,
    ) -> None:
        parts = urlsplit(url)
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise ValueError("the URL of a server takes no user, password or query; pass token= or set ENCDB_TOKEN")
        self._host = check_channel(parts, allow_http)
        check_patience(timeout, retries)
        self.location = url.rstrip("/")
        self.timeout = timeout
        self._retries = retries
        self._port = parts.port or (443 if parts.scheme == "https" else 80)
        self._prefix = quote(parts.path.rstrip("/"), safe="/%") + "/v1/"
        if token is None:
            token = os.environ.get("ENCDB_TOKEN") or os.environ.get("ENCDB_READ_TOKEN")
        if not token:
            raise AccessError(f"{self.location} needs a token: pass token=, or set ENCDB_TOKEN or ENCDB_READ_TOKEN")
        if not TOKEN.fullmatch(token := token.strip()):
            raise ValueError("a token is printable ASCII with no spaces")
        self._headers = {"Authorization": f"Bearer {token}"}
        self._tls = None
        if parts.scheme == "https":
            ca_file = ca_file or os.environ.get("ENCDB_CA_FILE")
            try:
                self._tls = ssl.create_default_context(cafile=ca_file)
            except OSError as error:
                raise ValueError(f"cannot read certificates from {ca_file}: {error}") from None
        self._idle: list[tuple[int, http.client.HTTPConnection]] = []
        self._closed = False

    def _take(self, timeout: float) -> http.client.HTTPConnection:
        while True:
            try:
                pid, connection = self._idle.pop()
            except IndexError:
                break
            # An idle socket with something to read has been closed by the server.
            poll = select.poll()
            poll.register(connection.sock, select.POLLIN)
            if pid == os.getpid() and not poll.poll(0):
                connection.sock.settimeout(timeout)
                return connection
            connection.close()
        if self._tls is None:
            connection = http.client.HTTPConnection(self._host, self._port, timeout=min(timeout, 10))
        else:
            connection = http.client.HTTPSConnection(
                self._host, self._port, timeout=min(timeout, 10), context=self._tls
            )
        try:
            connection.connect()
        except BaseException:
            connection.close()
            raise
        connection.sock.settimeout(timeout)
        return connection

    def _exchange(
        self,
        connection: http.client.HTTPConnection,
        route: str,
        body: bytes | None,
        headers: Mapping[str, str],
        limit: int,
    ) -> Response:
        keep = False
        try:
            connection.request("GET" if body is None else "POST", self._prefix + route, body, headers)
            with connection.getresponse() as response:
                if response.length is None:
                    data = response.read(limit + 1)
                else:
                    data = b"" if response.length > limit else response.read()
                if len(data) > limit or response.length:
                    raise IntegrityError(f"{self.location} sent a reply of more than {limit} bytes")
            keep = connection.sock is not None and not self._closed and len(self._idle) < IDLE_CONNECTIONS
            return Response(response.status, data)
        finally:
            if keep:
                self._idle.append((os.getpid(), connection))
            else:
                connection.close()

    def request(
        self,
        route: str,
        body: bytes | None = None,
        *,
        headers: Mapping[str, str] | None = None,
        limit: int = wire.MAX_BODY_BYTES,
        timeout: float | None = None,
        retry: bool = True,
        attempts: Attempts | None = None,
    ) -> Response:
        """GET, or POST a `body`. Every route may be repeated, so a failure on the way is retried with backoff."""
        if self._closed:
            raise DatabaseClosedError(f"{self.location} is closed")
        if body is not None and len(body) > wire.MAX_BODY_BYTES:
            raise ValueError(f"a request holds at most {wire.MAX_BODY_BYTES >> 20} MiB; send smaller batches")
        sent = {**self._headers, **(headers or {})}
        if body is not None:
            sent["Content-Type"] = wire.MEDIA_TYPE
        for attempt in range(1 + self._retries * retry):
            if attempt:
                time.sleep(backoff(attempt))
            try:
                connection = self._take(timeout or self.timeout)
                if attempts is not None:
                    attempts.delivered += 1
                response = self._exchange(connection, route, body, sent, limit)
            except ssl.SSLCertVerificationError as error:
                raise StorageError(
                    f"the certificate of {self.location} is not trusted ({error.verify_message}); for a private "
                    "authority pass ca_file= or set ENCDB_CA_FILE"
                ) from None
            except (OSError, http.client.HTTPException) as error:
                cause = printable(str(error) or type(error).__name__)
                continue
            if response.status in (200, 204, 304):
                return response
            if response.status not in BUSY_STATUSES:
                if attempts is not None and 400 <= response.status < 500:
                    attempts.delivered -= 1
                raise self._failure(response)
            cause = f"it answered {response.status} {http.HTTPStatus(response.status).phrase}"
        raise StorageError(f"cannot reach {self.location}: {cause}")

    def _failure(self, response: Response) -> Exception:
        try:
            failure = wire.decode(wire.Failure, response.body)
        except wire.WireError:
            return StorageError(f"{self.location} answered with status {response.status}; is it an encdb server?")
        return _RELAYED.get(failure.error, StorageError)(f"{self.location}: {printable(failure.message)}")

    @contextmanager
    def parsing(self) -> Iterator[None]:
        try:
            yield
        except wire.WireError as error:
            raise IntegrityError(f"{self.location} sent a malformed reply: {error}") from None

    def close(self) -> None:
        self._closed = True
        idle, self._idle = self._idle, []
        for _, connection in idle:
            connection.close()

    def __del__(self) -> None:
        if hasattr(self, "_idle"):
            self.close()
