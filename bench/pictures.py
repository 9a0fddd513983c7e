"""The part of `features` that times each extractor and each cipher."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

import encdb
from bench import datasets
from bench.ingest import folder_of
from bench.loopback import Server
from bench.race import seconds
from encdb import extractors
from encdb.crypto.perceptual import BlockScramble, HybridCipher
from encdb.extractors import scrambled
from encdb.ingest import add

SIZES = (5, 50)


def _extractors(top: Path, key: encdb.Key, files: list[Path]) -> Iterator[tuple[str, extractors.Extractor]]:
    for spec in ("dinov2", "timm:resnet18.a1_in1k", "fused", "vlad-sift", "vlad-orb"):
        extractor = extractors.build(spec)
        if not extractor.fitted:
            extractor.fit(files[:40])
        yield spec, extractor
    classes = top / "classes"
    classes.mkdir()
    for name in "ab":
        folder_of(files, 4, classes / name)
    for preset in ("vit-eir", "hybrid-densenet"):  # a network is as fast however well it was trained
        yield preset, scrambled.train(classes, top / f"{preset}.safetensors", key, preset=preset, epochs=1)


def _adding(top: Path, key: encdb.Key, extractor: extractors.Extractor, photos: Path) -> dict[str, float]:
    folder = Path(tempfile.mkdtemp(dir=top))
    times = {"floor": seconds(extractor.features, [file.read_bytes() for file in photos.iterdir()])}
    with encdb.create(folder / "python", key, extractor=extractor) as db:
        times["python"] = seconds(add, db, photos)
    with (
        Server(folder / "served", folder / "log", "--create") as server,
        encdb.create(server.url, key, extractor=extractor, token=server.token) as db,
    ):
        times["http"] = seconds(add, db, photos)
    encdb.create(folder / "cli", key, extractor=extractor).close()
    command = [sys.executable, "-m", "encdb", "add", folder / "cli", photos, "--key", top / "key"]
    times["cli"] = seconds(lambda: subprocess.run(command, capture_output=True, check=True, stdin=subprocess.DEVNULL))
    return times


def _ciphers(key: encdb.Key) -> None:
    print("\nms to encrypt                   0.1 Mpx      1 Mpx   floor at 1 Mpx: AES-GCM")
    images = [np.random.default_rng(0).integers(256, size=(side, side, 3), dtype=np.uint8) for side in (316, 1000)]
    blocks, hybrid, gcm = BlockScramble(key), HybridCipher(key), AESGCM(os.urandom(32))
    floor = 1000 * min(seconds(gcm.encrypt, bytes(12), images[1].tobytes(), None) for _ in range(5))
    ciphers = {"BlockScramble": lambda pixels: blocks.encrypt(pixels, 1), "HybridCipher": hybrid.encrypt}
    for name, encrypt in ciphers.items():
        times = (1000 * min(seconds(encrypt, image) for _ in range(5)) for image in images)
        print(f"{name:30}", *(f"{each:10.2f}" for each in times), f"{floor:10.2f}")


def report(data: Path) -> None:
    key, files = encdb.Key.generate(), sorted((data / "corel1k").glob("*.jpg"))[::20]
    print(f"\nseconds to add {SIZES[1]} photos, and (growth) from {SIZES[0]}; the floor is extraction alone")
    print(f"{'':24}" + "".join(f"{way:>16}" for way in ("floor", "python", "http", "cli")) + "  python / floor")
    with tempfile.TemporaryDirectory(dir=datasets.CACHE) as name:
        top = Path(name)
        key.save(top / "key")
        folders = [folder_of(files, size, top / str(size)) for size in SIZES]
        for spec, extractor in _extractors(top, key, files):
            extractor.features([files[0].read_bytes()])  # loads the weights
            small, large = (_adding(top, key, extractor, photos) for photos in folders)
            cells = "".join(f"{f'{took:.2f} ({took / small[way]:4.1f})':>16}" for way, took in large.items())
            print(f"{spec:24}{cells}{large['python'] / large['floor']:10.1f}", flush=True)
    _ciphers(key)
