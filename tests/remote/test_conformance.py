"""The contract of `Store`, on every back end."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import encdb
from encdb.storage.base import MAX_BLOCK_BYTES, block_name
from tests.storage.blocks import commit, contents, make_blocks


def test_a_new_store_is_empty(place):
    store = place.store()
    assert (store.root(), store.sizes(), store.read([]), store.read([bytes(32)])) == (None, {}, [], [None])
    with store.write() as transaction:
        assert transaction.root is None
    store.compact()
    assert store.root() is None


def test_a_commit_is_seen_at_once_by_another_handle(place):
    writer, reader = place.store(), place.store()
    for _ in range(3):
        blocks = make_blocks(5)
        root = commit(writer, blocks)
        assert reader.read(list(blocks)) == list(blocks.values())
        assert reader.root() == reader.root() == writer.root() == root
        with reader.write() as transaction:
            assert transaction.root == root


def test_reads_keep_their_order_with_repeats_and_gaps(place):
    store, blocks = place.store(), make_blocks(300, 3000)
    commit(store, blocks)
    names = [*list(blocks)[::-7], bytes(32), *list(blocks)[:3] * 2, b"\xff" * 32]
    assert store.read(names) == [blocks.get(name) for name in names]


def test_names_that_end_in_zero_bytes_survive(place):
    block = next(block for n in range(10**5) if block_name(block := b"%d" % n).endswith(b"\0"))
    store = place.store()
    commit(store, {block_name(block): block})
    assert contents(place.store()) == {block_name(block): block}


def test_the_smallest_and_largest_blocks(place):
    store, blocks = place.store(), make_blocks(1, 1) | make_blocks(2, MAX_BLOCK_BYTES) | make_blocks(1, 2)
    root = commit(store, blocks, root=os.urandom(1 << 20))
    assert store.sizes() == {name: len(block) for name, block in blocks.items()}
    assert contents(store) == blocks
    assert place.store().root() == root


def test_more_blocks_than_one_request_holds(place):
    store, blocks = place.store(), make_blocks(40_000, 16)
    commit(store, blocks)
    assert contents(place.store()) == blocks
    commit(store, dropped=iter(list(blocks)[5:]))
    assert set(store.sizes()) == set(list(blocks)[:5])


def test_dropping_old_blocks_new_blocks_and_unknown_ones(place):
    store, old, new = place.store(), make_blocks(4), make_blocks(4)
    commit(store, old)
    dropped = [*list(old)[:2], *list(new)[:2], bytes(32)]
    commit(store, new, dropped)
    assert contents(store) == {name: block for name, block in (old | new).items() if name not in dropped}


def test_a_dropped_block_can_be_put_again(place):
    store, blocks = place.store(), make_blocks(3)
    commit(store, blocks)
    commit(store, dropped=blocks)
    commit(store, blocks)
    store.compact()
    assert contents(store) == blocks


@pytest.mark.parametrize("size", [100, 1 << 20])
def test_a_write_that_is_left_changes_nothing(place, size):
    store, kept, lost = place.store(), make_blocks(2), make_blocks(34, size)
    root = commit(store, kept)
    with pytest.raises(ZeroDivisionError), store.write() as transaction:
        for name, block in lost.items():
            transaction.put(name, block)
        assert (place.store().root(), contents(place.store())) == (root, kept)
        raise ZeroDivisionError
    assert (store.root(), contents(store), set(store.read(list(lost)))) == (root, kept, {None})
    assert commit(store) == store.root()


def test_a_reader_in_flight_keeps_its_blocks(place):
    reader, writer, blocks = place.store(), place.store(), make_blocks(600)
    commit(writer, blocks)
    with reader.pin():
        commit(writer, make_blocks(600), dropped=blocks)
        commit(writer, make_blocks(1))
        reader.root()
        assert reader.read(list(blocks)) == list(blocks.values())


def test_compact_erases_dropped_blocks_and_keeps_the_rest(place):
    store, other, kept, dropped = place.store(), place.store(), make_blocks(300), make_blocks(300)
    commit(store, kept | dropped)
    root = commit(store, dropped=dropped)
    assert contents(other) == kept
    store.compact()
    assert other.read(list(kept)) == list(kept.values())
    assert set(other.read(list(dropped))) == {None}
    assert (other.root(), contents(other)) == (root, kept)


def test_eight_writers_lose_no_commit(place):
    """The root is a list, to which each commit appends the name of its one block."""
    start = threading.Barrier(8)

    def write(store):
        start.wait()
        acknowledged = {}
        while len(acknowledged) < 6:
            ((name, block),) = make_blocks(1).items()
            with suppress(encdb.ConflictError), store.write() as transaction:
                transaction.put(name, block)
                transaction.commit((transaction.root or b"") + name, [])
                acknowledged[name] = block
        return acknowledged

    with ThreadPoolExecutor(8) as pool:
        written = {
            name: block for each in pool.map(write, [place.store() for _ in range(8)]) for name, block in each.items()
        }
    store = place.store()
    root = store.root()
    assert sorted(root[start : start + 32] for start in range(0, len(root), 32)) == sorted(written)
    assert contents(store) == written


def test_one_handle_serves_many_threads_during_writes(place):
    store, blocks = place.store(), make_blocks(400)
    commit(store, blocks)
    names = list(blocks)

    def work(turn):
        if turn % 8 == 0:
            with suppress(encdb.ConflictError):
                commit(store, make_blocks(100))
        return store.root() and store.read(names[turn::50])

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(48))) == [[blocks[name] for name in names[turn::50]] for turn in range(48)]


def test_a_closed_store_says_so(place):
    store = place.store()
    commit(store)
    store.close()
    store.close()
    for use in (store.root, store.sizes, store.compact, lambda: store.read([bytes(32)]), lambda: commit(store)):
        with pytest.raises(encdb.DatabaseClosedError):
            use()


@pytest.mark.parametrize("backend", ["lmdb", "http", "s3"])
def test_copying_between_any_two(place, fresh, backend):
    target, blocks = fresh(backend), make_blocks(500, 2000)
    store = place.store()
    commit(store, dropped := make_blocks(5))
    root = commit(store, blocks, dropped)
    arguments = {"source_options": place.options, "target_options": target.options}
    assert encdb.copy(place.location, target.location, **arguments) == (500, 1_000_000)
    assert (target.store().root(), contents(target.store())) == (root, blocks)
    with pytest.raises(encdb.DatabaseExistsError):
        encdb.copy(place.location, target.location, **arguments)
