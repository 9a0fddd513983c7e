"""What a model file says about itself. The client reads it with neither torch nor safetensors."""

import json
import os
from dataclasses import asdict, dataclass, replace
from io import BytesIO
from typing import Any, BinaryIO

import numpy as np

from encdb.crypto.primitives import Stream, derive
from encdb.errors import ExtractorError, FormatVersionError

MODEL_FORMAT = 1
_MAX_HEADER_BYTES = 16 << 20

type ModelSource = str | os.PathLike[str] | bytes


@dataclass(frozen=True)
class Card:
    """Public facts, kept in the safetensors header.

    The cipher's secret derives from the owner's key and `salt`, and `check` is a MAC of the other fields under it,
    so that a host which hands out the file cannot pick weaker options for the client.
    `digest` covers the weights. `probe` is the model's vector for `probe_image`, by which a client knows the model.
    """

    preset: str
    options: dict[str, Any]
    salt: str
    digest: str
    probe: list[float]
    check: str = ""

    def signed(self, secret: bytes) -> Card:
        fields = json.dumps(asdict(replace(self, check="")), sort_keys=True)
        return replace(self, check=derive(secret, b"card" + fields.encode()).hex())

    def metadata(self) -> dict[str, str]:
        return {"encdb": json.dumps({"format": MODEL_FORMAT, **asdict(self)})}

    @classmethod
    def read(cls, model: ModelSource) -> Card:
        with open_model(model) as file:
            size = int.from_bytes(file.read(8), "little")
            header = file.read(size) if size <= _MAX_HEADER_BYTES else b""
        try:
            fields = json.loads(json.loads(header)["__metadata__"]["encdb"])
            if fields.pop("format") > MODEL_FORMAT:
                raise FormatVersionError(f"{model_name(model)} was trained by a newer encdb")
            return cls(**fields)
        except ValueError, KeyError, TypeError, AttributeError, RecursionError:
            raise ExtractorError(f"{model_name(model)} is not a model that `encdb train` wrote") from None


def open_model(model: ModelSource) -> BinaryIO:
    return BytesIO(model) if isinstance(model, bytes) else open(model, "rb")


def model_name(model: ModelSource) -> str:
    return "the model" if isinstance(model, bytes) else os.fspath(model)


def probe_image(size: int) -> np.ndarray:
    """Public noise. It is not scrambled, so sending it hands a host no pair of plain and scrambled images."""
    return Stream(bytes(32)).integers("u1", size, size, 3)
