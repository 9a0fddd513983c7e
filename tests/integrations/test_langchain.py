from pathlib import Path

import numpy as np
import pytest
from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from langchain_tests.integration_tests.vectorstores import VectorStoreIntegrationTests

from encdb.integrations.langchain import EncdbVectorStore


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.mark.anyio
class TestStandard(VectorStoreIntegrationTests):
    @pytest.fixture
    def vectorstore(self, make_db, scheme):
        return EncdbVectorStore(make_db(dim=6, scheme=scheme), self.get_embeddings())


class Compass(Embeddings):
    """A text that starts with a number of degrees points that way."""

    def embed_query(self, text):
        angle = np.radians(float(text.split()[0]) if text[0].isdigit() else 0)
        return [np.cos(angle), np.sin(angle)]

    def embed_documents(self, texts):
        return list(map(self.embed_query, texts))


def texts(documents):
    return [each.page_content for each in documents]


@pytest.fixture(params=["cosine", "l2", "ip"])
def store(request, make_db):
    store = EncdbVectorStore(make_db(dim=2, metric=request.param), Compass())
    store.add_texts(["1", "2", "60", "180"], [{"even": False}] + [{"even": True}] * 3)
    return store


def test_filters(store):
    assert texts(store.as_retriever(search_kwargs={"k": 2, "filter": {"even": True}}).invoke("0")) == ["2", "60"]
    store.delete(filter={"even": True})
    assert texts(store.similarity_search("90", exact=True)) == ["1"]


def test_relevance_is_the_cosine_under_every_metric(store):
    scores = [score for _, score in store.similarity_search_with_relevance_scores("0")]
    assert scores == pytest.approx([1, 1, 0.5, 0], abs=1e-3)
    retriever = store.as_retriever(search_type="similarity_score_threshold", search_kwargs={"score_threshold": 0.9})
    assert texts(retriever.invoke("0")) == ["1", "2"]


def test_marginal_relevance_passes_over_a_near_copy(store):
    assert texts(store.max_marginal_relevance_search("0", k=2, fetch_k=3, lambda_mult=0.3)) == ["1", "60"]


def test_nothing_is_lost_by_accident(store):
    with pytest.raises(TypeError):
        store.delete()
    with pytest.raises(ValueError, match="page_content"):
        store.add_texts(["5"], [{"page_content": "other"}])
    assert len(store.db) == 4


def test_a_store_is_created_once_and_holds_no_plain_text(tmp_path, key):
    documents = [Document("10 a planted secret", id="a"), Document("20", id="b"), Document("30", id="b")]
    EncdbVectorStore.from_documents(documents, Compass(), location=tmp_path / "db", key=key, metric="l2").db.close()
    assert b"planted" not in Path(tmp_path, "db/data.mdb").read_bytes()
    with pytest.raises(ValueError, match="metric='l2'"):
        EncdbVectorStore.open(tmp_path / "db", key, Compass(), metric="ip")
    store = EncdbVectorStore.open(tmp_path / "db", key, Compass(), metric="l2")
    with store.db:
        assert texts(store.similarity_search("0")) == ["10 a planted secret", "30"]
