"""Every public operation, at two sizes ten times apart, through Python, HTTP and the CLI, each beside a floor.

The floor keeps the same rows as one AES-GCM value each in bare LMDB, with no index; for `duplicates`, each row
also searches one list of a plaintext FAISS IVF. Every operation starts from a newly opened database, so its cache is
cold.
"""

import argparse
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import lmdb
import msgpack
import numpy as np
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

import encdb
from bench import datasets, pictures
from bench.loopback import Server
from bench.race import seconds

GETS = 1000
ROUNDS = 3
WHERE = {"year": {"$lt": 2001}}
type Times = dict[str, float]


def _metadata(count: int) -> list[dict]:
    return [{"year": 2000 + row % 25, "album": f"album {row % 97}"} for row in range(count)]


def _floors(folder: Path, rows: np.ndarray, some: np.ndarray) -> Times:
    cipher, metadata = AESGCM(os.urandom(32)), _metadata(len(rows))
    env = lmdb.open(str(folder / "floor"), map_size=1 << 36, lib_version=0)

    def seal(plain: bytes) -> bytes:
        nonce = os.urandom(12)
        return nonce + cipher.encrypt(nonce, plain, None)

    def unseal(value: bytes) -> bytes:
        return cipher.decrypt(value[:12], value[12:], None)

    def put(ids: Iterable[int]) -> None:
        with env.begin(write=True) as txn:
            for row in ids:
                txn.put(row.to_bytes(8), seal(msgpack.packb([rows[row].tobytes(), metadata[row]])))

    def each(work: Callable[[bytes, bytes], object]) -> None:
        with env.begin() as txn:
            for name, value in txn.cursor():
                work(name, value)

    def get() -> None:
        for row in some[:GETS].tolist():
            with env.begin() as txn:
                msgpack.unpackb(unseal(txn.get(row.to_bytes(8))))

    def delete() -> None:
        with env.begin(write=True) as txn:
            for row in some.tolist():
                txn.delete(row.to_bytes(8))

    def copy() -> None:
        with tempfile.TemporaryFile(dir=folder) as file:
            env.copyfd(file.fileno(), compact=True)
            os.fsync(file)

    def rotate() -> None:
        with env.begin(write=True) as txn:
            each(lambda name, value: txn.put(name, seal(unseal(value))))
        copy()

    def export() -> None:
        with tempfile.TemporaryFile(dir=folder) as file:
            each(lambda _, value: file.write((row := msgpack.unpackb(unseal(value)))[0] + json.dumps(row[1]).encode()))

    def duplicates() -> None:
        import faiss

        each(lambda _, value: unseal(value))
        index = faiss.index_factory(rows.shape[1], f"IVF{round(len(rows) ** 0.5)},Flat")
        index.train(rows[::4])
        index.add(rows)
        index.search(rows, 2)

    with env:
        times = {"insert": seconds(put, range(len(rows))), "get": seconds(get)}
        times["iterate"] = seconds(each, lambda _, value: unseal(value))
        times["filter"] = seconds(each, lambda _, value: msgpack.unpackb(unseal(value))[1]["year"] < 2001)
        times["duplicates"] = seconds(duplicates)
        times["check"] = seconds(each, lambda _, value: (hashlib.sha256(value), msgpack.unpackb(unseal(value))))
        times |= {"export": seconds(export), "backup": seconds(copy), "upsert": seconds(put, some.tolist())}
        return times | {"delete": seconds(delete), "compact": seconds(copy), "rotate": seconds(rotate)}


def _library(location: str, folder: Path, rows: np.ndarray, some: np.ndarray, **options: str) -> Times:
    key, metadata = encdb.Key.generate(), _metadata(len(rows))
    encdb.create(location, key, dim=128, metric="l2", **options).close()
    steps: dict[str, Callable[[encdb.Database], object]] = {
        "insert": lambda db: db.insert(range(len(rows)), rows, metadata=metadata),
        "get": lambda db: [db.get(row).metadata for row in some[:GETS].tolist()],
        "iterate": list,
        "filter": lambda db: db.count(WHERE),
        "duplicates": lambda db: db.duplicates(1.0),
        "check": lambda db: db.check(),
        "export": lambda db: db.export(folder / "export"),
        "backup": lambda db: db.backup(folder / "backup"),
        "upsert": lambda db: db.upsert(some, rows[some], metadata=metadata[: len(some)]),
        "delete": lambda db: db.delete(some),
        "compact": lambda db: db.compact(),
        "rotate": lambda db: db.rotate(encdb.Key.generate()),
    }
    times = {}
    for name, step in steps.items():
        with encdb.open(location, key, **options) as db:
            times[name] = seconds(step, db)
    return times


