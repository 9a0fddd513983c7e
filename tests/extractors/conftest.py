import pytest


@pytest.fixture(scope="session")
def make_weights(tmp_path_factory):
    """Makes a folder of random weights for two of timm's tiny architectures."""

    def make(seed):
        import timm
        import torch
        from safetensors.torch import save_file

        torch.manual_seed(seed)
        folder = tmp_path_factory.mktemp("weights")
        for name in ("test_vit.r160_in1k", "test_resnet.r160_in1k"):
            (folder / name).mkdir()
            save_file(timm.create_model(name).state_dict(), folder / name / "model.safetensors")
        return folder

    return make


@pytest.fixture(scope="session")
def weights(make_weights):
    return make_weights(0)
