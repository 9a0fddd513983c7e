"""`python -m bench NAME [options]` runs `main(arguments)` of the module `bench.NAME`."""

import sys
from importlib import import_module

BENCHMARKS = (
    "search",
    "scale",
    "startup",
    "churn",
    "faults",
    "filters",
    "ingest",
    "papers",
    "scrambled",
    "remote",
    "features",
    "gallery",
)

if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in BENCHMARKS:
        sys.exit(f"usage: python -m bench {{{','.join(BENCHMARKS)}}} [--help]")
    import_module(f"bench.{sys.argv[1]}").main(sys.argv[2:])
