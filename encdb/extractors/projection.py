"""Linear maps learned from sample vectors."""

import numpy as np

_SHRINKAGE = 0.1  # of the mean variance, added to that within classes in every direction
_ROTATION_STEPS = 50


def unit(rows: np.ndarray) -> np.ndarray:
    """Rows scaled to length 1. A zero row, which has no direction and no cosine, becomes the diagonal."""
    lengths = np.linalg.norm(rows, axis=-1, keepdims=True)
    return np.where(lengths > 0, rows / np.where(lengths > 0, lengths, 1), rows.shape[-1] ** -0.5).astype(np.float32)


def principal_axes(rows: np.ndarray, count: int, labels: np.ndarray | None = None) -> np.ndarray:
    """A (width, count) projection of centred rows onto their directions of most variance.

    With labels, the spread within classes is evened out first, which makes it a linear discriminant. Where the
    sample spans fewer than `count` directions, random ones make up the rest, so that later photos still differ.
    """
    rows = rows.astype(np.float64)
    values, axes = _spectrum(rows)
    if labels is not None and len(values):
        inside = rows @ axes
        within = inside - class_means(inside, labels)[labels]
        floor = _SHRINKAGE * values.sum() / rows.shape[1]
        spreads, directions = np.linalg.eigh(within.T @ within)
        whiten = directions * np.sqrt(floor / (spreads + floor))
        axes = axes @ whiten @ _spectrum(inside @ whiten)[1]
    if (missing := count - axes.shape[1]) > 0:
        filler = np.random.default_rng(0).standard_normal((rows.shape[1], missing))
        axes = np.hstack([axes, np.linalg.qr(np.hstack([axes, filler]))[0][:, -missing:]])
    return axes[:, :count].astype(np.float32)


def class_means(rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    sums = np.zeros((labels.max() + 1, rows.shape[1]))
    np.add.at(sums, labels, rows)
    return sums / np.bincount(labels)[:, None]


def quantizing_rotation(rows: np.ndarray, bits: int) -> np.ndarray:
    """A (width, bits) rotation after which taking signs loses least: Gong and Lazebnik's iterative quantization."""
    target = np.random.default_rng(0).standard_normal((rows.shape[1], bits)).astype(np.float32)
    for _ in range(_ROTATION_STEPS):
        left, _, right = np.linalg.svd(target, full_matrices=False)
        rotation = left @ right
        target = rows.T @ np.sign(rows @ rotation) + 1e-3 * rotation  # The last term holds axes that no row uses.
    return rotation


def _spectrum(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The non-zero eigenvalues of rows.T @ rows, largest first, and their vectors, by the smaller Gram matrix."""
    wide = len(rows) < rows.shape[1]
    values, vectors = np.linalg.eigh(rows @ rows.T if wide else rows.T @ rows)
    keep = np.flatnonzero(values > values[-1] * 1e-10)[::-1]
    values, vectors = values[keep], vectors[:, keep]
    return values, rows.T @ vectors / np.sqrt(values) if wide else vectors
