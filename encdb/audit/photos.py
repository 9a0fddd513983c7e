"""What a host can rebuild of scrambled photos, with neither the key nor a model."""

from collections.abc import Iterator, Sequence

import numpy as np

from encdb.audit.attacks import chance, grouping
from encdb.audit.findings import HOST, Finding
from encdb.crypto.keys import Key
from encdb.crypto.perceptual import BlockScramble, HybridCipher, block_histograms, uncolour, unzigzag

GRID = 8
_COLOUR_BINS = 32


def rebuild_hybrid(scrambled: np.ndarray) -> np.ndarray:
    """The photo with each pixel's three values in unknown order. Their mean is its greyscale.

    The higher a bit, the more often neighbouring pixels agree in it, which puts each channel's bits back in order.
    """
    pixels = unzigzag(scrambled)
    changes = np.concatenate(
        [(pixels[1:] ^ pixels[:-1]).reshape(-1, 3), (pixels[:, 1:] ^ pixels[:, :-1]).reshape(-1, 3)]
    )
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1)
    for channel in range(3):
        roughness = np.bincount(changes[:, channel], minlength=256) @ bits
        pixels[..., channel] = np.packbits(bits[:, np.argsort(roughness)])[pixels[..., channel]]
    return pixels


def scrambled_findings(photos: Sequence[np.ndarray], labels: np.ndarray) -> Iterator[Finding]:
    """`photos` are uint8 squares whose side the grid divides."""
    blocks, hybrid = BlockScramble(Key.generate(), GRID), HybridCipher(Key.generate())
    names, exact = ("vit-eir", "hybrid-densenet"), []
    likeness: dict[str, list[float]] = {name: [] for name in names}
    colours: dict[str, list[np.ndarray]] = {name: [] for name in names}
    for row, photo in enumerate(photos):
        scrambled = blocks.encrypt(photo, row)
        seen, rebuilt = uncolour(scrambled, GRID), rebuild_hybrid(hybrid.encrypt(photo))
        true = {counts.tobytes() for counts in block_histograms(photo, GRID)}
        exact.append(np.mean([counts.tobytes() in true for counts in block_histograms(seen, GRID)]))
        for name, pixels in zip(names, (seen, np.sort(rebuilt, axis=2)), strict=True):
            likeness[name].append(_correlation(pixels, photo))
            colours[name].append(np.sqrt(block_histograms(pixels, 1, _COLOUR_BINS).ravel()))
    yield Finding("vit-eir", HOST, "rebuilt with no key: share of exact block histograms", float(np.mean(exact)), 0)
    for name in names:
        median = float(np.median(likeness[name]))
        yield Finding(name, HOST, "rebuilt with no key: correlation with the greyscale photo", median, 0)
        share = grouping(np.array(colours[name]), labels)
        yield Finding(name, HOST, "grouping by the colours of scrambled photos", share, chance(labels))


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    a, b = (grey - grey.mean() for grey in (each.reshape(-1, 3) @ np.ones(3) for each in (first, second)))
    return float(a @ b / max(np.linalg.norm(a) * np.linalg.norm(b), 1e-30))
