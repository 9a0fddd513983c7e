import gc
import os
import resource
import shutil
import stat
import threading
import time
from contextlib import ExitStack, closing, contextmanager

import pytest

import encdb
from encdb.storage import environment, local
from encdb.storage.local import LocalStore
from tests.processes import FORK, PATIENCE, Child, in_child, obey_file_modes, race
from tests.storage.blocks import commit, contents, make_blocks


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "db"


@pytest.fixture
def store(folder):
    with closing(LocalStore(folder, create=True)) as made:
        yield made


def file_size(folder):
    return (folder / "data.mdb").stat().st_size


def churn(store, rounds):
    """Replace every block, over and over."""
    for _ in range(rounds):
        commit(store, make_blocks(8, 20_000), list(store.sizes()))


def test_one_folder_opens_many_times_and_by_any_name(store, folder, tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to(folder)
    monkeypatch.chdir(tmp_path)
    others = [LocalStore(name) for name in (folder, "db", "link", "db/../db/")]
    monkeypatch.chdir("/")
    store.close()
    for other in others:
        root = commit(other)
        assert others[-1].root() == root
        other.close()


def test_hundreds_of_folders_are_open_at_once(tmp_path):
    def open_many():
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        return [each.root() for each in [LocalStore(tmp_path / str(n), create=True) for n in range(200)]]

    assert in_child(open_many) == [None] * 200


def test_files_are_private_and_compaction_keeps_their_mode(store, folder):
    commit(store, make_blocks(3))
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    for mode in (0o600, 0o660):
        (folder / "data.mdb").chmod(mode)
        store.compact()
        assert stat.S_IMODE((folder / "data.mdb").stat().st_mode) == mode


def test_the_map_never_fills_for_a_writer_or_for_another_process(folder, monkeypatch):
    monkeypatch.setattr(environment, "LEAST_MAP_BYTES", 1 << 16)
    blocks = make_blocks(300, 20_000)

    def reader():
        yield store.root()
        yield contents(store) == blocks

    with closing(LocalStore(folder, create=True)) as store, Child(reader) as child, store.pin():
        assert next(child) is None
        commit(store, blocks)
        assert next(child)
        assert contents(store) == blocks


def test_killed_readers_use_up_no_slots_and_hold_no_pages(folder, monkeypatch):
    monkeypatch.setattr(environment, "READERS", 8)

    def reader():
        with store.pin():
            yield store.root()

    with closing(LocalStore(folder, create=True)) as store:
        churn(store, 5)
        size = file_size(folder)
        for _ in range(20):
            with Child(reader) as child:
                assert next(child) == store.root()
        churn(store, 30)
        assert file_size(folder) < 2 * size


def test_a_child_leaves_the_snapshot_of_its_parent_alone(store):
    blocks = make_blocks(8, 20_000)
    commit(store, blocks)

    def child():
        churn(store, 10)
        store.close()
        gc.collect()

    with store.pin():
        in_child(child)
        churn(store, 10)
        assert store.read(list(blocks)) == list(blocks.values())
    assert store.read(list(blocks)) == [None] * 8


def test_a_child_works_whatever_other_threads_were_doing_at_the_fork(store):
    commit(store)

    def fork():
        for _ in range(10):
            assert in_child(lambda: commit(store) and store.root())

    def pinned_read():
        with store.pin():
            contents(store)

    race(fork, lambda: (churn(store, 1), time.sleep(0.002)), pinned_read, store.root)


def test_a_handle_that_is_never_closed_is_released_by_the_collector(folder):
    def compact():
        with closing(LocalStore(folder)) as other:
            other.compact()

    cycle = [LocalStore(folder, create=True)]
    cycle.append(cycle)
    with pytest.raises(AssertionError, match="BusyError"):
        in_child(compact)
    del cycle
    gc.collect()
    in_child(compact)


def test_handles_are_opened_closed_and_collected_on_many_threads(store, folder):
    root = commit(store)
    store.close()

    def abandon():
        cycle = [LocalStore(folder)]
        cycle.append(cycle)
        assert cycle[0].root() == root

    def use():
        with closing(LocalStore(folder)) as other, other.write() as transaction:
            assert transaction.root == root

    race(lambda: [use() for _ in range(300)], abandon, use, lambda: gc.collect(0))


def test_closing_does_not_wait_for_a_writer_or_lose_its_commit(store, folder):
    with store.write() as transaction:
        closer = threading.Thread(target=store.close)
        closer.start()
        closer.join(30)
        assert not closer.is_alive()
        transaction.commit(b"last", ())
    assert in_child(lambda: LocalStore(folder).compact() or LocalStore(folder).root()) == b"last"


def test_a_write_inside_a_write_is_refused_rather_than_left_waiting(store, folder):
    with store.write(), closing(LocalStore(folder)) as other, pytest.raises(encdb.BusyError):
        commit(other)


@pytest.mark.parametrize("reopen_first", [False, True])
@pytest.mark.parametrize("how", ["deleted", "moved", "file replaced"])
def test_no_write_is_acknowledged_into_a_file_that_has_been_replaced(store, folder, tmp_path, how, reopen_first):
    saved = commit(store)
    encdb.copy(folder, tmp_path / "copy")
    latest = commit(store)
    if how == "file replaced":
        (tmp_path / "copy/data.mdb").replace(folder / "data.mdb")
    else:
        shutil.rmtree(folder) if how == "deleted" else folder.rename(tmp_path / "moved")
        (tmp_path / "copy").rename(folder)
    if reopen_first:
        LocalStore(tmp_path / "moved" if how == "moved" else folder).close()
    with pytest.raises(encdb.StorageError, match="open it again"):
        commit(store)
    with closing(LocalStore(folder)) as restored:
        assert restored.root() == saved
        store.close()
        commit(restored)
    if how == "moved":
        assert LocalStore(tmp_path / "moved").root() == latest


def test_the_root_is_read_once_and_then_after_each_commit_of_any_process(store, folder, monkeypatch):
    monkeypatch.setattr(local, "ROOT_SECONDS", 3600)
    for _ in range(3):
        root = in_child(lambda: commit(LocalStore(folder)))
        assert store.root() == root and store.root() is store.root()


def test_a_commit_is_seen_though_its_writer_dies_before_counting_it(store, monkeypatch):
    monkeypatch.setattr(local, "ROOT_SECONDS", 3600)
    inside, go_on = FORK.Event(), FORK.Event()
    turn = environment.Environment._turn

    @contextmanager
    def fatal_turn(self, kind):
        with turn(self, kind):
            inside.set()
            go_on.wait()
            yield
        os._exit(0)

    def write():
        environment.Environment._turn = fatal_turn
        commit(store, root=b"new")

    commit(store, root=b"old")
    writer = FORK.Process(target=write, daemon=True)
    writer.start()
    assert inside.wait(PATIENCE) and store.root() == b"old"
    go_on.set()
    writer.join()
    assert store.root() == b"new"
    assert commit(store) == store.root() and store.root() is store.root()


def test_a_commit_is_seen_though_the_count_was_deleted(store, folder):
    commit(store, root=b"old")
    store.root()
    (folder / "commits.lock").unlink()
    root = in_child(lambda: commit(LocalStore(folder)))
    time.sleep(local.ROOT_SECONDS)
    assert store.root() == root


def test_a_killed_writer_leaves_none_of_its_staged_blocks(store, folder, monkeypatch):
    monkeypatch.setattr(local, "STAGE_BYTES", 1000)
    kept, staged = make_blocks(3), make_blocks(50)
    commit(store, kept)

    def writer():
        with store.write() as transaction:
            for each in staged.items():
                transaction.put(*each)
            yield

    with Child(writer) as child:
        next(child)
        assert store.read(list(staged)) == list(staged.values())
        assert contents(store) == kept
    commit(store)
    assert store.read(list(staged)) == [None] * 50
    assert contents(store) == kept


def test_compaction_is_refused_while_another_process_has_the_folder_open(store, folder):
    churn(store, 3)
    blocks = contents(store)

    def other():
        yield contents(store)
        yield contents(store)

    with Child(other) as child:
        next(child)
        with pytest.raises(encdb.BusyError):
            store.compact()
        assert next(child) == blocks
    store.compact()
    assert contents(store) == blocks


def test_what_a_killed_compaction_left_is_removed(store, folder):
    commit(store)
    store.close()
    (folder / "compacted.mdb").write_bytes(b"half")
    LocalStore(folder).close()
    assert not (folder / "compacted.mdb").exists()


@pytest.mark.parametrize("protect", ["everything", "the folder", "the files", "a lone data file"])
def test_a_read_only_folder_is_read_and_refuses_writes(store, folder, protect):
    blocks = make_blocks(5)
    commit(store, blocks)
    store.close()
    for path in folder.iterdir():
        if protect == "a lone data file" and path.name != "data.mdb":
            path.unlink()
        elif protect != "the folder":
            path.chmod(0o400)
    folder.chmod(0o700 if protect == "the files" else 0o500)

    def use():
        obey_file_modes()
        reader = LocalStore(folder)
        for write in (reader.compact, lambda: commit(reader)):
            with pytest.raises(encdb.StorageError, match="read-only"):
                write()
        with reader.pin():
            return contents(reader)

    assert in_child(use) == blocks


def test_a_read_only_reader_follows_a_writer_and_holds_off_compaction(store, folder):
    churn(store, 1)

    def reader():
        obey_file_modes()
        yield store.root()
        while store.root() != b"last":
            names = list(store.sizes())
            for name, block in zip(names, store.read(names), strict=True):
                assert block is None or encdb.storage.base.block_name(block) == name
        yield contents(store)

    folder.chmod(0o500)
    with Child(reader) as child:
        next(child)
        folder.chmod(0o700)
        with pytest.raises(encdb.BusyError):
            store.compact()
        writer = threading.Thread(target=lambda: (churn(store, 60), commit(store, root=b"last")))
        writer.start()
        assert next(child) == contents(store)
        writer.join()


def test_a_folder_that_may_not_be_entered_or_made_says_so(store, folder):
    store.close()
    folder.chmod(0)

    def use():
        obey_file_modes()
        for path, create in ((folder, False), (folder / "new", True)):
            with pytest.raises(encdb.StorageError, match="Permission denied"):
                LocalStore(path, create=create)

    with ExitStack() as stack:
        stack.callback(folder.chmod, 0o700)
        in_child(use)


def test_a_file_that_is_truncated_while_open_gives_an_error(store, folder):
    churn(store, 2)

    def use():
        store.root()
        os.truncate(folder / "data.mdb", 8192)
        time.sleep(local.ROOT_SECONDS)
        for read in (store.root, store.root, store.sizes, lambda: commit(store), lambda: LocalStore(folder)):
            with pytest.raises(encdb.IntegrityError):
                read()

    in_child(use)
