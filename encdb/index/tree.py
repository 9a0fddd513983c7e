"""The tree's shape: leaves come and go, and the levels above follow them."""

from dataclasses import dataclass

import numpy as np

from encdb.index.beam import Beam
from encdb.index.kmeans import groups_of, nearest, partition, recentre
from encdb.lazy import cached_property

FANOUT = 48
MOST_CHILDREN = 3 * FANOUT
MOST_AT_TOP = 2048
FLAT_LEAVES = 128  # up to here, a search reads every leaf's centroid
_HEADER_BYTES = 12


@dataclass
class Tree:
    """Nodes by number. Level 0 is a leaf and -1 a free number; the top level's parent is -1.

    Only a fresh `copy` may be changed, and only before its `beam` is read.
    """

    parent: np.ndarray  # int32
    level: np.ndarray  # int8
    remote: np.ndarray  # uint8; see `codes.encode`
    margins: np.ndarray  # float32; see `Beam`
    centroids: np.ndarray  # float32 (nodes, width)

    @staticmethod
    def entry_bytes(width: int) -> int:
        return _HEADER_BYTES + 4 * width

    @classmethod
    def from_entries(cls, nodes: np.ndarray, entries: np.ndarray) -> Tree:
        size = int(nodes.max(initial=-1)) + 1
        tree = cls._blank(size, (entries.shape[1] - _HEADER_BYTES) // 4)
        tree.parent[nodes] = entries[:, :4].view("<i4")[:, 0]
        tree.level[nodes], tree.remote[nodes] = entries[:, 4], entries[:, 5]
        tree.margins[nodes] = entries[:, 8:12].view("<f4")[:, 0]
        tree.centroids[nodes] = entries[:, _HEADER_BYTES:].view("<f4")
        return tree

    @classmethod
    def _blank(cls, size: int, width: int) -> Tree:
        centroids = np.zeros((size, width), np.float32)
        parent, level = np.full(size, -1, np.int32), np.full(size, -1, np.int8)
        return cls(parent, level, np.zeros(size, np.uint8), np.zeros(size, np.float32), centroids)

    def entries(self, nodes: np.ndarray, protected: np.ndarray | None = None) -> np.ndarray:
        """The stored form of some nodes; for a host, just their places and their `protected` centroids."""
        header = np.zeros((len(nodes), _HEADER_BYTES), np.uint8)
        header[:, :4], header[:, 4] = self.parent[nodes, None].astype("<i4").view(np.uint8), self.level[nodes]
        if protected is None:
            header[:, 5], header[:, 8:] = self.remote[nodes], self.margins[nodes, None].astype("<f4").view(np.uint8)
        centroids = self.centroids[nodes] if protected is None else protected
        return np.hstack([header, centroids.astype("<f4").view(np.uint8)])

    def copy(self) -> Tree:
        return Tree(
            self.parent.copy(), self.level.copy(), self.remote.copy(), self.margins.copy(), self.centroids.copy()
        )

    @cached_property
    def beam(self) -> Beam:
        return self.pack()

    def pack(self, leaves: np.ndarray | None = None, handicaps: np.ndarray | float = 0) -> Beam:
        """The tree ready for searching; with `leaves`, only those and the nodes above them.

        `handicaps` are added to the nodes' scores, so that they are taken later.
        """
        level = self.level
        if leaves is not None:
            level, nodes = np.full_like(level, -1), leaves
            while len(nodes):
                level[nodes] = self.level[nodes]
                nodes = np.unique(self.parent[nodes])
                nodes = nodes[nodes >= 0]
        return Beam(self.parent, level, self.centroids, self.remote, self.margins + handicaps)

    def at_level(self, level: int) -> np.ndarray:
        return np.flatnonzero(self.level == level).astype(np.int32)

    def differences(self, old: Tree) -> np.ndarray:
        """The nodes that are new, gone or changed since `old`, which has no more numbers than this tree."""
        size = len(old.level)
        changed = self.level >= 0
        changed[:size] = (self.level[:size] != old.level) | (self.parent[:size] != old.parent)
        changed[:size] |= (self.remote[:size] != old.remote) | (self.margins[:size] != old.margins)
        changed[:size] |= (self.centroids[:size] != old.centroids).any(axis=1)
        return np.flatnonzero(changed)

    def add(self, centroids: np.ndarray, level: int = 0) -> np.ndarray:
        """New nodes, each under the nearest node of the level above."""
        if (short := len(centroids) - np.count_nonzero(self.level < 0)) > 0:
            more = self._blank(int(short), self.centroids.shape[1])
            for name in ("parent", "level", "remote", "margins", "centroids"):
                setattr(self, name, np.concatenate([getattr(self, name), getattr(more, name)]))
        nodes, above = self.at_level(-1)[: len(centroids)], self.at_level(level + 1)
        self.parent[nodes] = above[nearest(centroids, self.centroids[above])] if len(above) else -1
        self.level[nodes], self.remote[nodes], self.margins[nodes], self.centroids[nodes] = level, 0, 0, centroids
        return nodes

    def remove(self, nodes: np.ndarray) -> None:
        self.level[nodes], self.parent[nodes] = -1, -1

    def _gather(self, children: np.ndarray, level: int) -> None:
        """Cluster nodes under new parents."""
        clusters = partition(lambda nodes: self.centroids[nodes], children, FANOUT, 1024)
        parents = self.add(np.stack([self.centroids[cluster].mean(axis=0) for cluster in clusters]), level)
        for parent, cluster in zip(parents, clusters, strict=True):
            self.parent[cluster] = parent

    def regroup(self) -> None:
        """Build every level above the leaves anew."""
        self.remove(np.flatnonzero(self.level > 0))
        self.parent[:] = -1
        self.balance(np.empty(0, np.int32))

    def balance(self, touched: np.ndarray) -> None:
        """After the `touched` nodes gained or lost children: split, drop or recentre them, and deepen the tree."""
        for level in range(1, int(self.level.max(initial=0)) + 1):
            touched = np.unique(touched[touched >= 0])
            above = self.parent[touched]
            children = np.flatnonzero(np.isin(self.parent, touched)).astype(np.int32)
            places = np.searchsorted(touched, self.parent[children]).astype(np.int32)
            means = self.centroids[touched]
            counts = recentre(self.centroids[children], places, means)
            self.centroids[touched] = means
            self.remove(touched[(counts == 0) | (counts > MOST_CHILDREN)])
            crowded = [children[group] for group in groups_of(places) if len(group) > MOST_CHILDREN]
            for family in crowded:
                self._gather(family, level)
            touched = np.concatenate([above, *(self.parent[self.parent[family]] for family in crowded)])
        top = int(self.level.max(initial=0))
        while len(nodes := self.at_level(top)) > (MOST_AT_TOP if top else FLAT_LEAVES):
            top += 1
            self._gather(nodes, top)
