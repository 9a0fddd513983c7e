import os
import pickle
from concurrent.futures import Executor, ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest

import encdb
from encdb.extractors import build
from encdb.ingest import add
from tests.photos import Swatch, photo

SECRET = b"a planted key of thirty-two byte"
PHOTOS = [photo(seed) for seed in range(70)]


class Recording(Executor):
    """Keeps a copy of all that goes to the workers."""

    def __init__(self, executor):
        self.executor, self.sent = executor, b""

    def submit(self, *task):
        self.sent += pickle.dumps(task)
        return self.executor.submit(*task)


class Witness(Swatch):
    """Writes the id of the process that it runs in into each vector."""

    def embed(self, prepared):
        return np.full((len(prepared), self.dim), os.getpid())


@pytest.fixture(scope="module")
def cluster():
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": None}
    scheduler = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, processes=True, scheduler_kwargs=scheduler, **options) as nodes,
        Client(nodes) as client,
    ):
        yield client


def test_dask_workers_see_images_and_no_key_id_or_metadata(cluster, tmp_path):
    folder = tmp_path / "planted-folder"
    folder.mkdir()
    for number, data in enumerate([*PHOTOS, b"junk"]):
        (folder / f"{number}.jpg").write_bytes(data)
    executor = Recording(cluster.get_executor())
    with encdb.create(tmp_path / "db", encdb.Key.from_bytes(SECRET), extractor="vlad-sift,words=4,pca=16") as db:
        report = add(db, folder, executor=executor, relative_to=folder, metadata=lambda path: {"note": "planted-note"})
        assert (report.added, [damaged.path.name for damaged in report.damaged]) == (70, ["70.jpg"])
        stored = db.get_many([f"{number}.jpg" for number in range(70)])
        assert np.array([r.vector for r in stored]) == pytest.approx(db.extractor.features(PHOTOS).vectors, abs=1e-5)
        assert stored[0].thumbnail()
    assert all(data in executor.sent for data in PHOTOS)
    assert b"planted" not in executor.sent
    assert b"encdb.crypto" not in executor.sent


def test_insert_spreads_over_both_dask_workers(cluster, make_db):
    db = make_db(extractor=Witness(), metric="l2")
    db.insert(range(280), images=PHOTOS * 4, executor=cluster.get_executor())
    assert {int(record.vector[0]) for record in db.records()} == set(cluster.run(os.getpid).values())


def test_a_process_pool_loads_the_network_itself():
    extractor = build("dinov2")
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        executor = Recording(pool)
        found = extractor.features(PHOTOS[:2], executor=executor).vectors
    assert np.sum(found * extractor.features(PHOTOS[:2]).vectors, axis=1).min() > 0.999
    assert len(executor.sent) < 50_000
