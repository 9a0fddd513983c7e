import copy
import errno
import hmac
import json
import os
import pickle
import stat

import pytest

import encdb
from encdb import Key
from encdb.crypto import keyfile
from encdb.crypto.keys import SCHEMES


@pytest.fixture(autouse=True)
def cheap_passphrases(monkeypatch):
    monkeypatch.setattr(keyfile, "COST", {"memory_cost": 64, "iterations": 1, "lanes": 1})


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my.key"


def rewrite(path, **changes):
    fields = json.loads(path.read_text()) | changes
    del fields["checksum"]
    path.write_text(json.dumps(fields | {"checksum": keyfile._checksum(fields)}))


def test_subkeys_differ_by_purpose_database_scheme_and_master(key):
    rings = [each.keyring(bytes([n]) * 16, s) for each in (key, Key.generate()) for n in (0, 1) for s in SCHEMES]
    subkeys = [each for r in rings for each in (r.check, r.index, r.records, r.images, r.signing, r.image_key(b"a"))]
    assert len({*subkeys, key.to_bytes()}) == 6 * len(rings) + 1


def test_a_subkey_is_the_documented_hmac():
    ring = Key.from_bytes(bytes(range(32))).keyring(b"\xab" * 16, "lwe")
    assert ring.index == hmac.digest(bytes(range(32)), b"encdb/1/index/lwe/" + b"ab" * 16, "sha256")


def test_a_key_and_its_ring_are_neither_pickled_copied_nor_printed(key):
    for secret in (key, key.keyring(bytes(16), "sealed")):
        for leak in (pickle.dumps, copy.copy, copy.deepcopy):
            with pytest.raises(TypeError):
                leak(secret)
        assert repr(secret) == str(secret) == f"<{type(secret).__name__}>"


@pytest.mark.parametrize("secret", [b"", b"password", bytes(31), bytes(33), b"ab" * 32, b"\x80", "x" * 32, None, 5])
@pytest.mark.parametrize("make", [Key.from_bytes, Key])
def test_only_32_bytes_make_a_key(make, secret):
    with pytest.raises((ValueError, TypeError)) as error:
        make(secret)
    assert "x" * 32 not in str(error.value)


@pytest.mark.parametrize("role", ["search", "read"])
def test_a_grant_survives_a_file_and_holds_only_its_share(key, path, role):
    ring = key.keyring(bytes(16), "aspe")
    ring.grant(role).save(path, "secret")
    grant = Key.load(path, "secret")
    assert (grant.role, grant.unlock(ring.database, ring.check).records) == (role, ring.records)
    held = [each in grant.to_bytes() for each in (key.to_bytes(), ring.signing, ring.images)]
    assert held == [False, False, role == "read"]


@pytest.mark.parametrize("passphrase", [None, "correct horse", " ", "\udc80"])
def test_a_key_file_is_private_whatever_the_umask(key, path, passphrase):
    umask = os.umask(0)
    try:
        key.save(path, passphrase)
    finally:
        os.umask(umask)
    assert (stat.S_IMODE(path.stat().st_mode), os.listdir(path.parent)) == (0o600, [path.name])
    assert Key.load(path, passphrase).to_bytes() == key.to_bytes()
    assert Key.needs_passphrase(path) == (key.to_bytes().hex() not in path.read_text()) == (passphrase is not None)


def test_passphrases_that_are_wrong_missing_empty_or_composed_otherwise(key, path):
    for bad in ("", b"bytes"):
        with pytest.raises((ValueError, TypeError)):
            key.save(path, bad)
    key.save(path, "caf\u00e9")
    assert Key.load(path, "cafe\u0301").to_bytes() == key.to_bytes()
    for wrong in ("cafe", "", None):
        with pytest.raises(encdb.WrongKeyError):
            Key.load(path, wrong)


@pytest.mark.parametrize("hard_links", [True, False])
def test_a_key_file_never_replaces_anything(key, path, tmp_path, monkeypatch, hard_links):
    def no_links(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    if not hard_links:
        monkeypatch.setattr(os, "link", no_links)
    key.save(path)
    (tmp_path / "dangling").symlink_to(tmp_path / "nowhere")
    for taken in (path, tmp_path / "dangling", tmp_path):
        with pytest.raises(FileExistsError):
            Key.generate().save(taken)
    assert Key.load(path).to_bytes() == key.to_bytes()
    assert sorted(os.listdir(tmp_path)) == ["dangling", path.name]


def test_a_failed_write_leaves_no_file_and_keeps_the_old_one(key, path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    key.save(path, "old")
    monkeypatch.setattr(os, "fsync", full)
    for write in (lambda: key.save(path.with_name("other")), lambda: Key.change_passphrase(path, "old", "new")):
        with pytest.raises(OSError, match="No space"):
            write()
    assert os.listdir(path.parent) == [path.name]
    assert Key.load(path, "old").to_bytes() == key.to_bytes()


def test_changing_a_passphrase_keeps_the_key_and_follows_a_link(key, path, tmp_path):
    key.save(path)
    (tmp_path / "link").symlink_to(path)
    for old, new in ((None, "one"), ("one", "two"), ("two", None)):
        if old:
            with pytest.raises(encdb.WrongKeyError):
                Key.change_passphrase(path, "wrong", new)
        Key.change_passphrase(tmp_path / "link", old, new)
        assert Key.load(path, new).to_bytes() == key.to_bytes()
        assert (Key.needs_passphrase(path), stat.S_IMODE(path.stat().st_mode)) == (bool(new), 0o600)


@pytest.mark.parametrize("passphrase", [None, "secret"])
def test_damage_is_told_from_a_wrong_passphrase(key, path, passphrase):
    key.save(path, passphrase)
    text = path.read_bytes().strip()
    flips = [text[:n] + bytes([text[n] ^ 1]) + text[n + 1 :] for n in range(len(text))]
    for damaged in (*flips, text[:-1], b"", b"[]", b"[" * 100_000, key.to_bytes()):
        path.write_bytes(damaged)
        with pytest.raises(encdb.IntegrityError):
            Key.load(path, passphrase)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_key_file_that_went_through_an_editor_still_opens(key, path, encoding):
    key.save(path, "secret")
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2, sort_keys=True), encoding, newline="\r\n")
    assert Key.load(path, "secret").to_bytes() == key.to_bytes()


def test_a_newer_file_and_an_excessive_cost_are_refused(key, path):
    key.save(path, "secret")
    rewrite(path, argon2id={"memory_cost": 1 << 31, "iterations": 1, "lanes": 1})
    with pytest.raises(encdb.IntegrityError, match="cost"):
        Key.load(path, "secret")
    rewrite(path, encdb_key=2)
    with pytest.raises(encdb.FormatVersionError):
        Key.load(path, "secret")
