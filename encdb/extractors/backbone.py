"""One pretrained timm network: finding its weights, and running it on the best device at hand."""

import hashlib
import os
import stat
import threading
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from encdb.errors import ExtractorError
from encdb.extras import needs
from encdb.paths import mode_at

with needs("vision", "this extractor"):
    import huggingface_hub
    import timm
    import torch
    from timm.models.vision_transformer import Block, VisionTransformer

_WEIGHTS_FILE = "model.safetensors"
_loading = threading.Lock()


class Backbone:
    """A network without its classifier, for square inputs of `size` pixels."""

    def __init__(self, name: str, size: int, weights: str | None) -> None:
        try:
            config = timm.get_pretrained_cfg(name, allow_unregistered=False)
        except RuntimeError as error:
            raise ExtractorError(f"timm has no pretrained model {name!r}: {error}") from None
        assert config is not None
        self.name, self.size, self._config = name, size, config
        self.file = _in_folder(name, Path(weights)) if weights else _from_hub(name, config.hf_hub_id)
        self.device = pick_device()
        self.dtype = _precision(self.device)

    def fingerprint(self) -> str:
        status = self.file.stat()
        digest = _digest(self.file, status.st_size, status.st_mtime_ns)
        return f"{digest} {self.size} {list(self._config.mean)} {list(self._config.std)}"

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        """Pooled float32 features of uint8 pixels (n, size, size, 3)."""
        network, scale, shift = self._loaded
        with torch.inference_mode():
            batch = torch.addcmul(shift, torch.from_numpy(pixels).to(self.device).float(), scale)
            # A few cores are faster on a few images at a time, whose activations stay in their cache.
            size = 4 * torch.get_num_threads() if self.device.type == "cpu" else len(batch)
            parts = batch.to(self.dtype).permute(0, 3, 1, 2).split(size)
            return torch.cat([network(part) for part in parts]).float().cpu().numpy()

    @cached_property
    def _loaded(self) -> tuple[Any, torch.Tensor, torch.Tensor]:
        with _loading:
            network = _network(self.name, self.size, self.file, self.fingerprint(), self.device, self.dtype)
        mean, std = (torch.tensor(values, device=self.device) for values in (self._config.mean, self._config.std))
        return network, 1 / (255 * std), -mean / std


def cpu_has_bfloat16() -> bool:
    """Whether the CPU multiplies bfloat16 in hardware. Emulated, it is slower than float32."""
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def _precision(device: torch.device) -> torch.dtype:
    """GPUs stay in float32: they wait for decoding as it is."""
    name = os.environ.get("ENCDB_PRECISION") or (
        "bfloat16" if device.type == "cpu" and cpu_has_bfloat16() else "float32"
    )
    if name not in ("float32", "bfloat16"):
        raise ExtractorError(f"ENCDB_PRECISION must be float32 or bfloat16, got {name!r}")
    return getattr(torch, name)


def pick_device(name: str | None = None) -> torch.device:
    if not (name := name or os.environ.get("ENCDB_DEVICE")):
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise ExtractorError(f"cannot use the device {name!r}: {str(error).splitlines()[0]}") from None


def _in_folder(name: str, folder: Path) -> Path:
    for file in (folder / name / _WEIGHTS_FILE, folder / _WEIGHTS_FILE):
        if stat.S_ISREG(mode_at(file)):
            return file
    raise ExtractorError(f"no weights for {name}: {folder} holds neither {name}/{_WEIGHTS_FILE} nor {_WEIGHTS_FILE}")


def _from_hub(name: str, repository: str | None) -> Path:
    """The cached copy if there is one, so that a search tells no server that it took place."""
    if not repository:
        raise ExtractorError(f"the hub has no weights for {name}: name a folder with weights=")
    cached = huggingface_hub.try_to_load_from_cache(repository, _WEIGHTS_FILE)
    if isinstance(cached, str):
        return Path(cached)
    try:
        return Path(huggingface_hub.hf_hub_download(repository, _WEIGHTS_FILE))
    except Exception as error:  # Its type depends on the HTTP library of the hub's client.
        cause = str(error).partition("\n")[0]
        raise ExtractorError(f"cannot download {repository} ({cause}): name a folder with weights=") from error


@lru_cache(maxsize=16)
def _digest(file: Path, size: int, modified: int) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


@lru_cache(maxsize=4)
def _network(name: str, size: int, file: Path, fingerprint: str, device: torch.device, dtype: torch.dtype) -> Any:
    """Shared by every database in the process, and by every batch that an executor's worker receives."""
    config: Any = timm.get_pretrained_cfg(name)
    options: dict[str, Any] = {"img_size": size} if config.fixed_input_size else {}
    try:
        overlay = {"file": str(file), "custom_load": False}
        network: Any = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, **options)
    except Exception as error:  # safetensors, torch and each architecture have error types of their own.
        cause = " ".join(str(error).split())[:200]
        raise ExtractorError(f"cannot load {name} at {size} pixels from {file}: {cause}") from error
    # Only now: given num_classes=0, timm takes any file and leaves what is missing random. And in CLIP models the
    # "classifier" is the projection into the embedding space.
    if not ("clip" in name and config.num_classes in (512, 640, 768, 1024, 1280)):
        network.reset_classifier(0)
    if type(network) is VisionTransformer and network.global_pool == "token" and type(network.blocks[-1]) is Block:
        # Only the class token is read, so the last MLP can pass over the patches.
        network.blocks[-1].norm2.register_forward_pre_hook(lambda _, inputs: inputs[0][:, :1])
    return network.eval().to(device, dtype, memory_format=torch.channels_last)
