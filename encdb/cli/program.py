"""What surrounds every command: the grouped help, one-line errors, and exit codes."""

import io
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import click

from encdb import errors
from encdb.cli.output import note

FAILED, BAD_INPUT, DENIED, NOT_FOUND, DAMAGED, STORAGE, INTERRUPTED, PIPE_CLOSED = 1, 2, 3, 4, 5, 6, 130, 141

# The first that fits.
_EXIT_CODES: dict[tuple[type[Exception], ...], int] = {
    (errors.WrongKeyError, errors.AccessError): DENIED,
    (FileNotFoundError, KeyError): NOT_FOUND,
    (errors.IntegrityError, errors.FormatVersionError): DAMAGED,
    (ValueError, TypeError, FileExistsError, IsADirectoryError, NotADirectoryError): BAD_INPUT,
    (errors.StorageError, OSError): STORAGE,
    (errors.EncdbError,): FAILED,
}


def explain(error: Exception) -> tuple[str, int]:
    """An error's message and exit code."""
    message = str(error)
    if isinstance(error, KeyError) and error.args:
        message = str(error.args[0])
    elif isinstance(error, OSError) and error.strerror:
        message = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    for kinds, code in _EXIT_CODES.items():
        if isinstance(error, kinds):
            return message, code
    return f"{type(error).__name__}: {message} (ENCDB_DEBUG=1 shows where)", FAILED


@contextmanager
def _terminate_as_interrupt() -> Iterator[None]:
    """So that `kill` too removes half-written files."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


class Program(click.Group):
    def __init__(self, name: str, sections: Mapping[str, Sequence[click.Command]], **options: Any) -> None:
        super().__init__(name, [command for part in sections.values() for command in part], **options)
        self.sections = sections

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for title, commands in self.sections.items():
            with formatter.section(title):
                formatter.write_dl([(f"{each.name:{width}}", each.get_short_help_str(80)) for each in commands])

    def invoke(self, ctx: click.Context) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            with _terminate_as_interrupt(), warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
                super().invoke(ctx)
                sys.stdout.flush()
            return
        except click.exceptions.Exit:
            raise
        except click.UsageError as error:
            command = error.ctx.command_path if error.ctx else "encdb"
            message, code = f"{error.format_message().rstrip('.')} (see '{command} --help')", BAD_INPUT
        except KeyboardInterrupt, click.Abort:
            message, code = "interrupted; nothing is half written", INTERRUPTED
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more at exit
            ctx.exit(PIPE_CLOSED)
        except Exception as error:
            if os.environ.get("ENCDB_DEBUG"):
                raise
            message, code = explain(error)
        note(f"encdb: {message}")
        ctx.exit(code)
