"""Measuring one retrieval system end to end: an encrypted database, trapdoors as bytes, and a keyless host."""

import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import encdb
from bench.corel import Corel
from encdb.extractors import Extractor, Features
from encdb.extractors.reduced import Reduced

TIMED_QUERIES = 50
COST_COLUMNS = ["Index MB", "Trapdoor bytes", "Build s", "Trapdoor ms", "Search ms"]


@dataclass
class Result:
    """Times leave out feature extraction. A search is for 10 photos, and includes opening the reply."""

    precision: dict[int, float]
    index_bytes: int
    trapdoor_bytes: int
    build_seconds: float
    trapdoor_seconds: float
    search_seconds: float

    def accuracy(self) -> list[str]:
        return [f"{value:.3f}" for value in self.precision.values()]

    def costs(self) -> list[str]:
        times = f"{self.build_seconds:.2f}", f"{self.trapdoor_seconds * 1e3:.2f}", f"{self.search_seconds * 1e3:.2f}"
        return [f"{self.index_bytes / 1e6:.3f}", f"{self.trapdoor_bytes:,}", *times]


def fitted(extractor: Extractor, vectors: np.ndarray, corel: Corel, labels: bool = False) -> Features:
    """Fit any `pca` and `bits` on the stored photos' `vectors` alone, and give every photo's features."""
    if not isinstance(extractor, Reduced):
        return Features(vectors)
    extractor.learn_vectors(vectors[corel.stored], corel.labels[corel.stored] if labels else None)
    return extractor.reduce(vectors)


def measure(corel: Corel, features: Features, depths: Iterable[int], **options: object) -> Result:
    """Store the stored photos' features in a database made with `options`, and search with each query's."""

    def codes(rows: object) -> np.ndarray | None:
        return None if features.codes is None else features.codes[rows]

    with tempfile.TemporaryDirectory() as folder:
        path, started = Path(folder, "db"), time.perf_counter()
        with encdb.create(path, encdb.Key.generate(), **options) as db, encdb.Host(path) as host:
            db.insert(corel.stored, features.vectors[corel.stored], codes=codes(corel.stored))
            build_seconds, hosted = time.perf_counter() - started, db.scheme != "sealed"

            trapdoors = db.trapdoors(features.vectors[corel.queries], codes=codes(corel.queries))
            precision = {}
            for k in depths:
                batch = (
                    db.decrypt(host.search_many(trapdoors, k), trapdoors) if hosted else db.search_many(trapdoors, k)
                )
                precision[k] = corel.precision([hits.ids for hits in batch], k)

            making, searching, sent = [], [], b""
            for query in corel.queries[:: len(corel.queries) // TIMED_QUERIES]:
                started = time.perf_counter()
                trapdoor = db.trapdoor(features.vectors[query], codes=codes(query))
                sent = trapdoor.to_bytes() if hosted else b""
                made = time.perf_counter()
                if hosted:
                    db.decrypt(host.search(encdb.Trapdoor.from_bytes(sent)), trapdoor)
                else:
                    db.search(trapdoor)
                making.append(made - started)
                searching.append(time.perf_counter() - made)
            index_bytes = db.stats()["index_bytes"]
    return Result(precision, index_bytes, len(sent), build_seconds, np.median(making), np.median(searching))


def heading(title: str, columns: list[str]) -> None:
    print(f"\n{title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
