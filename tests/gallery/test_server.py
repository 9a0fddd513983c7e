import json
from contextlib import closing
from http.client import HTTPConnection

import numpy as np
import pytest

import encdb
from encdb.gallery.views import Views
from tests.browser import serving
from tests.photos import Swatch


def ask(gallery, path, body=None, method="POST", **headers):
    """The status, the headers and the body."""
    headers = {"Authorization": f"Bearer {gallery.token}"} | {name.replace("_", "-"): headers[name] for name in headers}
    with closing(HTTPConnection(*gallery.server_address, timeout=120)) as connection:
        connection.request(method, path, body if isinstance(body, bytes) else json.dumps(body or {}), headers)
        reply = connection.getresponse()
        return reply.status, reply.headers, reply.read()


def test_it_listens_on_loopback_with_a_new_token_each_time(gallery, db):
    with serving(db) as other:
        assert gallery.socket.getsockname()[0] == "127.0.0.1"
        assert ask(gallery, "/api/about", Authorization=f"Bearer {other.token}")[0] == 401


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": ""}, 401),
        ({"Authorization": "Bearer é"}, 401),
        ({"Host": "gallery.example"}, 403),
        ({"Origin": "http://gallery.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_every_view_needs_the_token_and_the_gallerys_own_host_and_origin(gallery, db, headers, status):
    for view in (name for name in vars(Views) if not name.startswith("_")):
        found, _, body = ask(gallery, f"/api/{view}", {"id": "copy.tif"}, **headers)
        assert found == status and json.loads(body).keys() == {"error"}
    assert "copy.tif" in db


def test_the_address_given_to_the_browser_works_once(gallery):
    ticket = {"Authorization": "Bearer " + gallery.one_time_url().partition("#")[2]}
    assert json.loads(ask(gallery, "/api/about", **ticket)[2])["token"] == gallery.token
    assert ask(gallery, "/api/about", **ticket)[0] == 401


@pytest.mark.parametrize(
    ("method", "path", "body", "status"),
    [
        ("GET", "/", b"", 200),
        ("GET", "/../server.py", b"", 404),
        ("GET", "/api/about", b"", 404),
        ("POST", "/api/_record", {"id": "copy.tif"}, 404),
        ("POST", "/api/original", {"id": "copy.tif"}, 200),
        ("POST", "/api/original", {"id": "absent"}, 404),
        ("POST", "/api/browse", b"not JSON", 400),
        ("POST", "/api/browse", b"[" * 50_000, 400),
        ("POST", "/api/browse", {"filter": 7}, 400),
        ("POST", "/api/search", {"image": "bm90IGEgcGhvdG8=", "filter": ""}, 400),
        ("POST", "/api/tiles", {"ids": ["copy.tif"] * 201}, 400),
    ],
    ids=range(11),
)
def test_bad_requests_are_refused_and_no_reply_may_be_cached(gallery, method, path, body, status):
    found, headers, _ = ask(gallery, path, body, method)
    assert (found, headers["Cache-Control"]) == (status, "no-store")
    assert "default-src 'none'" in headers["Content-Security-Policy"]


def test_a_huge_request_is_refused_unread(gallery):
    assert ask(gallery, "/api/search", b"", Content_Length=str(1 << 40))[0] == 413


def test_a_search_grant_sees_no_picture_and_deletes_nothing(db):
    with encdb.open(db.location, db.grant("search"), extractor=Swatch()) as granted, serving(granted) as gallery:
        tiles = json.loads(ask(gallery, "/api/tiles", {"ids": ["copy.tif", "deleted since"]})[2])["tiles"]
        assert [(each["id"], each["picture"]) for each in tiles] == [("copy.tif", None)]
        assert not json.loads(ask(gallery, "/api/details", {"id": "copy.tif"})[2])["downloadable"]
        assert [ask(gallery, f"/api/{view}", {"id": "copy.tif"})[0] for view in ("original", "delete")] == [403, 403]


def test_a_read_only_gallery_deletes_nothing_for_the_owner_either(db):
    with serving(db) as gallery:
        assert ask(gallery, "/api/delete", {"id": "copy.tif"})[0] == 403


def test_large_integer_ids_survive(make_db):
    db = make_db(dim=2)
    db.insert([2**62, 2**62 + 1], np.eye(2))
    assert Views(db, False).similar(str(2**62), "")["ids"] == [str(2**62 + 1)]
