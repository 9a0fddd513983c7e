from itertools import count

import pytest

from encdb.engine import table
from tests import model


@pytest.fixture
def fresh(tmp_path):
    numbers = count()
    return lambda: (tmp_path / str(next(numbers)), {})


def test_a_database_agrees_with_a_dict_and_brute_force(fresh, scheme):
    model.run(fresh, scheme, examples=10, steps=20)


def test_it_agrees_when_tables_fold_and_grow_pages_early(fresh, monkeypatch):
    for name, value in {"TAIL_BYTES": 100, "LEAST_LOG_BYTES": 600, "HASHED_PAGE_ENTRIES": 8}.items():
        monkeypatch.setattr(table, name, value)
    model.run(fresh, "lwe", examples=8, steps=25)
