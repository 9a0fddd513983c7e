"""The four papers' systems, each under one name."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Preset:
    """`hash_only`: as published, the host ranks by Hamming distance alone and can open no row's vector."""

    extractor: str
    scheme: str
    options: dict[str, Any] = field(default_factory=dict)
    metric: str = "cosine"
    hash_only: bool = False


PRESETS = {
    "ppcbir": Preset("vlad-sift", "aspe", {"words": 32, "pca": 64}, metric="l2"),
    "ppircf": Preset("fused", "lwe", {"pca": 64, "bits": 64}, metric="l2", hash_only=True),
    "vit-eir": Preset("vit-eir", "sealed"),
    "hybrid-densenet": Preset("hybrid-densenet", "sealed"),
}
