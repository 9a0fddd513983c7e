"""ViT-EIR and HybridEnc on Corel-10k, and the speed of their ciphers.

Training is slow, so each run's vectors, which `HostModel` extracts from scrambled photos, are cached. The report
stores them in a sealed database and searches it. By itself it trains only `vit-cpu`; name any other run to train it.
Those that end in -cpu or -1k take minutes on a CPU, and the rest are meant for a GPU.
"""

import argparse
import csv
import json
import re
import tempfile
import time
import timeit
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

import encdb
from bench import corel
from bench.datasets import CACHE
from encdb.audit import audit, table
from encdb.audit.photos import scrambled_findings
from encdb.audit.sample import square_photo
from encdb.crypto.perceptual import BlockScramble, HybridCipher
from encdb.extractors import build, scrambled
from encdb.extractors.neural import Neural
from encdb.extractors.pipeline import batches
from encdb.extractors.projection import principal_axes
from encdb.machine import cores

FOLDER = CACHE / "scrambled"
VIT, HYBRID = "vit-eir", "hybrid-densenet"
DEPTHS = {VIT: (1, 10, 20, 80), HYBRID: (20, 100)}


class Run(NamedTuple):
    preset: str
    options: dict[str, Any]  # of `scrambled.train`
    paper: tuple[float, ...] = ()  # the paper's precision at each of `DEPTHS`
    photos: str = "corel10k"


VIT_PAPER = {
    2: (0.584, 0.543, 0.521, 0.421),
    4: (0.621, 0.582, 0.559, 0.458),
    8: (0.675, 0.645, 0.631, 0.553),
    16: (0.668, 0.628, 0.611, 0.525),
}
HYBRID_VARIANTS: dict[str, tuple[dict[str, Any], tuple[float, ...]]] = {
    "hybrid": ({}, (0.683, 0.441)),
    "unchanged": ({"inverted": False}, (0.679, 0.439)),
    "raw-all": ({"raw": True}, (0.683, 0.441)),
    "raw-channel": ({"raw": True, "steps": "channel"}, (0.924, 0.695)),
    "raw-bit": ({"raw": True, "steps": "bit"}, (0.782, 0.527)),
    "raw-zigzag": ({"raw": True, "steps": "zigzag"}, (0.785, 0.499)),
}
BRIEF = {"device": "cpu", "size": 64, "batch_size": 32}
CPU_RUNS = {
    "vit-cpu": Run(VIT, {"device": "cpu"}, VIT_PAPER[8]),
    **{f"vit-{g * g}-cpu": Run(VIT, {"device": "cpu", "grid": g, "epochs": 16}, VIT_PAPER[g]) for g in VIT_PAPER},
    "hybrid-cpu": Run(HYBRID, BRIEF | {"epochs": 6}, HYBRID_VARIANTS["hybrid"][1]),
    **{f"{n}-1k": Run(HYBRID, BRIEF | {"epochs": 8} | v[0], photos="corel1k") for n, v in HYBRID_VARIANTS.items()},
}
GPU_RUNS = {
    **{f"vit-{g * g}": Run(VIT, {"grid": g}, VIT_PAPER.get(g, ())) for g in (*VIT_PAPER, 32)},
    "vit-pretrained": Run(VIT, {"backbone": "vit_tiny_patch16_224.augreg_in21k_ft_in1k"}),
    **{name: Run(HYBRID, *variant) for name, variant in HYBRID_VARIANTS.items()},
}
RUNS = CPU_RUNS | GPU_RUNS


def split(preset: str, name: str, data: Path) -> corel.Corel:
    """Each paper's own: 8:2 for ViT-EIR and 7:3 for HybridEnc. Queries are neither trained on nor stored."""
    photos = corel.load(name, data)
    if preset == VIT:
        return photos
    rng, classes = np.random.default_rng(0), np.unique(photos.labels)
    queries = np.sort(np.concatenate([rng.choice(np.flatnonzero(photos.labels == c), 30, False) for c in classes]))
    return replace(photos, stored=np.setdiff1d(np.arange(len(photos.paths)), queries), queries=queries)


def train(name: str, data: Path) -> None:
    """Train one run, pass every photo from client to host, and cache the vectors."""
    preset, options, _, collection = RUNS[name]
    photos = split(preset, collection, data)
    key = encdb.Key.from_bytes(bytes(range(32)))
    with tempfile.TemporaryDirectory() as scratch:
        labels, model = Path(scratch, "labels.csv"), Path(scratch, "model.safetensors")
        with labels.open("w", newline="") as file:
            csv.writer(file).writerows((photos.paths[row].name, photos.labels[row]) for row in photos.stored)
        wall, cpu = time.perf_counter(), time.process_time()
        client = scrambled.train(data / photos.name, model, key, preset=preset, labels=labels, progress=_log, **options)
        facts = {"seconds": time.perf_counter() - wall, "cpu_seconds": time.process_time() - cpu}
        host = scrambled.HostModel.load(model, options.get("device"))
    images = (client.scramble(path, row) for row, path in enumerate(photos.paths))
    vectors = np.concatenate([host.extract(batch) for batch in batches(images, 256)])
    on_gpu = next(host.network.parameters()).is_cuda
    facts |= _cost(host, client.scramble(photos.paths[0]))
    facts["hardware"] = torch.cuda.get_device_name() if on_gpu else _processor()
    FOLDER.mkdir(parents=True, exist_ok=True)
    np.savez(FOLDER / f"{name}.npz", vectors=vectors, facts=json.dumps(facts))


