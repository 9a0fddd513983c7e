"""A process that runs functions one at a time. Unlike one of `multiprocessing`, it can be another Python."""

import subprocess
import sys
from collections.abc import Callable
from contextlib import closing
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any


class Worker:
    def __init__(self, python: Path) -> None:
        self._pipe, theirs = Pipe()
        with theirs:
            command = [python, "-m", "bench.worker", str(theirs.fileno())]
            self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()])

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        """If the function raises, the worker prints the traceback and ends, which raises `EOFError` here."""
        self._pipe.send((function, arguments))
        return self._pipe.recv()

    def close(self) -> None:
        self._pipe.close()
        self._process.wait()


def apart(work: Callable[..., Any], *arguments: object, python: Path = Path(sys.executable)) -> Any:
    """`work` in a new process, which starts with nothing loaded."""
    with closing(Worker(python)) as worker:
        return worker.call(work, *arguments)


def _serve(pipe: Connection) -> None:
    while True:
        try:
            function, arguments = pipe.recv()
        except EOFError:
            return
        pipe.send(function(*arguments))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
