import hashlib
import pickle
from itertools import combinations

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import encdb
from encdb.crypto.perceptual import STEPS, BlockScramble, HybridCipher, block_histograms, uncolour, unzigzag

KEY, OTHER = bytes(range(32)), bytes(32)
SIDES = st.integers(1, 70)
GRIDS = st.integers(1, 32)
IDS = st.one_of(st.integers(), st.text(), st.binary())
SUBSETS = [steps for count in (1, 2, 3) for steps in combinations(STEPS, count)]


def noise(height, width):
    return np.random.default_rng([height, width]).integers(0, 256, (height, width, 3), np.uint8)


def blocks(pixels, grid):
    height, width = pixels.shape[0] // grid, pixels.shape[1] // grid
    return [pixels[y * height :, x * width :][:height, :width] for y in range(grid) for x in range(grid)]


def histograms(pixels, grid):
    return [[np.bincount(b[..., c].ravel(), minlength=256).tolist() for c in range(3)] for b in blocks(pixels, grid)]


@given(SIDES, SIDES, GRIDS, IDS)
@example(1, 1, 8, 0)
@example(1, 1, 1, "")
@example(97, 101, 8, "a")
@example(1, 4099, 8, "a")
@example(509, 521, 2, "\udcff")
def test_block_scramble_round_trips(height, width, grid, id):
    pixels, cipher = noise(height, width), BlockScramble(KEY, grid)
    scrambled = cipher.encrypt(pixels, id)
    assert scrambled.shape == pixels.shape and scrambled.dtype == np.uint8
    assert np.array_equal(BlockScramble(KEY, grid).decrypt(scrambled, id), noise(height, width))


@given(SIDES, SIDES, st.sampled_from(SUBSETS))
@example(1, 1, STEPS)
@example(97, 101, STEPS)
@example(1, 40009, STEPS)
@example(40009, 1, STEPS)
@example(509, 251, STEPS)
def test_hybrid_cipher_round_trips(height, width, steps):
    scrambled = HybridCipher(KEY, steps).encrypt(noise(height, width))
    assert np.array_equal(HybridCipher(KEY, steps).decrypt(scrambled), noise(height, width))


@given(SIDES, SIDES, st.integers(1, 12), IDS)
@example(97, 101, 32, 0)
def test_the_host_reads_the_plain_blocks_histograms_as_a_multiset(height, width, grid, id):
    pixels = noise(height, width)
    seen = block_histograms(uncolour(BlockScramble(KEY, grid).encrypt(pixels, id), grid), grid)
    assert sorted(seen.tolist()) == sorted(histograms(pixels, grid))


def test_coarse_histograms_add_up_neighbouring_bins():
    fine = np.array(histograms(noise(33, 47), 3))
    assert np.array_equal(block_histograms(noise(33, 47), 3, 64), fine.reshape(9, 3, 64, 4).sum(axis=3))


def test_the_colour_step_is_the_papers_algorithm():
    scrambled = BlockScramble(KEY, 4).encrypt(np.full((4, 4, 3), [10, 20, 250], np.uint8), 0)
    for row, column in np.ndindex(4, 4):
        expected = [20 + column * 64, (250 + (row + column) * 32) % 256, 10 + row * 64]
        assert scrambled[row, column].tolist() == expected


def test_blocks_move_and_each_channel_is_shuffled_by_itself():
    grey = np.repeat(noise(64, 64)[..., :1], 3, axis=2)
    seen = uncolour(BlockScramble(KEY).encrypt(grey, 0), 8)
    assert sum(a == b for a, b in zip(histograms(seen, 8), histograms(grey, 8), strict=True)) < 6
    assert np.mean(seen[..., 0] == seen[..., 1]) < 0.05


def test_every_order_within_a_block_is_as_likely():
    pixels = np.repeat(np.arange(3, dtype=np.uint8), 3).reshape(1, 3, 3)
    orders = [BlockScramble(KEY, 1).encrypt(pixels, id)[0, :, 0] for id in range(1200)]
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 6 and counts.min() > 150


def test_margins_are_hidden():
    scrambled = BlockScramble(KEY).encrypt(np.zeros((71, 71, 3), np.uint8), 0)
    assert len(np.unique(scrambled[64:])) > 240 and len(np.unique(scrambled[:64, 64:])) > 240