def _command_line(folder: Path, rows: np.ndarray, some: np.ndarray) -> Times:
    def run(*arguments: object) -> float:
        command = [sys.executable, "-m", "encdb", *map(str, arguments)]
        options = {"cwd": folder, "env": os.environ | {"ENCDB_KEY": "key"}, "stdin": subprocess.DEVNULL}
        return seconds(lambda: subprocess.run(command, capture_output=True, check=True, **options))

    for name, ids in (("all", np.arange(len(rows))), ("some", some)):
        np.save(folder / f"{name}.npy", rows[ids])
        lines = (
            json.dumps({"id": row, **fields}) for row, fields in zip(ids.tolist(), _metadata(len(ids)), strict=True)
        )
        (folder / f"{name}.jsonl").write_text("\n".join(lines))
    run("keygen", "key")
    run("init", "db", "--dim", 128, "--metric", "l2")
    return {
        "insert": run("add", "db", "all.npy", "--metadata", "all.jsonl"),
        "get": run("get", "db", *some[:GETS], "--json"),
        "iterate": run("list", "db", "--ids"),
        "filter": run("list", "db", "--where", json.dumps(WHERE), "--count"),
        "duplicates": run("duplicates", "db", "--max-distance", 1, "--json"),
        "check": run("check", "db"),
        "export": run("export", "db", "export"),
        "backup": run("backup", "db", "backup"),
        "upsert": run("add", "db", "some.npy", "--metadata", "some.jsonl", "--replace"),
        "delete": run("delete", "db", *some),
        "compact": run("compact", "db"),
        "rotate": run("rotate", "db", "new.key"),
        "start": run("list", "db", "--count", "--key", "new.key"),
    }


def _operations(rows: np.ndarray) -> dict[str, Times]:
    some = np.random.default_rng(0).permutation(len(rows))[: len(rows) // 10]
    top = Path(tempfile.mkdtemp(dir=datasets.CACHE))
    try:
        for name in ("python", "http", "cli"):
            (top / name).mkdir()
        times = {"floor": _floors(top, rows, some), "python": _library(str(top / "db"), top / "python", rows, some)}
        with Server(top / "served", top / "log", "--create") as server:
            times["http"] = _library(server.url, top / "http", rows, some, token=server.token)
        return times | {"cli": _command_line(top / "cli", rows, some)}
    finally:
        shutil.rmtree(top)


def _medians(rounds: tuple[dict[str, Times], ...]) -> dict[str, Times]:
    return {
        way: {name: float(np.median([each[way][name] for each in rounds])) for name in times}
        for way, times in rounds[0].items()
    }


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench features", description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--rows", type=int, default=20_000, help="the smaller size")
    parser.add_argument("--no-pictures", action="store_true", help="leave out the extractors and ciphers")
    options = parser.parse_args(arguments)
    base = datasets.load("sift-1m", options.data).base
    with tempfile.TemporaryDirectory(dir=datasets.CACHE) as folder:
        _library(f"{folder}/db", Path(folder), base[:3000], np.arange(300))  # loads the kernels
    rounds = [[_operations(base[: times * options.rows]) for times in (1, 10)] for _ in range(ROUNDS)]
    small, large = map(_medians, zip(*rounds, strict=True))
    print(f"seconds at {10 * options.rows:,} rows, and (growth) from {options.rows:,}; the CLI starts in", end=" ")
    print(f"{large['cli']['start']:.2f} s\n{'':12}" + "".join(f"{name:>16}" for name in large) + "  python / floor")
    for name, took in large["python"].items():
        cells = [f"{large[way][name]:.3f} ({large[way][name] / small[way][name]:4.1f})" for way in large]
        ratio = f"{took / large['floor'][name]:10.1f}"
        print(f"{name:12}" + "".join(f"{cell:>16}" for cell in cells) + ratio, flush=True)
    if not options.no_pictures:
        pictures.report(options.data)
