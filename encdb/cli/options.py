"""The arguments that commands share, and opening the database that they name."""

import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

import encdb
from encdb.cli.output import announce_compiling
from encdb.cli.passphrases import unlock
from encdb.text import parse_id, parse_where

SCHEMES = click.Choice(["sealed", "lwe", "aspe"], case_sensitive=False)
PATH = click.Path(path_type=Path, readable=False)
LOCATION = click.Path(readable=False)  # stays a str, since a Path folds the // of a URL
POSITIVE = click.IntRange(min=1)

location_argument = click.argument("location", metavar="DB", type=LOCATION)
key_option = click.option(
    "--key", "key_file", type=PATH, envvar="ENCDB_KEY", show_envvar=True, metavar="KEYFILE", help="The key file."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
where_option = click.option(
    "--where",
    multiple=True,
    metavar="FILTER",
    callback=lambda context, option, conditions: parse_where(conditions),
    help="Only records that match, such as 'camera=X100V', 'taken>=2024' or JSON. Repeat it to need all.",
)
weights_option = click.option("--weights", type=PATH, help="Where the extractor's weights or model are now.")
host_option = click.option(
    "--host",
    type=LOCATION,
    metavar="URL",
    help="A keyless host: it extracts from scrambled photos, or ranks under lwe and aspe.",
)


def open_database(location: str, key: encdb.Key, **options: Any) -> encdb.Database:
    """It closes when the command ends."""
    announce_compiling()
    return click.get_current_context().with_resource(encdb.open(location, key, **options))


def with_database(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command DB and `--key`, and pass it the open database."""

    @location_argument
    @key_option
    @functools.wraps(command)
    def opened(location: str, key_file: Path | None, **arguments: Any) -> None:
        options = {name: arguments.pop(name, None) for name in ("weights", "min_version")}
        command(open_database(location, unlock(key_file)[0], **options), **arguments)

    return opened


def ranking_host(db: encdb.Database, url: str | None) -> encdb.Host | None:
    """The host at `url` if it is to rank. One that serves a scrambling extractor is connected to that instead."""
    if url is None:
        return None
    host = click.get_current_context().with_resource(encdb.Host(url))
    if db.scheme != "sealed":
        return host
    if not hasattr(db.extractor, "connect"):
        raise click.UsageError("--host needs the lwe or aspe scheme, or a preset that scrambles photos")
    db.extractor.connect(host)  # type: ignore[union-attr]
    return None


def stored_ids(db: encdb.Database, typed: Iterable[str]) -> list[Any]:
    """Ids as typed. A photo may also be named by a relative path to its file."""
    from encdb.ingest import file_id

    kind = db.id_type
    ids = [parse_id(text, kind) for text in typed]
    return [file_id(id) if isinstance(id, str) and id not in db and file_id(id) in db else id for id in ids]
