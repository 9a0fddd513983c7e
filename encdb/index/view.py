"""What the search kernels see of the caches, and how they ask for what is not there.

The caches may lack a leaf or a group of rows. A kernel then lists what it needs, and the caller loads that and calls
again. Both kernels have the same `SIGNATURE`, which `search._search` explains.
"""

from typing import Any

from numba import int32, int64, uint32

from encdb.index.buffer import BUFFER
from encdb.index.jit import routine
from encdb.index.layout import structure
from encdb.index.simd import pointer, record

# Beside the plain metrics: a host's ranking by products of ciphertexts, and by codes alone.
PROTECTED, HAMMING = 3, 4
VIEW = structure(
    "metric dim stride bits unscanned space tree"  # `space` is unused by a host, whose queries come as points
    " leaf_spans slabs details detail_stride"  # each leaf's first slab and size, or -1; see `codes.pack`
    " group_rows group_slots vectors"  # rows to a group; each group's first slot, or -1; the vectors by slot
    " ids"  # by slot, if they are integers
    " sketches sketch_stride"  # a host's vectors in bytes, by slot; see `rerank.screen`
    " listed listed_rows"  # with no tree, the rows to rank
    " taper"  # see `descend`
    " handicaps"  # of a filtered search's leaves (see `Tree.pack`), which scans more while those may hold hits
    " strict"  # never scan more to find k rows
)
# Two lists of int64, of leaves and of groups, each with its length and a limit that only the first query may pass.
NEEDS = structure("leaves most_leaves leaf_list groups most_groups group_list")
SIGNATURE = (int64, BUFFER, int64, BUFFER, int64, int64, BUFFER, int64)


@routine
def ask(view: Any, address: int, leaves: Any, leaf_count: int, rows: Any, row_count: int) -> None:
    """List all that a query needs, cached or not, so that loading it cannot evict the rest."""
    if not address:
        return
    needs = record(address, NEEDS)
    fits = needs.leaves + leaf_count <= needs.most_leaves and needs.groups + row_count <= needs.most_groups
    if fits or needs.leaves + needs.groups == 0:
        for i in range(leaf_count):
            pointer(needs.leaf_list, int64)[needs.leaves + i] = leaves[i]
        needs.leaves += leaf_count
        groups = pointer(needs.group_list, int64)
        for i in range(row_count):
            groups[needs.groups] = rows[i] // view.group_rows
            needs.groups += i == 0 or groups[needs.groups] != groups[needs.groups - 1]


@routine
def find_slots(view: Any, rows: Any, count: int, slots: Any) -> bool:
    """Whether all the rows are cached."""
    group_slots, group_rows, missing = pointer(view.group_slots, int32), uint32(view.group_rows), 0
    for i in range(count):
        group = uint32(rows[i]) // group_rows
        slots[i], missing = group_slots[group] + rows[i] - group * group_rows, missing | group_slots[group]
    return missing >= 0
