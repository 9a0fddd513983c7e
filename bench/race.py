"""Timing contenders side by side. Each lives in its own process, and they take turns, so noise falls on all alike."""

import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bench import datasets
from bench.contenders import CONTENDERS, Contender
from bench.worker import Worker, apart

ROUNDS = 5
_contender: Contender


class Setting(NamedTuple):
    variant: object
    effort: int
    recall: float


def seconds(work: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def status_bytes(field: str) -> int:
    """A figure of this process's memory: RssAnon is its own, without mapped files."""
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return 1024 * int(line.split()[1])


def disk_bytes(path: Path) -> int:
    return sum(each.stat().st_blocks * 512 for each in ([path] if path.is_file() else path.iterdir()))


def _make(name: str, dataset: str, data: Path) -> Contender:
    return CONTENDERS[name](datasets.load(dataset, data), datasets.CACHE / f"{dataset}.{name}")


def _build(name: str, dataset: str, data: Path) -> dict[str, float]:
    contender = _make(name, dataset, data)
    if contender.path.is_dir():
        shutil.rmtree(contender.path)
    contender.warm_up()
    before = status_bytes("VmRSS") - contender.data.base.nbytes
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    took = seconds(contender.build)
    peak = status_bytes("VmHWM") - before
    contender.save()
    raw = contender.data.base.nbytes
    return {"seconds": took, "peak": peak / raw, "disk": disk_bytes(contender.path) / raw}


def _load(name: str, dataset: str, data: Path) -> None:
    from threadpoolctl import threadpool_limits

    global _contender, _before
    _contender = _make(name, dataset, data)
    _before = status_bytes("RssAnon")
    _contender.load()
    threadpool_limits(1)


def memory() -> float:
    return (status_bytes("RssAnon") - _before) / _contender.data.base.nbytes


def recall(variant: object, effort: int | None, k: int) -> float:
    _contender.set(variant, effort, k)
    return _contender.data.recall(_contender.ids(k))


def tune(k: int, target: float) -> list[Setting]:
    """For each variant that can reach the target recall, the least effort that does, within 3%."""
    settings, guess = [], 16
    for variant in _contender.variants(k):
        low, high = 0, min(guess, _contender.most_effort)
        reached, before = recall(variant, high, k), 0.0
        while reached < target and high < _contender.most_effort and (high < 4 * k or reached - before > 0.002):
            low, high, before = high, 2 * high, reached
            reached = recall(variant, high, k)
        while reached >= target and high - low > max(1, 0.03 * high):
            middle = (low + high) // 2
            if (found := recall(variant, middle, k)) >= target:
                high, reached = middle, found
            else:
                low = middle
        if reached >= target:
            settings.append(Setting(variant, high, reached))
            guess = high
    return sorted(settings, key=lambda setting: -max(speed(setting, k, "batch") for _ in range(2)))[:2]


def speed(setting: Setting, k: int, mode: str) -> float:
    """Queries a second: in one `batch`, `single`, in a batch on two `threads`, or from two `callers` at once."""
    contender, queries = _contender, _contender.data.queries
    contender.set(setting.variant, setting.effort, k)
    if mode == "callers":
        batches = [queries, queries[::-1].copy()]
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(time.sleep, [0.01, 0.01]))  # starts both threads
            took = seconds(lambda: list(pool.map(contender.batch, batches, [k, k])))
        return 2 * len(queries) / took
    if mode == "threads":
        return len(queries) / seconds(contender.batch, queries, k, 2)
    if mode == "single":  # a slow contender answers about half a second's worth
        queries = queries[: max(50, int(0.5 * 10 / seconds(contender.singly, queries[-10:], k)))]
    return len(queries) / seconds(contender.batch if mode == "batch" else contender.singly, queries, k)


def build(name: str, dataset: str, data: Path) -> dict[str, float]:
    return apart(_build, name, dataset, data, python=CONTENDERS[name].python)


class Runner(Worker):
    def __init__(self, name: str, dataset: str, data: Path) -> None:
        super().__init__(CONTENDERS[name].python)
        self.call(_load, name, dataset, data)


def race(runners: dict[str, Runner], k: int, target: float, modes: dict[str, tuple[str, ...]]) -> dict[str, Any]:
    """Each contender's median speed in each of its modes, at its best setting that reaches the target."""
    settings = {name: runner.call(tune, k, target) for name, runner in runners.items()}
    entries = [(name, setting, mode) for name in runners for setting in settings[name] for mode in modes[name]]
    rounds = [[runners[name].call(speed, setting, k, mode) for name, setting, mode in entries] for _ in range(ROUNDS)]
    results: dict[str, Any] = {name: {} for name in runners}
    for (name, setting, mode), median in zip(entries, np.median(rounds, axis=0).tolist(), strict=True):
        if median > results[name].get(mode, 0):
            results[name] |= {mode: median} | ({"setting": setting} if mode == "batch" else {})
    return results
