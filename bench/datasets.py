"""The vector sets that the benchmarks run on, built once into a cache folder with exact ground truth."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

CACHE = Path(os.environ.get("ENCDB_BENCH_CACHE", Path.home() / ".cache" / "encdb-bench"))
QUERIES = 2_000
TRUTH_DEPTH = 100


@dataclass
class VectorSet:
    """Rows, queries, and each query's exact distances to its nearest rows."""

    name: str
    metric: str
    base: np.ndarray
    queries: np.ndarray
    truth: np.ndarray

    def recall(self, ids: np.ndarray) -> float:
        """Share of `ids` (queries x k) no farther than the true k-th neighbour, so that ties count."""
        count, k = ids.shape
        found = distances(self.base[ids], self.queries[:count], self.metric)
        return float(np.mean((found <= self.truth[:count, k - 1 : k] * (1 + 1e-6) + 1e-7) & (ids >= 0)))


def distances(rows: np.ndarray, queries: np.ndarray, metric: str) -> np.ndarray:
    """Float64 distances from each query to its own rows (queries x k x dim). Cosine sets hold unit rows."""
    squares = np.square(rows - queries[:, None, :], dtype=np.float64).sum(axis=2)
    return squares / 2 if metric == "cosine" else np.sqrt(squares)


def ground_truth(base: np.ndarray, queries: np.ndarray, metric: str) -> np.ndarray:
    import faiss

    _, ids = faiss.knn(queries, base, min(TRUTH_DEPTH, len(base)))
    return np.sort(distances(base[ids], queries, metric), axis=1)


def _photos(data: Path, name: str) -> list[Path]:
    return sorted((data / name).glob("*.jpg"))


def _sift(photos: list[Path], count: int, rng: np.random.Generator) -> np.ndarray:
    import cv2

    sift = cv2.SIFT.create()
    found = (sift.detectAndCompute(cv2.imread(str(path), cv2.IMREAD_GRAYSCALE), None)[1] for path in photos)
    rows = np.concatenate([each.astype(np.uint8) for each in found if each is not None])
    return rows[rng.choice(len(rows), count, replace=False)].astype(np.float32)


def _feature_maps(model_name: str, photos: list[Path], **options: int) -> Iterator[np.ndarray]:
    """Each photo's unpooled features from a timm model at 224 pixels."""
    import timm
    import torch
    from PIL import Image

    model = timm.create_model(model_name, pretrained=True, **options).eval()
    config = timm.data.resolve_model_data_config(model)
    mean, std = np.float32(config["mean"]), np.float32(config["std"])
    for start in range(0, len(photos), 16):
        pixels = [Image.open(path).convert("RGB").resize((224, 224)) for path in photos[start : start + 16]]
        batch = torch.from_numpy((np.stack(pixels).astype(np.float32) / 255 - mean) / std).permute(0, 3, 1, 2)
        with torch.inference_mode():
            yield from model.forward_features(batch).numpy()


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def _patch_tokens(photos: list[Path], each: int, rng: np.random.Generator) -> np.ndarray:
    maps = _feature_maps("vit_small_patch14_dinov2.lvd142m", photos, img_size=224)
    return _unit(np.concatenate([tokens[1 + rng.choice(256, each, replace=False)] for tokens in maps]))


def _sift_1m(data: Path, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    return _sift(_photos(data, "corel10k"), 1_000_000, rng), _sift(_photos(data, "corel1k"), QUERIES, rng)


def sift_pool(data: Path) -> np.ndarray:
    """1.81 million SIFT descriptors in random order, as uint8."""
    path = CACHE / "sift-pool.npy"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        np.save(path, _sift(_photos(data, "corel10k"), 1_810_000, np.random.default_rng(1)).astype(np.uint8))
    return np.load(path)


def _dino_500k(data: Path, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    return _patch_tokens(_photos(data, "corel10k"), 50, rng), _patch_tokens(_photos(data, "corel1k"), 2, rng)


Builder = Callable[[Path, np.random.Generator], tuple[np.ndarray, np.ndarray]]
SETS: dict[str, tuple[str, Builder]] = {"sift-1m": ("l2", _sift_1m), "dino-500k": ("cosine", _dino_500k)}


def load(name: str, data: Path) -> VectorSet:
    metric, build = SETS[name]
    paths = [CACHE / f"{name}.{part}.npy" for part in ("base", "queries", "truth")]
    if not paths[-1].exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        base, queries = build(data, np.random.default_rng(0))
        for path, array in zip(paths, (base, queries, ground_truth(base, queries, metric)), strict=True):
            np.save(path, array)
    return VectorSet(name, metric, *(np.load(path) for path in paths))
