"""Plaintext export: `records.jsonl`, `vectors.npy` in the same order, and `images/`."""

import json
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from encdb.engine.filters import Filter
from encdb.engine.images import ORIGINAL, read_image
from encdb.engine.keyed import KeyedSnapshot
from encdb.engine.records import Extras


def file_name(id: int | str, image: bytes) -> str:
    """A name for a record's image that is harmless in any folder and shell, with the extension of its format."""
    from encdb.extractors.images import image_format

    stem = os.path.splitext(re.split(r"[/\\]", str(id))[-1])[0]
    kind = (image_format(image[:64]) or "bin").lower()
    stem = re.sub(r"[^\w-]+", "_", stem).lstrip("-")[:48] or "image"
    return f"{stem}.{'jpg' if kind == 'jpeg' else kind}"


def _write(snapshot: KeyedSnapshot, rows: np.ndarray, folder: Path) -> None:
    with open(folder / "records.jsonl", "w") as lines, open(folder / "vectors.npy", "wb") as vectors:
        header = {"descr": "<f4", "fortran_order": False, "shape": (len(rows), snapshot.settings.dim)}
        np.lib.format.write_array_header_1_0(vectors, header)
        images = 0
        for _, found in snapshot.scan(rows):
            vectors.write(found.vectors.data)
            for id, extras in zip(found.ids.tolist(), map(Extras.parse, found.extras.tolist()), strict=True):
                line: dict[str, Any] = {"id": id, "metadata": extras.metadata or {}}
                if extras.image:
                    image = read_image(snapshot.blocks, snapshot.ring, extras.image, ORIGINAL)
                    images += 1
                    line["image"] = f"images/{images}-{file_name(id, image)}"
                    (folder / "images").mkdir(exist_ok=True)
                    (folder / line["image"]).write_bytes(image)
                lines.write(json.dumps(line) + "\n")


def export(snapshot: KeyedSnapshot, folder: str | os.PathLike[str], where: Filter | None) -> int:
    target = Path(folder).resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise FileExistsError(f"{folder} exists and is not an empty folder")
    rows = snapshot.matching(where)
    target.parent.mkdir(parents=True, exist_ok=True)
    # A folder that exists may be a mount point or a shell's current one, so it is filled and not replaced.
    existing = target.exists()
    partial = Path(tempfile.mkdtemp(dir=target if existing else target.parent, prefix=f"{target.name}.partial-"))
    try:
        _write(snapshot, rows, partial)
        if existing:
            for path in sorted(partial.iterdir(), key=lambda path: path.suffix == ".jsonl"):
                path.rename(target / path.name)
            partial.rmdir()
        else:
            partial.rename(target)
    except BaseException:
        shutil.rmtree(partial)
        raise
    return len(rows)
