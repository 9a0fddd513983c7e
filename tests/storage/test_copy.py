import os
from contextlib import nullcontext

import pytest

import encdb
from encdb.storage import copy as copying
from encdb.storage.base import block_name
from tests.storage.blocks import commit, contents, make_blocks


@pytest.fixture
def source(fresh):
    return fresh("lmdb").store()


@pytest.fixture
def target(fresh):
    return fresh("lmdb").store()


@pytest.mark.parametrize("pins", [True, False])
def test_a_source_that_is_rewritten_meanwhile_gives_one_version(source, target, monkeypatch, pins):
    """Without a pin the source is like a remote store whose grace period has run out."""
    monkeypatch.setattr(copying, "BATCH_BYTES", 1000)
    if not pins:
        monkeypatch.setattr(source, "pin", nullcontext)
    first, second = make_blocks(50), make_blocks(50)
    versions = {commit(source, first): first}

    def rewrite(done, total):
        if len(versions) == 1:
            versions[commit(source, second, first)] = second

    copying.copy_store(source, target, progress=rewrite)
    assert contents(target) == versions[target.root()] == (first if pins else second)


def test_a_commit_during_the_listing_is_not_mixed_in(source, target, monkeypatch):
    commit(source, first := make_blocks(5))
    sizes, second = source.sizes, make_blocks(5)

    def interrupted():
        monkeypatch.undo()
        commit(source, second, first)
        return sizes()

    monkeypatch.setattr(source, "sizes", interrupted)
    copying.copy_store(source, target)
    assert (target.root(), contents(target)) == (source.root(), second)


def test_a_damaged_block_stops_the_copy(source, target):
    commit(source, make_blocks(5) | {block_name(b"sound"): b"damaged"})
    with pytest.raises(encdb.IntegrityError):
        copying.copy_store(source, target)
    assert (target.root(), target.sizes()) == (None, {})


def test_a_block_that_is_listed_but_lost_stops_the_copy(source, target, monkeypatch):
    commit(source, make_blocks(5))
    monkeypatch.setattr(source, "read", lambda names: [None] * len(names))
    with pytest.raises(encdb.IntegrityError):
        copying.copy_store(source, target)
    assert target.root() is None


def test_progress_reaches_the_total(source, target, monkeypatch):
    monkeypatch.setattr(copying, "BATCH_BYTES", 200)
    commit(source, make_blocks(5))
    calls = []
    copying.copy_store(source, target, progress=lambda *counts: calls.append(counts))
    assert calls == [(200, 500), (400, 500), (500, 500)]


def test_a_missing_source_creates_no_target(tmp_path, source):
    for missing in (tmp_path / "absent", source.location):
        with pytest.raises(encdb.DatabaseNotFoundError):
            encdb.copy(missing, tmp_path / "target")
    assert not (tmp_path / "target").exists()


def test_a_target_that_is_in_use_is_left_alone(tmp_path, source):
    root = commit(source, make_blocks(1))
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos" / "1.jpg").touch()
    for occupied in (source.location, tmp_path / "photos"):
        with pytest.raises(encdb.DatabaseExistsError):
            encdb.copy(source.location, occupied)
    assert (source.root(), os.listdir(tmp_path / "photos")) == (root, ["1.jpg"])
