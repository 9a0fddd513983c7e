"""`encdb serve` as its clients and its operator see it."""

import datetime
import http.client
import ipaddress
import multiprocessing
import os
import re
import signal
import socket
import threading
from contextlib import closing, suppress

import psutil
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ed25519
from hypothesis import given, settings
from hypothesis import strategies as st

import encdb
import encdb.server
from encdb.storage import connect, remote, wire
from tests.storage.blocks import commit, contents, make_blocks
from tests.storage.test_wire import messages

READS = {"root": "GET", "list": "GET", "read": "POST", "search": "POST", "extract": "POST"}
WRITES = dict.fromkeys(["turn", "renew", "stage", "commit", "end", "compact"], "POST")


@pytest.fixture
def served(fresh):
    return fresh("http", "--access-log")


def ask(server, method, path, body=None, token=None, **headers):
    if token is not None:
        headers["Authorization"] = f"Bearer {token}"
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=20)) as connection:
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        return response.status, response.read()


def raw_status(server, *chunks):
    with socket.create_connection(("127.0.0.1", server.port), timeout=20) as connection:
        with suppress(ConnectionError):
            for chunk in chunks:
                connection.sendall(chunk)
        return int(connection.recv(12).split()[1])


def test_it_listens_on_loopback_and_health_needs_no_token(served):
    assert ask(served.server, "GET", "/health") == (200, b"ok\n")
    listening = psutil.Process(served.server.process.pid).net_connections()
    assert {each.laddr.ip for each in listening} == {"127.0.0.1"}


def test_missing_and_wrong_tokens_get_nothing_and_the_read_token_cannot_write(served):
    server, store = served.server, served.store()
    root = commit(store, blocks := make_blocks(2))
    valid = wire.encode(wire.Commit(bytes(16), 0, b"", b"", b"", b"".join(blocks), wire.tag(root), b"forged"))
    for route, method in (READS | WRITES).items():
        for token in (None, "", "x" * 32, server.token[:-1], server.token + "0", "é"):
            assert ask(server, method, f"/v1/{route}", valid, token)[0] == 401
        if route in WRITES:
            assert ask(server, method, f"/v1/{route}", valid, server.read_token)[0] == 403
    reader = served.store(token=server.read_token)
    for forbidden in (lambda: commit(reader), reader.compact, served.store(token="x" * 32).root):
        with pytest.raises(encdb.AccessError):
            forbidden()
    assert (reader.root(), contents(reader)) == (root, blocks)
    assert ask(server, "POST", "/v1/commit", valid, server.token)[0] == 200
    assert reader.root() == b"forged"


def test_malformed_requests_get_a_4xx_and_change_nothing(served):
    server = served.server
    root = commit(served.store(), blocks := make_blocks(2))
    routes = {"read": wire.Read, "search": None, "extract": None, "stage": wire.Part, "commit": wire.Commit}

    @settings(max_examples=200)
    @given(st.sampled_from(list(routes)), st.binary() | messages)
    def check(route, message):
        body = message if isinstance(message, bytes) else wire.encode(message)
        status, _ = ask(server, "POST", f"/v1/{route}", body, server.token)
        assert 400 <= status < 500 or (status == 200 and type(message) is routes[route])

    check()
    assert ask(server, "GET", "/v1/commit", None, server.token)[0] == 405
    assert ask(server, "GET", "/v1/../../etc/passwd", None, server.token)[0] == 404
    assert raw_status(server, b"\x16\x03\x01 not http\r\n\r\n") == 400
    assert raw_status(server, b"POST /v1/read HTTP/1.1\r\nHost: a\r\nContent-Length: -1\r\n\r\n") == 400
    assert (served.store().root(), contents(served.store())) == (root, blocks)


def test_oversized_requests_are_refused_before_they_are_sent_in_full(served):
    server = served.server
    start = f"POST /v1/%s HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {server.token}\r\n".encode()
    assert raw_status(server, start % b"commit", b"Content-Length: %d\r\n\r\n" % (wire.MAX_BODY_BYTES + 1)) == 413
    chunks = [b"100000\r\n" + bytes(1 << 20) + b"\r\n"] * 3
    assert raw_status(server, start % b"read", b"Transfer-Encoding: chunked\r\n\r\n", *chunks) == 413
    assert raw_status(server, start % b"read", b"X-Long: " + b"a" * 70_000) == 400
    too_many = wire.encode(wire.Read(bytes(32 * (wire.MAX_NAMES + 1))))
    assert ask(server, "POST", "/v1/read", too_many, server.token)[0] == 400
    assert ask(server, "GET", "/health")[0] == 200


