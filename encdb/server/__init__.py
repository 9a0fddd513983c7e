"""The keyless server. `serve` runs it; `encdb.server.app.create_app` is the ASGI application alone."""

import logging
import os
import secrets
import signal
import socket
import ssl
import sys
import threading
from typing import Any

from encdb.errors import StorageError
from encdb.extras import needs
from encdb.paths import StrPath
from encdb.storage import Location
from encdb.storage.remote import is_loopback

DEFAULT_PORT = 8470
# Past this many connections, requests get a 503, which clients retry.
MAX_CONNECTIONS = 1000
SHUTDOWN_SECONDS = 30


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise StorageError(f"cannot listen on {host} port {port}: {error.strerror}") from None
    # Accepted sockets inherit this. Without it a reply's body waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _check_transport(host: str, port: int, tls_cert: StrPath | None, tls_key: StrPath | None, allow_http: bool) -> None:
    if not 0 <= port <= 65535:
        raise ValueError(f"a port is 0 to 65535, not {port}")
    if tls_cert is not None:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(tls_cert, tls_key, password="")
        except OSError as error:
            raise ValueError(f"cannot load the TLS certificate {tls_cert} with its unencrypted key: {error}") from None
    elif tls_key is not None:
        raise ValueError("a TLS key needs its certificate")
    elif not allow_http and not is_loopback(host):
        raise ValueError(
            f"on {host} tokens would cross the network in clear; give a TLS certificate and key, or allow plain HTTP "
            "if a proxy in front provides TLS"
        )


def serve(
    location: Location,
    *,
    host: str = "127.0.0.1",
    port: int = DEFAULT_PORT,
    token: str | None = None,
    read_token: str | None = None,
    tls_cert: StrPath | None = None,
    tls_key: StrPath | None = None,
    allow_http: bool = False,
    access_log: bool = False,
    **options: Any,
) -> None:
    """Serve the database at a path or s3:// URL until SIGINT or SIGTERM, then finish the requests under way.

    The tokens default to `ENCDB_TOKEN` and `ENCDB_READ_TOKEN`. One that is unset is generated, and printed to
    standard error with the URL. Port 0 picks a free one. `options` are those of `create_app`: `create` to start with
    no database, `model` for scrambled images, `cache_bytes`, and the store's own.
    """
    with needs("server", "serving a database"):
        import uvicorn

        from encdb.server.app import create_app

    _check_transport(host, port, tls_cert, tls_key, allow_http)
    given = {"ENCDB_TOKEN": token, "ENCDB_READ_TOKEN": read_token}
    tokens = {name: (value or os.environ.get(name, "")).strip() for name, value in given.items()}
    generated = {name: secrets.token_hex(24) for name, value in tokens.items() if not value}
    token, read_token = (tokens | generated).values()
    with _listen(host, port) as listener:
        config = uvicorn.Config(
            create_app(location, token=token, read_token=read_token, **options),
            ssl_certfile=tls_cert,
            ssl_keyfile=tls_key,
            http="h11",  # httptools is quicker, but under uvicorn it takes headers of any size
            ws="none",
            lifespan="on",
            log_config=None,
            access_log=False,
            server_header=False,
            date_header=False,
            limit_concurrency=MAX_CONNECTIONS,
            timeout_keep_alive=75,
            timeout_graceful_shutdown=SHUTDOWN_SECONDS,
        )
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
        logging.getLogger("encdb.server").setLevel(logging.INFO if access_log else logging.WARNING)
        server = uvicorn.Server(config)
        # uvicorn raises the signal again once it has stopped. Its own handler takes that, so that we return.
        stops = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        previous = {stop: signal.signal(stop, server.handle_exit) for stop in stops}
        try:
            for name, value in generated.items():
                print(f"{name}={value}", file=sys.stderr)
            url = f"http{'s' if tls_cert else ''}://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
            print(f"Serving {location} at {url}", file=sys.stderr, flush=True)
            server.run(sockets=[listener])
        finally:
            for stop, handler in previous.items():
                signal.signal(stop, handler)
