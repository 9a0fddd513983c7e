import socket
import sys
from pathlib import Path

import pytest

import encdb
from encdb.storage import connect
from encdb.storage.remote import is_loopback


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    monkeypatch.setattr(socket, "create_connection", lambda *_, **__: pytest.fail("a connection was attempted"))


@pytest.mark.parametrize(
    "location",
    [
        "ftp://127.0.0.1/db",
        Path("http://127.0.0.1/db"),
        "http://",
        "http://127.0.0.1:port",
        "http://user:hunter2@127.0.0.1",
        "http://127.0.0.1/?token=hunter2",
    ],
)
def test_bad_urls_are_refused_without_being_quoted(location):
    with pytest.raises(ValueError) as raised:
        connect(location, create=True, token="t" * 16)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize("token", ["two words", "line\r\nX-Header: 1", "pässword"])
def test_a_token_cannot_break_out_of_its_header(token):
    with pytest.raises(ValueError, match="token") as raised:
        connect("http://127.0.0.1:1", token=token)
    assert token not in str(raised.value)


def test_a_server_needs_a_token():
    with pytest.raises(encdb.AccessError, match="ENCDB_TOKEN"):
        connect("http://127.0.0.1:1")


def test_a_folder_takes_no_options_but_none(tmp_path):
    with pytest.raises(TypeError, match="token"):
        connect(tmp_path, create=True, token="t" * 16)
    connect(tmp_path, create=True, token=None).close()


def test_s3_names_its_extra(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("encdb.storage.s3")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(encdb.MissingExtraError, match=r"\[s3\]"):
        connect("s3://bucket/db")


def test_what_counts_as_this_machine():
    assert all(map(is_loopback, ["127.0.0.1", "127.8.0.1", "::1", "localhost", "LocalHost"]))
    assert not any(map(is_loopback, ["", "0.0.0.0", "::", "192.0.2.1", "localhost.example", "127.0.0.1.example"]))
