"""Folder to committed database, beside a plain float32 timm loop over the same model and files."""

import argparse
import os
import shutil
import tempfile
import threading
import time
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

import encdb
from bench.datasets import CACHE
from bench.worker import apart
from encdb.extractors import build
from encdb.extractors.neural import DINOV2
from encdb.ingest import add
from encdb.machine import cores

LARGE = (4000, 3000)
DISTINCT_LARGE = 16
# The memory runs need many files, so they use a network that is quick.
QUICK_MODEL = "timm:regnety_002.pycls_in1k,size=64"


def large_photos(data: Path) -> list[Path]:
    """12-megapixel JPEGs tiled from Corel-1k at its own resolution, so that they hold a photo's detail throughout."""
    files = [CACHE / "12mp" / f"{number}.jpg" for number in range(DISTINCT_LARGE)]
    tiles, rng = sorted((data / "corel1k").glob("*.jpg")), np.random.default_rng(0)
    for file in files:
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            mosaic = Image.new("RGB", LARGE)
            for top in range(0, LARGE[1], 256):
                for left in range(0, LARGE[0], 256):
                    mosaic.paste(Image.open(tiles[rng.integers(len(tiles))]), (left, top))
            mosaic.save(file, quality=85)
    return files


def folder_of(sources: list[Path], count: int, folder: Path) -> Path:
    folder.mkdir()
    for number, source in enumerate(islice(cycle(sources), count)):
        os.symlink(source.resolve(), folder / f"{number:06}.jpg")
    return folder


def plain_loop(folder: Path, weights: str | None) -> tuple[float, str]:
    """Seconds for the loop that timm's documentation leads to, in batches of 16, on the device that encdb uses."""
    import timm
    import torch

    backbone = build("dinov2", weights=weights).backbones[0]
    overlay = {"file": str(backbone.file)}
    model = timm.create_model(DINOV2, pretrained=True, img_size=224, pretrained_cfg_overlay=overlay)
    model.eval().to(backbone.device)
    config = {**timm.data.resolve_model_data_config(model), "input_size": (3, 224, 224), "crop_mode": "squash"}
    transform = timm.data.create_transform(**config)

    def run(files: list[Path]) -> None:
        for start in range(0, len(files), 16):
            batch = torch.stack([transform(Image.open(file).convert("RGB")) for file in files[start : start + 16]])
            with torch.inference_mode():
                model(batch.to(backbone.device)).cpu()

    files = sorted(folder.iterdir())
    run(files[:16])
    started = time.perf_counter()
    run(files)
    return time.perf_counter() - started, f"{backbone.device.type}, encdb in {str(backbone.dtype)[6:]}"


def ours(folder: Path, weights: str | None, spec: str) -> tuple[float, float]:
    """Seconds from `create` to `close`, after the same warm-up as the plain loop, and peak private memory in MB."""
    key, extractor, scratch = (
        encdb.Key.generate(),
        build(spec, weights=weights),
        Path(tempfile.mkdtemp(dir=folder.parent)),
    )
    with encdb.create(scratch / "warm", key, extractor=extractor) as db:
        add(db, sorted(folder.iterdir())[:16])
    process, finished, peak = psutil.Process(), threading.Event(), 0

    def watch() -> None:
        nonlocal peak
        while not finished.wait(0.02):
            memory = process.memory_info()
            peak = max(peak, memory.rss - getattr(memory, "shared", 0))  # LMDB's map is the system's file cache.

    threading.Thread(target=watch, daemon=True).start()
    started = time.perf_counter()
    with encdb.create(scratch / "timed", key, extractor=extractor) as db:
        report = add(db, folder)
    seconds = time.perf_counter() - started
    finished.set()
    shutil.rmtree(scratch)
    if report.added != len(os.listdir(folder)):
        raise RuntimeError(f"not every file was added: {report}")
    return seconds, peak / 1e6


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench ingest", description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--small", type=int, default=512, help="number of small photos")
    parser.add_argument("--large", type=int, default=128, help="number of 12-megapixel photos")
    parser.add_argument("--only", choices=("speed", "memory"))
    parser.add_argument("--weights", help="a folder of weights, in place of the hub")
    options = parser.parse_args(arguments)
    small = sorted((options.data / "corel10k").glob("*.jpg"))
    if not small:
        parser.error(f"no photos in {options.data / 'corel10k'}")
    sets = {"small": (small, options.small), "12 MP": (large_photos(options.data), options.large)}

    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        if options.only != "memory":
            print(f"Photos a second with dinov2 on {cores()} cores\n")
            print("| Photos | Files | Device | timm loop | encdb | Ratio |\n" + "| --- " * 6 + "|")
            for name, (sources, count) in sets.items():
                folder = folder_of(sources, count, Path(scratch, name))
                theirs, device = apart(plain_loop, folder, options.weights)
                seconds, _ = apart(ours, folder, options.weights, "dinov2")
                rates = f"{count / theirs:.1f} | {count / seconds:.1f} | {theirs / seconds:.2f}x"
                print(f"| {name} | {count} | {device} | {rates} |", flush=True)
        if options.only != "speed":
            print(f"\nPeak private memory with {QUICK_MODEL}\n")
            print("| Photos | Files | MB of photos | Peak MB |\n" + "| --- " * 4 + "|")
            for name, (sources, least) in sets.items():
                for count in (least * 8, least * 32) if name == "small" else (least, least * 8):
                    folder = folder_of(sources, count, Path(scratch, f"{name}-{count}"))
                    size = sum(file.stat().st_size for file in folder.iterdir()) / 1e6
                    _, peak = apart(ours, folder, options.weights, QUICK_MODEL)
                    print(f"| {name} | {count:,} | {size:,.0f} | {peak:.0f} |", flush=True)
