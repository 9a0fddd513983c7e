"""Filtered searches: recall, and their cost beside an unfiltered one."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import encdb
from bench import datasets
from bench.race import seconds

QUERIES = 500


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench filters", description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--set", default="sift-1m")
    options = parser.parse_args(arguments)
    data = datasets.load(options.set, options.data)
    count, sample = len(data.base), data.base[::100]
    # `far` ranks the rows along their main axis, and the queries come from its other end.
    axis = np.linalg.svd(sample - sample.mean(axis=0), full_matrices=False)[2][0]
    fields = {"random": np.random.default_rng(0).permutation(count), "far": (data.base @ axis).argsort().argsort()}
    queries = data.queries[(data.queries @ axis).argsort()[-QUERIES:]]
    metadata = [dict(zip(fields, values, strict=True)) for values in np.column_stack([*fields.values()]).tolist()]
    with (
        tempfile.TemporaryDirectory(dir=datasets.CACHE) as folder,
        encdb.create(folder, encdb.Key.generate(), dim=data.base.shape[1], metric=data.metric) as db,
    ):
        db.insert(np.arange(count), data.base, metadata=metadata)

        def each(where: dict | None) -> float:
            return seconds(lambda: [db.search(query, where=where) for query in queries]) / QUERIES

        each(None)
        print("matches           recall   repeated   unfiltered   ratio   first use")
        for field, ranks in fields.items():
            print(f"(reading the field {field} for the first time: {seconds(db.count, {field: 0}):.2f} s)")
            for share in (0.5, 0.01, 0.0001):
                where, rows = {field: {"$lt": int(share * count)}}, np.flatnonzero(ranks < int(share * count))
                first = seconds(lambda test=where: db.search(queries[0], where=test))
                base = data.base[rows]
                truth = datasets.ground_truth(base, queries, data.metric)
                found = np.array(db.search_many(queries, where=where).ids)
                assert found.shape[1] == min(10, len(rows)) and np.isin(found, rows).all()
                recall = datasets.VectorSet("", data.metric, base, queries, truth).recall(rows.searchsorted(found))
                filtered, plain = 1e6 * np.median([(each(where), each(None)) for _ in range(5)], axis=0)
                print(
                    f"{share:7.2%} {field:8}{recall:8.3f}{filtered:8.0f} us{plain:10.0f} us"
                    f"{filtered / plain:8.2f}{1000 * first:9.0f} ms",
                    flush=True,
                )
