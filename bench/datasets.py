"""The vector sets that the benchmarks run on, built once into a cache folder with exact ground truth."""

import ast
import os
import sysconfig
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
        found = distances(self.base, ids, self.queries[:count], self.metric)
        return float(np.mean((found <= self.truth[:count, k - 1 : k] * (1 + 1e-6) + 1e-7) & (ids >= 0)))


def distances(base: np.ndarray, ids: np.ndarray, queries: np.ndarray, metric: str) -> np.ndarray:
    """Float64 distances from each query to its own `ids` (queries x k). Cosine sets hold unit rows."""
    squares = np.array(
        [np.square(base[row] - query, dtype=np.float64).sum(axis=1) for row, query in zip(ids, queries, strict=True)]
    )
    return squares / 2 if metric == "cosine" else np.sqrt(squares)


def ground_truth(base: np.ndarray, queries: np.ndarray, metric: str) -> np.ndarray:
    import faiss

    _, ids = faiss.knn(queries, base, min(TRUTH_DEPTH, len(base)))
    return np.sort(distances(base, ids, queries, metric), axis=1)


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


def _cnn_2048(data: Path, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """ResNet-50's last feature map: 49 places in each of 2,041 photos, and 8 in each of 250 others."""

    def places(photos: list[Path], each: int) -> np.ndarray:
        maps = (found.reshape(2048, 49).T for found in _feature_maps("resnet50.a1_in1k", photos))
        return np.concatenate([found[rng.choice(49, each, replace=False)] for found in maps])

    base = rng.permutation(places(list(rng.choice(_photos(data, "corel10k"), 2041, replace=False)), 49))
    return base[:100_000], places(_photos(data, "corel1k")[::4], 8)


def _text_768(data: Path, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """DistilBERT's vectors for the tokens of the standard library's docstrings. The queries' are other docstrings."""
    import torch
    from transformers import AutoModel, AutoTokenizer

    name = "distilbert/distilbert-base-uncased"
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name).eval()
    trees = (ast.parse(path.read_bytes()) for path in Path(sysconfig.get_path("stdlib")).glob("*.py"))
    nodes = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.ClassDef))
    texts = sorted({" ".join(text.split()) for node in nodes if (text := ast.get_docstring(node))})
    remaining = iter(rng.permutation(len(texts)))

    def tokens(count: int, most: int) -> np.ndarray:
        found: list[np.ndarray] = []
        while len(found) < count:
            encoded = tokenizer(texts[next(remaining)], truncation=True, max_length=256, return_tensors="pt")
            with torch.inference_mode():
                states = model(encoded["input_ids"]).last_hidden_state[0, 1:-1].numpy()
            found.extend(rng.permutation(states)[:most])
        return _unit(rng.permutation(np.array(found[:count])))

    queries = tokens(QUERIES, 10)
    return tokens(100_000, 256), queries


type Builder = Callable[[Path, np.random.Generator], tuple[np.ndarray, np.ndarray]]
SETS: dict[str, tuple[str, Builder]] = {
    "sift-1m": ("l2", _sift_1m),
    "dino-500k": ("cosine", _dino_500k),
    "cnn-2048": ("l2", _cnn_2048),
    "text-768": ("cosine", _text_768),
}


def load(name: str, data: Path) -> VectorSet:
    """A set by name; `NAME@ROWS` is a random part of it."""
    if "@" in name:
        whole, rows = load(name.partition("@")[0], data), int(name.partition("@")[2])
        base = whole.base[np.random.default_rng(0).permutation(len(whole.base))[:rows]]
        if not (path := CACHE / f"{name}.truth.npy").exists():
            np.save(path, ground_truth(base, whole.queries, whole.metric))
        return VectorSet(name, whole.metric, base, whole.queries, np.load(path))
    metric, build = SETS[name]
    paths = [CACHE / f"{name}.{part}.npy" for part in ("base", "queries", "truth")]
    if not paths[-1].exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        base, queries = build(data, np.random.default_rng(0))
        for path, array in zip(paths, (base, queries, ground_truth(base, queries, metric)), strict=True):
            np.save(path, array)
    return VectorSet(name, metric, *(np.load(path) for path in paths))
