"""What is fixed when a database is created, and the sizes that follow from it."""

import math
from dataclasses import dataclass

from encdb.crypto.dp_hash import padded_bits
from encdb.crypto.keys import SCHEMES
from encdb.crypto.knn import PROTECTIONS
from encdb.engine.blocks import Blocks
from encdb.engine.table import Table
from encdb.index.codes import entry_bytes
from encdb.index.space import METRICS, width_of
from encdb.index.tree import Tree
from encdb.inputs import whole_number
from encdb.lazy import cached_property
from encdb.storage.base import NAME_BYTES

MAX_DIM, MAX_HOSTED_DIM = 8192, 4096
LEAF_SIZE = 120
SHARED_TABLES = ("groups", "host_tree", "host_leaves")
GROUP_PAGE_SHIFT = 8


@dataclass(frozen=True)
class Settings:
    dim: int
    metric: str
    scheme: str
    epsilon: float
    leaf_size: int
    learned_bits: int = 0  # the length of the extractor's hash, if it learns one
    published: bool = False  # search as the papers do: one probe, through the host's index
    hash_only: bool = False  # the host ranks by codes alone, and is given no vectors

    def validate(self) -> None:
        if self.scheme not in SCHEMES:
            raise ValueError(f"scheme must be one of {', '.join(SCHEMES)}, not {self.scheme!r}")
        if self.metric not in METRICS:
            raise ValueError(f"metric must be one of {', '.join(METRICS)}, not {self.metric!r}")
        whole_number(self.dim, f"dim under {self.scheme}", MAX_HOSTED_DIM if self.hosted else MAX_DIM)
        whole_number(self.leaf_size, "leaf_size", 4096, least=2)
        if not 0 < self.epsilon <= math.inf:
            raise ValueError(f"epsilon must be above 0, not {self.epsilon}")
        if self.published and not self.hosted:
            raise ValueError("published=True needs the lwe or aspe scheme")

    @property
    def hosted(self) -> bool:
        return self.scheme != "sealed"

    @property
    def width(self) -> int:
        return width_of(self.dim)

    @property
    def cipher_width(self) -> int:
        return PROTECTIONS[self.scheme].cipher_width(self.width) if self.hosted else 0

    @property
    def host_bits(self) -> int:
        return self.learned_bits or max(min(4 * self.width, 512), min(self.width, 1024))

    @property
    def query_floats(self) -> int:
        """The size of a protected query, in units of four bytes."""
        return 2 * self.cipher_width + padded_bits(self.host_bits) // 32

    @cached_property
    def group_rows(self) -> int:
        """Rows to a block: a small block, so that a cold search reads little, that wastes little of its pages."""
        fits = {pages: min(64, (4096 * pages - 80) // (4 * self.dim + 10)) for pages in range(4, 19)}
        return next(rows for pages, rows in fits.items() if rows == 64 or rows * self.dim >= 0.88 * 1024 * pages)

    def create_tables(self, blocks: Blocks) -> dict[str, Table]:
        def nodes(width: int) -> tuple[int, int]:
            return Tree.entry_bytes(width), ((1 << 16) // width).bit_length() - 1

        shapes = {
            "groups": (16 + NAME_BYTES * (2 if self.hosted and not self.hash_only else 1), GROUP_PAGE_SHIFT),
            "ids": (12, 63),
            "homes": (4, 10),
            "sizes": (4, 10),
            "tree": nodes(self.width),
            "leaves": (entry_bytes(self.width), 32),
        }
        if self.hosted:
            shapes |= {"host_tree": nodes(self.cipher_width), "host_leaves": (padded_bits(self.host_bits) // 8, 32)}
        return {kind: Table.create(blocks, kind, *shape) for kind, shape in shapes.items()}
