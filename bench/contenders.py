"""encdb and its plaintext peers behind one interface: build or load, set the knobs, search."""

import shutil
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bench.datasets import VectorSet


class Contender(ABC):
    """A setting is a `variant` and an `effort`; within a variant, recall rises with effort."""

    most_effort = 2048
    python = Path(sys.executable)

    def __init__(self, data: VectorSet, path: Path) -> None:
        self.data, self.path = data, path
        self.rows, self.dim = data.base.shape

    @abstractmethod
    def build(self) -> None:
        """Build the index on every core."""

    def warm_up(self) -> None:  # noqa: B027
        """Load the code that building needs, so that it is not timed."""

    def save(self) -> None:  # noqa: B027
        """Write the index to `path`, unless building did."""

    @abstractmethod
    def load(self) -> None:
        """Read the index at `path`, and hold the library to one thread."""

    def variants(self, k: int) -> Iterator[object]:
        yield None

    @abstractmethod
    def set(self, variant: object, effort: int, k: int) -> None: ...

    @abstractmethod
    def batch(self, queries: np.ndarray, k: int) -> object:
        """The ids for all queries, in one call."""

    def singly(self, queries: np.ndarray, k: int) -> None:
        for query in queries[:, None]:
            self.batch(query, k)

    def ids(self, k: int) -> np.ndarray:
        return np.asarray(self.batch(self.data.queries, k), np.int64)


class Faiss(Contender):
    """Cosine sets hold unit rows, so L2 ranks them correctly."""

    @abstractmethod
    def factory(self) -> str: ...

    def build(self) -> None:
        import faiss

        self.index = faiss.index_factory(self.dim, self.factory())
        self.index.train(self.data.base)
        self.index.add(self.data.base)

    def save(self) -> None:
        import faiss

        faiss.write_index(self.index, str(self.path))

    def load(self) -> None:
        import faiss

        faiss.omp_set_num_threads(1)
        self.index = faiss.read_index(str(self.path))

    def batch(self, queries: np.ndarray, k: int) -> object:
        return self.index.search(queries, k)[1]


class FaissFlat(Faiss):
    most_effort = 1

    def factory(self) -> str:
        return "Flat"

    def set(self, variant: object, effort: int, k: int) -> None:
        pass


class FaissFastScan(Faiss):
    def factory(self) -> str:
        return f"IVF{2 ** round(np.log2(2 * self.rows**0.5))},PQ{self.dim // 2}x4fs,RFlat"

    def variants(self, k: int) -> Iterator[object]:
        yield from (2, 3, 5, 8, 16, 32, 64)

    def set(self, variant: object, effort: int, k: int) -> None:
        import faiss

        self.index.k_factor = variant
        faiss.extract_index_ivf(self.index).nprobe = effort


class FaissHnsw(Faiss):
    def factory(self) -> str:
        return "HNSW32"

    def set(self, variant: object, effort: int, k: int) -> None:
        self.index.hnsw.efSearch = effort


class Scann(Contender):
    """It has no build past Python 3.13, so `make scann` gives it an environment of its own."""

    python = Path(__file__).parents[1] / ".venv" / "scann" / "bin" / "python"

    def build(self) -> None:
        import scann

        measure = "dot_product" if self.data.metric == "cosine" else "squared_l2"
        builder = scann.scann_ops_pybind.builder(self.data.base, 10, measure)
        builder.tree(
            round(2 * self.rows**0.5), 20, training_sample_size=min(self.rows, 250_000), quantize_centroids=True
        )
        builder.score_ah(2, **({"anisotropic_quantization_threshold": 0.2} if measure == "dot_product" else {}))
        self.index = builder.reorder(100).build()

    def save(self) -> None:
        self.path.mkdir()
        self.index.serialize(str(self.path), relative_path=True)

    def load(self) -> None:
        import scann

        self.index = scann.scann_ops_pybind.load_searcher(str(self.path))

    def variants(self, k: int) -> Iterator[object]:
        yield from (2 * k, 3 * k, 5 * k, 10 * k)

    def set(self, variant: object, effort: int, k: int) -> None:
        self.knobs = variant, effort

    def batch(self, queries: np.ndarray, k: int) -> object:
        return self.index.search_batched(queries, k, *self.knobs)[0]

    def singly(self, queries: np.ndarray, k: int) -> None:
        for query in queries:
            self.index.search(query, k, *self.knobs)


class SymphonyQG(Contender):
    def build(self) -> None:
        from rabitqlib import SymqgIndex

        self.index = SymqgIndex(self.dim, seed=0)
        self.index.add(self.data.base)

    def save(self) -> None:
        self.index.save(self.path)

    def load(self) -> None:
        from rabitqlib import SymqgIndex

        self.index = SymqgIndex.load(self.path)

    def set(self, variant: object, effort: int, k: int) -> None:
        self.effort = effort

    def batch(self, queries: np.ndarray, k: int) -> object:
        return self.index.search(queries, k, self.effort)[0]


class Sealed(Contender):
    """Every timed call makes its trapdoors and reads the ids, as an application would."""

    scheme = "sealed"

    def key(self):
        import encdb

        return encdb.Key.from_bytes(bytes(32))  # the rows are public

    def warm_up(self) -> None:
        self.build(min(self.rows, 3000))
        shutil.rmtree(self.path)

    def build(self, rows: int | None = None) -> None:
        import encdb

        with encdb.create(self.path, self.key(), dim=self.dim, metric=self.data.metric, scheme=self.scheme) as db:
            db.insert(np.arange(rows or self.rows), self.data.base[:rows])

    def load(self) -> None:
        import encdb

        self.db = encdb.open(self.path, self.key())
        if self.scheme == "sealed":
            self.db.search(self.data.queries[0], exact=True)  # fills the cache, so that its memory counts in full

    def set(self, variant: object, effort: int, k: int) -> None:
        self.probes = effort

    def batch(self, queries: np.ndarray, k: int, threads: int = 1) -> object:
        return self.db.search_many(self.db.trapdoors(queries), k, probes=self.probes, threads=threads).ids

    def singly(self, queries: np.ndarray, k: int) -> None:
        db, probes = self.db, self.probes
        for query in queries:
            _ = db.search(db.trapdoor(query), k, probes=probes).ids


class Hosted(Sealed):
    """Times the trapdoors and the keyless host's ranking. Recall is read from the decrypted replies."""

    def load(self) -> None:
        import encdb

        super().load()
        self.host = encdb.Host(self.path, cache_bytes=1 << 36)
        # Trapdoors are random, so repeating the queries would never quite fill the cache.
        self.host.search(self.db.trapdoor(self.data.queries[0]), exact=True)

    def batch(self, queries: np.ndarray, k: int, threads: int = 1) -> object:
        trapdoors = self.db.trapdoors(queries)
        return self.host.search_many(trapdoors, k, probes=self.probes, threads=threads), trapdoors

    def singly(self, queries: np.ndarray, k: int) -> None:
        for query in queries:
            self.host.search(self.db.trapdoor(query), k, probes=self.probes)

    def ids(self, k: int) -> np.ndarray:
        return np.asarray(self.db.decrypt(*self.batch(self.data.queries, k)).ids)


class Lwe(Hosted):
    scheme = "lwe"


class Aspe(Hosted):
    scheme = "aspe"


CONTENDERS: dict[str, type[Contender]] = {
    "sealed": Sealed,
    "lwe": Lwe,
    "aspe": Aspe,
    "faiss-fastscan": FaissFastScan,
    "faiss-hnsw": FaissHnsw,
    "faiss-flat": FaissFlat,
    "scann": Scann,
    "symphonyqg": SymphonyQG,
}
