"""The two networks that run on scrambled photos."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from PIL import Image

from encdb.crypto.perceptual import block_histograms, uncolour, unzigzag
from encdb.errors import ExtractorError
from encdb.extractors.backbone import Backbone
from encdb.extractors.projection import class_means, unit
from encdb.extras import needs

with needs("vision", "a model of scrambled photos"):
    import timm
    import torch
    from timm.models.densenet import DenseNet
    from timm.models.vision_transformer import VisionTransformer
    from torch import nn
    from torchvision.models.mobilenetv2 import InvertedResidual

SMALL = "small"
LEVELS, BINS, QUANTILES, HUES = 256, 64, 16, 11
SMALL_VIT: dict[str, Any] = {"embed_dim": 128, "depth": 3, "num_heads": 4, "mlp_ratio": 2}
SMALL_DENSENET: dict[str, Any] = {"growth_rate": 16, "block_config": (2, 4, 4, 4)}
TRAINING_BLOCKS_PER_GRID = 3
COSINE_SCALE = 16

type Encrypt = Callable[[np.ndarray], np.ndarray]


class Network(nn.Module):
    """Scrambled pixels to a unit vector. `pretrained` is None for random weights, or "" for the hub's, or a folder."""

    centres: torch.Tensor

    def __init__(self, size: int, dim: int) -> None:
        super().__init__()
        self.size, self.dim = size, dim
        self.register_buffer("centres", torch.zeros(1, dim))
        #: Parameters that start from pretrained values, and so learn more slowly.
        self.inherited: set[nn.Parameter] = set()

    def read(self, scrambled: np.ndarray) -> np.ndarray:
        """The input of `forward` for one scrambled photo. It needs no key."""
        raise NotImplementedError

    def example(self, plain: np.ndarray, encrypt: Encrypt, rng: np.random.Generator) -> np.ndarray:
        """A training input from a crop of a plain photo. Two examples may be spliced along their first axis."""
        raise NotImplementedError

    def vectors(self, scrambled: Iterable[np.ndarray]) -> np.ndarray:
        inputs = torch.from_numpy(np.stack([self.read(pixels) for pixels in scrambled]))
        with torch.inference_mode():
            return self.gather(self(inputs.to(self.centres.device))).cpu().numpy()

    def gather(self, vectors: torch.Tensor) -> torch.Tensor:
        """Move each vector halfway to the centres of its likely classes, so that its neighbours share its class."""
        likely = (COSINE_SCALE * vectors @ self.centres.T).softmax(dim=1) @ self.centres
        return nn.functional.normalize(vectors + nn.functional.normalize(likely))

    def find_centres(self, vectors: np.ndarray, labels: np.ndarray) -> None:
        """From the training photos' vectors. Until this is called, `gather` changes nothing."""
        self.centres = torch.from_numpy(unit(class_means(vectors, labels))).to(self.centres.device)

    def _backbone(self, name: str, kind: type, small: dict[str, Any], pretrained: str | None) -> Any:
        if name == SMALL:
            return kind(num_classes=0, **small)
        # A name with a source, such as "hf-hub:...", would let a model file make the host fetch from anywhere.
        if ":" in name or not timm.is_model(name):
            raise ExtractorError(f"the backbone is {SMALL!r} or the name of a timm {kind.__name__}, not {name!r}")
        with torch.device("meta"):
            if type(timm.create_model(name.partition(".")[0])) is not kind:
                raise ExtractorError(f"the backbone must be a {kind.__name__}, and {name} is not one")
        if pretrained is None:
            return timm.create_model(name, num_classes=0)
        overlay = {"file": str(Backbone(name, self.size, pretrained).file), "custom_load": False}
        model = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, num_classes=0)
        self.inherited = set(model.parameters())
        return model


class Projection(nn.Sequential):
    def __init__(self, width: int, dim: int) -> None:
        super().__init__(nn.Linear(width, dim, bias=False), nn.BatchNorm1d(dim))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return nn.functional.normalize(super().forward(features).float())


