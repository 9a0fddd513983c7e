"""What crosses the network: no secret, few round trips, and nothing that the key holder takes on trust."""

import base64

import numpy as np
import pytest

import encdb
from bench.loopback import Relay
from encdb.storage import wire
from tests.remote.proxy import Reply
from tests.remote.test_database import DIM, photo, vectors


@pytest.fixture
def subkeys(monkeypatch):
    """The secret keys of every keyring that is derived during the test."""
    found, derive = set(), encdb.Key.keyring

    def keyring(*arguments):
        ring = derive(*arguments)
        found.update([ring.index, ring.records, ring.images, ring.signing])
        return ring

    monkeypatch.setattr(encdb.Key, "keyring", keyring)
    return found


def pieces(secret, width=12):
    """A secret, in parts that are too long to occur by chance, as it is and as it might be written in a header."""
    forms = secret, secret.hex().encode(), base64.b64encode(secret)
    return {form[start : start + width] for form in forms for start in range(0, min(len(form), 96) - width + 1, width)}


def leaks(streams, secrets):
    recording = b"".join(streams)
    return {
        name for name, each in secrets.items() for secret in each if any(piece in recording for piece in pieces(secret))
    }


def test_a_recording_of_all_traffic_holds_no_secret(remote, cleanup, scheme, subkeys, tmp_path):
    master, rows, images = bytes(range(100, 132)), vectors(1500), [photo(0), photo(1)]
    key, ids = encdb.Key.from_bytes(master), [f"planted-identifier-{row}" for row in range(1500)]
    relay = cleanup.enter_context(Relay(remote.url, record=True))
    place = remote.through(relay.url)
    db = place.create(key, dim=DIM, metric="l2", scheme=scheme)
    db.insert(ids, rows, metadata=[{"planted-field-name": "planted-field-value"}] * 1500)
    db.upsert(ids[:2], rows[:2], images=images)
    db = place.open(key)
    query = vectors(1, seed=9)[0]
    db.search(query, where={"planted-field-name": "planted-field-value"})
    assert db.search(db.trapdoor(rows[1]), k=1)[0].image() == images[1]
    db.delete(ids[-1:])
    db.check()
    db.compact()
    encdb.copy(place.location, tmp_path / "copy", source_options=place.options)

    secrets = {
        "id": [b"planted-identifier"],
        "metadata": [b"planted-field-name", b"planted-field-value"],
        "vector": [row.astype(kind).tobytes() for row in (*rows[:3], query) for kind in ("<f2", "<f4", ">f4", ">f8")],
        "image": [image[200:] for image in images],
        "key": [master],
        "subkey": list(subkeys),
    }
    assert sum(map(len, relay.streams)) > 2 * rows.nbytes
    assert leaks(relay.streams, secrets) == set()
    if scheme != "sealed" and remote.server:
        # The same search does find the index key once a trapdoor is sent, which only `Host` does.
        place.host().search(db.trapdoor(query))
        assert leaks(relay.streams, secrets) == {"subkey"}


def test_round_trips(remote, cleanup, key):
    rows = vectors(20_000)
    remote.create(key, dim=DIM).insert(range(len(rows)), rows)
    relay = cleanup.enter_context(Relay(remote.url))
    db = remote.through(relay.url).open(key)
    relay.take()
    relay.delay = 0.5  # long enough for requests made side by side to overlap on a busy machine
    assert db.search(rows[0], probes=8).ids[0] == 0
    assert relay.take()[0] <= 2
    relay.delay = 0
    db.search(rows[0], probes=8)
    _, requests, size = relay.take()
    assert requests == 1 and size < 1500


@pytest.mark.parametrize("remote", ["http"], indirect=True)
def test_a_host_answers_in_one_small_exchange(remote, cleanup, key):
    db, rows = remote.create(key, dim=128, scheme="lwe"), np.random.default_rng(0).normal(size=(2000, 128))
    db.insert(range(2000), rows)
    relay = cleanup.enter_context(Relay(remote.url))
    trapdoor = db.trapdoor(rows[5])
    assert db.decrypt(remote.through(relay.url).host().search(trapdoor), trapdoor).ids[0] == 5
    _, requests, size = relay.take()
    assert requests == 1 and size < 16_000


