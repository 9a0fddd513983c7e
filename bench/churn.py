"""A database that streams in with drift and then has most of its rows replaced, beside one built in bulk."""

import argparse
import os
import tempfile
import time
from pathlib import Path

import lmdb
import numpy as np

import encdb
from bench import datasets
from bench.race import seconds

BATCH = 1000


def _clusters(rows: np.ndarray) -> np.ndarray:
    import faiss

    means = faiss.Kmeans(rows.shape[1], 100, niter=5, seed=0)
    means.train(rows)
    return means.assign(rows)[1]


def _tuned(db: encdb.Database, data: datasets.VectorSet, positions: np.ndarray) -> tuple[float, int]:
    """The default's recall, and the fewest probes that reach 0.95."""

    def recall(probes: int | None) -> float:
        return data.recall(positions[db.search_many(data.queries, probes=probes).ids])

    low, high = 0, 1024
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if recall(middle) >= 0.95 else (middle, high)
    return recall(None), high


def _compare(
    title: str, db: encdb.Database, ids: np.ndarray, rows: np.ndarray, queries: np.ndarray, fresh: Path
) -> float:
    """Print how `db` stands against a bulk load of its rows, and return that load's time."""
    data = datasets.VectorSet(title, "l2", rows, queries, datasets.ground_truth(rows, queries, "l2"))
    positions = np.zeros(ids.max() + 1, np.int64)
    positions[ids] = np.arange(len(ids))
    with encdb.create(fresh, encdb.Key.generate(), dim=rows.shape[1], metric="l2") as bulk:
        load = seconds(bulk.insert, ids, rows)
        tuned = {each: _tuned(each, data, positions) for each in (db, bulk)}

        def timed(each: encdb.Database, probes: int | None) -> float:
            return seconds(lambda: each.search_many(queries, probes=probes, threads=1))

        rounds = [[timed(each, p) for each, (_, best) in tuned.items() for p in (None, best)] for _ in range(7)]
    default, matched, fresh_default, fresh_matched = np.median(rounds, axis=0)
    lost = sum(
        int(np.count_nonzero(np.concatenate(db.search_many(rows[start : start + 50_000], k=1).distances)))
        for start in range(0, len(rows), 50_000)
    )
    print(
        f"{title}: default recall {tuned[db][0]:.3f} (fresh {tuned[bulk][0]:.3f}); speed against fresh"
        f" {fresh_default / default:.2f} by default, {fresh_matched / matched:.2f} at recall 0.95"
        f" ({tuned[db][1]} probes against {tuned[bulk][1]}); {lost} of {len(rows):,} rows do not find themselves",
        flush=True,
    )
    return load


def _single_inserts(db: encdb.Database, first: int, rows: np.ndarray, folder: Path) -> None:
    def bare() -> None:
        with env.begin(write=True) as txn:
            txn.put(os.urandom(16), rows[0].tobytes())

    with lmdb.open(str(folder), lib_version=0) as env:
        pairs = [(seconds(db.insert, [first + i], rows[i : i + 1]), seconds(bare)) for i in range(len(rows))]
    ours, floor = 1000 * np.median(pairs, axis=0)
    print(f"one durable insert: {ours:.2f} ms at the median, and a bare LMDB commit {floor:.2f} ms")


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench churn", description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--rows", type=int, default=1_000_000)
    options = parser.parse_args(arguments)
    count, replaced = options.rows, options.rows * 4 // 5
    queries = datasets.load("sift-1m", options.data).queries
    pool = datasets.sift_pool(options.data)[: count + replaced + 500].astype(np.float32)
    clusters = _clusters(pool)
    for part in (slice(count), slice(count, count + replaced)):
        pool[part] = pool[part][clusters[part].argsort(kind="stable")]
    with tempfile.TemporaryDirectory(dir=datasets.CACHE) as name:
        folder = Path(name)
        with encdb.create(folder / "warm", encdb.Key.generate(), dim=128, metric="l2") as db:
            db.insert(range(5000), pool[:5000])  # loads the kernels
        with encdb.create(folder / "streamed", encdb.Key.generate(), dim=128, metric="l2") as db:
            start = time.perf_counter()
            for first in range(0, count, BATCH):
                db.insert(np.arange(first, first + BATCH), pool[first : first + BATCH])
            streaming = time.perf_counter() - start
            load = _compare("streamed", db, np.arange(count), pool[:count], queries, folder / "bulk")
            print(f"streaming took {streaming:.1f} s, and the bulk load {load:.1f} s: x{streaming / load:.2f}")

            victims = np.random.default_rng(0).permutation(count)[:replaced]
            start = time.perf_counter()
            for first in range(count, count + replaced, BATCH):
                db.delete(victims[first - count : first - count + BATCH])
                db.insert(np.arange(first, first + BATCH), pool[first : first + BATCH])
            print(f"replacing {replaced:,} rows took {time.perf_counter() - start:.1f} s")
            live = np.setdiff1d(np.arange(count + replaced), victims)
            _compare("replaced", db, live, pool[live], queries, folder / "again")
            _single_inserts(db, count + replaced, pool[count + replaced :], folder / "bare")
            db.check()
