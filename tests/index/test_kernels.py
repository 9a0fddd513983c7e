"""Each kernel against a few lines of NumPy."""

import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from encdb.index import codes, select, split
from encdb.index.descent import quantise
from encdb.index.kmeans import nearest, partition
from encdb.index.layout import Layout, addresses
from encdb.index.leaves import refine_list, scan_leaves
from encdb.index.rerank import exact_distances, screen, sketches
from encdb.index.simd import at, record, retype
from encdb.index.space import ROUNDS, Space, width_of
from encdb.index.tree import Tree
from encdb.index.validity import invalid_finder
from encdb.index.view import VIEW


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def space_for(rows, metric="l2"):
    return Space.fit(metric, rows, np.sign(normal(ROUNDS, width_of(rows.shape[1]), seed=1)))


def squared(left, right):
    return np.square(left[:, None].astype(np.float64) - right[None]).sum(axis=2)


def tree_of(centroids):
    tree = Tree.from_entries(np.empty(0, np.int64), np.empty((0, Tree.entry_bytes(centroids.shape[1])), np.uint8))
    tree.add(centroids)
    tree.regroup()
    return tree


@pytest.mark.parametrize("dim", [1, 3, 97, 128, 384])
def test_a_space_keeps_distances(dim):
    rows = normal(20, dim) * 1e-20 + np.float32(1e-18)
    space = space_for(rows)
    points = space.points(rows)
    np.testing.assert_allclose(squared(points, points), squared(rows, rows) / space.scale**2, rtol=1e-3, atol=1e-5)


def test_a_space_spreads_one_axis_over_all():
    point = Space("l2", np.zeros(384), 1.0, np.sign(normal(ROUNDS, 384))).points(np.eye(1, 384, dtype=np.float32))
    assert np.abs(point).max() < 5 / 384**0.5


@pytest.mark.parametrize(
    ("value", "cosine", "row"), [(np.nan, False, 2), (-np.inf, True, 2), (0, True, 2), (0, False, -1)]
)
def test_first_invalid(value, cosine, row):
    rows = normal(4, 37)
    rows[2] = 0
    rows[2, 36] = value
    assert invalid_finder()(rows, 37, cosine) == row


@numba.njit
def pick(scores, size, wanted, values, positions):
    select.pad(at(scores, 0), size)
    bound = select.rough_bound(at(scores, 0), size, wanted, at(values, 0))
    count = select.list_within(at(scores, 0), size, bound, at(values, 0), at(positions, 0))
    return select.gather(at(scores, 0), count, wanted, at(values, 0), at(positions, 0))


