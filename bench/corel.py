"""The Corel photo sets, split into stored photos and queries, with each network's features computed once."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from bench.datasets import CACHE
from encdb.extractors import build
from encdb.extractors.neural import Neural, join

QUERIES_PER_CLASS = 20


@dataclass
class Corel:
    """`stored` and `queries` index `paths` and `labels`. Only stored photos may be used for fitting."""

    name: str
    paths: list[Path]
    labels: np.ndarray
    stored: np.ndarray
    queries: np.ndarray

    def subset(self, count: int) -> Corel:
        """The same queries, over `count` of the stored photos, drawn at random."""
        return replace(self, stored=np.sort(np.random.default_rng(0).permutation(self.stored)[:count]))

    def precision(self, found: list[list[int]], k: int) -> float:
        """The share of each query's first k photos that are of its class. A missing hit counts as wrong."""
        right = [np.sum(self.labels[ids[:k]] == self.labels[q]) for q, ids in zip(self.queries, found, strict=True)]
        return float(np.mean(right) / k)

    def features(self, extractor: Neural) -> np.ndarray:
        """What `extractor` gives for every photo, from the cache where possible."""
        vectors = join([self._backbone(model, extractor.side) for model in extractor.models])
        fresh = extractor.features([path.read_bytes() for path in (self.paths[0], self.paths[-1])]).vectors
        if np.sum(fresh * vectors[[0, -1]], axis=1).min() < 0.99:
            raise SystemExit(f"the cached features are stale: delete {CACHE / self.name}.*")
        return vectors

    def _backbone(self, model: str, size: int) -> np.ndarray:
        file = CACHE / f"{self.name}.{model}.{size}.npy"
        if not file.exists():
            print(f"(running {model} over {self.name}, once)", flush=True)
            vectors = build(f"timm:{model}", size=size).features([path.read_bytes() for path in self.paths]).vectors
            CACHE.mkdir(parents=True, exist_ok=True)
            np.save(file, vectors)
        return np.load(file)


def load(name: str, data: Path) -> Corel:
    paths = sorted((data / name).glob("*.jpg"))
    if not paths:
        raise SystemExit(f"no photos in {data / name}: name the data folder with --data")
    labels = np.array([int(p.stem) // 100 if name == "corel1k" else int(p.stem.partition("_")[0]) for p in paths])
    rng = np.random.default_rng(0)
    drawn = [rng.choice(np.flatnonzero(labels == c), QUERIES_PER_CLASS, replace=False) for c in np.unique(labels)]
    queries = np.sort(np.concatenate(drawn))
    return Corel(name, paths, labels, np.setdiff1d(np.arange(len(paths)), queries), queries)
