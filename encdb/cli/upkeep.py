"""Deleting records, and looking after a database."""

import os
import sys
from pathlib import Path
from typing import Any

import click

import encdb
from encdb.cli import options
from encdb.cli.options import LOCATION, PATH
from encdb.cli.output import note, print_table, progress, report, say, size
from encdb.text import counted


def target_options(location: str) -> dict[str, Any]:
    """A second server has a token of its own."""
    return {"token": os.environ.get("ENCDB_TARGET_TOKEN")} if location.lower().startswith(("http:", "https:")) else {}


@click.command()
@options.with_database
@click.argument("ids", metavar="[ID]...", nargs=-1)
@options.where_option
@click.option("-y", "--yes", is_flag=True, help="Do not ask first. Only --where on a terminal asks.")
@options.json_option
def delete(db: encdb.Database, ids: tuple[str, ...], where: dict[str, Any] | None, yes: bool, as_json: bool) -> None:
    """Delete records by id or by filter.

    If an id is missing, nothing is deleted. 'encdb list' with the same --where shows what would go, and
    'encdb compact' erases the deleted bytes.
    """
    if bool(ids) == bool(where):
        raise click.UsageError("give either ids or --where")
    if where and not yes and sys.stdin.isatty():
        doomed = db.ids(where)
        agreed = doomed and click.confirm(f"Delete {len(doomed):,} of {counted(len(db), 'record')}?", err=True)
        deleted = db.delete(doomed) if agreed else 0
    else:
        deleted = db.delete(where=where) if where else db.delete(options.stored_ids(db, ids))
    report(as_json, {"deleted": deleted}, f"Deleted {counted(deleted, 'record')}.")


@click.command()
@options.with_database
@options.json_option
def info(db: encdb.Database, as_json: bool) -> None:
    """Show a database's settings, counts and size."""
    stats = {"location": db.location, **db.stats()}
    if as_json:
        report(True, stats, "")
        return
    readable = {name: f"{value:,}" for name, value in stats.items() if name in ("records", "images", "blocks")}
    readable |= {name: size(value) for name, value in stats.items() if name.endswith("bytes")}
    rows = [(name.replace("_", " "), value) for name, value in (stats | readable).items() if value is not None]
    print_table(None, rows)


@click.command()
@options.with_database
@click.option("--min-version", type=click.IntRange(min=0), metavar="N", help="Fail if rolled back to before N.")
@options.json_option
def check(db: encdb.Database, as_json: bool) -> None:
    """Verify every block, and the index against the records."""
    with progress("Checking"):
        db.check()
    result = {"records": len(db), "version": db.version}
    report(as_json, result, f"Sound: {counted(result['records'], 'record')} at version {result['version']}.")


@click.command()
@options.with_database
@click.argument("target", type=LOCATION)
def backup(db: encdb.Database, target: str) -> None:
    """Copy a database, still encrypted, while it is in use.

    TARGET is a new folder or URL. The backup is a database like any other, under the same key.
    """
    with progress("Backing up"):
        db.backup(target, **target_options(target))
    say(f"Backed up {db.location} to {target}.")


@click.command()
@options.with_database
def compact(db: encdb.Database) -> None:
    """Erase what was deleted, and shrink the files."""
    with progress("Compacting"):
        db.compact()
    say(f"Compacted {db.location}: {counted(len(db), 'record')} in {size(db.stats()['bytes'])}.")


@click.command()
@options.with_database
@click.argument("folder", type=PATH)
@options.where_option
@options.json_option
def export(db: encdb.Database, folder: Path, where: dict[str, Any] | None, as_json: bool) -> None:
    """Write records, vectors and images out, unencrypted.

    FOLDER must be new or empty. It gets records.jsonl, vectors.npy in the same order, and images/.
    """
    with progress("Exporting"):
        exported = db.export(folder, where=where)
    report(as_json, {"exported": exported}, f"Exported {counted(exported, 'record')} to {folder}.")
    note("These files are not encrypted.")
