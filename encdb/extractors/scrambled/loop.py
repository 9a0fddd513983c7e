"""The training loop of both networks: a cosine classifier on the vector, dropped afterwards."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import numpy as np

from encdb.extractors.backbone import cpu_has_bfloat16, pick_device
from encdb.extractors.pipeline import batches, map_ahead
from encdb.extractors.scrambled.networks import COSINE_SCALE, NETWORKS
from encdb.extractors.scrambled.training import Progress, Run, write_whole
from encdb.extractors.scrambled.weights import dump_network, portable
from encdb.extras import needs
from encdb.paths import mode_at

with needs("vision", "training"):
    import safetensors.torch
    import torch
    from torch import nn

RATE = 2e-3
INHERITED_RATE = 5e-4
WEIGHT_DECAY = 0.05
WARM_UP = 0.05  # Share of the steps.
LABEL_SMOOTHING = 0.1
SMALLEST_CROP = 0.7  # Share of each side.
SPLICED = 0.5  # Share of the batches in which each example is part one photo and part another.
UNSPLICED_EPOCHS = 10  # The last ones, which fit whole photos. A run that short has no time to overfit.


class Loop:
    """All randomness follows from the seed and the step, so a resumed run ends as an unbroken one would."""

    def __init__(self, run: Run, salt: str) -> None:
        assert run.epochs is not None
        self.run, self.salt, self.identity = run, salt, run.identity()
        self.device = pick_device(run.device)
        # Batches of nearly equal size: batch normalisation cannot take a last one of a single photo.
        self.epochs, self.batches = run.epochs, math.ceil(len(run.photos) / run.batch_size)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(run.seed)
            self.network = NETWORKS[run.client.name](**run.client.design, pretrained=run.pretrained)
            self.classes = nn.Linear(self.network.dim, int(run.labels.max()) + 1, bias=False)
        self.model = nn.ModuleList([self.network, self.classes]).to(self.device)
        groups: dict[tuple[float, float], list[nn.Parameter]] = {}
        for parameter in self.model.parameters():
            rate = INHERITED_RATE if parameter in self.network.inherited else RATE
            groups.setdefault((rate, WEIGHT_DECAY if parameter.ndim > 1 else 0), []).append(parameter)
        self.optimizer = torch.optim.AdamW(
            [{"params": each, "peak": rate, "weight_decay": decay} for (rate, decay), each in groups.items()],
            fused=True,
        )

    def finish(self) -> bytes:
        """Run the epochs that are left, and return the bytes of the model file."""
        self.model.train()
        for epoch in range(self._resume(), self.epochs):
            for number, batch in enumerate(self._batches(epoch)):
                step, steps = epoch * self.batches + number, self.epochs * self.batches
                loss = self._step((step + 0.5) / steps, *batch)
                if self.run.progress:
                    self.run.progress(Progress(epoch + 1, self.epochs, step + 1, steps, loss.item()))
            self._save(epoch + 1)
        self.network.eval()
        scrambled = batches(map(self.run.client.encrypt, self.run.photos, count()), self.run.batch_size)
        self.network.find_centres(np.concatenate(list(map(self.network.vectors, scrambled))), self.run.labels)
        return dump_network(self.network, self.run.client, self.salt)

    def _batches(self, epoch: int) -> Iterator[tuple[np.ndarray, np.ndarray, float]]:
        """Made on other threads while the network learns."""
        order = np.random.default_rng([self.run.seed, epoch]).permutation(len(self.run.photos))
        with ThreadPoolExecutor(1 if self.device.type == "cpu" else 2, "encdb-train") as pool:
            parts = enumerate(np.array_split(order, self.batches), 1)
            yield from map_ahead(pool, lambda part: self._batch(epoch, *part), parts, 3, lambda _: 0)

    def _batch(self, epoch: int, number: int, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """Inputs, labels, and the share of each input that comes from the one before it."""
        rng, size = np.random.default_rng([self.run.seed, epoch, number]), self.network.size
        sides = rng.integers(math.ceil(SMALLEST_CROP * size), size + 1, (len(rows), 2))
        corners = rng.integers(0, size - sides + 1)
        crops = (
            self.run.photos[row, top : top + height, left : left + width]
            for row, (top, left), (height, width) in zip(rows, corners, sides, strict=True)
        )
        inputs = np.stack([self.network.example(crop, self.run.client.encrypt, rng) for crop in crops])
        spliced = rng.random() < SPLICED and epoch < self.epochs - UNSPLICED_EPOCHS
        cut = int(rng.integers(inputs.shape[1])) if spliced else 0
        inputs[:, :cut] = np.roll(inputs[:, :cut], 1, axis=0)
        return inputs, self.run.labels[rows], cut / inputs.shape[1]

    def _step(self, done: float, inputs: np.ndarray, labels: np.ndarray, borrowed: float) -> torch.Tensor:
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak"] * min(done / WARM_UP, (1 + math.cos(math.pi * done)) / 2)
        narrow = torch.cuda.is_bf16_supported(False) if self.device.type == "cuda" else cpu_has_bfloat16()
        with torch.autocast(self.device.type, torch.bfloat16, enabled=narrow and self.device.type != "mps"):
            vectors = self.network(torch.from_numpy(inputs).to(self.device))
        logits = COSINE_SCALE * vectors @ nn.functional.normalize(self.classes.weight).T
        own = nn.functional.one_hot(torch.from_numpy(labels).to(self.device), logits.shape[1]).float()
        loss = nn.functional.cross_entropy(logits, own.lerp(own.roll(1, 0), borrowed), label_smoothing=LABEL_SMOOTHING)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def _save(self, epochs_done: int) -> None:
        if self.run.checkpoint is None:
            return
        tensors = {f"model/{name}": tensor for name, tensor in self.model.state_dict().items()}
        for number, moments in self.optimizer.state_dict()["state"].items():
            tensors |= {f"{number}/{name}": tensor for name, tensor in moments.items()}
        facts = {"run": self.identity, "salt": self.salt, "epochs_done": str(epochs_done)}
        write_whole(self.run.checkpoint, safetensors.torch.save(portable(tensors), facts))

    def _resume(self) -> int:
        """The number of epochs already done."""
        if self.run.checkpoint is None or not mode_at(self.run.checkpoint):
            return 0
        facts, tensors = read_checkpoint(self.run.checkpoint)
        if facts["run"] != self.identity:
            raise ValueError(
                f"{self.run.checkpoint} is from a run with other photos, settings or key: "
                "repeat that run to resume it, or delete the file to start afresh"
            )
        parts: dict[str, dict[str, torch.Tensor]] = {}
        for path, tensor in tensors.items():
            owner, _, name = path.partition("/")
            parts.setdefault(owner, {})[name] = tensor
        self.model.load_state_dict(parts.pop("model"))
        moments = {int(number): each for number, each in parts.items()}
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": moments})
        return int(facts["epochs_done"])


def read_checkpoint(path: Path) -> tuple[dict[str, str], dict[str, torch.Tensor]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            facts = {name: file.metadata()[name] for name in ("run", "salt", "epochs_done")}
            return facts, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError, KeyError, TypeError:
        raise ValueError(f"{path} is damaged or is not a checkpoint: delete it to start afresh") from None
