"""Routing rows to leaves, and splitting full ones. A bulk load is one very full leaf."""

import numpy as np

from encdb.index import codes
from encdb.index.beam import Beam
from encdb.index.jit import parallel, spans
from encdb.index.kmeans import CHUNK_FLOATS, groups_of, partition, reassign, recentre
from encdb.index.space import Space
from encdb.index.tree import Tree

CANDIDATES = 48  # leaves that a row may move to in one pass
BULK_PASSES = 10
ROUTING_BEAM, GLANCING_BEAM = 16, 2
MARGIN = 0.35  # of a leaf's squared radius; see `Beam`
MOST_MARGIN = 4  # times the median one: with more, a search for an outlier would first go to many tighter leaves
REMOTE = 6  # a leaf this many of its radii from the origin is remote; see `codes.encode`


def route(space: Space, tree: Tree, sources: np.ndarray) -> np.ndarray:
    """The nearest leaf to each of the vectors at `sources`."""
    chunks = spans(len(sources), CHUNK_FLOATS // space.width)
    return np.concatenate([tree.beam.nearest(space.points_at(sources[s]), 1, ROUTING_BEAM)[:, 0] for s in chunks])


def reroute(beam: Beam, points: np.ndarray, homes: np.ndarray) -> np.ndarray:
    """Each point's home, or a clearly nearer leaf. A glance suffices: a row that searches would miss has many such."""
    leaves = beam.better(points, homes, GLANCING_BEAM)
    moving = leaves != homes
    leaves[moving] = beam.better(points[moving], homes[moving], ROUTING_BEAM)
    return leaves


def encode(space: Space, tree: Tree, sources: np.ndarray, leaves: np.ndarray) -> np.ndarray:
    entries = np.zeros((len(sources), codes.entry_bytes(space.width)), np.uint8)
    pull = float(space.metric != "ip")

    def fill(span: slice) -> None:
        points = space.points_at(sources[span])
        codes.encode(points, leaves[span], tree.centroids, tree.remote, tree.margins, pull, entries[span])

    parallel(fill, spans(len(sources), CHUNK_FLOATS // 4 // space.width))
    return entries


def split(
    space: Space, tree: Tree, sources: np.ndarray, homes: np.ndarray, size: int, *, regroup: bool
) -> tuple[Tree, np.ndarray, np.ndarray]:
    """Replace some leaves by leaves of about `size` rows. `sources` and `homes` give all their rows.

    Returns the new tree, each row's leaf in it, and the new leaves, whose numbers may be those of old ones.
    """
    full = np.flatnonzero(np.bincount(homes))
    # Distances need no rotation. So where no old centroid takes part, only the new ones are rotated, not the rows.
    frame, rotation = space.steps() if len(full) == tree.beam.leaves else (space, None)

    def rotated(centroids: np.ndarray) -> np.ndarray:
        return rotation.points(centroids) if rotation else centroids

    def points_of(rows: np.ndarray) -> np.ndarray:
        return frame.points_at(sources[rows])

    def describe(span: slice) -> tuple[np.ndarray, np.ndarray]:
        """The centroids of some pieces, and their rows' median squared distances from them."""
        sizes = np.array([len(piece) for piece in pieces[span]])
        points, labels = (
            points_of(np.concatenate(pieces[span])),
            np.repeat(np.arange(len(sizes), dtype=np.int32), sizes),
        )
        means = np.zeros((len(sizes), space.width), np.float32)
        recentre(points, labels, means)
        points -= means[labels]
        squares = np.einsum("ij,ij->i", points, points)
        return means, squares[np.lexsort((squares, labels))][sizes.cumsum() - (sizes + 1) // 2]

    families = groups_of(homes)
    divided = parallel(lambda rows: partition(points_of, rows, size, 256), families, 1 if len(families) < 8 else None)
    pieces = [piece for family in divided for piece in family]
    described = parallel(describe, spans(len(pieces), max(1, CHUNK_FLOATS // 4 // (size * space.width))))
    centroids, spreads = map(np.concatenate, zip(*described, strict=True))

    tree, homes = tree.copy(), homes.copy()
    touched = tree.parent[full]
    tree.remove(full)
    fresh = tree.add(rotated(centroids))
    tree.remote[fresh], tree.margins[fresh] = np.square(centroids).sum(axis=1) > REMOTE**2 * spreads, MARGIN * spreads
    tree.margins[fresh] = tree.margins[fresh].clip(0, MOST_MARGIN * np.median(tree.margins[tree.level == 0]))
    homes[np.concatenate(pieces)] = np.repeat(fresh, [len(piece) for piece in pieces])
    if regroup:
        tree.regroup()
    else:
        tree.balance(np.concatenate([touched, tree.parent[fresh]]))

    # Only new leaves are recentred: moving a centroid means encoding all of its rows again.
    passes = BULK_PASSES if len(fresh) > 8 * len(full) else 2
    candidates = np.zeros((len(tree.level), CANDIDATES), np.int32)
    positions = tree.centroids.copy()
    positions[fresh] = centroids
    for turn in range(passes):
        if turn % 2 == 0:
            candidates[fresh, 1:] = tree.pack().nearest(tree.centroids[fresh], CANDIDATES - 1, ROUTING_BEAM)
            candidates[fresh, 0] = fresh  # first, so that a row stays on a tie
        moving = np.flatnonzero(np.isin(homes, fresh))
        homes[moving], means = reassign(frame, sources[moving], homes[moving], positions, candidates)
        if turn < passes - 1:
            positions[fresh], tree.centroids[fresh] = means[fresh], rotated(means[fresh])
    if regroup and passes > 2:
        tree.regroup()
    return tree, homes, fresh
