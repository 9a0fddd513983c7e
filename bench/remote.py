"""What a search costs over a network: round trips, bytes and time, and a server under many clients.

Everything runs on loopback. A relay adds the delay, and counts what crosses it, headers included.
"""

import argparse
import random
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import encdb
from bench import datasets
from bench.datasets import VectorSet
from bench.loopback import Relay, SeaweedFS, Server
from encdb.storage import connect
from encdb.storage.base import Store

K = 10
RECALL = 0.95
READ_BLOCKS = 100  # about one step of a cold search
PARTS = ("http", "s3", "lwe", "aspe")


class Costs:
    """Measures calls through a relay, and prints one table row for each kind of call."""

    def __init__(self, relay: Relay) -> None:
        self._relay = relay
        self._samples: dict[str, list[tuple[float, ...]]] = {}

    @contextmanager
    def of(self, kind: str) -> Iterator[None]:
        self._relay.take()
        start = time.perf_counter()
        yield
        seconds = time.perf_counter() - start
        self._samples.setdefault(kind, []).append((*self._relay.take(), seconds))

    def report(self, where: str) -> None:
        for kind, samples in self._samples.items():
            trips, requests, size, seconds = np.transpose(samples)
            # With no delay, requests made side by side need not overlap, so their depth cannot be seen.
            depth = f"{np.median(trips):.0f} / {trips.max():.0f}" if self._relay.delay else "-"
            print(
                f"| {where} | {kind} | {self._relay.delay * 1e3:.0f} | {depth} | {np.median(requests):.0f} "
                f"| {np.median(size) / 1e3:,.1f} / {size.max() / 1e3:,.1f} | {np.median(seconds) * 1e3:.1f} |",
                flush=True,
            )


def cost_header() -> None:
    print("\n| Where | Call | Delay, ms | Round trips, median / most | Requests | KB, median / most | Median ms |")
    print("| --- | --- | --- | --- | --- | --- | --- |")


