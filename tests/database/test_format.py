"""docs/format.md is true of what encdb writes."""

import struct

import numpy as np
import pytest

import encdb
from tests.format_reader import Reader, read_key_file, unpack
from tests.photos import Swatch, photo
from tests.reference import METRICS


def bfloats(data):
    return (np.frombuffer(data[:4], "<u2").astype(np.uint32) << 16).view(np.float32).astype(float)


def bits(data):
    return np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little").astype(bool)


@pytest.mark.parametrize("id_type", [int, str])
def test_an_independent_reader_finds_every_record_and_every_block(make_db, key, scheme, id_type, tmp_path):
    rng = np.random.default_rng(0)
    db = make_db(dim=5, scheme=scheme, leaf_size=20)
    names = [n - 5 if id_type is int else f"é\udc80{n}" for n in range(2300)]
    db.insert(names[:2200], rng.normal(size=(2200, 5)))
    db.delete(names[100:130])
    db.upsert(names[2150:2250], rng.normal(size=(100, 5)), metadata=[{"n": [n, None]} for n in range(100)])
    db.upsert(names[:2], rng.normal(size=(2, 5)), [rng.bytes(2_500_000), b"small"], thumbnails=[b"thumbnail", None])
    expected = {r.id: (r.vector.tobytes(), r.metadata, r.image() if r.has_image else None) for r in db.records()}
    version = db.version
    db.close()
    key.save(tmp_path / "key", "pässword")

    reader = Reader(db.location, read_key_file(tmp_path / "key", "pa\u0308ssword"))
    records, ids = reader.records(), reader.table("ids")
    assert {r["id"]: (r["vector"].tobytes(), r["metadata"], r["image"]) for r in records.values()} == expected
    assert [reader.row_of(r["id"], ids) for r in records.values()] == list(records)
    assert records[reader.row_of(names[0], ids)]["thumbnail"] == b"thumbnail"
    assert (reader.scheme, reader.shared["version"], reader.shared["count"]) == (scheme, version, len(expected))
    assert any(state[2] and state[4] and state[5] for state in reader.private["tables"].values()), "a part is untested"
    reader.read_everything()


def test_the_extractor_and_a_grant(make_db, key):
    db = make_db(extractor=Swatch())
    db.insert(["a"], images=[photo(0)])
    grant, state = unpack(db.grant("search").to_bytes()), db.extractor.dump()
    db.close()
    reader = Reader(db.location, key.to_bytes())
    assert reader.read("blob", reader.private["blobs"]["extractor"]) == state
    clear = {"database": reader.id, "verify": reader.root[24:56], "check": reader.root[56:88], "scheme": "sealed"}
    assert grant == {**clear, "index": reader.keys["index"], "records": reader.keys["records"], "images": None}


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("dim", [7, 150])
def test_the_key_holders_index(make_db, key, metric, dim):
    vectors = np.random.default_rng(1).normal(size=(200, dim)) + 1
    vectors[:40] = vectors[:40] / 100 + 3  # remote leaves
    with make_db(dim=dim, metric=metric, leaf_size=10) as db:
        db.insert(range(200), vectors)
    reader = Reader(db.location, key.to_bytes())
    records, tree, homes, leaves = reader.records(), *map(reader.table, ("tree", "homes", "leaves"))
    assert sum(struct.unpack("<i", size)[0] for size in reader.table("sizes").values()) == len(leaves) == 200
    for row, point in zip(records, reader.points([r["vector"] for r in records.values()]), strict=True):
        (leaf,), width = struct.unpack("<i", homes[row]), len(point)
        _, level, remote, margin = struct.unpack_from("<iBB2xf", tree[leaf])
        centroid, entry = np.frombuffer(tree[leaf][12:], "<f4"), leaves[leaf << 32 | row]
        offset, signs, detail = point - centroid, 2.0 * bits(entry[4:][: width // 8]) - 1, entry[4 + width // 8 :]
        assert level == 0
        if np.linalg.norm(offset) < 1e-3:  # alone in its leaf
            continue
        (factor, bias), (step, detail_bias) = bfloats(entry), bfloats(detail)
        packed = np.frombuffer(detail[4:], np.uint8).reshape(-1, 1, 32)
        levels = (packed >> np.array([[0], [2], [4], [6]]) & 3).ravel()[:width] - 1.5
        assert (signs * offset > -1e-5).all()
        assert factor == pytest.approx(offset @ offset / np.abs(offset).sum(), rel=0.01)
        assert np.linalg.norm(offset - factor * signs - step * levels) < 0.5 * np.linalg.norm(offset)
        shifts = np.array([factor * centroid @ signs, step * centroid @ levels]) * (0 if remote else 2)
        expected = (shifts + np.array([offset @ offset - margin, 0])) * (metric != "ip")
        assert [bias, detail_bias] == pytest.approx(expected, rel=0.01, abs=1e-4)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("scheme", ["lwe", "aspe"])
def test_the_hosts_index_and_its_messages(make_db, key, scheme, metric):
    vectors = np.random.default_rng(2).normal(size=(100, 9)).astype(np.float32)
    with make_db(dim=9, metric=metric, scheme=scheme, leaf_size=10) as db, encdb.Host(db.location) as host:
        db.insert(range(100), vectors)
        trapdoor = db.trapdoor(vectors[3])
        asked, answered = trapdoor.to_bytes(), host.search(trapdoor, 2).to_bytes()
    reader = Reader(db.location, key.to_bytes())
    records, points, planes = reader.records(), reader.points(vectors), reader.arrays("secrets")["planes"]

    rows = reader.extended([records[row]["ciphertext"] for row in range(100)])
    squares = (points**2).sum(axis=1) * (metric != "ip")
    np.testing.assert_allclose(rows[:, :66], np.column_stack([points, squares, np.ones(100)]), atol=1e-5)
    np.testing.assert_allclose(rows[:, -7:], 0, atol=1e-8)
    tree, host_tree = reader.table("tree"), reader.table("host_tree")
    assert {node: entry[:12] for node, entry in host_tree.items()} == {n: e[:5] + bytes(7) for n, e in tree.items()}
    centroids = reader.extended([np.frombuffer(host_tree[node][12:], "<f4") for node in tree])[:, :64]
    np.testing.assert_allclose(centroids, [np.frombuffer(entry[12:], "<f4") for entry in tree.values()], atol=1e-5)
    codes = {key % 2**32: bits(code) for key, code in reader.table("host_leaves").items()}
    assert 0.005 < np.mean([codes[row] != (points[row] @ planes > 0) for row in range(100)]) < 0.014

    *ticket, floats, protected, (sealed,) = unpack(asked.removeprefix(b"encdb trapdoor 1"))
    assert ticket == [reader.id, reader.shared["epoch"], reader.keys["index"], reader.root[24:56]]
    assert (len(protected), reader.unseal("query", sealed)) == (4 * floats, vectors[3].tobytes())
    width, (point,) = reader.shared["host"]["width"], reader.points(vectors[3:4], queries=True)
    (query,) = reader.extended([np.frombuffer(protected, "<f8", width)], queries=True)
    assert query[64] < 0
    np.testing.assert_allclose(query[:64] / -query[64], 2 * point, atol=1e-5)
    assert np.mean(bits(protected[8 * width :]) != (point @ planes > 0)) < 0.1
    (envelopes,) = unpack(answered.removeprefix(b"encdb reply 1"))
    assert [len(reader.unseal("record", each)) for each in envelopes] == [4 + 64 + 4 * 9] * 2
