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
    from scipy.linalg import eigh  # Slow to import, and searches do not need it.

    width, rows = rows.shape[1], rows.astype(np.float64)
    span = None
    if len(rows) < width:  # The same problem, in the fewer dimensions that the sample spans.
        span, triangle = np.linalg.qr(rows.T)
        rows = triangle.T
    total, within = rows.T @ rows, None
    if labels is not None and (floor := _SHRINKAGE * np.trace(total) / width) > 0:
        means = class_means(rows, labels)
        within = (total - (means.T * np.bincount(labels)) @ means) / floor + np.eye(len(total))
    values, axes = eigh(total, within, subset_by_index=(max(len(total) - count, 0), len(total) - 1))
    axes = axes[:, values > values[-1] * 1e-10][:, ::-1]
    axes = axes if span is None else span @ axes
    if (missing := count - axes.shape[1]) > 0:
        filler = np.random.default_rng(0).standard_normal((width, missing))
        axes = np.hstack([axes, np.linalg.qr(np.hstack([axes, filler]))[0][:, -missing:]])
    return np.ascontiguousarray(axes, np.float32)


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
