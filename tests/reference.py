"""Plain Python and NumPy statements of what searches and filters must return."""

import operator

import numpy as np

METRICS = ("l2", "cosine", "ip")
ABSENT = object()
ORDER = {"$lt": operator.lt, "$lte": operator.le, "$gt": operator.gt, "$gte": operator.ge}


def distances(metric, query, vectors):
    """Brute force in float64."""
    query, vectors = np.asarray(query, np.float64), np.asarray(vectors, np.float64).reshape(-1, len(query))
    if metric == "l2":
        return np.linalg.norm(vectors - query, axis=1)
    if metric == "ip":
        return -(vectors @ query)
    return 1 - vectors @ query / (np.linalg.norm(vectors, axis=1) * np.linalg.norm(query))


def rounding(metric, query, vectors):
    """By how much two float64 computations of each distance may differ."""
    query, vectors = np.asarray(query, np.float64), np.asarray(vectors, np.float64).reshape(-1, len(query))
    if metric == "ip":
        return 1e-12 * (np.abs(vectors) @ np.abs(query))
    return 1e-12 * (distances(metric, query, vectors) if metric == "l2" else np.ones(len(vectors)))


def assert_true_hits(hits, metric, query, stored, k):
    """There are min(k, rows) distinct hits, all from `stored` (id -> vector), in order, at their true distances."""
    assert len(hits) == len(set(hits.ids)) == min(k, len(stored))
    vectors = [stored[each] for each in hits.ids]
    assert (np.abs(hits.distances - distances(metric, query, vectors)) <= rounding(metric, query, vectors)).all()
    assert (np.diff(hits.distances) >= 0).all()


def assert_nearest(hits, metric, query, stored, k, tie=0.0):
    """The hits are the nearest rows, where two distances within `tie` count as equal."""
    assert_true_hits(hits, metric, query, stored, k)
    vectors = list(stored.values())
    every = distances(metric, query, vectors)
    nearest = every.argsort()[:k]
    slack = tie + 2 * rounding(metric, query, vectors)[nearest].max(initial=0)
    assert (hits.distances <= every[nearest] + slack).all(), (hits.distances, every[nearest], slack)


def is_number(value):
    return isinstance(value, int | float) and not isinstance(value, bool)


def equal(one, other):
    """As ==, but True is not 1."""
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(equal, one, other, strict=True))
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(equal(one[name], other[name]) for name in one)
    return isinstance(one, bool) == isinstance(other, bool) and one == other


def field(metadata, name):
    if not isinstance(metadata, dict):
        return ABSENT
    if name in metadata:
        return metadata[name]
    head, dot, rest = name.partition(".")
    return field(metadata.get(head), rest) if dot else ABSENT


def satisfies(value, condition):
    if not (isinstance(condition, dict) and any(name.startswith("$") for name in condition)):
        return equal(value, condition)

    def holds(name, operand):
        if name in ORDER:
            alike = (is_number(value) and is_number(operand)) or (isinstance(value, str) and isinstance(operand, str))
            return alike and ORDER[name](value, operand)
        if name == "$exists":
            return (value is not ABSENT) == operand
        if name == "$not":
            return not satisfies(value, operand)
        found = any(equal(value, each) for each in (operand if name in ("$in", "$nin") else [operand]))
        return found == (name in ("$eq", "$in"))

    return all(holds(*each) for each in condition.items())


def matches(metadata, where):
    def holds(name, value):
        if name in ("$and", "$or"):
            return (all if name == "$and" else any)(matches(metadata, each) for each in value)
        return not matches(metadata, value) if name == "$not" else satisfies(field(metadata, name), value)

    return all(holds(*each) for each in where.items())
