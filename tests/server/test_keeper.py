import pytest

from encdb.server import keeper as keeping
from encdb.storage import wire
from tests.storage.blocks import commit, contents, make_blocks

WRITER = bytes(16)


def part(number, blocks, dropped=()):
    return wire.Part(WRITER, number, b"".join(blocks), *wire.join_blocks(list(blocks.values())), b"".join(dropped))


def read(keeper, names):
    return wire.split_blocks(keeper.read(wire.Read(b"".join(names))))


@pytest.fixture
def store(fresh):
    return fresh("lmdb").store()


@pytest.mark.parametrize("grace", [0, 60])
def test_dropped_blocks_go_when_their_grace_period_ends(store, grace):
    keeper, blocks = keeping.Keeper(store, grace=grace), make_blocks(3)
    root = commit(store, blocks)
    assert keeper.commit(wire.Commit(*part(0, {}, blocks), wire.tag(root), b"next")).applied
    assert read(keeper, blocks) == list(blocks.values())
    keeper.sweep()
    assert read(keeper, blocks) == (list(blocks.values()) if grace else [None] * 3)


@pytest.mark.parametrize(("sent", "applied"), [([0, 1], True), ([0, 0, 1, 0], True), ([0], False), ([1], False)])
def test_a_commit_needs_each_of_its_parts(store, sent, applied):
    keeper, parts = keeping.Keeper(store), [make_blocks(2), make_blocks(2)]
    for number in sent:
        keeper.stage(part(number, parts[number]))
    assert keeper.commit(wire.Commit(*part(2, {}), wire.tag(None), b"root")).applied == applied
    assert contents(store) == (parts[0] | parts[1] if applied else {})


def test_the_parts_of_a_silent_writer_are_thrown_away(store, monkeypatch):
    keeper = keeping.Keeper(store)
    keeper.stage(part(0, make_blocks(2)))
    monkeypatch.setattr(keeping, "ABANDONED", 0)
    keeper.sweep()
    assert not keeper.commit(wire.Commit(*part(1, {}), wire.tag(None), b"root")).applied


def test_a_reply_is_bounded_however_much_is_asked(store):
    commit(store, blocks := make_blocks(1, 1 << 20))
    assert len(read(keeping.Keeper(store), list(blocks) * 10_000)) == 16
