"""A network to and from a safetensors file."""

import hashlib
import json

from encdb.errors import ExtractorError
from encdb.extractors.backbone import pick_device
from encdb.extractors.scrambled.card import Card, ModelSource, model_name, open_model, probe_image
from encdb.extractors.scrambled.client import Scrambled, untrained
from encdb.extractors.scrambled.networks import NETWORKS, Network
from encdb.extras import needs

with needs("vision", "a model of scrambled photos"):
    import safetensors.torch
    import torch


def portable(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}


def dump_network(network: Network, client: Scrambled, salt: str) -> bytes:
    """The model file. Moves `network` to the CPU, whose arithmetic every host comes close to."""
    tensors = portable(network.cpu().eval().state_dict())
    probe = network.vectors([probe_image(network.size)])[0].tolist()
    digest = _digest(client, tensors)
    card = Card(client.name, client.design, salt, digest, probe).signed(client.secret)
    return safetensors.torch.save(tensors, card.metadata())


def load_network(model: ModelSource, card: Card, device: str | None) -> Network:
    try:
        client = untrained(card.preset, **card.options)
        with open_model(model) as file:
            tensors = safetensors.torch.load(file.read())
        if _digest(client, tensors) != card.digest:
            raise ValueError("its weights do not match their digest")
        with torch.device("meta"):
            network = NETWORKS[client.name](**client.design)
        network.centres = tensors["centres"]  # One row for each class.
        network.load_state_dict(tensors, assign=True)
    except (safetensors.SafetensorError, KeyError, ValueError, TypeError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise ExtractorError(f"{model_name(model)} is damaged: {cause}") from error
    return network.eval().to(pick_device(device))


def _digest(client: Scrambled, tensors: dict[str, torch.Tensor]) -> str:
    digest = hashlib.sha256(json.dumps([client.name, client.design], sort_keys=True).encode())
    for name in sorted(tensors):
        digest.update(name.encode() + tensors[name].numpy().tobytes())
    return digest.hexdigest()