@given(st.integers(1, 3000), st.integers(1, 400), st.sampled_from([1, 3, 10**6]), st.sampled_from([1e-30, 1, 1e30]))
def test_selection_equals_a_stable_sort(size, wanted, variety, scale):
    scores = np.zeros(2 * size + select.SLACK, np.float32)
    scores[:size] = (np.random.default_rng(size).integers(variety, size=size) - variety // 2) * scale
    expected = np.sort(scores[:size].argsort(kind="stable")[:wanted])
    positions = np.zeros(len(scores), np.int32)
    count = pick(scores, size, wanted, np.zeros_like(scores), positions)
    np.testing.assert_array_equal(positions[:count], expected)


@numba.njit
def pick_scanned(scores, slabs, wanted, blur, work, positions):
    return select.list_scanned(at(scores, 0), slabs, wanted, blur, at(work, 0), at(positions, 0))


@given(st.integers(1, 300), st.integers(1, 400), st.sampled_from([0.01, 0.9]), st.sampled_from([-np.inf, -1]))
def test_a_scans_lows_lose_none_of_its_best(slabs, wanted, filled, blur):
    rng = np.random.default_rng(slabs)
    rows = np.where(rng.random(32 * slabs) < filled, normal(32 * slabs, seed=wanted), np.inf)
    scores = np.concatenate([rows, rows.reshape(-1, 4, 8).min(axis=1).ravel(), np.zeros(select.SLACK)], dtype="f4")
    positions = np.zeros(len(scores), np.int32)
    found = positions[: pick_scanned(scores, slabs, wanted, blur, np.zeros_like(scores), positions)]
    least = max(min(wanted, np.isfinite(rows).sum()), (rows <= blur).sum())
    np.testing.assert_array_equal(found, np.sort(rows.argsort()[: len(found)]))
    assert least <= len(found) <= min(2 * least + 32, np.isfinite(rows).sum())


@pytest.mark.parametrize("k", [1, 5, 16, 33])
def test_nearest_centroid(k):
    points, centroids = normal(101, 96) + 1000, normal(k, 96, seed=1) + 1000
    np.testing.assert_array_equal(nearest(points, centroids), squared(points, centroids).argmin(axis=1))


@pytest.mark.parametrize("points", [normal(3000, 64), np.ones((3000, 64), np.float32)], ids=["spread", "identical"])
def test_partition_covers_every_row_in_small_clusters(points):
    clusters = partition(lambda rows: points[rows], np.arange(3000), 20, 16)
    np.testing.assert_array_equal(np.sort(np.concatenate(clusters)), np.arange(3000))
    assert max(map(len, clusters)) < 40


@pytest.mark.parametrize(("leaves", "depth"), [(7, 1), (700, 2), (120_000, 3)])
def test_a_wide_beam_finds_the_nearest_leaf(leaves, depth):
    centroids = normal(leaves, 64)
    centroids[0] *= 1e6
    tree, points = tree_of(centroids), centroids[:7] + normal(7, 64, seed=1)
    assert tree.level.max() + 1 == depth
    found = tree.beam.nearest(points, 1, leaves)[:, 0]
    np.testing.assert_array_equal(found, squared(points, centroids).argmin(axis=1))


@pytest.mark.parametrize("apart", [0, 3, 30, 3000])
@pytest.mark.parametrize("rank", [2, 12])
def test_routing_finds_the_nearest_leaf_whatever_the_codes_resolve(rank, apart):
    """Leaves in a flat of `rank` dimensions, in clumps `apart` times as far from each other as they are wide."""
    rows = normal(12_000, rank) @ normal(rank, 128, seed=1) / rank**0.5
    rows += apart * normal(3, 128, seed=2)[np.arange(len(rows)) % 3]
    points, centroids = np.split(space_for(rows).points(rows), [300])
    found = tree_of(centroids).beam.nearest(points, 1, split.ROUTING_BEAM)[:, 0]
    truth = [squared(point[None], centroids).argmin() for point in points]
    assert np.mean(found == truth) >= 0.93


@numba.njit
def estimate(address, query, size, scores, refined, zeros, lanes, work):
    view, point, bits, zero = record(address, VIEW), at(query, 0), len(query), at(zeros, 0)
    listing = zero, retype(zero, numba.float32), zero, zero
    tabled = codes.tabulate(point, bits, retype(at(work[0], 0), numba.uint8))
    scan_leaves(view, point, tabled, zero, listing, 1, at(work[1], 0), at(scores, 0))
    refined[:] = scores
    form = quantise(point, bits, retype(at(work[0], 0), numba.int8))
    refine_list(view, point, form, zero, listing, at(lanes, 0), at(refined, 0), size, at(work[1], 0))


def estimates(query, entries, bits):
    slab = np.zeros((1, codes.slab_bytes(bits // 8)), np.uint8)
    details = np.zeros((1, codes.LANES, 4 + codes.detail_bytes(bits)), np.uint8)
    codes.pack(entries, np.arange(len(entries), dtype=np.uint32), np.array([len(entries)]), slab, details)
    scores, refined = np.zeros((2, 2 * codes.LANES), np.float32)
    view = Layout(VIEW, bits=bits, slabs=slab, details=details, detail_stride=details.shape[2])
    zeros, lanes, work = np.zeros(1, np.int32), np.arange(32, dtype=np.int32), np.zeros((2, 4 * bits + 256), np.float32)
    estimate(view.address, query, len(entries), scores, refined, zeros, lanes, work)
    assert np.isinf(scores[len(entries) : codes.LANES]).all()
    return scores[: len(entries)], refined[: len(entries)]


@pytest.mark.parametrize("bits", [32, 96, 256, 1024])
def test_the_scan_counts_differing_bits(bits):
    rows, query = normal(29, bits) > 0, normal(bits, seed=1) > 0
    entries = np.hstack([np.tile(codes.HAMMING_TERMS, (29, 1)), np.packbits(rows, axis=1, bitorder="little")])
    scores, _ = estimates(np.where(query, 1, -1).astype(np.float32), entries, bits)
    np.testing.assert_allclose((scores + 2 * bits) / 4, (rows != query).sum(axis=1), atol=1e-2)


@pytest.mark.parametrize("dim", [64, 160, 384, 8192])
def test_codes_estimate_distances_and_details_improve_them(dim):
    rows = normal(31, dim) + normal(1, dim, seed=2)
    space = Space("l2", np.zeros(dim), dim**0.5, np.sign(normal(ROUNDS, dim)))
    points = space.points(rows)
    tree = tree_of(points.mean(axis=0, keepdims=True))
    entries = split.encode(space, tree, addresses(rows), np.zeros(31, np.int32))
    offsets = points - tree.centroids
    signs = np.unpackbits(entries[:, codes.TERM_BYTES :], axis=1, count=dim, bitorder="little")
    np.testing.assert_array_equal(signs, offsets >= 0)

    query = tree.centroids[0] + normal(dim, seed=3) / np.float32(dim**0.5)
    truth = squared(query[None], points)[0] - squared(query[None], tree.centroids)[0]
    coarse, fine = (np.sqrt(np.mean(np.square(each - truth))) for each in estimates(query, entries, dim))
    assert coarse < 2.2 / dim**0.5  # RaBitQ's error is about 1.5 / sqrt(dim) here
    assert fine < 0.6 * coarse


@pytest.mark.parametrize("metric", ["l2", "cosine", "ip"])
@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_exact_distances(metric, scale):
    queries, rows = normal(2, 37) * np.float32(scale), normal(5, 37, seed=1) * np.float32(scale)
    left, right = queries[[0, 0, 1, 1, 1]].astype(np.float64), rows.astype(np.float64)
    products, lengths = (left * right).sum(axis=1), np.linalg.norm(left, axis=1) * np.linalg.norm(right, axis=1)
    expected = {"l2": np.linalg.norm(left - right, axis=1), "cosine": 1 - products / lengths, "ip": -products}[metric]
    np.testing.assert_allclose(exact_distances(metric, queries, rows, np.array([2, 3])), expected, rtol=1e-12)


@numba.njit
def screened(address, query, slots, k, work):
    lows, highs, spare = at(work[0], 0), at(work[1], 0), at(work[2], 0)
    return screen(record(address, VIEW), at(query, 0), at(slots, 0), len(slots), k, lows, highs, spare)


@pytest.mark.parametrize(("offset", "most"), [(0, 30), (1e4, 300)], ids=["resolved", "past what bytes resolve"])
def test_screening_keeps_the_largest_products(offset, most):
    rows, query = normal(300, 144) + np.float32(offset) * normal(144, seed=2), normal(144, seed=1)
    sketched, slots = sketches(rows), np.arange(300, dtype=np.int32)[::-1].copy()
    view = Layout(VIEW, dim=144, sketches=sketched, sketch_stride=sketched.shape[1])
    kept = slots[: screened(view.address, query, slots, 10, np.zeros((3, 300 + select.SLACK), np.float32))]
    assert set((rows.astype(np.float64) @ query).argsort()[-10:]) <= set(kept)
    assert len(kept) <= most
