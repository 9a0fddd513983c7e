"""Vectors as other libraries hand them over."""

import numpy as np
import pytest

VALUES = np.random.default_rng(0).integers(1, 100, (12, 6))


def tensor(dtype, **options):
    import torch

    return torch.tensor(VALUES.T, dtype=getattr(torch, dtype), **options).T


FORMS = {
    "lists": VALUES.tolist,
    "list of arrays": lambda: list(VALUES),
    **{dtype: lambda dtype=dtype: VALUES.astype(dtype) for dtype in ("f2", "f4", ">f4", "f8", "g", "i1", "u2", ">i8")},
    "Fortran order": lambda: np.asfortranarray(VALUES, "f4"),
    "strided": lambda: VALUES.astype("f4").repeat(2, 1)[::-1, ::2][::-1],
    "read-only and unaligned": lambda: np.frombuffer(b"x" + VALUES.astype("f4").tobytes(), "f4", -1, 1).reshape(12, 6),
    "tensor with gradients": lambda: tensor("float32", requires_grad=True),
    "bfloat16 tensor": lambda: tensor("bfloat16"),
    "integer tensor": lambda: tensor("int32"),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_array_goes_in_and_queries(make_db, form):
    db, vectors = make_db(dim=6, metric="l2"), FORMS[form]()
    db.insert(range(12), vectors)
    assert np.array_equal([each.vector for each in db.get_many(range(12))], VALUES)
    assert db.search(vectors[5], 1).ids == [5]
    assert db.search_many(vectors, 1).ids == [[row] for row in range(12)]
