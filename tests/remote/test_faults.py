"""Whatever happens on the way, a commit is applied once and whole, or the error says what is known."""

import threading
import time
from contextlib import closing

import pytest

import encdb
from encdb.storage import connect
from encdb.storage.s3 import layout
from tests.remote.proxy import Proxy, Reply
from tests.storage.blocks import commit, contents, make_blocks


def lose_request(request):
    return None


def lose_reply(request):
    request.forward()


def refuse(request):
    return Reply(503)


def refuse_after_forwarding(request):
    request.forward()
    return Reply(503)


def hold_reply(request):
    request.forward()
    time.sleep(3)


FAULTS = [lose_request, lose_reply, refuse, refuse_after_forwarding]


def is_unknown(raised):
    return not isinstance(raised.value, encdb.ConflictError) and "unknown" in str(raised.value)


@pytest.mark.parametrize("kind", ["commits", "uploads", "reads_blocks"])
def test_passing_faults_are_retried(remote, proxy, kind):
    store, expected = remote.through(proxy.url).store(), {}
    for fault in FAULTS:
        proxy.on(kind, fault)
        blocks = make_blocks(9 if kind == "uploads" else 1, 1 << 20)
        root = commit(store, blocks)
        assert store.read(list(blocks)) == list(blocks.values())
        assert (proxy.fired, remote.store().root()) == (1, root)
        expected |= blocks
    assert contents(remote.store()) == expected


def test_a_commit_that_times_out_is_found_to_be_applied(remote, proxy):
    proxy.on("commits", hold_reply)
    started = remote.through(proxy.url).store(timeout=1)
    assert commit(started, blocks := make_blocks(3)) == remote.store().root()
    assert (proxy.fired, contents(remote.store())) == (1, blocks)


def test_a_lost_reply_is_a_success_even_after_later_commits(remote, proxy):
    mine, later = make_blocks(2), make_blocks(2)

    def fault(request):
        request.forward()
        for blocks in (later, {}, {}):
            commit(remote.store(), blocks)

    proxy.on("commits", fault)
    commit(remote.through(proxy.url).store(), mine)
    assert contents(remote.store()) == mine | later


def test_a_lost_request_that_was_overtaken_is_a_conflict_and_stays_one(remote, proxy):
    commit(remote.store())
    theirs, late = make_blocks(2), []

    def fault(request):
        late.append(request)
        if remote.server:
            remote.server.close()  # which frees the turn
            remote.server.start()
        commit(remote.store(), theirs)

    proxy.on("commits", fault)
    with pytest.raises(encdb.ConflictError):
        commit(remote.through(proxy.url).store(), make_blocks(2))
    late[0].forward()
    assert contents(remote.store()) == theirs


@pytest.mark.parametrize("fault", [lose_request, lose_reply])
def test_an_outage_during_a_commit_is_reported_as_unknown(remote, proxy, fault):
    store, blocks = remote.through(proxy.url).store(retries=1), make_blocks(2)

    def outage(request):
        proxy.rule = refuse
        return fault(request)

    proxy.on("commits", outage)
    with pytest.raises(encdb.StorageError) as raised:
        commit(store, blocks)
    assert is_unknown(raised)
    assert contents(remote.store()) == (blocks if fault is lose_reply else {})


def test_an_outage_before_the_commit_writes_nothing(remote, proxy):
    proxy.on("uploads", refuse, times=100)
    with pytest.raises(encdb.StorageError) as raised:
        commit(remote.through(proxy.url).store(retries=1), make_blocks(9, 1 << 20))
    assert not is_unknown(raised)
    assert (remote.store().root(), remote.store().sizes()) == (None, {})


def test_an_outage_during_a_read_is_an_error_and_not_a_missing_block(remote, proxy):
    store, blocks = remote.through(proxy.url).store(retries=1), make_blocks(40, 8000)
    commit(store, blocks)
    proxy.on("reads_blocks", refuse, times=1000)
    with pytest.raises(encdb.StorageError, match="503"):
        store.read(list(blocks)[::2])


@pytest.mark.parametrize("remote", ["s3"], indirect=True)
def test_a_lost_reply_beyond_the_history_is_unknown_but_a_plain_conflict_is_not(remote, proxy, monkeypatch):
    monkeypatch.setattr(layout, "HISTORY", 2)
    other = remote.store()

    def overtake():
        for _ in range(3):
            commit(other)

    proxy.on("commits", lambda request: (request.forward(), overtake())[1])
    with pytest.raises(encdb.StorageError) as raised:
        commit(remote.through(proxy.url).store(), blocks := make_blocks(2))
    assert is_unknown(raised)
    assert contents(other) == blocks
    with pytest.raises(encdb.ConflictError), remote.store().write() as transaction:
        overtake()
        transaction.commit(b"late", [])


@pytest.fixture
def served(fresh):
    return fresh("http")


def test_a_writer_on_the_servers_own_disk_causes_a_conflict(served):
    with closing(connect(served.server.location)) as local:
        with pytest.raises(encdb.ConflictError), served.store().write() as transaction:
            root = commit(local)
            transaction.commit(b"late", [])
        assert local.root() == root


def test_a_restart_that_loses_staged_blocks_writes_nothing(served):
    store = served.store()
    with pytest.raises(encdb.ConflictError), store.write() as transaction:
        for number, (name, block) in enumerate(make_blocks(20, 1 << 20).items()):
            transaction.put(name, block)
            if number == 10:
                served.server.close()
                served.server.start()
        transaction.commit(b"root", [])
    assert (store.root(), store.sizes()) == (None, {})


@pytest.mark.parametrize("overtaken", [False, True])
def test_a_restart_after_the_commit_is_a_success(served, cleanup, overtaken):
    proxy, blocks = cleanup.enter_context(closing(Proxy(served.url))), make_blocks(2)

    def fault(request):
        request.forward()
        served.server.close()
        served.server.start()
        if overtaken:
            commit(served.store())

    proxy.on("commits", fault)
    commit(served.through(proxy.url).store(), blocks)
    assert contents(served.store()) == blocks


def test_a_restart_that_hides_the_outcome_is_reported_as_unknown(served, cleanup):
    proxy = cleanup.enter_context(closing(Proxy(served.url)))

    def fault(request):
        request.forward()
        commit(served.store())
        served.server.close()
        served.server.start()

    proxy.on("commits", fault)
    with pytest.raises(encdb.StorageError) as raised:
        commit(served.through(proxy.url).store(), make_blocks(2))
    assert is_unknown(raised)


def test_a_server_killed_while_it_writes_leaves_the_batch_whole_or_absent(served):
    """The batch is larger than one LMDB transaction, and the kill comes once the file has begun to grow."""
    store, kept, batch = served.store(retries=8), make_blocks(2), make_blocks(70, 1 << 20)
    before = commit(store, kept)
    data = served.server.log.with_suffix("") / "data.mdb"

    def kill():
        deadline = time.monotonic() + 60
        while data.stat().st_size < 16 << 20 and time.monotonic() < deadline:
            time.sleep(0.002)
        served.server.close()
        served.server.start()

    killer = threading.Thread(target=kill)
    killer.start()
    try:
        commit(store, batch, root=b"after")
        expected = b"after", kept | batch
    except encdb.StorageError:
        expected = before, kept
    killer.join()
    assert (store.root(), contents(store)) == expected
    assert commit(store) == store.root()
