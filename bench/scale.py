"""Ten million rows beside one million: the time to load, and to search at recall@10 0.95."""

import argparse
import tempfile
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


def _measure(count: int, data: Path) -> tuple[float, float]:
    rng = np.random.default_rng(0)
    base = _blends(datasets.sift_pool(data), count, rng)
    queries = _blends(datasets.load("sift-1m", data).queries, QUERIES, rng)
    truth = datasets.VectorSet("blends", "l2", base, queries, datasets.ground_truth(base, queries, "l2"))
    with (
        tempfile.TemporaryDirectory(dir=datasets.CACHE) as folder,
        encdb.create(folder, encdb.Key.generate(), dim=128, metric="l2", cache_bytes=2 * base.nbytes) as db,
    ):
        load = seconds(db.insert, np.arange(count), base)
        probes = 32
        while truth.recall(np.array(db.search_many(queries, probes=probes).ids)) < 0.95:
            probes += probes // 16
        query = np.median([seconds(lambda: db.search_many(queries, probes=probes, threads=1)) for _ in range(7)])
    print(
        f"{count:,} rows: loaded in {load:.1f} s; {1e6 * query / QUERIES:.0f} us a query at {probes} probes", flush=True
    )
    return load, float(query)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench scale", description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--rows", type=int, default=1_000_000, help="the smaller size")
    options = parser.parse_args(arguments)
    _measure(5000, options.data)  # loads the kernels
    small, large = (_measure(count, options.data) for count in (options.rows, 10 * options.rows))
    print(f"ten times the rows: loading x{large[0] / small[0]:.1f}, a query x{large[1] / small[1]:.1f}")
