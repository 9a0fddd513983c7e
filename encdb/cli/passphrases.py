"""Opening and writing key files. A passphrase comes from the environment or a prompt, never from an argument."""

import os
import sys
from pathlib import Path

import click

import encdb
from encdb.cli.output import note
from encdb.text import shown

CURRENT, NEW = "ENCDB_PASSPHRASE", "ENCDB_NEW_PASSPHRASE"
_ATTEMPTS = 3


def can_prompt() -> bool:
    return sys.stdin.isatty() or sys.stderr.isatty()


def unlock(path: Path | None, given: str | None = None) -> tuple[encdb.Key, str | None]:
    """The key in a file, and the passphrase that was used."""
    if path is None:
        raise click.UsageError("name the key file with --key or ENCDB_KEY; 'encdb keygen' makes one")
    passphrase, attempts = given or os.environ.get(CURRENT) or None, 0
    while True:
        try:
            key = encdb.Key.load(path, passphrase)
        except encdb.WrongKeyError as error:
            if passphrase is None and not can_prompt():
                raise encdb.WrongKeyError(f"{error}: set {CURRENT}, or run this in a terminal") from None
            if attempts == _ATTEMPTS or (passphrase and not attempts):
                raise
            if attempts:
                note("Wrong passphrase.")
            passphrase = click.prompt(f"Passphrase for {shown(str(path))}", hide_input=True, err=True)
            attempts += 1
        else:
            if passphrase is None and path.is_file() and path.stat().st_mode & 0o044:
                note(f"warning: {path} has no passphrase and other users can read it; chmod 600 it")
            return key, passphrase


def choose(path: Path, variable: str, otherwise: str | None = None) -> str | None:
    """The passphrase for a new key file: from `variable`, else from a prompt, else `otherwise`."""
    if passphrase := os.environ.get(variable):
        return passphrase
    if not can_prompt():
        return otherwise
    question = f"New passphrase for {shown(str(path))} (empty for none)"
    return click.prompt(question, "", hide_input=True, confirmation_prompt=True, show_default=False, err=True) or None


def save_new(key: encdb.Key, path: Path, variable: str, bare: bool, otherwise: str | None = None) -> None:
    """Write a key file durably, and prove that it reads back. With `bare`, it has no passphrase."""
    if os.path.lexists(path):
        raise FileExistsError(f"{path} already exists, and a key file is never overwritten")
    passphrase = None if bare else choose(path, variable, otherwise)
    key.save(path, passphrase)
    if encdb.Key.load(path, passphrase).to_bytes() != key.to_bytes():
        raise encdb.StorageError(f"{path} does not read back as it was written")
    if passphrase is None and not bare:
        note(f"warning: {path} has no passphrase; 'encdb passphrase' adds one")
