"""Kills a writer at random moments, and checks after each kill that the database holds exactly what it should."""

import argparse
import os
import signal
import tempfile
import time
import traceback
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import cycle, product
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

import encdb
from encdb.storage import local

SCHEMES = ("sealed", "lwe", "aspe")
OPERATIONS = ("insert", "split", "compact", "rotate")
MOMENTS = ("before its commit", "after its commit")
DIM, LEAF_SIZE, ROWS = 32, 8, 300

type Row = tuple[bytes, dict[str, Any], bytes]  # vector, metadata and image


@dataclass(frozen=True)
class State:
    """What the database should hold."""

    key: encdb.Key
    version: int = 1
    rows: dict[int, Row] = field(default_factory=dict)


@dataclass(frozen=True)
class Step:
    operation: str
    batch: dict[int, Row]
    after: State

    def apply(self, db: encdb.Database) -> None:
        if self.operation == "compact":
            db.compact()
        elif self.operation == "rotate":
            db.rotate(self.after.key)
        else:
            vectors, metadata, images = zip(*self.batch.values(), strict=True)
            write = db.insert if self.operation == "insert" else db.upsert
            write(list(self.batch), [np.frombuffer(each, np.float32) for each in vectors], images, metadata)


def plan(operation: str, state: State, rng: np.random.Generator, size: int = 3) -> Step:
    ids: Any = ()
    centre, spread = rng.normal(size=DIM), 1.0
    if operation == "insert":
        ids = range(len(state.rows), len(state.rows) + size)
    elif operation == "split":  # five leaves' worth of rows move to one spot, and the leaves that they left thin out
        ids, spread = rng.choice(len(state.rows), 5 * LEAF_SIZE, replace=False).tolist(), 0.05
    batch = {
        id: (rng.normal(centre, spread).astype(np.float32).tobytes(), {"version": state.version}, rng.bytes(500))
        for id in ids
    }
    key = encdb.Key.generate() if operation == "rotate" else state.key
    return Step(operation, batch, replace(state, key=key, version=state.version + 1, rows=state.rows | batch))


def _write(path: Path, key: encdb.Key, steps: list[Step], pipe: int, *, staged: bool) -> NoReturn:
    """In the child: a byte down the pipe acknowledges each step."""
    try:
        if staged:  # as a write of many gigabytes is
            local.STAGE_BYTES = 1 << 14
        db = encdb.open(path, key)
        for step in steps:
            step.apply(db)
            os.write(pipe, b".")
        signal.pause()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def kill_during(path: Path, state: State, steps: list[Step], delay: float | None, *, staged: bool) -> tuple[int, float]:
    """Kill a writer `delay` seconds into its last step, or after it. Returns its acknowledgements and the time."""
    ours, theirs = os.pipe()
    if not (child := os.fork()):
        _write(path, state.key, steps, theirs, staged=staged)
    os.close(theirs)
    with open(ours, "rb", buffering=0) as pipe:
        try:
            acknowledged = sum(len(pipe.read(1)) for _ in steps[:-1])
            started = time.perf_counter()
            if delay is None:
                acknowledged += len(pipe.read(1))
            else:
                time.sleep(delay)
            elapsed = time.perf_counter() - started
        finally:
            os.kill(child, signal.SIGKILL)
            status = os.waitpid(child, 0)[1]
        if os.waitstatus_to_exitcode(status) != -signal.SIGKILL:
            raise RuntimeError("the writer failed by itself")
        return acknowledged + len(pipe.read()), elapsed


def recover(path: Path, allowed: list[State]) -> State:
    """The one of the `allowed` states that the database is in. Raises if there is none."""
    for state in allowed:
        try:
            db = encdb.open(path, state.key)
        except encdb.WrongKeyError:
            continue
        with db:
            if db.version == state.version:
                db.check()
                if {r.id: (r.vector.tobytes(), r.metadata, r.image()) for r in db.records()} != state.rows:
                    raise RuntimeError(f"version {state.version} holds other records than were written")
                return state
    raise RuntimeError("an acknowledged write was lost")


def run(folder: Path, kills: int, seed: int) -> Counter[tuple[str, str]]:
    """How often each operation was killed at each moment. Raises at the first wrong state."""
    rng, states = np.random.default_rng(seed), {}
    for scheme in SCHEMES:
        state = State(encdb.Key.generate())
        with encdb.create(folder / scheme, state.key, dim=DIM, scheme=scheme, leaf_size=LEAF_SIZE) as db:
            for operation in OPERATIONS:  # loads the kernels, so that each child starts warm
                step = plan(operation, state, rng, ROWS)
                step.apply(db)
                state = step.after
        states[scheme] = state
    outcomes: Counter[tuple[str, str]] = Counter()
    seconds: dict[tuple[str, str, bool], float] = {}  # how long each case takes when left to finish
    cases = cycle(product(SCHEMES, OPERATIONS, (False, True)))
    while outcomes.total() < kills:
        scheme, operation, staged = case = next(cases)
        first = plan("split" if operation == "compact" else "insert", states[scheme], rng, 1)
        last = plan(operation, first.after, rng)
        delay = rng.uniform(0, seconds[case]) if case in seconds else None
        acknowledged, elapsed = kill_during(folder / scheme, states[scheme], [first, last], delay, staged=staged)
        states[scheme] = recover(folder / scheme, [first.after, last.after][acknowledged - 1 :])
        if acknowledged == 2:  # the kill came too late to count
            seconds[case] = elapsed if delay is None else 0.95 * seconds[case]
        else:
            seconds[case] *= 1.01
            outcomes[operation, MOMENTS[states[scheme] is last.after]] += 1
    return outcomes


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", help="where to keep the databases meanwhile; default: the temporary folder")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        outcomes = run(Path(folder), options.kills, options.seed)
    print("| Killed during | " + " | ".join(MOMENTS) + " |\n" + "| --- " * 3 + "|")
    for operation in OPERATIONS:
        print(f"| {operation} | " + " | ".join(str(outcomes[operation, moment]) for moment in MOMENTS) + " |")
    print(f"\nAfter each of {options.kills:,} kills, check() passed and no write was lost or partial.")
