from contextlib import closing
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from encdb.engine import table as module
from encdb.engine.blocks import Blocks, BlockWriter
from encdb.engine.packing import pack, unpack
from encdb.engine.table import Table
from encdb.storage.local import LocalStore

steps = st.lists(st.tuples(st.sampled_from([1, 3, 20, 200]), st.booleans(), st.booleans()), min_size=8, max_size=25)


def as_dict(run):
    return dict(zip(run.keys.tolist(), map(bytes, run.values), strict=True))


@pytest.mark.parametrize("shift", [4, 63])
@settings(max_examples=10)
@given(steps=steps, seed=st.integers(0, 99))
def test_a_table_is_a_dict_that_leaks_no_block_and_reports_its_changes(monkeypatch, shift, steps, seed):
    for name, value in {
        "TAIL_BYTES": 60,
        "LEAST_LOG_BYTES": 900,
        "HASHED_PAGE_ENTRIES": 16,
        "_PAGES_AT_ONCE": 3,
    }.items():
        monkeypatch.setattr(module, name, value)
    rng, model = np.random.default_rng(seed), {}
    universe = np.arange(500) if shift == 4 else np.append(rng.integers(0, 2**63, 498), [0, 2**63 - 1])
    with TemporaryDirectory() as folder, closing(LocalStore(folder, create=True)) as store:
        blocks = Blocks(store, bytes(16), bytes(32), bytes(32))
        table = Table.create(blocks, "ids", 3, shift)
        for size, removing, cold in steps:
            old, before = table, dict(model)
            keys, values = rng.choice(universe, size, replace=False), rng.integers(0, 256, (size, 3), np.uint8)
            table = table.put(keys, values)
            model |= dict(zip(keys.tolist(), map(bytes, values), strict=True))
            if removing:
                gone = rng.choice(universe, 2 * size, replace=False)
                table = table.remove(gone)
                model = {key: model[key] for key in model.keys() - set(gone.tolist())}
            with store.write() as transaction:
                writer = BlockWriter(blocks, transaction)
                table = table.save(writer)
                transaction.commit(b"root", writer.dropped)
            if cold:
                table = Table.restore(blocks, "ids", unpack(pack(table.state)), old if size % 2 else None)
            assert sorted(table.names()) == sorted(store.sizes())
            assert as_dict(table.read()) == model
            values, found = table.get(universe)
            assert dict(zip(universe[found].tolist(), map(bytes, values[found]), strict=True)) == model
            if shift == 4:
                keys, pages = map(set, table.changes(old))
                assert all(key in keys or key >> 4 in pages for key, _ in before.items() ^ model.items())
