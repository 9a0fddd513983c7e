"""The full consistency check: every block is read from the store again, and every table agrees with the records."""

import numpy as np

from encdb.engine import images
from encdb.engine.blocks import Blocks, split_names
from encdb.engine.indexer import leaf_keys
from encdb.engine.keyed import KeyedSnapshot
from encdb.engine.records import Extras
from encdb.errors import IntegrityError
from encdb.index import codes, split
from encdb.index.jit import spans
from encdb.index.layout import addresses

_CACHE_BYTES = 1 << 26


def _require(condition: object, finding: str) -> None:
    if not condition:
        raise IntegrityError(f"the database is inconsistent: {finding}")


def check(latest: KeyedSnapshot) -> None:
    ring, store = latest.ring, latest.blocks.store
    blocks = Blocks(store, ring.database, ring.index, ring.records)
    restore = KeyedSnapshot.restore_tables
    tables = restore(blocks, latest.shared, None) | restore(blocks, latest.private, None)
    snapshot = KeyedSnapshot(latest.raw, ring, blocks, latest.shared, latest.private, tables, _CACHE_BYTES, None)

    rows = snapshot.live_rows()
    _require(len(rows) == snapshot.count == tables["ids"].read().size, "the counts of rows and ids differ")
    homes = _check_tree(snapshot, rows)
    names = snapshot.names() + _check_records(snapshot, rows, homes)
    _require(len(set(names)) == len(names), "a block is named twice")
    unread = split_names(b"".join(snapshot.private["blobs"].values()))
    if snapshot.settings.hosted:
        unread += split_names(snapshot.groups.values[:, 48:].tobytes())
    for span in spans(len(unread), 64):
        blocks.fetch(unread[span])
    stored = store.sizes()
    if store.root() == latest.raw:
        _require(stored.keys() == set(names), f"{len(stored.keys() ^ set(names))} blocks are stray or unlisted")


def _check_tree(snapshot: KeyedSnapshot, rows: np.ndarray) -> np.ndarray:
    """Returns each row's leaf."""
    tables, tree = snapshot.tables, snapshot.tree
    run = tables["homes"].read()
    _require(np.array_equal(run.keys, rows), "some rows have no leaf")
    homes = run.values.view("<i4")[:, 0].copy()
    for kind in tables.keys() & {"leaves", "host_leaves"}:
        _require(np.array_equal(tables[kind].read().keys, np.sort(leaf_keys(homes, rows))), f"{kind} hold other rows")
    leaves, sizes = np.unique(homes, return_counts=True)
    _require(np.array_equal(leaves, tree.at_level(0)), "the tree has other leaves than the rows")
    run = tables["sizes"].read()
    stored = run.values.view("<i4")[:, 0]
    _require(np.array_equal(run.keys[stored != 0], leaves), "sizes are kept for other leaves")
    _require(np.array_equal(stored[stored != 0], sizes), "a leaf's size is wrong")

    nodes = np.flatnonzero(tree.level >= 0)
    level, parent = tree.level[nodes], tree.parent[nodes]
    top = level == level.max(initial=0)
    _require((parent[top] < 0).all() and (parent[~top] >= 0).all(), "the tree's top level is uneven")
    _require((tree.level[parent[~top]] == level[~top] + 1).all(), "a node's parent is on the wrong level")
    _require(np.array_equal(np.unique(parent[~top]), nodes[level > 0]), "an inner node has no children")
    if "host_tree" in tables:
        plain, protected = tables["tree"].read(), tables["host_tree"].read()
        same = np.array_equal(plain.keys, protected.keys) and np.array_equal(
            plain.values[:, :5], protected.values[:, :5]
        )
        _require(same, "the host's tree has another shape")
    return homes


def _check_records(snapshot: KeyedSnapshot, rows: np.ndarray, homes: np.ndarray) -> list[bytes]:
    """Returns the names of the images' blocks."""
    leaves, names, image_count = snapshot.tables["leaves"].read(), [], 0
    signs = slice(codes.TERM_BYTES, codes.TERM_BYTES + snapshot.settings.width // 8)
    for part, found in snapshot.scan(rows):
        _require(np.array_equal(snapshot.find(found.ids), part), "an id does not lead to its record")
        here = homes[rows.searchsorted(part)]
        stored = leaves.values[leaves.find(leaf_keys(here, part))[1], signs]
        expected = split.encode(snapshot.space, snapshot.tree, addresses(found.vectors), here)[:, signs]
        # Another CPU may round a coordinate to the other side of zero, and does so freely for a row at its centroid.
        flipped = np.bitwise_count(stored ^ expected).sum(axis=1) > snapshot.space.width // 8
        if flipped.any():
            points = snapshot.space.points(found.vectors[flipped])
            gaps = np.linalg.norm(points - snapshot.tree.centroids[here[flipped]], axis=1)
            _require((gaps <= 1e-5 * np.linalg.norm(points, axis=1)).all(), "a code does not match its vector")
        for image in filter(None, (Extras.parse(each).image for each in filter(None, found.extras))):
            image_count += 1
            names += images.image_names(image)
            if snapshot.ring.images is None:
                snapshot.blocks.fetch(images.image_names(image))
            else:
                for piece in (images.ORIGINAL, images.THUMBNAIL):
                    images.read_image(snapshot.blocks, snapshot.ring, image, piece)
    _require(image_count == snapshot.private["images"], "the count of images is wrong")
    return names
