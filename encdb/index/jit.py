"""How kernels are compiled, cached and run across threads."""

import hashlib
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.runtime import rtsys

from encdb.machine import cores

_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_SOURCES = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))


class _Cache(FunctionCache):
    """numba's own first imports its whole compiler, and SciPy with it, which is a third of a new process's time."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        rtsys.initialize(context)
        return self._load_overload(signature, context)


class _Unfinished(JITCodeLibrary):
    """Code to link into a kernel. numba's own would optimise and assemble it anew at every level of callers."""

    _final_module: Any

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        whole = self._final_module.clone()
        for function in self._final_module.functions:
            if not function.is_declaration:
                function.linkage = "available_externally"
        super()._finalize_final_module()
        self._final_module = whole


class _RoutineCompiler(Compiler):
    def __init__(self, typing: Any, target: Any, library: Any, *rest: Any) -> None:
        super().__init__(typing, target, _Unfinished(target.codegen(), "routine"), *rest)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls."""
    # numba's cache watches only a function's own file. Naming it after all the sources makes it see its callees.
    function.__qualname__ += f"_{_SOURCES.hexdigest()[:12]}"
    compiled = numba.njit(**_OPTIONS)(function)
    with suppress(RuntimeError):  # no cache folder is writable
        compiled._cache = _Cache(function)
    return compiled


def routine(function: Callable[..., Any], **options: Any) -> Any:
    """Compile a function that only kernels call."""
    return numba.njit(no_cpython_wrapper=True, pipeline_class=_RoutineCompiler, **_OPTIONS, **options)(function)


def summation(function: Callable[..., Any]) -> Any:
    """A routine whose sums may be reordered, which lets LLVM vectorise them."""
    return routine(function, fastmath={"reassoc", "contract"})


@cache
def pool() -> ThreadPoolExecutor:
    # numba's own `parallel=True` kills forked children or aborts under two callers; `nogil` on threads does neither.
    return ThreadPoolExecutor(max(4, 2 * cores()), "encdb")


os.register_at_fork(after_in_child=pool.cache_clear)


def parallel[T](work: Callable[[Any], T], items: Iterable[Any], threads: int | None = None) -> list[T]:
    """`work` of each item, in order, on up to `threads` threads, of which the caller's is one."""
    jobs = list(enumerate(items))
    if len(jobs) == 1:
        return [work(jobs[0][1])]
    queue = iter(jobs)
    results: list[Any] = [None] * len(jobs)

    def drain() -> None:
        try:
            for position, item in queue:
                results[position] = work(item)
        finally:
            for _ in queue:  # after an error or Ctrl-C, the other threads take nothing more
                pass

    helpers = []
    with suppress(RuntimeError):  # no thread starts once the interpreter is shutting down
        for _ in range(min(threads or cores(), len(jobs)) - 1):
            helpers.append(pool().submit(drain))
    try:
        drain()
    finally:
        # Kernels hold raw addresses, so none may outlive this call. A helper that never started is not awaited.
        errors = [helper.exception() for helper in helpers if not helper.cancel()]
    for error in filter(None, errors):
        raise error
    return results


def beside(work: Callable[[], None], background: Callable[[], None], hurry: Callable[[], None]) -> None:
    """Run two steps at once. After an error or Ctrl-C, `hurry` must make the `background` one end soon."""
    try:
        helper = pool().submit(background)
    except RuntimeError:  # the interpreter is shutting down
        background()
        return work()
    try:
        work()
        helper.result()
    except BaseException:
        hurry()
        wait([helper])
        raise


def spans(count: int, step: int) -> list[slice]:
    if 0 < count <= step:
        return [slice(0, count)]
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]
