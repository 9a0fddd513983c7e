"""The attacks on vectors, and their scores. Arrays in, numbers out."""

import numpy as np

from encdb.extractors.projection import unit

NEIGHBOURS = 10


def chance(labels: np.ndarray) -> float:
    """How often two different rows, drawn at random, share a category."""
    counts = np.unique(labels, return_counts=True)[1]
    return float((counts * (counts - 1)).sum() / (len(labels) * (len(labels) - 1)))


def grouping(rows: np.ndarray, labels: np.ndarray) -> float:
    """The share of each row's nearest others, by the cosine of centred rows, that are in its category."""
    # A shuffle keeps ties from favouring neighbours in the sample's order, which often follows the categories.
    order = np.random.default_rng(0).permutation(len(rows))
    points, labels = unit(rows - rows.mean(axis=0))[order], labels[order]
    k, same = min(NEIGHBOURS, len(rows) - 1), 0
    for start in range(0, len(points), 1024):
        far = -points[start : start + 1024] @ points.T
        np.fill_diagonal(far[:, start:], np.inf)
        same += np.sum(labels[np.argpartition(far, k - 1, axis=1)[:, :k]] == labels[start : start + 1024, None])
    return float(same / (len(points) * k))


def whiten(rows: np.ndarray) -> np.ndarray:
    """Undo any secret invertible matrix, up to a rotation, which changes no distance."""
    left, sizes, _ = np.linalg.svd(rows - rows.mean(axis=0), full_matrices=False)
    return left[:, sizes > sizes[0] * 1e-6]


def recovery(rows: np.ndarray, vectors: np.ndarray, known: int) -> float:
    """Fit a linear map on the first `known` pairs. The median cosine of the other rows' images to their vectors.

    Both are centred, so that guessing the mean, which all of a model's vectors lie close to, scores nothing.
    """
    rows, vectors = (each - each[:known].mean(axis=0, dtype=np.float64) for each in (rows, vectors))
    guesses = rows[known:] @ np.linalg.lstsq(rows[:known], vectors[:known], rcond=1e-9)[0]
    truth = vectors[known:] - vectors[known:].mean(axis=0)
    return float(np.median(np.sum(unit(guesses - guesses.mean(axis=0)) * unit(truth), axis=1)))
