"""Groups of near-identical records: every row searches for its own neighbours."""

from typing import Any

import numpy as np

from encdb.engine.filters import Filter
from encdb.engine.keyed import KeyedSnapshot

# A row whose neighbours are all within reach asks for more, so that a large group is not found in pieces.
_NEIGHBOURS = (4, 32, 256)
_PROBE_SHARE = 4  # a near-identical row lies in one of the very nearest leaves
_ROUNDING = 1e-12


def find_duplicates(snapshot: KeyedSnapshot, limit: float, where: Filter | None) -> list[list[Any]]:
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    default = snapshot.private["probes"]
    probes = default and max(8, default // _PROBE_SHARE)
    links, chosen = [], snapshot.matching(where)
    for rows, found in snapshot.scan(chosen):
        vectors = found.vectors
        for k in _NEIGHBOURS:
            hits = snapshot.plan(k, probes, False, where).run(vectors, None)
            near = hits.distances <= limit + _ROUNDING
            more = near[:, -1] & (k < min(_NEIGHBOURS[-1], len(chosen)))
            # Exact copies all find the same rows, so one of them looks further for all.
            copies = np.flatnonzero(more & (hits.distances[:, -1] <= _ROUNDING))
            more[np.delete(copies, np.unique(hits.ids[copies, 0], return_index=True)[1])] = False
            near &= ~more[:, None] & (near.sum(axis=1) > 1)[:, None]
            links.append(np.stack([np.repeat(rows, near.sum(axis=1)), snapshot.find(hits.ids[near])]))
            rows, vectors = rows[more], vectors[more]
            if not len(rows):
                break
    if not sum(each.size for each in links):
        return []
    rows, pairs = np.unique(np.hstack(links), return_inverse=True)
    graph = coo_array((np.ones(pairs.size // 2, bool), tuple(pairs.reshape(2, -1))), (len(rows), len(rows)))
    groups: dict[int, list[Any]] = {}
    ids = snapshot.records(rows, vectors=False).ids.tolist()
    for label, each in zip(connected_components(graph, directed=False)[1].tolist(), ids, strict=True):
        groups.setdefault(label, []).append(each)
    return sorted(map(sorted, groups.values()), key=lambda group: (-len(group), group[0]))