class BlockFeatures(nn.Module):
    """From a block's three histograms (..., 3, LEVELS): coarser ones, and the colours that they imply.

    Scrambling parts a pixel's channels, but in a photo they rise and fall together, so that equal quantiles of the
    three make about a colour that was there. Shares go in as square roots, so that a few full bins drown no others.
    """

    WIDTH = 3 * BINS + 4 * QUANTILES - 1 + HUES**2

    def forward(self, shares: torch.Tensor) -> torch.Tensor:
        with torch.autocast(shares.device.type, enabled=False):
            ranks = ((torch.arange(QUANTILES) + 0.5) / QUANTILES + 1e-5).to(shares)  # off the ties of whole counts
            levels = torch.searchsorted(shares.cumsum(-1), ranks.expand(*shares.shape[:-1], -1).contiguous()).float()
            (red, green, blue), light = levels.unbind(-2), levels.mean(-2)
            chroma = torch.asinh(torch.stack([red - green, (red + green) / 2 - blue], -2) / 4)
            near = (1 - (chroma[..., None] / 0.8 - torch.arange(HUES).to(shares) + HUES // 2).abs()).clamp(min=0)
            colours = near[..., 0, :, :].mT @ near[..., 1, :, :] / QUANTILES
            parts = [  # each scaled to about unit length
                shares.unflatten(-1, (BINS, -1)).sum(-1).sqrt().flatten(-2),
                chroma.flatten(-2) * 0.06,
                (light - 128) / 640,
                (light.diff() + 0.5).log() * 0.1,
                colours.sqrt().flatten(-2) * 1.5,
            ]
        return torch.cat(parts, -1)


class HistogramTransformer(Network):
    """With no position embedding, its result does not depend on the order of the blocks."""

    def __init__(self, size: int, dim: int, backbone: str, grid: int, pretrained: str | None = None) -> None:
        super().__init__(size, dim)
        vit = self._backbone(backbone, VisionTransformer, SMALL_VIT, pretrained)
        self.grid, width = grid, vit.embed_dim
        self.embed = nn.Sequential(BlockFeatures(), nn.Linear(BlockFeatures.WIDTH, width), nn.LayerNorm(width))
        self.token = nn.Parameter(torch.zeros(1, 1, width)) if vit.cls_token is None else vit.cls_token
        self.blocks, self.norm = vit.blocks, vit.norm
        self.project = Projection(width, dim)

    def read(self, scrambled: np.ndarray) -> np.ndarray:
        return self._shares(block_histograms(uncolour(scrambled, self.grid), self.grid, LEVELS))

    def example(self, plain: np.ndarray, encrypt: Encrypt, rng: np.random.Generator) -> np.ndarray:
        # The host's histograms are the plain blocks', so scrambling first would change nothing. Dropping most
        # blocks regularises, and cuts the work as much.
        kept = rng.permutation(self.grid**2)[: TRAINING_BLOCKS_PER_GRID * self.grid]
        return self._shares(block_histograms(plain, self.grid, LEVELS)[kept])

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        sequence = torch.cat([self.token.expand(len(tokens), -1, -1), self.embed(tokens)], dim=1)
        return self.project(self.norm(self.blocks(sequence)[:, 0]))

    @staticmethod
    def _shares(counts: np.ndarray) -> np.ndarray:
        return counts.astype(np.float32) / np.float32(counts[0, 0].sum())


class BitPlanes(nn.Module):
    """Learns the worth of each bit of each channel. Starting from equal weights, it does as well under any key.

    Where each pixel's channels are shuffled, a convolution can use them only as a set, so they are sorted.
    """

    PACE = 16  # Worths span a factor of 128, which their logarithms must cross within a few hundred steps.

    def __init__(self, sorts: bool) -> None:
        super().__init__()
        self.sorts = sorts
        self.worth = nn.Parameter(torch.zeros(3, 8))
        self.norm = nn.BatchNorm2d(3)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        bits = pixels[..., None] >> torch.arange(8, dtype=torch.uint8, device=pixels.device) & 1
        values = (bits * (self.PACE * self.worth).softmax(dim=1)).sum(dim=-1)
        if self.sorts:
            high, low = values.amax(dim=-1), values.amin(dim=-1)
            values = torch.stack([high, values.sum(dim=-1) - high - low, low], dim=-1)
        return self.norm(values.permute(0, 3, 1, 2))


class Values(nn.Module):
    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return ((pixels.float() - 128) / 64).permute(0, 3, 1, 2)


class InvertedDenseNet(Network):
    def __init__(
        self, size: int, dim: int, backbone: str, steps: str, raw: bool, inverted: bool, pretrained: str | None = None
    ) -> None:
        super().__init__(size, dim)
        densenet = self._backbone(backbone, DenseNet, SMALL_DENSENET, pretrained)
        self.unzigzags = "zigzag" in steps and not raw
        self.front = BitPlanes("channel" in steps) if "bit" in steps and not raw else Values()
        self.features, width = densenet.features, densenet.num_features
        if inverted:
            inputs = self.features.transition3.conv.out_channels
            self.features.denseblock4 = nn.Sequential(
                InvertedResidual(inputs, inputs // 2, stride=1, expand_ratio=2),
                InvertedResidual(inputs // 2, inputs // 2, stride=1, expand_ratio=3),
                nn.Conv2d(inputs // 2, width, 1, bias=False),
            )
            self.features.norm5.reset_parameters()
        self.project = Projection(width, dim)

    def read(self, scrambled: np.ndarray) -> np.ndarray:
        return unzigzag(scrambled) if self.unzigzags else scrambled

    def example(self, plain: np.ndarray, encrypt: Encrypt, rng: np.random.Generator) -> np.ndarray:
        image = Image.fromarray(plain).resize((self.size, self.size), Image.Resampling.BICUBIC)
        mirrored = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if rng.random() < 0.5 else image
        return self.read(encrypt(np.asarray(mirrored)))

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.project(self.features(self.front(pixels)).mean(dim=(2, 3)))


NETWORKS: dict[str, Callable[..., Network]] = {"vit-eir": HistogramTransformer, "hybrid-densenet": InvertedDenseNet}
