"""What is particular to a bucket: packs, tables, garbage, credentials and conditional writes."""

import multiprocessing
import random
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import encdb
from encdb.storage import connect, remote
from encdb.storage.s3 import bucket, layout, packs
from tests.remote.proxy import Proxy, Reply
from tests.storage.blocks import commit, contents, make_blocks


@pytest.fixture
def s3(fresh):
    return fresh("s3")


@pytest.fixture
def objects(s3, seaweed):
    return seaweed.objects(s3.location.split("/", 3)[3])


@pytest.fixture
def watched(s3, cleanup):
    return cleanup.enter_context(closing(Proxy(s3.url)))


def listed(objects, folder=None):
    return {each["path"]: each["size"] for each in objects.list(folder).collect()}


def test_a_load_takes_few_requests_and_so_does_reading_it_back(s3, watched):
    store, blocks = s3.through(watched.url).store(), make_blocks(5000, 4000)
    commit(store, blocks)
    assert len(watched.requests) <= 11
    watched.requests.clear()
    assert contents(s3.through(watched.url).store()) == blocks
    assert len(watched.requests) <= 6


def test_random_commits_match_a_model_and_leave_little_garbage(s3, objects):
    store, reader, model, rng = s3.store(grace=0), s3.store(), {}, random.Random(0)
    for step in range(60):
        added = make_blocks(rng.choice([1, 5, 150, 400]), 200)
        dropped = rng.sample(sorted(model), rng.choice([0, len(model) // 50, len(model) // 3]))
        commit(store, added, dropped)
        model = (
            {name: block for name, block in (model | added).items() if name not in set(dropped)}
            if dropped
            else model | added
        )
        if step % 6 == 0:
            assert reader.read(list(model)) == list(model.values())
    assert contents(reader) == model
    assert sum(listed(objects, "packs").values()) < 2.5 * 200 * len(model)
    assert len(listed(objects, "tables")) <= 3


def test_dropped_blocks_are_collected_only_after_their_grace_period(s3, objects):
    store, old, new = s3.store(), make_blocks(300), make_blocks(3)
    commit(store, old)
    commit(store, new, old)
    commit(store)
    assert s3.store().read(list(old)) == list(old.values())
    commit(s3.store(grace=0))
    assert set(s3.store().read(list(old))) == {None}
    assert (list(listed(objects, "packs").values()), listed(objects, "tables")) == ([300], {})


def test_compact_leaves_no_dropped_or_orphaned_byte(s3, objects):
    store, kept, dropped = s3.store(), make_blocks(300), make_blocks(1)
    commit(store, kept | dropped)
    commit(store, dropped=dropped)
    for folder in (layout.PACKS, layout.TABLES):
        objects.put(layout.path(folder, 7), b"left by a writer that was killed")
    store.compact()
    assert (list(listed(objects, "packs").values()), len(listed(objects, "tables"))) == ([300 * 100], 1)
    assert contents(store) == kept


def test_a_writer_whose_packs_were_swept_by_compact_gets_a_conflict(s3, objects, monkeypatch):
    monkeypatch.setattr(packs, "PACK_BYTES", 100)
    root = commit(s3.store())
    with pytest.raises(encdb.ConflictError), s3.store().write() as transaction:
        transaction.put(*make_blocks(1).popitem())
        transaction.upload.wait()
        s3.store().compact()
        assert listed(objects, "packs") == {}
        transaction.commit(b"late", [])
    assert s3.store().root() == root


def test_a_write_that_loses_or_is_left_takes_its_objects_back(s3, objects, monkeypatch):
    monkeypatch.setattr(packs, "PACK_BYTES", 10_000)
    with pytest.raises(encdb.ConflictError), s3.store().write() as transaction:
        for name, block in make_blocks(300).items():
            transaction.put(name, block)
        commit(s3.store())
        transaction.commit(b"late", [])
    with s3.store().write() as transaction:
        transaction.put(*make_blocks(1, 10_000).popitem())
    assert set(listed(objects)) == {"head", "probe"}


@pytest.mark.parametrize("ignored", ["if-match", "if-none-match"])
def test_a_service_that_ignores_conditional_writes_is_refused(s3, watched, objects, ignored):
    def rule(request):
        if request.method == "PUT" and ignored in map(str.lower, request.headers):
            return Reply(200, headers={"ETag": '"1"'})
        return request.forward()

    watched.rule = rule
    with pytest.raises(encdb.StorageError, match="conditional"):
        commit(s3.through(watched.url).store(), make_blocks(1))
    assert set(listed(objects)) <= {"probe"}


@pytest.mark.parametrize("folder", [None, "tables"])
def test_a_damaged_head_or_table_is_an_integrity_error(s3, objects, folder):
    commit(s3.store(), make_blocks(300))
    (path,) = listed(objects, folder) if folder else ["head"]
    data = bytes(objects.get(path).bytes())
    for damaged in (data[:-1] + bytes([data[-1] ^ 1]), data[:40], layout.checksummed(b"\x93\x01\x02\x03")):
        objects.put(path, damaged)
        with pytest.raises(encdb.IntegrityError):
            s3.store().sizes()


def test_lost_objects(s3, objects):
    commit(s3.store(), blocks := make_blocks(300))
    objects.delete(list(listed(objects, "packs")))
    assert set(s3.store().read(list(blocks))) == {None}
    objects.delete(list(listed(objects, "tables")))
    with pytest.raises(encdb.IntegrityError):
        s3.store().read(list(blocks))


def test_a_newer_layout_is_named_as_such(s3, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(layout, "FORMAT", layout.FORMAT + 1)
        commit(s3.store())
    with pytest.raises(encdb.FormatVersionError):
        s3.store().root()


def test_a_prefix_with_other_data_is_refused(s3, objects):
    objects.put("photos/1.jpg", b"x")
    with pytest.raises(encdb.DatabaseExistsError):
        s3.store()


def test_prefixes_that_begin_alike_stay_apart(s3):
    commit(s3.store(), blocks := make_blocks(300))
    with closing(connect(s3.location[:-1], create=True, **s3.options)) as neighbour:
        assert neighbour.root() is None
        neighbour.compact()
    assert contents(s3.store()) == blocks


def test_wrong_credentials_cannot_read_and_a_readers_cannot_write(s3, seaweed):
    root = commit(s3.store(), blocks := make_blocks(2))
    reader = s3.store(**seaweed.reader)
    assert contents(reader) == blocks
    for write in (lambda: commit(reader, make_blocks(1)), reader.compact):
        with pytest.raises(encdb.AccessError):
            write()
    with (
        closing(connect(s3.location, **s3.options | {"secret_access_key": "wrong"})) as stranger,
        pytest.raises(encdb.AccessError),
    ):
        stranger.root()
    assert reader.root() == root


def test_settings_come_from_the_environment(s3, monkeypatch):
    root = commit(s3.store())
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.options["endpoint"])
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", s3.options["access_key_id"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", s3.options["secret_access_key"])
    with closing(connect(s3.location + "/")) as store:
        assert store.root() == root


def test_without_credentials_no_client_is_made(monkeypatch):
    monkeypatch.setattr(bucket, "S3Store", None)
    with pytest.raises(encdb.AccessError, match="AWS_ACCESS_KEY_ID"):
        connect("s3://bucket/db")


def test_plain_http_to_another_machine_must_be_allowed(s3, monkeypatch):
    monkeypatch.setattr(remote, "is_loopback", lambda host: False)
    with pytest.raises(ValueError, match="in clear"):
        s3.store()
    assert s3.store(allow_http=True).root() is None


def test_bad_locations_and_options(s3):
    with pytest.raises(ValueError, match="BUCKET"):
        connect("s3://", **s3.options)
    with pytest.raises(ValueError, match="regoin"):
        s3.store(regoin="eu-west-1")
    with pytest.raises(encdb.StorageError, match="bucket does not exist"):
        connect("s3://absent/db", create=True, **s3.options)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_gets_an_error_rather_than_a_hang(s3):
    store = s3.store()

    def child():
        with pytest.raises(encdb.StorageError, match="spawn"):
            store.root()

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(30)
    assert process.exitcode == 0


def test_an_exit_handler_can_write_and_read(s3):
    script = f"""
import atexit
from encdb.storage import connect
from tests.storage.blocks import commit, make_blocks
store, blocks = connect({s3.location!r}, **{s3.options!r}), make_blocks(6, 8000)
atexit.register(lambda: commit(store, blocks) and print(store.read(list(blocks)[::2]) == list(blocks.values())[::2]))
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, cwd=Path(__file__).parents[2], check=True)
    assert (run.stdout, run.stderr) == (b"True\n", b"")