def test_each_id_and_key_scrambles_differently():
    seen = {BlockScramble(key).encrypt(noise(32, 32), id).tobytes() for key in (KEY, OTHER) for id in (1, "1", b"1", 2)}
    assert len(seen) == 8
    assert BlockScramble(encdb.Key.from_bytes(KEY)).encrypt(noise(32, 32), np.int64(1)).tobytes() in seen


def test_the_channel_step_gives_each_pixel_one_of_six_orders():
    pixels = np.full((60, 60, 3), [1, 2, 3], np.uint8)
    scrambled = HybridCipher(KEY, "channel").encrypt(pixels)
    orders, counts = np.unique(scrambled.reshape(-1, 3), axis=0, return_counts=True)
    assert np.array_equal(np.sort(orders), pixels[0, :6]) and counts.min() > 500
    assert not np.array_equal(scrambled, HybridCipher(OTHER, "channel").encrypt(pixels))


def test_the_bit_step_permutes_each_channels_bits():
    single_bits = np.repeat(1 << np.arange(8, dtype=np.uint8), 3).reshape(8, 1, 3)
    scrambled = HybridCipher(KEY, "bit").encrypt(single_bits)
    assert np.array_equal(np.sort(scrambled, axis=0), single_bits)
    assert len({scrambled[:, 0, channel].tobytes() for channel in range(3)}) == 3


@given(st.integers(1, 12), st.integers(1, 12))
def test_the_zigzag_step_is_jpegs_scan_and_needs_no_key_to_undo(height, width):
    pixels = noise(height, width)
    scan = sorted(np.ndindex(height, width), key=lambda at: (sum(at), at[0] if sum(at) % 2 else at[1]))
    scrambled = HybridCipher(KEY, "zigzag").encrypt(pixels)
    assert scrambled.reshape(-1, 3).tolist() == [pixels[at].tolist() for at in scan]
    assert np.array_equal(unzigzag(scrambled), pixels)


def test_the_steps_compose():
    pixels = noise(19, 23)
    for step in STEPS:
        pixels = HybridCipher(KEY, [step]).encrypt(pixels)
    assert np.array_equal(pixels, HybridCipher(KEY).encrypt(noise(19, 23)))


def test_ciphertexts_never_change_because_trained_models_depend_on_them():
    pixels = (np.arange(203 * 211 * 3) % 251).astype(np.uint8).reshape(203, 211, 3)
    assert hashlib.sha256(BlockScramble(KEY).encrypt(pixels, "a")).hexdigest()[:16] == "aeb92fb84e59af5e"
    assert hashlib.sha256(HybridCipher(KEY).encrypt(pixels)).hexdigest()[:16] == "95d3df9f999a6991"


def test_views_are_read_as_their_copies_are():
    view = noise(40, 50)[::-1, ::2, ::-1]
    assert np.array_equal(HybridCipher(KEY).encrypt(view), HybridCipher(KEY).encrypt(view.copy()))
    assert np.array_equal(BlockScramble(KEY).encrypt(view, 0), BlockScramble(KEY).encrypt(view.copy(), 0))


@pytest.mark.parametrize(
    ("pixels", "error"),
    [
        (np.zeros((4, 4), np.uint8), ValueError),
        (np.zeros((4, 4, 4), np.uint8), ValueError),
        (np.zeros((0, 4, 3), np.uint8), ValueError),
        (np.zeros((4, 4, 3)), TypeError),
        ([[[1, 2, 3]]], TypeError),
    ],
)
def test_other_arrays_are_refused(pixels, error):
    with pytest.raises(error):
        HybridCipher(KEY).encrypt(pixels)
    with pytest.raises(error):
        BlockScramble(KEY).decrypt(pixels, 0)


def test_bad_settings_are_refused():
    for make in (lambda: BlockScramble(KEY, 0), lambda: BlockScramble(b"short"), lambda: HybridCipher(KEY, "bits")):
        with pytest.raises(ValueError):
            make()
    with pytest.raises(TypeError):
        BlockScramble(KEY).encrypt(noise(8, 8), None)


@pytest.mark.parametrize("cipher", [BlockScramble, HybridCipher])
def test_a_cipher_cannot_be_pickled(cipher):
    with pytest.raises(TypeError):
        pickle.dumps(cipher(KEY))
