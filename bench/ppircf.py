"""PPIRCF on Corel-10k, and the extractors by themselves."""

import math
from pathlib import Path

import numpy as np

from bench import corel
from bench.corel import Corel
from bench.retrieval import COST_COLUMNS, fitted, heading, measure, row
from encdb.extractors import build
from encdb.extractors.neural import REGNET

DEPTHS = (10, 20, 30, 40, 50)
EPSILONS = (1, 2, 4, 6, 8, math.inf)
# Liang et al., Table I: P@10 to P@50 for each number of PCA dimensions and hash bits.
TABLE_1 = {
    (32, 32): (0.825, 0.815, 0.806, 0.784, 0.771),
    (32, 64): (0.841, 0.843, 0.819, 0.795, 0.776),
    (32, 128): (0.852, 0.842, 0.825, 0.804, 0.774),
    (64, 32): (0.883, 0.866, 0.848, 0.829, 0.813),
    (64, 64): (0.905, 0.870, 0.839, 0.819, 0.807),
    (64, 128): (0.912, 0.875, 0.843, 0.822, 0.808),
    (128, 32): (0.908, 0.887, 0.870, 0.845, 0.825),
    (128, 64): (0.907, 0.885, 0.871, 0.848, 0.830),
    (128, 128): (0.932, 0.897, 0.872, 0.853, 0.838),
}


def extractors(data: Path) -> None:
    photos = corel.load("corel10k", data)
    heading("Extractors on Corel-10k, under sealed", ["Extractor", "Labels", "P@10", "P@50"])
    for name in ("dinov2", f"timm:{REGNET}", "fused"):
        vectors = photos.features(build(name))
        for spec, labels in ((name, False), (f"{name},pca=128", False), (f"{name},pca=128", True)):
            extractor = build(spec)
            result = measure(photos, fitted(extractor, vectors, photos, labels), (10, 50), extractor=extractor)
            row(f"`{spec}`", "yes" if labels else "no", *result.accuracy())


def report(data: Path) -> None:
    photos = corel.load("corel10k", data)
    vectors = photos.features(build("fused"))
    _accuracy(photos, vectors)
    _costs(photos, vectors)
    _epsilon(photos, vectors)


def _system(photos: Corel, vectors: np.ndarray, pca: int, bits: int, labels: bool):
    """Fits once, and returns a function that measures."""
    extractor = build("fused", pca=pca, bits=bits)
    features = fitted(extractor, vectors, photos, labels)
    return lambda depths, **options: measure(photos, features, depths, preset="ppircf", extractor=extractor, **options)


def _accuracy(photos: Corel, vectors: np.ndarray) -> None:
    heading(
        "PPIRCF on Corel-10k, ranked by a host under lwe: P@10 / 20 / 30 / 40 / 50",
        ["PCA + bits", "Paper", "With labels", "With labels, published", "No labels", "No labels, published"],
    )
    for (pca, bits), paper in TABLE_1.items():
        systems = [_system(photos, vectors, pca, bits, labels) for labels in (True, False)]
        ours = [run(DEPTHS, published=published).accuracy() for run in systems for published in (False, True)]
        row(f"{pca}+{bits}", *(" / ".join(cell) for cell in ([f"{value:.3f}" for value in paper], *ours)))


def _costs(photos: Corel, vectors: np.ndarray) -> None:
    heading("PPIRCF's costs (the paper's times are only plotted)", ["System", "Photos", *COST_COLUMNS])
    row("paper, 64+64", "1,000", "1.28", "2 KB", "", "", "")
    for size, count in ((64, 1000), (32, 8000), (64, 8000), (128, 8000)):
        run = _system(photos.subset(count), vectors, size, size, True)
        for published in (True, False):
            row(f"{size}+{size}" + ", published" * published, f"{count:,}", *run((10,), published=published).costs())


def _epsilon(photos: Corel, vectors: np.ndarray) -> None:
    heading(
        "P@10 at 64+64 by epsilon",
        ["Epsilon a bit", "Whole code", "With labels", "With labels, published", "No labels", "No labels, published"],
    )
    systems = [_system(photos, vectors, 64, 64, labels) for labels in (True, False)]
    for epsilon in EPSILONS:
        ours = [run((10,), published=published, epsilon=epsilon) for run in systems for published in (False, True)]
        row(epsilon, 64 * epsilon, *(result.accuracy()[0] for result in ours))
