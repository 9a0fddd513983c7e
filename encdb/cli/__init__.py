"""The `encdb` command. Modules here import the engine only inside a command, so that `--help` answers at once."""

import click

from encdb import __version__
from encdb.cli import adding, finding, keys, models, services, upkeep
from encdb.cli.program import Program

SECTIONS = {
    "Start": [keys.keygen, adding.init, adding.add],
    "Find": [finding.search, finding.get, finding.list_, finding.duplicates, services.ui],
    "Maintain": [upkeep.delete, upkeep.info, upkeep.check, upkeep.backup, upkeep.compact, upkeep.export],
    "Keys": [keys.passphrase, keys.rotate, keys.grant],
    "Models": [models.reindex, models.train, models.audit],
    "With no key": [services.serve, services.copy],
    "Shell": [services.completion],
}


@click.group("encdb", cls=Program, sections=SECTIONS, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="encdb", message="%(prog)s %(version)s")
def main() -> None:
    """Encrypted similarity search for photos and vectors.

    \b
      encdb keygen photos.key
      export ENCDB_KEY=photos.key
      encdb init photos.encdb
      encdb add photos.encdb ~/Pictures
      encdb search photos.encdb query.jpg

    DB is a folder, or an https:// or s3:// URL. A passphrase comes from a prompt or ENCDB_PASSPHRASE.
    """
