"""Making, changing and handing out keys."""

import os
from pathlib import Path

import click

import encdb
from encdb.cli.options import PATH, SCHEMES, key_option, location_argument, open_database, with_database
from encdb.cli.output import note, progress, say
from encdb.cli.passphrases import CURRENT, NEW, can_prompt, choose, save_new, unlock
from encdb.paths import mode_at
from encdb.text import counted

bare_option = click.option("--no-passphrase", "bare", is_flag=True, help="Write the key file with no passphrase.")


@click.command()
@click.argument("keyfile", type=PATH)
@bare_option
def keygen(keyfile: Path, bare: bool) -> None:
    """Make a key file.

    Its passphrase comes from ENCDB_PASSPHRASE or a prompt. An existing file is never overwritten.
    """
    save_new(encdb.Key.generate(), keyfile, CURRENT, bare)
    say(f"Wrote {keyfile}. Keep a copy somewhere safe: nothing can open your data without it.")


@click.command()
@click.argument("keyfile", type=PATH, envvar="ENCDB_KEY")
@click.option("--remove", is_flag=True, help="Leave the key file with no passphrase.")
def passphrase(keyfile: Path, remove: bool) -> None:
    """Change a key file's passphrase.

    The new one comes from ENCDB_NEW_PASSPHRASE or a prompt. The key stays the same, so old copies of the file
    still work: if one has leaked, use 'encdb rotate'.
    """
    if not (remove or os.environ.get(NEW) or can_prompt()):
        raise click.UsageError(f"set {NEW}, run this in a terminal, or pass --remove")
    old = unlock(keyfile)[1]
    new = None if remove else choose(keyfile, NEW)
    encdb.Key.change_passphrase(keyfile, old, new)
    say(f"Changed the passphrase of {keyfile}." if new else f"{keyfile} now has no passphrase.")


def _durable_key(path: Path, passphrase: str | None) -> encdb.Key:
    """The key in an existing file, which may have been copied there a moment ago."""
    if not path.is_file():
        raise ValueError(f"{path} is not a regular file, and the new key must be safe on disk")
    key = unlock(path, os.environ.get(NEW) or (None if can_prompt() else passphrase))[0]
    for each in (path, path.resolve().parent):
        descriptor = os.open(each, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    return key


@click.command()
@location_argument
@click.argument("new_keyfile", type=PATH)
@key_option
@click.option("--scheme", type=SCHEMES, help="Change the scheme too.")
@bare_option
def rotate(location: str, new_keyfile: Path, key_file: Path | None, scheme: str | None, bare: bool) -> None:
    """Encrypt everything anew, under another key or scheme.

    NEW_KEYFILE is made if it does not exist, and is safe on disk before any data depends on it. Its passphrase
    comes from ENCDB_NEW_PASSPHRASE or a prompt, or else is the old one. Grants and trapdoors stop working.
    After an interruption, run the same command again.
    """
    if new_keyfile.resolve().is_relative_to(Path(location).resolve()):
        raise ValueError(f"{new_keyfile} is inside the database; keep the key apart from the data")
    old, old_passphrase = unlock(key_file)
    old.derive("rotate")  # a grant raises here, before any file is made
    new = _durable_key(new_keyfile, old_passphrase) if mode_at(new_keyfile) else None
    try:
        db = open_database(location, old)
    except encdb.WrongKeyError:
        if new is None:
            raise
        db = open_database(location, new)
        note(f"{location} was already under {new_keyfile}; rotating again, to erase what the old key could open.")
    if new is None:
        new = encdb.Key.generate()
        save_new(new, new_keyfile, NEW, bare, old_passphrase)
    with progress("Rotating"):
        db.rotate(new, scheme=scheme)
    say(f"Rotated {counted(len(db), 'record')} ({db.scheme}). The key is now {new_keyfile}.")
    note("Keep the old key for as long as you keep older backups.")


@click.command()
@with_database
@click.argument("keyfile", type=PATH)
@click.option("--role", type=click.Choice(["search", "read"]), default="search", help="search (default) or read.")
@bare_option
def grant(db: encdb.Database, keyfile: Path, role: str, bare: bool) -> None:
    """Write a key that can read one database and not change it.

    A search grant sees ids, metadata and vectors, and opens no image; a read grant opens everything. Its
    passphrase comes from ENCDB_NEW_PASSPHRASE or a prompt. 'encdb rotate' revokes all grants.
    """
    save_new(db.grant(role), keyfile, NEW, bare)
    say(f"Wrote {keyfile}, a {role} grant on {db.location}.")
