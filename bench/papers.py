"""Each paper's results beside ours, measured through the encrypted database."""

import argparse
from pathlib import Path
from pkgutil import resolve_name

PARTS = {
    "extractors": "bench.ppircf:extractors",
    "ppcbir": "bench.ppcbir:report",
    "ppircf": "bench.ppircf:report",
    "scrambled": "bench.scrambled:report",
}


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench papers", description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS), help="the parts to run")
    options = parser.parse_args(arguments)
    for part in options.only:
        resolve_name(PARTS[part])(options.data)
