"""Ordered, bounded fan-out over an executor."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future

BATCH_BYTES = 32 << 20
AHEAD_BYTES = 256 << 20


def batches[Item](items: Iterable[Item], count: int, size: Callable[[Item], int] = lambda _: 0) -> Iterator[list[Item]]:
    """Lists of `count` items, cut short once they hold `BATCH_BYTES`."""
    batch: list[Item] = []
    held = 0
    for item in items:
        batch.append(item)
        held += size(item)
        if len(batch) == count or held >= BATCH_BYTES:
            yield batch
            batch, held = [], 0
    if batch:
        yield batch


def map_ahead[Item, Result](
    executor: Executor, work: Callable[[Item], Result], items: Iterable[Item], count: int, size: Callable[[Item], int]
) -> Iterator[Result]:
    """`executor.map`, with no more than `count` items or about `AHEAD_BYTES` in flight."""
    pending: deque[tuple[Future[Result], int]] = deque()
    held = 0
    try:
        for item in items:
            pending.append((executor.submit(work, item), size(item)))
            held += pending[-1][1]
            while len(pending) >= count or held >= AHEAD_BYTES:
                future, freed = pending.popleft()
                held -= freed
                yield future.result()
        while pending:
            yield pending.popleft()[0].result()
    finally:
        for future, _ in pending:
            future.cancel()
