"""The gallery, the keyless server, copying between stores, and shell completion."""

from pathlib import Path
from typing import Any

import click

import encdb
from encdb.cli import options
from encdb.cli.options import LOCATION, PATH, POSITIVE
from encdb.cli.output import announce_compiling, note, progress, report, size
from encdb.cli.passphrases import unlock
from encdb.cli.upkeep import target_options

PORT = click.IntRange(0, 65535)


@click.command()
@options.location_argument
@options.key_option
@click.option("--port", type=PORT, default=0, metavar="N", help="Default: any free one.")
@click.option("--browser/--no-browser", default=True, help="Open the gallery in the browser. Default: yes.")
@click.option("--read-only", is_flag=True, help="Do not offer to delete.")
@options.host_option
@options.weights_option
def ui(
    location: str,
    key_file: Path | None,
    port: int,
    browser: bool,
    read_only: bool,
    host: str | None,
    weights: Path | None,
) -> None:
    """Browse and search in a local gallery.

    It listens on this machine only, and answers only to the token in the address that it prints.
    """
    from encdb.gallery import Gallery

    key = unlock(key_file)[0]
    db = options.open_database(location, key, weights=weights)
    if options.ranking_host(db, host):
        raise click.UsageError("ui uses --host only with a preset that scrambles photos")
    with Gallery(db, port, writable=key.role == "owner" and not read_only) as gallery:
        try:
            print(gallery.url, flush=True)
            note("The gallery is at this address until you press Ctrl-C.")
            if browser:
                gallery.open_browser()
            gallery.serve_forever()
        except KeyboardInterrupt:
            note("Closed.")


@click.command()
@options.location_argument
@click.option("--host", default="127.0.0.1", metavar="ADDRESS", help="The address to listen on. Default: 127.0.0.1.")
@click.option("--port", type=PORT, default=8470, metavar="N", help="Default: 8470; 0 picks a free one.")
@click.option("--tls-cert", type=PATH, help="The certificate chain, in PEM.")
@click.option("--tls-key", type=PATH, help="Its private key, in PEM.")
@click.option("--allow-http", is_flag=True, help="Serve other machines without TLS, behind a proxy that has it.")
@click.option("--create", is_flag=True, help="Start empty, for 'encdb init' or 'encdb copy' to fill.")
@click.option("--model", type=PATH, help="A file from 'encdb train', to run on scrambled photos.")
@click.option("--cache-bytes", type=POSITIVE, metavar="N", help="The most memory to keep the index in.")
@click.option("--access-log", is_flag=True, help="Log each request.")
def serve(location: str, **settings: Any) -> None:
    """Serve a database to key holders, and rank their trapdoors.

    Clients need ENCDB_TOKEN to write, or ENCDB_READ_TOKEN to read. One that is unset here is generated and shown.
    """
    from encdb import server

    announce_compiling()
    server.serve(location, **settings)


@click.command()
@click.argument("source", type=LOCATION)
@click.argument("target", type=LOCATION)
@options.json_option
def copy(source: str, target: str, as_json: bool) -> None:
    """Copy a database between folders, servers and buckets.

    If TARGET is a server with another token than SOURCE, put that in ENCDB_TARGET_TOKEN.
    """
    with progress("Copying", in_bytes=True) as advance:
        copied = encdb.copy(
            source,
            target,
            target_options=target_options(target),
            progress=lambda done, total: advance("Copying", done, total),
        )
    report(as_json, copied._asdict(), f"Copied {size(copied.bytes)} to {target}.")


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print the script for tab completion.

    \b
      eval "$(encdb completion bash)"   # in ~/.bashrc; likewise zsh
      encdb completion fish | source    # in config.fish
    """
    from click.shell_completion import shell_complete

    shell_complete(click.get_current_context().find_root().command, {}, "encdb", "_ENCDB_COMPLETE", f"{shell}_source")