def flipping(place):
    def fault(request):
        reply = request.forward()
        body = bytearray(reply.body)
        body[int(place * (len(body) - 1))] ^= 1
        return Reply(reply.status, bytes(body), reply.headers)

    return fault


@pytest.fixture
def filled(remote, key):
    db = remote.create(key, dim=DIM, scheme="aspe")
    db.insert(range(3000), vectors(3000))
    return db


def test_an_altered_block_is_an_integrity_error(remote, proxy, filled, key):
    for place in (0, 0.02, 0.5, 1):
        proxy.on("reads_blocks", None, times=0)
        db = remote.through(proxy.url).open(key)
        proxy.on("reads_blocks", flipping(place), times=1000)
        with pytest.raises(encdb.IntegrityError):
            db.search(vectors(1)[0])


def test_an_altered_root_is_an_integrity_error(remote, proxy, filled, key):
    db = remote.through(proxy.url).open(key)
    filled.delete([0])
    for place in (0, 0.001, 0.01, 0.5, 1):
        proxy.on("reads_root", flipping(place), times=1000)
        with pytest.raises(encdb.IntegrityError):
            len(db)


def test_an_old_root_is_a_rollback(remote, proxy, filled, key):
    seen = []
    proxy.on("reads_root", lambda request: seen.append(request.forward()) or seen[0])
    db = remote.through(proxy.url).open(key)
    db.delete([0])
    proxy.on("reads_root", lambda request: seen[0], times=1000)
    with pytest.raises(encdb.RollbackError):
        len(db)
    with pytest.raises(encdb.RollbackError):
        remote.through(proxy.url).open(key, min_version=filled.version)


@pytest.mark.parametrize("remote", ["http"], indirect=True)
@pytest.mark.parametrize(
    "alter",
    [
        lambda blocks: blocks[::-1],
        lambda blocks: [None] * len(blocks),
        lambda blocks: [block[:-1] for block in blocks],
        lambda blocks: blocks + blocks,
        lambda blocks: [],
    ],
    ids=["swapped", "withheld", "cut", "too many", "none"],
)
def test_other_blocks_than_those_asked_for(remote, proxy, filled, key, alter):
    def fault(request):
        blocks = wire.split_blocks(wire.decode(wire.Blocks, request.forward().body))
        return Reply(200, wire.encode(wire.join_blocks(alter(blocks))))

    db = remote.through(proxy.url).open(key)
    proxy.on("reads_blocks", fault, times=1000)
    with pytest.raises(encdb.IntegrityError):
        db.search(vectors(1)[0])


@pytest.mark.parametrize("remote", ["http"], indirect=True)
def test_an_altered_ranking_is_an_integrity_error(remote, proxy, filled):
    host, trapdoor = remote.through(proxy.url).host(), filled.trapdoor(vectors(1)[0])
    for place in np.linspace(0, 1, 40):
        proxy.rule = flipping(place)
        with pytest.raises(encdb.IntegrityError):
            filled.decrypt(host.search(trapdoor), trapdoor)


@pytest.mark.parametrize("remote", ["http"], indirect=True)
def test_a_servers_error_is_only_ever_text(remote, proxy):
    store = remote.through(proxy.url).store()
    for name in ("SystemExit", "ConflictError"):
        proxy.rule = lambda request, name=name: Reply(400, wire.encode(wire.Failure(name, "a\x1b[2J\nb")))
        with pytest.raises(encdb.StorageError) as raised:
            store.root()
        assert type(raised.value) is encdb.StorageError and str(raised.value).isprintable()
    proxy.requests.clear()
    proxy.rule = lambda request: Reply(307, headers={"Location": f"{proxy.url}/elsewhere"})
    with pytest.raises(encdb.StorageError, match="307"):
        store.root()
    assert proxy.requests == [("GET", "/v1/root")]
    proxy.rule = lambda request: Reply(200, bytes(wire.MAX_ROOT_BYTES + 1))
    with pytest.raises(encdb.IntegrityError):
        store.root()
