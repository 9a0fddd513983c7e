"""A LangChain vector store whose texts, metadata and embeddings are all encrypted."""

import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, Self

import encdb
from encdb.extras import needs
from encdb.inputs import as_array, per_row
from encdb.storage import Location

with needs("langchain", "the LangChain vector store"):
    from langchain_core.documents import Document
    from langchain_core.embeddings import Embeddings
    from langchain_core.vectorstores import VectorStore
    from langchain_core.vectorstores.utils import maximal_marginal_relevance

TEXT_FIELD = "page_content"

type Filter = dict[str, Any] | None


def _document(record: encdb.Record | encdb.Hit) -> Document:
    metadata = dict(record.metadata)
    return Document(id=str(record.id), page_content=metadata.pop(TEXT_FIELD, ""), metadata=metadata)


class EncdbVectorStore(VectorStore):
    """Documents in an open database. A text is kept in the metadata field `page_content`.

    `filter` is encdb's `where`, and searches also take `probes`, `exact` and `max_distance`. Scores are distances.
    """

    def __init__(self, db: encdb.Database, embedding: Embeddings) -> None:
        if db.id_type is int:
            raise ValueError("LangChain's ids are strings, and this database's are integers")
        self.db, self._embedding = db, embedding

    @classmethod
    def open(cls, location: Location, key: encdb.Key, embedding: Embeddings, **settings: Any) -> Self:
        """The store at a path or URL. If there is none, it is created with `settings`, as in `encdb.create`."""
        creating = ("dim", "metric", "scheme", "epsilon", "leaf_size")
        with suppress(encdb.DatabaseNotFoundError):
            opening = {name: value for name, value in settings.items() if name not in creating}
            db = encdb.open(location, key, **opening)
            for name in settings.keys() & {"dim", "metric", "scheme"}:
                if settings[name] != (actual := getattr(db, name)):
                    db.close()
                    raise ValueError(f"{location} exists with {name}={actual!r}, not {settings[name]!r}")
            return cls(db, embedding)
        if "dim" not in settings:
            settings["dim"] = len(embedding.embed_query("dimension"))
        return cls(encdb.create(location, key, **settings), embedding)

    @classmethod
    def from_texts(  # type: ignore[override]
        cls,
        texts: list[str],
        embedding: Embeddings,
        metadatas: list[dict[str, Any]] | None = None,
        *,
        location: Location,
        key: encdb.Key,
        ids: list[str] | None = None,
        **settings: Any,
    ) -> Self:
        store = cls.open(location, key, embedding, **settings)
        store.add_texts(texts, metadatas, ids=ids)
        return store

    @property
    def embeddings(self) -> Embeddings:
        return self._embedding

    def add_texts(
        self,
        texts: Iterable[str],
        metadatas: list[dict[str, Any]] | None = None,
        *,
        ids: Sequence[str | None] | None = None,
        **_: Any,
    ) -> list[str]:
        """Add or replace documents, in one commit. Of two with one id, the later stays."""
        texts = list(texts)
        names = [str(uuid.uuid4()) if id is None else str(id) for id in per_row(ids, len(texts), "ids")]
        fields = [each or {} for each in per_row(metadatas or None, len(texts), "metadatas")]
        if taken := [row for row, each in enumerate(fields) if TEXT_FIELD in each]:
            raise ValueError(f"row {taken[0]}: the metadata field {TEXT_FIELD!r} is kept for the text itself")
        if rows := {name: row for row, name in enumerate(names)}:
            vectors = self._embedding.embed_documents([texts[row] for row in rows.values()])
            self.db.upsert(
                list(rows), vectors, metadata=[{**fields[row], TEXT_FIELD: texts[row]} for row in rows.values()]
            )
        return names

    def _present(self, act: Callable[[list[str]], Any], ids: Sequence[str]) -> Any:
        """LangChain passes over missing ids, and another writer may delete one at any moment."""
        wanted = list(ids)
        while True:
            try:
                return act(wanted)
            except KeyError:
                wanted = [id for id in wanted if id in self.db]

    def delete(self, ids: list[str] | None = None, *, filter: Filter = None, **_: Any) -> bool:
        """Delete by id or by filter. With neither it raises, where some stores delete everything."""
        if ids is not None and filter is None:
            self._present(self.db.delete, ids)
        else:
            self.db.delete(ids, where=filter)
        return True

    def get_by_ids(self, ids: Sequence[str], /) -> list[Document]:
        return list(map(_document, self._present(self.db.get_many, ids)))

    def _search(self, vector: Any, k: int, filter: Filter = None, **effort: Any) -> encdb.Hits:
        effort = {name: effort[name] for name in effort.keys() - {"fetch_k", "lambda_mult", "score_threshold"}}
        return self.db.search(vector, k, where=filter or None, **effort)

    def similarity_search(self, query: str, k: int = 4, filter: Filter = None, **effort: Any) -> list[Document]:
        return self.similarity_search_by_vector(self._embedding.embed_query(query), k, filter, **effort)

    def similarity_search_by_vector(
        self, embedding: list[float], k: int = 4, filter: Filter = None, **effort: Any
    ) -> list[Document]:
        return list(map(_document, self._search(embedding, k, filter, **effort)))

    def similarity_search_with_score(
        self, query: str, k: int = 4, filter: Filter = None, **effort: Any
    ) -> list[tuple[Document, float]]:
        hits = self._search(self._embedding.embed_query(query), k, filter, **effort)
        return [(_document(hit), hit.distance) for hit in hits]

    def _select_relevance_score_fn(self) -> Callable[[float], float]:
        """The cosine of the two embeddings, held to 0..1. Under l2 and ip that needs them to be of unit length."""
        cosine = {"cosine": lambda d: 1 - d, "l2": lambda d: 1 - d * d / 2, "ip": lambda d: -d}[self.db.metric]
        return lambda distance: min(1.0, max(0.0, cosine(distance)))

    def max_marginal_relevance_search(
        self, query: str, k: int = 4, fetch_k: int = 20, lambda_mult: float = 0.5, **options: Any
    ) -> list[Document]:
        vector = self._embedding.embed_query(query)
        return self.max_marginal_relevance_search_by_vector(vector, k, fetch_k, lambda_mult, **options)

    def max_marginal_relevance_search_by_vector(
        self, embedding: list[float], k: int = 4, fetch_k: int = 20, lambda_mult: float = 0.5, **options: Any
    ) -> list[Document]:
        records = self._present(self.db.get_many, self._search(embedding, max(k, fetch_k), **options).ids)
        chosen = maximal_marginal_relevance(as_array(embedding), [each.vector for each in records], lambda_mult, k)
        return [_document(records[row]) for row in chosen]
