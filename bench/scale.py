"""Ten million rows beside one million: the time to load, and to search at recall@10 0.95."""

import argparse
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

import encdb
from bench import datasets
from bench.race import seconds

QUERIES = 500


def _blends(pool: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """There are not ten million real descriptors, so each row is one, moved a quarter of the way to another."""
    rows = np.empty((count, pool.shape[1]), np.float32)
    for part in np.array_split(rows, -(-count // 20_000)):
        first, second = pool[rng.integers(len(pool), size=(2, len(part)))]
        part[:] = first * np.float32(0.75) + second * np.float32(0.25)
    return rows


class _Loaded:
    """A database of `count` blends, timed as it loads, and the least `probes` that reach the recall."""

    def __init__(self, count: int, data: Path, stack: ExitStack) -> None:
        rng = np.random.default_rng(0)
        base = _blends(datasets.sift_pool(data), count, rng)
        queries = _blends(datasets.load("sift-1m", data).queries, QUERIES, rng)
        truth = datasets.VectorSet("blends", "l2", base, queries, datasets.ground_truth(base, queries, "l2"))
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir=datasets.CACHE))
        db = encdb.create(folder, encdb.Key.generate(), dim=128, metric="l2", cache_bytes=2 * base.nbytes)
        stack.enter_context(db)
        self.load, self.probes = seconds(db.insert, np.arange(count), base), 32
        while truth.recall(np.array(db.search_many(queries, probes=self.probes).ids)) < 0.95:
            self.probes += self.probes // 16
        self._search = partial(db.search_many, queries, probes=self.probes, threads=1)

    def query(self) -> float:
        """Seconds for one query of a batch. The repeats win back the CPU's cache from the other database."""
        return float(np.median([seconds(self._search) for _ in range(9)])) / QUERIES


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench scale", description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--rows", type=int, default=1_000_000, help="the smaller size")
    options = parser.parse_args(arguments)
    with ExitStack() as stack:
        _Loaded(5000, options.data, stack)  # loads the kernels
        # The machine's speed drifts. So the small load comes before and after the large, and searches take turns.
        small, large, again = (_Loaded(times * options.rows, options.data, stack) for times in (1, 10, 1))
        queries = np.median([(small.query(), large.query()) for _ in range(25)], axis=0)
    loads = (small.load + again.load) / 2, large.load
    for times, each, load, query in zip((1, 10), (small, large), loads, queries, strict=True):
        print(f"{times * options.rows:,} rows: loaded in {load:.1f} s; {1e6 * query:.0f} us at {each.probes} probes")
    print(f"ten times the rows: loading x{loads[1] / loads[0]:.1f}, a query x{queries[1] / queries[0]:.1f}")