def _log(progress: scrambled.Progress) -> None:
    if progress.step * progress.epochs == progress.steps * progress.epoch:
        print(f"epoch {progress.epoch}/{progress.epochs}, loss {progress.loss:.2f}", flush=True)


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{found[1] if found else 'CPU'}, {min(cores(), torch.get_num_threads())} thread(s)"


def _cost(host: scrambled.HostModel, image: np.ndarray) -> dict[str, Any]:
    """A multiply-add counts as two FLOPs. The plain form of attention is the one whose products torch counts."""
    network = host.network.cpu()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        network(torch.from_numpy(network.read(image)[None]))
    return {"parameters": sum(each.numel() for each in network.parameters()), "flops": counter.get_total_flops()}


def precisions(photos: corel.Corel, vectors: np.ndarray, depths: tuple[int, ...]) -> list[float]:
    """Through a sealed database at its default `probes`."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        encdb.create(Path(scratch, "db"), encdb.Key.generate(), dim=vectors.shape[1]) as db,
    ):
        db.insert(photos.stored.tolist(), vectors[photos.stored])
        found = db.search_many(db.trapdoors(vectors[photos.queries]), k=max(depths))
        ids = [list(found.ids[row]) for row in range(len(photos.queries))]
    return [photos.precision(ids, k) for k in depths]


def report_retrieval(preset: str, collection: str, data: Path) -> None:
    depths, photos = DEPTHS[preset], split(preset, collection, data)
    print(f"\n## {preset} on {collection}: {len(photos.stored):,} stored, {len(photos.queries):,} queries (paper)\n")
    print(f"| Run | {' | '.join(f'P@{k}' for k in depths)} | Parameters | MFLOPs | Training | Hardware |")
    print("|" + " --- |" * (len(depths) + 5))
    for name, run in RUNS.items():
        if (run.preset, run.photos) != (preset, collection) or not (file := FOLDER / f"{name}.npz").exists():
            continue
        with np.load(file) as saved:
            measured, facts = precisions(photos, saved["vectors"], depths), json.loads(str(saved["facts"]))
        cells = [f"{value:.3f}" + (f" ({run.paper[at]:.3f})" if run.paper else "") for at, value in enumerate(measured)]
        cells += [f"{facts['parameters'] / 1e6:.2f} M", f"{facts['flops'] / 1e6:,.0f}"]
        cells += [f"{facts['seconds']:.0f} s ({facts['cpu_seconds']:.0f} s of CPU)", facts["hardware"]]
        print(f"| {name} | {' | '.join(cells)} |")


def report_ciphers() -> None:
    print("\n## Encrypting one photo, key set-up included, on one thread\n")
    print("| Size | BlockScramble | HybridCipher |\n| --- | --- | --- |")
    key = encdb.Key.generate()
    ciphers = (lambda pixels: BlockScramble(key).encrypt(pixels, 0), lambda pixels: HybridCipher(key).encrypt(pixels))
    for width, height in ((384, 256), (1536, 1024), (4000, 3000)):
        pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
        times = [np.median(timeit.repeat(partial(encrypt, pixels), number=1, repeat=9)) for encrypt in ciphers]
        cells = (f"{each * 1e3:.1f} ms ({each * 1e9 / (width * height):.0f} ns a pixel)" for each in times)
        print(f"| {width} x {height} | {' | '.join(cells)} |")


def report_audit(data: Path) -> None:
    """What `encdb audit` finds, from cached features so that it takes seconds."""
    photos, extractor = corel.load("corel10k", data), build("dinov2")
    assert isinstance(extractor, Neural)
    features = photos.features(extractor)
    features = features - features.mean(axis=0)
    findings = audit(features @ principal_axes(features, 128), labels=photos.labels, known=300, limit=len(features))
    findings += scrambled_findings([square_photo(path) for path in photos.paths], photos.labels)
    header, rows = table(findings)
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")


def report(data: Path) -> None:
    if not (FOLDER / "vit-cpu.npz").exists():
        train("vit-cpu", data)
    report_ciphers()
    for preset, collection in dict.fromkeys((run.preset, run.photos) for run in RUNS.values()):
        report_retrieval(preset, collection, data)
    if missing := [name for name in RUNS if not (FOLDER / f"{name}.npz").exists()]:
        print(f"\nNot trained here. `python -m bench scrambled RUN...` trains any of: {' '.join(missing)}")


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", help=f"train these anew, and print no report: {', '.join(RUNS)}")
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--audit", action="store_true", help="print the leakage audit in place of the report")
    options = parser.parse_args(arguments)
    if unknown := set(options.runs) - set(RUNS):
        parser.error(f"unknown run {unknown.pop()}")
    for name in options.runs:
        train(name, options.data)
    if options.audit:
        report_audit(options.data)
    elif not options.runs:
        report(options.data)
