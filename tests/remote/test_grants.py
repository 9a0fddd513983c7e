"""Each delegated key, against what it must not do, even in the hands of someone who ignores the API's checks."""

import os
from dataclasses import replace

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

import encdb
from encdb.engine.blocks import Blocks
from encdb.engine.root import Root, seal_root
from tests.remote.test_database import DIM, photo, vectors
from tests.storage.blocks import commit

ROWS, IDS = vectors(3), ["a", "b", "c"]
THUMBNAILS = [b"small a", b"small b", b"small c"]


@pytest.fixture
def place(fresh):
    return fresh("lmdb")


@pytest.fixture
def owner(place, key):
    db = place.create(key, dim=DIM, scheme="aspe")
    db.insert(
        IDS, ROWS, images=[photo(n) for n in range(3)], metadata=[{"n": n} for n in range(3)], thumbnails=THUMBNAILS
    )
    return db


@pytest.fixture(params=["search", "read"])
def grant(request, owner):
    return encdb.Key.from_bytes(owner.grant(request.param).to_bytes())


def ring_of(place, key):
    root = Root.parse(place.store().root(), place.location)
    return key.unlock(root.database, root.check)


def test_a_grant_and_a_read_token_search_a_served_database(fresh, key, tmp_path):
    served = fresh("http")
    db = served.create(key, dim=DIM)
    db.insert(IDS, ROWS, images=[photo(n) for n in range(3)], metadata=[{"n": n} for n in range(3)])
    db.grant("search").save(tmp_path / "search.key")
    user = served.open(encdb.Key.load(tmp_path / "search.key"), token=served.server.read_token)
    (hit,) = user.search(ROWS[1], k=1)
    assert (hit.id, hit.metadata, hit.image(key=db.image_keys([hit.id])[hit.id])) == ("b", {"n": 1}, photo(1))


def test_a_read_grant_opens_everything(place, owner):
    reader = place.open(owner.grant("read"))
    reader.check()
    assert [(record.image(), record.thumbnail()) for record in reader.get_many(IDS)] == [
        (photo(n), THUMBNAILS[n]) for n in range(3)
    ]


def test_a_search_grant_opens_no_image(place, owner, tmp_path):
    user = place.open(owner.grant("search"))
    (hit,) = user.search(ROWS[0], k=1)
    for forbidden in (
        hit.image,
        hit.thumbnail,
        user.get("a").image,
        lambda: user.image_keys(["a"]),
        lambda: user.export(tmp_path / "out"),
    ):
        with pytest.raises(encdb.AccessError):
            forbidden()
    assert not list(tmp_path.glob("out/*"))


def test_nothing_in_a_search_grant_stands_in_for_the_image_key(place, owner):
    ring = ring_of(place, owner.grant("search"))
    for guess in (ring.index, ring.records, ring.check, ring.verify):
        record = place.open(encdb.Key(replace(ring, images=guess))).get("a")
        for key in (None, guess):
            with pytest.raises((encdb.WrongKeyError, encdb.IntegrityError)):
                record.image(key=key)


def test_an_image_key_opens_its_own_image_only(place, owner):
    user, keys = place.open(owner.grant("search")), owner.image_keys(["a"])
    assert list(keys) == ["a"]
    assert user.get("a").image(key=keys["a"]) == photo(0)
    owner.upsert(["a"], ROWS[:1], images=[photo(9)])
    for id in IDS:
        with pytest.raises(encdb.WrongKeyError):
            user.get(id).image(key=keys["a"])


def test_a_grant_holds_no_secret_beyond_its_role(place, owner, key, grant):
    ring, exported = ring_of(place, key), grant.to_bytes()
    assert key.to_bytes() not in exported and ring.signing not in exported
    assert (ring.images in exported) == (grant.role == "read")


def test_a_grant_changes_nothing_and_grants_nothing(place, owner, grant, tmp_path):
    db, version = place.open(grant), owner.version
    for forbidden in (
        lambda: db.insert(["d"], ROWS[:1]),
        lambda: db.upsert(["a"], ROWS[:1]),
        lambda: db.delete(["a"]),
        lambda: db.delete(where={"n": 1}),
        lambda: db.update_metadata(["a"], [{}]),
        lambda: db.rotate(encdb.Key.generate()),
        lambda: db.compact(),
        lambda: db.grant("search"),
        lambda: db.grant("read"),
        lambda: owner.rotate(grant),
        lambda: encdb.create(tmp_path / "new", grant, dim=DIM),
    ):
        with pytest.raises(encdb.AccessError):
            forbidden()
    assert owner.version == version


def test_a_grant_opens_no_other_database_of_its_owner(fresh, key, grant):
    other = fresh("lmdb")
    other.create(key, dim=DIM, scheme="aspe")
    with pytest.raises(encdb.WrongKeyError):
        other.open(grant)


@pytest.mark.parametrize("own_verify_key", [False, True])
def test_a_commit_forged_with_a_grant_is_accepted_by_no_one(place, owner, key, grant, own_verify_key):
    store, ring, signing = place.store(), ring_of(place, grant), os.urandom(32)
    verify = Ed25519PrivateKey.from_private_bytes(signing).public_key().public_bytes_raw()
    forger = replace(ring, signing=signing, verify=verify if own_verify_key else ring.verify)
    blocks, root = Blocks(store, ring.database, ring.index, ring.records), Root.parse(store.root(), place.location)
    shared, private = root.open(blocks, "shared"), root.open(blocks, "private")
    shared["version"] += 1
    user, trapdoor = place.open(grant), owner.trapdoor(ROWS[0])

    commit(store, root=seal_root(forger, blocks, shared, private))
    for use in (
        lambda: len(owner),
        lambda: len(user),
        lambda: place.open(key),
        lambda: place.open(grant),
        lambda: place.host().search(trapdoor),
    ):
        with pytest.raises(encdb.IntegrityError):
            use()
    commit(store, root=seal_root(key.keyring(ring.database, ring.scheme), blocks, shared, private))
    assert len(owner) == 3


@pytest.mark.parametrize("same_master_key", [False, True])
def test_rotation_revokes_grants_and_image_keys(place, owner, key, grant, same_master_key):
    user, image_key = place.open(grant), owner.image_keys(["a"])["a"]
    owner.rotate(key if same_master_key else encdb.Key.generate())
    for use in (
        lambda: user.search(ROWS[0]),
        lambda: place.open(grant),
        lambda: place.open(owner.grant("search")).get("a").image(key=image_key),
    ):
        with pytest.raises(encdb.WrongKeyError):
            use()
    assert place.open(owner.grant("read")).get("a").image() == photo(0)
