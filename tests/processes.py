"""Running a part of a test in a forked process, or on several threads."""

import ctypes
import multiprocessing
import os
import sys
import threading
import traceback

FORK = multiprocessing.get_context("fork")
PATIENCE = 120  # seconds, after which something is taken to hang


class Child:
    """`work(*arguments)` in a forked process. A generator runs up to each `yield` in turn, as `next()` asks."""

    def __init__(self, work, *arguments):
        self._pipe, theirs = FORK.Pipe()
        self._process = FORK.Process(target=self._serve, args=(theirs, work, arguments), daemon=True)
        self._process.start()
        theirs.close()
        self._started = False

    @staticmethod
    def _serve(pipe, work, arguments):
        try:
            result = work(*arguments)
            for value in result if hasattr(result, "send") else [result]:
                pipe.send((True, value))
                pipe.recv()
        except BaseException:
            pipe.send((False, traceback.format_exc()))

    def __next__(self):
        if self._started:
            self._pipe.send(None)
        self._started = True
        assert self._pipe.poll(PATIENCE), "the child hangs"
        try:
            finished, value = self._pipe.recv()
        except EOFError:
            self._process.join()
            raise AssertionError(f"the child died with status {self._process.exitcode}") from None
        assert finished, value
        return value

    def kill(self):
        self._process.kill()
        self._process.join()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill()


def in_child(work, *arguments):
    with Child(work, *arguments) as child:
        return next(child)


def obey_file_modes():
    """Give up the capabilities by which root ignores them. For a child only."""
    if os.geteuid() == 0:
        header, none = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        assert ctypes.CDLL(None).capset(header, none) == 0


def race(leader, *followers):
    """Run `leader` once, and each follower over and over until it is done, on threads that switch very often."""
    done, errors = threading.Event(), []

    def run(work):
        try:
            work()
            while work is not leader and not done.is_set():
                work()
        except BaseException as error:
            errors.append(error)
        finally:
            done.set()

    threads = [threading.Thread(target=run, args=(each,), daemon=True) for each in (*followers, leader)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(PATIENCE)
            assert not thread.is_alive(), "the threads hang"
    finally:
        sys.setswitchinterval(interval)
    if errors:
        raise errors[0]
