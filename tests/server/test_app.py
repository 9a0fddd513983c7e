"""The ASGI application inside another program, with its waits shortened."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import uvicorn

from encdb.server import app
from encdb.storage import connect
from tests.storage.blocks import commit

TOKEN, LEASE = "t" * 16, 1.0


@pytest.fixture
def port(tmp_path):
    application = app.create_app(tmp_path / "db", token=TOKEN, create=True, lease=LEASE)
    server = uvicorn.Server(uvicorn.Config(application, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        yield listener.getsockname()[1]
        server.should_exit = True
        thread.join()


def test_a_slow_writer_keeps_its_turn(port):
    with closing(connect(f"http://127.0.0.1:{port}", token=TOKEN)) as store, ThreadPoolExecutor(1) as pool:
        with store.write() as transaction:
            waiting = pool.submit(commit, store)
            time.sleep(2.5 * LEASE)
            transaction.commit(b"slow", [])
        assert waiting.result() == store.root()


def test_a_request_that_stalls_is_refused(port, monkeypatch):
    monkeypatch.setattr(app, "STALL", 0.1)
    with socket.create_connection(("127.0.0.1", port), timeout=20) as connection:
        head = f"POST /v1/read HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {TOKEN}\r\nContent-Length: 9\r\n\r\n"
        connection.sendall(head.encode())
        assert b" 408 " in connection.recv(100)


def test_an_unforeseen_error_is_logged_and_reported_without_its_message(port, monkeypatch, caplog):
    secret = "a trapdoor"

    def fail(keeper):
        raise RuntimeError(secret)

    monkeypatch.setattr(app.Keeper, "listing", fail)
    with closing(connect(f"http://127.0.0.1:{port}", token=TOKEN)) as store:
        with pytest.raises(app.StorageError, match="RuntimeError") as raised:
            store.sizes()
        assert store.root() is None
    assert "RuntimeError" in caplog.text and secret not in caplog.text + str(raised.value)
