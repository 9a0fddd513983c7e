"""Fresh locations on each back end. Every service listens on loopback only."""

import os
import shutil
import uuid
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import count

import pytest

import encdb
from bench.loopback import SeaweedFS, Server
from encdb.storage import connect
from tests.remote.proxy import Proxy


@dataclass
class Place:
    location: str
    options: dict
    cleanup: ExitStack
    server: Server | None = None

    def store(self, **options):
        return self.cleanup.enter_context(closing(connect(self.location, create=True, **self.options | options)))

    def create(self, key, **options):
        return self.cleanup.enter_context(encdb.create(self.location, key, **self.options | options))

    def open(self, key, **options):
        return self.cleanup.enter_context(encdb.open(self.location, key, **self.options | options))

    def host(self, **options):
        return self.cleanup.enter_context(closing(encdb.Host(self.location, **self.options | options)))

    @property
    def url(self):
        return self.options.get("endpoint", self.location)

    def through(self, url):
        """The same place, reached by way of a proxy."""
        if "endpoint" in self.options:
            return replace(self, options=self.options | {"endpoint": url})
        return replace(self, location=url)


@pytest.fixture(autouse=True)
def no_ambient_credentials(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("AWS_", "ENCDB_TOKEN", "ENCDB_READ_TOKEN", "ENCDB_ALLOW", "ENCDB_CA_", "ENCDB_INSTANCE")):
            monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    weed = shutil.which("weed")
    if weed is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("SeaweedFS is not on PATH: see .ci/install-seaweedfs")
    folder = tmp_path_factory.mktemp("seaweedfs")
    with SeaweedFS(weed, folder) as service:
        yield service
    shutil.rmtree(folder)


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def fresh(request, tmp_path, cleanup):
    """Makes an empty place on the named back end."""
    numbers = count()

    def make(backend, *flags, **settings):
        folder = tmp_path / f"place{next(numbers)}"
        if backend == "lmdb":
            return Place(str(folder), {}, cleanup)
        if backend == "http":
            server = cleanup.enter_context(Server(folder, folder.with_suffix(".log"), "--create", *flags, **settings))
            return Place(server.url, {"token": server.token}, cleanup, server)
        service = request.getfixturevalue("seaweed")
        return Place(f"s3://{service.BUCKET}/{uuid.uuid4().hex}/db", service.options, cleanup)

    return make


@pytest.fixture(params=["lmdb", "http", "s3"])
def place(request, fresh):
    return fresh(request.param)


@pytest.fixture(params=["http", "s3"])
def remote(request, fresh):
    return fresh(request.param)


@pytest.fixture
def proxy(remote, cleanup):
    return cleanup.enter_context(closing(Proxy(remote.url)))