def build(folder: Path, key: encdb.Key, data: VectorSet, scheme: str) -> int:
    """Make the database, and return the fewest probes that reach the recall for whoever ranks under the scheme."""
    with encdb.create(folder, key, dim=data.base.shape[1], metric=data.metric, scheme=scheme) as db:
        db.insert(range(len(data.base)), data.base)
        trapdoors = db.trapdoors(data.queries)
        with closing(encdb.Host(folder)) as host:

            def recall(probes: int) -> float:
                if scheme == "sealed":
                    batch = db.search_many(trapdoors, k=K, probes=probes)
                else:
                    batch = db.decrypt(host.search_many(trapdoors, k=K, probes=probes), trapdoors)
                return data.recall(np.array([[*ids, *[-1] * (K - len(ids))] for ids in batch.ids]))

            low, high = 0, 8
            while recall(high) < RECALL:
                if high > len(data.base):
                    raise SystemExit(f"{scheme} does not reach recall {RECALL}")
                low, high = high, 2 * high
            while high - low > max(1, high // 32):
                middle = (low + high) // 2
                low, high = (low, middle) if recall(middle) >= RECALL else (middle, high)
            with closing(connect(folder)) as store:
                sizes = store.sizes()
            print(
                f"\n{scheme}: recall@{K} {recall(high):.3f} at {high} probes; "
                f"{len(sizes):,} blocks, {sum(sizes.values()) / 1e6:,.0f} MB, "
                f"of which a host opens {db.stats()['index_bytes'] / 1e6:,.0f} MB",
                flush=True,
            )
    return high


def upload(source: Path, location: str, options: dict[str, Any], relay: Relay) -> None:
    start = time.perf_counter()
    copied = encdb.copy(source, location, target_options=options)
    seconds = time.perf_counter() - start
    print(f"\ncopy to {location.split(':')[0]}: {copied.bytes / 1e6 / seconds:.0f} MB/s, {relay.take()[1]} requests")


def key_holder(
    where: str, relay: Relay, open_db: Callable[[], encdb.Database], queries: np.ndarray, probes: int
) -> None:
    costs = Costs(relay)
    for query in queries:
        with costs.of("open"):
            db = open_db()
        with db:
            for kind in ("cold search", "warm search"):
                with costs.of(kind):
                    hits = db.search(query, k=K, probes=probes)
                    assert len(hits.ids) == K
    costs.report(where)


def host_ranked(scheme: str, relay: Relay, token: str, db: encdb.Database, queries: np.ndarray, probes: int) -> None:
    costs = Costs(relay)
    with closing(encdb.Host(relay.url, token=token)) as host:
        host.search(db.trapdoor(queries[0]), k=K, probes=probes)  # makes the connection
        for query in queries:
            with costs.of("host-ranked search"):
                trapdoor = db.trapdoor(query)
                hits = db.decrypt(host.search(trapdoor, k=K, probes=probes), trapdoor)
                assert len(hits.ids) == K
    costs.report(f"http, {scheme}")


def own_megabytes(server: Server) -> float:
    """Resident memory, less the pages of mapped files, which the system takes back at will."""
    memory = psutil.Process(server.process.pid).memory_info()
    return (memory.rss - getattr(memory, "shared", 0)) / 1e6


def hold(title: str, server: Server, clients: list[Callable[[int], object]], seconds: float) -> None:
    """Each client makes one call after another until the time is up."""
    errors: list[Exception] = []
    start = time.perf_counter()

    def run(number: int) -> list[float]:
        latencies: list[float] = []
        while (began := time.perf_counter()) < start + seconds and not errors:
            try:
                clients[number](number + len(latencies) * len(clients))
            except encdb.EncdbError as error:
                errors.append(error)
            latencies.append(time.perf_counter() - began)
        return latencies

    with ThreadPoolExecutor(len(clients)) as pool:
        results = pool.map(run, range(len(clients)))
        memory = []
        for quarter in range(1, 5):
            time.sleep(max(0, start + seconds * quarter / 4 - time.perf_counter()))
            memory.append(f"{own_megabytes(server):.0f}")
        latencies = np.concatenate(list(results)) * 1e3
    print(
        f"\n{title}, {len(clients)} clients, {seconds:.0f} s: {len(latencies) / (time.perf_counter() - start):,.0f} "
        f"queries/s, p50 {np.median(latencies):.0f} ms, p99 {np.percentile(latencies, 99):.0f} ms, {len(errors)} "
        f"errors; server memory by quarter {', '.join(memory)} MB",
        flush=True,
    )
    if errors:
        raise errors[0]


def over_http(folder: Path, key: encdb.Key, data: VectorSet, probes: int, options: argparse.Namespace) -> None:
    with Server(folder / "served", folder / "log", "--create") as server, Relay(server.url) as relay:
        upload(folder / "sealed", relay.url, {"token": server.token}, relay)
        cost_header()
        for relay.delay in (0, options.delay):
            queries = data.queries[: options.queries]
            key_holder("http", relay, lambda: encdb.open(relay.url, key, token=server.read_token), queries, probes)
        with encdb.open(server.url, key, token=server.read_token, retries=0) as db:
            db.search_many(data.queries, k=K, probes=probes)
            search = lambda turn: db.search(data.queries[turn % len(data.queries)], k=K, probes=probes)  # noqa: E731
            hold("sealed, warm", server, [search] * options.clients, options.seconds)
        with ExitStack() as stack:
            stores = [
                stack.enter_context(closing(connect(server.url, token=server.read_token, retries=0)))
                for _ in range(options.clients)
            ]
            names = list(stores[0].sizes())

            def read(store: Store, turn: int) -> None:
                assert None not in store.read(random.Random(turn).sample(names, READ_BLOCKS))

            hold(f"reads of {READ_BLOCKS} blocks", server, [partial(read, store) for store in stores], options.seconds)
    shutil.rmtree(folder / "served")


def over_s3(folder: Path, key: encdb.Key, data: VectorSet, probes: int, options: argparse.Namespace) -> None:
    weed = shutil.which("weed")
    if weed is None:
        print("\ns3: skipped, since SeaweedFS is not on PATH; see .ci/install-seaweedfs")
        return
    with SeaweedFS(weed, folder / "seaweedfs") as service, Relay(service.endpoint) as relay:
        location, settings = f"s3://{service.BUCKET}/bench", service.options | {"endpoint": relay.url}
        upload(folder / "sealed", location, settings, relay)
        cost_header()
        for relay.delay in (0, options.delay):
            key_holder(
                "s3", relay, lambda: encdb.open(location, key, **settings), data.queries[: options.queries], probes
            )
    shutil.rmtree(folder / "seaweedfs")


def on_a_host(folder: Path, key: encdb.Key, data: VectorSet, scheme: str, options: argparse.Namespace) -> None:
    probes = build(folder / scheme, key, data, scheme)
    with Server(folder / scheme, folder / "log") as server, encdb.open(folder / scheme, key) as db:
        with closing(encdb.Host(server.url, token=server.read_token, timeout=600)) as host:
            host.search_many(db.trapdoors(data.queries), k=K, probes=probes)  # fills the server's cache
        cost_header()
        with Relay(server.url) as relay:
            for relay.delay in (0, options.delay):
                host_ranked(scheme, relay, server.read_token, db, data.queries[: options.queries], probes)
        trapdoors = [db.trapdoor(query) for query in data.queries]
        hosts = [encdb.Host(server.url, token=server.read_token, retries=0) for _ in range(options.clients)]
        clients = [
            lambda turn, host=host: host.search(trapdoors[turn % len(trapdoors)], k=K, probes=probes) for host in hosts
        ]
        hold(f"{scheme}, host-ranked", server, clients, options.seconds)
        for host in hosts:
            host.close()
    shutil.rmtree(folder / scheme)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m bench remote", description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--set", choices=list(datasets.SETS), default="sift-1m")
    parser.add_argument("--rows", type=int, help="use only the first ROWS rows")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--queries", type=int, default=30, help="searches measured one by one")
    parser.add_argument("--delay", type=float, default=0.04, help="seconds added to each round trip")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=60, help="how long the clients keep on")
    options = parser.parse_args(arguments)

    data = datasets.load(options.set, options.data)
    if options.rows:
        data.base = data.base[: options.rows]
        data.truth = datasets.ground_truth(data.base, data.queries, data.metric)
    print(f"{data.name}, {len(data.base):,} rows, k={K}")
    key = encdb.Key.generate()
    with tempfile.TemporaryDirectory(dir=datasets.CACHE) as scratch:
        folder = Path(scratch)
        stores = [run for name, run in (("http", over_http), ("s3", over_s3)) if name in options.parts]
        if stores:
            probes = build(folder / "sealed", key, data, "sealed")
            for run in stores:
                run(folder, key, data, probes, options)
        for scheme in ("lwe", "aspe"):
            if scheme in options.parts:
                on_a_host(folder, key, data, scheme, options)
