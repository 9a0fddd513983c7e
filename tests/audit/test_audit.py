import json
import os
import tempfile
from dataclasses import asdict

import numpy as np
import pytest
from PIL import Image

import encdb
from encdb.audit import audit, table
from encdb.audit.findings import HOST, THIEF
from encdb.crypto import sealing
from tests.photos import Swatch

RNG = np.random.default_rng(0)
LABELS = np.repeat(np.arange(10), 40)
VECTORS = RNG.normal(size=(10, 24))[LABELS] + RNG.normal(size=(400, 24)) / 3


def found(findings, scheme, observer, measure):
    (one,) = [f for f in findings if (f.scheme, f.observer) == (scheme, observer) and measure in f.measure]
    return one.value


@pytest.fixture(scope="module")
def findings():
    return audit(VECTORS, labels=LABELS)


def test_the_files_of_every_scheme_are_at_chance(findings, scheme):
    assert findings[0].value > 0.95 and findings[0].baseline == pytest.approx(39 / 399)
    assert found(findings, scheme, THIEF, "grouping") == pytest.approx(39 / 399, abs=0.04)
    assert abs(found(findings, scheme, THIEF, "recovery")) < 0.15


def test_the_same_attacks_break_files_that_are_not_sealed(monkeypatch):
    class NoCipher:
        def __init__(self, key):
            pass

        def encrypt(self, nonce, message, context):
            return bytes(message) + bytes(16)

        def decrypt(self, nonce, message, context):
            return bytes(message[:-16])

    monkeypatch.setattr(sealing, "AESGCM", NoCipher)
    findings = audit(VECTORS, labels=LABELS)
    for scheme in ("sealed", "lwe", "aspe"):
        assert found(findings, scheme, THIEF, "grouping") > 0.8
        assert found(findings, scheme, THIEF, "recovery") > 0.8


@pytest.mark.parametrize("scheme", ["lwe", "aspe"])
def test_a_host_with_a_trapdoor_breaks_lwe_and_aspe(findings, scheme):
    assert found(findings, scheme, HOST, "grouping by ciphertexts") > 0.8
    assert found(findings, scheme, HOST, "recovery from 200") > 0.999
    assert found(findings, scheme, HOST, "hash codes") > 0.8
    assert found(findings, scheme, HOST, "epsilon") == 8 * 256


def test_block_reads_group_queries_under_every_scheme(findings, scheme):
    # So small a database has three or four leaves, which tell only so much about ten categories.
    assert found(findings, scheme, HOST, "blocks read") > 1.3 * findings[0].baseline


def test_a_small_epsilon_hides_the_codes_and_few_known_vectors_recover_less():
    findings = audit(VECTORS, labels=LABELS, epsilon=0.01, known=3, limit=200)
    assert found(findings, "lwe", HOST, "hash codes") < 0.15
    assert found(findings, "lwe", HOST, "epsilon") == pytest.approx(2.56)
    assert found(findings, "lwe", HOST, "recovery from 3") < 0.8


def test_findings_make_a_table_and_json(findings):
    header, rows = table(findings)
    assert len(rows) == len(findings) and {len(row) for row in rows} == {len(header)}
    assert ["lwe", HOST, "epsilon of a whole hash code", "2,048", ""] in rows
    assert json.loads(json.dumps([asdict(each) for each in findings], allow_nan=False))[0]["value"] > 0.95


@pytest.fixture
def folder(tmp_path):
    rng = np.random.default_rng(1)
    for number in range(45):
        (tmp_path / "photos" / str(number % 3)).mkdir(parents=True, exist_ok=True)
        coarse = rng.integers(0, 110, (4, 4, 1)) + 60 * (number % 3) + rng.integers(0, 8, 3)
        image = Image.fromarray(coarse.astype(np.uint8)).resize((96, 64), Image.Resampling.BICUBIC)
        image.save(tmp_path / "photos" / str(number % 3) / f"{number}.png")
    return tmp_path / "photos"


def test_scrambled_photos_are_rebuilt_with_no_key_and_nothing_is_left_behind(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    findings = audit(folder, extractor=Swatch())
    assert findings[0].baseline == pytest.approx(14 / 44)
    assert found(findings, "hybrid-densenet", HOST, "correlation") > 0.95
    assert found(findings, "vit-eir", HOST, "exact block histograms") == 1
    assert abs(found(findings, "vit-eir", HOST, "correlation")) < 0.15
    assert found(findings, "vit-eir", HOST, "grouping") > 0.8
    assert os.listdir(tmp_path) == ["photos"]


def test_an_unreadable_photo_is_named(folder):
    (folder / "0" / "broken.jpg").write_text("nothing")
    with pytest.raises(encdb.ImageError, match=r"broken\.jpg"):
        audit(folder, extractor=Swatch())


def test_files_of_vectors_with_and_without_labels(tmp_path):
    np.save(tmp_path / "vectors.npy", VECTORS[:80])
    (tmp_path / "labels.txt").write_text("cat\r\nCat \n" * 20 + "\n" + "dog\n" * 40)
    assert audit(tmp_path / "vectors.npy", labels=tmp_path / "labels.txt")[0].baseline == pytest.approx(39 / 79)
    unlabelled = audit(tmp_path / "vectors.npy")[0]
    assert unlabelled.value > unlabelled.baseline + 0.2


@pytest.mark.parametrize(
    ("sample", "options", "cause"),
    [
        (VECTORS[:5], {}, "at least 40"),
        (VECTORS[0], {}, "2-D"),
        (VECTORS * np.nan, {}, "NaN"),
        (VECTORS, {"labels": LABELS[1:]}, "399 labels"),
        (VECTORS, {"labels": LABELS * 0}, "two categories"),
        (VECTORS, {"known": 400}, "known"),
        (VECTORS, {"epsilon": 0}, "epsilon"),
        (VECTORS, {"limit": 10**9}, "limit"),
        (__file__, {}, r"not a \.npy"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_bad_samples_are_refused(sample, options, cause):
    with pytest.raises(ValueError, match=cause):
        audit(sample, **options)
