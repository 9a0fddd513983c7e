"""Databases and key files that an earlier encdb wrote still open, search and take writes."""

import shutil
from pathlib import Path

import pytest

import encdb
from encdb.engine.root import FORMAT
from tests.format_reader import Reader, read_key_file
from tests.frozen.make import DELETED, METRICS, PASSPHRASE, records
from tests.reference import assert_nearest


@pytest.fixture(params=range(1, FORMAT + 1))
def frozen(request, scheme, tmp_path):
    """A copy of the database, its key file, and the records that it holds."""
    folder = Path(__file__).parent / f"format-{request.param}" / scheme
    live = [row for n, row in enumerate(records(scheme)) if n not in DELETED]
    return shutil.copytree(folder, tmp_path / "db"), folder.with_suffix(".key"), live


def plain(rows):
    return {id: (vector.tolist(), metadata, image or None) for id, vector, metadata, image in rows}


def test_encdb_reads_searches_and_extends_it(frozen, scheme):
    folder, key_file, rows = frozen
    stored = {id: vector for id, vector, _, _ in rows}
    with encdb.open(folder, encdb.Key.load(key_file, PASSPHRASE)) as db, encdb.Host(folder) as host:
        assert plain((r.id, r.vector, r.metadata, r.has_image and r.image()) for r in db.get_many(stored)) == plain(
            rows
        )
        assert (len(db), db.count({"n": {"$lt": 10}})) == (len(rows), 9)
        for _ in range(2):
            db.check()
            for query in list(stored.values())[::7]:
                trapdoor = db.trapdoor(query)
                # One hit from every leaf makes the short list far shorter than the database, so the codes matter.
                assert_nearest(db.search(trapdoor, 1, probes=16), METRICS[scheme], query, stored, 1)
                if scheme != "sealed":
                    hits = db.decrypt(host.search(trapdoor, 3, probes=16), trapdoor)
                    assert_nearest(hits, METRICS[scheme], query, stored, 3)
            stored[rows[0][0]] = stored[rows[0][0]] / 2
            db.upsert([rows[0][0]], [stored[rows[0][0]]])


def test_the_documented_format_describes_it(frozen):
    folder, key_file, rows = frozen
    found = Reader(folder, read_key_file(key_file, PASSPHRASE)).records().values()
    assert plain((r["id"], r["vector"], r["metadata"], r["image"]) for r in found) == plain(rows)