def test_the_log_holds_no_token(served):
    server = served.server
    commit(served.store())
    ask(server, "GET", f"/v1/root?token={server.token}", token=server.read_token + "x")
    ask(server, "GET", f"/{server.token}")
    raw_status(server, server.token.encode() + b"\r\n\r\n")
    log = server.log.read_text()
    assert "commit 200" in log and "root 401" in log
    assert server.token not in log and server.read_token not in log


def test_unset_tokens_are_generated_and_shown(fresh, monkeypatch):
    place = fresh("http", env={"ENCDB_TOKEN": "", "ENCDB_READ_TOKEN": ""})
    shown = dict(re.findall(r"(ENCDB_\w+)=(\w+)", place.server.log.read_text()))
    assert ask(place.server, "GET", "/v1/root", token="")[0] == 401
    monkeypatch.setenv("ENCDB_READ_TOKEN", shown["ENCDB_READ_TOKEN"])
    with pytest.raises(encdb.AccessError):
        commit(place.store(token=None))
    monkeypatch.setenv("ENCDB_TOKEN", shown["ENCDB_TOKEN"])
    assert commit(place.store(token=None)) == place.store(token=None).root()


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_the_request_under_way_finish(served, stop):
    server = served.server
    body = wire.encode(wire.Commit(bytes(16), 0, b"", b"", b"", b"", wire.tag(None), b"last"))
    head = f"POST /v1/commit HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {server.token}\r\nExpect: 100-continue\r\n"
    idle = served.store()
    idle.root()
    with socket.create_connection(("127.0.0.1", server.port), timeout=20) as connection:
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode())
        assert b" 100 " in connection.recv(1000)
        server.process.send_signal(stop)
        threading.Timer(0.4, connection.sendall, [body]).start()
        assert b" 200 " in connection.recv(1000)
    assert server.process.wait(20) == 0
    assert "Traceback" not in server.log.read_text()
    with pytest.raises(encdb.StorageError, match="cannot reach"):
        served.store(retries=0).root()
    server.start()
    assert idle.root() == b"last"


@pytest.fixture
def certificate(tmp_path):
    key, name = ed25519.Ed25519PrivateKey.generate(), x509.Name.from_rfc4514_string("CN=test")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    pem = serialization.Encoding.PEM
    (tmp_path / "cert.pem").write_bytes(builder.add_extension(address, False).sign(key, None).public_bytes(pem))
    (tmp_path / "key.pem").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return str(tmp_path / "cert.pem"), str(tmp_path / "key.pem")


def test_tls_is_verified(fresh, certificate):
    place = fresh("http", "--tls-cert", certificate[0], "--tls-key", certificate[1])
    assert place.location.startswith("https://")
    with pytest.raises(encdb.StorageError, match="not trusted"):
        place.store().root()
    store = place.store(ca_file=certificate[0])
    commit(store, blocks := make_blocks(3, 1 << 20))
    assert contents(store) == blocks


def test_a_client_sends_no_token_in_clear_to_another_machine(served, monkeypatch):
    monkeypatch.setattr(remote, "is_loopback", lambda host: False)
    with pytest.raises(ValueError, match="in clear"):
        served.store()
    assert served.store(allow_http=True).root() is None


def test_a_server_takes_no_token_in_clear_from_another_machine(tmp_path, monkeypatch):
    monkeypatch.setattr(encdb.server, "is_loopback", lambda host: False)
    with pytest.raises(ValueError, match="in clear"):
        encdb.server.serve(tmp_path / "db", port=0)


@pytest.mark.parametrize(
    "options",
    [
        {"token": "short"},
        {"token": "t" * 16, "read_token": "t" * 16},
        {"port": 70_000},
        {"tls_key": "key.pem"},
        {"tls_cert": "absent.pem"},
        {"model": "absent"},
    ],
)
def test_bad_settings_are_refused_before_anything_is_made(tmp_path, options):
    with pytest.raises(ValueError):
        encdb.server.serve(tmp_path / "db", create=True, **{"port": 0, **options})
    assert os.listdir(tmp_path) == []


def test_a_missing_database_and_a_port_in_use_are_named(tmp_path):
    with pytest.raises(encdb.DatabaseNotFoundError):
        encdb.server.serve(tmp_path / "db", port=0)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(encdb.StorageError, match="in use"):
        encdb.server.serve(tmp_path / "db", create=True, port=taken.getsockname()[1])


def test_writing_within_a_write_is_refused_rather_than_waited_for(served):
    with served.store().write(), pytest.raises(encdb.BusyError):
        commit(served.store())


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_uses_connections_of_its_own(served):
    with closing(connect(served.location, **served.options)) as store:
        commit(store, blocks := make_blocks(50))

        def read_all():
            assert all(store.read([name]) == [block] for name, block in blocks.items())

        child = multiprocessing.get_context("fork").Process(target=read_all)
        child.start()
        read_all()
        child.join(30)
        assert child.exitcode == 0
