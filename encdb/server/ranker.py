"""The server's side of `Host`: ranking trapdoors, and extracting features from scrambled images."""

import os
import threading
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

from encdb.errors import ExtractorError
from encdb.storage import Location, wire

if TYPE_CHECKING:
    from encdb.host import Host

MAX_HITS = 250_000
MAX_IMAGES = 256


class Ranker:
    """The host opens on first use, so a server that only keeps blocks loads no kernels, and may start empty."""

    def __init__(self, location: Location, *, model: str | os.PathLike[str] | None, **options: Any) -> None:
        self._location = location
        self._options = {"model": model, **options}
        self._opening = threading.Lock()
        self._opened: Host | None = None
        if model is not None and not os.path.exists(model):
            raise ValueError(f"there is no model at {model}")

    def _host(self) -> Host:
        from encdb.host import Host

        with self._opening:
            if self._opened is None:
                self._opened = Host(self._location, **self._options)
            return self._opened

    def search(self, request: wire.Search) -> bytes:
        from encdb.trapdoor import Trapdoors

        trapdoors = Trapdoors.from_bytes(request.trapdoors)
        if len(trapdoors) * request.k > MAX_HITS:
            raise ValueError(f"one request may ask for {MAX_HITS:,} hits (trapdoors times k); send smaller batches")
        return self._host().search_many(trapdoors, k=request.k, probes=request.probes, exact=request.exact).to_bytes()

    def extract(self, request: wire.Images) -> wire.Vectors:
        import numpy as np

        sides = wire.unpack_numbers(request.shapes, 2 * MAX_IMAGES)
        shapes = list(zip(sides[::2], sides[1::2], strict=False))
        bounds = [0, *accumulate(3 * height * width for height, width in shapes)]
        if len(sides) % 2 or any(side <= 0 for side in sides) or bounds[-1] != len(request.pixels):
            raise wire.WireError("the shapes of the images do not match their pixels")
        if self._options["model"] is None:
            raise ExtractorError("this server has no model to extract features with; start it with --model")
        pixels = np.frombuffer(request.pixels, np.uint8)
        spans = zip(shapes, pairwise(bounds), strict=True)
        vectors = self._host().extract([pixels[start:end].reshape(*shape, 3) for shape, (start, end) in spans])
        return wire.Vectors(vectors.shape[1], vectors.astype("<f4").tobytes())

    def close(self) -> None:
        with self._opening:
            if self._opened is not None:
                self._opened.close()
