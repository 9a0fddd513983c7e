"""From a new process to its first answer, with the kernels compiled and without."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from bench import datasets, race

FIRST_QUERY = "import encdb; encdb.open({path!r}, encdb.Key.from_bytes(bytes(32))).search([1] * 128)"
FIRST_RUN = """
import encdb, numpy
db = encdb.create({path!r}, encdb.Key.generate(), dim=32)
rows = numpy.random.default_rng(0).normal(size=(3000, 32))
db.insert(range(3000), rows)
db.search(rows[0])
"""


def _python(code: str, **environment: str) -> float:
    return race.seconds(lambda: subprocess.run([sys.executable, "-c", code], env=os.environ | environment, check=True))


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench startup", description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    options = parser.parse_args(arguments)
    if not (path := datasets.CACHE / "sift-1m.sealed").exists():
        race.build("sealed", "sift-1m", options.data)
    rounds = [(_python(FIRST_QUERY.format(path=str(path))), _python("import numba")) for _ in range(8)]
    ours, floor = np.median(rounds[1:], axis=0)
    print(f"import, open 1M rows and search: {ours:.2f} s; import numba: {floor:.2f} s; x{ours / floor:.2f}")
    with tempfile.TemporaryDirectory() as folder:
        took = _python(FIRST_RUN.format(path=f"{folder}/db"), NUMBA_CACHE_DIR=f"{folder}/kernels")
    print(f"the first run ever, which compiles every kernel: {took:.1f} s")
