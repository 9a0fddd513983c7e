from unittest import mock

import numpy as np
import pytest
from PIL import Image

import encdb
from encdb.extractors import scrambled
from encdb.extractors.scrambled import training

CLASSES = 4
TINY = {
    "vit-eir": {"size": 32, "grid": 4, "dim": 16, "epochs": 8, "batch_size": 16},
    "hybrid-densenet": {"size": 32, "backbone": "small", "dim": 16, "epochs": 50, "batch_size": 16},
}


def draw(kind, rng):
    """A photo whose class is its contrast and grain. Its colour, which is what stands out, is random."""
    coarse = rng.normal(size=(3 + 5 * kind, 3 + 5 * kind)).astype(np.float32)
    grain = np.asarray(Image.fromarray(coarse).resize((48, 40), Image.Resampling.BICUBIC))
    pixels = rng.uniform(80, 176, 3) + grain[..., None] / grain.std() * (1, 6, 20, 55)[kind]
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def fill(folder, each, seed):
    rng = np.random.default_rng(seed)
    for kind in range(CLASSES):
        (folder / f"class{kind}").mkdir(parents=True)
        for number in range(each):
            draw(kind, rng).save(folder / f"class{kind}" / f"{number}.png")
    return folder


@pytest.fixture(scope="session")
def training_photos(tmp_path_factory):
    return fill(tmp_path_factory.mktemp("training"), 24, 0)


@pytest.fixture(scope="session")
def unseen_photos(tmp_path_factory):
    return sorted(fill(tmp_path_factory.mktemp("unseen"), 12, 1).glob("*/*.png"))


@pytest.fixture
def few_photos(tmp_path):
    return fill(tmp_path / "photos", 2, 2)


@pytest.fixture(scope="session")
def key():
    return encdb.Key.from_bytes(bytes(range(32)))


@pytest.fixture(scope="session", params=list(TINY))
def preset(request):
    return request.param


@pytest.fixture(scope="session")
def train_tiny(key):
    def train(folder, output, preset="vit-eir", key=key, **options):
        return scrambled.train(folder, output, key, preset=preset, device="cpu", **{**TINY[preset], **options})

    return train


@pytest.fixture(scope="session")
def model(tmp_path_factory, training_photos, train_tiny, preset):
    path = tmp_path_factory.mktemp("model") / "model.safetensors"
    # The salt picks the cipher's secret, and so how well a tiny network learns: a fresh one would make scores vary.
    with mock.patch.object(training.Run, "saved_salt", return_value="00" * 16):
        train_tiny(training_photos, path, preset)
    return path


@pytest.fixture(scope="session")
def other_model(tmp_path_factory, training_photos, train_tiny, preset):
    path = tmp_path_factory.mktemp("model") / "other.safetensors"
    train_tiny(training_photos, path, preset, epochs=1, seed=1)
    return path
