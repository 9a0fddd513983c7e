"""Shorthand for tests that use a store directly."""

import os

from encdb.storage.base import block_name


def make_blocks(count, size=100):
    return {block_name(block): block for block in (os.urandom(size) for _ in range(count))}


def commit(store, blocks=None, dropped=(), root=None):
    root = root or os.urandom(64)
    with store.write() as transaction:
        for name, block in (blocks or {}).items():
            transaction.put(name, block)
        transaction.commit(root, dropped)
    return root


def contents(store):
    names = list(store.sizes())
    return dict(zip(names, store.read(names), strict=True))
